//! The sampled blocks of this process's heap, apart from any one trace: which are drawn, and which
//! are live. A forked child inherits them with the blocks.

pub(super) mod countdown;
mod schedule;
mod table;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use poolscope_schema::StackId;
use poolscope_schema::fact::Sampling;
use poolscope_schema::note::Basis;

use super::heap_state::Mode;
use super::pools;
pub(super) use schedule::Schedule;
use table::{Table, Value};

pub(super) static SAMPLES: Table = Table::new();
/// The latest session's heap is light.
static IS_ON: AtomicBool = AtomicBool::new(false);
/// Every free since the table's first entry has been looked at.
static IS_UNBROKEN: AtomicBool = AtomicBool::new(false);
/// The heap's estimated total, for a forked child, and whether it includes the older blocks.
pub(super) static TOTAL_BYTES: AtomicU64 = AtomicU64::new(0);
static HAS_OLDER: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// False if the block at `address` is surely no sample.
#[inline(always)]
pub fn may_hold(address: u64) -> bool {
    SAMPLES.may_hold(address)
}

/// States what the heap holds in blocks that came before the recording. Call it just before the
/// recording starts. They are its opening total, and their frees are not seen.
pub fn set_older_bytes(bytes: u64) {
    SAMPLES.clear();
    TOTAL_BYTES.store(bytes, Relaxed);
    HAS_OLDER.store(true, Relaxed);
    IS_UNBROKEN.store(true, Relaxed);
}

/// Call this for each new session, before its heap is declared.
pub(super) fn prepare() {
    if !IS_UNBROKEN.swap(true, Relaxed) {
        SAMPLES.clear();
        TOTAL_BYTES.store(0, Relaxed);
        HAS_OLDER.store(false, Relaxed);
    }
}

/// Sends the hooks this way, or not.
pub(super) fn follow(mode: Mode) {
    IS_ON.store(mode == Mode::Light, Relaxed);
}

/// Call this when the process is no longer recorded.
pub(super) fn stop() {
    IS_ON.store(false, Relaxed);
    IS_UNBROKEN.store(false, Relaxed);
}

/// What the heap's totals will mean in a trace that declares it now, and the first of them.
pub(super) fn opening() -> (Basis, u64) {
    match HAS_OLDER.load(Relaxed) || !pools::has_history(pools::HEAP) {
        true => (Basis::Summed, (TOTAL_BYTES.load(Relaxed) as i64).max(0) as u64),
        false => (Basis::SinceStart, 0),
    }
}

/// A sampled block.
#[derive(Clone, Copy)]
pub struct Sample {
    pub(super) size_bytes: u64,
    pub(super) weight_bytes: u64,
    pub(super) stack: Option<StackId>,
    /// The process whose trace has that stack.
    pub(super) pid: u32,
    /// The light heap's total includes it.
    pub(super) is_told: bool,
}

impl Sample {
    pub(super) const TOLD: u64 = 1 << 63;

    pub(super) fn new(
        sampling: Sampling,
        size_bytes: u64,
        block_bytes: u64,
        chance: f64,
    ) -> Sample {
        let size_bytes = match sampling.is_certain(size_bytes) {
            true => size_bytes,
            false => block_bytes.min(sampling.interval_bytes - 1),
        };
        let weight_bytes = (block_bytes as f64 / chance + 0.5) as u64;
        Sample { size_bytes, weight_bytes, stack: None, pid: 0, is_told: true }
    }

    pub(super) fn pack(self) -> Value {
        let stack = self.stack.map_or(0, |stack| stack.0.wrapping_add(1));
        let told = if self.is_told { Sample::TOLD } else { 0 };
        [self.size_bytes, self.weight_bytes, u64::from(stack) | u64::from(self.pid) << 32 | told]
    }

    pub(super) fn unpack([size_bytes, weight_bytes, origin]: Value) -> Sample {
        Sample {
            size_bytes,
            weight_bytes,
            stack: (origin as u32).checked_sub(1).map(StackId),
            pid: ((origin & !Sample::TOLD) >> 32) as u32,
            is_told: origin & Sample::TOLD != 0,
        }
    }
}
