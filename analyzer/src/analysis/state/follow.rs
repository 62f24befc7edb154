//! Follows blocks through events, with the result of a `LiveSet` but several times as fast.
//!
//! Most blocks die, so nothing is kept of a block but one bit at its address. A pass forward leaves
//! the addresses that are live at the end. A pass backward then finds the last allocation at each of
//! them. In both, cores decode chunks side by side, and take turns at the bits.

use std::ops::{ControlFlow, Range};

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Batch, Columns, Event, Flags, Kind, PoolId, Shape};

use super::addresses::AddressSet;
use super::held::Held;
use super::sum;
use super::survivors::Survivors;
use crate::scan::take_turns;
use crate::trace::{Piece, Trace};

/// More would only wait for their turn.
const MOST_WORKERS: usize = 4;

impl Held {
    /// Applies the events up to, and not including, `seq`. The blocks move into the result.
    pub fn survivors<'a>(&mut self, trace: &'a Trace, pool: PoolId, seq: u64) -> Survivors<'a> {
        let seqs = std::mem::replace(&mut self.seq, seq)..seq;
        let first = trace.pieces().partition_point(|piece| piece.seqs.end <= seqs.start);
        let pieces = &trace.pieces()[first..];
        let pieces = &pieces[..pieces.partition_point(|piece| piece.seqs.start < seqs.end)];
        let mut survivors = Survivors::new(trace, std::mem::take(&mut self.blocks));
        if seqs.is_empty() || pieces.is_empty() {
            return survivors;
        }
        let stretch = Stretch { trace, pool, seqs };

        let mut live = AddressSet::default();
        for block in &survivors.held {
            live.set(block.address, true);
        }
        stretch.visit(pieces.iter(), |_, steps| {
            self.apply(steps, &mut live);
            live.tidy();
            ControlFlow::Continue(())
        });

        let mut unexplained = live.count();
        stretch.visit(pieces.iter().rev(), |piece, steps| {
            unexplained -= survivors.claim(piece, steps, &mut live);
            live.tidy();
            if unexplained == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        survivors.held.retain(|block| live.contains(block.address));
        survivors
    }

    fn apply(&mut self, steps: Steps, live: &mut AddressSet) {
        let (batch, mut allocations) = (steps.batch, 0);
        if batch.addresses().is_empty() {
            let codes = batch.codes()[steps.indexes].iter();
            let actions = codes.map(|&code| steps.actions[usize::from(code)]);
            self.unaddressed += actions.filter(|&action| action == Action::Allocate).count() as u64;
            return;
        }
        for (index, action, address) in steps.iter() {
            // Allocations and frees come in no order that a branch could predict.
            let is_allocation = action == Action::Allocate;
            if (action <= Action::Free) & (address != 0) {
                allocations += u64::from(is_allocation);
                if live.set(address, is_allocation) == is_allocation {
                    self.note_mismatch(batch.shape(index));
                }
                continue;
            }
            match action {
                _ if address == 0 => self.unaddressed += u64::from(is_allocation),
                Action::BeginFree if !live.contains(address) => {
                    self.note_mismatch(batch.shape(index));
                }
                Action::CompleteFree => _ = live.set(address, false),
                Action::Segment => self.apply_segment(batch, index),
                _ => {}
            }
        }
        self.addressed += allocations;
    }

    /// For a free of no live block, or an allocation that replaces one.
    #[cold]
    fn note_mismatch(&mut self, shape: &Shape) {
        if shape.kind == Kind::Free && !shape.flags.has(Flags::UNCOUNTED) {
            let unmatched = &mut self.unmatched_frees;
            unmatched.blocks += 1;
            unmatched.block_bytes = sum([unmatched.block_bytes, shape.block_bytes]);
        }
    }

    #[cold]
    fn apply_segment(&mut self, batch: &Batch, index: usize) {
        self.segments.apply(&Event {
            seq: batch.seq(index),
            shape: *batch.shape(index),
            address: Some(batch.addresses()[index]),
            stream: batch.stream.get(index),
            private_pool: batch.private_pool.get(index).map(|id| id as u32),
            ..Default::default()
        });
    }
}

