//! The recorder's own heap. Its blocks among the program's would change the fragmentation that is
//! being recorded, and a refusal when the program's heap is full would abort the program.
//!
//! Nothing here waits for a lock. A forked child may have inherited one that is held, and a signal
//! handler may have interrupted its holder, so a caller takes whichever shelf is not in use.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

/// Blocks up to this size are a power of two, and are kept for reuse. Larger ones are unmapped.
const LARGEST_KEPT_BYTES: usize = 64 << 10;
const CLASSES: usize = LARGEST_KEPT_BYTES.ilog2() as usize + 1;
const SLAB_BYTES: usize = 2 * LARGEST_KEPT_BYTES;
/// What every mapping is aligned to.
const PAGE_BYTES: usize = 4096;
const SHELVES: usize = 16;
const RESERVE_BYTES: usize = 2 << 20;

/// Unless it `MAPS`, it has only its reserve, so that its blocks can be told by their addresses.
pub struct OwnHeap<const MAPS: bool> {
    shelves: [Mutex<Shelf>; SHELVES],
    /// For when the kernel refuses, as it does under `ulimit -v` just as the program fails.
    reserve: Reserve,
    reserve_used: AtomicUsize,
}

#[repr(align(4096))]
struct Reserve(UnsafeCell<[u8; RESERVE_BYTES]>);

// SAFETY: `OwnHeap::pages` hands each byte out once.
unsafe impl Sync for Reserve {}

struct Shelf {
    /// For each size, the first free block or 0. Each holds the address of the next.
    free: [usize; CLASSES],
    /// What is left of the latest slab.
    unused: Range<usize>,
}

impl Shelf {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let first = &mut self.free[bytes.ilog2() as usize];
        // SAFETY: `put` wrote this word, and the block has been nobody's since.
        let next = |block| unsafe { ptr::with_exposed_provenance::<usize>(block).read() };
        (*first != 0).then(|| std::mem::replace(first, next(*first)))
    }

    /// # Safety
    /// `block` must be this heap's, of `bytes`, and no longer in use.
    unsafe fn put(&mut self, block: *mut u8, bytes: usize) {
        let first = &mut self.free[bytes.ilog2() as usize];
        // SAFETY: every block is large and aligned enough for a word.
        unsafe { block.cast::<usize>().write(*first) };
        *first = block.expose_provenance();
    }

    fn cut(&mut self, bytes: usize, new_slab: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let mut start = self.unused.start.next_multiple_of(bytes.min(PAGE_BYTES));
        if start + bytes > self.unused.end {
            start = new_slab()?;
            self.unused.end = start + SLAB_BYTES;
        }
        self.unused.start = start + bytes;
        Some(start)
    }
}

/// The size of the block for `layout`, if it is one that is kept.
fn kept_bytes(layout: Layout) -> Option<usize> {
    let bytes = layout.size().max(layout.align()).max(size_of::<usize>());
    (bytes <= LARGEST_KEPT_BYTES).then(|| bytes.next_power_of_two())
}

impl<const MAPS: bool> OwnHeap<MAPS> {
    pub const fn new() -> Self {
        OwnHeap {
            shelves: [const { Mutex::new(Shelf { free: [0; _], unused: 0..0 }) }; _],
            reserve: Reserve(UnsafeCell::new([0; _])),
            reserve_used: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn is_in_reserve(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.reserve.0.get().addr()) < RESERVE_BYTES
    }

    fn idle_shelves(&self) -> impl Iterator<Item = MutexGuard<'_, Shelf>> {
        self.shelves.iter().filter_map(|shelf| shelf.try_lock().ok())
    }

