//! Lays bars out like words on a page: left to right at one scale, row after row. A bar longer
//! than a row wraps.

use std::ops::Range;

/// The space between two bars, and the least width of one, in pixels.
const SPACE: f64 = 6.0;
const LEAST_WIDTH: f64 = 2.0;
const MOST_SHRINKING: u64 = 3;

/// The part of one bar that lies in one row.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Placed {
    pub bar: usize,
    /// Offsets into the bar.
    pub bytes: Range<u64>,
    pub row: usize,
    /// Whole pixels from the row's start.
    pub left: f64,
    pub right: f64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Flow {
    pub placed: Vec<Placed>,
    pub rows: usize,
    /// What a row would hold if one bar filled it.
    pub row_bytes: u64,
    /// The bars at the end that did not fit at any scale.
    pub left_out: usize,
}

impl Flow {
    /// The largest scale at which the bars fit `most_rows` rows of `width` pixels. If it can,
    /// a row also holds `unbroken_bytes`.
    pub fn fit(sizes: &[u64], width: f64, most_rows: usize, unbroken_bytes: u64) -> Flow {
        let room = (width / (SPACE + 2.0 * LEAST_WIDTH)) as usize * most_rows;
        let shown = &sizes[..sizes.len().min(room)];
        let total = shown.iter().fold(0u64, |sum, &size| sum.saturating_add(size));
        let largest = shown.iter().copied().max().unwrap_or(0);
        // Wrapping is hard to read, so a somewhat smaller scale is worth its price.
        let least_bytes = (total / most_rows as u64).max(1);
        let affordable = |bytes: &u64| *bytes <= least_bytes.saturating_mul(MOST_SHRINKING);
        let whole = [largest, unbroken_bytes].into_iter().filter(affordable);
        let mut row_bytes = whole.fold(least_bytes, u64::max);
        loop {
            let flow = Flow::at_scale(shown, width, row_bytes);
            if flow.rows <= most_rows || row_bytes == u64::MAX {
                return Flow { left_out: sizes.len() - shown.len(), ..flow };
            }
            row_bytes = row_bytes.saturating_add(row_bytes / 50 + 1);
        }
    }

    fn at_scale(sizes: &[u64], width: f64, row_bytes: u64) -> Flow {
        let pixels = |bytes: u64| (bytes as f64 / row_bytes as f64 * width).round();
        let (mut placed, mut row, mut left) = (Vec::new(), 0, 0.0);
        for (bar, &size) in sizes.iter().enumerate() {
            let mut from = 0;
            while from < size {
                let bytes = from..size.min(from.saturating_add(row_bytes));
                let length = pixels(bytes.end - bytes.start).max(LEAST_WIDTH);
                if left + length > width && left > 0.0 {
                    (row, left) = (row + 1, 0.0);
                }
                from = bytes.end;
                placed.push(Placed { bar, bytes, row, left, right: left + length });
                left += length + SPACE;
            }
        }
        Flow { placed, rows: row + 1, row_bytes, left_out: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_placed_once_within_the_rows() {
        let many: Vec<u64> = (1..300).rev().map(|n| n << 20).collect();
        for sizes in [&many[..], &[13 << 30, 2 << 20], &[1], &[u64::MAX; 3], &[2; 9000]] {
            let flow = Flow::fit(sizes, 1800.0, 12, 1 << 20);
            assert!(flow.rows <= 12);
            let mut placed = vec![0; sizes.len() - flow.left_out];
            for piece in &flow.placed {
                assert_eq!(piece.bytes.start, placed[piece.bar]);
                assert!(piece.left < piece.right && piece.right <= 1800.0);
                placed[piece.bar] = piece.bytes.end;
            }
            assert_eq!(placed, sizes[..placed.len()]);
            let apart = |a: &Placed, b: &Placed| a.row < b.row || a.right < b.left;
            assert!(flow.placed.windows(2).all(|pair| apart(&pair[0], &pair[1])));
        }
    }
}
