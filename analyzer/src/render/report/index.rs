//! What the page knows of every trace: a row of the table of runs, and what can be switched to.

use std::collections::HashSet;

use serde::Serialize;

use super::Finding;
use crate::analysis::summary::Runs;
use crate::render::summary::outlier;
use crate::render::text::{file_name, shell_command, shorten};
use crate::units::count;

const MOST_NAME_CHARS: usize = 200;
const MOST_COMMAND_CHARS: usize = 8_000;
const MOST_LABELS: usize = 32;
const MOST_POOLS: usize = 256;
const MOST_OUTLIERS: usize = 3;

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
    pub is_outlier: bool,
    pub pools: Vec<String>,
    /// An index into `pools`. The peaks are that pool's.
    pub main_pool: usize,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_active_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub lost_events: Option<u64>,
    pub command: String,
}

impl Index {
    /// `order` holds each index of `runs.traces` once, the most interesting first.
    pub fn new(title: &str, runs: &Runs, order: &[usize], is_served: bool) -> Index {
        let failed = runs.traces.iter().filter(|run| run.outcome.status.is_failure()).count();
        let processes = format!("{} processes", count(runs.traces.len() as u64));
        let mut text = match failed {
            0 => format!("None of the {processes} failed."),
            _ => format!("{} of {processes} failed.", count(failed as u64)),
        };
        text += " The list at the top chooses which one this page shows.";
        let overview = Finding { is_alarm: failed > 0, ..Finding::new("Run", text) };
        let outliers: Vec<_> = runs.outliers.iter().take(MOST_OUTLIERS).map(outlier).collect();
        let outliers = (!outliers.is_empty()).then(|| Finding::new("Ranks", outliers.join(" ")));
        let names: HashSet<_> = runs.traces.iter().map(|run| file_name(&run.path)).collect();
        let names_differ = names.len() == runs.traces.len();
        let rows: Vec<Run> = order.iter().map(|&run| Run::new(runs, run, names_differ)).collect();
        Index {
            title: short(title),
            version: env!("CARGO_PKG_VERSION"),
            is_served,
            first_pool: rows.first().map_or(0, |run| run.main_pool),
            runs: rows,
            omitted_runs: 0,
            overview: (runs.traces.len() > 1).then_some(overview),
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
    fn new(runs: &Runs, number: usize, file_name_will_do: bool) -> Run {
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
            is_outlier: runs.outliers.iter().any(|outlier| outlier.path == trace.path),
            pools: pools().map(|name| short(name)).collect(),
            main_pool: pools().position(|name| Some(name) == trace.main_pool.as_ref()).unwrap_or(0),
            peak_allocated_bytes: pool.and_then(|pool| pool.peak_allocated_bytes),
            peak_active_bytes: pool.and_then(|pool| pool.peak_active_bytes),
            peak_reserved_bytes: pool.and_then(|pool| pool.peak_reserved_bytes),
            lost_events: trace.lost_events,
            command: shorten(&shell_command(&trace.command), MOST_COMMAND_CHARS).into_owned(),
        }
    }
}

fn short(text: &str) -> String {
    shorten(text, MOST_NAME_CHARS).into_owned()
}
