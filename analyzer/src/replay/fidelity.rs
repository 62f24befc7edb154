//! How well the model fits a recording, and so how far its answers can be trusted.

use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Kind};
use serde::Serialize;

use super::caching::TieBreak;
use super::follow::has_segment_events;
use super::run::Replayed;
use super::{Replayer, Room};
use crate::trace::Trace;
use crate::units::{counted, percent, size};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trust {
    /// A rough guide at best.
    Low,
    /// Large differences are real; small ones may not be.
    Fair,
    High,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fidelity {
    pub allocations: u64,
    /// Those that the model put where they really landed, given the recorded state before each.
    pub matched: u64,
    pub tie_break: TieBreak,
    /// The PyTorch versions that break ties so.
    pub tie_break_versions: &'static str,
    pub trust: Trust,
    /// What lowers the trust, in sentences.
    pub caveats: Vec<String>,
}

impl Fidelity {
    /// `baseline` is the replay of the recorded settings on the recorded device.
    pub(super) fn of(
        replayer: &Replayer,
        trace: &Trace,
        pool: &Pool,
        baseline: &Replayed,
    ) -> Fidelity {
        let followed = &replayer.followed;
        let mut fidelity = Fidelity {
            allocations: followed.allocations,
            matched: followed.matched,
            tie_break: replayer.tie_break,
            tie_break_versions: replayer.tie_break.versions(),
            trust: Trust::High,
            caveats: Vec::new(),
        };
        let share = fidelity.share();
        let mut doubt = |trust: Trust, caveat: String| {
            fidelity.trust = fidelity.trust.min(trust);
            fidelity.caveats.push(caveat);
        };
        match share {
            None => doubt(
                Trust::Low,
                "The trace has no allocations to check the model against, only the pool's state."
                    .into(),
            ),
            Some(share) if share < 0.99 => doubt(
                if share < 0.9 { Trust::Low } else { Trust::Fair },
                format!(
                    "The model misplaces {} of the allocations: the run had streams or settings \
                     that the trace does not show, or another allocator.",
                    percent(1.0 - share)
                ),
            ),
            Some(_) => {}
        }

        let summary = trace.pool_summary(pool.id);
        let peak_bytes = replayer.recorded_peak_bytes(trace, pool);
        let infers = replayer.opening_was_inferred
            || (!has_segment_events(trace, pool) && followed.script.opening.extents.is_empty());
        let lacks = [
            (infers, "segments are inferred from addresses"),
            (!trace.has(Columns::STREAM), "one stream is assumed"),
            (!pool.has_request_sizes, "block sizes stand in for requests"),
        ];
        let lacks: Vec<&str> = lacks.iter().filter(|lack| lack.0).map(|lack| lack.1).collect();
        if share.is_some() && !lacks.is_empty() {
            doubt(
                Trust::Fair,
                format!("The trace holds less than a snapshot: {}.", lacks.join(", ")),
            );
        }
        if followed.peak_unseen_bytes > 0 {
            let is_much = followed.peak_unseen_bytes > peak_bytes.unwrap_or(0) / 4;
            doubt(
                if is_much { Trust::Low } else { Trust::Fair },
                format!(
                    "Up to {} of reserved memory is in segments that the trace never shows. It \
                     counts as taken under every setting.",
                    size(followed.peak_unseen_bytes)
                ),
            );
        }
        if replayer.begins_mid_run() {
            let why = if replayer.seqs.start > 0 { ", where the size budget cut it" } else { "" };
            doubt(
                Trust::Fair,
                format!(
                    "The history begins mid-run{why}. For other settings the blocks live at that \
                     point were re-laid without gaps, which tends to flatter them."
                ),
            );
        }
        if !trace.meta().gaps.is_empty() || trace.damage().iter().any(|part| part.seqs.is_some()) {
            doubt(Trust::Low, "Events are missing from the trace, and so from the replay.".into());
        }
        if followed.doubtful_flushes > 0 {
            doubt(
                Trust::High,
                format!(
                    "{} of the cache may have been forced by a full device; the replay takes \
                     {} for empty_cache().",
                    counted(followed.doubtful_flushes, "emptying"),
                    if followed.doubtful_flushes == 1 { "it" } else { "them" },
                ),
            );
        }
        let failures = replayer.limits.failures.len();
        let last_room = replayer.limits.failures.last().and_then(|failure| failure.room);
        if let Some(room) = last_room.filter(Room::is_vague) {
            doubt(
                Trust::Fair,
                format!(
                    "The trace puts the capacity only between {} and {}; the replay assumes the least.",
                    size(room.least_bytes),
                    size(room.most_bytes)
                ),
            );
        }
        let hit_unknown_limit = followed.partial_releases > 0 && replayer.limits.devices.is_empty();
        if hit_unknown_limit {
            let caveat = "The run released memory to make room, so it met a limit that the trace does not give.";
            doubt(Trust::Fair, caveat.into());
        }
        let peak_bytes = peak_bytes.filter(|_| !hit_unknown_limit);
        let replayed_bytes = baseline.peak_reserved_bytes;
        if baseline.stopped_at.is_some() || baseline.refused.len() != failures {
            let caveat = "Under the recorded settings, the replay does not fail where the run did.";
            doubt(Trust::Low, caveat.into());
        } else if let Some(peak_bytes) =
            peak_bytes.filter(|&peak| peak.abs_diff(replayed_bytes) > peak / 100)
        {
            doubt(
                if peak_bytes.abs_diff(replayed_bytes) > peak_bytes / 10 {
                    Trust::Low
                } else {
                    Trust::Fair
                },
                format!(
                    "Under the recorded settings the replay peaks at {}, and the run did at {}.",
                    size(replayed_bytes),
                    size(peak_bytes)
                ),
            );
        }
        if summary.is_some_and(|own| own.count(Kind::Failed) > failures as u64) {
            doubt(
                Trust::Fair,
                "Some failures lie in the part that the trace no longer holds.".into(),
            );
        }
        if replayer.recorded.padding_bytes > 0 {
            let caveat =
                "This is Ascend's allocator; its other settings are assumed to act as CUDA's.";
            doubt(Trust::Fair, caveat.into());
        }
        fidelity
    }

    /// `None` without allocations.
    pub fn share(&self) -> Option<f64> {
        (self.allocations > 0).then(|| self.matched as f64 / self.allocations as f64)
    }
}

impl Replayer {
    /// The highest reserved total in the part that is replayed.
    pub(super) fn recorded_peak_bytes(&self, trace: &Trace, pool: &Pool) -> Option<u64> {
        let pieces = trace.pieces().iter().filter(|piece| piece.seqs.start >= self.seqs.start);
        let peaks = pieces.filter_map(|piece| trace.summary(piece).pool(pool.id)?.peak_reserved);
        let opening = pool.opening.reserved_bytes.filter(|_| self.seqs.start == 0);
        peaks.map(|peak| peak.bytes).chain(opening).max()
    }
}
