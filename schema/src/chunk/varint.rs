//! The columns' integers. Their length is in their first byte, so neither writing nor reading one
//! takes a branch that depends on its size, which the processor could not predict.
//!
//! | Value | Bytes | Content, little-endian |
//! | --- | --- | --- |
//! | Below 2^(7*n*), for *n* from 1 to 8 | *n* | *n* − 1 zero bits, a one bit, the value |
//! | Any other | 9 | A zero byte, the value |

use crate::Error;

const MAX_BYTES: usize = 9;
const STAGED_BYTES: usize = 1024;

/// By the number of a value's bits, how many bytes it takes after its first.
const MORE_BYTES: [u8; 64] = {
    let (mut more, mut bits) = ([0; 64], 1);
    while bits < 64 {
        more[bits] = (bits as u8 - 1) / 7;
        bits += 1;
    }
    more
};

/// Appends groups of values. They are staged in an array, where a whole word can be stored for each.
#[inline(always)]
pub fn put<const N: usize>(out: &mut Vec<u8>, groups: impl IntoIterator<Item = [u64; N]>) {
    let (mut staged, mut end) = ([0; STAGED_BYTES + 8], 0);
    for group in groups {
        for value in group {
            if end > STAGED_BYTES || value >= 1 << 56 {
                put_slowly(out, &staged[..std::mem::take(&mut end)], value);
                continue;
            }
            let (word, length) = to_word(value);
            staged[end..end + 8].copy_from_slice(&word.to_le_bytes());
            end += length;
        }
    }
    out.extend(&staged[..end]);
}

/// Appends `staged` and then `value`.
#[cold]
fn put_slowly(out: &mut Vec<u8>, staged: &[u8], value: u64) {
    out.extend(staged);
    if value < 1 << 56 {
        let (word, length) = to_word(value);
        out.extend(&word.to_le_bytes()[..length]);
    } else {
        out.push(0);
        out.extend(value.to_le_bytes());
    }
}

/// The bytes of a value below 2^56, and how many they are.
#[inline(always)]
fn to_word(value: u64) -> (u64, usize) {
    let marked = value << 1 | 1;
    let more = MORE_BYTES[marked.ilog2() as usize];
    (marked << more, usize::from(more) + 1)
}

#[inline(always)]
pub fn take(bytes: &mut &[u8]) -> Result<u64, Error> {
    let (value, length) = match bytes.first_chunk() {
        Some(&word) if u64::from_le_bytes(word) & 0xff != 0 => in_word(u64::from_le_bytes(word)),
        _ => last_or_longest(bytes).ok_or(Error::Malformed { what: "a number in a column" })?,
    };
    *bytes = &bytes[length..];
    Ok(value)
}

/// As [`take`], and faster where nearly every number has one byte: the next read need not wait to
/// learn where it starts.
#[inline(always)]
pub fn take_small(bytes: &mut &[u8]) -> Result<u64, Error> {
    match **bytes {
        [byte, ref rest @ ..] if byte & 1 == 1 => {
            *bytes = rest;
            Ok(u64::from(byte >> 1))
        }
        _ => take(bytes),
    }
}

/// The value and the length of a number whose first byte is not zero.
#[inline(always)]
fn in_word(word: u64) -> (u64, usize) {
    let length = word.trailing_zeros() as usize + 1;
    (word << (64 - 8 * length) >> (64 - 7 * length), length)
}

#[cold]
fn last_or_longest(bytes: &[u8]) -> Option<(u64, usize)> {
    if let (0, rest) = bytes.split_first()? {
        return Some((u64::from_le_bytes(*rest.first_chunk()?), MAX_BYTES));
    }
    let word = bytes.iter().take(8).rfold(0, |word, &byte| word << 8 | u64::from(byte));
    Some(in_word(word)).filter(|&(_, length)| length <= bytes.len())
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

    /// The bytes as the format's page describes them.
    fn plain(value: u64) -> Vec<u8> {
        match (1..=8).find(|n| value < 1 << (7 * n)) {
            Some(n) => (value * (1 << n) + (1 << (n - 1))).to_le_bytes()[..n].to_vec(),
            None => [0].into_iter().chain(value.to_le_bytes()).collect(),
        }
    }

    #[test]
    fn numbers_of_every_length_have_their_specified_bytes() {
        let around = |bit: u32| [1 << bit, (1u64 << bit) - 1, 0x9e37_79b9_7f4a_7c15u64 >> bit];
        let values: Vec<u64> = (0..64).flat_map(around).cycle().take(2003).collect();
        let mut column = Vec::new();
        put(&mut column, values.iter().map(|&value| [value]));
        assert_eq!(column, values.iter().copied().flat_map(plain).collect::<Vec<_>>());
        let mut rest = &column[..];
        for value in values {
            let alone = plain(value);
            assert_eq!((take(&mut rest), take(&mut &alone[..])), (Ok(value), Ok(value)));
            assert!(take(&mut &alone[..alone.len() - 1]).is_err());
            let mut small = &alone[..];
            assert_eq!((take_small(&mut small), small.len()), (Ok(value), 0));
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
