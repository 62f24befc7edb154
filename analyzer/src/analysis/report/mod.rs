//! The other analyses' values, gathered for the page of `poolscope report`.
//!
//! A [`View`] is all that the page shows of one pool of one trace. Its lists are cut to a
//! [`Detail`], so its size does not grow with the trace's.

mod events;
mod flame;
mod map;
mod moments;
mod owners;
mod stacked;
mod zoom;

pub use events::Events;
pub use flame::Flame;
pub use map::{Cell, OwnedBar, OwnedMap, OwnedSection};
pub use moments::MomentView;
use poolscope_schema::Kind;
use poolscope_schema::note::Pool;
use serde::Serialize;
pub use stacked::Stacked;
pub use zoom::Zoom;

use super::chart::{Gauge, LineChart};
use super::moment::Moment;
use super::outcome::Status;
use super::summary::{self, TraceSummary};
use super::trend::{self, By, Series, Trend};
use super::why::{self, Why};
use crate::replay::{Comparison, Question, recorded_settings};
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use owners::Owners;

/// Longer histories get the quick comparison of settings, and far longer ones none.
const MOST_SEARCHED_EVENTS: u64 = 300_000;
const MOST_REPLAYED_EVENTS: u64 = 20_000_000;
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
    /// The series or the samples of a trace without pools.
    pub lines: Option<LineChart>,
    pub stacked: Option<Stacked>,
    pub moments: Vec<MomentView>,
    pub why: Option<Why>,
    pub replay: Option<Comparison>,
    pub trend: Option<Trend>,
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
            ..View::default()
        };
        let failures = pool.and_then(|pool| trace.pool_summary(pool.id));
        let failures = failures.map_or(0, |own| own.count(Kind::Failed));
        if failures > 0 || matches!(view.summary.outcome.status, Status::Oom | Status::Killed) {
            let request = why::Request { pool: pool.map(|pool| pool.id), ..Default::default() };
            view.why = Why::of(trace, &request, progress).ok();
        }
        match pool {
            Some(pool) => view.add_pool(trace, pool, failures, detail),
            None => view.lines = lines_of(trace, detail.columns),
        }
        view.cut_summary(detail.rows);
        view
    }

    fn add_pool(&mut self, trace: &Trace, pool: &Pool, failures: u64, detail: Detail) {
        let skipped = failures.saturating_sub(detail.failures);
        if skipped > 0 {
            let kept = detail.failures;
            self.omissions.push(format!("Only the last {kept} failures have their blocks shown."));
        }
        let failed = (skipped..failures).map(|index| Moment::Oom(Some(index + 1)));
        let wanted: Vec<Moment> = [Moment::Peak, Moment::End].into_iter().chain(failed).collect();
        let owners = Owners::of(trace);
        (self.moments, self.stacked) =
            moments::walk(trace, pool.id, &wanted, &owners, detail, &mut self.omissions);

        let centers = wanted.iter().filter_map(|moment| moment.resolve(trace, pool.id).ok());
        let centers: Vec<u64> = centers.map(|position| position.next_seq).collect();
        self.zoom = Zoom::of_whole(trace, pool, &centers, &owners, detail);

        let counts = trace.pool_summary(pool.id).map(|own| own.counts).unwrap_or_default();
        let events = super::state::sum(counts);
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
        let has_pictures = |moment: &MomentView| moment.map.is_some() || moment.flame.is_some();
        let has_callers =
            |moment: &MomentView| moment.top.sites.iter().any(|r| r.site.frames.len() > 1);
        let trend_rows = self.trend.as_mut().map(|trend| &mut trend.series.rows);
        let dropped = if let Some(rows) = trend_rows.filter(|rows| rows.len() > MANY_TREND_ROWS) {
            rows.clear();
            "the trend's chart"
        } else if !self.zoom.events.is_empty() {
            self.zoom.events.clear();
            "single events"
        } else if self.zoom.drop_finest() {
            "the chart's finest summaries"
        } else if self.moments.iter().any(has_callers) {
            self.moments.iter_mut().for_each(MomentView::drop_callers);
            "the holders' stacks"
        } else if self.zoom.charts.len() > 1 {
            self.zoom.charts.truncate(1);
            "the chart by time"
        } else if self.moments.iter().any(has_pictures) {
            self.moments.iter_mut().for_each(|moment| (moment.map, moment.flame) = (None, None));
            "flame graphs and maps"
        } else if !self.moments.is_empty() || self.stacked.is_some() || self.trend.is_some() {
            (self.moments, self.stacked, self.trend) = (Vec::new(), None, None);
            "the holders, the blocks and the trend"
        } else {
            return false;
        };
        self.omissions.push(format!("To keep the file small, it leaves out {dropped}."));
        true
    }
}

fn trend_of(trace: &Trace, pool: Option<&Pool>) -> Option<Trend> {
    let everything = &Filter::default();
    let series = match pool {
        Some(pool) => {
            Series::of_pool(trace, pool.id, &By::Auto, everything, &Progress::default()).ok()
        }
        None => Series::imported(trace, everything, None)
            .or_else(|| Series::of_samples(trace, None, &By::Auto, everything).ok()),
    };
    let series = series.filter(|series| series.rows.len() > 1)?;
    Some(Trend::of(trace, series, &trend::Settings::default()))
}

fn lines_of(trace: &Trace, columns: u32) -> Option<LineChart> {
    let everything = &Filter::default();
    let samples = |gauges: &[Gauge]| LineChart::of_samples(trace, everything, gauges, columns);
    LineChart::of_series(trace, everything, None, columns)
        .or_else(|| samples(&[Gauge::Rss, Gauge::Device]))
        .or_else(|| samples(&[Gauge::Machine, Gauge::Cgroup]))
}
