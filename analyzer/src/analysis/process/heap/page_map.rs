//! A set of pages that can be asked about any range of addresses.

use std::ops::Range;

#[derive(Debug, Clone, Default)]
pub struct PageMap {
    /// By address. No two overlap or touch.
    runs: Vec<Range<u64>>,
}

impl PageMap {
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> PageMap {
        let mut runs: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|later, run| {
            let joins = later.start <= run.end;
            if joins {
                run.end = run.end.max(later.end);
            }
            joins
        });
        PageMap { runs }
    }

    pub fn runs(&self) -> &[Range<u64>] {
        &self.runs
    }

    /// The parts of `range` that are in the set.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = range;
        let from = &self.runs[self.runs.partition_point(|run| run.end <= start)..];
        from.iter()
            .map(move |run| run.start.max(start)..run.end.min(end))
            .take_while(|part| !part.is_empty())
    }

    /// The parts of `range` that are not.
    pub fn outside(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (mut at, end) = (range.start, range.end);
        let stops = self.within(range).chain(std::iter::once(end..end));
        stops
            .map(move |part| std::mem::replace(&mut at, part.end)..part.start)
            .filter(|gap| !gap.is_empty())
    }

    pub fn bytes_within(&self, range: Range<u64>) -> u64 {
        self.within(range).map(|part| part.end - part.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_asking_each_address(
            ends in prop::collection::vec((0..60u64, 0..60u64), 0..5),
            (from, to) in (0..60u64, 0..60u64),
        ) {
            let map = PageMap::new(ends.iter().map(|&(start, end)| start..end));
            let is_in = |at: &u64| ends.iter().any(|&(start, end)| (start..end).contains(at));
            prop_assert!(map.within(from..to).flatten().eq((from..to).filter(is_in)));
            prop_assert!(map.outside(from..to).flatten().eq((from..to).filter(|at| !is_in(at))));
        }
    }
}
