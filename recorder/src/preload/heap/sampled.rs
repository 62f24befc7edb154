//! The calls of a light heap that the countdown or the filter did not pass over.

use std::ffi::c_void;

use poolscope_schema::Flags;

use super::allocator::Allocator;
use super::arenas;
use crate::sys::thread::Entered;
use crate::writer::heap::Block;
use crate::writer::light::{self, Light, Sample};
use crate::writer::pools::HEAP;

type Pointer = *mut c_void;

/// True if a resize with this result has ended the old block. With a size of zero, null means that
/// the block was freed. Otherwise it is still live.
#[inline(always)]
pub fn has_ended(new: Pointer, size: Option<usize>) -> bool {
    size.is_some_and(|size| !new.is_null() || size == 0)
}

/// Proof that this call belongs to a light heap.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    thread: &'a Entered,
    allocator: &'a Allocator,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(thread: &'a Entered, allocator: &'a Allocator) -> Option<Call<'a>> {
        (light::is_on() && allocator.knows_sizes).then_some(Call { thread, allocator })
    }

    /// # Safety
    /// `pointer` must be null after a failure, or a block that the allocator has just returned.
    #[inline(never)]
    pub unsafe fn obtained(self, pointer: Pointer, size: usize, flags: Flags) {
        let Some(heap) = Light::new(self.thread, HEAP) else { return };
        if pointer.is_null() {
            return heap.failed(size as u64);
        }
        // SAFETY: the caller's promise.
        let bytes = || unsafe { (self.allocator.usable_size)(pointer) } as u64;
        if let Some(block) = heap.allocated(pointer.addr() as u64, size as u64, flags, bytes) {
            arenas::was_obtained(heap.session, block);
        }
    }

    /// Call this before a block is released or resized.
    #[inline(never)]
    pub fn releasing(self, pointer: Pointer, flags: Flags) -> Option<Sample> {
        let (heap, address) = (Light::new(self.thread, HEAP)?, pointer.addr() as u64);
        arenas::is_going(heap.session, Block { address, bytes: 0 });
        heap.freeing(address, flags)
    }

    /// A block is drawn anew at each size, so its chance never depends on its past.
    ///
    /// # Safety
    /// As for [`reallocate`](super::record::reallocate).
    #[inline(always)]
    pub unsafe fn resize(
        self,
        old: Pointer,
        call: impl FnOnce(&Allocator) -> (Pointer, Option<usize>),
    ) -> Pointer {
        let may_be_sampled = light::may_hold(old.addr() as u64);
        let sample = may_be_sampled.then(|| self.releasing(old, Flags::REALLOC)).flatten();
        let (new, size) = call(self.allocator);
        let is_gone = has_ended(new, size);
        if let Some(sample) = sample.filter(|_| !is_gone) {
            self.stayed(old, sample);
        }
        let needs_look = |&size: &usize| match new.is_null() {
            true => size > 0,
            false => !light::passes_over(self.thread, size as u64),
        };
        if let Some(size) = size.filter(needs_look) {
            // SAFETY: `call` has just returned it.
            unsafe { self.obtained(new, size, Flags::REALLOC) };
        }
        new
    }

    #[cold]
    fn stayed(self, pointer: Pointer, sample: Sample) {
        let (Some(heap), address) = (Light::new(self.thread, HEAP), pointer.addr() as u64) else {
            return;
        };
        heap.add(address, sample, Flags::REALLOC);
        arenas::list(heap.session, Block { address, bytes: 0 });
    }
}
