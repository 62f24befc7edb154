//! One pool's extremes between given sequence ids, in one parallel pass.

use poolscope_schema::chunk::PoolSummary;
use poolscope_schema::{Kind, PoolId, Totals};

use crate::scan::{Coverage, Filter, Progress, Scratch, fold_pieces};
use crate::trace::{Piece, Trace};

/// An allocated total, and the id of the event after the one that reached it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Reading {
    pub bytes: u64,
    pub next_seq: u64,
}

/// The extremes of the totals after the selected events of a stretch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Level {
    pub peak: Reading,
    pub floor: Reading,
    pub peak_reserved_bytes: Option<u64>,
    pub closing: Totals,
    pub allocations: u64,
    pub frees: u64,
    /// Some of it is known only from an outline, which reaches beyond the stretch.
    pub outlined: bool,
}

impl Level {
    /// A stretch in which nothing happens.
    pub fn steady(totals: Totals, next_seq: u64) -> Level {
        let reading = Reading { bytes: totals.allocated_bytes, next_seq };
        Level {
            peak: reading,
            floor: reading,
            peak_reserved_bytes: totals.reserved_bytes,
            closing: totals,
            ..Default::default()
        }
    }

    fn of_summary(own: &PoolSummary, piece: &Piece) -> Level {
        let peak = own.peak_allocated;
        Level {
            peak: Reading { bytes: peak.bytes, next_seq: peak.seq.saturating_add(1) },
            floor: Reading { bytes: own.least_allocated_bytes, next_seq: piece.seqs.end },
            peak_reserved_bytes: own.peak_reserved.map(|peak| peak.bytes),
            closing: own.closing,
            allocations: own.count(Kind::Allocate),
            frees: own.count(Kind::Free),
            outlined: true,
        }
    }

    fn then(self, later: Level) -> Level {
        Level {
            peak: if later.peak.bytes > self.peak.bytes { later.peak } else { self.peak },
            floor: if later.floor.bytes < self.floor.bytes { later.floor } else { self.floor },
            peak_reserved_bytes: self.peak_reserved_bytes.max(later.peak_reserved_bytes),
            closing: later.closing,
            allocations: self.allocations.saturating_add(later.allocations),
            frees: self.frees.saturating_add(later.frees),
            outlined: self.outlined || later.outlined,
        }
    }
}

/// Levels by the number of their stretch, in order.
type Found = Vec<(usize, Level)>;

fn add(found: &mut Found, stretch: usize, level: Level) {
    match found.last_mut() {
        Some(last) if last.0 == stretch => last.1 = last.1.then(level),
        _ => found.push((stretch, level)),
    }
}

/// For each pair of neighbours in `cuts`, which must not fall, the level between them; `None` where
/// the pool has no selected event.
pub fn levels(
    trace: &Trace,
    pool: PoolId,
    filter: &Filter,
    cuts: &[u64],
    progress: &Progress,
) -> Vec<Option<Level>> {
    let filter = filter.clone().only_pool(pool);
    let found = fold_pieces(
        filter.pieces(trace),
        progress,
        Found::new,
        |found, piece, scratch| scan(trace, pool, &filter, cuts, piece, scratch, found),
        |found, later| later.into_iter().for_each(|(stretch, level)| add(found, stretch, level)),
    );
    let mut levels = vec![None; cuts.len().saturating_sub(1)];
    found.into_iter().for_each(|(stretch, level)| levels[stretch] = Some(level));
    levels
}

fn scan(
    trace: &Trace,
    pool: PoolId,
    filter: &Filter,
    cuts: &[u64],
    piece: &Piece,
    Scratch { decoder, curve }: &mut Scratch,
    found: &mut Found,
) {
    if filter.coverage(piece) == Coverage::Nothing {
        return;
    }
    let first = cuts.partition_point(|&cut| cut <= piece.seqs.start).saturating_sub(1);
    let stretches = cuts.windows(2).enumerate().skip(first);
    let stretches = stretches.take_while(|(_, cut)| cut[0] < piece.seqs.end);
    if piece.is_outline {
        if let Some(own) = trace.summary(piece).pool(pool) {
            stretches.for_each(|(stretch, _)| add(found, stretch, Level::of_summary(own, piece)));
        }
        return;
    }
    let Some(batch) = trace.batch(piece, filter.columns(), decoder) else { return };
    if !batch.curve(pool, curve) {
        return;
    }
    let kinds: Vec<Option<Kind>> = batch
        .shapes()
        .iter()
        .map(|shape| filter.matches_shape(shape).then_some(shape.kind))
        .collect();
    let (places, codes) = (filter.places(batch), batch.codes());
    for (stretch, cut) in stretches {
        let (from, to) = (batch.index_of(cut[0]), batch.index_of(cut[1]));
        let places = places[places.partition_point(|place| place.end <= from)..].iter();
        let places = places.take_while(|place| place.start < to);
        let runs =
            places.flat_map(|p| curve.reserved_bytes.spans(p.start.max(from)..p.end.min(to)));
        for (run, peak_reserved_bytes) in runs {
            let selected = |&index: &usize| kinds[usize::from(codes[index])].is_some();
            let Some(first) = run.clone().find(selected) else { continue };
            let (mut counts, bytes) = ([0; Kind::ALL.len()], &curve.allocated_bytes);
            let (mut peak, mut floor, mut last) = (first, first, first);
            for index in first..run.end {
                let Some(kind) = kinds[usize::from(codes[index])] else { continue };
                counts[kind as usize] += 1;
                peak = if bytes[index] > bytes[peak] { index } else { peak };
                floor = if bytes[index] < bytes[floor] { index } else { floor };
                last = index;
            }
            let reading = |index| Reading {
                bytes: bytes[index],
                next_seq: batch.seq(index).saturating_add(1),
            };
            let level = Level {
                peak: reading(peak),
                floor: reading(floor),
                peak_reserved_bytes,
                closing: curve.at(last),
                allocations: counts[Kind::Allocate as usize],
                frees: counts[Kind::Free as usize],
                outlined: false,
            };
            add(found, stretch, level);
        }
    }
}
