//! The account over the whole run, a point for each census.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::book::Detail;
use super::censuses::Taken;
use super::holders::{Holder, holders, share_out_unsampled, stack_ids};
use super::join::{Between, join};
use super::ledger::Ledger;
use super::parts::{Part, Parts};
use super::tally::Tally;
use crate::analysis::sites::{Grouping, Stacks};
use crate::analysis::state::sum;
use crate::trace::Trace;

/// A few seconds of joining. Where so many blocks are live that it would take more, censuses are
/// passed over evenly, but never the highest or the last.
const MOST_JOINED_ENTRIES: usize = 20_000_000;
/// With their holders, more points than this would take much memory and show nothing more.
const MOST_STACKED_POINTS: usize = 400;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Point {
    pub seq: u64,
    pub time_us: u64,
    pub rss_bytes: u64,
    pub parts: Parts,
    pub swapped_bytes: u64,
    /// RSS with each shared page divided among its processes, where that was measured.
    pub proportional_bytes: Option<u64>,
    /// A budget took this census's events, so the parts follow from the pools' totals alone.
    pub is_estimate: bool,
}

pub fn history(trace: &Trace) -> Vec<Point> {
    let mut points = Vec::new();
    for_each_tally(trace, usize::MAX, |point, _| points.push(point));
    points
}

/// The largest holders over time.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Stacked {
    pub points: Vec<Point>,
    /// Each holder as it was at its largest, with its bytes at every point. Largest first.
    pub holders: Vec<(Holder, Vec<u64>)>,
    /// At each point, what the other holders have.
    pub other_bytes: Vec<u64>,
}

impl Stacked {
    pub fn of(trace: &Trace, most_holders: usize) -> Stacked {
        let (mut points, mut tallies) = (Vec::new(), Vec::new());
        for_each_tally(trace, MOST_STACKED_POINTS, |point, mut tally| {
            share_out_unsampled(trace, &mut tally);
            points.push(point);
            tallies.push(tally);
        });
        let stacks = Stacks::resolve(trace, tallies.iter().flat_map(stack_ids));
        let mut series: BTreeMap<(Part, String), (Holder, Vec<u64>)> = BTreeMap::new();
        for (index, tally) in tallies.into_iter().enumerate() {
            for holder in holders(trace, &stacks, &tally, Grouping::OwnLine) {
                let new = || (holder.clone(), vec![0; points.len()]);
                let own = series.entry((holder.part, holder.site.name.clone())).or_insert_with(new);
                own.1[index] += holder.site.bytes;
                if holder.site.bytes > own.0.site.bytes {
                    own.0 = holder;
                }
            }
        }
        let mut holders: Vec<_> = series.into_values().filter(|own| own.0.site.bytes > 0).collect();
        holders.sort_by_key(|own| Reverse(own.0.site.bytes));
        holders.truncate(most_holders);
        let other = |(index, point): (usize, &Point)| {
            point.rss_bytes.saturating_sub(sum(holders.iter().map(|own| own.1[index])))
        };
        Stacked { other_bytes: points.iter().enumerate().map(other).collect(), points, holders }
    }
}

fn for_each_tally(trace: &Trace, most_points: usize, mut visit: impl FnMut(Point, Tally)) {
    let all = Taken::all(trace);
    let highest = (0..all.len()).max_by_key(|&index| all[index].census.rss_bytes);
    let (seqs, mut joined): (Vec<u64>, usize) = (all.iter().map(|own| own.seq).collect(), 0);
    Ledger::walk(trace, &seqs, Detail::All, |index, ledger| {
        let is_due = joined <= MOST_JOINED_ENTRIES / all.len() * index
            && index.is_multiple_of(all.len().div_ceil(most_points));
        if !is_due && Some(index) != highest && index + 1 < all.len() {
            return;
        }
        joined += ledger.entries();
        let Taken { seq, time_us, census } = all[index];
        let mut tally =
            join(trace, &ledger.layers(), &all[index].pages(trace), &Between::default());
        tally.top_up(census.rss_bytes);
        let (parts, is_outlined) =
            (tally.parts(), trace.detail_begins().is_some_and(|begins| seq < begins));
        let point = Point {
            seq,
            time_us,
            rss_bytes: parts.total(),
            parts,
            swapped_bytes: census.swapped_bytes,
            proportional_bytes: census.sharing.map(|sharing| sharing.proportional_bytes),
            is_estimate: is_outlined && !trace.checkpoints().iter().any(|own| own.seq == seq),
        };
        visit(point, tally);
    });
}
