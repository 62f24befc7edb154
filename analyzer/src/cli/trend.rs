//! `poolscope trend`.

use std::io::Write;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::context::{Choice, Context};
use super::patterns::PatternFlags;
use crate::analysis::interest::{self, Candidate, Claim};
use crate::analysis::unseen::Hides;
use crate::analysis::{outcome, process};
use crate::diagnose::trend::{
    By, Measure, Rule, Series, Settings, Survey, Trend, Verdict, nothing_selected,
};
use crate::render::trend as render;
use crate::scan::{FilterArgs, Progress, find_pool};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

/// Another process can lead the report if it was judged over this long, or over a quarter of the
/// chosen one's time. Most short-lived helpers grow until they end.
const LONG_LIFE_US: f64 = 10e6;

const EXAMPLES: &str = "\
Examples:
  poolscope trend run/                            judge the peak of each step, or of each window
  poolscope trend run/ --by 10s --limit 16GiB     say when the limit will be reached
  poolscope trend run/ --pool process             judge the resident memory of the process
  poolscope trend run/ -o report/                 write trend.md, .png, .csv and .json
  poolscope trend shards.csv --column peak_rss_bytes --rows split=train --rule thresholds";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, a run directory, or a series such as a CSV of peaks
    input: PathBuf,
    /// Take the peak of each: step, phase:NAME, time, events, or a duration such as 10s
    #[arg(long, value_name = "WHAT", default_value = "auto")]
    by: By,
    /// Judge this figure alone, in place of a pool's live bytes
    #[arg(long, value_enum, value_name = "FIGURE")]
    measure: Option<Measure>,
    /// How to reach the verdict
    #[arg(long, value_enum, default_value_t)]
    rule: Rule,
    /// The points in the first and the last window, and in the rolling mean
    #[arg(long, value_name = "N", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..))]
    window: u32,
    /// The memory limit [default: the one that the input states]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    limit: Option<u64>,
    /// How many grown call sites to name
    #[arg(long, value_name = "N", default_value_t = 5)]
    sites: usize,
    /// Also write a .md, .png, .svg, .csv or .json file, or one of each into a directory (repeatable)
    #[arg(short, long, value_name = "PATH")]
    output: Vec<PathBuf>,
    /// Also print the statistics behind the verdict
    #[arg(long)]
    details: bool,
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
    let outputs = args.output.iter().map(|path| files(path)).collect::<Result<Vec<_>>>()?;
    let paths = context.select(&[&args.input], &args.choice)?;
    let trace = context.open_one_of(&paths, &args.input, &args.choice)?;
    let mut all = context.with_progress("Judging", |bar| subjects(&trace, args, bar))?.into_iter();
    let usual = all.next().ok_or_else(|| nothing_selected(&trace))?;
    let (lasting, brief) = of_other_processes(&paths, &trace, &usual, args, context);
    let mut trend = usual.or_worse(all.chain(lasting).collect());
    trend.note_brief_growers(brief);
    let mut unseen = context.unseen.all();
    // Whoever names a process does not ask about the programs that it started.
    let is_named = args.choice.process.is_some();
    unseen.retain(|blind| {
        !is_named
            || blind.hides() != Hides::Process
            || blind.is_about(&trace.meta().process.executable)
    });
    trend.weigh_unseen(&unseen);
    context.with_progress("Reading pages", |_| trend.explain_idle_heap(&trace));
    trend.remarks.iter().for_each(|remark| context.remark(remark));
    let name = crate::render::text::file_name(&args.input);
    for (given, files) in args.output.iter().zip(outputs) {
        let is_directory = files.len() > 1;
        if is_directory {
            std::fs::create_dir_all(given).map_err(|cause| Error::write(given, cause))?;
        }
        for (path, kind) in files {
            let text = match kind {
                File::Picture => {
                    context.write_image(&path, &render::plot(&trend, &name))?;
                    continue;
                }
                File::Page => render::markdown(&trend, &name, is_directory.then_some("trend.png")),
                File::Csv => render::csv(&trend),
                File::Json => serde_json::to_string_pretty(&trend)
                    .map_err(|cause| Error::write(&path, cause.into()))?,
            };
            context.write_file(&path, |output| output.write_all(text.as_bytes()))?;
        }
        context.remark(format!("wrote {}", given.display()));
    }
    if args.json {
        context.print_json(&trend)
    } else {
        context.print(render::text(&trend, args.details))
    }
}

