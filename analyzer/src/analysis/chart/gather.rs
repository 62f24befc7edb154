//! One parallel pass that reduces any number of events to what a chart can show.

use std::hint::select_unpredictable;
use std::ops::Range;

use poolscope_schema::chunk::{Curve, Peak, PoolSummary};
use poolscope_schema::{Batch, Columns, Kind, PoolId, Shape};
use serde::Serialize;

use super::{Density, Requests, Timeline, XAxis};
use crate::scan::{Coverage, Filter, Scratch};
use crate::trace::{Piece, Trace};

/// The range of a total over a stretch of events, and its value after the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Level {
    pub least_bytes: u64,
    pub most_bytes: u64,
    pub last_bytes: u64,
}

impl Level {
    fn then(self, later: Level) -> Level {
        Level {
            least_bytes: self.least_bytes.min(later.least_bytes),
            most_bytes: self.most_bytes.max(later.most_bytes),
            last_bytes: later.last_bytes,
        }
    }
}

/// A pool's totals after each of a run of its events: those of one column, or of one piece.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Slice {
    pub seqs: Range<u64>,
    /// Where the first and the last event stand.
    pub x: (u64, u64),
    pub allocated: Level,
    pub reserved: Option<Level>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Failure {
    pub x: u64,
    /// `None` if a budget took the event.
    pub request_bytes: Option<u64>,
}

pub(super) struct Plan<'a> {
    pub trace: &'a Trace,
    pub pool: PoolId,
    /// Selects the requests and failures.
    pub filter: &'a Filter,
    /// The curves are of all the pool's events with these ids.
    pub seqs: Range<u64>,
    pub timeline: Timeline,
    /// A piece that is no wider than this many columns is drawn from its summary.
    pub summarized_columns: Option<u32>,
    pub most_dots: u64,
}

pub(super) struct Gathered {
    pub slices: Vec<Slice>,
    pub requests: Requests,
    pub failures: Vec<Failure>,
    pub peak: Option<Peak>,
    /// Some requests were placed from a summary.
    pub binned: bool,
}

impl Gathered {
    pub fn new(requests: Requests) -> Gathered {
        Gathered { slices: Vec::new(), requests, failures: Vec::new(), peak: None, binned: false }
    }
}

