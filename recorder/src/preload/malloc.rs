//! The malloc family. Each function calls the real one, and records what it did.
//!
//! The functions have the contracts of their C namesakes, which is what each `unsafe` block here
//! relies on when it passes its arguments on.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};
use std::ptr;

use poolscope_schema::Flags;

use super::bootstrap;
use super::glibc::{self, Chunk};
use super::next::{self, Allocator};
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::heap::{Block, Heap};
use crate::writer::pools::HEAP;

type Pointer = *mut c_void;

pub const MALLOC_ALIGNMENT: usize = 16;

/// The real allocator, and the heap if this call is to be recorded.
#[inline(always)]
fn enter(thread: &Option<Entered>) -> Option<(&'static Allocator, Option<Heap<'_>>)> {
    let Some(thread) = thread else { return Some((next::resolved()?, None)) };
    let allocator = next::allocator(thread)?;
    let heap = if allocator.knows_sizes { Heap::new(thread, HEAP) } else { None };
    if let Some(heap) = &heap
        && heap.session.tick()
        && allocator.is_glibc
    {
        glibc::look_at_all_arenas(heap.session);
    }
    Some((allocator, heap))
}

/// # Safety
/// `pointer` must be a live block of `allocator`.
#[inline(always)]
unsafe fn inspect(allocator: &Allocator, pointer: Pointer) -> (Block, Option<Chunk>) {
    // SAFETY: the caller's promise.
    let (bytes, chunk) = unsafe {
        if allocator.is_glibc {
            let chunk = Chunk::of(pointer);
            (chunk.usable_bytes, Some(chunk))
        } else {
            ((allocator.usable_size)(pointer) as u64, None)
        }
    };
    (Block { address: pointer.addr() as u64, bytes }, chunk)
}

/// # Safety
/// `pointer` must be null, or a block that `allocator` has just returned.
#[inline(always)]
unsafe fn record(heap: &Heap, allocator: &Allocator, pointer: Pointer, size: usize, flags: Flags) {
    if pointer.is_null() {
        return heap.failed(size as u64);
    }
    // SAFETY: the caller's promise.
    let (block, chunk) = unsafe { inspect(allocator, pointer) };
    if let Some(chunk) = chunk {
        chunk.was_obtained(heap.session);
    }
    heap.allocated(block, size as u64, flags);
}

/// `call` returns a new block of the real allocator, or null. A null for no bytes or for a bad
/// alignment is not a lack of memory, and is not recorded.
#[inline(always)]
pub fn allocate(
    size: usize,
    alignment: usize,
    call: impl FnOnce(&Allocator) -> Pointer,
) -> Pointer {
    let thread = Entered::new();
    let Some((allocator, heap)) = enter(&thread) else {
        return bootstrap::allocate(size, alignment);
    };
    let pointer = call(allocator);
    if let Some(heap) =
        heap.filter(|_| !pointer.is_null() || (size > 0 && alignment.is_power_of_two()))
    {
        // SAFETY: `call` has just returned it.
        unsafe { record(&heap, allocator, pointer, size, Flags::NONE) };
    }
    if let Some(thread) = &thread {
        thread.last_block.set(pointer.addr());
    }
    pointer
}

