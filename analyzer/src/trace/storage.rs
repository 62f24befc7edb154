//! The bytes of a trace: a mapped file, followed by records rebuilt in memory from its spool.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;

/// Mapped pages count as our memory once touched, so they are handed back after this many bytes.
const RESIDENT_BYTES: usize = 48 << 20;
/// The kernel maps about this much around any page that is touched.
const FAULT_AROUND_BYTES: usize = 128 << 10;

pub struct Storage {
    map: Option<Mmap>,
    tail: Vec<u8>,
    touched_bytes: AtomicUsize,
}

impl Storage {
    pub fn map(file: &File) -> io::Result<Storage> {
        // SAFETY: the mapping is only read. Our own writers append to a trace or replace it by
        // renaming, and never change bytes that a reader may hold. Another program could; no
        // mapping can rule that out.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Storage { map: Some(map), ..Storage::own(Vec::new()) })
    }

    pub fn own(bytes: Vec<u8>) -> Storage {
        Storage { map: None, tail: bytes, touched_bytes: AtomicUsize::new(0) }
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

    /// Lends out `range`, which must lie wholly in the file or wholly behind it.
    pub fn with<T>(&self, range: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        let mapped = self.mapped();
        if range.start >= mapped.len() {
            return read(&self.tail[range.start - mapped.len()..range.end - mapped.len()]);
        }
        let touched = range.len() + FAULT_AROUND_BYTES;
        let value = read(&mapped[range]);
        if mapped.len() > RESIDENT_BYTES
            && self.touched_bytes.fetch_add(touched, Ordering::Relaxed) > RESIDENT_BYTES
        {
            self.touched_bytes.store(0, Ordering::Relaxed);
            self.release();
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
