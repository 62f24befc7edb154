//! Which events a command looks at. A filter selects events; it never changes their totals.
//!
//! [`Filter::matches`] defines the selection. The other methods give the same answer for a whole
//! piece or batch at once. They split it in two: an event's *shape* (pool, kind and size) and its
//! *place* (sequence id, time, phase, step, thread and stream).

use std::ops::{Range, RangeInclusive};

use poolscope_schema::chunk::{PoolSummary, Runs};
use poolscope_schema::note::Pool;
use poolscope_schema::{Batch, Columns, Event, Kind, PoolId, Shape};

use super::windows::Windows;
use crate::trace::{At, Meta, Piece, Trace};

/// A range that includes both of its ends.
pub type Interval = RangeInclusive<u64>;

/// The default selects every event. [`super::FilterArgs::resolve`] makes the others.
#[derive(Debug, Clone)]
pub struct Filter {
    pub(super) pool: Option<PoolId>,
    /// The pools that are left out unless `pool` names them.
    pub(super) hidden: Vec<PoolId>,
    pub(super) kinds: [bool; 6],
    pub(super) sizes: Interval,
    pub(super) seqs: Range<u64>,
    pub(super) time_us: Option<Interval>,
    /// An event must lie in each of these.
    pub(super) windows: Vec<Windows>,
    pub(super) threads: Vec<u32>,
    pub(super) streams: Vec<u64>,
    /// A budget may have dropped phases or steps that were asked for.
    pub misses_spans: bool,
}

/// How many of a piece's events are in a selected place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Nothing,
    /// Only the events themselves can tell.
    Unsure,
    Everything,
}

impl Default for Filter {
    fn default() -> Filter {
        Filter {
            pool: None,
            hidden: Vec::new(),
            kinds: [true; 6],
            sizes: 0..=u64::MAX,
            seqs: 0..u64::MAX,
            time_us: None,
            windows: Vec::new(),
            threads: Vec::new(),
            streams: Vec::new(),
            misses_spans: false,
        }
    }
}

impl Filter {
    #[must_use]
    pub fn only_pool(self, pool: PoolId) -> Filter {
        Filter { pool: Some(pool), ..self }
    }

    /// Narrows the selection to `kinds`.
    #[must_use]
    pub fn only_kinds(self, kinds: &[Kind]) -> Filter {
        let kinds = Kind::ALL.map(|kind| self.kinds[kind as usize] && kinds.contains(&kind));
        Filter { kinds, ..self }
    }

    /// Narrows the selection to `seqs`.
    #[must_use]
    pub fn only_seqs(self, seqs: Range<u64>) -> Filter {
        Filter { seqs: self.seqs.start.max(seqs.start)..self.seqs.end.min(seqs.end), ..self }
    }

    /// Leaves a pool out, unless it is named.
    #[must_use]
    pub fn without_pool(mut self, pool: PoolId) -> Filter {
        self.hidden.push(pool);
        self
    }

    /// Selects by time, in place of any earlier choice of times.
    #[must_use]
    pub fn with_times(self, time_us: Interval) -> Filter {
        Filter { time_us: Some(time_us), ..self }
    }

    pub fn pool(&self) -> Option<PoolId> {
        self.pool
    }

    /// Selects the events that a command shows when no pool is named: all but those of mappings.
    pub fn shown(trace: &Trace) -> Filter {
        Filter {
            hidden: trace.meta().mappings.iter().map(|pool| pool.id).collect(),
            ..Filter::default()
        }
    }

    #[must_use]
    pub fn with_mappings(self) -> Filter {
        Filter { hidden: Vec::new(), ..self }
    }

