//! The rows of a report, in order.

use std::cmp::Reverse;

use poolscope_schema::StackId;
use serde::Serialize;

use super::request::Request;
use crate::analysis::sites::{Calls, Site, Weight};
use crate::analysis::state::sum;

/// A call site, or another group of blocks, which then has no frames.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub site: Site,
    /// What was asked for, where the pool says; the rest of `bytes` is rounding.
    pub requested_bytes: Option<u64>,
    #[serde(flatten)]
    pub change: Option<Change>,
    #[serde(flatten)]
    pub calls: Option<Calls>,
    /// The stacks that make up a call site.
    #[serde(skip)]
    pub members: Vec<Option<StackId>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Change {
    pub before_bytes: u64,
    pub before_blocks: u64,
    pub after_bytes: u64,
    pub after_blocks: u64,
}

/// One row's memory at both moments. With one moment, `before` is nothing.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tally {
    pub before: Weight,
    pub after: Weight,
    /// The blocks that the error comes from. Those that are live at both moments add none.
    pub uncertain: Weight,
}

impl Tally {
    pub fn growth(&self) -> i128 {
        i128::from(self.after.bytes()) - i128::from(self.before.bytes())
    }
}

#[derive(Default, Clone)]
pub(super) struct Ranking {
    pub grown: Vec<Row>,
    pub shrunk: Vec<Row>,
    /// The number of rows beyond the limit, and their bytes.
    pub others: (usize, u64),
    /// The number of rows whose change is within its error, and their net change.
    pub unclear: (usize, i128),
}

impl Ranking {
    /// Orders the tallies, and describes only those that are shown.
    pub fn of<K>(
        mut tallies: Vec<(K, Tally)>,
        request: &Request,
        describe: impl Fn(&K) -> Row,
    ) -> Ranking {
        let compares = request.since.is_some();
        let row = |(key, tally): &(K, Tally)| {
            let Tally { before, after, uncertain } = *tally;
            let (less, more) = if tally.growth() < 0 { (after, before) } else { (before, after) };
            let (bytes, blocks) =
                (more.bytes() - less.bytes(), more.blocks().saturating_sub(less.blocks()));
            let change = Change {
                before_bytes: before.bytes(),
                before_blocks: before.blocks(),
                after_bytes: after.bytes(),
                after_blocks: after.blocks(),
            };
            let described = describe(key);
            let requested = more.requested_bytes().zip(less.requested_bytes());
            Row {
                site: Site {
                    bytes,
                    blocks,
                    error_bytes: uncertain.error_bytes(),
                    ..described.site
                },
                requested_bytes: requested.map(|(more, less)| more.saturating_sub(less)),
                change: compares.then_some(change),
                ..described
            }
        };
        tallies.retain(|(_, tally)| !compares || tally.growth() != 0);
        let is_unclear = |(_, tally): &mut (K, Tally)| {
            compares && tally.growth().abs() <= tally.uncertain.margin_bytes().into()
        };
        let unclear = tallies.extract_if(.., is_unclear).map(|(_, tally)| tally.growth());
        let unclear = unclear.fold((0, 0), |(rows, bytes), growth| (rows + 1, bytes + growth));
        tallies.sort_by_key(|(_, tally)| Reverse(tally.growth()));
        let (grown, shrunk) = tallies.split_at(tallies.partition_point(|t| t.1.growth() >= 0));
        let (shown, others) = grown.split_at(grown.len().min(request.limit));
        Ranking {
            grown: shown.iter().map(row).collect(),
            shrunk: shrunk.iter().rev().take(request.limit).map(row).collect(),
            others: (others.len(), sum(others.iter().map(|(_, tally)| tally.growth() as u64))),
            unclear,
        }
    }
}
