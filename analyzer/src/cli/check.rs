//! `poolscope check`.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::context::{Choice, Context};
use crate::analysis::summary::{Request, TraceSummary};
use crate::analysis::unseen::{self, Blind};
use crate::diagnose::check::{Baseline, Check, Checked, Finding, Gate, Limits, Tolerance};
use crate::diagnose::doubt;
use crate::input::Opened;
use crate::render::check::report;
use crate::scan::{Filter, FilterArgs, Progress};
use crate::{Error, Result, input, units};

/// More warnings than this are left to `--json`.
const MOST_WARNINGS: usize = 3;

const EXAMPLES: &str = "\
Exits with 0 if every gate passes, and with 1 if any fails or cannot be decided.

Examples:
  poolscope check run/ --max-rss 4GiB
  poolscope check run/ --max-peak 2GiB --max-failures 0
  poolscope check run/ --max-leaked 1MiB --max-growth 0
  poolscope summary main/ --json > baseline.json
  poolscope check branch/ --baseline baseline.json --max-regression 2%";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, run directories, or files to import. Every pool of every trace must pass
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The highest resident memory of any process, as the kernel counts it
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_rss: Option<u64>,
    /// The highest allocated total of any pool
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, alias = "max-allocated")]
    max_peak: Option<u64>,
    /// The highest reserved total
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_reserved: Option<u64>,
    /// What may be allocated at the end, beyond what was at the start
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_leaked: Option<u64>,
    /// What lasting growth, as `trend` finds it, may add over the run; 0 allows none
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_growth: Option<u64>,
    /// How many allocations may fail; an OOM kill never passes
    #[arg(long, value_name = "N", alias = "max-ooms")]
    max_failures: Option<u64>,
    /// Compare peaks with an earlier run, or with its saved `summary --json`
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// How far above the baseline a peak may be: a share or a size
    #[arg(long, value_name = "AMOUNT", default_value = "5%", requires = "baseline")]
    max_regression: Tolerance,
    /// Accept that this program or library went unrecorded; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_unseen: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    filters: FilterArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let baseline =
        args.baseline.as_deref().map(|path| baseline(path, args, context)).transpose()?;
    let limits = Limits {
        peak_allocated_bytes: args.max_peak,
        peak_reserved_bytes: args.max_reserved,
        peak_rss_bytes: args.max_rss,
        leaked_bytes: args.max_leaked,
        growth_bytes: args.max_growth,
        failed_allocations: args.max_failures,
        baseline: baseline.map(|baseline| (baseline, args.max_regression)),
    };
    if limits.gates().is_empty() {
        let help = "give --max-rss, --max-peak, --max-reserved, --max-leaked, --max-growth, \
                    --max-failures or --baseline";
        return Err(Error::usage("there is nothing to check", help));
    }
    let paths = context.select(&args.inputs, &args.choice)?;
    // The outer error is an unreadable trace. The inner one lacks the pool or phase that was named.
    let check = |path: &PathBuf| -> Result<Result<Checked>> {
        let trace = input::open(path, &args.choice.options)?;
        let mut unseen = unseen::of(&trace);
        unseen.retain(|blind| !args.allow_unseen.iter().any(|name| blind.is_about(name)));
        let weighed = |mut checked: Checked, filter: Option<&Filter>, unseen: &[Blind]| {
            doubt::weigh_findings(&mut checked.findings, &limits.gates(), &trace, filter, unseen);
            checked
        };
        if !args.choice.admits(&trace) {
            // A program that ran unrecorded is known only from its launcher's trace.
            unseen.retain(|blind| {
                args.choice.process.as_ref().is_some_and(|own| blind.is_about(own))
            });
            let checked = weighed(Checked::default(), None, &unseen);
            let no_such_process = || args.choice.no_such_process(&args.inputs[0]);
            return Ok(Some(checked)
                .filter(|own| !own.findings.is_empty())
                .ok_or_else(no_such_process));
        }
        let filter = args.filters.resolve(&trace, args.choice.event_pool(&trace));
        let only_process = args.choice.names_process(&trace);
        let is_of_pools = |gate: &Gate| !matches!(gate, Gate::PeakRss | Gate::Growth);
        if only_process && limits.gates().iter().any(is_of_pools) {
            let message = "with `--pool process`, the gates are --max-rss and --max-growth";
            return Ok(Err(Error::usage(message, "leave out --pool, or the other gates")));
        }
        let findings = match filter {
            Ok(filter) => {
                Ok(weighed(limits.check(&trace, &filter, only_process), Some(&filter), &unseen))
            }
            Err(lack) => Some(weighed(Checked::default(), None, &unseen))
                .filter(|own| !own.findings.is_empty())
                .ok_or(lack),
        };
        context.review(&trace);
        // What was lost may be the very pool or phase.
        let is_whole = trace.damage().is_empty() && trace.meta().gaps.is_empty();
        if is_whole { Ok(findings) } else { findings.map(Ok) }
    };
    let results: Vec<_> = context.with_progress("Checking", |progress| {
        progress.expect(paths.len() as u64);
        paths.par_iter().map(check).inspect(|_| progress.advance(1)).collect()
    });
    if !results.iter().any(|result| matches!(result, Ok(Ok(_)))) {
        return results.into_iter().try_for_each(|result| result?.map(drop));
    }
    let checked = paths.iter().zip(results).map(|(path, result)| {
        result.map(Result::unwrap_or_default).unwrap_or_else(|error| {
            let path = Some(path.display().to_string());
            let findings = vec![Finding::unknown(Gate::Readable, path, error.to_string())];
            Checked { findings, warning: None }
        })
    });
    let check = Check::of(&limits, checked.collect());
    check.warnings.iter().take(MOST_WARNINGS).for_each(|warning| context.warn(warning));
    if !check.passed {
        context.fail_check();
    }
    if args.json { context.print_json(&check) } else { context.print(report(&check)) }
}

fn baseline(path: &Path, args: &Args, context: &Context) -> Result<Baseline> {
    let mut baseline = Baseline::default();
    for path in context.select(&[path], &args.choice)? {
        match input::open_or_saved(&path, &args.choice.options)? {
            Opened::Saved(runs) => {
                let traces = args.choice.saved_traces(runs, &path, &args.filters)?;
                traces.iter().for_each(|summary| baseline.add(summary));
            }
            Opened::Trace(trace) => {
                if let Ok(filter) = args.filters.resolve(&trace, None)
                    && args.choice.admits(&trace)
                {
                    let request = Request { filter, brief: true, ..Default::default() };
                    baseline.add(&TraceSummary::of(&trace, &request, &Progress::default()));
                    context.review(&trace);
                }
            }
        }
    }
    if baseline.is_empty() {
        let help =
            "name a run with allocation events, in which the filters and --process select some";
        return Err(Error::lacks(path, "pools to compare with", help));
    }
    Ok(baseline)
}