/// The subjects of one trace that the options ask for, the usual one first.
fn subjects(trace: &Trace, args: &Args, bar: &Progress) -> Result<Vec<Trend>> {
    args.patterns.apply_to(trace);
    let settings = Settings {
        rule: args.rule,
        window: args.window as usize,
        limit_bytes: args.limit,
        sites: args.sites,
    };
    let survey =
        Survey { by: args.by.clone(), filter: args.filters.resolve(trace, None)?, settings };
    let named = args.choice.event_pool(trace).filter(|_| trace.meta().series.is_empty());
    let named = named.map(|name| find_pool(trace, name)).transpose()?;
    let trend = match (args.measure, named) {
        (Some(Measure::Reserved), _) => {
            let lacks = || {
                Error::lacks(trace.path(), "reserved totals for this pool", "try `--measure rss`")
            };
            let pool = named.or(outcome::main_pool(trace).map(|pool| pool.id)).ok_or_else(lacks)?;
            let series = Series::of_pool(trace, pool, &survey.by, &survey.filter, bar)?;
            survey.judge(trace, series.into_reserved().ok_or_else(lacks)?)
        }
        (Some(_), _) => survey
            .judge(trace, Series::of_samples(trace, args.measure, &survey.by, &survey.filter)?),
        (None, Some(pool)) => survey.pool(trace, pool, bar),
        (None, None) if args.choice.names_process(trace) => survey.process(trace, bar),
        (None, None) => return survey.subjects(trace, bar),
    };
    Ok(vec![trend?])
}

/// What is alarming in the run's other processes, and how many more grew in too short a life.
fn of_other_processes(
    paths: &[PathBuf],
    chosen: &Trace,
    usual: &Trend,
    args: &Args,
    context: &Context,
) -> (Vec<Trend>, u64) {
    if paths.len() < 2 || args.measure.is_some() {
        return (Vec::new(), 0);
    }
    // Choosing among the traces has already named those that cannot be read.
    let examine = |path: &PathBuf| {
        let trace =
            input::open(path, &args.choice.options).ok().filter(|own| args.choice.admits(own))?;
        let is_other = trace.path() != chosen.path() && !is_trifling(&trace);
        let judged = is_other.then(|| subjects(&trace, args, &Progress::default()).ok());
        let mut trends = judged.flatten().unwrap_or_default();
        trends.retain(Trend::is_alarming);
        trends.iter_mut().for_each(|trend| trend.process = Some(process_name(&trace)));
        Some((Candidate::of(&trace, None), trends))
    };
    let (run, found): (Vec<Candidate>, Vec<Vec<Trend>>) = context.with_progress("Judging", |bar| {
        bar.expect(paths.len() as u64);
        paths.par_iter().map(examine).inspect(|_| bar.advance(1)).flatten_iter().unzip()
    });
    let time_us = |own: &Trend| own.series.point_us().unwrap_or(0.0) * own.series.rows.len() as f64;
    let lasts = |own: &Trend| {
        own.series.point == "step"
            || time_us(own) >= LONG_LIFE_US.min(time_us(usual) / 4.0).max(1.0)
    };
    let (mut lasting, mut brief) = (Vec::new(), 0);
    for (trends, interest) in found.into_iter().zip(interest::rate(&run)) {
        match trends.iter().any(lasts) {
            _ if interest.claim == Claim::EarlierLife => {}
            true => lasting.extend(trends),
            false => {
                brief += u64::from(trends.iter().any(|own| own.verdict == Verdict::MonotonicGrowth))
            }
        }
    }
    (lasting, brief)
}

/// True for a process that never held enough for any growth in it to matter.
fn is_trifling(trace: &Trace) -> bool {
    let is_small = |pool| outcome::peak_allocated_bytes(trace, pool) < units::MIB;
    trace.meta().all_pools().all(is_small)
        && process::peak_rss(trace).is_none_or(|peak| peak.bytes < 8 * units::MIB)
}

/// Such as `worker (pid 41)`. `--process` takes the number.
fn process_name(trace: &Trace) -> String {
    let own = &trace.meta().process;
    let program =
        crate::render::text::file_name(own.command.first().map_or(trace.path(), Path::new));
    match (own.rank, own.pid) {
        (Some(rank), Some(pid)) => format!("{program} (rank {rank}, pid {pid})"),
        (_, Some(pid)) => format!("{program} (pid {pid})"),
        (_, None) => program,
    }
}

#[derive(Clone, Copy)]
enum File {
    Page,
    Picture,
    Csv,
    Json,
}

/// The files that one `--output` stands for.
fn files(path: &Path) -> Result<Vec<(PathBuf, File)>> {
    let kinds = [
        ("png", File::Picture),
        ("md", File::Page),
        ("csv", File::Csv),
        ("json", File::Json),
        ("svg", File::Picture),
    ];
    let extension = path.extension().unwrap_or_default();
    let ends_in_separator = path.to_string_lossy().ends_with(std::path::is_separator);
    if path.is_dir() || ends_in_separator || extension.is_empty() && path != Path::new("-") {
        let file = |&(extension, kind)| (path.join(format!("trend.{extension}")), kind);
        return Ok(kinds[..4].iter().map(file).collect());
    }
    match kinds.iter().find(|kind| extension.eq_ignore_ascii_case(kind.0)) {
        Some(&(_, kind)) => Ok(vec![(path.to_owned(), kind)]),
        None => Err(Error::usage(
            format!("cannot tell what to write to {}", path.display()),
            "end the name in .md, .png, .svg, .csv or .json, or name a directory",
        )),
    }
}
