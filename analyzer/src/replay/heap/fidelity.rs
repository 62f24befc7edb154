//! How near the replay of the recorded settings came to the recorded RSS, and so how far the other
//! replays can be trusted.

use poolscope_schema::fact::Cause;
use poolscope_schema::note::Basis;
use poolscope_schema::{Fact, PoolId};
use serde::Serialize;

use super::protocol::MAX_SEATS;
use super::recorded::Recorded;
use super::script::Script;
use super::trial::HeapTrial;
use crate::replay::Trust;
use crate::trace::Trace;
use crate::units::{MIB, count, counted, percent, size};

/// A miss of this much says nothing, however small the process is.
const SLACK_BYTES: u64 = 3 * MIB / 2;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct HeapFidelity {
    pub allocations: u64,
    /// The recorded peak in the replayed stretch, without the recorder's own memory.
    pub recorded_peak_rss_bytes: Option<u64>,
    pub replayed_peak_rss_bytes: u64,
    /// The replay's peak over the recorded one, less 1.
    pub peak_error: Option<f64>,
    /// The mean distance from the censuses, as a share of the recorded peak.
    pub mean_error: Option<f64>,
    pub trust: Trust,
    /// What lowers the trust, in sentences.
    pub caveats: Vec<String>,
}

impl HeapFidelity {
    pub(super) fn of(
        trace: &Trace,
        pool: PoolId,
        script: &Script,
        recorded: &Recorded,
        baseline: &HeapTrial,
    ) -> HeapFidelity {
        let pairs = script.marks.iter().zip(&baseline.curve);
        let pairs: Vec<(u64, u64)> = pairs
            .filter_map(|(mark, point)| Some((mark.recorded_bytes?, point.rss_bytes)))
            .collect();
        let peak = pairs.iter().map(|pair| pair.0).max().filter(|&bytes| bytes > 0);
        let missed: f64 = pairs.iter().map(|pair| pair.0.abs_diff(pair.1) as f64).sum();
        let mut fidelity = HeapFidelity {
            allocations: script.counts.allocations,
            recorded_peak_rss_bytes: peak,
            replayed_peak_rss_bytes: baseline.peak_rss_bytes,
            peak_error: peak.map(|bytes| baseline.peak_rss_bytes as f64 / bytes as f64 - 1.0),
            mean_error: peak.map(|bytes| missed / pairs.len() as f64 / bytes as f64),
            trust: Trust::High,
            caveats: Vec::new(),
        };
        fidelity.judge_errors();
        fidelity.judge_script(script, peak.unwrap_or(baseline.peak_rss_bytes));
        fidelity.judge_trace(trace, pool, recorded);
        fidelity
    }

    /// How far the replay's peak is from the recorded one.
    pub fn missed_bytes(&self) -> u64 {
        self.recorded_peak_rss_bytes.map_or(0, |bytes| bytes.abs_diff(self.replayed_peak_rss_bytes))
    }

    pub(super) fn doubt(&mut self, trust: Trust, caveat: impl Into<String>) {
        self.trust = self.trust.min(trust);
        self.caveats.push(caveat.into());
    }

    fn judge_errors(&mut self) {
        let (Some(peak), Some(mean)) = (self.peak_error, self.mean_error) else {
            let caveat = "The trace has no census, so the replay could not be checked. Every page is \
                          taken to be touched, and the memory outside the heap to be level.";
            return self.doubt(Trust::Low, caveat);
        };
        let mean_bytes = mean * self.recorded_peak_rss_bytes.unwrap_or(0) as f64;
        if peak.abs() > 0.05 && self.missed_bytes() > SLACK_BYTES {
            let caveat = format!(
                "The recorded settings peak {} {} in the replay than in the run. A machine with \
                 other cores, huge pages or allocator versions can cause that.",
                percent(peak.abs()),
                if peak > 0.0 { "higher" } else { "lower" },
            );
            self.doubt(if peak.abs() > 0.15 { Trust::Low } else { Trust::Fair }, caveat);
        } else if mean > 0.1 && mean_bytes > SLACK_BYTES as f64 {
            self.doubt(
                Trust::Fair,
                "The peak agrees, but the course of RSS before or after it does not.",
            );
        }
    }

    fn judge_script(&mut self, script: &Script, peak_bytes: u64) {
        let counts = &script.counts;
        if counts.relaid_bytes > 0 {
            let caveat = format!(
                "The size budget took the early events. The {} that was live then is allocated \
                 afresh, without its old fragmentation. A larger `--max-size` keeps them all.",
                size(counts.relaid_bytes)
            );
            self.doubt(Trust::Fair, caveat);
        }
        if counts.unknown_bytes > peak_bytes / 50 {
            let caveat = format!(
                "Of the blocks from before the events, {} is known only as a total. It is taken to \
                 stay as it was under every setting.",
                size(counts.unknown_bytes)
            );
            self.doubt(
                if counts.unknown_bytes > peak_bytes / 2 { Trust::Low } else { Trust::Fair },
                caveat,
            );
        }
        if counts.fitted_bytes > SLACK_BYTES.max(peak_bytes / 5) {
            let caveat = format!(
                "No census saw which pages of some large blocks were touched at the peak. The \
                 kernel's figure was used for {}, so the fidelity does not check that part.",
                size(counts.fitted_bytes)
            );
            self.doubt(Trust::Fair, caveat);
        }
        if counts.is_crowded {
            let most = count(MAX_SEATS.into());
            self.doubt(
                Trust::Fair,
                format!("More than {most} threads ran at once, so some share one."),
            );
        }
    }

    fn judge_trace(&mut self, trace: &Trace, pool: PoolId, recorded: &Recorded) {
        let (meta, begins) = (trace.meta(), trace.detail_begins().unwrap_or(0));
        let damaged = trace.damage().iter().filter(|part| part.seqs.is_some()).count();
        if let gaps @ 1.. = meta.gaps.iter().filter(|(at, _)| at.seq >= begins).count() + damaged {
            self.doubt(
                Trust::Low,
                format!("Events are missing in {}.", counted(gaps as u64, "gap")),
            );
        }
        let is_partial = |(_, fact): &(_, Fact)| matches!(fact, Fact::Unseen(own) if own.cause == Cause::OwnMalloc);
        if meta.facts.iter().any(is_partial) {
            self.doubt(Trust::Fair, "The program also allocates in ways that were not recorded.");
        }
        if meta.pool(pool).is_some_and(|pool| pool.basis == Basis::SinceStart) {
            self.doubt(Trust::Fair, "The recording began late, so the older blocks are missing.");
        }
        if recorded.is_guess {
            self.doubt(
                Trust::Fair,
                "The recorded allocator is not one that is known here, so glibc stands in for it.",
            );
        }
        if !recorded.left_out.is_empty() {
            let names = recorded.left_out.join(", ");
            self.doubt(Trust::Fair, format!("These recorded settings are not replayed: {names}."));
        }
    }
}
