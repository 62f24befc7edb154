//! What a chart is drawn from at any zoom: a pyramid of summaries, and single events below it.

use std::ops::Range;

use poolscope_schema::Columns;
use poolscope_schema::note::Pool;
use serde::Serialize;

use super::owners::Owners;
use super::{Detail, Events};
use crate::analysis::chart::{Chart, Density, Gauge, LineChart, Options, XAxis};
use crate::analysis::moment::first_seq_after;
use crate::analysis::reach::Reach;
use crate::scan::{Filter, Progress};
use crate::trace::Trace;

/// The columns of the coarsest summary. Each finer one has `FAN_OUT` times as many.
const SCREEN_COLUMNS: u32 = 1_536;
const FAN_OUT: u32 = 8;
const DENSITY_ROWS: u8 = 96;
const DOTS_PER_COLUMN: u64 = 7;
/// A window with no more events than this gets them singly.
const WINDOW_EVENTS: u64 = 50_000;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Zoom {
    /// Coarsest first, by sequence and, if the trace has times, by time.
    pub charts: Vec<Chart>,
    /// For a running process: the stretches that were added since `charts` were made, in order.
    pub later: Vec<Chart>,
    /// In order, without overlap.
    pub events: Vec<Events>,
    /// The series or the samples of a trace without pools.
    pub lines: Option<LineChart>,
}

/// The stretch `from..=to` of an axis.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub axis: XAxis,
    pub from: u64,
    pub to: u64,
}

impl Window {
    /// With one event more on each side, which carries the curves to the window's edges.
    pub fn seqs(self, trace: &Trace) -> Range<u64> {
        let (start, end) = match self.axis {
            XAxis::Seq => (self.from, self.to),
            XAxis::Time => (
                self.from.checked_sub(1).map_or(0, |before| first_seq_after(trace, before)),
                first_seq_after(trace, self.to),
            ),
        };
        start.saturating_sub(1)..end.saturating_add(2).min(trace.end_seq())
    }

    /// Selects the points of a series, with a margin that carries its line to the window's edges.
    fn points(self) -> Filter {
        let margin = self.to.saturating_sub(self.from) / 16 + 1;
        let (from, to) = (self.from.saturating_sub(margin), self.to.saturating_add(margin));
        match self.axis {
            XAxis::Seq => Filter::default().only_seqs(from..to.saturating_add(1)),
            XAxis::Time => Filter::default().with_times(from..=to),
        }
    }
}

impl Zoom {
    /// All events if they fit, and otherwise the finer summaries and the events around `centers`.
    pub(super) fn of_whole(
        trace: &Trace,
        pool: &Pool,
        centers: &[u64],
        owners: &Owners,
        detail: Detail,
    ) -> Zoom {
        if trace.pool_summary(pool.id).is_none() {
            return Zoom::default();
        }
        let all = Reach::of(trace, pool.id).seqs;
        let kept = all.start.max(trace.detail_begins().unwrap_or(0))..all.end;
        let stretches = stretches(kept, centers, detail.events);
        let has_all = stretches.first() == Some(&all);
        let levels = std::iter::successors(Some(SCREEN_COLUMNS.min(detail.columns)), |columns| {
            Some(columns * FAN_OUT).filter(|&finer| finer <= detail.columns && !has_all)
        });
        let axes = [XAxis::Seq, XAxis::Time];
        let axes = &axes[..1 + usize::from(trace.has(Columns::TIME))];
        let charts = levels.flat_map(|columns| {
            axes.iter()
                .filter_map(move |&axis| chart(trace, pool, &Filter::default(), axis, columns))
        });
        Zoom {
            charts: charts.collect(),
            events: stretches.into_iter().map(|s| Events::of(trace, pool.id, s, owners)).collect(),
            ..Zoom::default()
        }
    }

    /// Adds the events from `first_seq` on, as finely as the coarsest summaries have the others.
    pub(super) fn extend(&mut self, trace: &Trace, pool: &Pool, first_seq: u64) {
        let (end_seq, filter) = (trace.end_seq(), Filter::default().only_seqs(first_seq..u64::MAX));
        let share = end_seq.saturating_sub(first_seq) as f64 / end_seq.max(1) as f64;
        let columns = (share * f64::from(SCREEN_COLUMNS)) as u32 + 1;
        let columns = columns.next_multiple_of(Density::CELL_COLUMNS);
        for axis in [XAxis::Seq, XAxis::Time] {
            let is_shown = self.charts.iter().any(|own| own.timeline.axis == axis);
            let later = is_shown.then(|| chart(trace, pool, &filter, axis, columns)).flatten();
            self.later.extend(later.filter(|own| own.events > 0));
        }
    }

