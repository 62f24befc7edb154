//! One event of a pool, laid out as the C header has it.

use poolscope_schema::{Flags, Kind};

/// An event with more to say than [`Pool`](crate::Pool)'s short forms take.
///
/// ```
/// use poolscope_recorder::{Event, Kind, Pool};
///
/// let pool = Pool::with_own_totals("gpu:0");
/// pool.report(Event::new(Kind::Allocate, 0x7f00_0000, 1000).block(1024).stream(7).totals(1024, 2 << 20));
/// ```
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Event {
    pub(super) kind: u32,
    pub(super) flags: u32,
    pub(super) address: u64,
    pub(super) size_bytes: u64,
    pub(super) block_bytes: u64,
    pub(super) stream: u64,
    pub(super) allocated_bytes: u64,
    pub(super) reserved_bytes: u64,
    pub(super) device_free_bytes: u64,
}

impl Event {
    pub(super) const UNKNOWN: u64 = u64::MAX;

    /// `address` is 0 where there is none.
    pub fn new(kind: Kind, address: u64, bytes: u64) -> Event {
        Event {
            kind: kind as u32,
            flags: 0,
            address,
            size_bytes: bytes,
            block_bytes: bytes,
            stream: Event::UNKNOWN,
            allocated_bytes: Event::UNKNOWN,
            reserved_bytes: Event::UNKNOWN,
            device_free_bytes: Event::UNKNOWN,
        }
    }

    /// What was handed out, where that is more than was asked for.
    pub fn block(self, block_bytes: u64) -> Event {
        Event { block_bytes, ..self }
    }

    pub fn stream(self, stream: u64) -> Event {
        Event { stream, ..self }
    }

    /// The pool's own totals after this event.
    pub fn totals(self, allocated_bytes: u64, reserved_bytes: u64) -> Event {
        Event { allocated_bytes, reserved_bytes, ..self }
    }

    /// For a free: the block stays in use until its [`Kind::FreeCompleted`].
    pub fn pending(self) -> Event {
        Event { flags: self.flags | u32::from(Flags::PENDING.0), ..self }
    }

    /// For a failure: what the device still had free.
    pub fn device_free(self, device_free_bytes: u64) -> Event {
        Event { device_free_bytes, ..self }
    }
}
