//! Getting memory from the driver: a new segment, or more pages of an expandable one.

use super::Caching;
use super::heap::{ArenaId, BlockId, State};

impl Caching {
    /// A free block of at least `size_bytes`, made of new memory.
    pub(super) fn grow(&mut self, arena: ArenaId, size_bytes: u64) -> Option<BlockId> {
        let segment_bytes = self.settings.segment_bytes(size_bytes);
        // The fraction is tested with an ordinary segment's size, even for expandable ones.
        if self.limit_bytes().is_some_and(|limit| self.driver.would_pass(limit, segment_bytes)) {
            return None;
        }
        if self.settings.expandable_segments {
            return self.expand(arena, size_bytes);
        }
        if !self.driver.has_room(segment_bytes) {
            return None;
        }
        let address = self.driver.addresses(segment_bytes);
        let id = self.heap.add_segment(arena, address, segment_bytes, false);
        self.fill(id);
        Some(id)
    }

    /// The first place where free and unmapped blocks in a row add up to `size_bytes`.
    pub(super) fn growth_site(&self, arena: ArenaId, size_bytes: u64) -> Option<BlockId> {
        let heap = &self.heap;
        let starts =
            heap.arena(arena).unmapped.iter().map(|&(_, id)| {
                if heap.is(heap[id].prev, State::Free) { heap[id].prev } else { id }
            });
        starts.into_iter().find(|&start| {
            let (mut id, mut bytes) = (start, 0);
            while bytes < size_bytes && (heap.is(id, State::Free) || heap.is(id, State::Unmapped)) {
                bytes += heap[id].size_bytes;
                id = heap[id].next;
            }
            bytes >= size_bytes
        })
    }

    /// Sets aside the addresses of an expandable segment.
    pub(super) fn add_range(&mut self, arena: ArenaId, address: u64, size_bytes: u64) -> BlockId {
        let id = self.heap.add_segment(arena, address, size_bytes, true);
        self.heap.put(id, State::Unmapped);
        id
    }

    /// Puts memory behind a loose block, which becomes free.
    pub(super) fn fill(&mut self, id: BlockId) {
        self.driver.reserve(self.extent(id));
        self.heap.settle(id, State::Free);
    }

    fn expand(&mut self, arena: ArenaId, size_bytes: u64) -> Option<BlockId> {
        let page_bytes = self.settings.page_bytes(arena.is_small());
        let mut id = match self.growth_site(arena, size_bytes) {
            Some(id) => id,
            None => {
                let range_bytes = self.driver.range_bytes(page_bytes);
                if range_bytes < size_bytes {
                    return None;
                }
                let address = self.driver.addresses(range_bytes);
                self.add_range(arena, address, range_bytes)
            }
        };
        // Each hole is mapped whole or not at all, but earlier ones stay if a later one fails.
        loop {
            let block = self.heap[id];
            let (hole, missing_bytes) = match block.state {
                State::Unmapped => (id, size_bytes),
                _ if block.size_bytes >= size_bytes => return Some(id),
                _ => (block.next, size_bytes - block.size_bytes),
            };
            let bytes = missing_bytes.next_multiple_of(page_bytes).min(self.heap[hole].size_bytes);
            if !self.driver.has_room(bytes) {
                return None;
            }
            id = self.heap.carve(hole, 0, bytes);
            self.fill(id);
        }
    }
}
