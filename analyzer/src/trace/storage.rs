//! The bytes of a trace: a mapped file, followed by records rebuilt in memory from its spool.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use memmap2::Mmap;

use super::bus_error::Guard;

/// Mapped pages count as our memory once touched, so they are handed back after this many bytes.
const RESIDENT_BYTES: usize = 48 << 20;
/// The kernel may map a whole huge page around any byte that is touched.
const WINDOW_BYTES: usize = 2 << 20;
/// This much of the file's end is kept, to see later whether it is still there.
const END_BYTES: usize = 32;

pub struct Storage {
    map: Option<Mmap>,
    guard: Guard,
    end: Vec<u8>,
    tail: Vec<u8>,
    /// The windows of the file that were read since its pages were last handed back.
    touched: Mutex<BTreeSet<usize>>,
}

impl Storage {
    pub fn map(file: &File) -> io::Result<Storage> {
        // SAFETY: the mapping is only read. Our own writers append to a trace or replace it by
        // renaming, and never change bytes that a reader may hold. Another program could; no
        // mapping can rule that out. Then `guard` keeps the pages readable, every decoder still
        // checks its bounds, and `has_changed` tells.
        let map = unsafe { Mmap::map(file) }?;
        let mut storage = Storage { map: Some(map), ..Storage::own(Vec::new()) };
        storage.end = storage.read_end();
        Ok(storage)
    }

    pub fn own(bytes: Vec<u8>) -> Storage {
        let (guard, end, touched) = Default::default();
        Storage { map: None, guard, end, tail: bytes, touched }
    }

    /// True if another program has cut the file short or written another over it. A cut within the
    /// last page raises no signal, but it changes the end.
    pub fn has_changed(&self) -> bool {
        self.read_end() != self.end || self.guard.was_hit()
    }

    fn read_end(&self) -> Vec<u8> {
        let mapped = self.mapped();
        self.guard.around(mapped, || mapped[mapped.len().saturating_sub(END_BYTES)..].to_vec())
    }

    fn mapped(&self) -> &[u8] {
        self.map.as_deref().unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.mapped().len() + self.tail.len()
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.tail.extend(bytes);
    }

    /// Lends out `range`, which must lie wholly in the file or wholly behind it. `read` must
    /// not pass the bytes to another thread, where a file that shrinks would be a bus error.
    pub fn with<T>(&self, range: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        let mapped = self.mapped();
        if range.start >= mapped.len() {
            return read(&self.tail[range.start - mapped.len()..range.end - mapped.len()]);
        }
        let windows = range.start / WINDOW_BYTES..range.end.div_ceil(WINDOW_BYTES);
        let value = self.guard.around(mapped, || read(&mapped[range]));
        if mapped.len() > RESIDENT_BYTES {
            let mut touched = self.touched.lock().unwrap_or_else(PoisonError::into_inner);
            touched.extend(windows);
            if touched.len() * WINDOW_BYTES > RESIDENT_BYTES {
                touched.clear();
                drop(touched);
                self.release();
            }
        }
        value
    }

    fn release(&self) {
        #[cfg(unix)]
        if let Some(map) = &self.map {
            // SAFETY: the mapping is a shared one of a file, so a page that another thread is
            // reading comes back with the same content. Failure only costs memory.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }
}
