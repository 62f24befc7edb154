//! How a figure, and the call sites behind it, differ between two runs.

use std::cmp::Reverse;

use serde::Serialize;

use super::matching::Pair;
use crate::analysis::sites::Frame;

/// A figure in both runs. `None` is unknown, or absent from that run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Change {
    pub before: Option<u64>,
    pub after: Option<u64>,
    pub change: Option<i128>,
}

impl Change {
    pub fn new(before: Option<u64>, after: Option<u64>) -> Change {
        let change =
            before.zip(after).map(|(before, after)| i128::from(after) - i128::from(before));
        Change { before, after, change }
    }

    pub(super) fn of<T>(
        [before, after]: [Option<&T>; 2],
        figure: impl Fn(&T) -> Option<u64>,
    ) -> Change {
        Change::new(before.and_then(&figure), after.and_then(&figure))
    }
}

/// A call site in one run or in both.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SiteDiff {
    /// In the later run, if it is there.
    pub name: String,
    /// In the earlier run; `None` if it held nothing there.
    pub before_name: Option<String>,
    /// The larger site that this is a part of, such as `under main (train.py:9)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_of: Option<String>,
    pub before_bytes: u64,
    pub after_bytes: u64,
    pub change_bytes: i128,
    pub before_blocks: u64,
    pub after_blocks: u64,
    /// One standard error of the change, where stacks were sampled.
    pub error_bytes: Option<u64>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

/// Who holds the memory of one pool, at the same moment of each run.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Holders {
    pub pool: String,
    pub before_at: String,
    pub after_at: String,
    pub live_bytes: Change,
    pub estimated: bool,
    /// Those that changed, by the size of the change. Changes within their error come last.
    pub sites: Vec<SiteDiff>,
    /// The changed sites beyond the limit, and the sum of their changes.
    pub other_sites: usize,
    pub other_change_bytes: i128,
    pub unchanged_sites: usize,
    /// As `sites`, but with a site that holds most of the memory split into its parts, and without
    /// the changes that are within their error.
    pub rows: Vec<SiteDiff>,
    pub other_rows: usize,
    pub other_row_change_bytes: i128,
    /// The rows whose change is within its error, and the sum of their changes.
    pub unclear_rows: usize,
    pub unclear_change_bytes: i128,
}

impl Holders {
    /// The sites and the rows that changed most. The other fields are left to the caller.
    pub(super) fn ranked(sites: Vec<Pair>, rows: Vec<Pair>, limit: usize) -> Holders {
        let all_sites = sites.len();
        let [mut sites, mut rows] = [sites, rows].map(|pairs| {
            let mut changed: Vec<SiteDiff> = pairs.into_iter().filter_map(SiteDiff::of).collect();
            changed.retain(|site| site.change_bytes != 0);
            changed.sort_by_cached_key(|site| {
                (site.is_unclear(), Reverse(site.change_bytes.abs()), site.name.clone())
            });
            changed
        });
        let unchanged_sites = all_sites - sites.len();
        let cut = |list: &mut Vec<SiteDiff>, at: usize| {
            let rest = list.split_off(at.min(list.len()));
            (rest.len(), rest.iter().map(|site| site.change_bytes).sum::<i128>())
        };
        let (other_sites, other_change_bytes) = cut(&mut sites, limit);
        let clear = rows.partition_point(|row| !row.is_unclear());
        let (unclear_rows, unclear_change_bytes) = cut(&mut rows, clear);
        let (other_rows, other_row_change_bytes) = cut(&mut rows, limit);
        Holders {
            sites,
            other_sites,
            other_change_bytes,
            unchanged_sites,
            rows,
            other_rows,
            other_row_change_bytes,
            unclear_rows,
            unclear_change_bytes,
            ..Holders::default()
        }
    }
}

impl SiteDiff {
    fn is_unclear(&self) -> bool {
        self.error_bytes.is_some_and(|error| self.change_bytes.abs() < 2 * i128::from(error))
    }

    fn of([was, is]: Pair) -> Option<SiteDiff> {
        let shown = is.or(was)?;
        let [before_bytes, after_bytes] = [was, is].map(|site| site.map_or(0, |site| site.bytes));
        let errors = [was, is].into_iter().filter_map(|site| Some(site?.error_bytes? as f64));
        Some(SiteDiff {
            name: shown.name.clone(),
            before_name: was.map(|site| site.name.clone()),
            part_of: shown.whole().map(|(relation, whole)| format!("{relation} {whole}")),
            before_bytes,
            after_bytes,
            change_bytes: i128::from(after_bytes) - i128::from(before_bytes),
            before_blocks: was.map_or(0, |site| site.blocks),
            after_blocks: is.map_or(0, |site| site.blocks),
            error_bytes: errors.reduce(f64::hypot).map(|bytes| bytes.round() as u64),
            frames: shown.frames.clone(),
        })
    }
}
