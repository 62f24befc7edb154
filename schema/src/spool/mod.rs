//! The spool: a file that a running process maps and writes its raw events to.
//!
//! It is a header of 64-bit words, then one ring of 16-byte slots shared by all threads. A writer
//! takes positions from [`word::HEAD`] with one atomic add, so ring order is sequence order and
//! nothing has to be merged. [`Drain`] turns slots into batches and notes, for the sealer and for
//! a reader that finds a spool left behind.

mod slot;

pub use slot::{Control, RawEvent, Slot, encode_fact, encode_note};

#[cfg(feature = "chunks")]
mod codes;
#[cfg(feature = "chunks")]
mod drain;
#[cfg(feature = "chunks")]
mod live_addresses;
#[cfg(feature = "chunks")]
mod source;
#[cfg(feature = "chunks")]
mod stage;
#[cfg(feature = "chunks")]
pub use drain::{Drain, Losses, Progress, Stop};
#[cfg(feature = "chunks")]
pub use source::Source;

use crate::PoolId;
use crate::note::Ending;

pub const MAGIC: u64 = u64::from_le_bytes(*b"PSPOOL\0\x01");
pub const HEADER_WORDS: usize = 512;
pub const HEADER_BYTES: usize = HEADER_WORDS * 8;
pub const SLOT_BYTES: usize = 16;
/// A ring holds a power of two of slots, within these bounds.
pub const SLOTS: std::ops::RangeInclusive<u64> = 1 << 12..=1 << 18;

/// The indexes of the header's words. Those that writers change on every event, and those that
/// they only read, are 128 bytes apart so that they never share a cache line.
pub mod word {
    /// [`super::MAGIC`], written once the rest of the header is.
    pub const MAGIC: usize = 0;
    pub const TRACE_ID: usize = 1;
    /// The number of slots, which is also the first position.
    pub const SLOTS: usize = 2;
    pub const PID: usize = 3;
    /// When the process started, in the kernel's clock ticks since boot.
    pub const START_TICKS: usize = 4;
    /// `CLOCK_MONOTONIC` at the trace's time zero, in microseconds.
    pub const START_MONOTONIC_US: usize = 5;
    /// How the process says that it ends: see [`super::encode_ending`].
    pub const ENDING: usize = 6;
    /// 1 if the writer's lock on this file lasts exactly as long as its process image.
    pub const LOCK_LASTS: usize = 7;
    /// 1 once the process has stopped writing, although it goes on.
    pub const DETACHED: usize = 8;
    /// Under `attach`, that command's thread id. Bit 30 is set once it has finished or died.
    pub const ATTACHER: usize = 9;
    /// 1 while `attach` watches the process from outside only, so that it announces no ending.
    pub const IS_OUTSIDE: usize = 10;
    /// The next position to hand out.
    pub const HEAD: usize = 16;
    /// Everything before this position is in the trace file, and its slots may be reused.
    pub const SEALED: usize = 32;
    /// Nonzero while writers count events instead of writing them: a [`super::DropCause`].
    pub const DROPPING: usize = 33;
    /// Raised by a sealer that is at work on this spool without having sealed more yet.
    pub const HEARTBEAT: usize = 48;
    /// Events dropped so far.
    pub const LOST_EVENTS: usize = 49;
    /// Notes dropped so far.
    pub const LOST_NOTES: usize = 50;
    /// The kernel's peak RSS as the process read it just before it ended, and the time of that.
    pub const FINAL_PEAK_BYTES: usize = 64;
    pub const FINAL_PEAK_TIME_US: usize = 65;
    /// Nonzero once the process has asked for its last census: a [`super::ExitCensus`].
    pub const EXIT_CENSUS: usize = 66;
    /// By pool, the wrapping sum of what dropped events did to its allocated total.
    pub const LOST_BYTES: usize = super::HEADER_WORDS - super::PoolId::COUNT;
}

/// How far the census at a process's exit has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitCensus {
    Asked = 1,
    /// It was taken or refused, and the process may go on.
    Answered = 2,
}

/// Why writers are dropping events.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DropCause {
    /// The ring stayed full. The sealer lifts this once it has caught up.
    Stalled = 1,
    /// A position was taken that could not be written, so the ring cannot be followed further.
    Overrun = 2,
}

/// The value of [`word::ENDING`]: the kind in the high half, an exit code in the low half.
pub fn encode_ending(ending: Ending) -> u64 {
    match ending {
        Ending::Exited { code } => 1 << 32 | u64::from(code as u32),
        Ending::Stopped => 2 << 32,
        Ending::Replaced => 3 << 32,
        // Only others can see these.
        Ending::Signalled { .. } | Ending::Vanished { .. } => 0,
    }
}

pub fn decode_ending(word: u64) -> Option<Ending> {
    match word >> 32 {
        1 => Some(Ending::Exited { code: word as i32 }),
        2 => Some(Ending::Stopped),
        3 => Some(Ending::Replaced),
        _ => None,
    }
}

/// The size of a spool file with this many slots.
pub fn file_bytes(slots: u64) -> u64 {
    HEADER_BYTES as u64 + slots * SLOT_BYTES as u64
}

/// True if a file of `length` bytes can be a spool with this many slots.
pub fn is_valid_size(slots: u64, length: u64) -> bool {
    slots.is_power_of_two() && SLOTS.contains(&slots) && length == file_bytes(slots)
}

/// The value of [`word::START_TICKS`], from the text of `/proc/PID/stat`. `None` once the process
/// has died, even if nobody has waited for it yet.
pub fn start_ticks(stat: &[u8]) -> Option<u64> {
    // The program's name comes before the fields, in parentheses, and may hold any bytes.
    let fields = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let fields: Vec<&str> = fields.split_whitespace().collect();
    let dead = matches!(*fields.first()?, "Z" | "X") && matches!(*fields.get(17)?, "0" | "1");
    fields.get(19)?.parse().ok().filter(|_| !dead)
}
