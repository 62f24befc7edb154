//! `poolscope diff`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::arguments::most_rows;
use super::context::{Choice, Context};
use super::patterns::PatternFlags;
use crate::analysis::diff::{Diff, Request, Side};
use crate::analysis::interest::{self, Candidate};
use crate::analysis::moment::Moment;
use crate::analysis::process;
use crate::analysis::summary::{self, PoolReport, Runs, TraceSummary};
use crate::input::Opened;
use crate::render::diff::report;
use crate::render::text::Format;
use crate::scan::{FilterArgs, Progress, find_pool_among};
use crate::trace::Trace;
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  poolscope diff main/ branch/                  what changed at the peak, and who is behind it
  poolscope diff main/ branch/ --at end         who holds more at exit
  poolscope diff main/ branch/ --pool process   all resident memory, by part and by holder
  poolscope diff a.pickle b.pickle --markdown   for a pull request";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The earlier run: a trace, a run directory, a file to import, or a saved `summary --json`
    before: PathBuf,
    /// The later run
    after: PathBuf,
    /// The moment of each run at which call sites are compared
    #[arg(long, value_name = "MOMENT", default_value = "peak")]
    at: Moment,
    /// How many call sites to show; 0 for all
    #[arg(short = 'n', long, value_name = "N", default_value_t = 15)]
    limit: usize,
    /// Print the report as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
    #[command(flatten)]
    patterns: PatternFlags,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let before = context.open_or_saved(&args.before, &args.choice)?;
    let after = context.open_or_saved(&args.after, &args.choice)?;
    let (mut was, mut is) =
        (side(&before, &args.before, args, context)?, side(&after, &args.after, args, context)?);
    let of_process = args.choice.pool.as_deref() == Some(process::POOL)
        && pool_named(&is.summary, process::POOL).is_err();
    if of_process {
        if !args.filters.is_empty() {
            let message = "filters select events, and `--pool process` compares pages";
            return Err(Error::usage(message, "choose the moment with --at, as in `--at step:10`"));
        }
    } else if let Some(name) = &args.choice.pool {
        for side in [&mut is, &mut was] {
            side.pool = Some(pool_named(&side.summary, name)?.name.clone());
        }
    } else {
        let has = |side: &Side, name: &String| pool_named(&side.summary, name).is_ok();
        is.pool = is.summary.main_pool.clone();
        // The same job may have run on another GPU.
        let stand_in = was.summary.main_pool.clone().filter(|name| !has(&is, name));
        was.pool = is.pool.clone().filter(|name| has(&was, name)).or(stand_in);
        if let Some(name) = is.pool.as_ref().filter(|_| is.summary.pools.len() > 1) {
            context.remark(format!("using pool {name} for call sites; --pool chooses another"));
        }
    }
    let request = Request {
        at: args.at.clone(),
        filters: args.filters.clone(),
        only_given_pools: args.choice.pool.is_some(),
        of_process,
        limit: most_rows(args.limit),
    };
    let diff = context.with_progress("Comparing", |_| Diff::of(was, is, &request))?;
    diff.remarks.iter().for_each(|remark| context.remark(remark));
    let format = if args.markdown { Format::Markdown } else { Format::Text };
    if args.json { context.print_json(&diff) } else { context.print(report(&diff, format)) }
}

fn side<'a>(
    opened: &'a Opened<Arc<Trace>, Runs>,
    input: &Path,
    args: &Args,
    context: &Context,
) -> Result<Side<'a>> {
    let (summary, trace) = match opened {
        Opened::Trace(trace) => {
            args.patterns.apply_to(trace);
            let filter = args.filters.resolve(trace, None)?;
            let request = summary::Request { filter, ..Default::default() };
            let summarize = |progress: &Progress| TraceSummary::of(trace, &request, progress);
            (context.with_progress("Summing", summarize), Some(&**trace))
        }
        Opened::Saved(runs) => (saved_trace(runs, input, args, context)?, None),
    };
    let has_rss = summary.system.as_ref().is_some_and(|system| system.peak_rss_bytes.is_some());
    if summary.pools.is_empty() && !has_rss {
        let help = "`diff` compares traces; `poolscope trend` judges a series";
        return Err(Error::lacks(Path::new(&summary.path), "pools, and no samples of RSS", help));
    }
    Ok(Side { summary, trace, pool: None })
}

/// The trace that would have been picked from the run itself.
fn saved_trace(runs: &Runs, input: &Path, args: &Args, context: &Context) -> Result<TraceSummary> {
    let traces = args.choice.saved_traces(runs.clone(), input, &args.filters)?;
    let are_several = traces.len() > 1;
    let pool = |trace| args.choice.pool.as_deref().map(|name| pool_named(trace, name).ok());
    let run = traces.iter().map(|trace| Candidate::of_summary(trace, pool(trace).flatten()));
    let rated = traces.iter().zip(interest::rate(&run.collect::<Vec<_>>())).rev();
    let best =
        rated.max_by_key(|&(trace, interest)| (!matches!(pool(trace), Some(None)), interest));
    let best = best.map(|(trace, _)| trace.clone());
    let best = best.ok_or_else(|| match args.choice.process {
        Some(_) => args.choice.no_such_process(input),
        None => Error::lacks(input, "traces", "save it again with `poolscope summary RUN --json`"),
    })?;
    if are_several {
        let (path, input) = (&best.path, input.display());
        context.remark(format!("using {path} of the traces in {input}; --process chooses another"));
    }
    Ok(best)
}

fn pool_named<'a>(summary: &'a TraceSummary, name: &str) -> Result<&'a PoolReport> {
    let names: Vec<&str> = summary.pools.iter().map(|pool| pool.name.as_str()).collect();
    Ok(&summary.pools[find_pool_among(Path::new(&summary.path), &names, name)?])
}
