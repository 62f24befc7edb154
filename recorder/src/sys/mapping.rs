//! Memory straight from the kernel, seen as atomic words.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use super::own_pages::{OWN_ACCESS, map_directly, unmap_directly};

pub struct Mapping {
    words: *const AtomicU64,
    bytes: usize,
}

// SAFETY: the memory is only reached through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    /// Maps a file's first `bytes`, which must exist. The mapping outlives the descriptor. Whoever
    /// truncates the file can make access fault; its directory is its owner's alone.
    pub fn shared(file: &File, bytes: u64) -> io::Result<Mapping> {
        Mapping::new(bytes as usize, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd())
    }

    /// Zeroed words that cost memory only once touched.
    pub fn private(words: usize) -> io::Result<Mapping> {
        let mapping = Mapping::new(words * 8, OWN_ACCESS, PRIVATE, -1)?;
        mapping.advise(libc::MADV_NOHUGEPAGE);
        Ok(mapping)
    }

    fn new(bytes: usize, access: c_int, flags: c_int, descriptor: c_int) -> io::Result<Mapping> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe { map_directly(std::ptr::null_mut(), bytes, access, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Mapping { words: start.cast(), bytes }),
        }
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range is mapped and aligned until `self` is dropped, and any bits are valid.
        unsafe { std::slice::from_raw_parts(self.words, self.bytes / 8) }
    }

    /// Keeps the mapping for good, because a hook on another thread may still be using it.
    pub fn leak(self) -> &'static Mapping {
        Box::leak(Box::new(self))
    }

    /// A forked child finds these words zeroed, even after a raw `clone`.
    pub fn wipe_in_children(&self) {
        self.advise(libc::MADV_WIPEONFORK);
    }

    /// A word that lasts for good, and that is zero again in a forked child.
    pub fn word_wiped_in_children() -> Option<&'static AtomicU64> {
        let page = Mapping::private(1).ok()?;
        page.wipe_in_children();
        Some(&page.leak().words()[0])
    }

    /// A forked child does not get this mapping, and must [`Mapping::detach`] it before any use.
    pub fn keep_from_children(&self) {
        self.advise(libc::MADV_DONTFORK);
    }

    /// Stops the kernel from reading ahead, which would fill pages that a short process never uses.
    pub fn touch_pages_singly(&self) {
        self.advise(libc::MADV_RANDOM);
    }

    /// Gives the pages of a private mapping back. Its words are zero afterwards.
    pub fn clear(&self) {
        self.advise(libc::MADV_DONTNEED);
    }

    fn advise(&self, advice: c_int) {
        // SAFETY: no advice used here does more than zero words that are only reached through atomics.
        unsafe { libc::madvise(self.words.cast_mut().cast(), self.bytes, advice) };
    }

    /// Puts zeroed private memory in the mapping's place, so that a late writer writes to nothing.
    pub fn detach(&self) {
        self.map_over(libc::MAP_FIXED);
    }

    /// [`Mapping::detach`] for a forked child, where something else may have taken the place.
    pub fn fill_hole(&self) {
        self.map_over(libc::MAP_FIXED_NOREPLACE);
    }

    fn map_over(&self, placement: c_int) {
        // SAFETY: the range is ours or empty, stays mapped, and is only reached through atomics.
        unsafe {
            map_directly(
                self.words.cast_mut().cast(),
                self.bytes,
                READ_WRITE,
                PRIVATE | placement,
                -1,
                0,
            )
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every borrow of it has ended.
        unsafe { unmap_directly(self.words.cast_mut().cast(), self.bytes) };
    }
}