fn out_of_memory() -> Pointer {
    // SAFETY: the location of `errno` is valid for this thread's life.
    unsafe { *libc::__errno_location() = libc::ENOMEM };
    ptr::null_mut()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc(size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(size, MALLOC_ALIGNMENT, |real| unsafe { (real.malloc)(size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn calloc(count: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(count.saturating_mul(size), MALLOC_ALIGNMENT, |real| unsafe {
        (real.calloc)(count, size)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aligned_alloc(alignment: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(size, alignment, |real| unsafe { (real.aligned_alloc)(alignment, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn memalign(alignment: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(size, alignment, |real| unsafe { (real.memalign)(alignment, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(out: *mut Pointer, alignment: usize, size: usize) -> c_int {
    let mut code = None;
    let is_valid = alignment.is_multiple_of(size_of::<Pointer>());
    let pointer = allocate(size, if is_valid { alignment } else { 0 }, |real| {
        let mut pointer = ptr::null_mut();
        // SAFETY: `pointer` is writable.
        code = Some(unsafe { (real.posix_memalign)(&mut pointer, alignment, size) });
        pointer
    });
    let code = code.unwrap_or(if pointer.is_null() { libc::ENOMEM } else { 0 });
    if code == 0 {
        // SAFETY: see the module.
        unsafe { *out = pointer };
    }
    code
}

// These two go through `memalign`, because some allocators leave them out, and libc's would then
// make blocks that the next `free` does not know.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn valloc(size: usize) -> Pointer {
    let page = sys::page_bytes() as usize;
    // SAFETY: a page is a valid alignment.
    allocate(size, page, |real| unsafe { (real.memalign)(page, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pvalloc(size: usize) -> Pointer {
    let page = sys::page_bytes() as usize;
    // SAFETY: a page is a valid alignment.
    let call = |real: &Allocator, whole_pages| unsafe { (real.memalign)(page, whole_pages) };
    allocate(size, page, |real| {
        size.checked_next_multiple_of(page).map_or_else(out_of_memory, |size| call(real, size))
    })
}

/// `call` frees `pointer` in the real allocator.
#[inline(always)]
pub unsafe fn release(pointer: Pointer, call: impl FnOnce(&Allocator)) {
    if pointer.is_null() || bootstrap::owns(pointer) {
        return;
    }
    let thread = Entered::new();
    let Some((allocator, heap)) = enter(&thread) else { return };
    // SAFETY: see the module. The block is inspected while it is still live.
    unsafe {
        let Some(heap) = heap else { return call(allocator) };
        let (block, chunk) = inspect(allocator, pointer);
        // The free is numbered first. Once the block is released, another thread may be handed
        // the same address and record it.
        heap.freeing(block);
        call(allocator);
        if let Some(chunk) = chunk {
            chunk.was_released(heap.session);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(pointer: Pointer) {
    // SAFETY: see the module.
    unsafe { release(pointer, |real| (real.free)(pointer)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cfree(pointer: Pointer) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_sized(pointer: Pointer, _size: usize) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_aligned_sized(pointer: Pointer, _alignment: usize, _size: usize) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

/// `call` resizes `old`, and returns what `realloc` would, with the size that was asked for, or
/// with none if it left the block as it was.
///
/// # Safety
/// `old` must be a live block of the real allocator.
#[inline(always)]
pub unsafe fn reallocate(
    old: Pointer,
    call: impl FnOnce(&Allocator) -> (Pointer, Option<usize>),
) -> Pointer {
    // SAFETY: the old block is inspected before the call, and the new one after.
    unsafe {
        let thread = Entered::new();
        let Some((allocator, heap)) = enter(&thread) else { return out_of_memory() };
        let Some((heap, thread)) = heap.zip(thread.as_ref()) else {
            return call(allocator).0;
        };
        let (block, chunk) = inspect(allocator, old);
        let moving = heap.moving(block);
        let (new, size) = call(allocator);
        // With a size of zero, null means that the block was freed. Otherwise it is still live.
        let is_gone = size.is_some_and(|size| !new.is_null() || size == 0);
        let heap = moving.finish(thread, is_gone);
        if let Some(chunk) = chunk.filter(|_| is_gone) {
            if new.is_null() {
                chunk.was_released(heap.session)
            } else {
                chunk.was_moved(heap.session)
            }
        }
        if let Some(size) = size.filter(|&size| !new.is_null() || size > 0) {
            record(&heap, allocator, new, size, Flags::REALLOC);
        }
        new
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(old: Pointer, size: usize) -> Pointer {
    // SAFETY: see the module.
    unsafe {
        if old.is_null() || bootstrap::owns(old) {
            let new =
                allocate(size, MALLOC_ALIGNMENT, |real| (real.realloc)(ptr::null_mut(), size));
            if !old.is_null() && !new.is_null() {
                ptr::copy_nonoverlapping(
                    old.cast::<u8>(),
                    new.cast(),
                    size.min(bootstrap::size_of(old)),
                );
            }
            return new;
        }
        reallocate(old, |real| ((real.realloc)(old, size), Some(size)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(old: Pointer, count: usize, size: usize) -> Pointer {
    match count.checked_mul(size) {
        // SAFETY: see the module.
        Some(bytes) => unsafe { realloc(old, bytes) },
        None => allocate(usize::MAX, MALLOC_ALIGNMENT, |_| out_of_memory()),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(pointer: Pointer) -> usize {
    // SAFETY: see the module.
    unsafe {
        match next::resolved() {
            _ if bootstrap::owns(pointer) => bootstrap::size_of(pointer),
            Some(real) => (real.usable_size)(pointer),
            None => 0,
        }
    }
}
