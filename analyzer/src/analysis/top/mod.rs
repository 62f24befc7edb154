//! Who holds a pool's memory at a moment, or what grew between two.

mod by_property;
mod by_site;
mod churn;
mod live;
mod ranking;
mod request;

use poolscope_schema::PoolId;
use serde::Serialize;

use by_site::BySite;
pub use churn::Churn;
use live::Live;
pub use ranking::{Change, Row};
pub use request::{By, Request};

use super::moment::Position;
pub use super::sites::Sort;
use super::sites::Splits;
use super::state::Caveat;
use crate::trace::Trace;
use crate::{Result, units};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Top {
    pub pool: String,
    pub by: By,
    pub at: Position,
    pub filter: Option<String>,
    /// The pool's own total.
    pub allocated_bytes: u64,
    /// The selected blocks, exact even where the rows are estimates, unless the heap is light.
    pub live_bytes: u64,
    pub live_blocks: u64,
    /// One standard error of a light heap's `live_bytes`.
    pub live_error_bytes: Option<u64>,
    /// Active bytes in blocks whose allocation the trace does not hold.
    pub unlisted_bytes: u64,
    /// The rows rest on sampled stacks, or on a budget's totals by call site.
    pub estimated: bool,
    /// They rest on those totals, so they may be biased.
    #[serde(skip)]
    pub in_doubt: bool,
    /// Live bytes in those totals, which the filter can neither take nor refuse.
    pub undecided_bytes: u64,
    /// Live bytes that no stack accounts for, and those that `--focus` left out.
    pub stackless_bytes: u64,
    pub unfocused_bytes: u64,
    pub since: Option<Since>,
    /// Largest first. With `since`, those that grew, and their `bytes` are the growth.
    pub sites: Vec<Row>,
    /// The rows beyond the limit.
    pub other_sites: usize,
    pub other_bytes: u64,
    /// As `sites`, but with a site that holds most of the memory split into its parts.
    pub rows: Vec<Row>,
    pub other_rows: usize,
    pub other_row_bytes: u64,
    #[serde(skip)]
    pub splits: Splits,
    pub remarks: Vec<String>,
}

/// The earlier of two moments.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Since {
    pub at: Position,
    pub allocated_bytes: u64,
    pub live_bytes: u64,
    pub live_blocks: u64,
    /// How far [`Top::unlisted_bytes`] has fallen since. A site that replaced those blocks seems to
    /// have grown.
    pub unlisted_freed_bytes: u64,
    /// The rows that hold less than they did, whose `bytes` are the fall. Largest first.
    pub shrunk: Vec<Row>,
    pub shrunk_rows: Vec<Row>,
    /// The rows whose change is within its error, which are in no list, and their net change.
    pub unclear_rows: usize,
    pub unclear_change_bytes: i128,
}

impl Top {
    pub fn of(trace: &Trace, pool: PoolId, request: &Request) -> Result<Top> {
        let (since, at) = request.moments(trace, pool)?;
        let (by, fallback) = match (request.by, request.by.unwrap_or(By::Site).check(trace, pool)) {
            (by, Ok(())) => (by.unwrap_or(By::Site), None),
            (Some(_), Err(error)) => return Err(error),
            (None, Err(error)) => (By::Size, Some(error)),
        };
        let since_seq = since.as_ref().map(|since| since.next_seq);
        let live_at = |seq| Live::at(trace, pool, seq, since_seq, by, request);
        let (earlier, before) = since_seq.map(live_at).transpose()?.unzip();
        let before = before.unwrap_or_else(|| Live::nothing(trace, pool));
        let (state, after) = live_at(at.next_seq)?;

        let mut remarks: Vec<String> = state.caveats.iter().map(Caveat::to_string).collect();
        let older = earlier.iter().flat_map(|earlier| &earlier.caveats);
        let older = older.filter(|caveat| !state.caveats.contains(caveat));
        remarks.extend(older.map(|caveat| format!("at the earlier moment, {caveat}")));
        remarks
            .extend(fallback.map(|e| format!("{e}, so blocks are grouped by size: {}", e.help())));

        let undecided_bytes = request.selection.description().map_or(0, |_| state.summed_bytes());
        if undecided_bytes > 0 {
            let bytes = units::size(undecided_bytes);
            remarks.push(format!("the filter cannot be applied to the {bytes} in those totals, so they are not counted"));
        }
        let unlisted_freed_bytes = earlier
            .as_ref()
            .map_or(0, |earlier| earlier.unlisted_bytes.saturating_sub(state.unlisted_bytes));
        if unlisted_freed_bytes > 0 {
            remarks.push(format!(
                "{} of unlisted blocks were freed between the moments: a site that replaced them seems to have grown",
                units::size(unlisted_freed_bytes)
            ));
        }

        let moments = [&before, &after];
        let mut ranked = if by.uses_stacks() {
            let count = || churn::count(trace, pool, since.as_ref(), &at, request, &mut remarks);
            by_site::rank(
                trace,
                pool,
                by,
                moments,
                request.counts_calls.then(count).as_ref(),
                request,
            )
        } else {
            let sites = by_property::rank(trace, by, moments, request);
            BySite {
                rows: sites.clone(),
                sites,
                estimated: after.by_stack.is_light(),
                ..BySite::default()
            }
        };
        remarks.extend(ranked.remarks);
        let declared = trace.meta().pool(pool).cloned().unwrap_or_default();
        let rankings = [&mut ranked.sites, &mut ranked.rows].into_iter();
        for row in rankings.flat_map(|ranking| ranking.grown.iter_mut().chain(&mut ranking.shrunk))
        {
            row.requested_bytes = row.requested_bytes.filter(|_| declared.has_request_sizes);
        }
        Ok(Top {
            pool: declared.name,
            by,
            at,
            filter: request.selection.description().map(str::to_owned),
            allocated_bytes: state.totals.allocated_bytes,
            live_bytes: after.bytes,
            live_blocks: after.blocks,
            live_error_bytes: after.whole.error_bytes(),
            unlisted_bytes: state.unlisted_bytes,
            estimated: ranked.estimated,
            in_doubt: ranked.in_doubt,
            undecided_bytes,
            stackless_bytes: ranked.stackless_bytes,
            unfocused_bytes: ranked.unfocused_bytes,
            since: since.zip(earlier).map(|(at, earlier)| Since {
                at,
                allocated_bytes: earlier.totals.allocated_bytes,
                live_bytes: before.bytes,
                live_blocks: before.blocks,
                unlisted_freed_bytes,
                shrunk: ranked.sites.shrunk,
                shrunk_rows: ranked.rows.shrunk,
                unclear_rows: ranked.rows.unclear.0,
                unclear_change_bytes: ranked.rows.unclear.1,
            }),
            sites: ranked.sites.grown,
            other_sites: ranked.sites.others.0,
            other_bytes: ranked.sites.others.1,
            rows: ranked.rows.grown,
            other_rows: ranked.rows.others.0,
            other_row_bytes: ranked.rows.others.1,
            splits: ranked.splits,
            remarks,
        })
    }

    /// True if the pool's peak lies between the two moments, and most of the rise to it is gone.
    pub fn misses_growth(&self, trace: &Trace, pool: PoolId) -> bool {
        let peak = trace.pool_summary(pool).map(|own| own.peak_allocated);
        self.since.as_ref().zip(peak).is_some_and(|(since, peak)| {
            let rise = |bytes: u64| bytes.saturating_sub(since.allocated_bytes);
            (since.at.next_seq..self.at.next_seq).contains(&peak.seq)
                && rise(self.allocated_bytes) < rise(peak.bytes) / 2
        })
    }
}
