//! The resident memory of two processes, compared by part and by holder.

use std::collections::BTreeMap;

use serde::Serialize;

use super::change::{Change, Holders};
use super::matching::{self, Pair};
use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::process::{Account, Holder, POOL, Part};
use crate::analysis::sites::{Grouping, Site};
use crate::trace::Trace;

/// RSS differs by this much between two runs of one program, for no reason of the program's.
const TRIFLE_BYTES: u128 = 4 << 20;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ProcessDiff {
    /// Their changes add up to that of RSS, which is `holders.live_bytes`.
    pub parts: Vec<PartDiff>,
    #[serde(flatten)]
    pub holders: Holders,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct PartDiff {
    pub part: Part,
    #[serde(flatten)]
    pub bytes: Change,
}

impl ProcessDiff {
    pub(super) fn of(
        traces: [&Trace; 2],
        at: &Moment,
        limit: usize,
        remarks: &mut Vec<String>,
    ) -> Result<ProcessDiff> {
        let accounts = Account::pair(traces.map(|trace| (trace, at)), Grouping::OwnLine)?;
        for (trace, account) in traces.iter().zip(&accounts) {
            let path = trace.path().display();
            remarks.extend(account.remarks.iter().map(|remark| format!("{path}: {remark}")));
        }
        let [was, is] = &accounts;
        let change =
            |bytes: &dyn Fn(&Account) -> u64| Change::new(Some(bytes(was)), Some(bytes(is)));
        let part = |part| PartDiff { part, bytes: change(&|own| own.parts.get(part)) };
        let [sites, rows] = [[&was.holders, &is.holders], [&was.rows, &is.rows]].map(|sides| {
            Part::ALL.into_iter().flat_map(|part| pair(sides.map(Vec::as_slice), part)).collect()
        });
        Ok(ProcessDiff {
            parts: Part::ALL.map(part).into(),
            holders: Holders {
                pool: POOL.to_owned(),
                before_at: was.at.description.clone(),
                after_at: is.at.description.clone(),
                live_bytes: change(&|own| own.rss_bytes),
                estimated: accounts.iter().any(|own| own.estimated_bytes > 0),
                ..Holders::ranked(sites, rows, limit)
            },
        })
    }

    /// True if much of the change in RSS is not the change of `pool`.
    pub fn outweighs(&self, pool: Option<&Holders>) -> bool {
        let change = self.holders.live_bytes.change.unwrap_or(0);
        let rest = change.abs_diff(pool.and_then(|pool| pool.live_bytes.change).unwrap_or(0));
        rest > TRIFLE_BYTES.max(change.unsigned_abs() / 4)
    }
}

/// Pairs the holders of one part: call sites as in a pool, and files and the like by their names.
fn pair(sides: [&[Holder]; 2], part: Part) -> Vec<Pair<'_>> {
    let (mut called, mut named) = ([Vec::new(), Vec::new()], BTreeMap::<&str, Vec<Pair>>::new());
    for (side, holders) in sides.into_iter().enumerate() {
        let sites = holders.iter().filter(|own| own.part == part).map(|own| &own.site);
        let (plain, sites): (Vec<&Site>, _) = sites.partition(|site| site.frames.is_empty());
        called[side] = sites;
        for site in plain {
            let pairs = named.entry(&site.name).or_default();
            let free = pairs.iter().position(|pair| pair[side].is_none()).unwrap_or(pairs.len());
            pairs.resize(pairs.len().max(free + 1), [None, None]);
            pairs[free][side] = Some(site);
        }
    }
    let mut pairs = matching::pair(&called[0], &called[1]);
    pairs.extend(named.into_values().flatten());
    pairs
}
