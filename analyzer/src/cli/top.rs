//! `poolscope top`.

use std::path::PathBuf;

use super::arguments::most_rows;
use super::context::{Choice, Context};
use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::state::Selection;
use crate::analysis::top::{By, Request, Top};
use crate::render::top::{Depth, text};
use crate::scan::FilterArgs;

const TEXT_ROWS: usize = 10;

const EXAMPLES: &str = "\
Examples:
  poolscope top snapshot.pickle                who holds the memory at the peak
  poolscope top run/ --at end                  what was never freed
  poolscope top run/ --since step:10           what grew from the end of step 10 on
  poolscope top run/ --by phase --size 1MiB..  the large blocks, by the phase that made them

Filters select blocks by the event that allocated them.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, a PyTorch snapshot or a profiler trace
    input: PathBuf,
    /// peak, end, oom, a sequence id, a time, step:N, phase:NAME or a mark [default: peak, or end
    /// with --since]
    #[arg(long, value_name = "MOMENT")]
    at: Option<Moment>,
    /// Show what grew since this earlier moment
    #[arg(long, value_name = "MOMENT")]
    since: Option<Moment>,
    /// What to group blocks by [default: site]
    #[arg(long, value_enum)]
    by: Option<By>,
    /// The most rows; 0 for all [default: 10, or all with --json]
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,
    /// How many callers to show under each site
    #[arg(long, value_name = "N", default_value_t = 2)]
    callers: usize,
    /// Show every frame of each site's largest stack
    #[arg(long, conflicts_with = "callers")]
    full: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let trace = context.open(&args.input, &args.choice)?;
    let pool = context.pool(&trace, &args.choice)?;
    let usual = if args.since.is_some() { Moment::End } else { Moment::Peak };
    let limit = args.limit.unwrap_or(if args.json { 0 } else { TEXT_ROWS });
    let request = Request {
        at: args.at.clone().unwrap_or(usual),
        since: args.since.clone(),
        by: args.by,
        selection: Selection::new(&trace, &args.filters)?,
        limit: most_rows(limit),
    };
    let top = context.with_progress("Following blocks", |_| Top::of(&trace, pool, &request))?;
    top.remarks.iter().for_each(|remark| context.remark(remark));
    if args.at.is_none() && top.misses_growth(&trace, pool) {
        context.remark(
            "most of what grew was freed before the end, as in a clean-up; `--at peak` shows it",
        );
    }
    if args.json {
        return context.print_json(&top);
    }
    context.print(text(&top, if args.full { Depth::Full } else { Depth::Callers(args.callers) }))
}
