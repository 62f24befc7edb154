//! Records a call of the real allocator, around the call itself.
//!
//! Each function takes that allocator as `real`, which is `None` while it is being looked up.
//! A call goes the first way that will do: a light heap passes over it, or it is recorded in the
//! thread's lane, or in full. Each way is a function of its own, so that it saves few registers.

use std::ffi::c_void;
use std::ptr;

use poolscope_schema::Flags;

use super::allocator::Allocator;
use super::glibc::{self, Chunk};
use super::sampled::{Call, has_ended};
use super::{arenas, bootstrap, in_lane, uses};
use crate::preload::lookout;
use crate::sys::thread::Entered;
use crate::writer::heap::{Block, Heap};
use crate::writer::lane::Lane;
use crate::writer::light;
use crate::writer::pools::HEAP;

type Pointer = *mut c_void;

pub const MALLOC_ALIGNMENT: usize = 16;

/// The heap, if this call is to be recorded.
#[inline(always)]
fn recorded_heap<'a>(thread: &'a Entered, allocator: &Allocator) -> Option<Heap<'a>> {
    let heap = Heap::new(Some(thread).filter(|_| allocator.knows_sizes)?, HEAP)?;
    if heap.session.tick() && allocator.is_glibc {
        glibc::look_at_all_arenas(heap.session);
    }
    if allocator.is_glibc {
        // SAFETY: whoever has used a lane is done with it before it records in full.
        unsafe { in_lane::open(thread, &heap) };
    }
    Some(heap)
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
    match chunk {
        Some(chunk) => chunk.was_obtained(heap.session),
        None => arenas::was_obtained(heap.session, block),
    }
    heap.allocated(block, size as u64, flags);
}

/// `call` returns a new block of the real allocator, or null. A null for no bytes or for a bad
/// alignment is not a lack of memory, and is not recorded.
#[inline(always)]
pub fn allocate(
    real: Option<&Allocator>,
    size: usize,
    alignment: usize,
    call: impl FnOnce(&Allocator) -> Pointer,
) -> Pointer {
    let flags = Flags::NONE.with(Flags::ALIGNED, alignment > MALLOC_ALIGNMENT);
    allocate_with(real, size, alignment, flags, call)
}

/// As [`allocate`], for a call whose event has these flags.
#[inline(always)]
pub fn allocate_with(
    real: Option<&Allocator>,
    size: usize,
    alignment: usize,
    flags: Flags,
    call: impl FnOnce(&Allocator) -> Pointer,
) -> Pointer {
    let Some(allocator) = real else { return bootstrap::allocate(size, alignment) };
    if !light::is_on() {
        if !flags.has(Flags::ALIGNED) {
            return allocate_in_lane(allocator, size, alignment, flags, call);
        }
    } else if let Some(thread) = Entered::new()
        && light::passes_over(&thread, size as u64)
    {
        let pointer = call(allocator);
        thread.last_block.set(pointer.addr());
        drop(thread);
        return match pointer.is_null() {
            true => record_in_full(allocator, pointer, size, alignment, flags),
            false => pointer,
        };
    }
    allocate_in_full(allocator, size, alignment, flags, call)
}

/// Records an allocation, or a failure, that has been made already.
#[inline(never)]
fn record_in_full(
    allocator: &Allocator,
    pointer: Pointer,
    size: usize,
    alignment: usize,
    flags: Flags,
) -> Pointer {
    allocate_in_full(allocator, size, alignment, flags, move |_| pointer)
}

#[inline(never)]
fn allocate_in_lane(
    allocator: &Allocator,
    size: usize,
    alignment: usize,
    flags: Flags,
    call: impl FnOnce(&Allocator) -> Pointer,
) -> Pointer {
    if let Some(thread) = Entered::new()
        && let Some(lane) = Lane::of(&thread)
    {
        let pointer = call(allocator);
        // SAFETY: `call` has just returned it, and only glibc's heap has lanes.
        if unsafe { in_lane::obtained(&thread, lane, pointer, size, flags) } {
            thread.last_block.set(pointer.addr());
            return pointer;
        }
        drop(thread);
        return record_in_full(allocator, pointer, size, alignment, flags);
    }
    allocate_in_full(allocator, size, alignment, flags, call)
}

#[inline(never)]
fn allocate_in_full(
    allocator: &Allocator,
    size: usize,
    alignment: usize,
    flags: Flags,
    call: impl FnOnce(&Allocator) -> Pointer,
) -> Pointer {
    lookout::look();
    let Some(thread) = Entered::new() else { return call(allocator) };
    let is_event =
        |pointer: Pointer| !pointer.is_null() || (size > 0 && alignment.is_power_of_two());
    let pointer;
    if let Some(heap) = recorded_heap(&thread, allocator) {
        pointer = call(allocator);
        if is_event(pointer) {
            if flags.has(Flags::ALIGNED) && alignment.is_power_of_two() {
                uses::aligned(heap.session, alignment as u64);
            }
            // SAFETY: `call` has just returned it.
            unsafe { record(&heap, allocator, pointer, size, flags) };
        }
    } else {
        pointer = call(allocator);
        if let Some(sampled) = Call::new(&thread, allocator).filter(|_| is_event(pointer)) {
            // SAFETY: as above.
            unsafe { sampled.obtained(pointer, size, flags) };
        }
    }
    thread.last_block.set(pointer.addr());
    pointer
}

pub fn out_of_memory() -> Pointer {
    // SAFETY: the location of `errno` is valid for this thread's life.
    unsafe { *libc::__errno_location() = libc::ENOMEM };
    ptr::null_mut()
}

