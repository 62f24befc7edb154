//! One chunk's events in memory, as columns.

use std::ops::Range;

use super::Runs;
use crate::{Event, PoolId, Shape, StackId, Totals};

/// How an event's totals depart from those that follow from its shape. The differences wrap, and
/// an unknown reserved total counts as `u64::MAX`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Correction {
    pub index: u32,
    pub allocated: u64,
    pub pending: u64,
    pub reserved: u64,
}

impl Correction {
    pub fn between(index: usize, expected: Totals, actual: Totals) -> Correction {
        let reserved = |totals: Totals| totals.reserved_bytes.unwrap_or(u64::MAX);
        Correction {
            index: index as u32,
            allocated: actual.allocated_bytes.wrapping_sub(expected.allocated_bytes),
            pending: actual.pending_bytes.wrapping_sub(expected.pending_bytes),
            reserved: reserved(actual).wrapping_sub(reserved(expected)),
        }
    }

    fn apply(&self, totals: Totals) -> Totals {
        let reserved = totals.reserved_bytes.unwrap_or(u64::MAX).wrapping_add(self.reserved);
        Totals {
            allocated_bytes: totals.allocated_bytes.wrapping_add(self.allocated),
            pending_bytes: totals.pending_bytes.wrapping_add(self.pending),
            reserved_bytes: (reserved != u64::MAX).then_some(reserved),
        }
    }
}

/// The events of one chunk. [`Batch::events`] is the plain way to read them; the columns and
/// [`Batch::curve`] are for loops that must be fast.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Batch {
    pub(super) first_seq: u64,
    pub(super) shapes: Vec<Shape>,
    pub(super) codes: Vec<u16>,
    /// Each pool that has events here, with its totals before them.
    pub(super) opening: Vec<(PoolId, Totals)>,
    pub(super) corrections: Vec<Correction>,
    pub(super) addresses: Vec<u64>,
    /// The ids skipped since `first_seq`; `None` until one is.
    pub(super) skipped: Runs,
    pub time_us: Runs,
    pub thread: Runs,
    pub stream: Runs,
    pub stack: Runs,
    pub private_pool: Runs,
    pub source_id: Runs,
    pub device_free_bytes: Runs,
}

/// One pool's totals after each event of a batch. Other pools' events leave them as they were.
#[derive(Debug, Clone, Default)]
pub struct Curve {
    pub allocated_bytes: Vec<u64>,
    /// `None` only where a malformed trace takes it to `u64::MAX`.
    pub pending_bytes: Runs,
    pub reserved_bytes: Runs,
}

impl Curve {
    pub fn at(&self, index: usize) -> Totals {
        Totals {
            allocated_bytes: self.allocated_bytes[index],
            pending_bytes: self.pending_bytes.get(index).unwrap_or(u64::MAX),
            reserved_bytes: self.reserved_bytes.get(index),
        }
    }
}

impl Batch {
    pub fn len(&self) -> usize {
        self.codes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.codes.is_empty()
    }

    /// The shapes, few of them twice. Decide on these once, instead of on every event.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// For each event, its index in [`Batch::shapes`].
    pub fn codes(&self) -> &[u16] {
        &self.codes
    }

    #[inline]
    pub fn shape(&self, index: usize) -> &Shape {
        &self.shapes[usize::from(self.codes[index])]
    }

    /// For each event its address, or 0. Empty if there are none, or they were not decoded.
    pub fn addresses(&self) -> &[u64] {
        &self.addresses
    }

    /// The pools that have events here, with their totals before them.
    pub fn opening(&self) -> &[(PoolId, Totals)] {
        &self.opening
    }

    /// The sequence id of an event. Ids rise, and are consecutive except across a gap or in a
    /// filtered copy.
    pub fn seq(&self, index: usize) -> u64 {
        self.seq_after_skipping(index, self.skipped.get(index))
    }

    fn seq_after_skipping(&self, index: usize, skipped: Option<u64>) -> u64 {
        self.first_seq.saturating_add(index as u64).saturating_add(skipped.unwrap_or(0))
    }

