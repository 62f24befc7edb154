//! `poolscope plot`.

use std::path::{Path, PathBuf};

use poolscope_schema::Columns;
use poolscope_schema::note::Pool;
use rayon::prelude::*;

use super::context::{Choice, Context, default_output};
use crate::analysis::chart::{
    Chart, Contender, Gauge, LineChart, Options, Overlay, ResidentChart, RoleChart, XAxis,
};
use crate::analysis::moment::Moment;
use crate::analysis::outcome::{self, Outcome};
use crate::analysis::process;
use crate::analysis::roles::Roles;
use crate::render::canvas::{Canvas, ImageFormat};
use crate::render::chart::{
    Heading, line_chart, overlay_chart, paired_chart, resident_chart, role_chart,
};
use crate::render::text::{self, file_name};
use crate::scan::{Filter, FilterArgs, Progress};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

/// An overlay keeps about this many columns of all its traces together.
const OVERLAY_COLUMNS: usize = 200_000;
/// A shorter run has a handful of samples, and the ticks of the heap's clock would show as columns.
const LEAST_TIMED_US: u64 = 5_000_000;

#[derive(Debug, Default, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope plot snapshot.pickle                      writes snapshot.png
  poolscope plot run/ --log --x time -o chart.svg
  poolscope plot run/ --step 10..12 --size 1MiB..     large requests of three steps
  poolscope plot run/ --samples                       with RSS, or the GPU's own figure
  poolscope plot run/ --pool process                  all resident memory, stacked by part
  poolscope plot run/ --by role                       weights, activations and so on, stacked
  poolscope plot run/ --ranks                         every rank's allocated total")]
