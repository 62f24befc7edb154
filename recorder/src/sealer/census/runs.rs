//! Collects the runs of pages that a census finds, in bounded room.

use std::ops::Range;

use crate::sys;

/// Beyond this many runs, a census keeps only how many pages each small stretch has.
const MOST_RUNS: usize = 1 << 14;

/// Rising addresses. No run crosses from one area into the next.
#[derive(Default)]
pub struct Runs {
    /// Each with the index of its area.
    runs: Vec<(usize, Range<u64>)>,
    /// The size of those stretches; 0 while every page is in its place.
    stretch_bytes: u64,
    /// How many runs were left by the last packing.
    packed: usize,
}

impl Runs {
    pub fn push(&mut self, area: usize, range: Range<u64>) {
        match self.runs.last_mut() {
            Some((own, last)) if *own == area && last.end == range.start => last.end = range.end,
            _ => self.runs.push((area, range)),
        }
        if self.runs.len() > MOST_RUNS.max(self.packed * 2) {
            self.stretch_bytes = (self.stretch_bytes * 2).max(8 * sys::page_bytes());
            self.pack();
        }
    }

    /// Moves the pages of each stretch down to the first of them.
    fn pack(&mut self) {
        let stretch = |address: u64| address / self.stretch_bytes;
        let mut packed: Vec<(usize, Range<u64>)> = Vec::new();
        for (area, mut run) in std::mem::take(&mut self.runs) {
            if let Some((_, last)) = packed
                .last_mut()
                .filter(|last| last.0 == area && stretch(last.1.end - 1) == stretch(run.start))
            {
                let moved = run.end.min((stretch(run.start) + 1) * self.stretch_bytes) - run.start;
                (last.end, run.start) = (last.end + moved, run.start + moved);
            }
            packed.extend((!run.is_empty()).then_some((area, run)));
        }
        (self.packed, self.runs) = (packed.len(), packed);
    }

    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(|(_, run)| run.end - run.start).sum()
    }

    pub fn of(&self, area: usize) -> impl Iterator<Item = Range<u64>> {
        let rest = &self.runs[self.runs.partition_point(|run| run.0 < area)..];
        rest.iter().take_while(move |run| run.0 == area).map(|run| run.1.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_pages_keep_their_count_and_their_area_in_bounded_room() {
        let (page, mut runs, mut counts) = (sys::page_bytes(), Runs::default(), [0; 3]);
        for number in (0..900_000).filter(|&number| sys::mix(number).is_multiple_of(2)) {
            let area = number as usize / 300_001;
            runs.push(area, number * page..(number + 1) * page);
            counts[area] += page;
        }
        assert!(runs.runs.len() <= 2 * MOST_RUNS, "{}", runs.runs.len());
        assert!(runs.runs.is_sorted_by(|a, b| a.1.end <= b.1.start));
        for (area, bytes) in counts.into_iter().enumerate() {
            assert_eq!(runs.of(area).map(|run| run.end - run.start).sum::<u64>(), bytes);
            assert!(runs.of(area).all(|run| (run.end - 1) / page / 300_001 == area as u64));
        }
    }
}
