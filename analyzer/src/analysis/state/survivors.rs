//! The blocks that outlived a stretch of events, known so far only by where they came from. Their
//! sizes and stacks are read last, which spares decoding those columns for the blocks that died.

use foldhash::HashSet;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::note::Block;
use poolscope_schema::{Batch, Columns, Flags, StackId};
use rayon::prelude::*;

use crate::trace::{Piece, Trace};

/// Few enough that no core is left with much to do alone, and enough to be worth a new decoder.
const TASK_PIECES: usize = 4;

pub(super) struct Survivors<'a> {
    trace: &'a Trace,
    /// Those that are older than the stretch.
    pub held: Vec<Block>,
    /// The others: for each piece, the falling indexes of the events that allocated them.
    pub allocations: Vec<(&'a Piece, Vec<u16>)>,
    /// The addresses of those whose free began in the stretch.
    pub pending: HashSet<u64>,
}

impl<'a> Survivors<'a> {
    pub fn new(trace: &'a Trace, held: Vec<Block>) -> Survivors<'a> {
        Survivors { trace, held, allocations: Vec::new(), pending: HashSet::default() }
    }

    /// Folds the blocks, on every core and in no stated order.
    pub fn fold<T: Send>(
        &self,
        empty: impl Fn() -> T + Sync + Send,
        add: impl Fn(&mut T, &Block) + Sync,
        merge: impl Fn(T, T) -> T + Sync + Send,
    ) -> T {
        let columns = Columns::ADDRESS | Columns::THREAD | Columns::STREAM | Columns::STACK;
        let fold_piece = |decoder: &mut ChunkDecoder, (piece, indexes): &(&Piece, Vec<u16>)| {
            let mut folded = empty();
            // A chunk that fails now is listed as damaged.
            if let Some(batch) = self.trace.batch(piece, columns, decoder) {
                self.read(batch, indexes, |block| add(&mut folded, block));
            }
            folded
        };
        let pieces = self.allocations.par_iter().rev().with_max_len(TASK_PIECES);
        let mut folded = pieces.map_init(ChunkDecoder::default, fold_piece).reduce(&empty, merge);
        for block in &self.held {
            add(&mut folded, &Block { flags: self.marked(block.flags, block.address), ..*block });
        }
        folded
    }

    #[inline]
    fn marked(&self, flags: Flags, address: u64) -> Flags {
        flags.with(Flags::PENDING, self.pending.contains(&address))
    }

    /// Visits the blocks that the events at these falling indexes allocated.
    fn read(&self, batch: &Batch, indexes: &[u16], mut visit: impl FnMut(&Block)) {
        let (mut thread, mut stream) = (batch.thread.cursor(), batch.stream.cursor());
        let mut stack = batch.stack.cursor();
        for index in indexes.iter().rev().map(|&index| usize::from(index)) {
            // Only a file that was changed since the indexes were found can lack one.
            let Some(&address) = batch.addresses().get(index) else { return };
            let shape = batch.shape(index);
            visit(&Block {
                address,
                size_bytes: shape.size_bytes,
                block_bytes: shape.block_bytes,
                flags: self.marked(Flags(shape.flags.0 & Flags::INFERRED.0), address),
                seq: Some(batch.seq(index)),
                thread: thread.at(index).map(|id| id as u32),
                stream: stream.at(index),
                stack: stack.at(index).map(|id| StackId(id as u32)),
            });
        }
    }
}
