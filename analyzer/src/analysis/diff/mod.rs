//! Two runs compared: peaks by pool and phase, and the call sites that explain the change.

mod matching;

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::PoolId;
use serde::Serialize;

use super::moment::Moment;
use super::outcome::Status;
use super::sites::{Frame, Site};
use super::state::Selection;
use super::summary::{PhaseReport, PoolReport, TraceSummary};
use super::top::{self, Top};
use crate::Result;
use crate::scan::{FilterArgs, find_pool};
use crate::trace::Trace;

/// The highest of fewer samples than this says little about a run.
const FEWEST_SAMPLES: u64 = 4;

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

    fn of<T>([before, after]: [Option<&T>; 2], figure: impl Fn(&T) -> Option<u64>) -> Change {
        Change::new(before.and_then(&figure), after.and_then(&figure))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Run {
    pub path: String,
    pub command: Vec<String>,
    pub status: Status,
    /// `None` if some were lost uncounted.
    pub lost_events: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PoolDiff {
    /// Where the two differ in name, `before → after`.
    pub name: String,
    pub peak_allocated_bytes: Change,
    pub peak_active_bytes: Change,
    pub peak_reserved_bytes: Change,
    pub final_allocated_bytes: Change,
    pub allocations: Change,
    pub ooms: Change,
    pub phases: Vec<PhaseDiff>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PhaseDiff {
    pub path: String,
    pub peak_allocated_bytes: Change,
    pub peak_reserved_bytes: Change,
}

/// A call site in one run or in both.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SiteDiff {
    /// In the later run, if it is there.
    pub name: String,
    /// In the earlier run; `None` if it held nothing there.
    pub before_name: Option<String>,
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
    /// Those that changed, by the size of the change.
    pub sites: Vec<SiteDiff>,
    /// The changed sites beyond the limit, and the sum of their changes.
    pub other_sites: usize,
    pub other_change_bytes: i128,
    pub unchanged_sites: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Diff {
    pub before: Run,
    pub after: Run,
    /// The pool whose sites are compared comes first.
    pub pools: Vec<PoolDiff>,
    /// `None` if either run cannot name its call sites; a remark says why.
    #[serde(flatten)]
    pub holders: Option<Holders>,
    pub peak_rss_bytes: Change,
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub at: Moment,
    pub filters: FilterArgs,
    /// Leaves out the pools other than the two that are given.
    pub only_given_pools: bool,
    /// The most call sites.
    pub limit: usize,
}

/// One of the two runs.
pub struct Side<'a> {
    pub summary: TraceSummary,
    /// `None` if only the summary was saved.
    pub trace: Option<&'a Trace>,
    /// The pool whose call sites are to be compared.
    pub pool: Option<String>,
}

impl Side<'_> {
    fn pools(&self) -> impl Iterator<Item = &PoolReport> {
        let pools = self.summary.pools.iter();
        pools.filter(|pool| !pool.is_prelude || Some(&pool.name) == self.pool.as_ref())
    }

    fn recorded_pool(&self) -> Option<(&Trace, PoolId)> {
        Some((self.trace?, find_pool(self.trace?, self.pool.as_ref()?).ok()?))
    }

    fn peak_rss_bytes(&self) -> Option<u64> {
        let system = self.summary.system.as_ref();
        system.filter(|system| system.samples >= FEWEST_SAMPLES)?.peak_rss_bytes
    }
}

impl Diff {
    pub fn of(before: Side, after: Side, request: &Request) -> Result<Diff> {
        let given = [&before.pool, &after.pool];
        let is_given = |side: usize, pool: &PoolReport| Some(&pool.name) == given[side].as_ref();
        let (own_was, rest_was): (Vec<_>, Vec<_>) = before.pools().partition(|p| is_given(0, p));
        let (own_is, rest_is): (Vec<_>, Vec<_>) = after.pools().partition(|p| is_given(1, p));
        let mut pairs = vec![[own_was.first().copied(), own_is.first().copied()]];
        if !request.only_given_pools {
            pairs.extend(paired(rest_was, rest_is, |pool| &pool.name));
        }
        let mut pools: Vec<PoolDiff> = pairs.into_iter().filter_map(PoolDiff::of).collect();
        // A filter that reaches into an outline has counted only some of its events.
        let [was_whole, is_whole] =
            [&before, &after].map(|side| side.summary.undecided_events == 0);
        for count in pools.iter_mut().flat_map(|pool| [&mut pool.allocations, &mut pool.ooms]) {
            *count =
                Change::new(count.before.filter(|_| was_whole), count.after.filter(|_| is_whole));
        }

        let mut remarks = Vec::new();
        for side in [&before, &after] {
            let (summary, caveats) =
                (&side.summary, side.pools().filter_map(|p| p.caveat.as_ref()));
            remarks.extend(caveats.map(|caveat| format!("{}: {caveat}", summary.path)));
            let mut phases = side.pools().flat_map(|pool| &pool.phases);
            if phases.any(|phase| phase.stats.incomplete) {
                let path = &summary.path;
                remarks.push(format!(
                    "{path}: a disk budget took events, so some phases' peaks may be too low"
                ));
            }
            if summary.lost_events != Some(0) {
                remarks.push(format!("{} has gaps, so its peaks may be too low", summary.path));
            }
        }
        if before.trace.is_none() || after.trace.is_none() {
            remarks.push("call sites are not compared: a saved summary has none".to_owned());
        }
        let holders = match (before.recorded_pool(), after.recorded_pool(), pools.first()) {
            (Some(was), Some(is), Some(pool)) => {
                Holders::of(&pool.name, [was, is], request, &mut remarks)?
            }
            _ => None,
        };
        let rss = |side: &Side| side.peak_rss_bytes().filter(|_| request.filters.is_empty());
        let peak_rss_bytes = Change::new(rss(&before), rss(&after));
        let [before_run, after_run] = [before.summary, after.summary].map(|summary| Run {
            path: summary.path,
            command: summary.command,
            status: summary.outcome.status,
            lost_events: summary.lost_events,
        });
        remarks.dedup();
        Ok(Diff { before: before_run, after: after_run, pools, holders, peak_rss_bytes, remarks })
    }
}

/// Pairs items of the same name: those of `after` in their order, then those that are gone.
fn paired<'a, T>(
    before: Vec<&'a T>,
    after: Vec<&'a T>,
    name: impl Fn(&'a T) -> &'a String,
) -> Vec<[Option<&'a T>; 2]> {
    let mut unpaired: HashMap<&String, &T> =
        before.iter().map(|&item| (name(item), item)).collect();
    let mut pairs: Vec<_> =
        after.iter().map(|&item| [unpaired.remove(name(item)), Some(item)]).collect();
    let gone = before.into_iter().filter(|&item| unpaired.contains_key(name(item)));
    pairs.extend(gone.map(|item| [Some(item), None]));
    pairs
}

impl PoolDiff {
    fn of(pair: [Option<&PoolReport>; 2]) -> Option<PoolDiff> {
        let name = match pair {
            [Some(was), Some(is)] if was.name != is.name => format!("{} → {}", was.name, is.name),
            [was, is] => is.or(was)?.name.clone(),
        };
        let [was, is] = pair.map(|pool| pool.iter().flat_map(|pool| &pool.phases).collect());
        let phase = |pair: [Option<&PhaseReport>; 2]| {
            Some(PhaseDiff {
                path: pair[1].or(pair[0])?.path.clone(),
                peak_allocated_bytes: Change::of(pair, |phase| phase.stats.peak_allocated_bytes),
                peak_reserved_bytes: Change::of(pair, |phase| phase.stats.peak_reserved_bytes),
            })
        };
        Some(PoolDiff {
            name,
            peak_allocated_bytes: Change::of(pair, |pool| pool.peak_allocated_bytes),
            peak_active_bytes: Change::of(pair, |pool| pool.peak_active_bytes),
            peak_reserved_bytes: Change::of(pair, |pool| pool.peak_reserved_bytes),
            final_allocated_bytes: Change::of(pair, |pool| pool.final_allocated_bytes),
            allocations: Change::of(pair, |pool| Some(pool.allocations)),
            ooms: Change::of(pair, |pool| Some(pool.ooms)),
            phases: paired(was, is, |phase| &phase.path).into_iter().filter_map(phase).collect(),
        })
    }
}

impl Holders {
    fn of(
        pool: &str,
        sides: [(&Trace, PoolId); 2],
        request: &Request,
        remarks: &mut Vec<String>,
    ) -> Result<Option<Holders>> {
        let mut tops = Vec::new();
        for (trace, pool) in sides {
            // A moment that a run lacks is the user's mistake. Stacks that it lacks are not.
            request.at.resolve(trace, pool)?;
            let top = Selection::new(trace, &request.filters).and_then(|selection| {
                let (at, by) = (request.at.clone(), Some(top::By::Site));
                Top::of(trace, pool, &top::Request { at, by, selection, ..Default::default() })
            });
            match top {
                Ok(top) => {
                    let path = trace.path().display();
                    remarks.extend(top.remarks.iter().map(|remark| format!("{path}: {remark}")));
                    tops.push(top);
                }
                Err(error) => {
                    remarks.push(format!("call sites are not compared: {error}; {}", error.help()));
                    return Ok(None);
                }
            }
        }
        let [was, is] =
            [0, 1].map(|side| tops[side].sites.iter().map(|row| &row.site).collect::<Vec<_>>());
        let mut sites: Vec<SiteDiff> =
            matching::pair(&was, &is).into_iter().filter_map(SiteDiff::of).collect();
        let all_sites = sites.len();
        sites.retain(|site| site.change_bytes != 0);
        sites.sort_by_key(|site| (Reverse(site.change_bytes.abs()), site.name.clone()));
        let others = sites.split_off(request.limit.min(sites.len()));
        let live =
            |top: &Top| if top.filter.is_some() { top.live_bytes } else { top.allocated_bytes };
        Ok(Some(Holders {
            pool: pool.to_owned(),
            before_at: tops[0].at.description.clone(),
            after_at: tops[1].at.description.clone(),
            live_bytes: Change::new(Some(live(&tops[0])), Some(live(&tops[1]))),
            estimated: tops.iter().any(|top| top.estimated),
            other_sites: others.len(),
            other_change_bytes: others.iter().map(|site| site.change_bytes).sum(),
            unchanged_sites: all_sites - sites.len() - others.len(),
            sites,
        }))
    }
}

impl SiteDiff {
    fn of([was, is]: [Option<&Site>; 2]) -> Option<SiteDiff> {
        let shown = is.or(was)?;
        let [before_bytes, after_bytes] = [was, is].map(|site| site.map_or(0, |site| site.bytes));
        let errors = [was, is].into_iter().filter_map(|site| Some(site?.error_bytes? as f64));
        Some(SiteDiff {
            name: shown.name.clone(),
            before_name: was.map(|site| site.name.clone()),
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
