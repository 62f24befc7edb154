//! Two runs compared: peaks by pool and phase, and the call sites that explain the change.

mod change;
mod matching;
mod resident;

use foldhash::HashMap;
use poolscope_schema::PoolId;
use serde::Serialize;

pub use change::{Change, Holders, SiteDiff};
pub use resident::ProcessDiff;

use super::moment::Moment;
use super::outcome::Status;
use super::process::has_census;
use super::roles;
use super::sites::{Splits, Wrappers};
use super::state::{Selection, nearest_with_sites};
use super::summary::{PhaseReport, PoolReport, TraceSummary};
use super::top::{self, Top};
use crate::Result;
use crate::scan::{FilterArgs, find_pool};
use crate::trace::Trace;

/// The highest of fewer samples than this says little about a run.
const FEWEST_SAMPLES: u64 = 4;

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

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Diff {
    pub before: Run,
    pub after: Run,
    /// The pool whose sites are compared comes first.
    pub pools: Vec<PoolDiff>,
    /// `None` if either run cannot name its call sites; a remark says why.
    #[serde(flatten)]
    pub holders: Option<Holders>,
    /// What a training job's tensors are for, at the moment at which its sites are compared.
    pub roles: Option<roles::Comparison>,
    pub peak_rss_bytes: Change,
    /// Both peaks of RSS are the kernel's own figures, and not merely the highest samples.
    pub peak_rss_is_exact: bool,
    /// `None` unless both runs have a census, and no filter was given.
    pub process: Option<ProcessDiff>,
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub at: Moment,
    pub filters: FilterArgs,
    /// Leaves out the pools other than the two that are given.
    pub only_given_pools: bool,
    /// The call sites are to be those of the whole process.
    pub of_process: bool,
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
        system.filter(|own| own.peak_rss_is_exact || own.samples >= FEWEST_SAMPLES)?.peak_rss_bytes
    }
}

impl Diff {
    pub fn of(before: Side, after: Side, request: &Request) -> Result<Diff> {
        if let Some((was, is)) = before.trace.zip(after.trace) {
            Wrappers::share([was, is]);
        }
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
        let process = match before.trace.zip(after.trace) {
            Some((was, is)) if request.of_process => {
                Some(ProcessDiff::of([was, is], &request.at, request.limit, &mut remarks)?)
            }
            Some((was, is)) if request.filters.is_empty() && has_census(was) && has_census(is) => {
                ProcessDiff::of([was, is], &request.at, request.limit, &mut Vec::new()).ok()
            }
            _ => None,
        };
        let holders = match (before.recorded_pool(), after.recorded_pool(), pools.first()) {
            _ if request.of_process => process.as_ref().map(|own| own.holders.clone()),
            (Some(was), Some(is), Some(pool)) => {
                Holders::of(&pool.name, [was, is], request, &mut remarks)?
            }
            _ => None,
        };
        let both = before.recorded_pool().zip(after.recorded_pool());
        let both = both.filter(|_| request.filters.is_empty());
        let roles = both.and_then(|both| roles::Comparison::of(both.into(), &request.at));
        let rss = |side: &Side| side.peak_rss_bytes().filter(|_| request.filters.is_empty());
        let peak_rss_bytes = Change::new(rss(&before), rss(&after));
        let peak_rss_is_exact = [&before, &after]
            .iter()
            .all(|side| side.summary.peak_rss().is_some_and(|own| own.is_exact));
        let [before_run, after_run] = [before.summary, after.summary].map(|summary| Run {
            path: summary.path,
            command: summary.command,
            status: summary.outcome.status,
            lost_events: summary.lost_events,
        });
        remarks.dedup();
        Ok(Diff {
            before: before_run,
            after: after_run,
            pools,
            holders,
            roles,
            peak_rss_bytes,
            peak_rss_is_exact,
            process,
            remarks,
        })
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
        // A moment that a run lacks is the user's mistake. Stacks that it lacks are not.
        for (trace, pool) in sides {
            nearest_with_sites(trace, pool, &request.at)?;
        }
        let rank = |side: usize, splits: Option<&Splits>| {
            let (trace, pool) = sides[side];
            let (at, by, splits) = (request.at.clone(), Some(top::By::Site), splits.cloned());
            let selection = Selection::new(trace, &request.filters)?;
            Top::of(trace, pool, &top::Request { at, by, selection, splits, ..Default::default() })
        };
        let tops = match Splits::alike(rank, |top| &top.splits) {
            Ok(tops) => tops,
            Err(error) => {
                remarks.push(format!("call sites are not compared: {error}; {}", error.help()));
                return Ok(None);
            }
        };
        for ((trace, _), top) in sides.iter().zip(&tops) {
            let path = trace.path().display();
            remarks.extend(top.remarks.iter().map(|remark| format!("{path}: {remark}")));
        }
        let [sites, rows] =
            [[&tops[0].sites, &tops[1].sites], [&tops[0].rows, &tops[1].rows]].map(|sides| {
                let [was, is] =
                    sides.map(|rows| rows.iter().map(|row| &row.site).collect::<Vec<_>>());
                matching::pair(&was, &is)
            });
        let live =
            |top: &Top| if top.filter.is_some() { top.live_bytes } else { top.allocated_bytes };
        Ok(Some(Holders {
            pool: pool.to_owned(),
            before_at: tops[0].at.description.clone(),
            after_at: tops[1].at.description.clone(),
            live_bytes: Change::new(Some(live(&tops[0])), Some(live(&tops[1]))),
            estimated: tops.iter().any(|top| top.estimated),
            ..Holders::ranked(sites, rows, request.limit)
        }))
    }
}
