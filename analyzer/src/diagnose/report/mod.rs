//! The other analyses' values, gathered for the page of `poolscope report`.
//!
//! A [`View`] is all that the page shows of one pool of one trace. Its lists are cut to a
//! [`Detail`], so its size does not grow with the trace's.

mod calls;
mod churn;
mod events;
mod flame;
mod following;
mod holders;
mod map;
mod moments;
mod owners;
mod resident;
mod roles;
mod stacked;
mod zoom;

use calls::Calls;
use churn::ChurnView;
pub use events::Events;
pub use following::{FollowedView, Pace};
pub use map::{Cell, OwnedBar, OwnedMap, OwnedSection};
pub use moments::MomentView;
use poolscope_schema::Kind;
use poolscope_schema::note::Pool;
pub use resident::{ResidentMoment, ResidentView};
pub use roles::RolesView;
use serde::Serialize;
pub use stacked::Stacked;
pub use zoom::{Window, Zoom};

use super::idle::IdleHeap;
use super::trend::{Survey, Trend, Verdict};
use super::why::{self, Why};
use crate::analysis::moment::Moment;
use crate::analysis::outcome::{self, Status};
use crate::analysis::summary::{self, TraceSummary};
use crate::analysis::unseen::{self, Blind};
use crate::replay::{Comparison, Question, recorded_settings};
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use owners::Owners;

/// Longer histories get the quick comparison of settings, and far longer ones none.
const MOST_SEARCHED_EVENTS: u64 = 300_000;
const MOST_REPLAYED_EVENTS: u64 = 20_000_000;
const MOST_LISTED_BLOCKS: u64 = 1_000_000;
/// A longer series is the first thing to go from a view that is too large.
const MANY_TREND_ROWS: usize = 20_000;

/// How long a view's lists may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Detail {
    /// The columns of the chart's finest summary.
    pub columns: u32,
    pub events: u64,
    /// The instants of the chart of call sites.
    pub instants: u64,
    /// The failures that get a moment of their own.
    pub failures: u64,
    /// The rows of a table, and the stacks of a flame graph.
    pub rows: usize,
    /// The cells of a fragmentation map.
    pub cells: usize,
}

impl Detail {
    /// For the pool that the page opens with.
    pub const FULL: Detail = Detail {
        columns: 12_288,
        events: 150_000,
        instants: 300,
        failures: 12,
        rows: 300,
        cells: 8_000,
    };
    /// For each of several others.
    pub const BRIEF: Detail = Detail {
        columns: 1_536,
        events: 20_000,
        instants: 100,
        failures: 2,
        rows: 50,
        cells: 1_500,
    };
    /// For each of dozens.
    pub const LEAST: Detail =
        Detail { columns: 384, events: 4_000, instants: 60, failures: 1, rows: 24, cells: 600 };
}

/// Whatever the trace cannot fill is `None` or empty.
#[derive(Debug, Clone, Default, Serialize)]
pub struct View {
    pub summary: TraceSummary,
    pub pool: Option<String>,
    #[serde(flatten)]
    pub zoom: Zoom,
    pub stacked: Option<Stacked>,
    pub moments: Vec<MomentView>,
    pub resident: Option<ResidentView>,
    /// The pool's own charts come before those of the process, since it is a device's or has failed.
    pub pool_leads: bool,
    #[serde(skip)]
    pub roles: Option<RolesView>,
    pub why: Option<Why>,
    pub replay: Option<Comparison>,
    #[serde(skip)]
    pub idle_heap: Option<IdleHeap>,
    pub trend: Option<Trend>,
    pub churn: Vec<ChurnView>,
    /// The stacks of the trend's sites.
    pub trend_calls: Option<Calls>,
    /// What is left out, as sentences.
    pub omissions: Vec<String>,
}

