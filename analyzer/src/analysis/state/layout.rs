//! Segments cut into used, pending and free blocks. A free block is what lies between live blocks
//! inside one segment.

use std::cmp::Reverse;

use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};
use serde::Serialize;

use super::sum;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Layout {
    /// By address.
    pub segments: Vec<SegmentLayout>,
    /// Live blocks that begin in no segment.
    pub strays: Vec<Block>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SegmentLayout {
    pub segment: Segment,
    /// These tile the segment, by address.
    pub extents: Vec<Extent>,
}

/// A live or a free block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub size_bytes: u64,
    /// `None` if it is free.
    pub block: Option<Block>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockState {
    Used,
    /// Freed, and not yet reusable.
    Pending,
    Free,
}

impl BlockState {
    pub fn of(block: &Block) -> BlockState {
        if block.flags.has(Flags::PENDING) { BlockState::Pending } else { BlockState::Used }
    }
}

impl Extent {
    pub fn live(block: &Block) -> Extent {
        Extent { address: block.address, size_bytes: block.block_bytes, block: Some(*block) }
    }

    pub fn state(&self) -> BlockState {
        self.block.as_ref().map_or(BlockState::Free, BlockState::of)
    }

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size_bytes)
    }
}

impl SegmentLayout {
    pub fn bytes(&self, state: BlockState) -> u64 {
        sum(self.extents.iter().filter(|e| e.state() == state).map(|e| e.size_bytes))
    }
}

impl Layout {
    /// Both lists are by address. A block that overruns its segment or the next block, as a
    /// block whose free was lost can, is cut short.
    pub fn new(segments: &[Segment], blocks: &[Block]) -> Layout {
        let mut layout = Layout::default();
        let mut blocks = blocks.iter().peekable();
        for &segment in segments {
            let end = segment.address.saturating_add(segment.size_bytes);
            let before = std::iter::from_fn(|| blocks.next_if(|b| b.address < segment.address));
            layout.strays.extend(before);
            let free = |from: u64, to: u64| {
                (from < to).then(|| Extent { address: from, size_bytes: to - from, block: None })
            };
            let (mut extents, mut at) = (Vec::new(), segment.address);
            while let Some(block) = blocks.next_if(|block| block.address < end) {
                extents.extend(free(at, block.address));
                let limit = blocks.peek().map_or(end, |next| next.address.min(end));
                let size_bytes = block.block_bytes.min(limit.saturating_sub(block.address));
                extents.push(Extent { size_bytes, ..Extent::live(block) });
                at = block.address + size_bytes;
            }
            extents.extend(free(at, end));
            layout.segments.push(SegmentLayout { segment, extents });
        }
        layout.strays.extend(blocks);
        layout
    }

    /// The free blocks, each with its segment, from largest to smallest.
    pub fn free_blocks(&self) -> Vec<(&Segment, &Extent)> {
        let mut free: Vec<_> = self.free().collect();
        free.sort_by_key(|(_, extent)| Reverse(extent.size_bytes));
        free
    }

    pub fn free_bytes(&self) -> u64 {
        sum(self.free().map(|(_, extent)| extent.size_bytes))
    }

    /// On any stream and in any private pool; 0 if nothing is free.
    pub fn largest_free_bytes(&self) -> u64 {
        self.free().map(|(_, extent)| extent.size_bytes).max().unwrap_or(0)
    }

    fn free(&self) -> impl Iterator<Item = (&Segment, &Extent)> {
        self.segments.iter().flat_map(|layout| {
            let free = layout.extents.iter().filter(|extent| extent.block.is_none());
            free.map(|extent| (&layout.segment, extent))
        })
    }
}
