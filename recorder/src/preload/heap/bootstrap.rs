//! Serves the allocations that the loader makes while the real allocator is being looked up.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const BYTES: usize = 64 << 10;
/// Each block has its size in front of it.
const HEADER_BYTES: usize = 16;

#[repr(align(16))]
struct Arena(UnsafeCell<[u8; BYTES]>);

// SAFETY: `allocate` hands each byte out once.
unsafe impl Sync for Arena {}

static ARENA: Arena = Arena(UnsafeCell::new([0; BYTES]));
static USED: AtomicUsize = AtomicUsize::new(0);

/// A zeroed block that is never reused, or null.
pub fn allocate(bytes: usize, alignment: usize) -> *mut c_void {
    let alignment = alignment.max(HEADER_BYTES);
    let needed = bytes.saturating_add(alignment).saturating_add(HEADER_BYTES);
    let taken = USED.fetch_update(Relaxed, Relaxed, |used| {
        used.checked_add(needed).filter(|&end| end <= BYTES)
    });
    let (Ok(offset), true) = (taken, alignment.is_power_of_two()) else {
        return std::ptr::null_mut();
    };
    let start = ARENA.0.get().cast::<u8>().wrapping_add(offset + HEADER_BYTES);
    let block = start.map_addr(|address| address.next_multiple_of(alignment));
    // SAFETY: the header and the block lie within the `needed` bytes that were just taken.
    unsafe { block.cast::<usize>().sub(1).write(bytes) };
    block.cast()
}

#[inline(always)]
pub fn owns(block: *mut c_void) -> bool {
    block.addr().wrapping_sub(ARENA.0.get().addr()) < BYTES
}

/// # Safety
/// `block` must have come from [`allocate`].
pub unsafe fn size_of(block: *mut c_void) -> usize {
    // SAFETY: `allocate` wrote the header.
    unsafe { block.cast::<usize>().sub(1).read() }
}