impl View {
    pub fn of(trace: &Trace, pool: Option<&Pool>, detail: Detail) -> View {
        let progress = &Progress::default();
        let mut view = View {
            summary: TraceSummary::of(trace, &summary::Request::default(), progress),
            pool: pool.map(|pool| pool.name.clone()),
            trend: trend_of(trace, pool),
            resident: ResidentView::of(trace, detail),
            ..View::default()
        };
        let failures = pool.and_then(|pool| trace.pool_summary(pool.id));
        let failures = failures.map_or(0, |own| own.count(Kind::Failed));
        if failures > 0 || matches!(view.summary.outcome.status, Status::Oom | Status::Killed) {
            let request = why::Request { pool: pool.map(|pool| pool.id), ..Default::default() };
            view.why = Why::of(trace, &request, progress).ok();
        }
        if let Some(pool) = pool.filter(|_| failures == 0) {
            view.add_idle_heap(trace, pool, detail);
        }
        match pool {
            Some(pool) => view.add_pool(trace, pool, failures, detail),
            None => {
                view.zoom =
                    Zoom::of_lines(trace, &Filter::default(), detail.columns, detail.events);
            }
        }
        if view.has_few_blocks() {
            view.trend.iter_mut().for_each(|trend| trend.explain_idle_heap(trace));
        }
        if let Some(Trend { sites, rows, .. }) = &mut view.trend {
            view.trend_calls = Some(Calls::of_leaders(rows.iter().map(|own| &own.site)));
            rows.iter_mut().for_each(|own| holders::keep_title(&mut own.site));
            sites.clear();
        }
        view.cut_summary(detail.rows);
        view
    }

    /// False if an analysis that lists every live block would take too much memory.
    fn has_few_blocks(&self) -> bool {
        self.moments.iter().all(|moment| moment.holders.top.live_blocks <= MOST_LISTED_BLOCKS)
    }

    /// Takes back an all-clear if memory went unseen in the run's other processes.
    pub fn weigh_unseen(&mut self, of_others: &[Blind]) {
        self.trend.iter_mut().for_each(|trend| trend.weigh_unseen(of_others));
    }

    /// Only the heap's own view replays it, and not while the process may need the memory.
    fn add_idle_heap(&mut self, trace: &Trace, pool: &Pool, detail: Detail) {
        let Some(account) = self.resident.as_ref().map(|own| &own.peak.top.account) else { return };
        self.idle_heap = IdleHeap::find(trace, Some(account.time_us), &account.parts);
        let is_heap = trace.meta().description(pool.id).is_heap();
        let replays =
            is_heap && detail == Detail::FULL && self.summary.outcome.status != Status::Running;
        if let Some(idle) = self.idle_heap.as_mut().filter(|_| replays) {
            idle.replay(trace, &Progress::default());
        }
    }

    fn add_pool(&mut self, trace: &Trace, pool: &Pool, failures: u64, detail: Detail) {
        self.pool_leads = failures > 0 || trace.meta().description(pool.id).is_on_device();
        let skipped = failures.saturating_sub(detail.failures);
        if skipped > 0 {
            let kept = detail.failures;
            self.omissions.push(format!("Only the last {kept} failures have their blocks shown."));
        }
        let failed = (skipped..failures).map(|index| Moment::Oom(Some(index + 1)));
        let wanted: Vec<Moment> = [Moment::Peak, Moment::End].into_iter().chain(failed).collect();
        let has_failed = failures > 0 && self.summary.outcome.status == Status::Oom;
        let telling = if has_failed { Moment::Oom(None) } else { Moment::Peak };
        self.roles = RolesView::of(trace, pool.id, &telling, detail);
        let owners = Owners::of(trace);
        (self.moments, self.stacked) =
            moments::walk(trace, pool.id, &wanted, &owners, detail, &mut self.omissions);

        let centers = wanted.iter().filter_map(|moment| moment.resolve(trace, pool.id).ok());
        let centers: Vec<u64> = centers.map(|position| position.next_seq).collect();
        self.zoom = Zoom::of_whole(trace, pool, &centers, &owners, detail);

        self.churn = ChurnView::all(trace, pool.id, detail, &mut self.omissions);

        let counts = trace.pool_summary(pool.id).map(|own| own.counts).unwrap_or_default();
        let events = crate::analysis::state::sum(counts);
        let can_replay = recorded_settings(trace, pool).is_ok();
        if can_replay && events > MOST_REPLAYED_EVENTS {
            self.omissions.push("For other allocator settings, run `poolscope replay`.".into());
        } else if can_replay && events > 0 {
            let quick = events > MOST_SEARCHED_EVENTS || detail != Detail::FULL;
            let question = Question { quick, ..Question::default() };
            self.replay = Comparison::of(trace, pool, &question, &Progress::default()).ok();
        }
    }

