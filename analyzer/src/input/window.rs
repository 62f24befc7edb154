//! A sliding window over a stream, for parsers that work on slices.

use std::io::Read;

use super::fault::{Fault, Result};

const READ_BYTES: usize = 256 << 10;

pub struct Window<R> {
    reader: R,
    /// What is being read, for messages.
    format: &'static str,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The bytes of the stream that came before `buffer`.
    passed_bytes: u64,
}

impl<R: Read> Window<R> {
    pub fn new(reader: R, format: &'static str) -> Window<R> {
        Window::with_room(reader, format, READ_BYTES)
    }

    pub fn with_room(reader: R, format: &'static str, bytes: usize) -> Window<R> {
        Window { reader, format, buffer: vec![0; bytes], start: 0, end: 0, passed_bytes: 0 }
    }

    /// The bytes that were read and not yet consumed.
    #[inline]
    pub fn available(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// The place in the stream of the first available byte.
    pub fn offset(&self) -> u64 {
        self.passed_bytes + self.start as u64
    }

    /// Makes more bytes available. False at the end of the stream.
    #[cold]
    pub fn fill(&mut self) -> Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.passed_bytes += self.start as u64;
        (self.start, self.end) = (0, self.end - self.start);
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end + READ_BYTES, 0);
        }
        let count = self.reader.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count > 0)
    }

    /// Like [`Window::fill`], where the stream may not end.
    #[cold]
    pub fn need_more(&mut self) -> Result<()> {
        if self.fill()? {
            return Ok(());
        }
        Err(Fault::Truncated { format: self.format, offset: self.passed_bytes + self.end as u64 })
    }

    /// The next `count` bytes. The window grows only as far as bytes really arrive.
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        while self.end - self.start < count {
            self.need_more()?;
        }
        self.start += count;
        Ok(&self.buffer[self.start - count..self.start])
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    /// Reads to the end, which makes a decompressor verify its checksum. Returns the bytes passed.
    pub fn drain(&mut self) -> Result<u64> {
        let from = self.offset();
        loop {
            self.start = self.end;
            if !self.fill()? {
                return Ok(self.offset() - from);
            }
        }
    }

    #[cold]
    pub fn corrupt(&self, cause: impl Into<String>) -> Fault {
        Fault::Corrupt { format: self.format, offset: self.offset(), cause: cause.into() }
    }
}
