//! The blocks that outlived a stretch of events, known so far only by where they came from.

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::note::Block;
use poolscope_schema::{Batch, Columns, Flags, StackId};
use rayon::prelude::*;

use crate::trace::{Piece, Trace};

/// Where a live block's details are: an event of a piece, or a place among the blocks already
/// held. The lowest bit says that its free has begun since.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin(u64);

impl Origin {
    const HELD: u64 = 1 << 63;
    const PENDING: u64 = 1;

    pub fn held(index: usize) -> Origin {
        Origin(Origin::HELD | (index as u64) << 1)
    }

    pub fn event(piece: usize, index: u16) -> Origin {
        Origin((piece as u64) << 17 | u64::from(index) << 1)
    }

    pub fn begin_free(&mut self) {
        self.0 |= Origin::PENDING;
    }

    fn piece(self) -> Option<usize> {
        (self.0 & Origin::HELD == 0).then_some((self.0 >> 17) as usize)
    }

    fn index(self) -> usize {
        let mask = if self.piece().is_some() { (1 << 17) - 1 } else { !Origin::HELD };
        ((self.0 & mask) >> 1) as usize
    }

    fn mark(self, block: Block) -> Block {
        Block { flags: block.flags.with(Flags::PENDING, self.0 & Origin::PENDING != 0), ..block }
    }
}

pub(super) struct Survivors<'a> {
    pub trace: &'a Trace,
    pub pieces: &'a [Piece],
    pub held: Vec<Block>,
    /// Several sorted lists.
    pub origins: Vec<Vec<Origin>>,
}

impl Survivors<'_> {
    /// Folds the blocks, on every core and in no stated order.
    pub fn fold<T: Send>(
        &self,
        empty: impl Fn() -> T + Sync + Send,
        add: impl Fn(&mut T, &Block) + Sync,
        merge: impl Fn(T, T) -> T + Sync + Send,
    ) -> T {
        let columns = Columns::ADDRESS | Columns::THREAD | Columns::STREAM | Columns::STACK;
        let fold_piece = |decoder: &mut ChunkDecoder, piece: usize| {
            let mut folded = empty();
            let origins = self.between(Origin::event(piece, 0), Origin::event(piece + 1, 0));
            // A chunk that fails now is listed as damaged.
            if !origins.is_empty()
                && let Some(batch) = self.trace.batch(&self.pieces[piece], columns, decoder)
            {
                read(batch, &origins, |block| add(&mut folded, block));
            }
            folded
        };
        let pieces = (0..self.pieces.len()).into_par_iter();
        let mut folded = pieces.map_init(ChunkDecoder::default, fold_piece).reduce(&empty, merge);
        for origin in self.between(Origin::held(0), Origin(u64::MAX)) {
            add(&mut folded, &origin.mark(self.held[origin.index()]));
        }
        folded
    }

    /// The origins from `from` up to, and not including, `to`, in order.
    fn between(&self, from: Origin, to: Origin) -> Vec<Origin> {
        let mut found = Vec::new();
        for list in &self.origins {
            let place = |bound| list.partition_point(|&origin| origin < bound);
            found.extend(&list[place(from)..place(to)]);
        }
        // This sort merges the runs that it finds.
        found.sort();
        found
    }
}

/// Visits the blocks that the events at these rising origins allocated.
fn read(batch: &Batch, origins: &[Origin], mut visit: impl FnMut(&Block)) {
    let (mut thread, mut stream) = (batch.thread.cursor(), batch.stream.cursor());
    let mut stack = batch.stack.cursor();
    for origin in origins {
        let index = origin.index();
        let shape = batch.shape(index);
        visit(&origin.mark(Block {
            address: batch.addresses()[index],
            size_bytes: shape.size_bytes,
            block_bytes: shape.block_bytes,
            flags: Flags::NONE.with(Flags::INFERRED, shape.flags.has(Flags::INFERRED)),
            seq: Some(batch.seq(index)),
            thread: thread.at(index).map(|id| id as u32),
            stream: stream.at(index),
            stack: stack.at(index).map(|id| StackId(id as u32)),
        }));
    }
}
