//! `poolscope table`.

use std::io::Write;
use std::path::PathBuf;

use poolscope_schema::Kind;

use super::arguments::extension;
use super::context::{Choice, Context};
use crate::export::table::{Column, EventTable, Separator, samples_table};
use crate::render::text::Format;
use crate::scan::{Filter, FilterArgs, Progress};
use crate::trace::Trace;
use crate::{Error, Result};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope table run/ -o events.tsv                  every allocation and free
  poolscope table run/ --size 1MiB.. --columns +time,phase
  poolscope table snapshot.pickle --kind failed,segment-reserved --columns all
  poolscope table run/ --samples -o samples.csv")]
pub struct Args {
    /// A trace, a run directory, or a file of any format that poolscope imports
    input: PathBuf,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    output: PathBuf,
    /// The format, where the file's extension does not say [default: tsv; csv for samples]
    #[arg(long, ignore_case = true)]
    format: Option<Separator>,
    /// The columns, or `all`; start with + to add to the usual six: pool, kind, seq, size,
    /// allocated, reserved. The others: active, block, address, time, thread, stream, phase, step,
    /// stack, private-pool, flags, device-free, event
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Vec<String>,
    /// Write the system samples instead; `--columns all` adds RSS, the cgroup and the GPUs
    #[arg(long, conflicts_with_all = ["kind", "size", "thread", "stream"])]
    samples: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

impl Args {
    fn separator(&self) -> Separator {
        match (self.format, extension(&self.output).as_deref()) {
            (Some(separator), _) => separator,
            (_, Some("tsv")) => Separator::Tab,
            (_, Some("csv")) => Separator::Comma,
            _ if self.samples => Separator::Comma,
            _ => Separator::Tab,
        }
    }
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let trace = context.open(&args.input, &args.choice)?;
    let filter = args.filters.resolve(&trace, args.choice.pool.as_deref())?;
    if args.samples {
        return write_samples(&trace, &filter, args, context);
    }
    let columns = Column::list(&args.columns)?;
    let meta = trace.meta();
    if meta.pools.is_empty() && !(meta.samples.is_empty() && meta.series.is_empty()) {
        let help = match meta.samples.is_empty() {
            true => "it is a series of sizes: try `poolscope plot` or `poolscope trend`",
            false => "it has system samples: add --samples",
        };
        return Err(Error::lacks(trace.path(), "allocation events", help));
    }
    let usual = args.filters.kind.is_empty();
    let filter = if usual { filter.only_kinds(&[Kind::Allocate, Kind::Free]) } else { filter };
    context.remark_on_samples(&trace, &filter);
    let table = EventTable::new(&trace, &filter, &columns, args.separator());
    let mut output = context.create(&args.output)?;
    let rows = match output.is_terminal() {
        true => table.write(&mut output, &Progress::default()),
        false => context.with_progress("Writing", |progress| table.write(&mut output, progress)),
    };
    if rows.map_err(|cause| output.error(cause))? == 0 {
        if !args.filters.is_empty() {
            return Err(args.filters.nothing_selected(&trace));
        }
        context.remark(format!("{} has no allocations or frees to list", trace.path().display()));
        output.write_all(table.header().as_bytes()).map_err(|cause| output.error(cause))?;
    }
    output.finish()
}

fn write_samples(trace: &Trace, filter: &Filter, args: &Args, context: &Context) -> Result<()> {
    let samples = &trace.meta().samples;
    if samples.is_empty() {
        return Err(Error::lacks(trace.path(), "samples", "`poolscope record` takes them"));
    }
    if !args.columns.is_empty() && args.columns != ["all"] {
        return Err(Error::usage("samples have fixed columns", "give `--columns all`, or none"));
    }
    // An mprof file knows nothing of the machine, so the usual columns alone would be empty.
    let wide =
        !args.columns.is_empty() || samples.iter().all(|(_, s)| s.machine_used_bytes.is_none());
    let table = samples_table(trace, filter, wide);
    if table.is_empty() {
        let needed = format!("sample that the filters select ({})", args.filters.describe());
        return Err(Error::lacks(trace.path(), needed, "widen the filters, or leave them out"));
    }
    let format = if args.separator() == Separator::Tab { Format::Tsv } else { Format::Csv };
    context.create(&args.output)?.finish_with(table.render(format).as_bytes())
}