impl Plan<'_> {
    pub fn merge(&self, earlier: &mut Gathered, later: Gathered) {
        later.slices.into_iter().for_each(|slice| self.add_slice(earlier, slice));
        later.failures.into_iter().for_each(|failure| self.add_failure(earlier, failure));
        later.peak.into_iter().for_each(|peak| add_peak(earlier, peak));
        earlier.binned |= later.binned;
        match (&mut earlier.requests, later.requests) {
            (Requests::Dots(dots), Requests::Dots(more)) => dots.extend(more),
            (Requests::Density(density), Requests::Density(more)) => density.merge(&more),
            _ => {}
        }
    }

    /// Times can run backward. A slice that would not start a later column joins the last one.
    fn add_slice(&self, gathered: &mut Gathered, slice: Slice) {
        let column = |slice: &Slice| self.timeline.column(slice.x.0);
        match gathered.slices.last_mut() {
            Some(last) if column(&slice) <= column(last) => {
                (last.seqs.end, last.x.1) = (slice.seqs.end, last.x.1.max(slice.x.1));
                last.allocated = last.allocated.then(slice.allocated);
                last.reserved = last.reserved.into_iter().chain(slice.reserved).reduce(Level::then);
            }
            _ => gathered.slices.push(slice),
        }
    }

    /// Of a column's failures, the last is kept.
    fn add_failure(&self, gathered: &mut Gathered, failure: Failure) {
        let column = self.timeline.column(failure.x);
        gathered.failures.pop_if(|last| column <= self.timeline.column(last.x));
        gathered.failures.push(failure);
    }

    pub fn add_piece(&self, gathered: &mut Gathered, piece: &Piece, scratch: &mut Scratch) {
        let summary = self.trace.summary(piece);
        let Some(own) = summary.pool(self.pool) else { return };
        let coverage = self.filter.coverage(piece);
        let all = coverage == Coverage::Everything && self.filter.takes_any_kind_and_size();
        let none = coverage == Coverage::Nothing || self.filter.most_selected(own) == 0;
        let x = match self.timeline.axis {
            XAxis::Seq => Some((piece.seqs.start, piece.seqs.end - 1)),
            XAxis::Time => piece.time_us,
        };
        let summary_will_do = |(from, to): (u64, u64)| {
            let width = self.timeline.column(to) - self.timeline.column(from);
            self.summarized_columns.is_some_and(|most| width <= most)
                && (self.seqs.start <= piece.seqs.start && piece.seqs.end <= self.seqs.end)
                && own.count(Kind::Failed) == 0
                && own.peak_reserved.is_some() == own.closing.reserved_bytes.is_some()
                && match gathered.requests {
                    Requests::Hidden => true,
                    Requests::Dots(_) => none || own.count(Kind::Allocate) == 0,
                    Requests::Density(_) => none || all,
                }
        };
        if piece.is_outline || x.is_some_and(summary_will_do) {
            let x_of = |seq| self.timeline.x_of_seq(self.trace, seq);
            let x = x.unwrap_or_else(|| (x_of(piece.seqs.start), x_of(piece.seqs.end)));
            return self.add_summary(gathered, piece, own, x, all);
        }
        let time = if self.timeline.axis == XAxis::Time { Columns::TIME } else { Columns::NONE };
        let columns = self.filter.columns() | time;
        if let Some(batch) = self.trace.batch(piece, columns, &mut scratch.decoder)
            && batch.curve(self.pool, &mut scratch.curve)
        {
            self.add_curve(gathered, batch, &scratch.curve);
            if !none {
                self.add_requests(gathered, batch);
            }
        }
    }

    fn add_summary(
        &self,
        gathered: &mut Gathered,
        piece: &Piece,
        own: &PoolSummary,
        x: (u64, u64),
        with_requests: bool,
    ) {
        let reserved =
            own.least_reserved_bytes.zip(own.peak_reserved).map(|(least_bytes, peak)| Level {
                least_bytes,
                most_bytes: peak.bytes,
                last_bytes: own.closing.reserved_bytes.unwrap_or(peak.bytes),
            });
        let allocated = Level {
            least_bytes: own.least_allocated_bytes,
            most_bytes: own.peak_allocated.bytes,
            last_bytes: own.closing.allocated_bytes,
        };
        self.add_slice(gathered, Slice { seqs: piece.seqs.clone(), x, allocated, reserved });
        if self.seqs.contains(&own.peak_allocated.seq) {
            add_peak(gathered, own.peak_allocated);
        }
        if let Requests::Density(density) = &mut gathered.requests
            && with_requests
        {
            // Where ids are fewer than columns, an event belongs to its own column alone.
            let end = x.1.max(x.0).saturating_add(u64::from(piece.events > 1));
            let columns = self.timeline.position(x.0)..self.timeline.position(end);
            own.sizes
                .iter()
                .for_each(|bucket| density.spread(bucket, columns.clone(), piece.seqs.start));
            gathered.binned |= !own.sizes.is_empty();
        }
    }

    fn x_at(&self, batch: &Batch, index: usize) -> u64 {
        let time_us = batch.time_us.get(index).filter(|_| self.timeline.axis == XAxis::Time);
        time_us.unwrap_or_else(|| self.timeline.x_of_seq(self.trace, batch.seq(index)))
    }

    /// Cuts `range` where the column changes.
    fn by_column(&self, batch: &Batch, mut range: Range<usize>) -> Vec<(Range<usize>, u32)> {
        let mut parts: Vec<(Range<usize>, u32)> = Vec::new();
        if self.timeline.axis == XAxis::Time {
            for (run, time_us) in batch.time_us.spans(range) {
                let column =
                    self.timeline.column(time_us.unwrap_or_else(|| self.x_at(batch, run.start)));
                match parts.last_mut() {
                    Some(last) if last.1 == column => last.0.end = run.end,
                    _ => parts.push((run, column)),
                }
            }
            return parts;
        }
        while !range.is_empty() {
            let column = self.timeline.column(batch.seq(range.start));
            let end = batch
                .index_of(self.timeline.start_of(column + 1))
                .clamp(range.start + 1, range.end);
            parts.push((std::mem::replace(&mut range.start, end)..end, column));
        }
        parts
    }

    fn add_curve(&self, gathered: &mut Gathered, batch: &Batch, curve: &Curve) {
        let shown = batch.index_of(self.seqs.start)..batch.index_of(self.seqs.end);
        for (part, _) in self.by_column(batch, shown) {
            // Between the pool's own events its totals stand still, so only the ends need trimming.
            let mut own = part.filter(|&index| batch.shape(index).pool == self.pool);
            let Some(first) = own.next() else { continue };
            let last = own.next_back().unwrap_or(first);
            let values = &curve.allocated_bytes[first..=last];
            let (least_bytes, most_bytes) =
                values.iter().fold((u64::MAX, 0), |(least, most), &v| (least.min(v), most.max(v)));
            if gathered.peak.is_none_or(|peak| most_bytes > peak.bytes) {
                let index = first + values.iter().position(|&v| v == most_bytes).unwrap_or(0);
                let (seq, time_us) = (batch.seq(index), batch.time_us.get(index));
                add_peak(gathered, Peak { bytes: most_bytes, seq, time_us });
            }
            let reserved =
                curve.reserved_bytes.spans(first..last + 1).filter_map(|(_, bytes)| bytes);
            let reserved = reserved.map(|b| Level { least_bytes: b, most_bytes: b, last_bytes: b });
            let slice = Slice {
                seqs: batch.seq(first)..batch.seq(last).saturating_add(1),
                x: (self.x_at(batch, first), self.x_at(batch, last)),
                allocated: Level { least_bytes, most_bytes, last_bytes: values[last - first] },
                reserved: reserved.reduce(Level::then),
            };
            self.add_slice(gathered, slice);
        }
    }

    fn add_requests(&self, gathered: &mut Gathered, batch: &Batch) {
        let places = self.filter.places(batch);
        let is = |kind: Kind| {
            move |shape: &Shape| (shape.kind == kind) & self.filter.matches_shape(shape)
        };
        let selected = |kind: Kind| {
            let indexes = places.iter().flat_map(Range::clone);
            let wanted = indexes.filter(move |&index| is(kind)(batch.shape(index)));
            wanted.map(|index| (self.x_at(batch, index), batch.shape(index).size_bytes))
        };
        if batch.shapes().iter().any(|shape| shape.kind == Kind::Failed) {
            for (x, bytes) in selected(Kind::Failed) {
                self.add_failure(gathered, Failure { x, request_bytes: Some(bytes) });
            }
        }
        match &mut gathered.requests {
            Requests::Hidden => {}
            // A summary that understates its counts must not make this list grow without end.
            Requests::Dots(dots) => {
                let room = (self.most_dots as usize).saturating_sub(dots.len());
                dots.extend(selected(Kind::Allocate).take(room));
            }
            Requests::Density(density) => {
                // Everything that is no selected request is counted in one more row, and dropped.
                let row = |shape: &Shape| {
                    let own = density.row(shape.size_bytes);
                    select_unpredictable(is(Kind::Allocate)(shape), own, density.rows)
                };
                let rows: Vec<u8> = batch.shapes().iter().map(|shape| row(shape) as u8).collect();
                for (part, column) in places.iter().flat_map(|p| self.by_column(batch, p.clone())) {
                    count_rows(density, column, &batch.codes()[part], &rows);
                }
            }
        }
    }
}

fn count_rows(density: &mut Density, column: u32, codes: &[u16], rows: &[u8]) {
    /// Most requests fall into a few rows, and each count would wait for the one before.
    const LANES: usize = 4;
    let row_of = |code: u16| usize::from(rows[usize::from(code)]);
    let left_out = density.rows;
    let (groups, rest) =
        if codes.len() < LANES * left_out { (&[][..], codes) } else { codes.as_chunks::<LANES>() };
    for row in rest.iter().map(|&code| row_of(code)).filter(|&row| row < left_out) {
        density.add(column, row, 1);
    }
    if !groups.is_empty() {
        let mut counts = [[0u32; LANES]; 256];
        for group in groups {
            (0..LANES).for_each(|lane| counts[row_of(group[lane])][lane] += 1);
        }
        for (row, lanes) in counts[..left_out].iter().enumerate() {
            density.add(column, row, lanes.iter().sum::<u32>().into());
        }
    }
}

fn add_peak(gathered: &mut Gathered, peak: Peak) {
    gathered.peak = Some(gathered.peak.map_or(peak, |own| own.higher(peak)));
}
