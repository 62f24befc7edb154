//! Writes the cells of a row of text.
//!
//! Each cell is copied as a fixed number of bytes, and the next cell overwrites the excess. So a
//! copy seldom has a variable length, and nothing branches on a small number's length.

/// How far a write may reach beyond what it keeps.
pub(super) const SLACK_BYTES: usize = 32;
const EIGHT_DIGITS: u64 = 100_000_000;

/// A text that many rows repeat, ready to be copied without looking at its length.
#[derive(Clone, Default)]
pub(super) struct Text {
    start: [u8; SLACK_BYTES],
    whole: String,
}

impl Text {
    pub fn new(whole: impl Into<String>) -> Text {
        let whole = whole.into();
        Text { start: std::array::from_fn(|at| *whole.as_bytes().get(at).unwrap_or(&0)), whole }
    }
}

/// Cells, written into `room`, which the caller makes large enough.
pub(super) struct Cells<'a> {
    pub room: &'a mut [u8],
    pub length: usize,
}

impl Cells<'_> {
    #[inline(always)]
    fn store(&mut self, bytes: &[u8], kept: usize) {
        self.room[self.length..self.length + bytes.len()].copy_from_slice(bytes);
        self.length += kept;
    }

    #[inline(always)]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.store(bytes, bytes.len());
    }

    #[inline(always)]
    pub fn text(&mut self, text: &Text) {
        match text.whole.len() {
            length @ ..=SLACK_BYTES => self.store(&text.start, length),
            _ => self.bytes(text.whole.as_bytes()),
        }
    }

    #[inline(always)]
    pub fn number(&mut self, value: Option<u64>) {
        let Some(value) = value else { return };
        if value < EIGHT_DIGITS {
            return self.trimmed(value);
        }
        let high = value / EIGHT_DIGITS;
        if high < EIGHT_DIGITS {
            self.trimmed(high);
        } else {
            self.trimmed(high / EIGHT_DIGITS);
            self.padded(high % EIGHT_DIGITS);
        }
        self.padded(value % EIGHT_DIGITS);
    }

    #[inline(always)]
    pub fn hexadecimal(&mut self, value: u64) {
        self.bytes(b"0x");
        for digit in (0..=(value | 1).ilog2() / 4).rev() {
            self.bytes(&[b"0123456789abcdef"[(value >> (4 * digit) & 15) as usize]]);
        }
    }

    #[inline(always)]
    fn padded(&mut self, value: u64) {
        self.store(&(digits(value) | ZEROS).to_le_bytes(), 8);
    }

    #[inline(always)]
    fn trimmed(&mut self, value: u64) {
        let digits = digits(value);
        let zeros = (digits | 1 << 56).trailing_zeros() / 8;
        self.store(&((digits | ZEROS) >> (8 * zeros)).to_le_bytes(), 8 - zeros as usize);
    }
}

const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);

/// The eight digits of a value below [`EIGHT_DIGITS`], one in each byte and the first in the lowest.
#[inline(always)]
fn digits(value: u64) -> u64 {
    /// The same for four digits.
    static FOURS: [u32; 10_000] = {
        let (mut fours, mut n) = ([0; 10_000], 0);
        while n < 10_000 {
            fours[n as usize] =
                (n / 1000) | (n / 100 % 10) << 8 | (n / 10 % 10) << 16 | (n % 10) << 24;
            n += 1;
        }
        fours
    };
    let value = value as u32;
    u64::from(FOURS[(value / 10_000) as usize]) | u64::from(FOURS[(value % 10_000) as usize]) << 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length_read_as_usual() {
        let around = |power: u64| [power - 1, power, power + 1, u64::MAX / power];
        for value in (0..20).flat_map(|digits| around(10u64.pow(digits))) {
            let mut cells = Cells { room: &mut [0; 64], length: 0 };
            cells.number(Some(value));
            assert_eq!(cells.room[..cells.length], *value.to_string().as_bytes());
        }
    }
}
