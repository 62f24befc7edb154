//! Finds each event of one run in a run with a larger value.
//!
//! Two runs of a program make nearly the same events. So both are walked together. Where they
//! differ, the larger run has either more rounds of a loop, or a few events of its own.

use std::ops::Range;

use foldhash::HashMap;

use super::growth::Growth;
use super::history::History;

/// So many events must agree after a skip, and after a skip of a few events only.
const AGREEING: usize = 32;
const AGREEING_NEARBY: usize = 8;
const FEW: usize = 8;
/// Beyond this distance, only skips that lie almost wholly in one run are tried.
const ANY_SKIP: usize = 200;
const LONGEST_SKIP: usize = 100_000;
const LONGEST_ROUND: usize = 2_000;
/// What follows a loop may look like its next round for so many events.
const LOOKALIKES: usize = 12;
/// A tensor that is out of order is looked for this far from its place.
const FARTHEST_TENSORS: usize = 300;
/// The walk ends after trying this many places, which runs of one program never come near.
const MOST_TRIES: usize = 200_000_000;

/// Rounds of a loop that only the larger run has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Surplus {
    pub events: Range<usize>,
    /// The events in a round.
    pub period: usize,
}

#[derive(Debug, Default)]
pub struct Matching {
    /// For each tensor of the larger run, the same tensor in the smaller.
    pub partners: Vec<Option<usize>>,
    /// In order.
    pub surpluses: Vec<Surplus>,
    /// The share of the smaller run's allocations that the larger has too.
    pub found_share: f64,
}

struct Walk<'a> {
    small: &'a History,
    large: &'a History,
    /// The most that a size can have grown by.
    growth: f64,
}

impl Matching {
    pub fn of(small: &History, large: &History) -> Matching {
        let ratio = large.value as f64 / small.value as f64;
        let walk = Walk { small, large, growth: ratio * ratio * 1.1 };
        let (mut pairs, mut surpluses) = (Vec::new(), Vec::new());
        let (mut i, mut j, mut tries, mut agreed) = (0, 0, 0, 0);
        while i < small.events.len() && j < large.events.len() && tries < MOST_TRIES {
            if walk.agree(i, j) {
                pairs.push((i, j));
                (i, j, agreed) = (i + 1, j + 1, agreed + 1);
                continue;
            }
            tries += LOOKALIKES * LONGEST_ROUND;
            if let Some(surplus) = walk.more_rounds(i, j, agreed.min(LOOKALIKES)) {
                let back = j - surplus.events.start;
                pairs.truncate(pairs.len() - back);
                (i, j) = (i - back, surplus.events.end);
                surpluses.push(surplus);
            } else {
                let (small_left, large_left) = (small.events.len() - i, large.events.len() - j);
                let resumes = |&(di, dj): &(usize, usize)| {
                    tries += 1;
                    let needed = if di + dj <= FEW { AGREEING_NEARBY } else { AGREEING };
                    di <= small_left
                        && dj <= large_left
                        && walk.agreeing(i + di, j + dj, needed) == needed
                };
                let skip = skips(small_left + large_left).find(resumes);
                let (di, dj) = skip.unwrap_or((AGREEING, AGREEING));
                (i, j) = (i + di, j + dj);
            }
            agreed = 0;
        }

        let mut partners = vec![None; large.tensors.len()];
        for (a, b) in pairs.into_iter().map(|(i, j)| (small.events[i], large.events[j])) {
            if !b.is_free {
                partners[b.tensor] = Some(a.tensor);
            }
        }
        walk.reorder(&mut partners, &surpluses);
        let found = partners.iter().flatten().count();
        Matching {
            partners,
            surpluses,
            found_share: found as f64 / small.tensors.len().max(1) as f64,
        }
    }
}

impl Walk<'_> {
    fn agree(&self, i: usize, j: usize) -> bool {
        match (self.small.at(i), self.large.at(j)) {
            (Some((a, a_frees)), Some((b, b_frees))) => {
                (a.site, a_frees) == (b.site, b_frees)
                    && b.size.most_bytes >= a.size.least_bytes
                    && b.size.least_bytes as f64 <= a.size.most_bytes as f64 * self.growth
            }
            (a, b) => a.is_none() && b.is_none(),
        }
    }

    /// How many events agree from here on, up to `most`.
    fn agreeing(&self, i: usize, j: usize, most: usize) -> usize {
        (0..most).take_while(|n| self.agree(i + n, j + n)).count()
    }

    /// The runs part at `i` and `j`, or up to `most_back` events before. Finds the repeats in the
    /// larger run there after which both agree for longest.
    fn more_rounds(&self, i: usize, j: usize, most_back: usize) -> Option<Surplus> {
        let mut best: Option<(usize, Surplus)> = None;
        for back in 0..=most_back {
            let start = j - back;
            for period in 1..=start.min(LONGEST_ROUND) {
                let repeats = (start..).take_while(|&place| self.large.repeats(place, period));
                let end = start + repeats.count() / period * period;
                if end == start {
                    continue;
                }
                let gain = self.agreeing(i - back, end, back + 2 * AGREEING).saturating_sub(back);
                if gain > best.as_ref().map_or(1, |best| best.0) {
                    best = Some((gain, Surplus { events: start..end, period }));
                }
                if gain == 2 * AGREEING {
                    return best.map(|best| best.1);
                }
            }
        }
        best.map(|best| best.1)
    }

    /// Threads may make their tensors in another order in each run, so that the walk pairs some
    /// wrongly or not at all. Gives those a partner whose size follows a plain law, if one is near.
    fn reorder(&self, partners: &mut [Option<usize>], surpluses: &[Surplus]) {
        let (small, large) = (&self.small.tensors, &self.large.tensors);
        let is_plain = |a: usize, b: usize| Growth::is_power(&[small[a].size, large[b].size]);
        let mut owners: HashMap<usize, usize> =
            partners.iter().enumerate().filter_map(|(b, a)| Some(((*a)?, b))).collect();
        let mut near = 0;
        for b in 0..large.len() {
            near = partners[b].unwrap_or(near);
            let later = surpluses.partition_point(|own| own.events.end <= large[b].born);
            if partners[b].is_some_and(|a| is_plain(a, b))
                || surpluses.get(later).is_some_and(|own| own.events.contains(&large[b].born))
            {
                continue;
            }
            let suits = |&a: &usize| {
                small
                    .get(a)
                    .is_some_and(|own| (own.site, own.role) == (large[b].site, large[b].role))
                    && is_plain(a, b)
                    && owners.get(&a).is_none_or(|&other| !is_plain(a, other))
            };
            let around = (0..FARTHEST_TENSORS).flat_map(|n| [near + n, near.wrapping_sub(n)]);
            let Some(a) = around.into_iter().find(suits) else { continue };
            if let Some(other) = owners.insert(a, b) {
                partners[other] = None;
            }
            if let Some(former) = partners[b].replace(a) {
                owners.remove(&former);
            }
        }
    }
}

/// How many events to skip in each run, shortest first.
fn skips(longest: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..=longest.min(LONGEST_SKIP)).flat_map(|both| {
        let edge = if both <= ANY_SKIP { both / 2 } else { FEW };
        (0..=edge).flat_map(move |few| [(few, both - few), (both - few, few)])
    })
}
