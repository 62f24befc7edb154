//! Requests too many for dots, counted in a grid of columns and size ranges.

use std::ops::RangeInclusive;

use poolscope_schema::chunk::SizeBucket;
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Density {
    /// The rows divide the sizes from this to `most_bytes` evenly, on a linear or logarithmic scale.
    pub least_bytes: u64,
    pub most_bytes: u64,
    pub logarithmic: bool,
    pub rows: usize,
    /// Column by column, from the smallest sizes up.
    pub counts: Vec<u32>,
    #[serde(skip)]
    pub(super) rows_per_unit: f64,
}

impl Density {
    /// A cell spans this many columns of the chart's timeline.
    pub const CELL_COLUMNS: u32 = 3;

    pub(super) fn new(sizes: (u64, u64), logarithmic: bool, columns: u32, rows: usize) -> Density {
        let least_bytes = if logarithmic { sizes.0.max(1) } else { 0 };
        let most_bytes = sizes.1.max(least_bytes.saturating_add(1));
        let counts = vec![0; columns.div_ceil(Self::CELL_COLUMNS) as usize * rows];
        let mut density =
            Density { least_bytes, most_bytes, logarithmic, rows, counts, rows_per_unit: 0.0 };
        density.rows_per_unit = rows as f64 / density.offset(most_bytes);
        density
    }

    #[inline]
    fn offset(&self, size_bytes: u64) -> f64 {
        let size = size_bytes as f64;
        if self.logarithmic { (size / self.least_bytes as f64).ln() } else { size }
    }

    #[inline]
    pub fn row(&self, size_bytes: u64) -> usize {
        ((self.offset(size_bytes) * self.rows_per_unit) as usize).min(self.rows - 1)
    }

    /// The size at a row's lower edge. A fraction gives one inside it.
    pub fn size_at(&self, row: f64) -> f64 {
        let offset = row / self.rows_per_unit;
        if self.logarithmic { self.least_bytes as f64 * offset.exp() } else { offset }
    }

    pub fn cells(&self) -> usize {
        self.counts.len() / self.rows
    }

    #[inline]
    pub(super) fn add(&mut self, column: u32, row: usize, count: u64) {
        let cell = &mut self.counts[(column / Self::CELL_COLUMNS) as usize * self.rows + row];
        *cell = cell.saturating_add(count.try_into().unwrap_or(u32::MAX));
    }

    /// Adds requests of which only a summary is known. The smallest and the largest are placed
    /// exactly, and the others evenly between them and over `columns`. `dither` varies the rounding.
    pub(super) fn spread(
        &mut self,
        bucket: &SizeBucket,
        columns: RangeInclusive<u32>,
        dither: u64,
    ) {
        let SizeBucket { smallest_bytes: smallest, largest_bytes: largest, count, total_bytes } =
            *bucket;
        let (low, high) = (self.row(smallest), self.row(largest.max(smallest)));
        let mut add = |row: usize, count: u64| {
            let dither = dither.wrapping_add(row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            for (column, share) in
                columns.clone().zip(shares(count, columns.clone().count(), dither))
            {
                self.add(column, row, share);
            }
        };
        let (excess, step) = (
            total_bytes.saturating_sub(smallest.saturating_mul(count)),
            largest.saturating_sub(smallest),
        );
        if low == high || count < 2 {
            add(high, count);
        } else if excess.is_multiple_of(step) {
            // The total fits a mix of these two sizes, as in most pools; so no other is made up.
            let large = (excess / step).clamp(1, count - 1);
            add(low, count - large);
            add(high, large);
        } else {
            for (row, share) in (low..).zip(shares(count - 2, high - low + 1, dither)) {
                add(row, share + u64::from(row == low || row == high));
            }
        }
    }

    pub(super) fn merge(&mut self, other: &Density) {
        self.counts
            .iter_mut()
            .zip(&other.counts)
            .for_each(|(own, more)| *own = own.saturating_add(*more));
    }
}

/// `total` in nearly equal parts. `dither` chooses which parts get the remainder.
fn shares(total: u64, parts: usize, dither: u64) -> impl Iterator<Item = u64> {
    let parts = parts.max(1) as u64;
    let (each, remainder) = (total / parts, total % parts);
    let mut owed = dither % parts;
    (0..parts).map(move |_| {
        owed += remainder;
        let extra = owed >= parts;
        owed -= if extra { parts } else { 0 };
        each + u64::from(extra)
    })
}
