//! `poolscope trend`.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::context::{Choice, Context};
use crate::analysis::trend::{By, Measure, Rule, Series, Settings, Trend};
use crate::render::trend as render;
use crate::scan::{Filter, FilterArgs};
use crate::trace::Trace;
use crate::{Error, Result, units};

const EXAMPLES: &str = "\
Examples:
  poolscope trend run/                            judge the peak of each step, or of each window
  poolscope trend run/ --by 10s --limit 16GiB     say when the limit will be reached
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
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let outputs = args.output.iter().map(|path| files(path)).collect::<Result<Vec<_>>>()?;
    let trace = context.open(&args.input, &args.choice)?;
    let filter = args.filters.resolve(&trace, None)?;
    let series = series(&trace, &filter, args, context)?;
    if series.rows.is_empty() {
        let help = "loosen the filters, or choose other stretches with --by";
        return Err(Error::lacks(trace.path(), "peaks in the selection", help));
    }
    let settings = Settings {
        rule: args.rule,
        window: args.window as usize,
        limit_bytes: args.limit,
        sites: args.sites,
    };
    let trend = context.with_progress("Judging", |bar| {
        let mut trend = Trend::of(&trace, series, &settings);
        if args.choice.pool.is_none() && args.measure.is_none() {
            trend.judge_other_pools(&trace, &args.by, &filter, bar);
        }
        trend
    });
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
    if args.json { context.print_json(&trend) } else { context.print(render::text(&trend)) }
}

fn series(trace: &Trace, filter: &Filter, args: &Args, context: &Context) -> Result<Series> {
    let imported = trace.meta().series.first().filter(|_| args.measure.is_none());
    if let Some((_, points)) = imported {
        let length_us = match args.by {
            By::Auto => None,
            By::Time(Some(length_us)) if points.iter().all(|p| p.time_us.is_some()) => {
                Some(length_us)
            }
            _ => {
                let help = "leave out --by: each row is a point. Rows with times can be joined \
                            with a duration, such as `--by 10s`";
                return Err(Error::lacks(trace.path(), "such stretches to take peaks of", help));
            }
        };
        return Ok(Series::imported(trace, filter, length_us).unwrap_or_default());
    }
    let of_pool = || {
        let pool = context.pool(trace, &args.choice)?;
        context.with_progress("Reading", |bar| Series::of_pool(trace, pool, &args.by, filter, bar))
    };
    match args.measure {
        Some(Measure::Reserved) => of_pool()?.into_reserved().ok_or_else(|| {
            Error::lacks(trace.path(), "reserved totals for this pool", "try `--measure rss`")
        }),
        None if trace.whole().is_some() || args.choice.pool.is_some() => of_pool(),
        measure => Series::of_samples(trace, measure, &args.by, filter),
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
