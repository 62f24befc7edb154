//! The whole address space, cut into stretches whose pages are alike. Pools take their blocks out
//! of it, the innermost first, so that no byte is counted twice.

use std::ops::Range;

use poolscope_schema::fact::{PageRuns, Pages, Region};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Resident,
    Swapped,
    /// Not resident at the census, but at a later one.
    Later,
    Absent,
}

#[derive(Debug, Clone)]
pub(super) struct Stretch<'a> {
    pub range: Range<u64>,
    pub presence: Presence,
    pub region: Option<&'a Region>,
}

/// What nobody has taken yet, by address.
pub(super) struct Sheet<'a>(Vec<Stretch<'a>>);

impl<'a> Sheet<'a> {
    pub fn new(pages: &'a Pages, later: Option<&'a Pages>) -> Sheet<'a> {
        let mut blank =
            Sheet(vec![Stretch { range: 0..u64::MAX, presence: Presence::Absent, region: None }]);
        let mut stretches = Vec::new();
        let mut paint = |pages: &'a Pages, presence, runs: Option<fn(&Region) -> &PageRuns>| {
            let ranges = pages.regions.iter().flat_map(|region| {
                let whole = runs
                    .is_none()
                    .then(|| region.address..region.address.saturating_add(region.size_bytes));
                let some =
                    runs.into_iter().flat_map(|runs| runs(region).ranges(region, pages.page_bytes));
                some.chain(whole).map(move |range| (range, region))
            });
            blank.take(ranges, |region, part| {
                stretches.push(Stretch {
                    range: part.range.clone(),
                    presence,
                    region: Some(*region),
                });
            });
        };
        paint(pages, Presence::Resident, Some(|region| &region.resident));
        later
            .into_iter()
            .for_each(|later| paint(later, Presence::Later, Some(|region| &region.resident)));
        paint(pages, Presence::Swapped, Some(|region| &region.swapped));
        paint(pages, Presence::Absent, None);
        stretches.append(&mut blank.0);
        Sheet::of(stretches)
    }

    pub fn of(mut stretches: Vec<Stretch<'a>>) -> Sheet<'a> {
        stretches.sort_unstable_by_key(|stretch| stretch.range.start);
        Sheet(stretches)
    }

    /// Takes out the stretches that pass `test`.
    pub fn part_where(&mut self, test: impl Fn(&Stretch) -> bool) -> Vec<Stretch<'a>> {
        self.0.extract_if(.., |stretch| test(stretch)).collect()
    }

    /// Gives each claim what is left within its range, piece by piece. Claims rise by their start,
    /// and where two overlap the first has it.
    pub fn take<T>(
        &mut self,
        claims: impl Iterator<Item = (Range<u64>, T)>,
        mut give: impl FnMut(&T, &Stretch<'a>),
    ) {
        let (mut claims, mut left) = (claims.peekable(), Vec::with_capacity(self.0.len()));
        for stretch in std::mem::take(&mut self.0) {
            let Range { start: mut at, end } = stretch.range;
            let piece = |range| Stretch { range, ..stretch };
            while let Some((range, claim)) = claims.peek().filter(|claim| claim.0.start < end) {
                let claimed = piece(range.start.max(at)..range.end.min(end));
                if !claimed.range.is_empty() {
                    give(claim, &claimed);
                    left.extend((at < claimed.range.start).then(|| piece(at..claimed.range.start)));
                    at = claimed.range.end;
                }
                if range.end > end {
                    break;
                }
                claims.next();
            }
            left.extend((at < end).then(|| piece(at..end)));
        }
        self.0 = left;
    }

    pub fn left(&self) -> &[Stretch<'a>] {
        &self.0
    }
}
