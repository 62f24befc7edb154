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

/// Like [`put`], without a branch on the length, for values whose lengths are unpredictable.
#[inline]
pub fn put_unpredictable(out: &mut Vec<u8>, value: u64) {
    if value >= 1 << 56 {
        return put(out, value);
    }
    let mut spread = (value & 0x0fff_ffff) | (value & 0x00ff_ffff_f000_0000) << 4;
    spread = (spread & 0x0000_3fff_0000_3fff) | (spread & 0x0fff_c000_0fff_c000) << 2;
    spread = (spread & 0x007f_007f_007f_007f) | (spread & 0x3f80_3f80_3f80_3f80) << 1;
    let last = (spread | 1).ilog2() / 8;
    let continued = 0x8080_8080_8080_8080 & ((1u64 << (8 * last)) - 1);
    let end = out.len() + last as usize + 1;
    out.extend_from_slice(&(spread | continued).to_le_bytes());
    out.truncate(end);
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
            put_unpredictable(&mut fast, value);
            assert_eq!(plain, fast);
            assert_eq!(take(&mut &plain[..]), Ok(value));
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
