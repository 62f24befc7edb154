//! What is known of this process's heap apart from any one trace: its total, and its allocator.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use poolscope_schema::fact::Unseen;
use poolscope_schema::note::Basis;
use poolscope_schema::{Body, Totals};

use crate::options::{HeapMode, Options, Pools, Stacks};
use crate::sys::thread::Entered;
use crate::sys::{OwnHeap, Published, Region};

/// A block, as its allocator knows it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
}

#[repr(align(128))]
struct Share(AtomicU64);

/// The heap's allocated total. The sealer keeps the total that the trace shows; this one is for a
/// forked child, which inherits it with the blocks. The first threads each have a part to
/// themselves, and need no atomic add. Later ones share the last parts.
static ALLOCATED_BYTES: [Share; OWN_SHARES + 32] = [const { Share(AtomicU64::new(0)) }; _];
const OWN_SHARES: usize = 224;
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// Set by the first use of the global allocator wrapper.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// Serves the recorder's own requests when the wrapped allocator refuses them.
pub static RESERVE: OwnHeap<Region> = OwnHeap::new(Region::new());

/// The preload library sets this once it has found the allocator behind malloc.
pub static MALLOC: Published<Malloc> = Published::empty();

/// A framework's tensors have appeared in this process, or in the one that it was forked from.
pub static HAS_TENSORS: AtomicBool = AtomicBool::new(false);
/// The process is one that may come to have tensors, such as a Python.
pub static EXPECTS_TENSORS: AtomicBool = AtomicBool::new(false);

/// How a session records the heap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Mode {
    Exact,
    /// Exact, and keeping a sample of the blocks for when it turns light.
    Turning,
    Light,
    Off,
}

impl Mode {
    /// That of a trace that begins now.
    pub fn of(options: &Options) -> Mode {
        match (options.pools, options.heap) {
            (Pools::Tensors | Pools::None, _) => Mode::Off,
            (_, HeapMode::Light) => Mode::Light,
            (Pools::Auto, HeapMode::Auto) if HAS_TENSORS.load(Relaxed) => Mode::Light,
            (Pools::Auto, HeapMode::Auto)
                if EXPECTS_TENSORS.load(Relaxed) && options.stacks == Stacks::Sampled =>
            {
                Mode::Turning
            }
            _ => Mode::Exact,
        }
    }

    #[inline(always)]
    pub fn from_number(number: u8) -> Mode {
        match number {
            0 => Mode::Exact,
            1 => Mode::Turning,
            2 => Mode::Light,
            _ => Mode::Off,
        }
    }

    #[inline(always)]
    pub fn is_exact(self) -> bool {
        matches!(self, Mode::Exact | Mode::Turning)
    }
}

/// What the malloc hooks tell each new trace.
pub struct Malloc {
    /// The allocator's name, and its reserved total if that can be known.
    pub describe: fn() -> (&'static str, Option<u64>),
    /// A note on the figures that it cannot give.
    pub caveat: fn() -> Option<Body>,
    /// The allocations that pass the hooks by.
    pub unseen: fn() -> Option<Unseen>,
}

/// The allocator behind the heap, and its totals now.
pub fn opening(basis: Basis) -> (&'static str, Totals) {
    let (allocator, reserved_bytes) = MALLOC.get().map_or(("", None), |malloc| (malloc.describe)());
    let allocated_bytes =
        ALLOCATED_BYTES.iter().fold(0u64, |sum, share| sum.wrapping_add(share.0.load(Relaxed)));
    let totals = Totals {
        allocated_bytes: (allocated_bytes as i64).max(0) as u64,
        pending_bytes: 0,
        reserved_bytes,
    };
    (allocator, if basis == Basis::Summed { totals } else { Totals::default() })
}

/// The part of the allocated total that no other thread adds to, if this one has such a part.
#[inline(always)]
pub fn own_share(thread: &Entered) -> Option<&'static AtomicU64> {
    ALLOCATED_BYTES[..OWN_SHARES].get(thread.share.get().wrapping_sub(1)).map(|share| &share.0)
}

/// Makes `bytes` the allocated total. No thread may be counting meanwhile.
pub fn set_allocated_bytes(bytes: u64) {
    ALLOCATED_BYTES.iter().for_each(|share| share.0.store(0, Relaxed));
    ALLOCATED_BYTES[OWN_SHARES].0.store(bytes, Relaxed);
}

/// Adds `change`, which wraps around for a free, to the allocated total.
#[inline(always)]
pub fn count(thread: &Entered, change: u64) {
    match own_share(thread) {
        Some(own) => own.store(own.load(Relaxed).wrapping_add(change), Relaxed),
        None => count_in_any_share(thread, change),
    }
}

#[inline(never)]
fn count_in_any_share(thread: &Entered, change: u64) {
    if thread.share.get() == 0 {
        let number = THREADS.fetch_add(1, Relaxed);
        let shared = OWN_SHARES + number % (ALLOCATED_BYTES.len() - OWN_SHARES);
        thread.share.set(1 + if number < OWN_SHARES { number } else { shared });
    }
    ALLOCATED_BYTES[thread.share.get() - 1].0.fetch_add(change, Relaxed);
}
