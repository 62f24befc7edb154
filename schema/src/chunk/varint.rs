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

/// By the place of a value's highest bit, how many bytes it takes.
const LENGTHS: [u8; 64] = {
    let (mut lengths, mut bit) = ([MAX_BYTES as u8; 64], 0);
    while bit < 56 {
        lengths[bit] = bit as u8 / 7 + 1;
        bit += 1;
    }
    lengths
};

/// Appends the values. They are staged in an array, where a whole word can be stored for each.
#[inline]
pub fn put(out: &mut Vec<u8>, values: impl IntoIterator<Item = u64>) {
    let mut staged = [0; STAGED_BYTES + MAX_BYTES];
    let end = values.into_iter().fold(0, |mut end, value| {
        if end > STAGED_BYTES {
            out.extend(&staged[..std::mem::take(&mut end)]);
        }
        let room = &mut staged[end..end + MAX_BYTES];
        let length = usize::from(LENGTHS[(value | 1).ilog2() as usize]);
        if length < MAX_BYTES {
            room[..8].copy_from_slice(&((value << 1 | 1) << (length - 1)).to_le_bytes());
        } else {
            room[0] = 0;
            room[1..].copy_from_slice(&value.to_le_bytes());
        }
        end + length
    });
    out.extend(&staged[..end]);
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
        let around = |bit| [1u64 << bit, (1 << bit) - 1, 0x9e37_79b9_7f4a_7c15 >> bit];
        let values: Vec<u64> = (0..64).flat_map(around).cycle().take(2000).collect();
        let mut column = Vec::new();
        put(&mut column, values.iter().copied());
        assert_eq!(column, values.iter().copied().flat_map(plain).collect::<Vec<_>>());
        let mut rest = &column[..];
        for value in values {
            let alone = plain(value);
            assert_eq!((take(&mut rest), take(&mut &alone[..])), (Ok(value), Ok(value)));
            assert!(take(&mut &alone[..alone.len() - 1]).is_err());
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
