//! What a set of one pool's events amounts to, from a summary or from the events themselves.

use std::ops::Range;

use poolscope_schema::chunk::{Curve, Peak, PoolSummary};
use poolscope_schema::{Batch, Kind, PoolId, Totals};

use super::Filter;

/// Extremes range over the totals after each event, and are `None` without events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    /// Events by [`Kind`].
    pub counts: [u64; 6],
    pub least_allocated_bytes: Option<u64>,
    pub least_reserved_bytes: Option<u64>,
    pub peak_allocated: Option<Peak>,
    pub peak_active_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// The totals after the last event.
    pub closing: Option<Totals>,
}

/// The lesser of the values that are known.
pub fn least(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

impl Stats {
    pub fn count(&self, kind: Kind) -> u64 {
        self.counts[kind as usize]
    }

    pub fn events(&self) -> u64 {
        self.counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Adds later events.
    pub fn merge(&mut self, later: &Stats) {
        for (count, more) in self.counts.iter_mut().zip(later.counts) {
            *count = count.saturating_add(more);
        }
        self.least_allocated_bytes = least(self.least_allocated_bytes, later.least_allocated_bytes);
        self.least_reserved_bytes = least(self.least_reserved_bytes, later.least_reserved_bytes);
        self.peak_allocated =
            self.peak_allocated.into_iter().chain(later.peak_allocated).reduce(Peak::higher);
        self.peak_active_bytes = self.peak_active_bytes.max(later.peak_active_bytes);
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(later.peak_reserved_bytes);
        self.closing = later.closing.or(self.closing);
    }
}

impl From<&PoolSummary> for Stats {
    fn from(summary: &PoolSummary) -> Stats {
        Stats {
            counts: summary.counts,
            least_allocated_bytes: Some(summary.least_allocated_bytes),
            least_reserved_bytes: summary.least_reserved_bytes,
            peak_allocated: Some(summary.peak_allocated),
            peak_active_bytes: Some(summary.peak_active.bytes),
            peak_reserved_bytes: summary.peak_reserved.map(|peak| peak.bytes),
            closing: Some(summary.closing),
        }
    }
}

/// In place of a kind, for a shape that is not selected.
const LEFT_OUT: u8 = Kind::ALL.len() as u8;

/// The events of a batch that belong to one pool and have a shape that a filter selects.
pub struct Selection<'a> {
    batch: &'a Batch,
    curve: &'a Curve,
    /// By shape: its kind, or [`LEFT_OUT`].
    kinds: Vec<u8>,
}

impl<'a> Selection<'a> {
    /// `None` if the batch has no such events. `curve` is working space.
    pub fn new(
        batch: &'a Batch,
        pool: PoolId,
        filter: &Filter,
        curve: &'a mut Curve,
    ) -> Option<Selection<'a>> {
        let kinds: Vec<u8> = (batch.shapes().iter())
            .map(|shape| match shape.pool == pool && filter.matches_shape(shape) {
                true => shape.kind as u8,
                false => LEFT_OUT,
            })
            .collect();
        let any = kinds.iter().any(|&kind| kind != LEFT_OUT) && batch.curve(pool, curve);
        any.then_some(Selection { batch, curve, kinds })
    }

    #[inline]
    pub fn takes_code(&self, code: u16) -> bool {
        self.kinds[usize::from(code)] != LEFT_OUT
    }

    /// The indexes of the selected events in `range`.
    pub fn indexes(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = usize> {
        range.filter(|&index| self.takes_code(self.batch.codes()[index]))
    }

    /// Sums up the selected events in `range`.
    pub fn stats(&self, range: Range<usize>) -> Stats {
        let mut stats = Stats::default();
        for (run, pending) in self.curve.pending_bytes.spans(range.clone()) {
            let allocated = &self.curve.allocated_bytes[run.clone()];
            let (mut counts, mut lowest, mut highest) = ([0; 8], u64::MAX, 0);
            for (&code, &bytes) in self.batch.codes()[run.clone()].iter().zip(allocated) {
                // Masks instead of a branch, which a filter by size would make unpredictable.
                let kind = self.kinds[usize::from(code)];
                let mask = u64::from(kind != LEFT_OUT).wrapping_neg();
                counts[usize::from(kind & 7)] += 1;
                (lowest, highest) = (lowest.min(bytes | !mask), highest.max(bytes & mask));
            }
            let at_peak = |&index: &usize| {
                allocated[index - run.start] == highest
                    && self.takes_code(self.batch.codes()[index])
            };
            let Some(index) = run.clone().find(at_peak) else { continue };
            let (seq, time_us) = (self.batch.seq(index), self.batch.time_us.get(index));
            stats.merge(&Stats {
                counts: std::array::from_fn(|kind| counts[kind]),
                least_allocated_bytes: Some(lowest),
                peak_allocated: Some(Peak { bytes: highest, seq, time_us }),
                peak_active_bytes: Some(highest.saturating_add(pending.unwrap_or(0))),
                ..Stats::default()
            });
        }
        for (run, reserved) in self.curve.reserved_bytes.spans(range.clone()) {
            if reserved.is_some() && self.indexes(run).next().is_some() {
                stats.least_reserved_bytes = least(stats.least_reserved_bytes, reserved);
                stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(reserved);
            }
        }
        stats.closing = self.indexes(range).next_back().map(|index| self.curve.at(index));
        stats
    }
}
