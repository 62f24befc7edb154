//! Resident memory ranked by call site, at a moment or between two.

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::PoolId;
use serde::Serialize;

use super::account::Account;
use super::book::Detail;
use super::censuses::{has_census, peak_rss};
use super::holders::Holder;
use super::parts::{Part, Parts};
use crate::analysis::moment::{Moment, Position};
use crate::analysis::outcome;
use crate::analysis::sites::{Frame, Grouping, Site};
use crate::analysis::state::sum;
use crate::trace::Trace;
use crate::{Error, Result};

/// A pool that is within this much of the process, or within a quarter, tells its story well enough.
const TRIFLE_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ProcessTop {
    pub pool: &'static str,
    /// Without its holders, which are in `sites`.
    #[serde(flatten)]
    pub account: Account,
    pub since: Option<Earlier>,
    /// Largest first. With `since`, those that grew, and their `bytes` are the growth.
    pub sites: Vec<ProcessRow>,
    /// The rows beyond the limit, and those whose growth is within its error.
    pub other_sites: usize,
    pub other_bytes: u64,
    /// As `sites`, but with a call site that holds most of the memory split into its parts.
    pub rows: Vec<ProcessRow>,
    pub other_rows: usize,
    pub other_row_bytes: u64,
    /// The resident bytes that have a call site.
    pub sited_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Earlier {
    pub at: Position,
    pub rss_bytes: u64,
    pub parts: Parts,
    /// The rows that hold less than they did, whose `bytes` are the fall. Largest first.
    pub shrunk: Vec<ProcessRow>,
    pub shrunk_rows: Vec<ProcessRow>,
}

/// All that one call site holds, in whichever pools; or a holder that is no call site.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ProcessRow {
    /// Its part and pool are those in which it holds the most.
    #[serde(flatten)]
    pub holder: Holder,
    /// Every part in which it holds something, the largest first.
    pub parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_bytes: Option<u64>,
}

/// Equal for the holders of one row.
fn key(site: &Site, grouping: Grouping) -> (String, Vec<Frame>) {
    let frames = if grouping == Grouping::Stack {
        site.frames.clone()
    } else {
        site.own().cloned().into_iter().collect()
    };
    (site.name.clone(), frames)
}

fn rows(holders: Vec<Holder>, grouping: Grouping) -> Vec<ProcessRow> {
    let (mut rows, mut indexes) = (Vec::<ProcessRow>::new(), HashMap::default());
    for holder in holders {
        let index = *indexes.entry(key(&holder.site, grouping)).or_insert(rows.len());
        let Some(row) = rows.get_mut(index) else {
            rows.push(ProcessRow {
                parts: vec![holder.part],
                holder,
                before_bytes: None,
                after_bytes: None,
            });
            continue;
        };
        let (site, more) = (&mut row.holder.site, holder.site);
        (site.bytes, site.blocks) =
            (sum([site.bytes, more.bytes]), sum([site.blocks, more.blocks]));
        (site.stacks, site.error_bytes) =
            (site.stacks + more.stacks, site.error_bytes.max(more.error_bytes));
        row.holder.untouched_bytes = sum([row.holder.untouched_bytes, holder.untouched_bytes]);
        if more.bytes > site.bytes / 100 && !row.parts.contains(&holder.part) {
            row.parts.push(holder.part);
        }
    }
    rows.sort_by_key(|row| Reverse(row.holder.site.bytes));
    rows
}

/// The rows that grew and those that shrank, each with the difference as its bytes.
fn differences(
    before: Vec<ProcessRow>,
    after: Vec<ProcessRow>,
    grouping: Grouping,
) -> [Vec<ProcessRow>; 2] {
    let mut pairs: HashMap<_, (ProcessRow, [u64; 2], f64)> = HashMap::default();
    for (rows, side) in [(after, 1), (before, 0)] {
        for row in rows {
            let Site { bytes, error_bytes, .. } = row.holder.site;
            let pair = pairs.entry(key(&row.holder.site, grouping)).or_insert((row, [0; 2], 0.0));
            (pair.1[side], pair.2) = (bytes, pair.2.hypot(error_bytes.unwrap_or(0) as f64));
        }
    }
    let mut lists = [Vec::new(), Vec::new()];
    for (mut row, [before, after], error) in
        pairs.into_values().filter(|pair| pair.1[0] != pair.1[1])
    {
        (row.before_bytes, row.after_bytes) = (Some(before), Some(after));
        row.holder.site.bytes = before.abs_diff(after);
        row.holder.site.error_bytes = Some(error as u64).filter(|&bytes| bytes > 0);
        lists[usize::from(after < before)].push(row);
    }
    for list in &mut lists {
        list.sort_by_cached_key(|row| {
            (Reverse(row.holder.site.bytes), row.holder.site.name.clone())
        });
    }
    lists
}

/// The rows of one grouping that are shown, and the number and the bytes of the others.
struct Listed {
    shown: Vec<ProcessRow>,
    shrunk: Vec<ProcessRow>,
    others: (usize, u64),
}

impl Listed {
    fn of(
        before: Option<Vec<Holder>>,
        after: Vec<Holder>,
        grouping: Grouping,
        limit: usize,
    ) -> Listed {
        let [mut shown, mut shrunk] = match before {
            Some(before) => differences(rows(before, grouping), rows(after, grouping), grouping),
            None => [rows(after, grouping), Vec::new()],
        };
        let is_unclear = |row: &ProcessRow| {
            let site = &row.holder.site;
            row.before_bytes.is_some()
                && site.error_bytes.is_some_and(|error| site.bytes / 2 <= error)
        };
        let mut others: Vec<ProcessRow> = shown.extract_if(.., |row| is_unclear(row)).collect();
        others.extend(shown.split_off(shown.len().min(limit)));
        shrunk.retain(|row| !is_unclear(row));
        shrunk.truncate(limit);
        Listed {
            shown,
            shrunk,
            others: (others.len(), sum(others.iter().map(|row| row.holder.site.bytes))),
        }
    }
}

