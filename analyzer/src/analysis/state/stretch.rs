//! One pool's events in a range of ids, as what each does to the block at its address.

use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Batch, Columns, Flags, Kind, PoolId, Shape};

use crate::trace::{Piece, Trace};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Action {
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

pub(super) struct Stretch<'a> {
    pub trace: &'a Trace,
    pub pool: PoolId,
    pub seqs: Range<u64>,
}

impl Stretch<'_> {
    pub fn pieces(&self) -> &[Piece] {
        if self.seqs.is_empty() {
            return &[];
        }
        let pieces = self.trace.pieces();
        let rest = &pieces[pieces.partition_point(|piece| piece.seqs.end <= self.seqs.start)..];
        &rest[..rest.partition_point(|piece| piece.seqs.start < self.seqs.end)]
    }

    /// `None` if the piece has nothing to follow.
    pub fn steps<'d>(&self, piece: &Piece, decoder: &'d mut ChunkDecoder) -> Option<Steps<'d>> {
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

/// One chunk's part of a [`Stretch`].
pub(super) struct Steps<'a> {
    pub batch: &'a Batch,
    indexes: Range<usize>,
    /// By shape.
    actions: Vec<Action>,
}

impl Steps<'_> {
    /// Each event's index, action and address. Nothing if the chunk has no addresses.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, Action, u64)> {
        let codes = &self.batch.codes()[self.indexes.clone()];
        let addresses = self.batch.addresses().get(self.indexes.clone()).unwrap_or_default();
        let (events, actions) = (self.indexes.clone().zip(codes).zip(addresses), &self.actions[..]);
        events.map(move |((index, &code), &address)| (index, actions[usize::from(code)], address))
    }

    pub fn count(&self, action: Action) -> u64 {
        let codes = self.batch.codes()[self.indexes.clone()].iter();
        codes.filter(|&&code| self.actions[usize::from(code)] == action).count() as u64
    }
}