impl<'a> Survivors<'a> {
    /// Takes the addresses that this piece allocates out of `live`, and returns how many they are.
    /// Later pieces must have claimed theirs.
    fn claim(&mut self, piece: &'a Piece, steps: Steps, live: &mut AddressSet) -> usize {
        let mut indexes = Vec::new();
        for (index, action, address) in steps.iter().rev() {
            if !live.contains(address) || address == 0 {
                continue;
            }
            match action {
                Action::Allocate => {
                    live.set(address, false);
                    indexes.push(index as u16);
                }
                Action::BeginFree => _ = self.pending.insert(address),
                _ => {}
            }
        }
        let claimed = indexes.len();
        if claimed > 0 {
            self.allocations.push((piece, indexes));
        }
        claimed
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Action {
    Allocate,
    Free,
    BeginFree,
    CompleteFree,
    Segment,
    Ignore,
}

impl Action {
    fn of(shape: &Shape, pool: PoolId) -> Action {
        match shape.kind {
            _ if shape.pool != pool => Action::Ignore,
            Kind::Allocate => Action::Allocate,
            Kind::Free if shape.flags.has(Flags::PENDING) => Action::BeginFree,
            Kind::Free => Action::Free,
            Kind::FreeCompleted => Action::CompleteFree,
            Kind::SegmentReserved | Kind::SegmentReleased => Action::Segment,
            Kind::Failed => Action::Ignore,
        }
    }
}

/// The events to follow.
struct Stretch<'a> {
    trace: &'a Trace,
    pool: PoolId,
    seqs: Range<u64>,
}

/// One chunk's part of a [`Stretch`].
struct Steps<'a> {
    batch: &'a Batch,
    indexes: Range<usize>,
    /// By shape.
    actions: Vec<Action>,
}

impl Steps<'_> {
    /// Each event's index, action and address. Nothing if the chunk has no addresses.
    fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, Action, u64)> {
        let codes = &self.batch.codes()[self.indexes.clone()];
        let addresses = self.batch.addresses().get(self.indexes.clone()).unwrap_or_default();
        let (events, actions) = (self.indexes.clone().zip(codes).zip(addresses), &self.actions[..]);
        events.map(move |((index, &code), &address)| (index, actions[usize::from(code)], address))
    }
}

impl<'a> Stretch<'a> {
    /// Passes the steps of each piece to `take`, in the given order.
    fn visit(
        &self,
        pieces: impl ExactSizeIterator<Item = &'a Piece> + Send,
        mut take: impl FnMut(&'a Piece, Steps) -> ControlFlow<()> + Send,
    ) {
        take_turns(pieces, MOST_WORKERS, &mut take, |piece, scratch, turn| {
            let steps = self.steps(piece, &mut scratch.decoder);
            turn.take(|take| steps.map_or(ControlFlow::Continue(()), |steps| take(piece, steps)))
        });
    }

    /// `None` if the piece has nothing to follow.
    fn steps<'d>(&self, piece: &Piece, decoder: &'d mut ChunkDecoder) -> Option<Steps<'d>> {
        let mut columns = Columns::ADDRESS;
        if self.trace.summary(piece).pool(self.pool)?.count(Kind::SegmentReserved) > 0 {
            columns = columns | Columns::STREAM | Columns::PRIVATE_POOL;
        }
        let batch = self.trace.batch(piece, columns, decoder)?;
        Some(Steps {
            batch,
            indexes: batch.index_of(self.seqs.start)..batch.index_of(self.seqs.end),
            actions: batch.shapes().iter().map(|shape| Action::of(shape, self.pool)).collect(),
        })
    }
}
