//! `poolscope mark`.

use std::path::Path;

use poolscope_recorder::launch;

use crate::{Error, Result};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples, in a script that runs under `poolscope record`:
  poolscope mark \"data loaded\"

Outside a recording it does nothing. Appending a line to the file $POOLSCOPE_MARKS does the same.")]
pub struct Args {
    /// The name of this instant
    name: String,
}

pub fn run(args: &Args) -> Result<()> {
    launch::mark(&args.name)
        .map_err(|cause| Error::write(Path::new("the recording's marks"), cause))
}
