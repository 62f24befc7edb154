//! Each block's life, from its allocation to its free, in one pass over the events.
//!
//! Its memory is in proportion to the live blocks that the caller wants followed.

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::note::Block;
use poolscope_schema::{Batch, Columns, Kind, PoolId, StackId};

use super::selection::Selection;
use crate::scan::take_turns;
use crate::trace::Trace;

/// More would only wait for their turn.
const MOST_WORKERS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Birth {
    /// `None` if the block is older than the history.
    pub seq: Option<u64>,
    pub time_us: Option<u64>,
    pub size_bytes: u64,
    pub block_bytes: u64,
    pub stack: Option<StackId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Freed {
        seq: u64,
        time_us: Option<u64>,
        /// The free was the pool's very next allocation or free.
        at_once: bool,
        /// The pool's last event allocated another block of the same stack and size.
        replaced: bool,
    },
    /// It is live after the last event that was followed.
    Live,
    /// It was not followed, has no address, or its free was lost.
    Unknown,
}

/// Tells `visit` of each selected block once: those of `older`, which are live at the start of
/// `seqs`, and those that are allocated in `seqs`. One that is not freed at once is
/// remembered only if it `is_followed`.
pub fn follow_lives(
    trace: &Trace,
    pool: PoolId,
    seqs: Range<u64>,
    older: impl Iterator<Item = Block>,
    selection: &Selection,
    is_followed: impl Fn(&Birth) -> bool + Send,
    visit: impl FnMut(&Birth, Fate) + Send,
) {
    let mut lives = Lives { live: HashMap::default(), newest: None, is_followed, visit };
    for block in older.filter(|block| selection.takes(block)) {
        let Block { address, seq, size_bytes, block_bytes, stack, .. } = block;
        lives.remember(address, Birth { seq, time_us: None, size_bytes, block_bytes, stack });
    }
    let mut columns = Columns::ADDRESS | Columns::STACK | Columns::TIME;
    if selection.description().is_some() {
        columns = columns | Columns::THREAD | Columns::STREAM;
    }
    let pieces = trace.pieces();
    let pieces = &pieces[pieces.partition_point(|piece| piece.seqs.end <= seqs.start)..];
    let pieces = &pieces[..pieces.partition_point(|piece| piece.seqs.start < seqs.end)];
    take_turns(
        pieces.iter(),
        MOST_WORKERS,
        &mut lives,
        |piece, decoder: &mut ChunkDecoder, turn| {
            let batch =
                trace.summary(piece).pool(pool).and_then(|_| trace.batch(piece, columns, decoder));
            turn.take(|lives| {
                if let Some(batch) = batch {
                    let indexes = batch.index_of(seqs.start)..batch.index_of(seqs.end);
                    lives.apply(batch, indexes, pool, selection);
                }
                ControlFlow::Continue(())
            })
        },
    );
    lives.settle_newest();
    lives.live.values().for_each(|birth| (lives.visit)(birth, Fate::Live));
}

struct Lives<F, V> {
    /// By address.
    live: HashMap<u64, Birth>,
    /// The block of the last event, if that was an allocation. Many never get further.
    newest: Option<(u64, Birth)>,
    is_followed: F,
    visit: V,
}

impl<F: Fn(&Birth) -> bool, V: FnMut(&Birth, Fate)> Lives<F, V> {
    fn apply(&mut self, batch: &Batch, indexes: Range<usize>, pool: PoolId, selection: &Selection) {
        let (mut stacks, mut times) = (batch.stack.cursor(), batch.time_us.cursor());
        let (mut threads, mut streams) = (batch.thread.cursor(), batch.stream.cursor());
        let is_filtered = selection.description().is_some();
        for index in indexes {
            let shape = batch.shape(index);
            if shape.pool != pool || shape.kind > Kind::Free {
                continue;
            }
            let address = batch.addresses().get(index).copied().unwrap_or(0);
            if shape.kind == Kind::Free {
                let newest = self.newest.take_if(|newest| newest.0 == address && address != 0);
                let other = self.newest.map(|(_, other)| (other.stack, other.size_bytes));
                self.settle_newest();
                let at_once = newest.is_some();
                if let Some(birth) = newest.map(|n| n.1).or_else(|| self.live.remove(&address)) {
                    let (seq, time_us) = (batch.seq(index), times.at(index));
                    let replaced =
                        birth.stack.is_some() && other == Some((birth.stack, birth.size_bytes));
                    (self.visit)(&birth, Fate::Freed { seq, time_us, at_once, replaced });
                }
                continue;
            }
            self.settle_newest();
            let (seq, size_bytes) = (Some(batch.seq(index)), shape.size_bytes);
            if is_filtered {
                let (thread, stream) = (threads.at(index).map(|id| id as u32), streams.at(index));
                if !selection.takes(&Block { seq, size_bytes, thread, stream, ..Block::default() })
                {
                    continue;
                }
            }
            let (time_us, block_bytes) = (times.at(index), shape.block_bytes);
            let stack = stacks.at(index).map(|id| StackId(id as u32));
            self.newest = Some((address, Birth { seq, time_us, size_bytes, block_bytes, stack }));
        }
    }

    #[inline]
    fn settle_newest(&mut self) {
        if let Some((address, birth)) = self.newest.take() {
            self.remember(address, birth);
        }
    }

    #[inline]
    fn remember(&mut self, address: u64, birth: Birth) {
        let is_followed = address != 0 && (self.is_followed)(&birth);
        let unknown = if is_followed { self.live.insert(address, birth) } else { Some(birth) };
        if let Some(birth) = unknown {
            (self.visit)(&birth, Fate::Unknown);
        }
    }
}