    /// For a trace without pools.
    pub(super) fn of_lines(trace: &Trace, filter: &Filter, columns: u32, most_points: u64) -> Zoom {
        let lines = |columns| {
            let samples = |gauges: &[Gauge]| LineChart::of_samples(trace, filter, gauges, columns);
            LineChart::of_series(trace, filter, None, columns)
                .or_else(|| samples(&[Gauge::Rss, Gauge::Device]))
                .or_else(|| samples(&[Gauge::Machine, Gauge::Cgroup]))
        };
        let mut summary = lines(columns);
        // With a column for each point, none is left out.
        if let Some(chart) = &mut summary
            && (chart.points * chart.lines.len()) as u64 <= most_points
            && let Some(whole) = lines(u32::MAX)
        {
            chart.points = whole.lines.first().map_or(0, |line| line.points.len());
            chart.lines = whole.lines;
        }
        Zoom { lines: summary, ..Zoom::default() }
    }

    /// A window, as wide as a screen.
    pub fn of_window(trace: &Trace, pool: Option<&Pool>, window: Window) -> Zoom {
        let Some(pool) = pool else {
            return Zoom::of_lines(trace, &window.points(), SCREEN_COLUMNS, WINDOW_EVENTS);
        };
        let (axis, seqs) = (window.axis, window.seqs(trace));
        let is_kept = trace.detail_begins().is_none_or(|first| first <= seqs.start);
        let fits = is_kept && seqs.end.saturating_sub(seqs.start) <= WINDOW_EVENTS;
        let filter = Filter::default().only_seqs(seqs.clone());
        Zoom {
            charts: chart(trace, pool, &filter, axis, SCREEN_COLUMNS).into_iter().collect(),
            events: Vec::from_iter(
                fits.then(|| Events::of(trace, pool.id, seqs, &Owners::of(trace))),
            ),
            ..Zoom::default()
        }
    }

    /// False if only the coarsest summaries are left.
    pub(super) fn drop_finest(&mut self) -> bool {
        let before = self.charts.len();
        self.charts.retain(|chart| chart.timeline.columns <= SCREEN_COLUMNS);
        self.charts.len() < before
    }
}

fn chart(trace: &Trace, pool: &Pool, filter: &Filter, axis: XAxis, columns: u32) -> Option<Chart> {
    let options = Options {
        axis,
        columns,
        log_sizes: true,
        rows: DENSITY_ROWS,
        most_dots: DOTS_PER_COLUMN * u64::from(columns.min(SCREEN_COLUMNS)),
        gauges: vec![if trace.meta().description(pool.id).is_on_device() {
            Gauge::Device
        } else {
            Gauge::Rss
        }],
        ..Options::default()
    };
    Chart::of(trace, pool, filter, &options, &Progress::default()).ok()
}

/// All of `kept`, if that is no more than `most` ids; or else at most that many around `centers`.
fn stretches(kept: Range<u64>, centers: &[u64], most: u64) -> Vec<Range<u64>> {
    if kept.end.saturating_sub(kept.start) <= most {
        return Vec::from_iter((!kept.is_empty()).then_some(kept));
    }
    let reach = most / 2 / centers.len().max(2) as u64;
    let around = |center: &u64| {
        let center = (*center).clamp(kept.start, kept.end);
        center.saturating_sub(reach).max(kept.start)..center.saturating_add(reach).min(kept.end)
    };
    let mut all: Vec<Range<u64>> = centers.iter().map(around).filter(|s| !s.is_empty()).collect();
    all.sort_by_key(|stretch| stretch.start);
    all.dedup_by(|later, earlier| {
        let touch = later.start <= earlier.end;
        if touch {
            earlier.end = earlier.end.max(later.end);
        }
        touch
    });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_events_are_kept_whole_or_around_the_moments() {
        assert_eq!(stretches(5..105, &[50], 100), vec![5..105]);
        assert_eq!(stretches(0..1000, &[500, 1000], 100), [475..525, 975..1000]);
        assert_eq!(stretches(0..1000, &[510, 500], 100), vec![475..535]);
        assert_eq!(stretches(600..1000, &[100, 5000], 100), [600..625, 975..1000]);
    }
}