    fn pages(&self, bytes: usize) -> Option<usize> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let map = || unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0) };
        match if MAPS { super::unnoticed(map) } else { libc::MAP_FAILED } {
            libc::MAP_FAILED => {
                let after = |used: usize| {
                    let end = used.checked_add(bytes).filter(|&end| end <= RESERVE_BYTES)?;
                    Some(end.next_multiple_of(PAGE_BYTES))
                };
                let offset = self.reserve_used.fetch_update(Relaxed, Relaxed, after).ok()?;
                Some(self.reserve.0.get().expose_provenance() + offset)
            }
            start => Some(start.expose_provenance()),
        }
    }

    fn kept_block(&self, bytes: usize) -> Option<usize> {
        // Looking on every shelf first keeps free blocks from piling up on one.
        let reused = self.idle_shelves().find_map(|mut shelf| shelf.take(bytes));
        reused.or_else(|| match self.idle_shelves().next() {
            Some(mut shelf) => shelf.cut(bytes, || self.pages(SLAB_BYTES)),
            None => self.pages(bytes),
        })
    }
}

// SAFETY: a block is at least as large as its layout, is aligned to its own size or to a page, and
// is on no shelf while it is in use.
unsafe impl<const MAPS: bool> GlobalAlloc for OwnHeap<MAPS> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = match kept_bytes(layout) {
            _ if layout.align() > PAGE_BYTES => None,
            Some(bytes) => self.kept_block(bytes),
            None => self.pages(layout.size()),
        };
        ptr::with_exposed_provenance_mut(block.unwrap_or(0))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some(bytes) = kept_bytes(layout) {
            // With every shelf in use, the block is lost.
            if let Some(mut shelf) = self.idle_shelves().next() {
                // SAFETY: `alloc` returned it for this layout.
                unsafe { shelf.put(block, bytes) };
            }
        } else if !self.is_in_reserve(block) {
            // SAFETY: `alloc` mapped exactly this.
            unsafe { libc::munmap(block.cast(), layout.size()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mix;

    /// Replaces 64 blocks over and over, each filled with its own byte. Returns the kept ones' addresses.
    fn churn(heap: &OwnHeap<true>, seed: u64, rounds: u64) -> std::collections::HashSet<usize> {
        let (mut live, mut seen) = ([None::<(*mut u8, Layout, u8)>; 64], Vec::new());
        for random in (0..rounds).map(|round| mix(mix(seed << 32 | round)) as usize) {
            let size = 1 + (random >> 24) % (1 << ((random >> 8) % 19));
            let layout = Layout::from_size_align(size, 1 << ((random >> 16) % 13)).unwrap();
            // SAFETY: each block is used within its layout, and freed once.
            unsafe {
                let (block, fill) = (heap.alloc(layout), (random >> 56) as u8);
                assert!(!block.is_null() && block.addr().is_multiple_of(layout.align()));
                block.write_bytes(fill, size);
                seen.extend(kept_bytes(layout).map(|_| block.addr()));
                if let Some((old, layout, fill)) = live[random % 64].replace((block, layout, fill))
                {
                    assert!(
                        std::slice::from_raw_parts(old, layout.size()) == vec![fill; layout.size()]
                    );
                    heap.dealloc(old, layout);
                }
            }
        }
        seen.into_iter().collect()
    }

    #[test]
    fn threads_blocks_never_overlap() {
        static HEAP: OwnHeap<true> = OwnHeap::new();
        let threads = [1, 2, 3, 4].map(|seed| std::thread::spawn(move || churn(&HEAP, seed, 5000)));
        threads.into_iter().for_each(|thread| drop(thread.join().unwrap()));
    }

    #[test]
    fn freed_blocks_are_reused() {
        static HEAP: OwnHeap<true> = OwnHeap::new();
        assert!(churn(&HEAP, 5, 10_000).len() < 300);
    }

    #[test]
    fn locks_that_stay_held_stop_nothing() {
        static HEAP: OwnHeap<true> = OwnHeap::new();
        for shelf in &HEAP.shelves {
            std::mem::forget(shelf.lock());
            churn(&HEAP, 6, 200);
        }
    }
}
