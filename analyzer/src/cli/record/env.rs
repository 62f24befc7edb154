//! `poolscope env`.

use poolscope_recorder::launch;

use super::Settings;
use crate::cli::context::Context;
use crate::render::text;
use crate::{Error, Result};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  env $(poolscope env -o /data/traces) ./worker
  eval \"$(poolscope env -o /data/traces --export)\"
  poolscope env -o /data/traces --json

The directory and this executable must be at the same paths wherever the variables are used.")]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Print `export` commands for a shell
    #[arg(long, conflicts_with = "json")]
    export: bool,
    /// Print one JSON object, as Ray's `env_vars` takes
    #[arg(long)]
    json: bool,
    /// Keep the preload library out of the directory, as the Python package wants
    #[arg(long, hide = true)]
    this_host: bool,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let options = args.settings.make_room("run", context)?;
    let directory = options.directory.clone();
    let variables = launch::environment(options, args.this_host)
        .map_err(|cause| Error::write(&directory, cause))?;
    if !args.settings.records_pools() {
        context.remark("with --pools none nothing is preloaded, so only programs that link the recorder get a trace");
    }
    let mut pairs = Vec::new();
    for (name, value) in variables.into_iter().filter(|(_, value)| !value.is_empty()) {
        let unprintable = |_| {
            Error::usage(
                format!("{name} would not be valid UTF-8"),
                "choose a directory with a plain name",
            )
        };
        pairs.push((name, value.into_string().map_err(unprintable)?));
    }
    if args.json {
        return context
            .print_json(&pairs.into_iter().collect::<std::collections::BTreeMap<_, _>>());
    }
    let prefix = if args.export { "export " } else { "" };
    let line = |(name, value): (&str, String)| {
        format!("{prefix}{name}={}\n", text::shell_command(&[value]))
    };
    context.print(pairs.into_iter().map(line).collect::<String>())
}
