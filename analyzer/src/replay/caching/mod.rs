//! An exact model of PyTorch's CUDA caching allocator.
//!
//! This file has the steps of one allocation. `growth` gets memory from the driver, `release`
//! gives it back, and `forced` makes the model follow a recording instead of its own choices.

mod driver;
mod forced;
mod free_list;
mod growth;
mod heap;
mod joined;
mod release;

use foldhash::HashSet;

use driver::Driver;
pub use driver::DriverCall;
pub use forced::Choice;
pub use heap::TieBreak;
use heap::{ArenaId, BlockId, Heap, NO_BLOCK, State};
pub use joined::as_expandable;

use super::policy::{Device, Extent, Lane, LaneId, Layout, Policy, Request, Slot, Usage};
pub use crate::pytorch_settings::{GRANULE_BYTES, SMALL_REQUEST_BYTES, Settings, SettingsError};
pub use crate::units::MIB;

/// The blocks of this many slots stay in a processor's cache.
const CACHED_SLOTS: usize = 1 << 13;

pub struct Caching {
    settings: Settings,
    heap: Heap,
    driver: Driver,
    slots: Vec<BlockId>,
    pending: HashSet<Slot>,
    /// Private pools that nobody uses any more.
    retired: HashSet<u32>,
    /// Private pools whose requests may flush the cache. None may during a graph's capture, but in
    /// recent versions a `MemPool`'s may.
    pub flushing_pools: HashSet<u32>,
    allocated_bytes: u64,
    flushes: u64,
}

