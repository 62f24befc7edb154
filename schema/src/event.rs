//! The event model: what one allocator call looks like, and what it does to its pool's totals.

use serde::{Deserialize, Serialize};

/// A pool's number within one trace. Its [`crate::note::Pool`] note gives its name.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct PoolId(pub u8);

impl PoolId {
    /// How many pools one trace can hold.
    pub const COUNT: usize = 256;

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// A call stack's number within one trace. Its [`crate::note::Stack`] note gives its frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StackId(pub u32);

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Kind {
    #[default]
    Allocate,
    Free,
    /// An allocation that failed.
    Failed,
    /// A block whose free was [`Flags::PENDING`] became reusable.
    FreeCompleted,
    SegmentReserved,
    SegmentReleased,
}

impl Kind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Kind; 6] = [
        Kind::Allocate,
        Kind::Free,
        Kind::Failed,
        Kind::FreeCompleted,
        Kind::SegmentReserved,
        Kind::SegmentReleased,
    ];
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flags(pub u8);

impl Flags {
    pub const NONE: Flags = Flags(0);
    /// The free or the allocation that make up a `realloc`.
    pub const REALLOC: Flags = Flags(1);
    /// A free whose block stays active until its [`Kind::FreeCompleted`].
    pub const PENDING: Flags = Flags(2);
    /// A free of a block that the totals never included, so it leaves them alone.
    pub const UNCOUNTED: Flags = Flags(4);
    /// The block size is inferred, not reported.
    pub const INFERRED: Flags = Flags(8);
    /// A segment event that maps or unmaps pages of an expandable segment.
    pub const EXPANDABLE: Flags = Flags(16);
    /// A segment that serves the allocator's small requests.
    pub const SMALL: Flags = Flags(32);
    /// An allocation by `calloc`.
    pub const ZEROED: Flags = Flags(64);
    /// An allocation that asked for more than malloc's own alignment.
    pub const ALIGNED: Flags = Flags(128);

    #[inline]
    pub fn has(self, flag: Flags) -> bool {
        self.0 & flag.0 != 0
    }

    /// These flags, and `flag` too if `on`.
    #[must_use]
    pub fn with(self, flag: Flags, on: bool) -> Flags {
        Flags(self.0 | if on { flag.0 } else { 0 })
    }
}

/// A pool's totals at one instant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub allocated_bytes: u64,
    /// Blocks that were freed and are not yet reusable.
    pub pending_bytes: u64,
    /// `None` where the pool does not say.
    pub reserved_bytes: Option<u64>,
}

impl Totals {
    pub fn active_bytes(&self) -> u64 {
        self.allocated_bytes.saturating_add(self.pending_bytes)
    }

    /// The totals that follow from these and one event. Chunks store only departures from this.
    #[must_use]
    #[inline]
    pub fn after(self, shape: &Shape) -> Totals {
        Totals {
            allocated_bytes: self.allocated_bytes.wrapping_add(shape.allocated_change()),
            pending_bytes: self.pending_bytes.wrapping_add(shape.pending_change()),
            reserved_bytes: self.reserved_bytes.map(|r| r.wrapping_add(shape.reserved_change())),
        }
    }
}

/// The part of an event that programs repeat endlessly. A chunk stores each distinct shape once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub pool: PoolId,
    pub kind: Kind,
    pub flags: Flags,
    /// The request for an allocation or a failure, the block for a free, the range for a segment.
    pub size_bytes: u64,
    /// What was handed out or given back. Equal to `size_bytes` where the source has only one.
    pub block_bytes: u64,
}

/// The changes are wrapping: a fall is a very large `u64`.
impl Shape {
    /// A shape whose block size is its size.
    pub fn new(pool: PoolId, kind: Kind, size_bytes: u64) -> Shape {
        Shape { pool, kind, flags: Flags::NONE, size_bytes, block_bytes: size_bytes }
    }

    #[inline]
    pub fn allocated_change(&self) -> u64 {
        let is_counted_free = (self.kind == Kind::Free) & !self.flags.has(Flags::UNCOUNTED);
        self.change(self.kind == Kind::Allocate, is_counted_free)
    }

    #[inline]
    pub fn pending_change(&self) -> u64 {
        let is_counted = !self.flags.has(Flags::UNCOUNTED);
        let begins = (self.kind == Kind::Free) & self.flags.has(Flags::PENDING);
        self.change(is_counted & begins, is_counted & (self.kind == Kind::FreeCompleted))
    }

    #[inline]
    pub fn reserved_change(&self) -> u64 {
        self.change(self.kind == Kind::SegmentReserved, self.kind == Kind::SegmentReleased)
    }

    /// Without a branch, since allocations and frees come in no order that could be predicted.
    #[inline]
    fn change(&self, rises: bool, falls: bool) -> u64 {
        self.block_bytes.wrapping_mul(u64::from(rises).wrapping_sub(falls.into()))
    }
}

/// One event with everything known about it. A field that is `None` was not recorded, or its
/// column was not decoded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Event {
    pub seq: u64,
    pub shape: Shape,
    /// The pool's totals after the event.
    pub totals: Totals,
    pub address: Option<u64>,
    /// Microseconds since the start of the trace.
    pub time_us: Option<u64>,
    pub thread: Option<u32>,
    pub stream: Option<u64>,
    pub stack: Option<StackId>,
    /// The allocator's private pool, named by a [`crate::Body::PrivatePool`] note. `None` is its
    /// default pool.
    pub private_pool: Option<u32>,
    /// An imported event's id in its source.
    pub source_id: Option<u64>,
    /// At a failure, the bytes that the device still had free.
    pub device_free_bytes: Option<u64>,
}
