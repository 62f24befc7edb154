//! The fragmentation map with each block's owner, in a bounded number of cells.

use serde::Serialize;

use super::owners::Owners;
use crate::analysis::blocks::Map;
use crate::analysis::state::{BlockState, PoolState, sum};
use crate::trace::Trace;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct OwnedMap {
    /// As [`Map::has_segments`].
    pub has_segments: bool,
    pub sections: Vec<OwnedSection>,
    pub sites: Vec<String>,
    /// The smallest bars, for which there was no room.
    pub omitted_bars: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct OwnedSection {
    pub name: String,
    pub bars: Vec<OwnedBar>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct OwnedBar {
    pub address: u64,
    /// These tile the bar, by address.
    pub cells: Vec<Cell>,
}

/// A block, or a run of blocks too small to tell apart, which has the state and the site of the
/// largest live one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Cell {
    pub size_bytes: u64,
    pub state: BlockState,
    /// An index into [`OwnedMap::sites`].
    pub site: Option<usize>,
    pub blocks: u64,
    pub free_bytes: u64,
}

impl OwnedMap {
    /// Has at most about `most` cells. `None` if there is no block to show.
    pub(super) fn of(
        trace: &Trace,
        state: &PoolState,
        owners: &Owners,
        most: usize,
    ) -> Option<OwnedMap> {
        // Samples say nothing of the space between them.
        let map = trace.meta().sampling(state.pool).is_none().then(|| Map::of(trace, state))?;
        let bars = || map.sections.iter().flat_map(|section| &section.bars);
        bars().next()?;
        let fits = bars().map(|bar| bar.blocks.len()).sum::<usize>() <= most;
        let grain_bytes =
            if fits { 0 } else { sum(bars().map(|bar| bar.size_bytes)) / (most as u64 / 3) };

        let (mut roster, mut sections, mut omitted_bars) = (owners.roster(), Vec::new(), 0);
        let room = if fits { most } else { (most / 2 / map.sections.len()).max(1) };
        for section in &map.sections {
            omitted_bars += section.bars.len().saturating_sub(room);
            let bars = section.bars.iter().take(room).map(|bar| {
                let mut address = bar.address;
                let cells = bar.blocks.iter().map(|&(size_bytes, own)| {
                    let found = state.blocks.binary_search_by_key(&address, |block| block.address);
                    let stack = found.ok().and_then(|index| state.blocks[index].stack);
                    address = address.saturating_add(size_bytes);
                    let is_free = own == BlockState::Free;
                    let site = stack.filter(|_| !is_free).map(|stack| roster.number(stack));
                    let free_bytes = if is_free { size_bytes } else { 0 };
                    Cell { size_bytes, state: own, site, blocks: 1, free_bytes }
                });
                OwnedBar { address: bar.address, cells: coarsen(cells, grain_bytes) }
            });
            sections.push(OwnedSection { name: section.name.clone(), bars: bars.collect() });
        }
        Some(OwnedMap {
            has_segments: map.has_segments,
            sections,
            sites: roster.names,
            omitted_bars,
        })
    }
}

/// Joins neighbours that are each smaller than `grain_bytes`, until they are that large together.
fn coarsen(blocks: impl Iterator<Item = Cell>, grain_bytes: u64) -> Vec<Cell> {
    let (mut cells, mut leader_bytes): (Vec<Cell>, u64) = (Vec::new(), 0);
    for block in blocks {
        let live_bytes = block.size_bytes - block.free_bytes;
        match cells.last_mut().filter(|last| last.size_bytes.max(block.size_bytes) < grain_bytes) {
            Some(last) => {
                if live_bytes > leader_bytes {
                    (last.state, last.site, leader_bytes) = (block.state, block.site, live_bytes);
                }
                last.size_bytes = sum([last.size_bytes, block.size_bytes]);
                last.free_bytes = sum([last.free_bytes, block.free_bytes]);
                last.blocks += 1;
            }
            None => {
                leader_bytes = live_bytes;
                cells.push(block);
            }
        }
    }
    cells
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_cells_keep_their_bytes_and_their_largest_owner() {
        let cell = |size_bytes, site: Option<usize>| Cell {
            size_bytes,
            state: site.map_or(BlockState::Free, |_| BlockState::Used),
            site,
            blocks: 1,
            free_bytes: site.map_or(size_bytes, |_| 0),
        };
        let blocks = [cell(3, None), cell(1, Some(0)), cell(2, Some(1)), cell(50, None)];
        assert_eq!(coarsen(blocks.into_iter(), 0), blocks);
        let joined = Cell { size_bytes: 6, blocks: 3, free_bytes: 3, ..blocks[2] };
        assert_eq!(coarsen(blocks.into_iter(), 10), [joined, blocks[3]]);
    }
}
