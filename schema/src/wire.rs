//! The one place that knows bincode: little-endian, variable-length integers, and trailing bytes
//! allowed so that a later version can add fields at the end.

use bincode::Options;
use serde::{Serialize, de::DeserializeOwned};

use crate::Error;
use crate::record::MAX_PAYLOAD_BYTES;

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

/// Encodes without allocating. `None` if `out` is too short.
pub(crate) fn write<'a>(out: &'a mut [u8], value: &impl Serialize) -> Option<&'a [u8]> {
    let mut rest = &mut *out;
    options().serialize_into(&mut rest, value).ok()?;
    let unused = rest.len();
    Some(&out[..out.len() - unused])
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
