//! Live blocks ranked by call site or by stack.

use std::cmp::Reverse;

use foldhash::HashSet;
use poolscope_schema::note::Block;
use poolscope_schema::{PoolId, StackId};

use super::{Live, Ranking, Request, Tally};
use crate::analysis::sites::{Group, Grouping, Stacks, Weight, Weights};
use crate::trace::Trace;

pub(super) fn rank(
    trace: &Trace,
    pool: PoolId,
    grouping: Grouping,
    moments: [&Live; 2],
    request: &Request,
) -> Ranking {
    let [before, after] = moments.map(|live| &live.by_stack);
    let mut both = before.clone();
    both.merge(after);
    let differing = request.since.as_ref().map(|_| differing(trace, pool, moments));
    let uncertain = differing.as_ref().unwrap_or(after);

    let stacks = Stacks::resolve(trace, both.stack_ids());
    let total = |weights: &Weights, members: &[Option<StackId>]| {
        let mut total = Weight::default();
        members.iter().for_each(|&stack| total.merge(&weights.get(stack)));
        total
    };
    let tally = |members: &[Option<StackId>]| Tally {
        before: total(before, members),
        after: total(after, members),
        error_bytes: total(uncertain, members).error_bytes(),
    };
    let tallies = Group::all(&stacks, &both, grouping).into_iter().map(|mut group| {
        // The stack to show is the one that did most of what the site did.
        let whole = tally(&group.members);
        let part = |stack: &Option<StackId>| tally(&[*stack]).growth() * whole.growth().signum();
        group.leader = group.members.iter().copied().min_by_key(|s| Reverse(part(s))).flatten();
        (group, whole)
    });
    let all_older = !moments.iter().any(|live| live.lacks_recorded_stacks)
        && trace.detail_begins().is_none()
        && trace.pool_summary(pool).is_some();
    let describe = |group: &Group| {
        let mut site = group.site(&stacks);
        if all_older && group.members == [None] {
            site.name = "(no stack: older than the history)".to_owned();
        }
        site
    };
    Ranking {
        estimated: both.is_estimated(),
        in_doubt: both.is_in_doubt(),
        remarks: stacks.remarks().to_vec(),
        ..Ranking::of(tallies.collect(), request, describe)
    }
}

/// The blocks that are live at only one of the moments. Those live at both cancel, and so does
/// their sampling error.
fn differing(trace: &Trace, pool: PoolId, [before, after]: [&Live; 2]) -> Weights {
    let mut weights = Weights::new(trace, pool);
    for (live, other) in [(before, after), (after, before)] {
        let is_shared = |block: &Block| {
            let found = other.drawn.binary_search_by_key(&block.address, |other| other.address);
            found.is_ok_and(|index| other.drawn[index].seq == block.seq)
        };
        let own = live.drawn.iter().filter(|block| !is_shared(block));
        own.for_each(|block| weights.add_block(block));
        let unchanged: HashSet<_> = other.site_totals.iter().collect();
        let changed = live.site_totals.iter().filter(|total| !unchanged.contains(total));
        changed.for_each(|total| weights.add_total(total));
    }
    weights
}
