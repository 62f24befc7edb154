//! One chunk's events in memory, as columns.

use std::ops::Range;

use super::Runs;
use crate::{Event, Flags, Kind, PoolId, Shape, StackId, Totals};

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

    #[inline]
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
    pub(crate) shapes: Vec<Shape>,
    pub(crate) codes: Vec<u16>,
    /// Each pool that has events here, with its totals before them.
    pub(super) opening: Vec<(PoolId, Totals)>,
    pub(super) corrections: Vec<Correction>,
    pub(crate) addresses: Vec<u64>,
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

/// False if an event of this shape surely leaves the pending and reserved totals as they were.
#[inline]
fn moves_more_than_allocated(shape: &Shape) -> bool {
    (shape.kind > Kind::Failed) | shape.flags.has(Flags::PENDING)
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
    #[inline]
    pub fn seq(&self, index: usize) -> u64 {
        self.seq_after_skipping(index, self.skipped.get(index))
    }

    #[inline]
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

    /// The stretches of consecutive ids that tile `indexes`, each with its first id.
    pub fn seq_spans(&self, indexes: Range<usize>) -> impl Iterator<Item = (Range<usize>, u64)> {
        let spans = self.skipped.spans(indexes);
        spans.map(|(span, skipped)| (span.clone(), self.seq_after_skipping(span.start, skipped)))
    }

    /// Each event's shape, and its pool's totals after it.
    #[inline]
    pub fn totals(&self) -> impl Iterator<Item = (&Shape, Totals)> {
        let mut by_pool = [Totals::default(); PoolId::COUNT];
        for &(pool, opening) in &self.opening {
            by_pool[pool.index()] = opening;
        }
        let step = |shape: &Shape| (shape.allocated_change(), moves_more_than_allocated(shape));
        let steps: Vec<(u64, bool)> = self.shapes.iter().map(step).collect();
        let mut corrections = &self.corrections[..];
        self.codes.iter().enumerate().map(move |(index, &code)| {
            let shape = &self.shapes[usize::from(code)];
            let totals = &mut by_pool[shape.pool.index()];
            match steps[usize::from(code)] {
                (change, false) => {
                    totals.allocated_bytes = totals.allocated_bytes.wrapping_add(change)
                }
                _ => *totals = totals.after(shape),
            }
            if let [correction, later @ ..] = corrections
                && correction.index as usize == index
            {
                (*totals, corrections) = (correction.apply(*totals), later);
            }
            (shape, *totals)
        })
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        let mut skipped = self.skipped.cursor();
        let (mut time, mut thread) = (self.time_us.cursor(), self.thread.cursor());
        let (mut stream, mut stack) = (self.stream.cursor(), self.stack.cursor());
        let (mut private_pool, mut source_id) =
            (self.private_pool.cursor(), self.source_id.cursor());
        let mut device_free = self.device_free_bytes.cursor();
        self.totals().enumerate().map(move |(index, (&shape, totals))| Event {
            seq: self.seq_after_skipping(index, skipped.at(index)),
            shape,
            totals,
            address: self.addresses.get(index).copied().filter(|&address| address != 0),
            time_us: time.at(index),
            thread: thread.at(index).map(|id| id as u32),
            stream: stream.at(index),
            stack: stack.at(index).map(|id| StackId(id as u32)),
            private_pool: private_pool.at(index).map(|id| id as u32),
            source_id: source_id.at(index),
            device_free_bytes: device_free.at(index),
        })
    }

    /// Fills `curve` with `pool`'s totals. False, and `curve` is untouched, if the pool has no
    /// events here.
    pub fn curve(&self, pool: PoolId, curve: &mut Curve) -> bool {
        let Some(opening) = self.opening_of(pool) else { return false };
        let change = |shape: &Shape| if shape.pool == pool { shape.allocated_change() } else { 0 };
        let changes: Vec<u64> = self.shapes.iter().map(change).collect();
        curve.allocated_bytes.resize(self.len(), 0);
        curve.pending_bytes.clear();
        curve.reserved_bytes.clear();
        self.walk(pool, opening, |indexes, totals| {
            curve.pending_bytes.set(indexes.start, Some(totals.pending_bytes));
            curve.reserved_bytes.set(indexes.start, totals.reserved_bytes);
            let (mut allocated, codes) = (totals.allocated_bytes, &self.codes[indexes.clone()]);
            let changes = changes.as_slice();
            for (after, &code) in curve.allocated_bytes[indexes].iter_mut().zip(codes) {
                allocated = allocated.wrapping_add(changes[usize::from(code)]);
                *after = allocated;
            }
            allocated
        });
        true
    }

    pub(super) fn opening_of(&self, pool: PoolId) -> Option<Totals> {
        self.opening.iter().find(|opening| opening.0 == pool).map(|opening| opening.1)
    }

    /// Cuts the batch into stretches through which only the allocated total of `pool` moves, and
    /// only as the shapes say. `visit` gets each with the totals from which that holds, and returns
    /// the allocated total after it.
    pub(super) fn walk(
        &self,
        pool: PoolId,
        mut totals: Totals,
        mut visit: impl FnMut(Range<usize>, Totals) -> u64,
    ) {
        let is_own = |c: &&Correction| self.shape(c.index as usize).pool == pool;
        let corrections = self.corrections.iter().filter(is_own);
        let mut stops: Vec<usize> = corrections.clone().map(|c| c.index as usize).collect();
        let is_stop = |shape: &Shape| (shape.pool == pool) & moves_more_than_allocated(shape);
        if self.shapes.iter().any(is_stop) {
            stops.extend((0..self.len()).filter(|&index| is_stop(self.shape(index))));
            stops.sort_unstable();
            stops.dedup();
        }
        let (mut corrections, mut start) = (corrections.peekable(), 0);
        for stop in stops {
            if start < stop {
                totals.allocated_bytes = visit(start..stop, totals);
            }
            let shape = self.shape(stop);
            totals = Totals { allocated_bytes: totals.allocated_bytes, ..totals.after(shape) };
            if let Some(correction) = corrections.next_if(|c| c.index as usize == stop) {
                totals = correction.apply(totals);
            }
            start = stop;
        }
        visit(start..self.len(), totals);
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
