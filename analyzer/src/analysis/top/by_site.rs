//! Live blocks ranked by call site or by stack.

use std::cmp::Reverse;

use foldhash::HashSet;
use poolscope_schema::note::Block;
use poolscope_schema::{PoolId, StackId};

use super::live::Live;
use super::ranking::{Ranking, Row, Tally};
use super::request::{By, Request};
use crate::analysis::sites::{Group, Grouping, Splits, StackCalls, Stacks, Weight, Weights};
use crate::trace::Trace;

#[derive(Default)]
pub(super) struct BySite {
    pub sites: Ranking,
    /// The same, with a site that holds most of the memory split into its parts.
    pub rows: Ranking,
    pub splits: Splits,
    pub estimated: bool,
    pub in_doubt: bool,
    /// At the later moment.
    pub stackless_bytes: u64,
    pub unfocused_bytes: u64,
    pub remarks: Vec<String>,
}

pub(super) fn rank(
    trace: &Trace,
    pool: PoolId,
    by: By,
    moments: [&Live; 2],
    calls: Option<&StackCalls>,
    request: &Request,
) -> BySite {
    let [before, after, uncertain] = &weigh(trace, pool, moments, request.since.is_some());
    let mut both = before.clone();
    both.merge(after);
    // A stack that holds nothing still adds to the calls of its site.
    for stack in calls.iter().flat_map(|calls| calls.stack_ids()) {
        both.add_weight(Some(stack), &Weight::default());
    }
    let mut stacks = Stacks::resolve(trace, both.stack_ids());
    match &request.splits {
        _ if by == By::Stack => {}
        Some(splits) => stacks.split_like(splits),
        None => stacks.split(&growth(before, after)),
    }

    let total = |weights: &Weights, members: &[Option<StackId>]| {
        let mut total = Weight::default();
        members.iter().for_each(|&stack| total.merge(&weights.get(stack)));
        total
    };
    let tally = |members: &[Option<StackId>]| Tally {
        before: total(before, members),
        after: total(after, members),
        uncertain: total(uncertain, members),
    };
    let all_older = !moments.iter().any(|live| live.lacks_recorded_stacks)
        && trace.detail_begins().is_none()
        && trace.pool_summary(pool).is_some();
    let describe = |group: &Group| {
        let mut site = group.site(&stacks);
        if all_older && group.members == [None] {
            site.name = "(no stack: older than the history)".to_owned();
        }
        let calls = calls.map(|calls| calls.of_stacks(&group.members));
        Row { site, calls, members: group.members.clone(), ..Row::default() }
    };
    let rank = |grouping| {
        let groups = Group::all(&stacks, &both, grouping).into_iter();
        let holds = |group: &Group| group.weight.bytes() > 0 || group.weight.blocks() > 0;
        let shown = groups.filter(|group| holds(group) && !stacks.is_unfocused(group.leader));
        let tallies = shown.map(|mut group| {
            // The stack to show is the one that did most of what the site did.
            let whole = tally(&group.members);
            let part =
                |stack: &Option<StackId>| tally(&[*stack]).growth() * whole.growth().signum();
            group.leader = group.members.iter().copied().min_by_key(|s| Reverse(part(s))).flatten();
            (group, whole)
        });
        Ranking::of(tallies.collect(), request, describe)
    };
    let sites = rank(if by == By::Stack { Grouping::Stack } else { Grouping::OwnLine });
    let unfocused: Vec<_> =
        after.stack_ids().map(Some).filter(|&s| stacks.is_unfocused(s)).collect();
    BySite {
        rows: if by == By::Stack { sites.clone() } else { rank(Grouping::Row) },
        sites,
        splits: stacks.splits(),
        estimated: both.is_estimated(),
        in_doubt: both.is_in_doubt(),
        stackless_bytes: after.get(None).bytes(),
        unfocused_bytes: total(after, &unfocused).bytes(),
        remarks: stacks.remarks().to_vec(),
    }
}

/// What each stack holds more than it did.
fn growth(before: &Weights, after: &Weights) -> Weights {
    let mut growth = Weights::default();
    for stack in after.stack_ids().map(Some) {
        let bytes = after.get(stack).bytes().saturating_sub(before.get(stack).bytes());
        growth.add_weight(stack, &Weight::exact(0, bytes));
    }
    growth
}

/// The weights at the earlier moment and at the later, and those of the blocks that are live at
/// only one. Blocks that are live at both cancel, and so does their sampling error.
///
/// The blocks that stayed, those that went and those that came are each scaled to their own exact
/// total, so that scaling never makes a site seem to have changed.
fn weigh(trace: &Trace, pool: PoolId, [before, after]: [&Live; 2], compares: bool) -> [Weights; 3] {
    let scaled = |mut weights: Weights| {
        weights.scale_to_total();
        weights
    };
    let joined = |first: &Weights, second: &Weights| {
        let mut both = first.clone();
        both.merge(second);
        both
    };
    if !compares {
        let after = scaled(after.by_stack.clone());
        return [Weights::new(trace, pool), after.clone(), after];
    }
    let [mut went, came] = [(before, after), (after, before)].map(|(live, other)| {
        let mut weights = Weights::new(trace, pool);
        let is_shared = |block: &Block| {
            let found = other.drawn.binary_search_by_key(&block.address, |other| other.address);
            found.is_ok_and(|index| other.drawn[index].seq == block.seq)
        };
        let own = live.drawn.iter().filter(|block| !is_shared(block));
        own.for_each(|block| weights.add_block(block));
        let unchanged: HashSet<_> = other.site_totals.iter().collect();
        let changed = live.site_totals.iter().filter(|total| !unchanged.contains(total));
        changed.for_each(|total| weights.add_total(total));
        weights
    });
    // A budget's totals by call site do not say which blocks stayed.
    let has_totals = !before.site_totals.is_empty() || !after.site_totals.is_empty();
    if has_totals || !after.by_stack.is_sampled() {
        return [
            before.by_stack.clone(),
            joined(&after.by_stack, &after.newer),
            joined(&went, &came),
        ];
    }
    went.add_undrawn_between(&before.by_stack, &after.by_stack);
    let [stayed, went, came] = [after.by_stack.clone(), went, after.newer.clone()].map(scaled);
    [joined(&stayed, &went), joined(&stayed, &came), joined(&went, &came)]
}
