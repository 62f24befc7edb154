//! What the page knows of every trace: a row of the table of runs, and what can be switched to.

use std::collections::HashSet;

use serde::Serialize;

use super::Finding;
use super::findings::sentence;
use crate::analysis::interest::{self, Candidate, Claim};
use crate::analysis::outcome::Status;
use crate::analysis::summary::Runs;
use crate::render::summary::outlier;
use crate::render::text::{file_name, shell_command, shorten};
use crate::units::count;

const MOST_NAME_CHARS: usize = 200;
const MOST_COMMAND_CHARS: usize = 8_000;
const MOST_LABELS: usize = 32;
const MOST_POOLS: usize = 256;
const MOST_OUTLIERS: usize = 3;
const MOST_GROWING: usize = 3;
const MOST_UNSEEN: usize = 4;

/// What is known of a trace besides its summary.
#[derive(Debug, Clone, Default)]
pub struct Standing {
    /// Rises each time that the trace is read further.
    pub revision: u64,
    /// How it grows, if it does and the report has other traces too.
    pub growth: Option<String>,
    /// Why it could not be read further.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Index {
    pub title: String,
    pub version: &'static str,
    pub is_served: bool,
    /// The one to open with comes first.
    pub runs: Vec<Run>,
    /// The pool to open with, as an index into the first run's.
    pub first_pool: usize,
    pub omitted_runs: usize,
    /// How many of several processes failed.
    pub overview: Option<Finding>,
    /// What the recording should have held and does not, anywhere in the run.
    pub unseen: Vec<Finding>,
    /// The processes that keep growing.
    pub growth: Vec<Finding>,
    /// The ranks that stand out.
    pub outliers: Option<Finding>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Run {
    /// Its place among the inputs' files.
    pub number: usize,
    pub name: String,
    pub rank: Option<u32>,
    pub labels: Vec<(String, String)>,
    pub status: &'static str,
    pub error_type: Option<String>,
    pub failed_phase: Option<String>,
    pub revision: u64,
    /// As [`Standing::problem`].
    pub problem: Option<String>,
    pub is_failure: bool,
    pub is_outlier: bool,
    pub is_growing: bool,
    pub has_unseen: bool,
    pub pools: Vec<String>,
    /// An index into `pools`. The peaks are that pool's.
    pub main_pool: usize,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_active_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    pub lost_events: Option<u64>,
    pub command: String,
}

impl Index {
    /// `order` holds each index of `runs.traces` once, the most interesting first.
    pub fn new(
        title: &str,
        runs: &Runs,
        standings: &[Standing],
        order: &[usize],
        is_served: bool,
    ) -> Index {
        let failed = runs.traces.iter().filter(|run| run.outcome.status.is_failure()).count();
        let processes = format!("{} processes", count(runs.traces.len() as u64));
        let mut text = match failed {
            0 => format!("None of the {processes} failed."),
            _ => format!("{} of {processes} failed.", count(failed as u64)),
        };
        let candidates = runs.traces.iter().map(|run| Candidate::of_summary(run, None));
        let interests = interest::rate(&Vec::from_iter(candidates));
        let is_alarm = interests.iter().any(|interest| interest.claim >= Claim::Failed);
        if failed > 0 && !is_alarm {
            let each = if failed == 1 { "It" } else { "Each" };
            text += &format!(" {each} was a small helper, or an earlier life of a service.");
        }
        let running =
            runs.traces.iter().filter(|run| run.outcome.status == Status::Running).count();
        if running > 0 {
            let are = if running == 1 { "is" } else { "are" };
            text += &format!(" {} {are} still running.", count(running as u64));
        }
        text += " The list at the top chooses which one this page shows.";
        let overview = Finding { is_alarm, ..Finding::new("Run", text) };
        let outliers: Vec<_> = runs.outliers.iter().take(MOST_OUTLIERS).map(outlier).collect();
        let outliers = (!outliers.is_empty()).then(|| Finding::new("Ranks", outliers.join(" ")));
        let names: HashSet<_> = runs.traces.iter().map(|run| file_name(&run.path)).collect();
        let names_differ = names.len() == runs.traces.len();
        let rows: Vec<Run> =
            order.iter().map(|&run| Run::new(runs, run, &standings[run], names_differ)).collect();
        let growing = rows.iter().filter_map(|run| {
            let rank = run.rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
            let text = format!("In {}{rank}: {}", run.name, standings[run.number].growth.as_ref()?);
            Some(Finding { run: Some(run.number), ..Finding::alarm("Growing", text) })
        });
        let mut growth: Vec<Finding> = growing.collect();
        if growth.len() > MOST_GROWING {
            let text = format!(
                "{} processes grow. The table of runs marks them.",
                count(growth.len() as u64)
            );
            growth.truncate(MOST_GROWING - 1);
            growth.push(Finding::alarm("Growing", text));
        }
        Index {
            title: short(title),
            version: env!("CARGO_PKG_VERSION"),
            is_served,
            first_pool: rows.first().map_or(0, |run| run.main_pool),
            runs: rows,
            omitted_runs: 0,
            overview: (runs.traces.len() > 1).then_some(overview),
            unseen: unseen(runs),
            growth,
            outliers,
        }
    }

