//! The blocks of every segment, and the splitting and merging of them. No decisions are made here.
//!
//! Blocks are linked to their neighbours in a segment. Addresses only name and order them, so
//! made-up ones may overlap or wrap without harm.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use serde::Serialize;

pub use super::free_list::BlockId;
use super::free_list::{Entry, FreeList};
use crate::replay::policy::{Lane, LaneId};

pub const NO_BLOCK: BlockId = BlockId::MAX;

/// Which of several free blocks of one size is taken. It depends on PyTorch's version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TieBreak {
    /// The oldest segment, then the lowest address.
    #[default]
    OldestSegment,
    LowestAddress,
    /// The block with the lowest serial number.
    OldestBlock,
}

impl TieBreak {
    pub const ALL: [TieBreak; 3] =
        [TieBreak::OldestSegment, TieBreak::LowestAddress, TieBreak::OldestBlock];

    pub fn versions(self) -> &'static str {
        match self {
            TieBreak::OldestSegment => "2.13+",
            TieBreak::LowestAddress => "<=2.11",
            TieBreak::OldestBlock => "2.12",
        }
    }
}

/// One lane's small or large pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ArenaId(u16);

impl ArenaId {
    pub fn new(lane: LaneId, small: bool) -> ArenaId {
        ArenaId(lane << 1 | u16::from(small))
    }

    pub fn lane(self) -> LaneId {
        self.0 >> 1
    }

    pub fn is_small(self) -> bool {
        self.0 & 1 == 1
    }
}

pub struct Arena {
    pub lane: Lane,
    pub free: FreeList,
    /// By address.
    pub unmapped: BTreeSet<(u64, BlockId)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Free,
    Allocated,
    Pending,
    /// Addresses of an expandable segment with no memory behind them.
    Unmapped,
    /// In no list: in the middle of a change, or waiting to be used again.
    Loose,
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub size_bytes: u64,
    /// Where the segment starts, which pages are counted from.
    pub base: u64,
    /// The tie-break's key.
    order: u64,
    pub prev: BlockId,
    pub next: BlockId,
    /// [`Heap::searches`] when the block last became free.
    pub freed_at: u32,
    pub arena: ArenaId,
    pub state: State,
    pub expandable: bool,
}

impl Block {
    pub fn is_whole_segment(&self) -> bool {
        self.prev == NO_BLOCK && self.next == NO_BLOCK
    }

    pub fn entry(&self, id: BlockId) -> Entry {
        Entry { size_bytes: self.size_bytes, order: self.order, id }
    }
}

/// Free blocks by address. It is built when first needed, and dropped once keeping it up has cost
/// more than building it again would.
struct AddressIndex {
    free: BTreeMap<u64, BlockId>,
    updates_since_use: usize,
}

#[derive(Default)]
pub struct Heap {
    tie_break: TieBreak,
    blocks: Vec<Block>,
    spare: Vec<BlockId>,
    arenas: Vec<Arena>,
    next_order: u64,
    by_address: Option<AddressIndex>,
    /// Searches of the default large pool: the clock of garbage collection.
    pub searches: u32,
}

impl Index<BlockId> for Heap {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }
}

impl Heap {
    pub fn new(tie_break: TieBreak) -> Heap {
        Heap { tie_break, next_order: 1 << 62, ..Default::default() }
    }

    pub fn add_lane(&mut self, lane: Lane) {
        let arena = || Arena { lane, free: FreeList::default(), unmapped: BTreeSet::new() };
        self.arenas.extend([arena(), arena()]);
    }

    pub fn lanes(&self) -> impl Iterator<Item = (LaneId, Lane)> {
        (0..).zip(self.arenas.iter().step_by(2).map(|arena| arena.lane))
    }

    #[inline]
    pub fn arena(&self, id: ArenaId) -> &Arena {
        &self.arenas[usize::from(id.0)]
    }

    /// False for [`NO_BLOCK`].
    #[inline]
    pub fn is(&self, id: BlockId, state: State) -> bool {
        self.blocks.get(id as usize).is_some_and(|block| block.state == state)
    }

    /// Reads both ends of a block and of its neighbours. The result means nothing.
    #[inline]
    pub fn touch(&self, id: BlockId) -> u64 {
        let Some(block) = self.blocks.get(id as usize) else { return 0 };
        let ends = |id: BlockId| {
            let block = &self.blocks[(id as usize).min(self.blocks.len() - 1)];
            block.address ^ block.state as u64
        };
        ends(id) ^ ends(block.prev) ^ ends(block.next)
    }

    /// Makes a segment of one loose block.
    pub fn add_segment(
        &mut self,
        arena: ArenaId,
        address: u64,
        size_bytes: u64,
        expandable: bool,
    ) -> BlockId {
        let order = match self.tie_break {
            TieBreak::LowestAddress => address,
            TieBreak::OldestSegment => self.take_order(size_bytes),
            TieBreak::OldestBlock => self.take_order(1),
        };
        self.store(Block {
            address,
            size_bytes,
            base: address,
            order,
            prev: NO_BLOCK,
            next: NO_BLOCK,
            freed_at: 0,
            arena,
            state: State::Loose,
            expandable,
        })
    }

    /// Forgets a block that has no neighbours.
    pub fn remove_segment(&mut self, id: BlockId) {
        self.loosen(id);
        self.spare.push(id);
    }

