//! `poolscope convert`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use super::context::{Choice, Context};
use crate::analysis::sites::embed_symbols;
use crate::export::copy::{Scrubber, TraceCopy};
use crate::scan::FilterArgs;
use crate::{Error, Result, units};

const EXAMPLES: &str = "\
Examples:
  poolscope convert snapshot.pickle -o job.pscope        read a large file once, not every time
  poolscope convert run/ --scrub -o shared.pscope        a copy to attach to a bug report
  poolscope convert run/ --step 10..12 -o part.pscope    three steps, with what was live before

The copy holds the names of native frames, so it can be read on another machine.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, or a file of any format that poolscope imports
    input: PathBuf,
    /// The new trace; - for standard output
    #[arg(short, long, value_name = "FILE.pscope")]
    output: PathBuf,
    /// Remove user names, host names, directories, the command line and the environment
    #[arg(long)]
    scrub: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let is_piped = args.output == Path::new("-");
    if is_piped && io::stdout().is_terminal() {
        return Err(Error::usage("a trace is not text", "name a file with -o, or redirect it"));
    }
    // A bad output is refused before a long import.
    context.expand(&[&args.input])?;
    let mut output = context.create_private(&args.output)?;
    let trace = context.open(&args.input, &args.choice)?;

    let mut copy = context.with_progress("Selecting", |_| {
        TraceCopy::plan(&trace, &args.filters, args.choice.pool.as_deref())
    })?;
    let symbols = context.with_progress("Resolving symbols", |_| embed_symbols(&trace));
    symbols.remarks.iter().for_each(|remark| context.remark(remark));
    copy.add_notes(symbols.notes);
    let own_names = ["USER", "USERNAME", "HOSTNAME"].map(|name| std::env::var(name).ok());
    let scrubber = args.scrub.then(|| Scrubber::new(&trace, own_names.into_iter().flatten()));

    let written = context
        .with_progress("Writing", |progress| copy.write(scrubber.as_ref(), &mut output, progress));
    let events = written.map_err(|cause| output.error(cause))?;
    output.finish()?;
    if !is_piped {
        let of = trace.whole().map(|whole| whole.events).filter(|&all| all != events);
        let held = match of {
            Some(all) => {
                format!(", with {} of {}", units::count(events), units::counted(all, "event"))
            }
            None if events > 0 => format!(", with {}", units::counted(events, "event")),
            None => String::new(),
        };
        context.remark(format!("wrote {}{held}", args.output.display()));
    }
    Ok(())
}
