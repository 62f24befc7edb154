//! Making the model follow a recording: it says what it would do, and is then told what happened.
//!
//! A recording does not show an expandable segment's range of addresses, so each arena is given one
//! range that stretches to hold whatever is mapped. Orders that contradict the state are ignored.

use super::heap::{ArenaId, BlockId, NO_BLOCK, State};
use super::{Caching, SMALL_REQUEST_BYTES};
use crate::replay::policy::{Extent, LaneId, Request, Slot};

/// The addresses set aside beyond an adopted range's first page.
const ADOPTED_RANGE_BYTES: u64 = 1 << 47;

/// Where the model would put a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Cached {
        address: u64,
    },
    /// In an expandable segment, after mapping more of it.
    Mapped {
        address: u64,
    },
    NewSegment {
        size_bytes: u64,
    },
    /// At the start of a new expandable segment.
    NewRange,
}

impl Caching {
    #[inline]
    pub fn choose(&self, request: Request) -> Choice {
        let (arena, size_bytes) = self.classify(request);
        match self.search(arena, size_bytes) {
            Some(id) => Choice::Cached { address: self.heap[id].address },
            None => self.choose_growth(request),
        }
    }

    /// Where a request would go once the search of the cache has missed.
    pub fn choose_growth(&self, request: Request) -> Choice {
        let (arena, size_bytes) = self.classify(request);
        if !self.settings.expandable_segments {
            return Choice::NewSegment { size_bytes: self.settings.segment_bytes(size_bytes) };
        }
        let site = self.growth_site(arena, size_bytes);
        site.map_or(Choice::NewRange, |id| Choice::Mapped { address: self.heap[id].address })
    }

    /// Allocates from the cache, if the model's own choice is this very block.
    #[inline]
    pub fn confirm(
        &mut self,
        slot: Slot,
        request: Request,
        address: u64,
        block_bytes: u64,
    ) -> bool {
        let (arena, size_bytes) = self.classify(request);
        let is_it = |id: &BlockId| {
            self.heap[*id].address == address && self.heap[*id].size_bytes >= block_bytes
        };
        let Some(found) = self.search(arena, size_bytes).filter(is_it) else { return false };
        let id = self.heap.carve(found, 0, block_bytes);
        self.hand_out(slot, id);
        true
    }

    /// Allocates exactly this range. False if it does not start in free memory.
    pub fn place(&mut self, slot: Slot, address: u64, block_bytes: u64) -> bool {
        let Some(found) = self.heap.free_block_at(address) else { return false };
        let id = self.heap.carve(found, address - self.heap[found].address, block_bytes);
        self.hand_out(slot, id);
        true
    }

    /// The lane whose free memory holds an address.
    pub fn lane_at(&mut self, address: u64) -> Option<LaneId> {
        self.heap.free_block_at(address).map(|id| self.heap[id].arena.lane())
    }

    /// Takes over memory that the recorded allocator reserved.
    pub fn adopt(&mut self, extent: Extent) {
        let Extent { address, size_bytes, .. } = extent;
        let arena = ArenaId::new(extent.lane, extent.small);
        if !extent.expandable {
            let id = self.heap.add_segment(arena, address, size_bytes, false);
            return self.fill(id);
        }
        let hole = self.hole_at(arena, address).or_else(|| self.stretch_range(arena, address));
        if let Some(hole) = hole {
            let id = self.heap.carve(hole, address - self.heap[hole].address, size_bytes);
            self.fill(id);
        }
    }

    /// Gives up memory that the recorded allocator released.
    pub fn abandon(&mut self, address: u64, size_bytes: u64) {
        let Some(id) = self.heap.free_block_at(address) else { return };
        let block = self.heap[id];
        if block.expandable {
            self.release(id, address, size_bytes.min(block.size_bytes - (address - block.address)));
        } else if block.is_whole_segment() {
            self.release(id, block.address, block.size_bytes);
        }
    }

    /// The memory that must have been reserved for a block to land where it did.
    pub fn missing(&mut self, lane: LaneId, address: u64, block_bytes: u64) -> Vec<Extent> {
        let (small, expandable) =
            (block_bytes <= SMALL_REQUEST_BYTES, self.settings.expandable_segments);
        let extent = |address, size_bytes| Extent { address, size_bytes, lane, small, expandable };
        let (arena, end) = (ArenaId::new(lane, small), address + block_bytes);
        let is_mapped = self.heap.free_block_at(address).is_some();
        if !is_mapped && (!expandable || self.hole_at(arena, address).is_none()) {
            return vec![extent(address, self.settings.growth_bytes(block_bytes))];
        }
        let page_bytes = self.settings.page_bytes(small);
        let holes = self.heap.arena(arena).unmapped.range(..(end, 0)).rev();
        let holes = holes.map(|&(start, id)| (start, start + self.heap[id].size_bytes));
        let pages = holes.take_while(|&(_, stop)| stop > address).map(|(start, stop)| {
            let from = start + address.saturating_sub(start) / page_bytes * page_bytes;
            extent(from, (end - from).next_multiple_of(page_bytes).min(stop - from))
        });
        pages.collect()
    }

    fn hole_at(&self, arena: ArenaId, address: u64) -> Option<BlockId> {
        let &(start, id) =
            self.heap.arena(arena).unmapped.range(..=(address, NO_BLOCK)).next_back()?;
        (address - start < self.heap[id].size_bytes).then_some(id)
    }

    /// Makes the arena's range start at `address`, unless it starts lower. Returns the hole there.
    fn stretch_range(&mut self, arena: ArenaId, address: u64) -> Option<BlockId> {
        let Some(&(_, mut first)) = self.heap.arena(arena).unmapped.first() else {
            return Some(self.add_range(arena, address, ADOPTED_RANGE_BYTES));
        };
        while self.heap[first].prev != NO_BLOCK {
            first = self.heap[first].prev;
        }
        let bytes = self.heap[first].address.checked_sub(address).filter(|&bytes| bytes > 0)?;
        let id = self.heap.prepend(first, bytes);
        self.heap.settle(id, State::Unmapped);
        Some(id)
    }
}
