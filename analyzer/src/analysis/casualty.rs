//! Which process of a run failed first. The others often only follow it down.

use serde::Serialize;

use crate::analysis::moment::failures;
use crate::analysis::outcome::{Outcome, Status};
use crate::trace::Trace;

/// A process that failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Casualty {
    pub path: String,
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    pub status: Status,
    pub error_type: Option<String>,
    pub ending: Option<String>,
    /// When it failed, by its own machine's clock.
    pub unix_us: Option<u64>,
    /// It is too small to matter in its run, like a `grep` that found nothing.
    #[serde(skip)]
    pub is_bystander: bool,
}

impl Casualty {
    /// `None` if the process did not fail.
    pub fn of(trace: &Trace) -> Option<Casualty> {
        let (meta, outcome) = (trace.meta(), Outcome::of(trace));
        if !outcome.status.is_failure() {
            return None;
        }
        let pools =
            meta.pools.iter().filter(|_| outcome.status == Status::Oom && !outcome.oom_killed);
        let refused_us =
            pools.filter_map(|pool| failures(trace, pool.id).next_back()?.time_us).max();
        let last_event_us = trace.whole().and_then(|whole| whole.time_us).map(|(_, last)| last);
        let time_us = refused_us
            .or_else(|| meta.errors.last()?.at.time_us)
            .or_else(|| meta.ending?.0.time_us)
            .or(last_event_us.max(meta.samples.last().and_then(|(at, _)| at.time_us)));
        Some(Casualty {
            path: trace.path().display().to_string(),
            pid: meta.process.pid,
            rank: meta.process.rank,
            status: outcome.status,
            error_type: outcome.error_type,
            ending: outcome.ending,
            unix_us: meta
                .process
                .start_unix_us
                .zip(time_us)
                .map(|(start, time)| start.saturating_add(time)),
            is_bystander: false,
        })
    }

    /// Orders processes by when they failed. Those whose time is unknown come last.
    pub fn order(&self) -> impl Ord + Send + use<> {
        (self.unix_us.is_none(), self.unix_us)
    }
}
