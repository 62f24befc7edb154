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

use super::errno::preserving_errno;
use super::mapping::Mapping;
use super::own_pages::{OWN_ACCESS, map_directly, unmap_directly};
use super::published::Published;
use super::sandbox::{Need, allows};

/// Blocks up to this size are cut from slabs.
const LARGEST_CUT_BYTES: usize = 64 << 10;
const SLAB_BYTES: usize = 2 * LARGEST_CUT_BYTES;
/// What every mapping is aligned to.
const PAGE_BYTES: usize = 4096;
const SHELVES: usize = 16;

pub struct OwnHeap<P> {
    shelves: [Mutex<Shelf>; SHELVES],
    pub pages: P,
}

/// Where a heap's memory comes from.
///
/// # Safety
/// What `take` returns must be aligned to a page, and nobody else's.
pub unsafe trait Pages {
    /// Blocks up to this size are a power of two, and are kept for reuse. Larger ones are given back.
    const LARGEST_KEPT_BYTES: usize;

    fn take(&self, bytes: usize) -> Option<usize>;

    /// # Safety
    /// `take` must have returned this for `bytes`, and it must no longer be in use.
    unsafe fn give_back(&self, _start: *mut u8, _bytes: usize) {}
}

/// The offset of `bytes` more in a reserve of `room` bytes.
fn advance(used: &AtomicUsize, bytes: usize, room: usize) -> Option<usize> {
    let after = |used: usize| {
        let end = used.checked_add(bytes).filter(|&end| end <= room)?;
        Some(end.next_multiple_of(PAGE_BYTES))
    };
    used.fetch_update(Relaxed, Relaxed, after).ok()
}

/// New mappings, and a reserve for when the kernel refuses, as it does under `ulimit -v` just as the
/// program fails.
#[repr(C, align(4096))]
pub struct Kernel {
    reserve: UnsafeCell<[u8; Kernel::RESERVE_BYTES]>,
    used: AtomicUsize,
}

// SAFETY: `take` hands each byte out once.
unsafe impl Sync for Kernel {}

impl Kernel {
    const RESERVE_BYTES: usize = 2 << 20;

    pub const fn new() -> Kernel {
        Kernel { reserve: UnsafeCell::new([0; _]), used: AtomicUsize::new(0) }
    }
}

// SAFETY: mappings are aligned, and so are the reserve and each offset into it.
unsafe impl Pages for Kernel {
    const LARGEST_KEPT_BYTES: usize = LARGEST_CUT_BYTES;

    fn take(&self, bytes: usize) -> Option<usize> {
        let (access, flags) = (OWN_ACCESS, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let map = || unsafe { map_directly(ptr::null_mut(), bytes, access, flags, -1, 0) };
        let mapped = if allows(Need::OwnMemory) { preserving_errno(map) } else { libc::MAP_FAILED };
        Some(match mapped {
            libc::MAP_FAILED => {
                let offset = advance(&self.used, bytes, Kernel::RESERVE_BYTES)?;
                self.reserve.get().expose_provenance() + offset
            }
            start => start.expose_provenance(),
        })
    }

    unsafe fn give_back(&self, start: *mut u8, bytes: usize) {
        let is_mapped =
            start.addr().wrapping_sub(self.reserve.get().addr()) >= Kernel::RESERVE_BYTES;
        if is_mapped && allows(Need::OwnMemory) {
            // SAFETY: `take` mapped exactly this.
            unsafe { unmap_directly(start.cast(), bytes) };
        }
    }
}

/// One mapping, made beforehand, so that its blocks can be told by their addresses.
pub struct Region {
    mapping: Published<Mapping>,
    used: AtomicUsize,
}

impl Region {
    /// Enough for a sealer. It costs memory only as it is used.
    const BYTES: usize = 64 << 20;

    pub const fn new() -> Region {
        Region { mapping: Published::empty(), used: AtomicUsize::new(0) }
    }

    pub fn prepare(&self) {
        if self.mapping.get().is_none()
            && let Ok(mapping) = Mapping::private(Region::BYTES / 8)
        {
            self.mapping.publish(mapping.leak());
        }
    }

    #[inline]
    fn start(&self) -> Option<usize> {
        self.mapping.get().map(|mapping| mapping.words().as_ptr().expose_provenance())
    }

    #[inline]
    pub fn holds(&self, block: *mut u8) -> bool {
        self.start().is_some_and(|start| block.addr().wrapping_sub(start) < Region::BYTES)
    }
}

// SAFETY: the mapping is aligned and never dropped, and each offset into it is aligned.
unsafe impl Pages for Region {
    const LARGEST_KEPT_BYTES: usize = Region::BYTES;

