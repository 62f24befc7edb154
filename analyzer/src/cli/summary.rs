//! `poolscope summary`.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::arguments::extension;
use super::context::{Choice, Context};
use crate::analysis::summary::{Request, Runs, TraceSummary};
use crate::render::summary::{outlier, page, runs_table, total, unexplained_rss};
use crate::render::text::{self, Format};
use crate::scan::{FilterArgs, Progress};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

/// More outliers than this are only marked in their rows.
const MOST_OUTLIERS: usize = 5;
/// Traces are read in groups of this many, which bounds memory on machines of many cores.
const OPEN_AT_ONCE: usize = 8;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope summary snapshot.pickle                   one trace in full
  poolscope summary run/ --process rank:3 --step 10   one step of one rank
  poolscope summary runs/* --format markdown          the table of runs
  poolscope summary run/ --json")]
pub struct Args {
    /// Traces, run directories, or files of any format that poolscope imports
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Write the table of runs in this format, even for one trace
    #[arg(long, conflicts_with = "json", ignore_case = true)]
    format: Option<Format>,
    /// Write the report as JSON
    #[arg(long)]
    json: bool,
    /// Write to this file; .tsv, .csv, .md and .json also choose the format
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    output: PathBuf,
    /// Add the distribution of lifetimes, which takes following every block
    #[arg(long)]
    lifetimes: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

/// What to write.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// A page for one trace, and the table of runs for several.
    Fitting,
    Table(Format),
    Json,
}

impl Args {
    fn form(&self) -> Form {
        match (self.format, extension(&self.output).as_deref()) {
            _ if self.json => Form::Json,
            (Some(format), _) => Form::Table(format),
            (_, Some("json")) => Form::Json,
            (_, Some("tsv")) => Form::Table(Format::Tsv),
            (_, Some("csv")) => Form::Table(Format::Csv),
            (_, Some("md")) => Form::Table(Format::Markdown),
            _ => Form::Fitting,
        }
    }
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let mut files = Vec::new();
    for input in &args.inputs {
        match context.select(&[input], &args.choice) {
            Ok(paths) => files.extend(paths.into_iter().map(|path| (path, None))),
            Err(error) => files.push((input.clone(), Some(error))),
        }
    }
    let is_alone = files.len() == 1;
    let output = context.create(&args.output)?;
    let mut runs = Runs::new(match files.as_slice() {
        [(path, None)] => vec![one(path, args, context)?],
        _ => many(files, args, context)?,
    });
    runs.filters = args.filters.described();
    for trace in &runs.traces {
        remark_on_figures(trace, args, context);
    }
    let report = match (args.form(), runs.traces.as_slice()) {
        (Form::Json, _) => return output.finish_with_json(&runs),
        (Form::Fitting, [only]) if is_alone || args.choice.process.is_some() => {
            page(only, &args.filters.describe())
        }
        (Form::Fitting, _) => table(&runs, Format::Text, context),
        (Form::Table(format), _) => table(&runs, format, context),
    };
    output.finish_with(report.as_bytes())
}

fn summarize(trace: &Trace, args: &Args, brief: bool, progress: &Progress) -> Result<TraceSummary> {
    let filter = args.filters.resolve(trace, args.choice.event_pool(trace))?;
    let request = Request { filter, lifetimes: args.lifetimes && !brief, brief };
    Ok(TraceSummary::of(trace, &request, progress))
}

fn one(path: &Path, args: &Args, context: &Context) -> Result<TraceSummary> {
    let trace = context.open(path, &args.choice)?;
    let summary =
        context.with_progress("Summing", |progress| summarize(&trace, args, false, progress))?;
    if selects_nothing(&summary, args) {
        return Err(args.filters.nothing_selected(&trace));
    }
    Ok(summary)
}

fn selects_nothing(summary: &TraceSummary, args: &Args) -> bool {
    let has_samples_alone = summary.pools.is_empty() && summary.system.is_some();
    !args.filters.is_empty() && summary.events.unwrap_or(0) == 0 && !has_samples_alone
}

/// What became of one of several files.
enum Row {
    Read(Box<TraceSummary>),
    Unreadable(PathBuf, Error),
    /// It lacks the pool, phase or other thing that a filter names.
    Unfit(Error),
    OtherProcess,
}

fn many(
    mut files: Vec<(PathBuf, Option<Error>)>,
    args: &Args,
    context: &Context,
) -> Result<Vec<TraceSummary>> {
    // Only a trace that `--process` singles out can get a page, which needs its phases.
    let brief = match args.form() {
        Form::Fitting => args.choice.process.is_none(),
        form => form != Form::Json,
    };
    let read = |(path, error): &mut (PathBuf, Option<Error>)| match error
        .take()
        .map_or_else(|| input::open(path, &args.choice.options), Err)
    {
        Err(error) => Row::Unreadable(path.clone(), error),
        Ok(trace) if !args.choice.admits(&trace) => Row::OtherProcess,
        Ok(trace) => {
            context.unseen.note(&trace);
            summarize(&trace, args, brief, &Progress::default())
                .map_or_else(Row::Unfit, |summary| Row::Read(Box::new(summary)))
        }
    };
    let rows: Vec<Row> = context.with_progress("Reading", |progress| {
        progress.expect(files.len() as u64);
        let share = files.len().div_ceil(OPEN_AT_ONCE);
        let shares = files.par_chunks_mut(share).flat_map_iter(|share| share.iter_mut().map(read));
        shares.inspect(|_| progress.advance(1)).collect()
    });

    let (mut summaries, mut unreadable, mut unfit) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        match row {
            Row::Read(summary) => summaries.push(*summary),
            Row::Unreadable(path, error) => {
                summaries.push(TraceSummary::unreadable(&path, &error));
                unreadable.push(error);
            }
            Row::Unfit(error) => unfit.push(error),
            Row::OtherProcess => {}
        }
    }
    if summaries.len() == unreadable.len() {
        let mut errors = unfit.into_iter().take(1).chain(unreadable);
        let first = errors.next().unwrap_or_else(|| args.choice.no_such_process(&args.inputs[0]));
        errors.for_each(|error| context.warn(error));
        return Err(first);
    }
    if summaries.iter().all(|summary| selects_nothing(summary, args)) {
        let message = format!("no trace has an event with {}", args.filters.describe());
        return Err(Error::usage(message, "widen the filters, or leave them out"));
    }
    unreadable.iter().for_each(|error| context.skipped(error));
    if let Some(example) = unfit.first() {
        context
            .remark(format!("left out {}: {example}", units::counted(unfit.len() as u64, "trace")));
    }
    for summary in &summaries {
        let path = &summary.path;
        summary
            .damage
            .iter()
            .for_each(|part| context.skipped(format!("{path} is damaged: {part}")));
    }
    remark_on_the_rest(&summaries, context);
    Ok(summaries)
}

/// Says once what [`Context::review`] would say of each trace.
fn remark_on_the_rest(summaries: &[TraceSummary], context: &Context) {
    let mut said = std::collections::HashSet::new();
    for summary in summaries {
        let outcome = &summary.outcome;
        let ending = outcome.ending.as_ref().filter(|_| outcome.was_cut_off());
        let ending = ending.map(|ending| format!("the process {ending}"));
        let gaps = summary.gaps.iter().map(|gap| format!("the record has a gap ({})", gap.cause));
        let outline = summary
            .detail_begins_seq
            .filter(|_| summary.source.as_deref() != Some("folded"))
            .map(|_| "a disk budget took early detail".to_owned());
        for remark in summary.remarks.iter().cloned().chain(ending).chain(gaps).chain(outline) {
            if said.insert(remark.clone()) {
                context.remark(format!("{}: {remark}", summary.path));
            }
        }
    }
}

pub(super) fn warn_of_unexplained_rss(summary: &TraceSummary, context: &Context) {
    if let Some(rss) = summary.system.as_ref().and_then(|system| system.unexplained_rss) {
        context.warn(format!("{}: {}", summary.path, unexplained_rss(&rss)));
    }
}

fn remark_on_figures(summary: &TraceSummary, args: &Args, context: &Context) {
    let path = &summary.path;
    warn_of_unexplained_rss(summary, context);
    if summary.undecided_events > 0 {
        let events = units::counted(summary.undecided_events, "event");
        context.warn(format!(
            "{path}: the filters cannot look into the outline: up to {events} left out"
        ));
    }
    if args.lifetimes && !summary.is_brief {
        if let Some(pool) =
            summary.pools.iter().find(|p| p.allocations > 0 && p.lifetimes.is_none())
        {
            context.warn(format!(
                "{path}: pool {} has no addresses, so its lifetimes are unknown; `poolscope record` \
                 and PyTorch's snapshots keep them",
                pool.name
            ));
        } else if summary.detail_begins_seq.is_some() {
            context.remark(format!(
                "{path}: lifetimes are of the blocks allocated since detail begins"
            ));
        }
    }
}

fn table(runs: &Runs, format: Format, context: &Context) -> String {
    let mut report = runs_table(runs, format);
    let totals = runs.totals.iter().map(|own| total(own, runs.totals.len() == 1));
    for sentence in totals.chain(runs.outliers.iter().take(MOST_OUTLIERS).map(outlier)) {
        match format {
            Format::Text => report += &format!("\n{}", text::line(&sentence)),
            Format::Markdown => report += &format!("\n{}\n", text::markdown(&sentence)),
            Format::Tsv | Format::Csv => context.remark(sentence),
        }
    }
    report
}
