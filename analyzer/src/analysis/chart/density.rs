//! Requests too many for dots, counted in a grid of columns and size ranges.

use std::ops::{Range, RangeInclusive};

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

    /// Adds requests of which only a summary is known, evenly over `columns`, which may be
    /// fractional. The smallest and the largest get their exact rows. `seed` varies the rounding.
    pub(super) fn spread(&mut self, bucket: &SizeBucket, columns: Range<f64>, seed: u64) {
        let width = f64::from(Self::CELL_COLUMNS);
        let (from, to) = (columns.start / width, columns.end / width);
        let cells = (from as usize).min(self.cells() - 1)..=(to as usize).min(self.cells() - 1);
        for (row, count) in self.rows_of(bucket, seed) {
            let reached = |cell: usize| (cell as f64 + 1.0 - from) / (to - from);
            for (cell, count) in split(count, cells.clone(), reached, seed ^ (row as u64) << 32) {
                self.add(cell as u32 * Self::CELL_COLUMNS, row, count);
            }
        }
    }

    /// A bucket's requests by row.
    fn rows_of(&self, bucket: &SizeBucket, seed: u64) -> Vec<(usize, u64)> {
        let SizeBucket { smallest_bytes: smallest, largest_bytes: largest, count, total_bytes } =
            *bucket;
        let (low, high) = (self.row(smallest), self.row(largest));
        if low >= high || count < 2 {
            return vec![(high, count)];
        }
        // Pools often have just two sizes in a class, and then no others should be made up. Sizes
        // that span nearly the whole class, an eighth of a doubling, fit such a mix only by chance.
        let (step, excess) =
            (largest - smallest, total_bytes.saturating_sub(smallest.saturating_mul(count)));
        let class_width = (1 << (smallest | 8).ilog2()) / 8;
        if excess.is_multiple_of(step) && step >= 16 && step <= class_width - class_width / 8 {
            let large = (excess / step).clamp(1, count - 1);
            return vec![(low, count - large), (high, large)];
        }
        let reached = |row: usize| {
            (self.size_at(row as f64 + 1.0).ceil() - smallest as f64) / (step as f64 + 1.0)
        };
        split(count - 2, low..=high, reached, seed).chain([(low, 1), (high, 1)]).collect()
    }

    pub(super) fn merge(&mut self, other: &Density) {
        self.counts
            .iter_mut()
            .zip(&other.counts)
            .for_each(|(own, more)| *own = own.saturating_add(*more));
    }
}

/// Deals out exactly `total` to `parts`. `reached` gives the share that is due by a part's end.
fn split(
    total: u64,
    parts: RangeInclusive<usize>,
    reached: impl Fn(usize) -> f64,
    seed: u64,
) -> impl Iterator<Item = (usize, u64)> {
    let mixed = seed
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let (dither, last, mut dealt) = ((mixed >> 40) as f64 / f64::from(1 << 24), *parts.end(), 0);
    parts.map(move |part| {
        let due = if part == last { total } else { (total as f64 * reached(part) + dither) as u64 };
        let share = due.clamp(dealt, total) - dealt;
        dealt += share;
        (part, share)
    })
}