    fn take(&self, bytes: usize) -> Option<usize> {
        Some(self.start()? + advance(&self.used, bytes, Region::BYTES)?)
    }
}

struct Shelf {
    /// For each size, the first free block or 0. Each holds the address of the next.
    free: [usize; Region::BYTES.ilog2() as usize + 1],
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

impl<P: Pages> OwnHeap<P> {
    pub const fn new(pages: P) -> Self {
        OwnHeap { shelves: [const { Mutex::new(Shelf { free: [0; _], unused: 0..0 }) }; _], pages }
    }

    /// The size of the block for `layout`, if it is one that is kept.
    fn kept_bytes(&self, layout: Layout) -> Option<usize> {
        let bytes = layout.size().max(layout.align()).max(size_of::<usize>());
        (bytes <= P::LARGEST_KEPT_BYTES).then(|| bytes.next_power_of_two())
    }

    fn idle_shelves(&self) -> impl Iterator<Item = MutexGuard<'_, Shelf>> {
        self.shelves.iter().filter_map(|shelf| shelf.try_lock().ok())
    }

    fn kept_block(&self, bytes: usize) -> Option<usize> {
        // Looking on every shelf first keeps free blocks from piling up on one.
        let reused = self.idle_shelves().find_map(|mut shelf| shelf.take(bytes));
        reused.or_else(|| match self.idle_shelves().next().filter(|_| bytes <= LARGEST_CUT_BYTES) {
            Some(mut shelf) => shelf.cut(bytes, || self.pages.take(SLAB_BYTES)),
            None => self.pages.take(bytes),
        })
    }
}

// SAFETY: a block is at least as large as its layout, is aligned to its own size or to a page, and
// is on no shelf while it is in use.
unsafe impl<P: Pages> GlobalAlloc for OwnHeap<P> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = match self.kept_bytes(layout) {
            _ if layout.align() > PAGE_BYTES => None,
            Some(bytes) => self.kept_block(bytes),
            None => self.pages.take(layout.size()),
        };
        ptr::with_exposed_provenance_mut(block.unwrap_or(0))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` returned it for this layout.
        unsafe {
            match self.kept_bytes(layout) {
                // With every shelf in use, the block is lost.
                Some(bytes) => {
                    self.idle_shelves().take(1).for_each(|mut shelf| shelf.put(block, bytes))
                }
                None => self.pages.give_back(block, layout.size()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::random::mix;

    /// Replaces 64 blocks over and over, each filled with its own byte. Returns the kept ones' addresses.
    fn churn(
        heap: &OwnHeap<impl Pages>,
        seed: u64,
        rounds: u64,
    ) -> std::collections::HashSet<usize> {
        let (mut live, mut seen) = ([None::<(*mut u8, Layout, u8)>; 64], Vec::new());
        for random in (0..rounds).map(|round| mix(mix(seed << 32 | round)) as usize) {
            let size = 1 + (random >> 24) % (1 << ((random >> 8) % 19));
            let layout = Layout::from_size_align(size, 1 << ((random >> 16) % 13)).unwrap();
            // SAFETY: each block is used within its layout, and freed once.
            unsafe {
                let (block, fill) = (heap.alloc(layout), (random >> 56) as u8);
                assert!(!block.is_null() && block.addr().is_multiple_of(layout.align()));
                block.write_bytes(fill, size);
                seen.extend(heap.kept_bytes(layout).map(|_| block.addr()));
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
        static HEAP: OwnHeap<Kernel> = OwnHeap::new(Kernel::new());
        let threads = [1, 2, 3, 4].map(|seed| std::thread::spawn(move || churn(&HEAP, seed, 5000)));
        threads.into_iter().for_each(|thread| drop(thread.join().unwrap()));
    }

    #[test]
    fn freed_blocks_are_reused() {
        static HEAP: OwnHeap<Kernel> = OwnHeap::new(Kernel::new());
        assert!(churn(&HEAP, 5, 10_000).len() < 300);
    }

    #[test]
    fn a_region_serves_far_more_than_its_size_over_time() {
        static HEAP: OwnHeap<Region> = OwnHeap::new(Region::new());
        HEAP.pages.prepare();
        let blocks = churn(&HEAP, 7, 10_000);
        assert!(
            blocks.into_iter().all(|block| HEAP.pages.holds(ptr::without_provenance_mut(block)))
        );
    }

    #[test]
    fn locks_that_stay_held_stop_nothing() {
        static HEAP: OwnHeap<Kernel> = OwnHeap::new(Kernel::new());
        for shelf in &HEAP.shelves {
            std::mem::forget(shelf.lock());
            churn(&HEAP, 6, 200);
        }
    }
}
