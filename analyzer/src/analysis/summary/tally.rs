//! Counts, extremes and request sizes of the events that a filter selects.

use std::collections::BTreeMap;
use std::ops::Range;

use poolscope_schema::chunk::{PoolSummary, SizeBucket, size_class};
use poolscope_schema::{Columns, PoolId, Shape, Summary};

use crate::scan::{Coverage, Filter, Progress, Scratch, Stats, fold_pieces};
use crate::trace::{Piece, Trace};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally {
    /// The pools that have selected events.
    pub pools: BTreeMap<PoolId, PoolTally>,
    /// From the first selected event to the last. With a filter by pool alone, other pools' events
    /// may widen this and `time_us`.
    pub seqs: Option<Range<u64>>,
    pub time_us: Option<(u64, u64)>,
    /// Events that a budget reduced to an outline, of which the filter might select some. They are
    /// left out.
    pub undecided_events: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolTally {
    pub stats: Stats,
    /// The requests of allocations, by [`size_class`].
    pub sizes: BTreeMap<usize, SizeBucket>,
}

impl Tally {
    pub fn of(trace: &Trace, filter: &Filter, progress: &Progress) -> Tally {
        let mut tally = Tally::default();
        let is_timed = |whole: &Summary| whole.time_us.is_some() || !trace.has(Columns::TIME);
        match trace.whole() {
            Some(whole)
                if filter.takes_any_place()
                    && filter.takes_any_kind_and_size()
                    && is_timed(whole) =>
            {
                tally.add_summary(whole, filter);
                tally
            }
            _ => {
                let add = |tally: &mut Tally, piece: &Piece, scratch: &mut Scratch| {
                    tally.add_piece(trace, piece, filter, scratch);
                };
                fold_pieces(filter.pieces(trace), progress, Tally::default, add, Tally::merge)
            }
        }
    }

    pub fn events(&self) -> u64 {
        self.pools.values().fold(0, |sum, pool| sum.saturating_add(pool.stats.events()))
    }

    fn add_piece(&mut self, trace: &Trace, piece: &Piece, filter: &Filter, scratch: &mut Scratch) {
        let coverage = filter.coverage(piece);
        if coverage == Coverage::Nothing {
            return;
        }
        let summary = trace.summary(piece);
        let pools = summary.pools.iter().filter(|own| filter.matches_pool(own.pool));
        let partly_timed = piece.time_us.is_none() && piece.columns.contains(Columns::TIME);
        if coverage == Coverage::Everything
            && filter.takes_any_kind_and_size()
            && (piece.is_outline || !partly_timed)
        {
            return self.add_summary(&summary, filter);
        }
        let candidates = pools.map(|own| filter.most_selected(own)).fold(0, u64::saturating_add);
        if piece.is_outline || candidates == 0 {
            self.undecided_events = self.undecided_events.saturating_add(candidates);
            return;
        }
        let columns = filter.columns() | Columns::TIME;
        let Some(batch) = trace.batch(piece, columns, &mut scratch.decoder) else { return };
        let places = filter.places(batch);
        let selected = |shape: &Shape| filter.matches_shape(shape);
        let pools = batch.opening().iter().filter(|opening| filter.matches_pool(opening.0));
        let found: Vec<_> = pools
            .filter_map(|&(pool, _)| PoolSummary::of(batch, pool, &places, selected))
            .collect();
        found.iter().for_each(|own| self.add_pool(own));
        if found.is_empty() {
            return;
        }
        for (run, time_us) in places.into_iter().flat_map(|place| batch.time_us.spans(place)) {
            let mut indexes = run.filter(|&index| selected(batch.shape(index)));
            let Some(first) = indexes.next() else { continue };
            let end_seq = batch.seq(indexes.next_back().unwrap_or(first)).saturating_add(1);
            self.widen(Some(batch.seq(first)..end_seq), time_us.map(|time| (time, time)));
        }
    }

    fn add_summary(&mut self, summary: &Summary, filter: &Filter) {
        for own in summary.pools.iter().filter(|own| filter.matches_pool(own.pool)) {
            self.add_pool(own);
            self.widen(Some(summary.first_seq..summary.end_seq), summary.time_us);
        }
    }

    fn add_pool(&mut self, summary: &PoolSummary) {
        let pool = self.pools.entry(summary.pool).or_default();
        pool.stats.merge(&summary.into());
        summary.sizes.iter().for_each(|&bucket| pool.add_sizes(bucket));
    }

    fn widen(&mut self, seqs: Option<Range<u64>>, time_us: Option<(u64, u64)>) {
        let both = self.seqs.take().into_iter().chain(seqs);
        self.seqs = both.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let both = self.time_us.into_iter().chain(time_us);
        self.time_us = both.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }

    fn merge(&mut self, later: Tally) {
        for (pool, more) in later.pools {
            let own = self.pools.entry(pool).or_default();
            own.stats.merge(&more.stats);
            more.sizes.into_values().for_each(|bucket| own.add_sizes(bucket));
        }
        self.widen(later.seqs, later.time_us);
        self.undecided_events = self.undecided_events.saturating_add(later.undecided_events);
    }
}

impl PoolTally {
    fn add_sizes(&mut self, bucket: SizeBucket) {
        let class = self.sizes.entry(size_class(bucket.smallest_bytes));
        class.and_modify(|own| own.merge(&bucket)).or_insert(bucket);
    }

    /// All requests as one bucket; `None` if there are none.
    pub fn requests(&self) -> Option<SizeBucket> {
        let mut buckets = self.sizes.values();
        let mut all = *buckets.next()?;
        buckets.for_each(|bucket| all.merge(bucket));
        Some(all)
    }
}
