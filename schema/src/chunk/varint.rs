//! LEB128 integers, as the columns use them.

use crate::Error;

#[inline]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends each value as [`put`] would, without a branch on the usual lengths, which are
/// unpredictable.
#[inline]
pub fn put_all(out: &mut Vec<u8>, values: impl ExactSizeIterator<Item = u64>) {
    let mut end = out.len();
    out.resize(end + values.len() * 4, 0);
    for value in values {
        if value < 1 << 28
            && let Some(room) = out.get_mut(end..end + 4)
        {
            let value = value as u32;
            let halves = (value & 0x3fff) | (value & 0x0fff_c000) << 2;
            let spread = (halves & 0x007f_007f) | (halves & 0x3f80_3f80) << 1;
            let more = (spread | 1).ilog2() / 8;
            room.copy_from_slice(
                &(spread | [0, 0x80, 0x8080, 0x80_8080][more as usize]).to_le_bytes(),
            );
            end += more as usize + 1;
        } else {
            end = put_long(out, end, value);
        }
    }
    out.truncate(end);
}

/// Writes `value` at `at`, making room for all that it takes. Returns where it ends.
#[cold]
fn put_long(out: &mut Vec<u8>, at: usize, mut value: u64) -> usize {
    let bytes = (value | 1).ilog2() as usize / 7 + 1;
    out.resize(out.len() + bytes, 0);
    for byte in &mut out[at..at + bytes] {
        *byte = value as u8 & 0x7f | u8::from(value >= 0x80) << 7;
        value >>= 7;
    }
    at + bytes
}

#[inline]
pub fn take(bytes: &mut &[u8]) -> Result<u64, Error> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *bytes = &bytes[index + 1..];
            return Ok(value);
        }
    }
    Err(Error::Malformed { what: "a number in a column" })
}

/// Maps a wrapping difference to a number that is small when the difference is.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

#[inline]
pub fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encoders_agree_at_every_length() {
        for value in
            (0..64).flat_map(|bit| [1u64 << bit, (1 << bit) - 1, 0x9e37_79b9_7f4a_7c15 >> bit])
        {
            let (mut plain, mut fast) = (Vec::new(), Vec::new());
            put(&mut plain, value);
            put(&mut plain, 300);
            put_all(&mut fast, [value, 300].into_iter());
            assert_eq!(plain, fast);
            assert_eq!(take(&mut &plain[..]), Ok(value));
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
