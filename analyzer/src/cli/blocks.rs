//! `poolscope blocks`.

use std::path::{Path, PathBuf};

use super::arguments::most_rows;
use super::context::{Choice, Context};
use crate::analysis::blocks::{Blocks, Map, Options};
use crate::analysis::moment::Moment;
use crate::analysis::state::{PoolState, Selection, needs_exact_heap};
use crate::render::blocks;
use crate::render::canvas::ImageFormat;
use crate::render::text::Format;
use crate::scan::FilterArgs;
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  poolscope blocks snapshot.pickle                       the tables at the peak
  poolscope blocks snapshot.pickle --at oom -o map.png   and the fragmentation map of a failure
  poolscope blocks snapshot.pickle --at end --list free  every free block, largest first
  poolscope blocks run/ --at end -o pages.png            a heap's pages, and who pins idle ones
  poolscope blocks run/ --list all --format csv          every block, for a spreadsheet

Filters narrow the lists of blocks. The tables and the map always cover the whole pool.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum List {
    /// Every block, by address
    All,
    /// The free blocks, from largest to smallest
    Free,
}

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, a PyTorch snapshot or a profiler trace
    input: PathBuf,
    /// peak, end, oom, a sequence id, a time (90s, -10min, 05:50), step:N, phase:NAME or a mark
    #[arg(long, value_name = "MOMENT", default_value = "peak")]
    at: Moment,
    /// Also draw the fragmentation map, as PNG or SVG
    #[arg(short, long, visible_alias = "map", value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print a list of blocks instead of the tables
    #[arg(long, value_enum, value_name = "WHICH", num_args = 0..=1, default_missing_value = "all")]
    list: Option<List>,
    /// The format of --list
    #[arg(long, value_enum, default_value_t, requires = "list", conflicts_with = "json")]
    format: Format,
    /// The most free blocks, and the most pinning blocks, under the tables; 0 for all
    #[arg(short = 'n', long, value_name = "ROWS", default_value_t = 10)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    args.output.as_deref().map(ImageFormat::of).transpose()?;
    let trace = context.open(&args.input, &args.choice)?;
    let pool = context.pool(&trace, &args.choice)?;
    needs_exact_heap(&trace, pool, "each block")?;
    let at = args.at.resolve(&trace, pool)?;
    let options = Options {
        limit: most_rows(args.limit),
        list_all_free: args.list == Some(List::Free),
        list_all_blocks: args.list == Some(List::All),
        selection: Selection::new(&trace, &args.filters)?,
    };
    let state =
        context.with_progress("Following blocks", |_| PoolState::at(&trace, pool, at.next_seq))?;
    let mut report = Blocks::of(&trace, &state, at, &options);
    if args.list.is_none() || args.output.is_some() {
        context
            .with_progress("Reading pages", |_| report.add_heap_pages(&trace, pool, options.limit));
    }
    if options.list_all_free && report.free_blocks.is_none() {
        return Err(Error::lacks(
            trace.path(),
            format!("segments for pool {}, so its free blocks are unknown", report.pool),
            "`--list all` gives the live blocks; a PyTorch memory snapshot has segments",
        ));
    }
    report.remarks.iter().for_each(|remark| context.remark(remark));
    if !args.filters.is_empty() && args.list.is_none() {
        context.remark("filters narrow only the lists of blocks: see --list");
    }

    if let Some(path) = &args.output {
        let name = crate::render::text::file_name(trace.path());
        let canvas = match report.heap.as_ref().filter(|pages| pages.is_worth_drawing()) {
            Some(pages) => blocks::heap_map(&name, &report.pool, pages),
            None => blocks::map(&name, &report, &Map::of(&trace, &state)),
        };
        context.write_image(path, &canvas)?;
        if path == Path::new("-") {
            return Ok(());
        }
    }
    let rows = if options.list_all_free { &report.free_blocks } else { &report.blocks };
    match rows {
        _ if args.json => context.print_json(&report),
        Some(rows) => context.print(blocks::list(&report, rows, args.format)),
        None => context.print(blocks::text(&report)),
    }
}
