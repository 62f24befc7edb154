//! Call sites ranked by how often they allocate.

use std::cmp::Reverse;

use poolscope_schema::PoolId;
use serde::Serialize;

use super::ranking::Row;
use super::request::{By, Request};
use crate::analysis::moment::Position;
use crate::analysis::sites::{Group, Grouping, Site, Sort, StackCalls, Stacks};
use crate::analysis::state::sum;
use crate::trace::Trace;
use crate::{Error, Result, units};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Churn {
    pub pool: String,
    pub by: By,
    pub sort: Sort,
    /// The allocations that are counted lie between these. `None` is the start.
    pub since: Option<Position>,
    pub at: Position,
    pub filter: Option<String>,
    /// The totals of the selected allocations, exact unless the heap is light.
    pub allocations: u64,
    pub temporary: Option<u64>,
    pub allocated_bytes: u64,
    /// The rows rest on sampled stacks.
    pub estimated: bool,
    /// The most first. A row's `bytes` and `blocks` sum the blocks that it is ranked by.
    pub sites: Vec<Row>,
    /// The same, with a site that makes most of the calls split into its parts.
    pub rows: Vec<Row>,
    /// The sites and the rows beyond the limit, and the blocks that those rows are ranked by.
    pub other_sites: usize,
    pub other_rows: usize,
    pub other_blocks: u64,
    /// The blocks that `--focus` left out.
    pub unfocused_blocks: u64,
    pub remarks: Vec<String>,
}

impl Churn {
    /// Counts from `request.since`, or from the start, to `request.at`.
    pub fn of(trace: &Trace, pool: PoolId, request: &Request, sort: Sort) -> Result<Churn> {
        let by = request.by.unwrap_or(By::Site);
        if !by.uses_stacks() {
            return Err(Error::usage(
                "calls are counted only by site or by stack",
                "leave out --by",
            ));
        }
        by.check(trace, pool)?;
        sort.check(trace, pool)?;
        let (since, at) = request.moments(trace, pool)?;
        let mut remarks = Vec::new();
        let calls = count(trace, pool, since.as_ref(), &at, request, &mut remarks);
        let (counts, blocks) = (calls.weights(sort), calls.blocks(sort));
        let mut stacks = Stacks::resolve(trace, counts.stack_ids());
        stacks.split(&counts);
        remarks.extend_from_slice(stacks.remarks());

        let mut unfocused_blocks = 0;
        let mut rank = |grouping| {
            let mut groups = Group::all(&stacks, &counts, grouping);
            let unfocused = groups.pop_if(|group| stacks.is_unfocused(group.leader));
            unfocused_blocks = unfocused.map_or(0, |group| group.weight.blocks());
            groups.retain(|group| group.weight.blocks() > 0);
            let others = groups.split_off(groups.len().min(request.limit));
            let row = |group: Group| {
                let bytes = sum(group.members.iter().map(|&stack| blocks.get(stack).bytes()));
                let calls = calls.of_stacks(&group.members);
                let blocks = if sort == Sort::Temporary {
                    calls.temporary.unwrap_or(0)
                } else {
                    calls.allocations
                };
                let site = Site { bytes, blocks, ..group.site(&stacks) };
                Row { site, calls: Some(calls), members: group.members, ..Row::default() }
            };
            let mut rows: Vec<Row> = groups.into_iter().map(row).collect();
            rows.sort_by_key(|row| Reverse(row.site.blocks));
            (rows, others.len(), sum(others.iter().map(|group| group.weight.blocks())))
        };
        let [(sites, other_sites, _), (rows, other_rows, other_blocks)] = match by {
            By::Stack => [Grouping::Stack; 2].map(&mut rank),
            _ => [Grouping::OwnLine, Grouping::Row].map(&mut rank),
        };
        Ok(Churn {
            pool: trace.meta().pool(pool).map(|pool| pool.name.clone()).unwrap_or_default(),
            by,
            sort,
            since,
            at,
            filter: request.selection.description().map(str::to_owned),
            allocations: calls.allocations,
            temporary: Some(calls.temporary).filter(|_| !calls.is_light),
            allocated_bytes: calls.allocated_bytes,
            estimated: calls.is_sampled || calls.is_light,
            sites,
            rows,
            other_sites,
            other_rows,
            other_blocks,
            unfocused_blocks,
            remarks,
        })
    }
}

/// The calls between two moments, with a remark on any that the trace has lost.
pub(super) fn count(
    trace: &Trace,
    pool: PoolId,
    since: Option<&Position>,
    at: &Position,
    request: &Request,
    remarks: &mut Vec<String>,
) -> StackCalls {
    let seqs = since.map_or(0, |since| since.next_seq)..at.next_seq;
    if let Some(first) = trace.detail_begins().filter(|&first| first > seqs.start) {
        let first = units::count(first);
        remarks.push(format!(
            "calls are counted from event {first} on: a disk budget took the earlier ones"
        ));
    }
    if trace.meta().gaps.iter().any(|(gap, _)| seqs.contains(&gap.seq)) {
        remarks.push("some events were lost, so the counts of calls may be too low".to_owned());
    }
    StackCalls::of(trace, pool, seqs, &request.selection)
}