    /// Lengthens a segment with a loose block before its first one.
    pub fn prepend(&mut self, first: BlockId, size_bytes: u64) -> BlockId {
        let old = self[first];
        let address = old.address.wrapping_sub(size_bytes);
        let order = old.order.wrapping_sub(size_bytes);
        let id = self.store(Block {
            address,
            size_bytes,
            order,
            next: first,
            state: State::Loose,
            ..old
        });
        self.blocks[first as usize].prev = id;
        id
    }

    /// Cuts a loose block in two. It keeps the back part; the front is returned, loose as well.
    #[inline]
    pub fn split(&mut self, id: BlockId, front_bytes: u64) -> BlockId {
        let whole = self[id];
        let (front_order, back_order) = match self.tie_break {
            TieBreak::OldestBlock => (self.take_order(1), whole.order),
            _ => (whole.order, whole.order.wrapping_add(front_bytes)),
        };
        let front =
            self.store(Block { size_bytes: front_bytes, order: front_order, next: id, ..whole });
        if let Some(before) = self.blocks.get_mut(whole.prev as usize) {
            before.next = front;
        }
        self.blocks[id as usize] = Block {
            address: whole.address.wrapping_add(front_bytes),
            size_bytes: whole.size_bytes - front_bytes,
            order: back_order,
            prev: front,
            ..whole
        };
        front
    }

    /// Cuts a range out of a free or unmapped block that holds it, and returns it loose.
    #[inline]
    pub fn carve(&mut self, id: BlockId, offset_bytes: u64, size_bytes: u64) -> BlockId {
        let state = self[id].state;
        self.loosen(id);
        if offset_bytes > 0 {
            let before = self.split(id, offset_bytes);
            self.put(before, state);
        }
        if size_bytes >= self[id].size_bytes {
            return id;
        }
        let carved = self.split(id, size_bytes);
        self.put(id, state);
        carved
    }

    /// Makes a block that is in no list free or unmapped, merged with its neighbours in that state.
    #[inline]
    pub fn settle(&mut self, id: BlockId, state: State) {
        let mut block = self[id];
        if self.is(block.prev, state) {
            let before = self.absorb(block.prev);
            (block.address, block.prev) = (before.address, before.prev);
            block.size_bytes += before.size_bytes;
            if self.tie_break != TieBreak::OldestBlock {
                block.order = before.order;
            }
            if let Some(neighbour) = self.blocks.get_mut(block.prev as usize) {
                neighbour.next = id;
            }
        }
        if self.is(block.next, state) {
            let after = self.absorb(block.next);
            block.next = after.next;
            block.size_bytes += after.size_bytes;
            if let Some(neighbour) = self.blocks.get_mut(block.next as usize) {
                neighbour.prev = id;
            }
        }
        self.blocks[id as usize] = block;
        self.put(id, state);
    }

    /// Gives a state to a block that is in no list, and lists it if the state calls for that.
    #[inline]
    pub fn put(&mut self, id: BlockId, state: State) {
        let block = &mut self.blocks[id as usize];
        block.state = state;
        let (arena, address) = (&mut self.arenas[usize::from(block.arena.0)], block.address);
        if state == State::Free {
            block.freed_at = self.searches;
            arena.free.insert(block.entry(id));
            if let Some(index) = self.address_index() {
                index.insert(address, id);
            }
        } else if state == State::Unmapped {
            arena.unmapped.insert((address, id));
        }
    }

    /// The free block that holds an address.
    pub fn free_block_at(&mut self, address: u64) -> Option<BlockId> {
        let index = self.by_address.get_or_insert_with(|| {
            let free = (0..).zip(&self.blocks).filter(|(_, block)| block.state == State::Free);
            let free = free.map(|(id, block)| (block.address, id)).collect();
            AddressIndex { free, updates_since_use: 0 }
        });
        index.updates_since_use = 0;
        let (&start, &id) = index.free.range(..=address).next_back()?;
        (address - start < self[id].size_bytes).then_some(id)
    }

    #[inline]
    fn loosen(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        let (arena, address) = (&mut self.arenas[usize::from(block.arena.0)], block.address);
        let state = std::mem::replace(&mut block.state, State::Loose);
        if state == State::Free {
            arena.free.remove(&block.entry(id));
            if let Some(index) = self.address_index() {
                index.remove(&address);
            }
        } else if state == State::Unmapped {
            arena.unmapped.remove(&(address, id));
        }
    }

    #[inline]
    fn address_index(&mut self) -> Option<&mut BTreeMap<u64, BlockId>> {
        let index = self.by_address.as_mut()?;
        index.updates_since_use += 1;
        if index.updates_since_use > self.blocks.len() {
            self.by_address = None;
        }
        self.by_address.as_mut().map(|index| &mut index.free)
    }

    #[inline]
    fn absorb(&mut self, id: BlockId) -> Block {
        self.loosen(id);
        self.spare.push(id);
        self[id]
    }

    #[inline]
    fn store(&mut self, block: Block) -> BlockId {
        if let Some(id) = self.spare.pop() {
            self.blocks[id as usize] = block;
            return id;
        }
        self.blocks.push(block);
        (self.blocks.len() - 1) as BlockId
    }

    fn take_order(&mut self, count: u64) -> u64 {
        let order = self.next_order;
        self.next_order = order.wrapping_add(count);
        order
    }
}
