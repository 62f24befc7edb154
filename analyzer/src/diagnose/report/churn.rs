//! The call sites that allocate most often, and those that make the most temporary blocks.

use poolscope_schema::{Kind, PoolId};
use serde::Serialize;

use super::Detail;
use super::calls::{Calls, Members};
use super::flame::Flame;
use super::holders::STACKS_PER_ROW;
use crate::analysis::sites::{self, Group, Grouping, Sort, StackCalls, Stacks, Weights};
use crate::analysis::state::{Selection, sum};
use crate::trace::Trace;

const MOST_ROWS: usize = 50;
/// Counting takes a pass over the events, and memory for each live block that has a stack.
const MOST_SAMPLED_ALLOCATIONS: u64 = 25_000_000;
const MOST_EXACT_ALLOCATIONS: u64 = 4_000_000;

#[derive(Debug, Clone, Serialize)]
pub struct ChurnView {
    pub sort: Sort,
    /// The blocks that `sort` counts, in all rows.
    pub total: u64,
    pub estimated: bool,
    /// A budget took the earlier events, so only the last stretch is counted.
    pub is_partial: bool,
    pub rows: Vec<ChurnRow>,
    pub other_rows: usize,
    pub calls: Calls,
    pub flame: Option<Flame>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ChurnRow {
    pub name: String,
    #[serde(flatten)]
    pub counts: sites::Calls,
}

impl ChurnView {
    /// One for each count that the pool can give. If the trace is too long for that, `omissions` says so.
    pub(super) fn all(
        trace: &Trace,
        pool: PoolId,
        detail: Detail,
        omissions: &mut Vec<String>,
    ) -> Vec<ChurnView> {
        let estimated = Weights::new(trace, pool).is_estimated();
        let kept = trace.pieces().iter().filter(|piece| !piece.is_outline);
        let allocations =
            sum(kept
                .filter_map(|piece| Some(trace.summary(piece).pool(pool)?.count(Kind::Allocate))));
        if trace.meta().stacks.is_empty() {
            return Vec::new();
        } else if allocations
            > if estimated { MOST_SAMPLED_ALLOCATIONS } else { MOST_EXACT_ALLOCATIONS }
        {
            omissions.push(
                "To rank call sites by their calls, run `poolscope top --sort allocations`.".into(),
            );
            return Vec::new();
        }
        let counted = StackCalls::of(trace, pool, 0..trace.end_seq(), &Selection::default());
        let mut stacks = Stacks::resolve(trace, counted.stack_ids());
        let view = |sort: Sort| {
            sort.check(trace, pool).ok()?;
            let counts = counted.weights(sort);
            stacks.split(&counts);
            let mut groups = Group::all(&stacks, &counts, Grouping::Row);
            groups.retain(|group| group.weight.blocks() > 0);
            let other_rows = groups.split_off(groups.len().min(detail.rows.min(MOST_ROWS))).len();
            let all: Members = counts
                .largest_first()
                .iter()
                .map(|own| (own.0, own.1.blocks()))
                .filter(|own| own.1 > 0)
                .collect();
            let members = |group: &Group| -> Members {
                group
                    .members
                    .iter()
                    .map(|&stack| (stack, counts.get(stack).blocks()))
                    .filter(|own| own.1 > 0)
                    .collect()
            };
            let row = |group: &Group| ChurnRow {
                name: group.site(&stacks).full_name(),
                counts: counted.of_stacks(&group.members),
            };
            let (most, root) = (
                groups.len() * STACKS_PER_ROW,
                if sort == Sort::Temporary { "all temporary blocks" } else { "all allocations" },
            );
            Some(ChurnView {
                sort,
                total: sum(all.iter().map(|own| own.1)),
                estimated,
                is_partial: trace.detail_begins().is_some(),
                rows: groups.iter().map(row).collect(),
                other_rows,
                calls: Calls::of(&groups.iter().map(members).collect::<Vec<_>>(), &stacks, most),
                flame: Flame::of(root, &all, &stacks, detail.rows * STACKS_PER_ROW),
            })
        };
        [Sort::Allocations, Sort::Temporary].into_iter().filter_map(view).collect()
    }
}
