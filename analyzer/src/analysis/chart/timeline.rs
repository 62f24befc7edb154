//! A chart's x axis, and what stands on it besides events: phases, steps, marks, gaps and samples.

use std::ops::Range;

use poolscope_schema::note::Sample;
use serde::Serialize;

use crate::trace::{At, Trace};

/// Phases nested deeper than this are not drawn.
const MOST_DEPTHS: usize = 3;
const MOST_JOINED_MARKS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum XAxis {
    /// Sequence ids
    Seq,
    /// Time since the start
    Time,
}

/// The values `from..=to`, ids or microseconds, cut into columns of equal width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Timeline {
    pub axis: XAxis,
    pub from: u64,
    pub to: u64,
    pub columns: u32,
}

/// A phase or a step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Band {
    pub from: u64,
    pub to: u64,
    pub name: String,
    pub step: Option<u64>,
    /// How many phases are around it.
    pub depth: usize,
}

/// Where events are missing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Hole {
    pub from: u64,
    pub to: u64,
    pub events: Option<u64>,
    pub is_damage: bool,
}

/// What is known to have happened along a timeline. Things that would fall into one column
/// become one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Landmarks {
    pub bands: Vec<Band>,
    pub marks: Vec<(u64, String)>,
    pub holes: Vec<Hole>,
    /// Where single events begin, if a budget took earlier ones that the chart shows.
    pub detail_begins: Option<u64>,
}

/// Sizes that are joined by a line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Line {
    pub name: String,
    pub is_limit: bool,
    pub points: Vec<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gauge {
    /// The process's resident memory
    Rss,
    /// The cgroup's usage and limit
    Cgroup,
    /// The machine's used memory
    Machine,
    /// The GPUs' used memory
    Device,
}

impl Timeline {
    fn span(&self) -> u128 {
        u128::from(self.to.saturating_sub(self.from)) + 1
    }

    /// The column of `x`, or the nearest one.
    pub fn column(&self, x: u64) -> u32 {
        let offset = u128::from(self.clamp(x) - self.from);
        (offset * u128::from(self.columns) / self.span()) as u32
    }

    /// Like [`Timeline::column`], with its fraction.
    pub(super) fn position(&self, x: u64) -> f64 {
        let columns = f64::from(self.columns);
        (x.saturating_sub(self.from) as f64 * columns / self.span() as f64).min(columns)
    }

    /// The least value in `column` or a later one.
    pub fn start_of(&self, column: u32) -> u64 {
        let offset = (u128::from(column) * self.span()).div_ceil(self.columns.into());
        self.from.saturating_add(offset.try_into().unwrap_or(u64::MAX))
    }

    pub fn clamp(&self, x: u64) -> u64 {
        x.min(self.to).max(self.from)
    }

    fn touches(&self, from: u64, to: u64) -> bool {
        from <= self.to && self.from <= to
    }

    /// Where an id stands. A time is estimated from the piece that the id is in or before.
    pub fn x_of_seq(&self, trace: &Trace, seq: u64) -> u64 {
        if self.axis == XAxis::Seq {
            return seq;
        }
        let pieces = trace.pieces();
        let index = pieces.partition_point(|piece| piece.seqs.end <= seq);
        let within = pieces[index..].iter().find_map(|piece| {
            let ((from, to), Range { start, end }) = (piece.time_us?, piece.seqs.clone());
            let share = seq.saturating_sub(start) as f64 / (end - start) as f64;
            Some(from.saturating_add(((to - from) as f64 * share) as u64))
        });
        within.unwrap_or(self.to)
    }

    fn x_of(&self, trace: &Trace, at: &At) -> u64 {
        let time_us = at.time_us.filter(|_| self.axis == XAxis::Time);
        time_us.unwrap_or_else(|| self.x_of_seq(trace, at.seq))
    }

    /// A note behind the last event has the id that follows it.
    fn shows_note(&self, x: u64) -> bool {
        self.touches(x.saturating_sub(u64::from(self.axis == XAxis::Seq)), x)
    }

    pub fn landmarks(&self, trace: &Trace) -> Landmarks {
        let marks = trace.meta().marks.iter().map(|(at, name)| (self.x_of(trace, at), name));
        let detail_begins = trace.detail_begins().map(|seq| self.x_of_seq(trace, seq));
        Landmarks {
            bands: self.bands(trace),
            marks: self.marks(marks),
            holes: self.holes(trace),
            detail_begins: detail_begins.filter(|&x| x > self.from),
        }
    }

    /// The marks on this timeline. Those of one column become one, with the first few names.
    pub(super) fn marks<'a>(
        &self,
        all: impl Iterator<Item = (u64, &'a String)>,
    ) -> Vec<(u64, String)> {
        let mut marks: Vec<_> = all.filter(|mark| self.shows_note(mark.0)).collect();
        marks.sort_by_key(|mark| mark.0);
        let join = |column: &[(u64, &String)]| {
            let names = column.iter().take(MOST_JOINED_MARKS).map(|mark| mark.1.as_str());
            let more = (column.len() > MOST_JOINED_MARKS).then_some("…");
            (column[0].0, names.chain(more).collect::<Vec<_>>().join("; "))
        };
        marks.chunk_by(|a, b| self.column(a.0) == self.column(b.0)).map(join).collect()
    }

