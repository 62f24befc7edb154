//! The working state behind a [`super::PoolState`]: what a checkpoint and the events since tell.

use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Block, Checkpoint, SiteTotal};
use poolscope_schema::{Flags, PoolId, Totals};
use rayon::prelude::*;

use super::remainder::ByClass;
use super::sum;
use crate::trace::{CheckpointRef, Trace};

/// What is known to be live just before the event `seq`.
#[derive(Debug, Clone, Default)]
pub(super) struct Held {
    pub seq: u64,
    /// Where following began.
    pub from_seq: u64,
    /// By address.
    pub blocks: Vec<Block>,
    /// Holds no blocks.
    pub segments: LiveSet,
    pub site_totals: Vec<SiteTotal>,
    /// At an instant of the site history: the totals, and the most that a stack it omits can hold.
    pub levels: Option<(Totals, u64)>,
    /// As [`LiveSet::unmatched_frees`].
    pub unmatched_frees: ByClass,
    /// How many allocations had an address, and how many had none.
    pub addressed: u64,
    pub unaddressed: u64,
}

impl Held {
    pub fn load(trace: &Trace, checkpoint: &CheckpointRef) -> Held {
        let live = trace.checkpoint(checkpoint);
        let mut held = Held {
            seq: checkpoint.seq,
            from_seq: checkpoint.seq,
            blocks: live.blocks().copied().collect(),
            site_totals: live.sites().to_vec(),
            ..Default::default()
        };
        held.blocks.par_sort_unstable_by_key(|block| block.address);
        let segments = live.segments().copied().collect();
        held.segments.restore(&Checkpoint { segments, ..Default::default() });
        held
    }

    /// Fills in who allocated each block, from another view of the same instant.
    pub fn learn_origins(&mut self, other: &Held) {
        // A budget may have kept blocks only as totals. Their size names their site if just one has it.
        let only_site = |block: &Block| {
            let own = SiteTotal { stack: None, blocks: 1, block_bytes: block.block_bytes };
            let mut alike =
                other.site_totals.iter().filter(|all| all.size_class() == own.size_class());
            let first = alike.next()?;
            let is_same_size = first.block_bytes / first.blocks.max(1) == block.block_bytes;
            first.stack.filter(|_| is_same_size && alike.next().is_none())
        };
        for block in &mut self.blocks {
            let found = other.blocks.binary_search_by_key(&block.address, |known| known.address);
            if let Ok(known) = found.map(|index| &other.blocks[index])
                && (known.block_bytes == block.block_bytes || known.size_bytes == block.size_bytes)
            {
                block.seq = block.seq.or(known.seq);
                block.thread = block.thread.or(known.thread);
                block.stack = block.stack.or(known.stack);
            } else if block.stack.is_none() {
                block.stack = only_site(block);
            }
        }
    }

    /// Applies the events up to, and not including, `seq`.
    pub fn follow(&mut self, trace: &Trace, pool: PoolId, seq: u64) {
        self.blocks = self.survivors(trace, pool, seq).list();
    }
}

/// What the live blocks add up to.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Census {
    pub blocks: u64,
    pub bytes: u64,
    pub pending_bytes: u64,
    pub inferred_blocks: u64,
}

impl Census {
    pub fn of(block: &Block) -> Census {
        Census {
            blocks: 1,
            bytes: block.block_bytes,
            pending_bytes: if block.flags.has(Flags::PENDING) { block.block_bytes } else { 0 },
            inferred_blocks: block.flags.has(Flags::INFERRED).into(),
        }
    }

    #[must_use]
    pub fn and(self, other: Census) -> Census {
        Census {
            blocks: self.blocks + other.blocks,
            bytes: sum([self.bytes, other.bytes]),
            pending_bytes: sum([self.pending_bytes, other.pending_bytes]),
            inferred_blocks: self.inferred_blocks + other.inferred_blocks,
        }
    }
}