impl ProcessTop {
    pub fn of(
        trace: &Trace,
        at: &Moment,
        since: Option<&Moment>,
        grouping: Grouping,
        limit: usize,
    ) -> Result<ProcessTop> {
        let (mut before, mut account) = match since {
            Some(since) => {
                let [before, after] = Account::pair([(trace, since), (trace, at)], grouping)?;
                (Some(before), after)
            }
            None => (None, Account::grouped(trace, at, grouping, None)?),
        };
        if let Some(before) = &before {
            if before.time_us > account.time_us {
                return Err(Error::usage(
                    format!("{} comes after {}", before.at.description, account.at.description),
                    "give the earlier moment to --since, and the later one to --at",
                ));
            }
            let older = before.remarks.iter().filter(|remark| !account.remarks.contains(remark));
            account.remarks.extend(
                older.map(|remark| format!("at the earlier moment, {remark}")).collect::<Vec<_>>(),
            );
        }
        let sited = account.holders.iter().filter(|holder| !holder.site.frames.is_empty());
        let sited_bytes = sum(sited.map(|holder| holder.site.bytes));
        let mut list = |take: fn(&mut Account) -> Vec<Holder>| {
            Listed::of(before.as_mut().map(take), take(&mut account), grouping, limit)
        };
        let sites = list(|own| std::mem::take(&mut own.holders));
        let rows = list(|own| std::mem::take(&mut own.rows));
        Ok(ProcessTop {
            pool: "process",
            account,
            since: before.map(|before| Earlier {
                at: before.at,
                rss_bytes: before.rss_bytes,
                parts: before.parts,
                shrunk: sites.shrunk,
                shrunk_rows: rows.shrunk,
            }),
            sites: sites.shown,
            other_sites: sites.others.0,
            other_bytes: sites.others.1,
            rows: rows.shown,
            other_rows: rows.others.0,
            other_row_bytes: rows.others.1,
            sited_bytes,
        })
    }
}

/// What the process's account adds to that of one pool, where the two differ much.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Beside {
    pub at: Position,
    pub rss_bytes: u64,
    /// How much of that the pool's live blocks are.
    pub pool_bytes: u64,
    pub is_estimate: bool,
    /// The largest holders outside the pool.
    pub outside: Vec<ProcessRow>,
    /// The pool's call sites that have left the most untouched.
    pub untouched: Vec<ProcessRow>,
}

impl Beside {
    const ROWS: usize = 3;

    /// `allocated_bytes` is the pool's total at `moment`.
    pub fn of(
        trace: &Trace,
        pool: PoolId,
        moment: &Moment,
        allocated_bytes: u64,
    ) -> Option<Beside> {
        let differ = |a: u64, b: u64| a.abs_diff(b) > TRIFLE_BYTES.max(a.max(b) / 4);
        let description = trace.meta().description(pool);
        let is_comparable =
            !description.is_on_device() && !description.is_mappings() && has_census(trace);
        if !is_comparable {
            return None;
        }
        // Untouched blocks and memory outside the pool can cancel, so equal totals are not enough.
        let mappings = trace.meta().mappings.iter();
        let mapped_bytes = sum(mappings.map(|own| outcome::peak_allocated_bytes(trace, own)));
        if !differ(peak_rss(trace)?.bytes, allocated_bytes)
            && !differ(allocated_bytes.saturating_add(mapped_bytes), allocated_bytes)
        {
            return None;
        }
        let name = &trace.meta().pool(pool)?.name;
        let least_untouched_bytes = TRIFLE_BYTES.max(allocated_bytes / 10);
        let account =
            |detail| Account::in_detail(trace, moment, Grouping::OwnLine, None, detail).ok();
        // The pool's small blocks matter only to its own rows, and to which other site is split.
        let suffices = |quick: &Account| {
            let is_outside = |own: &&Holder| own.pool.as_ref() != Some(name);
            let inside = quick.holders.iter().filter(|own| !is_outside(own));
            sum(inside.map(|own| own.untouched_bytes)) <= least_untouched_bytes
                && quick.rows.iter().filter(is_outside).eq(quick.holders.iter().filter(is_outside))
        };
        let account =
            account(Detail::Outside(pool)).filter(suffices).or_else(|| account(Detail::All))?;
        let (inside, outside): (Vec<_>, Vec<_>) =
            account.rows.into_iter().partition(|own| own.pool.as_ref() == Some(name));
        let pool_bytes = sum(inside.iter().map(|own| own.site.bytes));

        let mut outside = rows(outside, Grouping::OwnLine);
        outside.retain(|row| {
            differ(account.rss_bytes, pool_bytes) && row.holder.site.bytes >= account.rss_bytes / 50
        });
        outside.truncate(Beside::ROWS);
        let mut untouched = rows(inside, Grouping::OwnLine);
        untouched.retain(|row| row.holder.untouched_bytes > least_untouched_bytes);
        untouched.sort_by_key(|row| Reverse(row.holder.untouched_bytes));
        untouched.truncate(Beside::ROWS);
        (!outside.is_empty() || !untouched.is_empty()).then_some(Beside {
            at: account.at,
            rss_bytes: account.rss_bytes,
            pool_bytes,
            is_estimate: account.estimated_bytes > 0,
            outside,
            untouched,
        })
    }
}
