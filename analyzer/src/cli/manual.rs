//! `poolscope completions` and `poolscope man`, both made from the definitions that `--help` shows.

use std::io::Write;
use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;

use super::Command;
use super::context::Context;
use crate::{Error, Result, units};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope completions bash > ~/.local/share/bash-completion/completions/poolscope
  poolscope completions zsh > ~/.zfunc/_poolscope
  poolscope completions fish > ~/.config/fish/completions/poolscope.fish")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope man -o ~/.local/share/man/man1    then `man poolscope` and `man poolscope-top` work")]
pub struct Man {
    /// The directory for poolscope.1 and a page for each command
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

/// Without the commands that only poolscope itself runs, which completions would offer.
fn definition() -> clap::Command {
    let all = Command::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("poolscope")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(super::EXAMPLES)
        .disable_help_subcommand(true)
        .subcommands(shown)
}

pub fn completions(args: &Completions, context: &Context) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut definition(), "poolscope", &mut script);
    context.create("-".as_ref())?.finish_with(&script)
}

pub fn man(args: &Man, context: &Context) -> Result<()> {
    std::fs::create_dir_all(&args.output).map_err(|cause| Error::write(&args.output, cause))?;
    let mut root = definition();
    root.build();
    let commands: Vec<_> = [&root].into_iter().chain(root.get_subcommands()).collect();
    for &command in &commands {
        // The generator would run the examples together, under the heading EXTRA.
        let page = clap_mangen::Man::new(command.clone().after_help(None::<&str>))
            .source(concat!("poolscope ", env!("CARGO_PKG_VERSION")));
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        context.write_file(&args.output.join(page.get_filename()), |output| {
            page.render(output)?;
            writeln!(output, ".SH EXAMPLES\n.nf")?;
            for line in examples.lines().filter(|&line| line != "Examples:") {
                writeln!(output, "\\&{}", line.replace('\\', "\\e").replace('-', "\\-"))?;
            }
            writeln!(output, ".fi")
        })?;
    }
    let pages = units::counted(commands.len() as u64, "page");
    context.remark(format!("wrote {pages} to {}", args.output.display()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// The call in a line of examples, without the shell around it and the remark behind it.
    fn call(line: &str) -> Option<Vec<String>> {
        let line = line.strip_prefix("  ")?;
        let call = &line[line.find("poolscope ")?..];
        let ends = ["  ", " | ", " > ", ")"].into_iter().filter_map(|end| call.find(end));
        Some(shlex::split(&call[..ends.min().unwrap_or(call.len())]).expect(line))
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Command::command().debug_assert();
        let root = definition();
        for command in [&root].into_iter().chain(root.get_subcommands()) {
            let name = command.get_name();
            let examples = command.get_after_help().expect(name).to_string();
            let calls: Vec<_> = examples.lines().filter_map(call).collect();
            assert!(calls.iter().any(|call| call[..2].iter().any(|word| word == name)), "{name}");
            for call in calls {
                Command::try_parse_from(&call).unwrap_or_else(|error| panic!("{call:?}: {error}"));
            }
            let bare = command.get_arguments().find(|argument| argument.get_help().is_none());
            assert_eq!(bare.map(clap::Arg::get_id), None, "an option of {name} has no help");
        }
    }
}