    fn bands(&self, trace: &Trace) -> Vec<Band> {
        let (spans, mut bands) = (&trace.meta().spans, Vec::new());
        let mut depths = vec![0; spans.len()];
        let mut lanes = [(0, None); 1 + MOST_DEPTHS];
        for (index, span) in spans.iter().enumerate() {
            let below = |parent: usize| depths[parent] + usize::from(spans[parent].step.is_none());
            let depth = span.parent.map_or(0, below);
            depths[index] = depth;
            let lane = if span.step.is_some() { 0 } else { depth + 1 };
            let Some((lane_end, last_columns)) = lanes.get_mut(lane) else { continue };
            // Where phases of several threads overlap, the earlier one keeps the lane.
            let from = self.x_of(trace, &span.begin).max(if lane > 0 { *lane_end } else { 0 });
            let to = span.end.map_or(u64::MAX, |end| self.x_of(trace, &end));
            if from >= to || !self.touches(from, to - 1) {
                continue;
            }
            *lane_end = to;
            let columns = Some((self.column(from), self.column(to)));
            if std::mem::replace(last_columns, columns) != columns {
                bands.push(Band { from, to, name: span.name.clone(), step: span.step, depth });
            }
        }
        bands
    }

    fn holes(&self, trace: &Trace) -> Vec<Hole> {
        let gaps = trace.meta().gaps.iter().map(|(at, gap)| {
            let from = self.x_of(trace, at);
            let to = self.x_of_seq(trace, at.seq.saturating_add(gap.events.unwrap_or(0)));
            Hole { from, to: to.max(from), events: gap.events, is_damage: false }
        });
        let damaged =
            trace.damage().into_iter().filter_map(|damage| damage.seqs).map(|seqs| Hole {
                from: self.x_of_seq(trace, seqs.start.saturating_sub(1)),
                to: self.x_of_seq(trace, seqs.end),
                events: (seqs.end < u64::MAX).then(|| seqs.end - seqs.start),
                is_damage: true,
            });
        let shown = |hole: &Hole| self.touches(hole.from.saturating_sub(1), hole.to);
        let mut holes: Vec<Hole> = gaps.chain(damaged).filter(shown).collect();
        holes.sort_by_key(|hole| hole.from);
        holes.dedup_by(|later, earlier| {
            let joined = self.column(later.from) <= self.column(earlier.to);
            if joined {
                earlier.to = earlier.to.max(later.to);
                earlier.events = earlier.events.zip(later.events).map(|(a, b)| a.saturating_add(b));
            }
            joined
        });
        holes
    }

    /// A line of `points` that keeps the lowest and the highest of each column. `None` if no point
    /// is on this timeline.
    pub fn line(&self, name: &str, points: impl Iterator<Item = (u64, u64)>) -> Option<Line> {
        let mut all: Vec<_> = points.filter(|point| self.shows_note(point.0)).collect();
        all.sort_by_key(|point| point.0);
        let mut points = Vec::new();
        for column in all.chunk_by(|a, b| self.column(a.0) == self.column(b.0)) {
            let size = |&index: &usize| column[index].1;
            let extremes = (0..column.len())
                .min_by_key(size)
                .into_iter()
                .chain((0..column.len()).max_by_key(size));
            let mut kept: Vec<usize> = extremes.chain([0, column.len() - 1]).collect();
            kept.sort_unstable();
            kept.dedup();
            points.extend(kept.into_iter().map(|index| column[index]));
        }
        (!points.is_empty()).then(|| Line { name: name.to_owned(), is_limit: false, points })
    }

    /// The lines of `gauges` that the samples have. With a `device`, the others are left out.
    pub fn samples(&self, trace: &Trace, gauges: &[Gauge], device: Option<u32>) -> Vec<Line> {
        let samples = &trace.meta().samples;
        let line = |name: &str, value: &dyn Fn(&Sample) -> Option<u64>| {
            let points =
                samples.iter().filter_map(|(at, s)| Some((self.x_of(trace, at), value(s)?)));
            self.line(name, points)
        };
        let mut lines = Vec::new();
        for gauge in gauges {
            match gauge {
                Gauge::Rss => lines.extend(line("RSS", &|sample| sample.rss_bytes)),
                Gauge::Cgroup => {
                    lines.extend(line("cgroup used", &|sample| sample.cgroup_used_bytes));
                    let limit = line("cgroup limit", &|sample| sample.cgroup_limit_bytes);
                    lines.extend(limit.map(|line| Line { is_limit: true, ..line }));
                }
                Gauge::Machine => lines.extend(line("Machine used", &|s| s.machine_used_bytes)),
                Gauge::Device => {
                    let indexes = samples.iter().flat_map(|(_, s)| &s.devices).map(|d| d.index);
                    let indexes = indexes.filter(|&index| device.is_none_or(|own| own == index));
                    for index in std::collections::BTreeSet::from_iter(indexes).into_iter().take(16)
                    {
                        let used = |sample: &Sample| {
                            sample.devices.iter().find(|d| d.index == index).map(|d| d.used_bytes)
                        };
                        lines.extend(line(&format!("Device {index} used"), &used));
                    }
                }
            }
        }
        lines
    }
}
