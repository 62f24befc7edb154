//! `poolscope top`.

use super::context::Context;
use crate::{Error, Result};

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_args: &Args, _context: &Context) -> Result<()> {
    Err(Error::usage("this build has no `top` command", "see `poolscope --help`"))
}
