//! The usual calls of an exact heap of glibc's, recorded in the thread's [`Lane`].

use std::ffi::c_void;

use poolscope_schema::Flags;

use super::glibc::PlainChunk;
use crate::sys::thread::Entered;
use crate::writer::heap::{Block, Heap};
use crate::writer::lane::{Lane, NumberedFree};
use crate::writer::{Session, current};

type Pointer = *mut c_void;

/// Opens a lane unless the thread has one. The heap must be glibc's.
///
/// # Safety
/// No lane may be in use on this thread.
#[inline(always)]
pub unsafe fn open(thread: &Entered, heap: &Heap) {
    let is_own = |session: &Session| std::ptr::eq(session, heap.session);
    if Lane::of(thread).is_none() {
        // SAFETY: the caller's promise.
        unsafe { Lane::open(thread, heap.session, || current::open_session().is_some_and(is_own)) };
    }
}

/// False if the allocation still has to be recorded.
///
/// # Safety
/// `pointer` must be null, or a block that glibc has just returned.
#[inline(always)]
pub unsafe fn obtained(
    thread: &Entered,
    lane: &Lane,
    pointer: Pointer,
    size: usize,
    flags: Flags,
) -> bool {
    // SAFETY: the caller's promise.
    let chunk = (!pointer.is_null()).then(|| unsafe { PlainChunk::of(pointer) }).flatten();
    chunk.filter(|chunk| chunk.has_settled_arena()).is_some_and(|chunk| {
        let block = Block { address: pointer.addr() as u64, bytes: chunk.usable_bytes };
        lane.allocated(thread, block, size as u64, flags)
    })
}

/// Numbers the free of a block, if that can be done in a lane. Once the block is released, another
/// thread may be handed the same address and record it.
///
/// # Safety
/// `pointer` must be a live block.
#[inline(always)]
pub unsafe fn releasing(
    thread: &Entered,
    pointer: Pointer,
    flags: Flags,
) -> Option<(&Lane, PlainChunk, NumberedFree)> {
    let lane = Lane::of(thread)?;
    // SAFETY: the caller's promise, and only glibc's heap has lanes.
    let chunk = unsafe { PlainChunk::of(pointer) }?;
    let block = Block { address: pointer.addr() as u64, bytes: chunk.usable_bytes };
    Some((lane, chunk, lane.freeing(block, flags)?))
}
