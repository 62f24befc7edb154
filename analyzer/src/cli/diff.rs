//! `poolscope diff`.

use std::path::PathBuf;

use super::arguments::most_rows;
use super::context::{Choice, Context};
use crate::analysis::diff::{Diff, Request};
use crate::analysis::moment::Moment;
use crate::analysis::outcome::main_pool;
use crate::render::diff::report;
use crate::render::text::Format;
use crate::scan::{FilterArgs, find_pool};
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  poolscope diff main/ branch/                  what changed at the peak, and who is behind it
  poolscope diff main/ branch/ --at end         who holds more at exit
  poolscope diff a.pickle b.pickle --markdown   for a pull request";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The earlier run: a trace, a run directory, or a file to import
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
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let before = context.open(&args.before, &args.choice)?;
    let after = context.open(&args.after, &args.choice)?;
    for trace in [&before, &after] {
        let meta = trace.meta();
        if meta.pools.is_empty() && meta.samples.iter().all(|sample| sample.1.rss_bytes.is_none()) {
            let help = "`diff` compares traces; `poolscope trend` judges a series";
            return Err(Error::lacks(trace.path(), "pools, and no samples of RSS", help));
        }
    }
    let has_pools = !after.meta().pools.is_empty() || args.choice.pool.is_some();
    let after_pool = has_pools.then(|| context.pool(&after, &args.choice)).transpose()?;
    let name = after_pool.and_then(|pool| after.meta().pool(pool)).map(|pool| pool.name.as_str());
    // The same job may have run on another GPU.
    let before_pool = match name.map(|name| find_pool(&before, name)) {
        Some(Ok(pool)) => Some(pool),
        Some(Err(error)) if args.choice.pool.is_some() => return Err(error),
        _ => main_pool(&before)
            .filter(|pool| find_pool(&after, &pool.name).is_err())
            .map(|pool| pool.id),
    };
    let request = Request {
        at: args.at.clone(),
        filters: args.filters.clone(),
        only_given_pools: args.choice.pool.is_some(),
        limit: most_rows(args.limit),
    };
    let diff = context.with_progress("Comparing", |progress| {
        Diff::of((&before, before_pool), (&after, after_pool), &request, progress)
    })?;
    diff.remarks.iter().for_each(|remark| context.remark(remark));
    let format = if args.markdown { Format::Markdown } else { Format::Text };
    if args.json { context.print_json(&diff) } else { context.print(report(&diff, format)) }
}
