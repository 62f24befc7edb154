//! Charts of plain lines: an imported series, system samples, and the ranks of a job.

use poolscope_schema::note::Pool;
use serde::Serialize;

use super::{Chart, Gauge, Landmarks, Line, Timeline, XAxis};
use crate::analysis::outcome::{self, Weight};
use crate::analysis::summary::stand_apart;
use crate::scan::Filter;
use crate::trace::{At, Trace};

/// More series than this cannot be told apart.
const MOST_SERIES: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LineChart {
    /// For a series without times, the "sequence ids" count its points.
    pub timeline: Timeline,
    /// How many values or samples the first line stands for.
    pub points: usize,
    pub lines: Vec<Line>,
    /// The series for which there was no room. Those of a log that rise most come first.
    pub omitted_series: usize,
    pub landmarks: Landmarks,
}

impl LineChart {
    /// The imported series, with their markers. `None` if `filter` selects no point.
    pub fn of_series(
        trace: &Trace,
        filter: &Filter,
        axis: Option<XAxis>,
        columns: u32,
    ) -> Option<LineChart> {
        let series = &trace.meta().series;
        let timed =
            series.iter().flat_map(|(_, points)| points).all(|point| point.time_us.is_some());
        let axis = if timed { axis.unwrap_or(XAxis::Time) } else { XAxis::Seq };
        let points = |number: usize| {
            series[number].1.iter().zip(0..).filter_map(move |(point, seq)| {
                let x = point.time_us.filter(|_| axis == XAxis::Time).unwrap_or(seq);
                filter
                    .matches_note(&At { seq, time_us: point.time_us, thread: None })
                    .then_some((x, point))
            })
        };
        let shown = 0..series.len().min(MOST_SERIES);
        let xs = || shown.clone().flat_map(points).map(|(x, _)| x);
        let timeline = Timeline { axis, from: xs().min()?, to: xs().max()?, columns };
        let line = |number: usize| {
            timeline.line(&series[number].0, points(number).map(|(x, p)| (x, p.bytes)))
        };

        let mut landmarks =
            if axis == XAxis::Time { timeline.landmarks(trace) } else { Landmarks::default() };
        if landmarks.marks.is_empty() {
            let marked = points(0).filter(|(_, point)| !point.marker.is_empty());
            landmarks.marks = timeline.marks(marked.map(|(x, point)| (x, &point.marker)));
        }
        let limit = first_limit(trace, shown.len()).map(|(name, bytes)| Line {
            name,
            is_limit: true,
            points: vec![(timeline.from, bytes), (timeline.to, bytes)],
        });
        Some(LineChart {
            timeline,
            points: points(0).count(),
            lines: shown.clone().filter_map(line).chain(limit).collect(),
            omitted_series: series.len() - shown.len(),
            landmarks,
        })
    }

    /// System samples over time. `None` if `filter` selects none that has one of `gauges`.
    pub fn of_samples(
        trace: &Trace,
        filter: &Filter,
        gauges: &[Gauge],
        columns: u32,
    ) -> Option<LineChart> {
        let meta = trace.meta();
        let notes =
            meta.samples.iter().map(|note| &note.0).chain(meta.marks.iter().map(|note| &note.0));
        let times = notes.filter(|at| filter.matches_note(at)).filter_map(|at| at.time_us);
        let timeline =
            Timeline { axis: XAxis::Time, from: times.clone().min()?, to: times.max()?, columns };
        let lines = timeline.samples(trace, gauges, None);
        let points = meta.samples.iter().filter(|(at, _)| filter.matches_note(at)).count();
        (!lines.is_empty()).then(|| LineChart {
            timeline,
            points,
            lines,
            omitted_series: 0,
            landmarks: timeline.landmarks(trace),
        })
    }
}

/// The limit of a log's first member, and its name among the `shown` members.
fn first_limit(trace: &Trace, shown: usize) -> Option<(String, u64)> {
    let first = trace.meta().members().next()?;
    let is_shared =
        trace.meta().members().take(shown).all(|own| own.limit_bytes == first.limit_bytes);
    let name = if is_shared { "limit".to_owned() } else { format!("limit of {}", first.series) };
    Some((name, first.limit_bytes?))
}