    /// The pools to report on: the one that was named, or else all but those of mappings.
    pub fn pools<'a>(&self, meta: &'a Meta) -> impl Iterator<Item = &'a Pool> {
        let named = meta.mappings.iter().filter(|pool| self.pool == Some(pool.id));
        meta.pools.iter().filter(|pool| self.matches_pool(pool.id)).chain(named)
    }

    pub fn seqs(&self) -> Range<u64> {
        self.seqs.clone()
    }

    pub fn time_us(&self) -> Option<&Interval> {
        self.time_us.as_ref()
    }

    /// The columns that must be decoded for this filter to decide.
    pub fn columns(&self) -> Columns {
        let by_thread =
            !self.threads.is_empty() || self.windows.iter().any(Windows::depend_on_thread);
        let column = |column, needed| if needed { column } else { Columns::NONE };
        column(Columns::TIME, self.time_us.is_some())
            | column(Columns::THREAD, by_thread)
            | column(Columns::STREAM, !self.streams.is_empty())
    }

    /// True if `event`, decoded with at least [`Filter::columns`], is selected.
    pub fn matches(&self, event: &Event) -> bool {
        let own = event.seq..event.seq.saturating_add(1);
        self.matches_shape(&event.shape)
            && self.seqs.contains(&event.seq)
            && self.matches_time(event.time_us)
            && self.windows.iter().all(|windows| !windows.within(&own, event.thread).is_empty())
            && is_listed(&self.threads, event.thread)
            && is_listed(&self.streams, event.stream)
    }

    /// True if a note such as a sample or a mark lies in the selected ids, times, phases and steps.
    pub fn matches_note(&self, at: &At) -> bool {
        let own = at.seq..at.seq.saturating_add(1);
        self.seqs.contains(&at.seq)
            && self.matches_time(at.time_us)
            && self.windows.iter().all(|windows| !windows.any_within(&own).is_empty())
    }

    #[inline]
    pub fn matches_shape(&self, shape: &Shape) -> bool {
        // No short cuts: which of these holds cannot be predicted.
        self.matches_pool(shape.pool)
            & self.kinds[shape.kind as usize]
            & (*self.sizes.start() <= shape.size_bytes)
            & (shape.size_bytes <= *self.sizes.end())
    }

    #[inline]
    pub fn matches_pool(&self, pool: PoolId) -> bool {
        self.pool.map_or_else(|| !self.hidden.contains(&pool), |own| own == pool)
    }

    fn matches_time(&self, time_us: Option<u64>) -> bool {
        self.time_us.as_ref().is_none_or(|range| time_us.is_some_and(|time| range.contains(&time)))
    }

    /// True if neither kind nor size is restricted.
    pub fn takes_any_kind_and_size(&self) -> bool {
        self.kinds == [true; 6] && self.sizes == (0..=u64::MAX)
    }

    /// True if no event is left out for its place.
    pub fn takes_any_place(&self) -> bool {
        self.seqs == (0..u64::MAX) && self.windows.is_empty() && self.columns() == Columns::NONE
    }

    /// At most this many of a summary's events have a selected shape.
    pub fn most_selected(&self, summary: &PoolSummary) -> u64 {
        let (from, to) = (*self.sizes.start(), *self.sizes.end());
        let sized =
            summary.sizes.iter().filter(|b| from <= b.largest_bytes && b.smallest_bytes <= to);
        let of_kind = |kind: Kind| match kind {
            _ if !self.kinds[kind as usize] || !self.matches_pool(summary.pool) => 0,
            Kind::Allocate => sized.clone().map(|b| b.count).fold(0, u64::saturating_add),
            _ => summary.count(kind),
        };
        Kind::ALL.into_iter().map(of_kind).fold(0, u64::saturating_add)
    }

    /// The pieces that the range of sequence ids touches.
    pub fn pieces<'a>(&self, trace: &'a Trace) -> &'a [Piece] {
        let pieces = trace.pieces();
        let rest = &pieces[pieces.partition_point(|piece| piece.seqs.end <= self.seqs.start)..];
        &rest[..rest.partition_point(|piece| piece.seqs.start < self.seqs.end)]
    }

    /// What can be said of the places of a piece's events without decoding them.
    pub fn coverage(&self, piece: &Piece) -> Coverage {
        let seqs = &piece.seqs;
        let times = self.time_us.as_ref().zip(piece.time_us);
        if seqs.start.max(self.seqs.start) >= seqs.end.min(self.seqs.end)
            || times.is_some_and(|(range, (from, to))| to < *range.start() || *range.end() < from)
            || self.windows.iter().any(|windows| windows.any_within(seqs).is_empty())
        {
            return Coverage::Nothing;
        }
        let covers = |range: &Range<u64>| range.start <= seqs.start && seqs.end <= range.end;
        let (from, to) = piece.time_us.unzip();
        let everything = covers(&self.seqs)
            && self.matches_time(from)
            && self.matches_time(to)
            && self.windows.iter().all(|w| w.within(seqs, None).first().is_some_and(covers))
            && self.threads.is_empty()
            && self.streams.is_empty();
        if everything { Coverage::Everything } else { Coverage::Unsure }
    }

    /// The indexes of the events of `batch` that are in a selected place, as rising ranges that
    /// are not empty. The batch must hold [`Filter::columns`].
    pub fn places(&self, batch: &Batch) -> Vec<Range<usize>> {
        let whole = batch.index_of(self.seqs.start)..batch.index_of(self.seqs.end);
        let mut places = Vec::new();
        extend(&mut places, whole);
        if self.time_us.is_some() {
            places = keep(&places, &batch.time_us, |time| self.matches_time(time));
        }
        if !self.threads.is_empty() {
            let listed = |id: Option<u64>| is_listed(&self.threads, id.map(|id| id as u32));
            places = keep(&places, &batch.thread, listed);
        }
        if !self.streams.is_empty() {
            places = keep(&places, &batch.stream, |id| is_listed(&self.streams, id));
        }
        let no_threads = Runs::default();
        for windows in &self.windows {
            let threads = if windows.depend_on_thread() { &batch.thread } else { &no_threads };
            for place in std::mem::take(&mut places) {
                for (run, thread) in threads.spans(place) {
                    let seqs = batch.seq(run.start)..batch.seq(run.end - 1).saturating_add(1);
                    for window in windows.within(&seqs, thread.map(|id| id as u32)) {
                        let (from, to) = (batch.index_of(window.start), batch.index_of(window.end));
                        extend(&mut places, from.max(run.start)..to.min(run.end));
                    }
                }
            }
        }
        places
    }
}

fn is_listed<T: PartialEq>(list: &[T], value: Option<T>) -> bool {
    list.is_empty() || value.is_some_and(|value| list.contains(&value))
}

fn keep(
    places: &[Range<usize>],
    column: &Runs,
    wanted: impl Fn(Option<u64>) -> bool,
) -> Vec<Range<usize>> {
    let mut kept = Vec::new();
    for (run, value) in places.iter().flat_map(|place| column.spans(place.clone())) {
        if wanted(value) {
            extend(&mut kept, run);
        }
    }
    kept
}

fn extend(places: &mut Vec<Range<usize>>, more: Range<usize>) {
    match places.last_mut() {
        _ if more.is_empty() => {}
        Some(last) if last.end == more.start => last.end = more.end,
        _ => places.push(more),
    }
}