    fn cut_summary(&mut self, rows: usize) {
        for pool in &mut self.summary.pools {
            if pool.phases.len() > rows {
                pool.phases
                    .sort_by_key(|phase| std::cmp::Reverse(phase.stats.peak_allocated_bytes));
                pool.phases.truncate(rows);
                let name = &pool.name;
                self.omissions
                    .push(format!("Only the {rows} highest phases of {name} are listed."));
            }
        }
    }

    /// Drops the next most dispensable part, and says so. False if nothing is left to drop.
    pub fn shed(&mut self) -> bool {
        let has_pictures =
            |moment: &MomentView| moment.map.is_some() || moment.holders.flame.is_some();
        let has_calls = |moment: &MomentView| moment.holders.calls.is_some();
        let trend_rows = self.trend.as_mut().map(|trend| &mut trend.series.rows);
        let dropped = if let Some(rows) = trend_rows.filter(|rows| rows.len() > MANY_TREND_ROWS) {
            rows.clear();
            "the trend's chart"
        } else if !self.zoom.events.is_empty() {
            self.zoom.events.clear();
            "single events"
        } else if !self.churn.is_empty() {
            self.churn.clear();
            "the counts of allocations"
        } else if self.zoom.drop_finest() {
            "the chart's finest summaries"
        } else if self.moments.iter().any(has_calls) {
            self.moments.iter_mut().for_each(|moment| moment.holders.calls = None);
            self.trend_calls = None;
            for moment in self.resident.iter_mut().flat_map(|own| [&mut own.peak, &mut own.end]) {
                moment.calls = Calls::default();
            }
            "the holders' stacks"
        } else if self.zoom.charts.len() > 1 {
            self.zoom.charts.truncate(1);
            "the chart by time"
        } else if self.moments.iter().any(has_pictures) {
            self.moments
                .iter_mut()
                .for_each(|moment| (moment.map, moment.holders.flame) = (None, None));
            "flame graphs and maps"
        } else if !self.moments.is_empty() || self.stacked.is_some() || self.trend.is_some() {
            (self.moments, self.stacked, self.trend) = (Vec::new(), None, None);
            "the holders, the blocks and the trend"
        } else if self.resident.take().is_some() {
            "the account of RSS"
        } else {
            return false;
        };
        self.omissions.push(format!("To keep the file small, it leaves out {dropped}."));
        true
    }
}

/// The trend's reason, if anything in the trace keeps growing. A helper that did its work and ended
/// well is not judged: most short programs grow until they end.
pub fn growth(trace: &Trace) -> Option<String> {
    if outcome::status(trace) == Status::Ok && trace.meta().process.rank.is_none() {
        return None;
    }
    let trend = Survey::default().worst(trace)?;
    (trend.verdict == Verdict::MonotonicGrowth && trend.is_alarming()).then_some(trend.reason)
}

/// The pool that a command would choose speaks for all of its process, as in `poolscope trend`.
fn trend_of(trace: &Trace, pool: Option<&Pool>) -> Option<Trend> {
    let is_main = |pool: &Pool| outcome::main_pool(trace).is_some_and(|main| main.id == pool.id);
    let trend = match pool.filter(|pool| !is_main(pool)) {
        Some(pool) => {
            let mut trend = Survey::default().pool(trace, pool.id, &Progress::default()).ok()?;
            trend.weigh_unseen(&unseen::of(trace));
            trend
        }
        None => Survey::default().worst(trace)?,
    };
    (trend.series.rows.len() > 1).then_some(trend)
}