pub struct Args {
    /// A trace, a run directory, or a file that poolscope imports; several are overlaid
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The picture to write, .png or .svg [default: the input's name with .png, here]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The x axis [default: seq; time with samples, in a run of 5 s or more]
    #[arg(long = "x", short = 'x', alias = "x-axis", value_name = "AXIS", ignore_case = true)]
    axis: Option<XAxis>,
    /// Put request sizes on a logarithmic scale
    #[arg(long, alias = "log-scale")]
    log: bool,
    /// Overlay system samples: RSS, or a GPU pool's device; or those named, as --samples=rss,cgroup
    #[arg(long, value_name = "WHICH", num_args = 0.., require_equals = true, value_delimiter = ',')]
    samples: Option<Vec<Gauge>>,
    /// Overlay the allocated totals of a run's ranks, or of its processes
    #[arg(long, alias = "overlay", conflicts_with = "samples")]
    ranks: bool,
    /// Stack a training job's tensors by what they are for
    #[arg(long, value_name = "WHAT", value_parser = ["role"], conflicts_with_all = ["samples", "ranks", "log"])]
    by: Option<String>,
    /// Decode every event, even where summaries would do
    #[arg(long)]
    exact: bool,
    /// The title, in place of the pool and the command
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let output = args.output.clone().unwrap_or_else(|| default_output(&args.inputs[0], "png"));
    ImageFormat::of(&output)?;
    let canvas = match args.inputs.as_slice() {
        [input] if !args.ranks => draw(&*context.open(input, &args.choice)?, args, context)?,
        _ if args.by.is_some() => {
            return Err(Error::usage("`--by role` draws one run", "`poolscope diff` compares two"));
        }
        _ => draw_overlay(args, context)?,
    };
    context.write_image(&output, &canvas)?;
    if output != Path::new("-") {
        context.remark(format!("wrote {}", output.display()));
    }
    Ok(())
}

/// The chart that fits what the trace holds.
pub(super) fn draw(trace: &Trace, args: &Args, context: &Context) -> Result<Canvas> {
    let meta = trace.meta();
    let filter = args.filters.resolve(trace, args.choice.event_pool(trace))?;
    if args.by.is_some() {
        return draw_roles(trace, &filter, args, context);
    }
    if args.choice.names_process(trace) {
        return draw_process(trace, &filter, args);
    }
    if args.samples.is_some() && meta.samples.is_empty() {
        return Err(Error::lacks(trace.path(), "samples", "`poolscope record` takes them"));
    }
    if meta.pools.is_empty() && !(meta.series.is_empty() && meta.samples.is_empty()) {
        return draw_lines(trace, &filter, args);
    }
    let no_pool = Pool { has_request_sizes: true, ..Pool::default() };
    let chosen = (!meta.pools.is_empty()).then(|| context.pool(trace, &args.choice)).transpose()?;
    let pool = chosen.and_then(|id| meta.pool(id)).unwrap_or(&no_pool);
    let options = options(trace, pool, args);
    let chart =
        context.with_progress("Drawing", |p| Chart::of(trace, pool, &filter, &options, p))?;
    if chart.events == 0 && !args.filters.is_empty() {
        return Err(args.filters.nothing_selected(trace));
    } else if chart.events == 0 {
        context.remark(format!("{} has no events to draw", trace.path().display()));
    }
    if args.samples.is_some() && chart.samples.is_empty() {
        context.warn("no sample of that kind lies in the stretch that is drawn");
    }
    Ok(paired_chart(&chart, &heading(trace, &pool.name, args)))
}

fn options(trace: &Trace, pool: &Pool, args: &Args) -> Options {
    let has_devices = trace.meta().samples.iter().any(|(_, sample)| !sample.devices.is_empty());
    let gauges = match args.samples.as_deref() {
        Some([]) if trace.meta().description(pool.id).is_on_device() && has_devices => {
            vec![Gauge::Device]
        }
        Some([]) => vec![Gauge::Rss],
        named => named.unwrap_or_default().to_vec(),
    };
    let (from_us, to_us) = trace.whole().and_then(|whole| whole.time_us).unwrap_or_default();
    let last_sample_us = trace.meta().samples.last().and_then(|(at, _)| at.time_us).unwrap_or(0);
    let is_long = to_us.max(last_sample_us).saturating_sub(from_us) >= LEAST_TIMED_US;
    let by_time = !gauges.is_empty() && trace.has(Columns::TIME) && is_long;
    let usual = Options::default();
    Options {
        axis: args.axis.unwrap_or(if by_time { XAxis::Time } else { XAxis::Seq }),
        log_sizes: args.log,
        most_decoded_events: if args.exact { u64::MAX } else { usual.most_decoded_events },
        gauges,
        ..usual
    }
}

fn draw_roles(trace: &Trace, filter: &Filter, args: &Args, context: &Context) -> Result<Canvas> {
    let (pool, axis) = (context.tensor_pool(trace, &args.choice)?, args.axis.unwrap_or(XAxis::Seq));
    let (chart, name) = context.with_progress("Following blocks", |_| {
        let roles = Roles::of(trace, pool)?;
        let chart = RoleChart::of(&roles, filter, axis, Options::default().columns)?;
        Ok::<_, Error>((chart, roles.pool_name()))
    })?;
    let chart = chart.ok_or_else(|| args.filters.nothing_selected(trace))?;
    Ok(role_chart(&chart, &heading(trace, &name, args)))
}

fn draw_process(trace: &Trace, filter: &Filter, args: &Args) -> Result<Canvas> {
    if args.log {
        let message = "parts cannot be stacked on a logarithmic scale";
        return Err(Error::usage(message, "leave out --log"));
    }
    let (axis, columns) = (args.axis.unwrap_or(XAxis::Time), Options::default().columns);
    let Some(chart) = ResidentChart::of(trace, filter, axis, columns) else {
        // Where there is no census at all, this says why.
        process::Account::at(trace, &Moment::Peak)?;
        return Err(Error::lacks(trace.path(), "census in the selection", "widen the filters"));
    };
    Ok(resident_chart(&chart, &heading(trace, process::POOL, args)))
}

fn draw_lines(trace: &Trace, filter: &Filter, args: &Args) -> Result<Canvas> {
    let columns = Options::default().columns;
    let samples = |gauges: &[Gauge]| LineChart::of_samples(trace, filter, gauges, columns);
    let has_rss = trace.meta().samples.iter().any(|(_, sample)| sample.rss_bytes.is_some());
    let has_limit = trace.meta().samples.iter().any(|(_, s)| s.cgroup_limit_bytes.is_some());
    let chart = match args.samples.as_deref() {
        None if !trace.meta().series.is_empty() => {
            LineChart::of_series(trace, filter, args.axis, columns)
        }
        // The machine's figure would flatten one process's, as would a cgroup without a limit.
        None | Some([]) if has_rss && has_limit => {
            samples(&[Gauge::Rss, Gauge::Cgroup, Gauge::Device])
        }
        None | Some([]) if has_rss => samples(&[Gauge::Rss, Gauge::Device]),
        None | Some([]) => samples(&[Gauge::Machine, Gauge::Cgroup, Gauge::Device]),
        Some(gauges) => samples(gauges),
    };
    let help = "widen the filters, or choose other samples";
    let chart = chart.ok_or_else(|| Error::lacks(trace.path(), "such points to draw", help))?;
    Ok(line_chart(&chart, &heading(trace, "", args), args.log))
}

/// A command as a title shows it: not to be pasted, but to be recognised.
fn in_few_words(command: &[String]) -> String {
    let words: Vec<&str> =
        command.iter().flat_map(|word| word.split_whitespace()).take(40).collect();
    text::shorten(&words.join(" "), 72).into()
}

fn heading(trace: &Trace, pool: &str, args: &Args) -> Heading {
    let (process, outcome) = (&trace.meta().process, Outcome::of(trace));
    let mut command = process.command.clone();
    if let Some(program) = command.first_mut() {
        *program = file_name(&*program);
    }
    let subject = if command.is_empty() { file_name(trace.path()) } else { in_few_words(&command) };
    let title = if pool.is_empty() { subject } else { format!("{pool}  ·  {subject}") };
    let ending = outcome.ending.as_ref().filter(|_| outcome.status != outcome::Status::Ok);
    let details = [
        Some(args.filters.describe()),
        process.rank.map(|rank| format!("rank {rank}")),
        ending.map(|ending| format!("the process {ending}")),
    ];
    Heading {
        title: args.title.clone().unwrap_or(title),
        details: details.into_iter().flatten().collect(),
    }
}

fn draw_overlay(args: &Args, context: &Context) -> Result<Canvas> {
    let paths = context.select(&args.inputs, &args.choice)?;
    let usual = Options::default();
    let options = Options {
        axis: args.axis.unwrap_or(XAxis::Seq),
        columns: ((OVERLAY_COLUMNS / paths.len()) as u32).clamp(50, usual.columns),
        requests: false,
        ..usual
    };
    // Of runs that hold one trace each, people know the run's name, not the trace's.
    let name = |path: &PathBuf| {
        let run = path.parent().filter(|run| args.inputs.iter().any(|input| input == run));
        file_name(run.filter(|_| paths.len() == args.inputs.len()).unwrap_or(path))
    };
    let contender = |path: &PathBuf| -> Result<Option<Contender>> {
        let trace = input::open(path, &args.choice.options)?;
        if !args.choice.admits(&trace) {
            return Ok(None);
        }
        if args.choice.names_process(&trace) {
            let help = "name one input, and choose among its processes with --process";
            return Err(Error::usage("`--pool process` draws one process", help));
        }
        let filter = args.filters.resolve(&trace, args.choice.pool.as_deref())?;
        let pool =
            filter.pool().map_or_else(|| outcome::main_pool(&trace), |id| trace.meta().pool(id));
        let Some(pool) = pool else { return Ok(None) };
        let chart = Chart::of(&trace, pool, &filter, &options, &Progress::default())?;
        context.review_damage(&trace);
        Ok(Some(Contender::new(name(path), &trace, pool, &chart)))
    };
    let results: Vec<_> = context.with_progress("Drawing", |progress| {
        progress.expect(paths.len() as u64);
        paths.par_iter().map(contender).inspect(|_| progress.advance(1)).collect()
    });

    let (mut contenders, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        match result {
            Ok(contender) => contenders.extend(contender),
            Err(error) => errors.push(error),
        }
    }
    let by_rank = args.ranks || !has_repeated_ranks(&contenders);
    let Some(overlay) = Overlay::new(contenders, by_rank, options.axis, options.columns) else {
        let help = "`poolscope summary` says what each trace holds";
        return Err(errors
            .into_iter()
            .next()
            .unwrap_or_else(|| Error::lacks(&args.inputs[0], "events to draw", help)));
    };
    let (unfit, unreadable): (Vec<_>, Vec<_>) =
        errors.iter().partition(|e| matches!(e, Error::Lacks { .. }));
    unreadable.iter().for_each(|error| context.skipped(error));
    if let Some(example) = unfit.first() {
        context
            .remark(format!("left out {}: {example}", units::counted(unfit.len() as u64, "trace")));
    }
    let inputs: Vec<String> = args.inputs.iter().take(3).map(file_name).collect();
    let title = format!("{}{}", inputs.join(", "), if args.inputs.len() > 3 { ", …" } else { "" });
    let heading = Heading {
        title: args.title.clone().unwrap_or(title),
        details: vec![args.filters.describe()],
    };
    Ok(overlay_chart(&overlay, &heading, args.log))
}

/// True if the traces cannot all be of one job.
fn has_repeated_ranks(contenders: &[Contender]) -> bool {
    let mut seen = std::collections::HashSet::new();
    !contenders.iter().all(|contender| contender.rank.is_some_and(|rank| seen.insert(rank)))
}
