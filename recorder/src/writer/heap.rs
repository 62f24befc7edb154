//! The events of an exact heap, for the malloc hooks and the global allocator wrapper alike.

use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::{Flags, Kind, PoolId, Shape};

pub use super::heap_state::Block;
use super::heap_state::Mode;
use super::light::{self, Light};
use super::session::{HeldFree, Session};
use super::{current, heap_state, pools};
use crate::sys::thread::Entered;

/// One heap, while it is being recorded by a thread that is inside the recorder.
pub struct Heap<'a> {
    pub session: &'static Session,
    thread: &'a Entered,
    pool: PoolId,
    /// It keeps a sample of its blocks, for when it turns light.
    is_turning: bool,
}

impl<'a> Heap<'a> {
    #[inline(always)]
    pub fn new(thread: &'a Entered, pool: PoolId) -> Option<Heap<'a>> {
        let session = current::session(thread)?;
        let mode = Some(session.heap_mode()).filter(|mode| mode.is_exact())?;
        if pool != pools::HEAP {
            session.declare(pool);
        }
        Some(Heap {
            session,
            thread,
            pool,
            is_turning: mode == Mode::Turning && pool == pools::HEAP,
        })
    }

    #[inline(always)]
    fn count(&self, shape: &Shape) {
        if self.pool == pools::HEAP {
            heap_state::count(self.thread, shape.allocated_change());
        }
    }

    /// Call this after the block has been obtained.
    #[inline(always)]
    pub fn allocated(&self, block: Block, size_bytes: u64, flags: Flags) {
        let shape =
            Shape { flags, size_bytes, ..Shape::new(self.pool, Kind::Allocate, block.bytes) };
        self.count(&shape);
        let stack = self.session.heap_event(self.thread, shape, block.address);
        if self.is_turning && (stack.is_some() || self.session.sampling.is_certain(size_bytes)) {
            light::keep_untold(self.session, self.thread, block, size_bytes, stack);
        }
    }

    /// Call this before the block is released.
    #[inline(always)]
    pub fn freeing(&self, block: Block) {
        if self.is_turning {
            light::drop_untold(self.thread, block.address);
        }
        let shape = Shape::new(self.pool, Kind::Free, block.bytes);
        self.count(&shape);
        self.session.heap_event(self.thread, shape, block.address);
    }

    #[cold]
    pub fn failed(&self, size_bytes: u64) {
        self.session.failure(self.thread, self.pool, size_bytes);
    }

    /// Call this before a `realloc`, and [`Moving::finish`] after it.
    #[inline(always)]
    pub fn moving(&self, block: Block) -> Moving {
        if self.is_turning {
            light::drop_untold(self.thread, block.address);
        }
        let shape =
            Shape { flags: Flags::REALLOC, ..Shape::new(self.pool, Kind::Free, block.bytes) };
        Moving {
            session: self.session,
            held: self.session.hold_free(self.thread, shape, block.address),
            shape,
            is_turning: self.is_turning,
        }
    }
}

/// A `realloc` in progress.
#[must_use]
pub struct Moving {
    session: &'static Session,
    held: HeldFree,
    shape: Shape,
    is_turning: bool,
}

impl Moving {
    /// Records the old block's free, unless the call failed and left it live.
    #[inline(always)]
    pub fn finish(self, thread: &Entered, succeeded: bool) -> Heap<'_> {
        let heap = Heap {
            session: self.session,
            thread,
            pool: self.shape.pool,
            is_turning: self.is_turning,
        };
        self.session.settle_free(self.held, self.shape, succeeded);
        if succeeded {
            heap.count(&self.shape);
        }
        heap
    }
}

/// Records a free in whichever way malloc's heap is being recorded.
pub fn freeing(thread: &Entered, block: Block) {
    if let Some(heap) = Heap::new(thread, pools::HEAP) {
        heap.freeing(block);
    } else if let Some(heap) = Light::new(thread, pools::HEAP) {
        heap.freeing(block.address, Flags::NONE);
    }
}

/// Keeps a block that has turned out to be a tensor out of the light heap, now or to come.
/// `heap_bytes` is 0 unless it is known to have come from malloc.
#[inline]
pub fn disown(session: &Session, thread: &Entered, address: u64, heap_bytes: u64) {
    let awaits_tensors = session.awaits_tensors.load(Relaxed);
    if awaits_tensors {
        heap_state::count(thread, heap_bytes.wrapping_neg());
    }
    if awaits_tensors || light::is_on() {
        light::drop_untold(thread, address);
    }
}
