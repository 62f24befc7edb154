//! An input as a stream of plain bytes: decompressed within limits, with its start open to view.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use super::fault::{Fault, Result};
use crate::limits;

/// How much of an input is looked at to tell its format.
const HEAD_BYTES: u64 = 64 << 10;

pub struct Source<'a> {
    head: Cursor<Vec<u8>>,
    rest: Box<dyn Read + 'a>,
}

impl<'a> Source<'a> {
    pub fn new(mut reader: impl Read + 'a) -> Result<Source<'a>> {
        let mut head = Vec::new();
        reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Source { head: Cursor::new(head), rest: Box::new(reader) })
    }

    /// Takes off any gzip and zstd layers.
    pub fn decompressed(reader: impl Read + 'a) -> Result<Source<'a>> {
        let stored_bytes = Rc::new(Cell::new(0));
        let mut source = Source::new(Counted { reader, bytes: stored_bytes.clone() })?;
        let mut layers = 0;
        loop {
            let (format, decoder): (_, Box<dyn Read>) = match source.head() {
                [0x1f, 0x8b, ..] => ("gzip", Box::new(flate2::read::MultiGzDecoder::new(source))),
                // The second is a skippable frame, with which parallel compressors begin.
                [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                    ("zstd", Box::new(zstd::Decoder::new(source)?))
                }
                _ => return Ok(source),
            };
            layers += 1;
            if layers > limits::COMPRESSION_LAYERS {
                let limit = format!("{} layers", limits::COMPRESSION_LAYERS);
                return Err(Fault::over_limit("its compression", limit));
            }
            let stored_bytes = stored_bytes.clone();
            source = Source::new(Expanding { format, decoder, stored_bytes, expanded_bytes: 0 })?;
        }
    }

    /// The first bytes, however much has been read.
    pub fn head(&self) -> &[u8] {
        self.head.get_ref()
    }

    pub fn head_has(&self, text: &str) -> bool {
        memchr::memmem::find(self.head(), text.as_bytes()).is_some()
    }

    /// The first bytes as a source of their own, for trying a parser on them.
    pub fn preview(&self) -> Source<'static> {
        Source { head: Cursor::new(self.head().to_vec()), rest: Box::new(io::empty()) }
    }

    pub fn is_all_in_head(&self) -> bool {
        (self.head().len() as u64) < HEAD_BYTES
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.head.read(buffer)? {
            0 => self.rest.read(buffer),
            count => Ok(count),
        }
    }
}

struct Counted<R> {
    reader: R,
    bytes: Rc<Cell<u64>>,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.reader.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Wrapped, so that a decoder above does not take it for damaged data.
                result => break result.map_err(|error| io::Error::other(Fault::Read(error)))?,
            }
        };
        self.bytes.set(self.bytes.get() + count as u64);
        Ok(count)
    }
}

/// A decoder that stops a decompression bomb.
struct Expanding<'a> {
    format: &'static str,
    decoder: Box<dyn Read + 'a>,
    stored_bytes: Rc<Cell<u64>>,
    expanded_bytes: u64,
}

impl Read for Expanding<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| {
            io::Error::other(error.downcast().unwrap_or_else(|error| Fault::Compression {
                format: self.format,
                cause: error.to_string(),
            }))
        })?;
        self.expanded_bytes += count as u64;
        let in_proportion = self.stored_bytes.get().saturating_mul(limits::EXPANSION_RATIO);
        let limit = if self.expanded_bytes > limits::EXPANDED_BYTES {
            format!("{} GiB", limits::EXPANDED_BYTES >> 30)
        } else if self.expanded_bytes > in_proportion.max(limits::EXPANSION_GRACE_BYTES) {
            format!("{} times its size", limits::EXPANSION_RATIO)
        } else {
            return Ok(count);
        };
        Err(io::Error::other(Fault::Expansion { limit }))
    }
}