/// `call` frees `pointer` in the real allocator.
///
/// # Safety
/// `pointer` must be null or a live block.
#[inline(always)]
pub unsafe fn release(real: Option<&Allocator>, pointer: Pointer, call: impl FnOnce(&Allocator)) {
    if pointer.is_null() || bootstrap::owns(pointer) {
        return;
    }
    let Some(allocator) = real else { return };
    if light::is_on() && !light::may_hold(pointer.addr() as u64) {
        // Other allocators call back into the hooks, such as that of `mmap`.
        return if allocator.is_glibc { call(allocator) } else { release_inside(allocator, call) };
    }
    // SAFETY: the caller's promise.
    unsafe { release_in_lane(allocator, pointer, call) }
}

/// # Safety
/// `pointer` must be a live block of `allocator`.
#[inline(never)]
unsafe fn release_in_lane(allocator: &Allocator, pointer: Pointer, call: impl FnOnce(&Allocator)) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(thread) = Entered::new()
            && let Some((lane, chunk, free)) = in_lane::releasing(&thread, pointer, Flags::NONE)
        {
            lane.settle(&thread, free, true);
            call(allocator);
            return chunk.is_gone(lane.session, true);
        }
        release_in_full(allocator, pointer, call)
    }
}

#[inline(never)]
fn release_inside(allocator: &Allocator, call: impl FnOnce(&Allocator)) {
    let _thread = Entered::new();
    call(allocator)
}

/// # Safety
/// `pointer` must be a live block of `allocator`.
#[inline(never)]
unsafe fn release_in_full(allocator: &Allocator, pointer: Pointer, call: impl FnOnce(&Allocator)) {
    let Some(thread) = Entered::new() else { return call(allocator) };
    let heap = recorded_heap(&thread, allocator);
    // SAFETY: the caller's promise. The block is inspected while it is still live.
    unsafe {
        let Some(heap) = heap else {
            if let Some(sampled) = Call::new(&thread, allocator) {
                sampled.releasing(pointer, Flags::NONE);
            }
            return call(allocator);
        };
        let (block, chunk) = inspect(allocator, pointer);
        // The free is numbered first. Once the block is released, another thread may be handed
        // the same address and record it.
        heap.freeing(block);
        if chunk.is_none() {
            arenas::is_going(heap.session, block);
        }
        call(allocator);
        if let Some(chunk) = chunk {
            chunk.was_released(heap.session);
        }
    }
}

/// `call` resizes `old`, and returns what `realloc` would, with the size that was asked for, or
/// with none if it left the block as it was.
///
/// # Safety
/// `old` must be a live block of the real allocator.
#[inline(always)]
pub unsafe fn reallocate(
    real: Option<&Allocator>,
    old: Pointer,
    call: impl FnOnce(&Allocator) -> (Pointer, Option<usize>),
) -> Pointer {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(allocator) = real else { return out_of_memory() };
        let Some(thread) = Entered::new() else { return call(allocator).0 };
        match Call::new(&thread, allocator) {
            Some(sampled) => sampled.resize(old, call),
            None => reallocate_in_lane(thread, allocator, old, call),
        }
    }
}

/// # Safety
/// As for [`reallocate`].
#[inline(never)]
unsafe fn reallocate_in_lane(
    thread: Entered,
    allocator: &Allocator,
    old: Pointer,
    call: impl FnOnce(&Allocator) -> (Pointer, Option<usize>),
) -> Pointer {
    // SAFETY: the old block is inspected before the call, and the new one after.
    unsafe {
        let Some((lane, chunk, free)) = in_lane::releasing(&thread, old, Flags::REALLOC) else {
            return reallocate_in_full(&thread, allocator, old, call);
        };
        let (new, size) = call(allocator);
        let is_gone = has_ended(new, size);
        lane.settle(&thread, free, is_gone);
        if is_gone {
            chunk.is_gone(lane.session, new.is_null());
        }
        let Some(size) = size.filter(|&size| !new.is_null() || size > 0) else { return new };
        let record = |lane| in_lane::obtained(&thread, lane, new, size, Flags::REALLOC);
        if Lane::of(&thread).is_some_and(record) {
            return new;
        }
        drop(thread);
        record_in_full(allocator, new, size, MALLOC_ALIGNMENT, Flags::REALLOC)
    }
}

/// # Safety
/// As for [`reallocate`].
#[inline(never)]
unsafe fn reallocate_in_full(
    thread: &Entered,
    allocator: &Allocator,
    old: Pointer,
    call: impl FnOnce(&Allocator) -> (Pointer, Option<usize>),
) -> Pointer {
    // SAFETY: the old block is inspected before the call, and the new one after.
    unsafe {
        let Some(heap) = recorded_heap(thread, allocator) else {
            // This call may have opened the session, and with it a light heap.
            return match Call::new(thread, allocator) {
                Some(sampled) => sampled.resize(old, call),
                None => call(allocator).0,
            };
        };
        let (block, chunk) = inspect(allocator, old);
        let moving = heap.moving(block);
        let was_listed = chunk.is_none() && arenas::is_going(heap.session, block);
        let (new, size) = call(allocator);
        let is_gone = has_ended(new, size);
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
        // The block may have stayed in its arena.
        if was_listed && !(is_gone && new.is_null()) {
            arenas::list(heap.session, inspect(allocator, if is_gone { new } else { old }).0);
        }
        new
    }
}