    /// How many events have an id below `seq`.
    pub fn index_of(&self, seq: u64) -> usize {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.seq(middle) < seq { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// The stretches of consecutive ids, each with its first id.
    pub fn seq_spans(&self) -> impl Iterator<Item = (Range<usize>, u64)> {
        let spans = self.skipped.spans(0..self.len());
        spans.map(|(span, skipped)| (span.clone(), self.seq_after_skipping(span.start, skipped)))
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        let mut totals = vec![Totals::default(); PoolId::COUNT];
        for &(pool, opening) in &self.opening {
            totals[pool.index()] = opening;
        }
        let mut corrections = self.corrections.iter().peekable();
        let mut skipped = self.skipped.cursor();
        let (mut time, mut thread) = (self.time_us.cursor(), self.thread.cursor());
        let (mut stream, mut stack) = (self.stream.cursor(), self.stack.cursor());
        let (mut private_pool, mut source_id) =
            (self.private_pool.cursor(), self.source_id.cursor());
        let mut device_free = self.device_free_bytes.cursor();
        (0..self.len()).map(move |index| {
            let shape = *self.shape(index);
            let totals = &mut totals[shape.pool.index()];
            *totals = totals.after(&shape);
            if let Some(correction) = corrections.next_if(|c| c.index as usize == index) {
                *totals = correction.apply(*totals);
            }
            Event {
                seq: self.seq_after_skipping(index, skipped.at(index)),
                shape,
                totals: *totals,
                address: self.addresses.get(index).copied().filter(|&address| address != 0),
                time_us: time.at(index),
                thread: thread.at(index).map(|id| id as u32),
                stream: stream.at(index),
                stack: stack.at(index).map(|id| StackId(id as u32)),
                private_pool: private_pool.at(index).map(|id| id as u32),
                source_id: source_id.at(index),
                device_free_bytes: device_free.at(index),
            }
        })
    }

    /// Fills `curve` with `pool`'s totals, at about a nanosecond an event. False, and `curve` is
    /// untouched, if the pool has no events here.
    pub fn curve(&self, pool: PoolId, curve: &mut Curve) -> bool {
        let Some(&(_, mut totals)) = self.opening.iter().find(|opening| opening.0 == pool) else {
            return false;
        };
        let own = |shape: &Shape| shape.pool == pool;
        let changes: Vec<u64> =
            self.shapes.iter().map(|s| if own(s) { s.allocated_change() } else { 0 }).collect();

        // Most events move the allocated total alone. The others are stops in the tight loop.
        let unusual = |s: &Shape| own(s) && (s.pending_change() | s.reserved_change()) != 0;
        let mut stops: Vec<usize> = self.corrections.iter().map(|c| c.index as usize).collect();
        stops.retain(|&index| own(self.shape(index)));
        if self.shapes.iter().any(unusual) {
            stops.extend((0..self.len()).filter(|&index| unusual(self.shape(index))));
            stops.sort_unstable();
            stops.dedup();
        }

        curve.allocated_bytes.resize(self.len(), 0);
        curve.pending_bytes.clear();
        curve.reserved_bytes.clear();
        if stops.first() != Some(&0) {
            curve.pending_bytes.set(0, Some(totals.pending_bytes));
            curve.reserved_bytes.set(0, totals.reserved_bytes);
        }
        let mut corrections =
            self.corrections.iter().filter(|c| own(self.shape(c.index as usize))).peekable();
        let mut start = 0;
        for stop in stops.into_iter().chain([self.len()]) {
            let mut allocated = totals.allocated_bytes;
            for (after, &code) in
                curve.allocated_bytes[start..stop].iter_mut().zip(&self.codes[start..stop])
            {
                allocated = allocated.wrapping_add(changes[usize::from(code)]);
                *after = allocated;
            }
            if stop == self.len() {
                break;
            }
            totals = Totals { allocated_bytes: allocated, ..totals }.after(self.shape(stop));
            if let Some(correction) = corrections.next_if(|c| c.index as usize == stop) {
                totals = correction.apply(totals);
            }
            curve.allocated_bytes[stop] = totals.allocated_bytes;
            curve.pending_bytes.set(stop, Some(totals.pending_bytes));
            curve.reserved_bytes.set(stop, totals.reserved_bytes);
            start = stop + 1;
        }
        true
    }

    pub(super) fn clear(&mut self, first_seq: u64) {
        self.first_seq = first_seq;
        self.shapes.clear();
        self.codes.clear();
        self.opening.clear();
        self.corrections.clear();
        self.addresses.clear();
        self.runs_mut().into_iter().for_each(Runs::clear);
    }

    /// The run columns, in the order of their column numbers.
    pub(super) fn runs(&self) -> [&Runs; 8] {
        [
            &self.skipped,
            &self.time_us,
            &self.thread,
            &self.stream,
            &self.stack,
            &self.private_pool,
            &self.source_id,
            &self.device_free_bytes,
        ]
    }

    pub(super) fn runs_mut(&mut self) -> [&mut Runs; 8] {
        [
            &mut self.skipped,
            &mut self.time_us,
            &mut self.thread,
            &mut self.stream,
            &mut self.stack,
            &mut self.private_pool,
            &mut self.source_id,
            &mut self.device_free_bytes,
        ]
    }
}
