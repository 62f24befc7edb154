//! `poolscope export`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::context::{Choice, Context};
use crate::analysis::moment::Moment;
use crate::analysis::sites::{Sort, Stacks};
use crate::analysis::summary::{Request, TraceSummary};
use crate::export::parquet::{self, Partition};
use crate::export::{Extent, Profile, folded, perfetto, pprof};
use crate::scan::{Filter, FilterArgs, Progress};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

const EXAMPLES: &str = "\
Examples:
  poolscope export run/ --format perfetto -o run.pftrace       open it in ui.perfetto.dev
  poolscope export run/ --format pprof --at peak -o peak.pb.gz
  poolscope export run/ --format folded --sort temporary -o - | flamegraph.pl > churn.svg
  poolscope export runs/* --format parquet -o fleet/           query it with DuckDB or Spark";

/// Each Parquet writer holds a row group, so their number is bounded on machines of many cores.
const MOST_WRITERS: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Tables of events, samples, stacks and runs, in a directory partitioned by run, host and rank
    Parquet,
    /// A timeline of counters, phases and failures
    Perfetto,
    /// Memory by call stack
    Pprof,
    /// The same as text, for flame graphs
    Folded,
}

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, run directories, or files to import
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// What to write
    #[arg(long, value_enum)]
    format: Format,
    /// The file to write, or `-` for standard output; for Parquet, a directory
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// pprof, folded: the blocks that are live at this moment [default: peak]
    #[arg(long, value_name = "MOMENT")]
    at: Option<Moment>,
    /// pprof, folded: every allocation, freed or not
    #[arg(long, conflicts_with = "at")]
    allocations: bool,
    /// pprof, folded: what to count, as in `top`: live bytes, calls, or blocks that are freed at once
    #[arg(long, value_enum, conflicts_with = "allocations")]
    sort: Option<Sort>,
    /// Perfetto: the most points in a counter; peaks are always kept [default: 300000]
    #[arg(long, value_name = "N")]
    max_points: Option<u64>,
    /// Parquet: the run's name, the same on every node [default: the trace's run id]
    #[arg(long, value_name = "NAME")]
    run: Option<String>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let by_stack = matches!(args.format, Format::Pprof | Format::Folded);
    for (option, misplaced, formats) in [
        ("--at", args.at.is_some() && !by_stack, "pprof and folded"),
        ("--allocations", args.allocations && !by_stack, "pprof and folded"),
        ("--sort", args.sort.is_some() && !by_stack, "pprof and folded"),
        (
            "--at",
            args.at.is_some() && args.sort.is_some_and(|sort| sort != Sort::Bytes),
            "live bytes",
        ),
        ("--max-points", args.max_points.is_some() && args.format != Format::Perfetto, "perfetto"),
        ("--run", args.run.is_some() && args.format != Format::Parquet, "parquet"),
    ] {
        if misplaced {
            return Err(Error::usage(format!("{option} is only for {formats}"), "leave it out"));
        }
    }
    let is_piped = args.output == Path::new("-");
    if is_piped && args.format == Format::Parquet {
        return Err(Error::usage("a Parquet export is a directory of files", "name one with -o"));
    }
    if is_piped && args.format != Format::Folded && io::stdout().is_terminal() {
        return Err(Error::usage(
            "will not write a binary file to a terminal",
            "name a file with -o",
        ));
    }
    let written = match args.format {
        Format::Parquet => tables(args, context),
        Format::Perfetto => timeline(args, context),
        Format::Pprof | Format::Folded => profiles(args, context),
    }?;
    if !is_piped {
        let traces = units::counted(written as u64, "trace");
        context.remark(format!("wrote {traces} to {}", args.output.display()));
    }
    Ok(())
}

/// Of each input, the one trace and pool that `top` would pick.
fn profiles(args: &Args, context: &Context) -> Result<usize> {
    let live = Extent::LiveAt(args.at.clone().unwrap_or(Moment::Peak));
    let extent = match args.sort.unwrap_or_default() {
        _ if args.allocations => Extent::Allocations,
        Sort::Bytes => live,
        sort => Extent::Calls(sort),
    };
    let mut profiles = Vec::new();
    for input in &args.inputs {
        let trace = context.open(input, &args.choice)?;
        let pool = context.pool(&trace, &args.choice)?;
        let work =
            |progress: &Progress| Profile::of(&trace, pool, &extent, &args.filters, progress);
        let profile = context.with_progress("Reading", work)?;
        profile
            .remarks
            .iter()
            .for_each(|remark| context.remark(format!("{}: {remark}", profile.trace)));
        profiles.push(profile);
    }
    context.write_file(&args.output, |out| match args.format {
        Format::Pprof => pprof::write(&profiles, &extent, out),
        _ => folded::write(&profiles, out),
    })?;
    Ok(profiles.len())
}

fn timeline(args: &Args, context: &Context) -> Result<usize> {
    let paths = context.select(&args.inputs, &args.choice)?;
    let mut output = context.create(&args.output)?;
    let mut writer = perfetto::Writer::new(&mut output, paths.len() > 1);
    let mut batch = Batch::default();
    for path in &paths {
        let Some((trace, filter)) = batch.open(path, args) else { continue };
        let most_points = args.max_points.unwrap_or(300_000);
        let remarks =
            context.with_progress("Writing", |bar| writer.add(&trace, &filter, most_points, bar));
        for remark in remarks.map_err(|cause| Error::write(&args.output, cause))? {
            context.remark(format!("{}: {remark}", path.display()));
        }
        context.remark_on_samples(&trace, &filter);
        context.review(&trace);
    }
    let written = batch.finish(args, context)?;
    output.finish().map(|()| written)
}

fn tables(args: &Args, context: &Context) -> Result<usize> {
    let paths = context.select(&args.inputs, &args.choice)?;
    let queue = Mutex::new(paths.iter());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let batches: Result<Vec<Batch>> = context.with_progress("Writing", |progress| {
        progress.expect(paths.len() as u64);
        let work = |_| {
            let mut batch = Batch::default();
            while let Some(path) = next() {
                if let Some((trace, filter)) = batch.open(path, args) {
                    context.remark_on_samples(&trace, &filter);
                    write_tables(&trace, &filter, args, context)?;
                }
                progress.advance(1);
            }
            Ok(batch)
        };
        (0..MOST_WRITERS.min(rayon::current_num_threads())).into_par_iter().map(work).collect()
    });
    let mut all = Batch::default();
    for batch in batches? {
        all.opened += batch.opened;
        all.unreadable.extend(batch.unreadable);
        all.unselected.extend(batch.unselected);
    }
    all.finish(args, context)
}

fn write_tables(trace: &Trace, filter: &Filter, args: &Args, context: &Context) -> Result<()> {
    let partition = Partition::of(trace, args.run.as_deref());
    let (key, stacks) = (&partition.key, Stacks::all(trace));
    let file = |table: &str| -> Result<PathBuf> {
        let path = args.output.join(partition.file(table));
        let directory = path.parent().unwrap_or(&args.output);
        std::fs::create_dir_all(directory).map_err(|cause| Error::write(directory, cause))?;
        Ok(path)
    };
    context.write_file(&file("events")?, |out| parquet::events(trace, key, filter, out))?;
    context.write_file(&file("samples")?, |out| parquet::samples(trace, key, filter, out))?;
    context.write_file(&file("stacks")?, |out| parquet::stacks(trace, key, &stacks, out))?;
    // This comes last, so that a trace that is listed in `runs` is whole in the other tables.
    let request = Request { brief: true, ..Default::default() };
    let summary = TraceSummary::of(trace, &request, &Progress::default());
    context.write_file(&file("runs")?, |out| parquet::runs(trace, key, &summary, out))?;
    stacks.remarks().iter().for_each(|remark| context.remark(remark));
    if !trace.meta().series.is_empty() && trace.meta().samples.is_empty() {
        let path = trace.path().display();
        context.warn(format!("{path}: a series has no table here; `trend -o FILE.csv` writes it"));
    }
    context.review(trace);
    Ok(())
}

/// What became of the traces that were to be exported. One bad trace does not stop the others.
#[derive(Default)]
struct Batch {
    opened: usize,
    unreadable: Vec<Error>,
    /// Traces that lack the pool, phase or step that was asked for.
    unselected: Vec<Error>,
}

impl Batch {
    fn open(&mut self, path: &Path, args: &Args) -> Option<(Trace, Filter)> {
        let trace =
            input::open(path, &args.choice.options).map_err(|e| self.unreadable.push(e)).ok();
        let trace = trace.filter(|trace| args.choice.admits(trace))?;
        let filter = args.filters.resolve(&trace, args.choice.pool.as_deref());
        let filter = filter.map_err(|error| self.unselected.push(error)).ok()?;
        self.opened += 1;
        Some((trace, filter))
    }

    fn finish(self, args: &Args, context: &Context) -> Result<usize> {
        if self.opened == 0 {
            let first = self.unreadable.into_iter().chain(self.unselected).next();
            return Err(first.unwrap_or_else(|| args.choice.no_such_process(&args.inputs[0])));
        }
        self.unreadable.iter().for_each(|error| context.skipped(error));
        self.unselected.iter().for_each(|error| context.remark(format!("left out: {error}")));
        Ok(self.opened)
    }
}
