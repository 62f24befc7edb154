//! Giving memory back to the driver: garbage collection, oversize blocks and the full flush.

use super::Caching;
use super::heap::{ArenaId, BlockId, State};
use crate::replay::policy::{Extent, Lane, LaneId, Request};

impl Caching {
    /// What a flush would give back now, pending frees apart.
    pub fn releasable(&self) -> Vec<Extent> {
        self.cached().into_iter().map(|(_, extent)| extent).collect()
    }

    /// True if a flush would find nothing to do.
    pub fn is_flushed(&self) -> bool {
        self.pending.is_empty() && self.cached().is_empty()
    }

    pub(super) fn release_cached(&mut self) {
        for (id, extent) in self.cached() {
            self.release(id, extent.address, extent.size_bytes);
        }
    }

    /// Gives back a range of a free block: all of an ordinary segment, or pages of an expandable one.
    pub(super) fn release(&mut self, id: BlockId, address: u64, size_bytes: u64) {
        self.driver.release(Extent { address, size_bytes, ..self.extent(id) });
        let mut id = id;
        if self.heap[id].expandable {
            id = self.heap.carve(id, address.wrapping_sub(self.heap[id].address), size_bytes);
            self.heap.settle(id, State::Unmapped);
        }
        if self.heap[id].is_whole_segment() {
            self.heap.remove_segment(id);
        }
    }

    /// Releases the default large pool's long idle segments while it is above its threshold.
    pub(super) fn collect_garbage(&mut self) {
        let (Some(threshold), Some(limit)) =
            (self.settings.garbage_collection_threshold, self.limit_bytes())
        else {
            return;
        };
        let goal_bytes = (threshold * limit as f64) as u64;
        if !self.driver.would_pass(goal_bytes, 0) {
            return;
        }
        let mut idle = self.garbage();
        while !idle.is_empty() && self.driver.would_pass(goal_bytes, 0) {
            let age =
                |id: &BlockId| u64::from(self.heap.searches.wrapping_sub(self.heap[*id].freed_at));
            let (total, count) = (idle.iter().map(age).sum::<u64>(), idle.len() as u64);
            let (old, young) = idle.iter().partition::<Vec<_>, _>(|id| age(id) * count >= total);
            old.into_iter().for_each(|id| self.release_segment(id));
            idle = young;
        }
    }

    /// Releases blocks too large to split. True if they add up to the request.
    pub(super) fn release_oversize(&mut self, arena: ArenaId, size_bytes: u64) -> bool {
        let (blocks, are_enough) = self.oversize(arena, size_bytes);
        blocks.into_iter().for_each(|id| self.release_segment(id));
        are_enough
    }

    /// True if the steps before a flush are sure to make room for a request that missed the cache.
    pub fn avoids_flush(&self, request: Request, room_bytes: u64) -> bool {
        let (arena, size_bytes) = self.classify(request);
        let reserved_bytes = self.driver.reserved_bytes();
        let without = |ids: &[BlockId]| {
            ids.iter()
                .fold(reserved_bytes, |left, &id| left.saturating_sub(self.heap[id].size_bytes))
        };
        let after_oversize = Some(self.oversize(arena, size_bytes))
            .filter(|found| found.1)
            .map(|found| without(&found.0));
        let after_garbage = (self.settings.garbage_collection_threshold)
            .filter(|_| self.settings.memory_fraction.is_some())
            .map(|threshold| without(&self.garbage()).max((threshold * room_bytes as f64) as u64));
        let growth_bytes = self.settings.segment_bytes(size_bytes);
        after_oversize
            .into_iter()
            .chain(after_garbage)
            .any(|left| left.saturating_add(growth_bytes) <= room_bytes)
    }