impl Caching {
    /// An empty allocator with no lanes, on [`Device::UNLIMITED`].
    pub fn new(settings: Settings, tie_break: TieBreak) -> Caching {
        Caching {
            settings,
            heap: Heap::new(tie_break),
            driver: Driver::default(),
            slots: Vec::new(),
            pending: HashSet::default(),
            retired: HashSet::default(),
            flushing_pools: HashSet::default(),
            allocated_bytes: 0,
            flushes: 0,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The calls to the driver since this was last called. None are kept before the first time.
    pub fn take_journal(&mut self) -> Vec<DriverCall> {
        self.driver.journal.replace(Vec::new()).unwrap_or_default()
    }

    /// The address and size of an allocated or pending block.
    pub fn block(&self, slot: Slot) -> Option<(u64, u64)> {
        let id = *self.slots.get(slot as usize).filter(|&&id| id != NO_BLOCK)?;
        Some((self.heap[id].address, self.heap[id].size_bytes))
    }

    #[inline]
    fn classify(&self, request: Request) -> (ArenaId, u64) {
        let rounded_bytes = self.settings.round(request.size_bytes);
        (ArenaId::new(request.lane, rounded_bytes <= SMALL_REQUEST_BYTES), rounded_bytes)
    }

    /// The cached block that serves a rounded request.
    #[inline]
    fn search(&self, arena: ArenaId, size_bytes: u64) -> Option<BlockId> {
        let free = &self.heap.arena(arena).free;
        let mut best = free.best_fit(size_bytes)?;
        while self.heap[best.id].expandable {
            if !self.settings.expandable_segments {
                best = free.after(best)?;
                continue;
            }
            // A block that can grow counts with the room after it, which spares the growing end.
            let reach = self.reach(best.id);
            if reach == best.size_bytes {
                break;
            }
            match free.after(best) {
                Some(next) if self.reach(next.id) < reach => best = next,
                _ => break,
            }
        }
        let Some(max_split) = self.settings.max_split_bytes else { return Some(best.id) };
        let too_large = if size_bytes < max_split {
            max_split
        } else {
            let rounding = self.settings.max_non_split_rounding_bytes;
            size_bytes + rounding.unwrap_or(self.settings.large_segment_bytes)
        };
        (best.size_bytes < too_large).then_some(best.id)
    }

    #[inline]
    fn reach(&self, id: BlockId) -> u64 {
        let block = &self.heap[id];
        let can_grow = self.heap.is(block.next, State::Unmapped);
        block.size_bytes + if can_grow { self.heap[block.next].size_bytes } else { 0 }
    }

    /// After a miss: new memory, with ever more of the cache given up for it.
    #[cold]
    fn obtain(&mut self, arena: ArenaId, size_bytes: u64) -> Option<BlockId> {
        self.collect_garbage();
        let private_pool = self.heap.arena(arena).lane.private_pool;
        if let Some(pool) = private_pool {
            self.retired.remove(&pool);
        }
        if let Some(id) = self.grow(arena, size_bytes) {
            return Some(id);
        }
        if self.release_oversize(arena, size_bytes)
            && let Some(id) = self.grow(arena, size_bytes)
        {
            return Some(id);
        }
        if private_pool.is_some_and(|pool| !self.flushing_pools.contains(&pool)) {
            return None;
        }
        self.flushes += 1;
        self.empty_cache();
        // PyTorch does not search again, even if the flush completed a free that would do.
        self.grow(arena, size_bytes)
    }

    /// How much of a free block a rounded request gets.
    #[inline]
    fn share_of(&self, id: BlockId, size_bytes: u64) -> u64 {
        self.settings.share(size_bytes, self.heap[id].size_bytes)
    }

    #[inline]
    fn hand_out(&mut self, slot: Slot, id: BlockId) {
        self.heap.put(id, State::Allocated);
        self.allocated_bytes = self.allocated_bytes.wrapping_add(self.heap[id].size_bytes);
        if slot as usize >= self.slots.len() {
            self.slots.resize(slot as usize + 1, NO_BLOCK);
        }
        self.slots[slot as usize] = id;
    }

    /// The cap that a memory fraction sets.
    fn limit_bytes(&self) -> Option<u64> {
        let Device { total_bytes, limit_bytes, .. } = self.driver.device;
        let stated = self.settings.memory_fraction.map(|share| (share * total_bytes as f64) as u64);
        limit_bytes.or(stated)
    }

    fn extent(&self, id: BlockId) -> Extent {
        let block = &self.heap[id];
        Extent {
            address: block.address,
            size_bytes: block.size_bytes,
            lane: block.arena.lane(),
            small: block.arena.is_small(),
            expandable: block.expandable,
        }
    }
}

impl Policy for Caching {
    fn add_lane(&mut self, lane: Lane) {
        self.heap.add_lane(lane);
    }

    fn restore(&mut self, layout: &Layout) {
        layout.extents.iter().for_each(|&extent| self.adopt(extent));
        for block in &layout.blocks {
            if self.place(block.slot, block.address, block.block_bytes) && block.pending {
                self.defer(block.slot);
            }
        }
    }

    fn set_device(&mut self, device: Device, spare_bytes: i64) {
        (self.driver.device, self.driver.spare_bytes) = (device, spare_bytes);
    }

    fn set_unseen(&mut self, bytes: u64) {
        self.driver.unseen_bytes = bytes;
    }

    fn hint_address(&mut self, address: u64) {
        self.driver.hint = Some(address);
    }

    #[inline]
    fn allocate(&mut self, slot: Slot, request: Request) -> bool {
        let (arena, size_bytes) = self.classify(request);
        if !arena.is_small() && self.heap.arena(arena).lane.private_pool.is_none() {
            self.heap.searches = self.heap.searches.wrapping_add(1);
        }
        let found = self.search(arena, size_bytes).or_else(|| self.obtain(arena, size_bytes));
        self.driver.hint = None;
        let Some(found) = found else { return false };
        let id = self.heap.carve(found, 0, self.share_of(found, size_bytes));
        self.hand_out(slot, id);
        true
    }

    fn defer(&mut self, slot: Slot) {
        if let Some(&id) = self.slots.get(slot as usize)
            && self.heap.is(id, State::Allocated)
        {
            self.allocated_bytes = self.allocated_bytes.wrapping_sub(self.heap[id].size_bytes);
            self.heap.put(id, State::Pending);
            self.pending.insert(slot);
        }
    }

    #[inline]
    fn free(&mut self, slot: Slot) {
        let Some(held) = self.slots.get_mut(slot as usize) else { return };
        let id = std::mem::replace(held, NO_BLOCK);
        if id == NO_BLOCK {
            return;
        }
        if self.heap[id].state == State::Pending {
            self.pending.remove(&slot);
        } else {
            self.allocated_bytes = self.allocated_bytes.wrapping_sub(self.heap[id].size_bytes);
        }
        self.heap.settle(id, State::Free);
    }

    #[inline]
    fn anticipate(&self, slots: &[Slot]) {
        if self.slots.len() > CACHED_SLOTS {
            let ids = slots.iter().filter_map(|&slot| self.slots.get(slot as usize));
            std::hint::black_box(ids.fold(0, |all, &id| all ^ self.heap.touch(id)));
        }
    }

    fn empty_cache(&mut self) {
        let mut pending: Vec<Slot> = self.pending.drain().collect();
        pending.sort_unstable();
        pending.into_iter().for_each(|slot| self.free(slot));
        self.release_cached();
    }

    fn retire(&mut self, lane: LaneId) {
        self.retired.extend(self.heap.arena(ArenaId::new(lane, false)).lane.private_pool);
    }

    fn is_over_capacity(&self) -> bool {
        !self.driver.has_room(0)
    }

    #[inline]
    fn usage(&self) -> Usage {
        Usage {
            allocated_bytes: self.allocated_bytes,
            reserved_bytes: self.driver.reserved_bytes(),
            driver_calls: self.driver.calls,
            flushes: self.flushes,
        }
    }
}
