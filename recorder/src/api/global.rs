//! The global allocator wrapper.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::PoolId;

use super::table;
use crate::sys::thread::Entered;
use crate::writer::heap::Block;
use crate::writer::heap_state::{IS_WRAPPED, RESERVE};
use crate::writer::{current, pools};

/// Wraps an allocator so that a recording holds its events, as the pool `heap`.
///
/// ```
/// use poolscope_recorder::Recorded;
///
/// #[global_allocator]
/// static ALLOCATOR: Recorded = Recorded::new(std::alloc::System);
/// # fn main() {}
/// ```
///
/// While nothing is recording, a call costs a few loads. Under `poolscope record`, an allocator that
/// uses malloc is left to the preload library, so that each allocation is recorded once; any other
/// gets the pool `rust-heap`, beside malloc's `heap`.
pub struct Recorded<A = System> {
    inner: A,
    role: AtomicU8,
}

const UNDECIDED: u8 = 0;
/// This copy of the recorder writes the trace, when there is one.
const WRITING: u8 = 1;
/// The preload library sees every call already.
const SILENT: u8 = 2;
/// The preload library writes the trace, and does not see these calls.
const FORWARDING: u8 = 3;

fn is_recorder_asking() -> bool {
    Entered::new().is_none()
}

impl<A> Recorded<A> {
    pub const fn new(inner: A) -> Recorded<A> {
        Recorded { inner, role: AtomicU8::new(UNDECIDED) }
    }

    pub const fn inner(&self) -> &A {
        &self.inner
    }
}

impl<A: GlobalAlloc> Recorded<A> {
    /// The pool to report to, if any.
    #[inline]
    fn pool(&self) -> Option<PoolId> {
        match self.role.load(Relaxed) {
            WRITING => (!current::is_off()).then_some(pools::HEAP),
            SILENT => None,
            FORWARDING => Some(pools::RUST_HEAP),
            _ => self.decide(),
        }
    }

    #[cold]
    fn decide(&self) -> Option<PoolId> {
        let role = if table::is_own() {
            IS_WRAPPED.store(true, Relaxed);
            // A recording that began before the first allocation has not heard of the heap.
            current::open_session().into_iter().for_each(|session| {
                let _thread = Entered::new();
                current::declare_heap(session);
            });
            WRITING
        } else if self.uses_malloc() {
            SILENT
        } else {
            FORWARDING
        };
        self.role.store(role, Relaxed);
        self.pool()
    }

    /// Tries one small block, which shows in the trace as the process's first.
    fn uses_malloc(&self) -> bool {
        let layout = Layout::new::<u64>();
        // SAFETY: the layout is not empty, and the block is freed with it.
        unsafe {
            let block = std::hint::black_box(self.inner.alloc(layout));
            let seen = (table::get().last_block)();
            if !block.is_null() {
                self.inner.dealloc(block, layout);
            }
            seen == block.addr()
        }
    }

    #[inline]
    fn allocate(&self, layout: Layout, call: impl FnOnce() -> *mut u8) -> *mut u8 {
        let pool = self.pool();
        let block = call();
        if block.is_null() && is_recorder_asking() {
            // SAFETY: the layout was good enough for `call`.
            return unsafe { RESERVE.alloc_zeroed(layout) };
        }
        if let Some(pool) = pool {
            (table::get().heap_event)(pool.0, false, block.addr() as u64, layout.size() as u64);
        }
        block
    }

    /// A `realloc` into or out of the reserve.
    ///
    /// # Safety
    /// As for `realloc`.
    #[cold]
    unsafe fn copy_to_new(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's promise makes the new layout valid, and both blocks hold what is copied.
        unsafe {
            let new = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, layout.size().min(new_size));
                self.dealloc(block, layout);
            }
            new
        }
    }
}

// SAFETY: each block goes back to where it came from: the inner allocator, or the reserve.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Recorded<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.allocate(layout, || unsafe { self.inner.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.allocate(layout, || unsafe { self.inner.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if RESERVE.pages.holds(block) {
            // SAFETY: the caller's promise.
            return unsafe { RESERVE.dealloc(block, layout) };
        }
        if let Some(pool) = self.pool() {
            (table::get().heap_event)(pool.0, true, block.addr() as u64, layout.size() as u64);
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        unsafe extern "C" fn trampoline(context: *mut c_void) -> u64 {
            // SAFETY: `context` is the reference made below, which outlives the call.
            unsafe { (*context.cast::<&mut dyn FnMut() -> u64>())() }
        }
        // SAFETY: the caller's promise. A refusal leaves the block as it was.
        let copied = || unsafe { self.copy_to_new(block, layout, new_size) };
        if RESERVE.pages.holds(block) {
            return copied();
        }
        let mut moved = std::ptr::null_mut();
        let mut call = || {
            // SAFETY: the caller's promise. Each path below calls this exactly once.
            moved = unsafe { self.inner.realloc(block, layout, new_size) };
            moved.addr() as u64
        };
        if let Some(pool) = self.pool() {
            let old = Block { address: block.addr() as u64, bytes: layout.size() as u64 };
            let mut call: &mut dyn FnMut() -> u64 = &mut call;
            // SAFETY: the context is what `trampoline` expects.
            unsafe {
                (table::get().heap_realloc)(
                    pool.0,
                    old,
                    new_size as u64,
                    trampoline,
                    (&raw mut call).cast(),
                )
            };
        } else {
            call();
        }
        if moved.is_null() && is_recorder_asking() { copied() } else { moved }
    }
}
