//! One pass over a recording, with a model that is made to follow it.
//!
//! Before each allocation the model is asked where it would put the block, which gives the
//! fidelity. The pass also writes the [`Script`]: it keeps what the program did, and leaves out what
//! the allocator did in response.

mod allocator_actions;
mod infer;

use std::collections::BTreeMap;
use std::io;

use foldhash::{HashMap, HashSet};
use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Event, Flags, Kind};

use allocator_actions::AllocatorAction;

use super::caching::{Caching, Choice, Settings, TieBreak};
use super::opening::{Opening, tame_address, tame_size};
use super::policy::{Extent, Lane, LaneId, OldBlock, Policy, Request, Slot};
use super::room::Limits;
use super::script::{Action, Script, Step};
use crate::trace::Trace;

/// Streams and private pools beyond these are refused.
pub const MAX_LANES: usize = 1024;

/// What one pass found.
#[derive(Default)]
pub struct Followed {
    pub script: Script,
    pub allocations: u64,
    pub matched: u64,
    /// The most that the live requests, a failed one included, ever added up to.
    pub peak_demand_bytes: u64,
    pub peak_unseen_bytes: u64,
    /// Flushes that were taken for the program's, and may have been the allocator's.
    pub doubtful_flushes: u64,
    /// Times that the allocator released part of its cache to make room.
    pub partial_releases: u64,
    /// Private pools for whose requests the allocator was seen to flush its cache.
    pub flushing_pools: HashSet<u32>,
    pub too_many_lanes: bool,
}

struct Follower<'a> {
    limits: &'a Limits,
    /// The trace has no segment events, so they are worked out from the reserved total.
    infers_segments: bool,
    has_request_sizes: bool,
    model: Caching,
    lanes: HashMap<Lane, LaneId>,
    last_lane: Option<(Lane, LaneId)>,
    has_private_pools: bool,
    live: HashMap<u64, Slot>,
    /// The request in each slot, until its free begins.
    sizes: Vec<u64>,
    spare_slots: Vec<Slot>,
    demand_bytes: u64,
    unseen_bytes: u64,
    pending: Vec<AllocatorAction>,
    seq: u64,
    found: Followed,
    error: Option<io::Error>,
}

pub fn has_segment_events(trace: &Trace, pool: &Pool) -> bool {
    let count = |kind| trace.pool_summary(pool.id).map_or(0, |summary| summary.count(kind));
    count(Kind::SegmentReserved) > 0 || count(Kind::SegmentReleased) > 0
}

pub fn follow(
    trace: &Trace,
    pool: &Pool,
    opening: &Opening,
    limits: &Limits,
    settings: &Settings,
    tie_break: TieBreak,
) -> io::Result<Followed> {
    let mut follower = Follower {
        limits,
        infers_segments: !has_segment_events(trace, pool),
        has_request_sizes: pool.has_request_sizes,
        model: Caching::new(settings.clone(), tie_break),
        lanes: HashMap::default(),
        last_lane: None,
        has_private_pools: false,
        live: HashMap::default(),
        sizes: Vec::new(),
        spare_slots: Vec::new(),
        demand_bytes: 0,
        unseen_bytes: 0,
        pending: Vec::new(),
        seq: opening.seq,
        found: Followed::default(),
        error: None,
    };
    follower.open(opening);
    let columns = Columns::ADDRESS | Columns::STREAM | Columns::PRIVATE_POOL;
    trace.for_each_event(opening.seq..u64::MAX, columns, |event| {
        if event.shape.pool == pool.id {
            follower.visit(event);
        }
    });
    follower.settle_actions();
    follower.error.map_or(Ok(follower.found), Err)
}

