//! The one place that knows bincode: little-endian, variable-length integers, and trailing bytes
//! allowed so that a later version can add fields at the end.

use bincode::Options;
use serde::{Serialize, de::DeserializeOwned};

use crate::Error;

/// The most that one record may hold, before or after decompression.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 20;

fn options() -> impl Options {
    bincode::DefaultOptions::new()
        .with_little_endian()
        .with_varint_encoding()
        .allow_trailing_bytes()
}

pub(crate) fn append(out: &mut Vec<u8>, value: &impl Serialize) {
    // Our types have known lengths and a vector takes any amount, so this cannot fail.
    let written = options().serialize_into(out, value);
    debug_assert!(written.is_ok());
}

/// Writes the same bytes as [`append`] for a value that is made of numbers, without allocating and
/// in a fraction of the time. `out` must have room for nine bytes beyond the value.
pub(crate) struct Numbers<'a> {
    out: &'a mut [u8],
    length: usize,
}

impl<'a> Numbers<'a> {
    pub fn new(out: &'a mut [u8]) -> Numbers<'a> {
        Numbers { out, length: 0 }
    }

    #[inline(always)]
    pub fn byte(&mut self, value: u8) {
        self.out[self.length] = value;
        self.length += 1;
    }

    #[inline(always)]
    pub fn number(&mut self, value: u64) {
        let (first, more) = match value {
            ..=250 => (value as u8, 0),
            251..=0xffff => (251, 2),
            0x1_0000..=0xffff_ffff => (252, 4),
            _ => (253, 8),
        };
        self.byte(first);
        self.out[self.length..][..8].copy_from_slice(&value.to_le_bytes());
        self.length += more;
    }

    #[inline(always)]
    pub fn optional(&mut self, value: Option<u64>) {
        self.byte(value.is_some().into());
        if let Some(value) = value {
            self.number(value);
        }
    }

    pub fn finish(self) -> &'a [u8] {
        &self.out[..self.length]
    }
}

/// Decodes from a slice, so every length is checked against the bytes that remain.
pub(crate) fn read<T: DeserializeOwned>(bytes: &[u8], what: &'static str) -> Result<T, Error> {
    if bytes.len() > MAX_PAYLOAD_BYTES {
        let (bytes, limit) = (bytes.len() as u64, MAX_PAYLOAD_BYTES as u64);
        return Err(Error::TooLarge { what, bytes, limit });
    }
    options().deserialize(bytes).map_err(|_| Error::Malformed { what })
}

/// Appends `value` behind its length, as a little-endian `u32`.
pub(crate) fn append_framed(out: &mut Vec<u8>, value: &impl Serialize) {
    let start = out.len();
    out.extend([0; 4]);
    append(out, value);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// Splits off what [`append_framed`] wrote.
pub(crate) fn take_framed<'a>(bytes: &mut &'a [u8], what: &'static str) -> Result<&'a [u8], Error> {
    let (length, rest) = bytes.split_first_chunk().ok_or(Error::Truncated { what })?;
    let length = u32::from_le_bytes(*length) as usize;
    let (frame, rest) = rest.split_at_checked(length).ok_or(Error::Truncated { what })?;
    *bytes = rest;
    Ok(frame)
}