    /// True if a step before a flush could release `extent`, for a request that missed the cache.
    /// Garbage is collected only where a memory fraction has set the room.
    pub fn may_trim(
        &self,
        extent: &Extent,
        request: Request,
        room_bytes: u64,
        is_capped: bool,
    ) -> bool {
        let (reserved_bytes, size_bytes) = (self.driver.reserved_bytes(), self.classify(request).1);
        let is_private =
            self.heap.arena(ArenaId::new(extent.lane, false)).lane.private_pool.is_some();
        let threshold = self.settings.garbage_collection_threshold.filter(|_| is_capped);
        let is_garbage = !is_private
            && threshold.is_some_and(|share| reserved_bytes as f64 > share * room_bytes as f64);
        let is_oversize = extent.lane == request.lane
            && self.settings.max_split_bytes.is_some_and(|bytes| extent.size_bytes >= bytes)
            && reserved_bytes.saturating_add(self.settings.segment_bytes(size_bytes)) > room_bytes;
        !extent.small && !extent.expandable && (is_garbage || is_oversize)
    }

    fn oversize(&self, arena: ArenaId, size_bytes: u64) -> (Vec<BlockId>, bool) {
        let Some(max_split) = self.settings.max_split_bytes else { return (Vec::new(), false) };
        let goal_bytes = size_bytes.max(max_split);
        let free = &self.heap.arena(arena).free;
        if let Some(enough) =
            free.best_fit(goal_bytes).filter(|entry| self.is_spare_segment(entry.id))
        {
            return (vec![enough.id], true);
        }
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        for entry in free.iter().rev().take_while(|entry| entry.size_bytes >= max_split) {
            if bytes < goal_bytes
                && entry.size_bytes < goal_bytes
                && self.is_spare_segment(entry.id)
            {
                blocks.push(entry.id);
                bytes += entry.size_bytes;
            }
        }
        (blocks, bytes >= goal_bytes)
    }

    fn garbage(&self) -> Vec<BlockId> {
        let mut idle = self.free_blocks(&self.lanes_where(|pool| pool.is_none()), false);
        idle.retain(|&id| self.is_spare_segment(id));
        idle
    }

    fn is_spare_segment(&self, free: BlockId) -> bool {
        self.heap[free].is_whole_segment() && !self.heap[free].expandable
    }

    fn release_segment(&mut self, id: BlockId) {
        self.release(id, self.heap[id].address, self.heap[id].size_bytes);
    }

    /// The free blocks that a flush takes memory from, in its order, each with that memory.
    fn cached(&self) -> Vec<(BlockId, Extent)> {
        let default = self.lanes_where(|pool| pool.is_none());
        let retired = self.lanes_where(|pool| pool.is_some_and(|id| self.retired.contains(&id)));
        let mut cached = Vec::new();
        for (lanes, small) in
            [(&default, false), (&default, true), (&retired, true), (&retired, false)]
        {
            let (pages, segments) = (self.free_blocks(lanes, small).into_iter())
                .filter_map(|id| Some((id, self.releasable_part(id)?)))
                .partition::<Vec<_>, _>(|(_, extent)| extent.expandable);
            cached.extend(segments.into_iter().chain(pages));
        }
        cached
    }

    fn releasable_part(&self, id: BlockId) -> Option<Extent> {
        let block = &self.heap[id];
        if !block.expandable {
            return block.is_whole_segment().then(|| self.extent(id));
        }
        let page_bytes = self.settings.page_bytes(block.arena.is_small());
        let to_next_page =
            (block.base.wrapping_sub(block.address) as i64).rem_euclid(page_bytes as i64);
        let size_bytes =
            block.size_bytes.checked_sub(to_next_page as u64)? / page_bytes * page_bytes;
        let address = block.address.wrapping_add(to_next_page as u64);
        (size_bytes > 0).then(|| Extent { address, size_bytes, ..self.extent(id) })
    }

    /// By private pool, then stream.
    fn lanes_where(&self, wanted: impl Fn(Option<u32>) -> bool) -> Vec<(LaneId, Lane)> {
        let mut lanes: Vec<_> =
            self.heap.lanes().filter(|(_, lane)| wanted(lane.private_pool)).collect();
        lanes.sort_unstable_by_key(|&(_, lane)| lane);
        lanes
    }

    fn free_blocks(&self, lanes: &[(LaneId, Lane)], small: bool) -> Vec<BlockId> {
        let lists = lanes.iter().map(|&(lane, _)| &self.heap.arena(ArenaId::new(lane, small)).free);
        lists.flat_map(|list| list.iter().map(|entry| entry.id)).collect()
    }
}