    /// Drops the less interesting half of the runs. False if only one is left.
    pub(super) fn halve(&mut self) -> bool {
        let dropped = self.runs.len() / 2;
        self.runs.truncate(self.runs.len() - dropped);
        self.omitted_runs += dropped;
        dropped > 0
    }
}

impl Run {
    fn new(runs: &Runs, number: usize, standing: &Standing, file_name_will_do: bool) -> Run {
        let trace = &runs.traces[number];
        let (outcome, pool) = (&trace.outcome, trace.main_pool());
        let name = if file_name_will_do { file_name(&trace.path) } else { trace.path.clone() };
        let pools = || trace.pools.iter().take(MOST_POOLS).map(|pool| &pool.name);
        let labels = trace.labels.iter().take(MOST_LABELS);
        Run {
            number,
            name: short(&name),
            rank: trace.rank,
            labels: labels.map(|(key, value)| (short(key), short(value))).collect(),
            status: if trace.unreadable.is_some() { "unreadable" } else { outcome.status.name() },
            error_type: trace.unreadable.as_deref().or(outcome.error_type.as_deref()).map(short),
            failed_phase: outcome.failed_phase_path.as_deref().map(short),
            revision: standing.revision,
            problem: standing.problem.as_deref().map(short),
            is_failure: outcome.status.is_failure(),
            is_growing: standing.growth.is_some(),
            has_unseen: trace.unseen.iter().any(|blind| !blind.is_slight()),
            is_outlier: runs.outliers.iter().any(|outlier| outlier.path == trace.path),
            pools: pools().map(|name| short(name)).collect(),
            main_pool: pools().position(|name| Some(name) == trace.main_pool.as_ref()).unwrap_or(0),
            peak_allocated_bytes: pool.and_then(|pool| pool.peak_allocated_bytes),
            peak_active_bytes: pool.and_then(|pool| pool.peak_active_bytes),
            peak_reserved_bytes: pool.and_then(|pool| pool.peak_reserved_bytes),
            peak_rss_bytes: trace.peak_rss().map(|peak| peak.bytes),
            lost_events: trace.lost_events,
            command: shorten(&shell_command(&trace.command), MOST_COMMAND_CHARS).into_owned(),
        }
    }
}

fn unseen(runs: &Runs) -> Vec<Finding> {
    let all = Vec::from_iter(runs.unseen.iter().filter(|blind| !blind.is_slight()));
    let texts = all
        .iter()
        .take(MOST_UNSEEN)
        .map(|own| format!("{} {}.", sentence(&own.detail), own.remedy));
    let rest = (all.len() > MOST_UNSEEN).then(|| {
        let rest = count((all.len() - MOST_UNSEEN) as u64);
        format!("{rest} more went unseen. `poolscope summary --json` lists all.")
    });
    texts.chain(rest).map(|text| Finding::alarm("Unseen", text)).collect()
}

fn short(text: &str) -> String {
    shorten(text, MOST_NAME_CHARS).into_owned()
}
