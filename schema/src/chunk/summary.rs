//! What a stretch of events amounts to. Many questions are answered from this without decoding.

use serde::{Deserialize, Serialize};

use super::{Batch, Columns};
use crate::record::{self, RecordKind};
use crate::{Error, Kind, PoolId, Totals, wire};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub first_seq: u64,
    /// One past the last event's id.
    pub end_seq: u64,
    pub events: u64,
    /// The earliest and the latest time, if every event has one.
    pub time_us: Option<(u64, u64)>,
    /// The columns in which some event has a value.
    pub columns: Columns,
    pub pools: Vec<PoolSummary>,
}

/// One pool's part of a [`Summary`]. Extremes range over the totals after each of its events.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolSummary {
    pub pool: PoolId,
    /// Events by [`Kind`].
    pub counts: [u64; 6],
    pub opening: Totals,
    pub closing: Totals,
    pub least_allocated_bytes: u64,
    pub least_reserved_bytes: Option<u64>,
    pub peak_allocated: Peak,
    pub peak_active: Peak,
    pub peak_reserved: Option<Peak>,
    /// The allocations' request sizes, by rising [`size_class`].
    pub sizes: Vec<SizeBucket>,
}

/// A highest value, and the first event that reached it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    pub bytes: u64,
    pub seq: u64,
    pub time_us: Option<u64>,
}

impl Peak {
    /// The higher of two peaks, or of equal ones the earlier.
    #[must_use]
    pub fn higher(self, other: Peak) -> Peak {
        if (other.bytes, self.seq) > (self.bytes, other.seq) { other } else { self }
    }
}

/// The requests of one [`size_class`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeBucket {
    pub smallest_bytes: u64,
    pub largest_bytes: u64,
    pub count: u64,
    pub total_bytes: u64,
}

/// Sizes below 16 have a class each; above, each power of two is cut in eight.
#[inline]
pub fn size_class(size_bytes: u64) -> usize {
    let shift = (size_bytes | 8).ilog2() - 3;
    (shift * 8) as usize + (size_bytes >> shift) as usize
}

/// Adds `more` to a list ordered by class. Both usually have the same classes.
fn add_buckets(buckets: &mut Vec<SizeBucket>, more: &[SizeBucket]) {
    let class = |bucket: &SizeBucket| size_class(bucket.smallest_bytes);
    let mut at = 0;
    for bucket in more {
        if buckets.get(at).map(class) != Some(class(bucket)) {
            at = buckets.partition_point(|other| class(other) < class(bucket));
        }
        match buckets.get_mut(at) {
            Some(own) if class(own) == class(bucket) => own.merge(bucket),
            _ => buckets.insert(at, *bucket),
        }
        at += 1;
    }
}

impl SizeBucket {
    #[inline]
    pub fn merge(&mut self, other: &SizeBucket) {
        self.smallest_bytes = self.smallest_bytes.min(other.smallest_bytes);
        self.largest_bytes = self.largest_bytes.max(other.largest_bytes);
        self.count = self.count.saturating_add(other.count);
        self.total_bytes = self.total_bytes.saturating_add(other.total_bytes);
    }
}

pub(super) fn combine<T>(
    first: Option<T>,
    second: Option<T>,
    both: impl FnOnce(T, T) -> T,
) -> Option<T> {
    match (first, second) {
        (Some(first), Some(second)) => Some(both(first, second)),
        (first, second) => first.or(second),
    }
}

impl PoolSummary {
    pub fn count(&self, kind: Kind) -> u64 {
        self.counts[kind as usize]
    }

    /// Extends this summary with that of a later stretch.
    pub fn merge(&mut self, later: &PoolSummary) {
        for (count, more) in self.counts.iter_mut().zip(later.counts) {
            *count = count.saturating_add(more);
        }
        self.closing = later.closing;
        self.least_allocated_bytes = self.least_allocated_bytes.min(later.least_allocated_bytes);
        self.least_reserved_bytes =
            combine(self.least_reserved_bytes, later.least_reserved_bytes, u64::min);
        self.peak_allocated = self.peak_allocated.higher(later.peak_allocated);
        self.peak_active = self.peak_active.higher(later.peak_active);
        self.peak_reserved = combine(self.peak_reserved, later.peak_reserved, Peak::higher);
        add_buckets(&mut self.sizes, &later.sizes);
    }
}

impl Summary {
    /// Sums up a batch that holds at least one event.
    pub fn of(batch: &Batch) -> Summary {
        let (mut times, all) =
            (batch.time_us.spans(0..batch.len()).map(|(_, time)| time), 0..batch.len());
        let summarize = |&(pool, _): &(PoolId, Totals)| {
            PoolSummary::of(batch, pool, std::slice::from_ref(&all), |_| true)
        };
        Summary {
            first_seq: batch.first_seq,
            end_seq: batch.seq(batch.len() - 1).saturating_add(1),
            events: batch.len() as u64,
            time_us: times
                .try_fold((u64::MAX, 0), |(from, to), time| time.map(|t| (from.min(t), to.max(t)))),
            columns: Columns::present_in(batch),
            pools: batch.opening.iter().filter_map(summarize).collect(),
        }
    }

    /// Reads the summary that opens a chunk's or an outline's payload.
    pub fn decode(mut payload: &[u8]) -> Result<Summary, Error> {
        let what = "a chunk's summary";
        let summary: Summary = wire::read(wire::take_framed(&mut payload, what)?, what)?;
        let ids =
            summary.end_seq.checked_sub(summary.first_seq).ok_or(Error::Malformed { what })?;
        let ordered = summary.time_us.is_none_or(|(from, to)| from <= to);
        if summary.events == 0
            || summary.events > ids
            || summary.pools.len() > PoolId::COUNT
            || !ordered
        {
            return Err(Error::Malformed { what });
        }
        Ok(summary)
    }

    /// How many events are of kinds that this build does not know.
    pub fn unknown_events(&self) -> u64 {
        let known = self.pools.iter().flat_map(|pool| pool.counts);
        known.fold(self.events, u64::saturating_sub)
    }

    pub fn pool(&self, pool: PoolId) -> Option<&PoolSummary> {
        self.pools.iter().find(|summary| summary.pool == pool)
    }

    /// Extends this summary with that of a later stretch.
    pub fn merge(&mut self, later: &Summary) {
        self.end_seq = later.end_seq;
        self.events = self.events.saturating_add(later.events);
        self.time_us = self.time_us.zip(later.time_us).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1)));
        self.columns = self.columns | later.columns;
        for pool in &later.pools {
            match self.pools.iter_mut().find(|own| own.pool == pool.pool) {
                Some(own) => own.merge(pool),
                None => self.pools.push(pool.clone()),
            }
        }
    }

    /// Appends this summary as a record without events.
    pub fn append_outline(&self, out: &mut Vec<u8>) {
        record::append(out, RecordKind::OUTLINE, |out| wire::append_framed(out, self));
    }
}
