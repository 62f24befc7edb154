//! Heap events, for the malloc hooks and the global allocator wrapper alike.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use poolscope_schema::note::Basis;
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Flags, Kind, PoolId, Shape, Totals};

use super::session::HeldFree;
use super::{Session, current, pools};
use crate::sys::thread::Entered;
use crate::sys::{OwnHeap, Region};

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

/// A block, as its allocator knows it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
}

/// Declares the heap in a new session, before any thread can move its totals.
pub fn begin(session: &Session) {
    if IS_WRAPPED.load(Relaxed) {
        RESERVE.pages.prepare();
    }
    if session.records_heap.load(Relaxed) && (cfg!(feature = "preload") || IS_WRAPPED.load(Relaxed))
    {
        session.declare(pools::HEAP);
        #[cfg(feature = "preload")]
        crate::preload::remark_on_allocator(session);
    }
}

/// The allocator behind the heap, and its totals now.
pub fn opening(basis: Basis) -> (&'static str, Totals) {
    #[cfg(feature = "preload")]
    let (allocator, reserved_bytes) = crate::preload::describe_allocator();
    #[cfg(not(feature = "preload"))]
    let (allocator, reserved_bytes) = ("", None);
    let allocated_bytes =
        ALLOCATED_BYTES.iter().fold(0u64, |sum, share| sum.wrapping_add(share.0.load(Relaxed)));
    let totals = Totals {
        allocated_bytes: (allocated_bytes as i64).max(0) as u64,
        pending_bytes: 0,
        reserved_bytes,
    };
    (allocator, if basis == Basis::Summed { totals } else { Totals::default() })
}

/// One heap, while it is being recorded by a thread that is inside the recorder.
pub struct Heap<'a> {
    pub session: &'static Session,
    thread: &'a Entered,
    pool: PoolId,
}

impl<'a> Heap<'a> {
    #[inline(always)]
    pub fn new(thread: &'a Entered, pool: PoolId) -> Option<Heap<'a>> {
        let session =
            current::session(thread).filter(|session| session.records_heap.load(Relaxed))?;
        if pool != pools::HEAP {
            session.declare(pool);
        }
        Some(Heap { session, thread, pool })
    }

    #[inline(always)]
    fn count(&self, shape: &Shape) {
        if self.pool == pools::HEAP {
            match ALLOCATED_BYTES[..OWN_SHARES].get(self.thread.share.get().wrapping_sub(1)) {
                Some(Share(own)) => {
                    own.store(own.load(Relaxed).wrapping_add(shape.allocated_change()), Relaxed)
                }
                None => count_in_any_share(self.thread, shape.allocated_change()),
            }
        }
    }

    /// Call this after the block has been obtained.
    #[inline(always)]
    pub fn allocated(&self, block: Block, size_bytes: u64, flags: Flags) {
        let shape =
            Shape { flags, size_bytes, ..Shape::new(self.pool, Kind::Allocate, block.bytes) };
        self.count(&shape);
        self.session.heap_event(self.thread, shape, block.address);
    }

    /// Call this before the block is released.
    #[inline(always)]
    pub fn freeing(&self, block: Block) {
        let shape = Shape::new(self.pool, Kind::Free, block.bytes);
        self.count(&shape);
        self.session.heap_event(self.thread, shape, block.address);
    }

    #[cold]
    pub fn failed(&self, size_bytes: u64) {
        let shape = Shape::new(self.pool, Kind::Failed, size_bytes);
        self.session.declare(self.pool);
        // Only the preload library has a heap of its own to describe the limit with.
        let has_own_heap = cfg!(feature = "preload");
        let device_free_bytes =
            has_own_heap.then(|| self.session.room_under_limit(self.pool, size_bytes)).flatten();
        self.session
            .event(self.thread, RawEvent { shape, device_free_bytes, ..Default::default() });
    }

    /// Call this before a `realloc`, and [`Moving::finish`] after it.
    #[inline(always)]
    pub fn moving(&self, block: Block) -> Moving {
        let shape =
            Shape { flags: Flags::REALLOC, ..Shape::new(self.pool, Kind::Free, block.bytes) };
        Moving {
            session: self.session,
            held: self.session.hold_free(self.thread, shape, block.address),
            shape,
        }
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

/// A `realloc` in progress.
#[must_use]
pub struct Moving {
    session: &'static Session,
    held: HeldFree,
    shape: Shape,
}

impl Moving {
    /// Records the old block's free, unless the call failed and left it live.
    #[inline(always)]
    pub fn finish(self, thread: &Entered, succeeded: bool) -> Heap<'_> {
        let heap = Heap { session: self.session, thread, pool: self.shape.pool };
        self.session.settle_free(self.held, self.shape, succeeded);
        if succeeded {
            heap.count(&self.shape);
        }
        heap
    }
}
