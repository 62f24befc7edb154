//! What a chart is drawn from at any zoom: a pyramid of summaries, and single events below it.

use std::ops::Range;

use poolscope_schema::Columns;
use poolscope_schema::note::Pool;
use serde::Serialize;

use super::owners::Owners;
use super::{Detail, Events};
use crate::analysis::chart::{Chart, Gauge, Options, XAxis};
use crate::analysis::is_gpu;
use crate::analysis::moment::first_seq_after;
use crate::analysis::reach::Reach;
use crate::scan::{Filter, Progress};
use crate::trace::Trace;

/// The columns of the coarsest summary. Each finer one has `FAN_OUT` times as many.
const SCREEN_COLUMNS: u32 = 1_536;
const FAN_OUT: u32 = 8;
const DENSITY_ROWS: u8 = 96;
/// A window with no more events than this gets them singly.
const WINDOW_EVENTS: u64 = 50_000;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Zoom {
    /// Coarsest first, by sequence and, if the trace has times, by time.
    pub charts: Vec<Chart>,
    /// In order, without overlap.
    pub events: Vec<Events>,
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
        }
    }

    /// The stretch `from..=to` of `axis`, as wide as a screen.
    pub fn of_window(trace: &Trace, pool: &Pool, axis: XAxis, from: u64, to: u64) -> Zoom {
        let (start, end) = match axis {
            XAxis::Seq => (from, to),
            XAxis::Time => (
                from.checked_sub(1).map_or(0, |before| first_seq_after(trace, before)),
                first_seq_after(trace, to),
            ),
        };
        // One event more on each side carries the curves to the window's edges.
        let seqs = start.saturating_sub(1)..end.saturating_add(2).min(trace.end_seq());
        let is_kept = trace.detail_begins().is_none_or(|first| first <= seqs.start);
        let fits = is_kept && seqs.end.saturating_sub(seqs.start) <= WINDOW_EVENTS;
        let filter = Filter::default().only_seqs(seqs.clone());
        Zoom {
            charts: chart(trace, pool, &filter, axis, SCREEN_COLUMNS).into_iter().collect(),
            events: Vec::from_iter(
                fits.then(|| Events::of(trace, pool.id, seqs, &Owners::of(trace))),
            ),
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
        gauges: vec![if is_gpu(&pool.name) { Gauge::Device } else { Gauge::Rss }],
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
