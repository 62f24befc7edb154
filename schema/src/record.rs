//! The outer layer of a trace file: a header, then checksummed records that a reader can step over.
//!
//! | File header | Bytes | Record header | Bytes |
//! | --- | --- | --- | --- |
//! | [`MAGIC`] | 8 | marker `F5 50 52` | 3 |
//! | format version | 4 | kind | 1 |
//! | | | payload length | 4 |
//! | | | CRC-32 of the payload | 4 |
//! | | | CRC-32 of the 12 bytes above | 4 |

pub use crate::wire::MAX_PAYLOAD_BYTES;
use crate::{Error, Note, wire};

pub const MAGIC: [u8; 8] = *b"\x89PSCOPE\n";
/// The format that this build writes. It reads all earlier ones too.
pub const FORMAT_VERSION: u32 = 2;
pub const FILE_HEADER_BYTES: usize = 12;
pub const RECORD_HEADER_BYTES: usize = 16;

const MARKER: [u8; 3] = [0xF5, b'P', b'R'];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordKind(pub u8);

impl RecordKind {
    /// Notes as they are.
    pub const NOTES: RecordKind = RecordKind(1);
    /// Notes in one zstd frame.
    pub const PACKED_NOTES: RecordKind = RecordKind(2);
    /// A summary and its events.
    pub const CHUNK: RecordKind = RecordKind(3);
    /// A summary whose events were given up to stay within a budget.
    pub const OUTLINE: RecordKind = RecordKind(4);
    /// How far the spool has been sealed.
    pub const PROGRESS: RecordKind = RecordKind(5);
    /// Nothing follows: the writer finished.
    pub const END: RecordKind = RecordKind(6);
}

pub fn append_file_header(out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(FORMAT_VERSION.to_le_bytes());
}

/// Checks that `file` starts a trace of a format that this build reads.
pub fn check_file_header(file: &[u8]) -> Result<(), Error> {
    format_version(file).map(drop)
}

/// The format of the trace that `file` starts, if this build reads it.
pub fn format_version(file: &[u8]) -> Result<u32, Error> {
    if file.is_empty() || !MAGIC.starts_with(&file[..file.len().min(MAGIC.len())]) {
        return Err(Error::NotATrace);
    }
    if file.len() < FILE_HEADER_BYTES {
        return Err(Error::Truncated { what: "the file header" });
    }
    match word(file, MAGIC.len()) {
        known @ 1..=FORMAT_VERSION => Ok(known),
        found => Err(Error::UnsupportedFormat { found, supported: FORMAT_VERSION }),
    }
}

/// Appends a record whose payload is what `fill` appends.
pub fn append<T>(out: &mut Vec<u8>, kind: RecordKind, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    out.extend([0; RECORD_HEADER_BYTES]);
    let filled = fill(out);
    let (header, payload) = out[start..].split_at_mut(RECORD_HEADER_BYTES);
    header[..3].copy_from_slice(&MARKER);
    header[3] = kind.0;
    header[4..8].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[8..12].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let checksum = crc32fast::hash(&header[..12]);
    header[12..].copy_from_slice(&checksum.to_le_bytes());
    filled
}

/// Appends `notes` as one uncompressed record.
pub fn append_notes(out: &mut Vec<u8>, notes: &[Note]) {
    append(out, RecordKind::NOTES, |out| notes.iter().for_each(|n| wire::append_framed(out, n)));
}

/// A record's header, known to be intact.
#[derive(Debug, Clone, Copy)]
pub struct Header {
    pub kind: RecordKind,
    pub payload_bytes: usize,
    checksum: u32,
}

impl Header {
    /// Reads the header at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Header, Error> {
        let what = "a record header";
        let header = bytes.get(..RECORD_HEADER_BYTES).ok_or(Error::Truncated { what })?;
        if header[..3] != MARKER {
            return Err(Error::Malformed { what });
        }
        verify(&header[..12], word(header, 12))?;
        let payload_bytes = word(header, 4) as usize;
        if payload_bytes > MAX_PAYLOAD_BYTES {
            let (bytes, limit) = (payload_bytes as u64, MAX_PAYLOAD_BYTES as u64);
            return Err(Error::TooLarge { what: "a record", bytes, limit });
        }
        Ok(Header { kind: RecordKind(header[3]), payload_bytes, checksum: word(header, 8) })
    }

    pub fn verify(&self, payload: &[u8]) -> Result<(), Error> {
        verify(payload, self.checksum)
    }
}

/// The offset of the first intact record header in `bytes`: where to go on after damage.
pub fn find_header(bytes: &[u8]) -> Option<usize> {
    (0..bytes.len()).find(|&at| bytes[at] == MARKER[0] && Header::parse(&bytes[at..]).is_ok())
}

fn verify(bytes: &[u8], stored: u32) -> Result<(), Error> {
    match crc32fast::hash(bytes) {
        computed if computed == stored => Ok(()),
        computed => Err(Error::ChecksumMismatch { stored, computed }),
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
