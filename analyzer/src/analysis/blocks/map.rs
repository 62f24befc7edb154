//! What the fragmentation map shows: bars of blocks, in a section for each part of the pool.

use std::cmp::Reverse;

use poolscope_schema::note::Block;

use super::parts::Parts;
use crate::analysis::state::{BlockState, PoolState, sum};
use crate::trace::Trace;

/// Without segments, live blocks that lie this far apart may be in different mappings.
const LEAST_BREAK_BYTES: u64 = 1 << 20;
/// A break is also at least this fraction of the live bytes, which keeps the bars few.
const BREAK_DIVISOR: u64 = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Map {
    /// If false, a bar is only a cluster of live addresses, and what lies between its live blocks
    /// may be free or may not belong to the pool at all.
    pub has_segments: bool,
    pub sections: Vec<Section>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Section {
    pub name: String,
    /// Segments from largest to smallest, and of one size the fullest first; clusters by address.
    pub bars: Vec<Bar>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bar {
    pub address: u64,
    pub size_bytes: u64,
    /// The sizes of the blocks that tile the bar, by address.
    pub blocks: Vec<(u64, BlockState)>,
}

impl Bar {
    pub fn bytes(&self, state: BlockState) -> u64 {
        sum(self.blocks.iter().filter(|block| block.1 == state).map(|block| block.0))
    }
}

impl Section {
    pub fn size_bytes(&self) -> u64 {
        sum(self.bars.iter().map(|bar| bar.size_bytes))
    }

    pub fn bytes(&self, state: BlockState) -> u64 {
        sum(self.bars.iter().map(|bar| bar.bytes(state)))
    }
}

impl Map {
    pub fn of(trace: &Trace, state: &PoolState) -> Map {
        let Some(layout) = state.layout() else {
            let section = Section { name: "live addresses".into(), bars: clusters(&state.blocks) };
            return Map { has_segments: false, sections: vec![section] };
        };
        let parts = Parts::of(trace, state, Some(&layout));
        let names = parts.list.iter().map(|part| part.name.name.clone());
        let mut sections: Vec<Section> = names.map(|name| Section { name, bars: vec![] }).collect();
        for own in &layout.segments {
            let Some(first) = own.extents.first() else { continue };
            sections[parts.index(Some(&own.segment), first)].bars.push(Bar {
                address: own.segment.address,
                size_bytes: own.segment.size_bytes,
                blocks: own.extents.iter().map(|e| (e.size_bytes, e.state())).collect(),
            });
        }
        sections.retain(|section| !section.bars.is_empty());
        for section in &mut sections {
            section
                .bars
                .sort_by_cached_key(|bar| (Reverse(bar.size_bytes), bar.bytes(BlockState::Free)));
        }
        Map { has_segments: true, sections }
    }
}

fn clusters(blocks: &[Block]) -> Vec<Bar> {
    let live_bytes = sum(blocks.iter().map(|block| block.block_bytes));
    let break_bytes = LEAST_BREAK_BYTES.max(live_bytes / BREAK_DIVISOR);
    let mut bars: Vec<Bar> = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let limit = blocks.get(index + 1).map_or(u64::MAX, |next| next.address);
        let live = (block.block_bytes.min(limit - block.address), BlockState::of(block));
        let gap = |bar: &Bar| block.address - (bar.address + bar.size_bytes);
        match bars.last_mut().filter(|bar| gap(bar) < break_bytes) {
            Some(bar) => {
                let gap_bytes = gap(bar);
                bar.blocks.extend((gap_bytes > 0).then_some((gap_bytes, BlockState::Free)));
                bar.blocks.push(live);
                bar.size_bytes += gap_bytes + live.0;
            }
            None => {
                bars.push(Bar { address: block.address, size_bytes: live.0, blocks: vec![live] })
            }
        }
    }
    bars
}
