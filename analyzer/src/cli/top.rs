//! `poolscope top`.

use std::path::PathBuf;

use serde::Serialize;

use super::arguments::most_rows;
use super::context::{Choice, Context};
use super::patterns::PatternFlags;
use crate::analysis::moment::Moment;
use crate::analysis::process::{self, Beside, ProcessTop};
use crate::analysis::sites::Grouping;
use crate::analysis::state::Selection;
use crate::analysis::top::{By, Churn, Request, Sort, Top};
use crate::render::site_lines::Depth;
use crate::render::{churn, top::text};
use crate::scan::FilterArgs;
use crate::trace::Trace;
use crate::{Error, Result, render};

const TEXT_ROWS: usize = 10;

const EXAMPLES: &str = "\
Examples:
  poolscope top snapshot.pickle                who holds the memory at the peak
  poolscope top run/ --pool process            who holds the process's resident memory
  poolscope top run/ --at end                  what was never freed
  poolscope top run/ --since step:10           what grew from the end of step 10 on
  poolscope top run/ --by role                 a training job's weights, activations and so on
  poolscope top run/ --by phase --size 1MiB..  the large blocks, by the phase that made them
  poolscope top run/ --sort temporary          who allocates blocks only to free them at once
  poolscope top run/ --skip 'pool_|/vendor/'   name the callers of these frames instead

Filters select blocks by the event that allocated them.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, a PyTorch snapshot or a profiler trace
    input: PathBuf,
    /// peak, end, oom, a sequence id, a time (90s, -10min, 05:50), step:N, phase:NAME or a mark [default: peak, or end
    /// with --since]
    #[arg(long, value_name = "MOMENT")]
    at: Option<Moment>,
    /// Show what grew since this earlier moment
    #[arg(long, value_name = "MOMENT")]
    since: Option<Moment>,
    /// What to group blocks by [default: site]
    #[arg(long, value_enum)]
    by: Option<By>,
    /// What to rank by. The counts are those of the whole run, or from --since to --at [default: bytes]
    #[arg(long, value_enum)]
    sort: Option<Sort>,
    /// Also show how often each site allocated up to the moment, and how long its blocks lived
    #[arg(long)]
    lifetimes: bool,
    /// The most rows; 0 for all [default: 10, or all with --json]
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,
    /// How many callers to show under each site
    #[arg(long, value_name = "N", default_value_t = 2)]
    callers: usize,
    /// Show every frame of each site's largest stack
    #[arg(long, conflicts_with = "callers")]
    full: bool,
    #[command(flatten)]
    modules: super::top_roles::Args,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
    #[command(flatten)]
    patterns: PatternFlags,
}

impl Args {
    fn depth(&self) -> Depth {
        if self.full { Depth::Full } else { Depth::Callers(self.callers) }
    }
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let trace = context.open(&args.input, &args.choice)?;
    args.patterns.apply_to(&trace);
    if args.choice.pool.as_deref() == Some(process::POOL) {
        return run_on_process(args, &trace, context);
    }
    let by_roles = args.modules.grouping(args.by);
    let pool = match by_roles {
        Some(_) => context.tensor_pool(&trace, &args.choice)?,
        None => context.pool(&trace, &args.choice)?,
    };
    let by_calls = args.sort.filter(|&sort| sort != Sort::Bytes);
    let usual = if args.since.is_some() || by_calls.is_some() { Moment::End } else { Moment::Peak };
    let limit = args.limit.unwrap_or(if args.json { 0 } else { TEXT_ROWS });
    let request = Request {
        at: args.at.clone().unwrap_or(usual),
        since: args.since.clone(),
        by: args.by,
        selection: Selection::new(&trace, &args.filters)?,
        limit: most_rows(limit),
        counts_calls: args.lifetimes || args.json && args.sort.is_some(),
        splits: None,
    };
    if let Some(grouping) = by_roles {
        return super::top_roles::run((&trace, pool), grouping, &request, args.json, context);
    }
    let depth = args.depth();
    if let Some(sort) = by_calls {
        let churn =
            context.with_progress("Counting calls", |_| Churn::of(&trace, pool, &request, sort))?;
        churn.remarks.iter().for_each(|remark| context.remark(remark));
        return if args.json {
            context.print_json(&churn)
        } else {
            context.print(churn::text(&churn, depth))
        };
    }
    let top = context.with_progress("Following blocks", |_| Top::of(&trace, pool, &request))?;
    top.remarks.iter().for_each(|remark| context.remark(remark));
    if args.at.is_none() && top.misses_growth(&trace, pool) {
        context.remark(
            "most of what grew was freed before the end, as in a clean-up; `--at peak` shows it",
        );
    }
    let is_whole_pool = args.since.is_none() && args.filters.is_empty();
    let process =
        is_whole_pool.then(|| Beside::of(&trace, pool, &request.at, top.allocated_bytes)).flatten();
    if args.json {
        return context.print_json(&WithProcess { top: &top, process });
    }
    let beside = process.map(|own| render::process::beside(&own, &top.pool)).unwrap_or_default();
    context.print(text(&top, depth) + &beside)
}

#[derive(Serialize)]
struct WithProcess<'a> {
    #[serde(flatten)]
    top: &'a Top,
    process: Option<Beside>,
}

fn run_on_process(args: &Args, trace: &Trace, context: &Context) -> Result<()> {
    if args.sort.is_some_and(|sort| sort != Sort::Bytes) || args.lifetimes {
        return Err(Error::usage(
            "`--pool process` counts pages, and knows no calls or lifetimes",
            "name a pool of events, such as `--pool heap` or `--pool mapped`",
        ));
    }
    let grouping = match args.by {
        None | Some(By::Site) if args.filters.is_empty() => Grouping::OwnLine,
        Some(By::Stack) if args.filters.is_empty() => Grouping::Stack,
        _ => {
            return Err(Error::usage(
                "`--pool process` ranks all resident bytes, by site or by stack, and takes no filters",
                "for anything else, name a pool of events, such as `--pool heap` or `--pool mapped`",
            ));
        }
    };
    let at =
        args.at.clone().unwrap_or(if args.since.is_some() { Moment::End } else { Moment::Peak });
    let limit = most_rows(args.limit.unwrap_or(if args.json { 0 } else { TEXT_ROWS }));
    let top = context.with_progress("Following blocks", |_| {
        ProcessTop::of(trace, &at, args.since.as_ref(), grouping, limit)
    })?;
    top.account.remarks.iter().for_each(|remark| context.remark(remark));
    if args.json {
        return context.print_json(&top);
    }
    context.print(render::process::text(&top, args.depth()))
}
