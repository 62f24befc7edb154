//! What the replay loop asks of an allocator's model. Implement [`Policy`] to add an allocator.

/// The loop's name for a live block. Slots are reused, so they stay about as few as the blocks.
pub type Slot = u32;

/// The index of a [`Lane`], in the order of [`Policy::add_lane`].
pub type LaneId = u16;

/// Sizes above this are cut down to it before they reach a policy, which keeps sums in range.
pub const MAX_REQUEST_BYTES: u64 = 1 << 52;

/// A stream and a private pool. Memory is never shared between lanes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub private_pool: Option<u32>,
    pub stream: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    pub size_bytes: u64,
    pub lane: LaneId,
}

/// The memory that an allocator may draw on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    /// What the driver will give this pool in all.
    pub capacity_bytes: u64,
    /// The whole device, which a memory fraction refers to.
    pub total_bytes: u64,
    /// A cap that the program set by a call, and so under any settings.
    pub limit_bytes: Option<u64>,
}

impl Device {
    /// Larger than any real one.
    pub const UNLIMITED: Device = Device::of(1 << 46);

    /// A device that the pool has to itself.
    pub const fn of(bytes: u64) -> Device {
        Device { capacity_bytes: bytes, total_bytes: bytes, limit_bytes: None }
    }
}

/// A range held from the driver: a segment, or mapped pages of an expandable one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub size_bytes: u64,
    pub lane: LaneId,
    pub small: bool,
    pub expandable: bool,
}

/// A block that was live before the history began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OldBlock {
    pub slot: Slot,
    pub address: u64,
    pub block_bytes: u64,
    pub request: Request,
    pub pending: bool,
}

/// What a pool held when its history began.
#[derive(Debug, Clone, Default)]
pub struct Layout {
    /// Oldest first, as far as that is known.
    pub extents: Vec<Extent>,
    pub blocks: Vec<OldBlock>,
}

/// What a policy holds, and what it has cost so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    /// Calls that took memory from the driver or gave it back.
    pub driver_calls: u64,
    /// Times that the cache was emptied to make room for a request.
    pub flushes: u64,
}

pub trait Policy {
    fn add_lane(&mut self, lane: Lane);

    /// Takes over a recorded state, before any request.
    fn restore(&mut self, layout: &Layout);

    /// From now on, draws on `device` as if it had `spare_bytes` more (or, if negative, fewer).
    fn set_device(&mut self, device: Device, spare_bytes: i64);

    /// Counts this much as reserved besides the policy's own segments.
    fn set_unseen(&mut self, bytes: u64);

    /// Where the driver put the segment that the next request got in the recording.
    fn hint_address(&mut self, address: u64);

    /// False if memory ran out.
    fn allocate(&mut self, slot: Slot, request: Request) -> bool;

    /// Begins a free that has to wait for another stream.
    fn defer(&mut self, slot: Slot);

    /// Makes a block reusable. Does nothing if a flush already has.
    fn free(&mut self, slot: Slot);

    /// Announces frees that are about to come. It changes nothing, but lets the policy read their
    /// blocks side by side, where it would otherwise wait for main memory at each in turn.
    fn anticipate(&self, _slots: &[Slot]) {}

    /// Gives the driver back all that can go.
    fn empty_cache(&mut self);

    /// Says that nobody uses a lane's private pool any more, so that its memory can go too.
    fn retire(&mut self, lane: LaneId);

    /// True if the policy holds more than its device allows, as it may after the device shrank.
    fn is_over_capacity(&self) -> bool;

    fn usage(&self) -> Usage;
}
