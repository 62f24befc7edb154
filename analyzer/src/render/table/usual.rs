//! The six usual columns, several times as fast as the way that serves any columns.
//!
//! Cells are stored whole words at a time, and the next cell overwrites what was too much. That
//! leaves no copy of a variable length, and no branch on a kind or on the length of a small number.

use std::ops::Range;

use poolscope_schema::{Batch, Shape};

const CELL_BYTES: usize = 48;
/// Rows gather in an array that stays in the processor's nearest cache.
const STAGED_BYTES: usize = 4096;
const EIGHT_DIGITS: u64 = 100_000_000;

/// A short text, padded so that it can be copied without looking at its length.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    bytes: [u8; CELL_BYTES],
    length: u8,
}

impl Cell {
    pub const EMPTY: Cell = Cell { bytes: [0; CELL_BYTES], length: 0 };

    /// `None` if the text is too long.
    pub fn new(text: &str) -> Option<Cell> {
        let mut cell = Cell { length: text.len() as u8, ..Cell::EMPTY };
        cell.bytes.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        Some(cell)
    }
}

/// Appends the rows of the events in `places` whose shape is `selected`, and returns how many.
/// `starts` has each row's first two cells, by pool and kind.
pub(super) fn append(
    batch: &Batch,
    places: &[Range<usize>],
    selected: impl Fn(&Shape) -> bool,
    starts: &[[Cell; 6]],
    separator: u8,
    out: &mut Vec<u8>,
) -> u64 {
    let is_selected: Vec<bool> = batch.shapes().iter().map(selected).collect();
    let (mut staged, mut end, mut rows) = ([0; STAGED_BYTES + ROOM_BYTES], 0, 0);
    let (mut events, mut next_index) = (batch.totals(), 0);
    let mut reserved = (None, last_cell(None));
    for (indexes, first_seq) in places.iter().flat_map(|place| batch.seq_spans(place.clone())) {
        events.by_ref().take(indexes.start - next_index).for_each(drop);
        next_index = indexes.end;
        for (offset, &code) in batch.codes()[indexes].iter().enumerate() {
            let Some((shape, totals)) = events.next() else { break };
            if !is_selected[usize::from(code)] {
                continue;
            }
            if totals.reserved_bytes != reserved.0 {
                reserved = (totals.reserved_bytes, last_cell(totals.reserved_bytes));
            }
            if end > STAGED_BYTES {
                out.extend(&staged[..std::mem::take(&mut end)]);
            }
            let mut row = Row { room: &mut staged[end..end + ROOM_BYTES], length: 0 };
            row.cell(&starts[shape.pool.index()][shape.kind as usize]);
            row.number(first_seq.saturating_add(offset as u64), separator);
            row.number(shape.size_bytes, separator);
            row.number(totals.allocated_bytes, separator);
            row.cell(&reserved.1);
            (end, rows) = (end + usize::from(row.length), rows + 1);
        }
    }
    out.extend(&staged[..end]);
    rows
}

#[cold]
fn last_cell(bytes: Option<u64>) -> Cell {
    Cell::new(&bytes.map_or("\n".to_owned(), |bytes| format!("{bytes}\n"))).unwrap_or(Cell::EMPTY)
}

/// Enough for a cell at any length that a byte can state, so that no store needs a check.
const ROOM_BYTES: usize = 256 + CELL_BYTES;

struct Row<'a> {
    room: &'a mut [u8],
    length: u8,
}

impl Row<'_> {
    #[inline(always)]
    fn store(&mut self, bytes: &[u8], kept: u8) {
        self.room[usize::from(self.length)..][..bytes.len()].copy_from_slice(bytes);
        self.length += kept;
    }

    #[inline(always)]
    fn cell(&mut self, cell: &Cell) {
        self.store(&cell.bytes, cell.length);
    }

    #[inline(always)]
    fn number(&mut self, value: u64, separator: u8) {
        if value < EIGHT_DIGITS {
            self.trimmed(value);
        } else {
            let high = value / EIGHT_DIGITS;
            if high < EIGHT_DIGITS {
                self.trimmed(high);
            } else {
                self.trimmed(high / EIGHT_DIGITS);
                self.padded(high % EIGHT_DIGITS);
            }
            self.padded(value % EIGHT_DIGITS);
        }
        self.store(&[separator], 1);
    }

    #[inline(always)]
    fn padded(&mut self, value: u64) {
        self.store(&(digits(value) | ZEROS).to_le_bytes(), 8);
    }

    #[inline(always)]
    fn trimmed(&mut self, value: u64) {
        let digits = digits(value);
        let zeros = (digits | 1 << 56).trailing_zeros() / 8;
        self.store(&((digits | ZEROS) >> (8 * zeros)).to_le_bytes(), 8 - zeros as u8);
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
            let mut row = Row { room: &mut [0; ROOM_BYTES], length: 0 };
            row.number(value, b',');
            assert_eq!(row.room[..row.length.into()], *format!("{value},").as_bytes());
        }
    }
}
