//! The blocks that outlived a stretch of events, known so far only by their addresses.
//!
//! Going backward, the first allocation at such an address is its block. Threads and stacks are
//! decoded only for the chunks that have one.

use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use foldhash::HashSet;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::note::Block;
use poolscope_schema::{Batch, Columns, Flags, StackId};
use rayon::slice::ParallelSliceMut;

use super::addresses::AddressSet;
use super::stretch::{Action, Steps, Stretch};
use crate::scan::take_turns;

/// More would only wait for their turn.
const MOST_WORKERS: usize = 8;

pub(super) struct Survivors<'a> {
    pub stretch: Stretch<'a>,
    /// The addresses that are live after the stretch.
    pub live: AddressSet,
    /// The blocks that were live before it.
    pub older: Vec<Block>,
}

/// The live addresses whose allocation has not been found yet.
struct Sought {
    addresses: AddressSet,
    count: usize,
    /// Those whose free has begun.
    pending: HashSet<u64>,
}

/// The allocation of a survivor.
struct Found {
    index: u16,
    is_pending: bool,
}

impl Survivors<'_> {
    /// The blocks, by address.
    pub fn list(self) -> Vec<Block> {
        let append = |mut all: Vec<Block>, mut more: Vec<Block>| {
            all.append(&mut more);
            all
        };
        let mut blocks = self.fold(Vec::new, |all, block| all.push(*block), append);
        blocks.par_sort_unstable_by_key(|block| block.address);
        blocks
    }

    /// Folds the blocks, on several cores and in no stated order. No argument may use rayon.
    pub fn fold<T: Send>(
        self,
        empty: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, &Block) + Sync,
        merge: impl Fn(T, T) -> T + Sync,
    ) -> T {
        let Survivors { stretch, live, older } = self;
        let mut sought =
            Sought { count: live.count(), addresses: live, pending: HashSet::default() };
        let all = Mutex::new(None);
        let pieces = stretch.pieces().iter().rev();
        take_turns(
            pieces,
            MOST_WORKERS,
            &mut sought,
            |piece, [first, second]: &mut [ChunkDecoder; 2], turn| {
                let steps = stretch.steps(piece, first);
                let found = turn.take(|sought| match sought.count {
                    0 => ControlFlow::Break(()),
                    _ => ControlFlow::Continue(
                        steps.as_ref().map_or_else(Vec::new, |s| sought.find(s)),
                    ),
                })?;
                let columns = Columns::THREAD | Columns::STREAM | Columns::STACK;
                // A chunk that fails now is listed as damaged.
                if let Some(steps) = steps.filter(|_| !found.is_empty())
                    && let Some(details) = stretch.trace.batch(piece, columns, second)
                {
                    let mut folded = empty();
                    read(steps.batch, details, &found, |block| add(&mut folded, block));
                    let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
                    *all = all.take().into_iter().chain([folded]).reduce(&merge);
                }
                ControlFlow::Continue(())
            },
        );

        let mut all =
            all.into_inner().unwrap_or_else(PoisonError::into_inner).unwrap_or_else(empty);
        for block in older.iter().filter(|block| sought.addresses.contains(block.address)) {
            let flags = block.flags.with(Flags::PENDING, sought.pending.contains(&block.address));
            add(&mut all, &Block { flags, ..*block });
        }
        all
    }
}

impl Sought {
    /// The allocations that are sought among `steps`, last first. Later steps must have been searched.
    fn find(&mut self, steps: &Steps) -> Vec<Found> {
        let mut found = Vec::new();
        for (index, action, address) in steps.iter().rev() {
            if !self.addresses.contains(address) || address == 0 {
                continue;
            }
            match action {
                Action::Allocate => {
                    self.addresses.set(address, false);
                    let is_pending = self.pending.contains(&address);
                    found.push(Found { index: index as u16, is_pending });
                }
                Action::BeginFree => _ = self.pending.insert(address),
                _ => {}
            }
        }
        self.count -= found.len();
        self.addresses.tidy();
        found
    }
}

/// Visits the blocks that were found in `batch`. `details` is the same chunk with other columns.
fn read(batch: &Batch, details: &Batch, found: &[Found], mut visit: impl FnMut(&Block)) {
    let (mut thread, mut stream) = (details.thread.cursor(), details.stream.cursor());
    let mut stack = details.stack.cursor();
    for &Found { index, is_pending } in found.iter().rev() {
        let index = usize::from(index);
        let shape = batch.shape(index);
        visit(&Block {
            address: batch.addresses()[index],
            size_bytes: shape.size_bytes,
            block_bytes: shape.block_bytes,
            flags: Flags(shape.flags.0 & Flags::INFERRED.0).with(Flags::PENDING, is_pending),
            seq: Some(batch.seq(index)),
            thread: thread.at(index).map(|id| id as u32),
            stream: stream.at(index),
            stack: stack.at(index).map(|id| StackId(id as u32)),
        });
    }
}