impl Follower<'_> {
    fn open(&mut self, opening: &Opening) {
        let mut by_address = BTreeMap::new();
        for segment in &opening.segments {
            let lane = self.lane(segment.stream, segment.private_pool);
            let extent = extent(segment.address, segment.size_bytes, segment.flags, lane);
            self.found.script.opening.extents.push(extent);
            by_address.insert(segment.address, lane);
        }
        for block in &opening.blocks {
            let home = by_address.range(..=block.address).next_back().map(|(_, &lane)| lane);
            let lane = home.unwrap_or_else(|| self.lane(block.stream, None));
            let size_bytes = match block.size_bytes.min(block.block_bytes) {
                0 => block.block_bytes,
                bytes => bytes,
            };
            let pending = block.flags.has(Flags::PENDING);
            let slot = self.take_slot(if pending { 0 } else { size_bytes });
            self.live.insert(block.address, slot);
            self.found.script.opening.blocks.push(OldBlock {
                slot,
                address: block.address,
                block_bytes: block.block_bytes,
                request: Request { size_bytes, lane },
                pending,
            });
        }
        self.model.restore(&self.found.script.opening);
        let reserved_bytes = opening.totals.reserved_bytes.unwrap_or(0);
        self.unseen_bytes = reserved_bytes.saturating_sub(self.model.usage().reserved_bytes);
        self.found.script.unseen_bytes = self.unseen_bytes;
        self.found.peak_unseen_bytes = self.unseen_bytes;
        // Blocks that the trace never shows are live throughout, somewhere in the unseen memory.
        let unlisted_bytes =
            opening.totals.allocated_bytes.saturating_sub(self.model.usage().allocated_bytes);
        self.demand_bytes = self.demand_bytes.saturating_add(unlisted_bytes.min(self.unseen_bytes));
        self.found.peak_demand_bytes = self.demand_bytes;
    }

    #[inline]
    fn visit(&mut self, event: &Event) {
        let (shape, address) = (event.shape, event.address.map(tame_address));
        self.seq = event.seq;
        match (shape.kind, address) {
            (Kind::Allocate, Some(address)) => self.allocate(event, address),
            (Kind::Failed, _) => self.fail(event),
            (Kind::Free, Some(address)) => {
                if self.infers_segments {
                    self.infer_flush(event, 0);
                }
                self.settle_actions();
                if !shape.flags.has(Flags::PENDING) {
                    self.live.remove(&address).into_iter().for_each(|slot| self.free(slot));
                } else if let Some(&slot) = self.live.get(&address) {
                    self.model.defer(slot);
                    self.end_demand(slot);
                    self.push(Step { slot, ..self.step(Action::Defer) });
                }
            }
            (Kind::FreeCompleted, Some(address)) => {
                return self
                    .pending
                    .extend(self.live.remove(&address).map(AllocatorAction::Completed));
            }
            (Kind::SegmentReserved | Kind::SegmentReleased, Some(address)) => {
                let lane = self.lane(event.stream, event.private_pool);
                let extent = extent(address, tame_size(shape.block_bytes), shape.flags, lane);
                let reserved = shape.kind == Kind::SegmentReserved;
                return self.pending.push(if reserved {
                    AllocatorAction::Reserved(extent)
                } else {
                    AllocatorAction::Released(extent)
                });
            }
            (_, None) => return,
        }
        self.track_unseen(event);
    }

    fn allocate(&mut self, event: &Event, address: u64) {
        let block_bytes = tame_size(event.shape.block_bytes);
        let mut request = self.request(event, !self.has_request_sizes);
        let slot = self.take_slot(request.size_bytes);
        if let Some(lost) = self.live.insert(address, slot) {
            self.free(lost);
        }
        self.found.allocations += 1;
        let allocate = |this: &Self, request: Request| Step {
            value: request.size_bytes,
            slot,
            lane: request.lane,
            ..this.step(Action::Allocate)
        };

        let grew = self.infers_segments && self.reserved_change(event) != 0;
        if self.pending.is_empty()
            && !grew
            && self.model.confirm(slot, request, address, block_bytes)
        {
            self.found.matched += 1;
            return self.push(allocate(self, request));
        }
        if self.infers_segments {
            self.infer_segments(event, request.lane, address, block_bytes);
        }
        let new = self.pending.iter().rev().find_map(|action| match action {
            AllocatorAction::Reserved(extent) => Some(*extent),
            _ => None,
        });
        // Older snapshots name the private pool only on segments.
        if self.has_private_pools {
            let home = new.map(|extent| extent.lane).or_else(|| self.model.lane_at(address));
            request.lane = home.unwrap_or(request.lane);
        }

        let (choice, late) = self.answer(request, false);
        let is_right = match choice {
            Choice::Cached { address: chosen } => chosen == address && new.is_none(),
            Choice::Mapped { address: chosen } => chosen == address,
            Choice::NewSegment { size_bytes } => new.is_some_and(|new| {
                (new.address, new.size_bytes, new.expandable) == (address, size_bytes, false)
            }),
            Choice::NewRange => new.is_some_and(|new| new.address == address && new.expandable),
        };
        let is_placed = self.model.confirm(slot, request, address, block_bytes)
            || self.model.place(slot, address, block_bytes);
        self.found.matched += u64::from(is_right && is_placed);
        if new.is_some_and(|new| new.address == address) {
            self.push(Step { value: address, ..self.step(Action::Hint) });
        }
        self.push(allocate(self, request));
        late.into_iter().for_each(|slot| self.free(slot));
    }

    fn fail(&mut self, event: &Event) {
        let request = self.request(event, true);
        if self.infers_segments {
            self.infer_flush(event, 0);
        }
        let (_, late) = self.answer(request, true);
        let slot = self.take_slot(request.size_bytes);
        let (value, lane) = (request.size_bytes, request.lane);
        self.push(Step { value, slot, lane, ..self.step(Action::Attempt) });
        self.return_slot(slot);
        late.into_iter().for_each(|slot| self.free(slot));
    }

    #[inline]
    fn request(&mut self, event: &Event, is_padded: bool) -> Request {
        let padding_bytes = if is_padded { self.model.settings().padding_bytes } else { 0 };
        let size_bytes = tame_size(event.shape.size_bytes.saturating_sub(padding_bytes));
        Request { size_bytes, lane: self.lane(event.stream, event.private_pool) }
    }

    #[inline]
    fn lane(&mut self, stream: Option<u64>, private_pool: Option<u32>) -> LaneId {
        let lane = Lane { stream: stream.unwrap_or(0), private_pool };
        if let Some((_, id)) = self.last_lane.filter(|&(last, _)| last == lane) {
            return id;
        }
        let count = self.lanes.len();
        if count == MAX_LANES && !self.lanes.contains_key(&lane) {
            self.found.too_many_lanes = true;
            return 0;
        }
        let id = *self.lanes.entry(lane).or_insert(count as LaneId);
        if self.lanes.len() > count {
            self.model.add_lane(lane);
            self.found.script.lanes.push(lane);
            self.has_private_pools |= private_pool.is_some();
        }
        self.last_lane = Some((lane, id));
        id
    }

    #[inline]
    fn free(&mut self, slot: Slot) {
        self.model.free(slot);
        self.push(Step { slot, ..self.step(Action::Free) });
        self.return_slot(slot);
    }

    #[inline]
    fn take_slot(&mut self, size_bytes: u64) -> Slot {
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.sizes.push(0);
            (self.sizes.len() - 1) as Slot
        });
        self.sizes[slot as usize] = size_bytes;
        self.demand_bytes = self.demand_bytes.saturating_add(size_bytes);
        self.found.peak_demand_bytes = self.found.peak_demand_bytes.max(self.demand_bytes);
        slot
    }

    #[inline]
    fn return_slot(&mut self, slot: Slot) {
        self.end_demand(slot);
        self.spare_slots.push(slot);
    }

    #[inline]
    fn end_demand(&mut self, slot: Slot) {
        let size_bytes = std::mem::take(&mut self.sizes[slot as usize]);
        self.demand_bytes = self.demand_bytes.saturating_sub(size_bytes);
    }

    fn step(&self, action: Action) -> Step {
        Step::new(self.seq, action)
    }

    #[inline]
    fn push(&mut self, step: Step) {
        if let Err(error) = self.found.script.push(step) {
            self.error = Some(error);
        }
    }
}

fn extent(address: u64, size_bytes: u64, flags: Flags, lane: LaneId) -> Extent {
    let (small, expandable) = (flags.has(Flags::SMALL), flags.has(Flags::EXPANDABLE));
    Extent { address, size_bytes, lane, small, expandable }
}
