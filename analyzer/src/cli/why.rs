//! `poolscope why`.

use std::path::PathBuf;

use rayon::prelude::*;

use super::context::{Choice, Context};
use crate::analysis::why::{Casualty, Request, Why};
use crate::scan::find_pool;
use crate::{Result, input, render, units};

const EXAMPLES: &str = "\
Examples:
  poolscope why snapshot.pickle                     the last failure, or else the peak
  poolscope why snapshot.pickle --capacity 80GiB    also count the memory outside the pool
  poolscope why runs/train                          the process that failed first";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, or a PyTorch memory snapshot or profiler trace
    input: PathBuf,
    /// The failed allocation to explain, counted from 1 [default: the last]
    #[arg(long, value_name = "N")]
    failure: Option<u64>,
    /// The device's whole memory, which a snapshot does not record
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    capacity: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let paths = context.expand(&[&args.input])?;
    let casualties =
        if paths.len() > 1 { casualties(&paths, &args.choice, context) } else { Vec::new() };
    let first = Casualty::first(casualties.iter().map(|(casualty, _)| casualty));
    let input = first.map_or(&args.input, |index| casualties[index].1);
    if first.is_some() {
        context.remark(format!(
            "using {}, the first of {} traces to run out of memory or be killed; --process chooses another",
            input.display(),
            paths.len()
        ));
    }
    let trace = context.open(input, &args.choice)?;
    let request = Request {
        pool: args.choice.pool.as_deref().map(|name| find_pool(&trace, name)).transpose()?,
        failure: args.failure,
        device_bytes: args.capacity,
    };
    let mut why =
        context.with_progress("Replaying", |progress| Why::of(&trace, &request, progress))?;
    why.failed_processes = casualties.into_iter().map(|(casualty, _)| casualty).collect();
    why.remarks.iter().for_each(|remark| context.remark(remark));
    if args.json { context.print_json(&why) } else { context.print(render::why::text(&why)) }
}

/// The processes that failed, in order. Unless one is to be explained, nothing is said of the
/// traces that cannot be read, since [`Context::open`] then goes through them again.
fn casualties<'a>(
    paths: &'a [PathBuf],
    choice: &Choice,
    context: &Context,
) -> Vec<(Casualty, &'a PathBuf)> {
    let examine = |path: &PathBuf| {
        let trace = input::open(path, &choice.options)?;
        let has_pool = choice.pool.as_deref().is_none_or(|name| find_pool(&trace, name).is_ok());
        Ok(Casualty::of(&trace).filter(|_| has_pool && choice.admits(&trace)))
    };
    let examined: Vec<Result<_>> =
        context.with_progress("Reading", |_| paths.par_iter().map(examine).collect());
    let found = examined
        .iter()
        .zip(paths)
        .filter_map(|(found, path)| Some((found.as_ref().ok()?.clone()?, path)));
    let mut casualties: Vec<(Casualty, _)> = found.collect();
    casualties.sort_by_key(|(casualty, _)| casualty.order());
    if Casualty::first(casualties.iter().map(|(casualty, _)| casualty)).is_some() {
        examined
            .iter()
            .filter_map(|found| found.as_ref().err())
            .for_each(|error| context.skipped(error));
    }
    casualties
}