/// One trace among several on a chart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Contender {
    /// The allocated total, named for the rank or the file.
    pub line: Line,
    pub pool: String,
    pub rank: Option<u32>,
    /// Some of its events are missing.
    pub has_gaps: bool,
    pub peak_bytes: u64,
    #[serde(skip)]
    weight: Weight,
    pub failed: bool,
    pub is_outlier: bool,
}

impl Contender {
    pub fn new(name: String, trace: &Trace, pool: &Pool, chart: &Chart) -> Contender {
        let mut points: Vec<(u64, u64)> = Vec::new();
        for slice in &chart.slices {
            let ((from, to), level) = (slice.x, slice.allocated);
            let held = points.last().map(|&(_, bytes)| bytes);
            let extremes = match held > Some(level.last_bytes) {
                true => [level.most_bytes, level.least_bytes],
                false => [level.least_bytes, level.most_bytes],
            };
            points.extend(held.map(|bytes| (from, bytes)));
            points.extend([(from, extremes[0]), (to, extremes[1]), (to, level.last_bytes)]);
        }
        points.dedup();
        points.shrink_to_fit();
        let peak_bytes = points.iter().map(|point| point.1).max().unwrap_or(0);
        Contender {
            line: Line { name, is_limit: false, points },
            pool: chart.pool.clone(),
            rank: trace.meta().process.rank,
            has_gaps: !chart.landmarks.holes.is_empty(),
            peak_bytes,
            weight: Weight::of(trace, pool),
            failed: outcome::status(trace).is_failure(),
            is_outlier: false,
        }
    }
}

/// Several traces' allocated totals on one chart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Overlay {
    pub timeline: Timeline,
    pub contenders: Vec<Contender>,
    pub are_ranks: bool,
    /// Each line counts its events from its own first one, because their sequence ids differ.
    pub is_aligned: bool,
}

impl Overlay {
    /// Where some traces have ranks, `by_rank` keeps for each rank the weightiest,
    /// and drops launchers and helpers. `None` if no trace has a point.
    pub fn new(
        mut contenders: Vec<Contender>,
        by_rank: bool,
        axis: XAxis,
        columns: u32,
    ) -> Option<Overlay> {
        contenders.retain(|contender| !contender.line.points.is_empty());
        let are_ranks = by_rank && contenders.iter().any(|contender| contender.rank.is_some());
        if are_ranks {
            contenders.retain(|contender| contender.rank.is_some());
            contenders
                .sort_by_key(|contender| (contender.rank, std::cmp::Reverse(contender.weight)));
            contenders.dedup_by_key(|contender| contender.rank);
            for contender in &mut contenders {
                contender.line.name = format!("rank {}", contender.rank.unwrap_or(0));
            }
            let peaks: Vec<u64> = contenders.iter().map(|contender| contender.peak_bytes).collect();
            let apart = stand_apart(&peaks).map(|(_, apart)| apart).unwrap_or_default();
            contenders
                .iter_mut()
                .zip(apart)
                .for_each(|(contender, apart)| contender.is_outlier = apart);
        }
        // Ranks make different numbers of heap events before their first tensor. By sequence id,
        // each would be a sliver at a place of its own.
        let start = |contender: &Contender| contender.line.points[0].0;
        let is_aligned =
            axis == XAxis::Seq && contenders.windows(2).any(|two| start(&two[0]) != start(&two[1]));
        for contender in contenders.iter_mut().filter(|_| is_aligned) {
            let first = start(contender);
            contender.line.points.iter_mut().for_each(|point| point.0 -= first.min(point.0));
        }
        let xs =
            || contenders.iter().flat_map(|contender| &contender.line.points).map(|point| point.0);
        let timeline = Timeline { axis, from: xs().min()?, to: xs().max()?, columns };
        Some(Overlay { timeline, contenders, are_ranks, is_aligned })
    }
}
