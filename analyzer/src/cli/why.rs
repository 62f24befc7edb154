//! `poolscope why`.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::context::{Choice, Context};
use super::patterns::PatternFlags;
use crate::analysis::casualty::Casualty;
use crate::analysis::interest::{self, Claim, Interest};
use crate::diagnose::why::pasted::Explained;
use crate::diagnose::why::{Request, Why};
use crate::input::{Evidence, Pasted};
use crate::scan::find_pool;
use crate::{Result, input, render, units};

const EXAMPLES: &str = "\
Examples:
  poolscope why snapshot.pickle                     the last failure, or else the peak
  poolscope why snapshot.pickle --capacity 80GiB    also count the memory outside the pool
  poolscope why runs/train                          the process that failed first
  dmesg | poolscope why -                           the kernel's report of a kill, or PyTorch's error
  poolscope why run/ --pool process                 all resident memory, in parts that add up";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, a PyTorch memory snapshot or profiler trace, or a log with an error in it
    input: PathBuf,
    /// The failed allocation to explain, counted from 1 [default: the last]
    #[arg(long, value_name = "N")]
    failure: Option<u64>,
    /// The device's whole memory, which a snapshot does not record
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    capacity: Option<u64>,
    /// Do not replay an idle heap on other allocators, which takes as much memory as the heap had
    #[arg(long)]
    no_replay: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    patterns: PatternFlags,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let paths = context.select(&[&args.input], &args.choice)?;
    let trace = match &paths[..] {
        [path] => {
            let options = &args.choice.options;
            match context.with_progress("Reading", |_| input::open_evidence(path, options))? {
                Evidence::Pasted(pasted) => return explain_text(path, pasted, args, context),
                Evidence::Trace(trace) if args.choice.admits(&trace) => context.adopt(*trace),
                Evidence::Trace(_) => return Err(args.choice.no_such_process(&args.input)),
            }
        }
        paths => context.open_one_of(paths, &args.input, &args.choice)?,
    };
    args.patterns.apply_to(&trace);
    let request = Request {
        pool: args.choice.event_pool(&trace).map(|name| find_pool(&trace, name)).transpose()?,
        failure: args.failure,
        device_bytes: args.capacity,
        of_process: args.choice.names_process(&trace),
    };
    let mut why =
        context.with_progress("Replaying", |progress| Why::of(&trace, &request, progress))?;
    context.with_progress("Replaying the heap", |progress| {
        why.examine_idle_heap(&trace, !args.no_replay, progress)
    });
    if paths.len() > 1 {
        why.failed_processes = casualties(&paths, &args.choice, context);
    }
    why.remarks.iter().for_each(|remark| context.remark(remark));
    if args.json { context.print_json(&why) } else { context.print(render::why::text(&why)) }
}

fn explain_text(path: &Path, pasted: Pasted, args: &Args, context: &Context) -> Result<()> {
    let why = Explained::of(path, pasted, args.failure, args.capacity)?;
    why.remarks.iter().for_each(|remark| context.remark(remark));
    if args.json {
        context.print_json(&why)
    } else {
        context.print(render::why::pasted::text(&why))
    }
}

/// The processes that failed, in order. Traces that cannot be read have been named already.
fn casualties(paths: &[PathBuf], choice: &Choice, context: &Context) -> Vec<Casualty> {
    let examine = |path: &PathBuf| {
        let trace = input::open(path, &choice.options).ok()?;
        let (candidate, has_pool) = choice.candidate(&trace);
        choice.admits(&trace).then(|| (candidate, Casualty::of(&trace).filter(|_| has_pool)))
    };
    let (run, found): (Vec<_>, Vec<_>) =
        context.with_progress("Reading", |_| paths.par_iter().filter_map(examine).unzip());
    let rated = |(found, interest): (Option<Casualty>, Interest)| {
        Some(Casualty { is_bystander: interest.claim == Claim::Size, ..found? })
    };
    let mut casualties =
        Vec::from_iter(found.into_iter().zip(interest::rate(&run)).filter_map(rated));
    casualties.sort_by_key(Casualty::order);
    casualties
}
