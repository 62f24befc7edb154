//! The instants at which a pool's call sites are compared.

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Columns, Flags, Kind, PoolId, Shape};

use super::series::{Row, Series};
use super::shape::LEAST_POINTS;
use crate::analysis::state::{site_history, totals_before};
use crate::trace::Trace;

/// A site's history has at most this many instants.
const MOST_INSTANTS: usize = 300;
/// Without the events, each instant costs in proportion to what is live, so there are fewer.
const MOST_KEPT_INSTANTS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instant {
    /// The id of the event that follows it.
    pub next_seq: u64,
    /// What the pool or the site held.
    pub bytes: u64,
    /// The row of the series in which it lies, and when that row began.
    pub row: usize,
    pub time_us: Option<u64>,
}

/// Instants in order, about evenly spaced.
pub(super) struct Instants {
    pub all: Vec<Instant>,
    /// They are those of the site history, which knows totals by call site but no single block.
    pub are_kept: bool,
}

impl Instants {
    /// Events also give the ages of blocks, so they serve unless a budget took most of them.
    pub fn of(trace: &Trace, pool: PoolId, series: &Series) -> Instants {
        let outlined = series.rows.partition_point(Row::is_outlined);
        let kept = (outlined > series.rows.len() / 2).then(|| kept(trace, pool, &series.rows));
        let kept = kept.filter(|all| all.len() >= LEAST_POINTS);
        let are_kept = kept.is_some();
        let mut all = kept.unwrap_or_else(|| {
            let (all, mut decoder) = (troughs(&series.rows, outlined), ChunkDecoder::default());
            all.into_iter()
                .map(|one| after_resize(trace, pool, one, &mut decoder).unwrap_or(one))
                .collect()
        });

        // A program may begin to free its hoard in the last windows.
        let noise_bytes = usual_move(all.iter().map(|one| one.bytes));
        let falls =
            |&at: &usize| (all[at].bytes as f64) < all[at - 1].bytes as f64 - 10.0 * noise_bytes;
        let end = ((all.len() - all.len() / 20).max(1)..all.len()).find(falls);
        all.truncate(end.unwrap_or(all.len()));
        Instants { all, are_kept }
    }

    /// How many rows of the series lie between one instant and the next.
    pub fn stride(&self) -> f64 {
        let rows =
            self.all.last().zip(self.all.first()).map_or(0, |(last, first)| last.row - first.row);
        rows.max(1) as f64 / self.all.len().saturating_sub(1).max(1) as f64
    }
}

/// The troughs of the rows from `first` on. They hold the fewest blocks that are about to be freed.
fn troughs(rows: &[Row], first: usize) -> Vec<Instant> {
    // A leak stops with the program's work, so a quiet end says nothing against it.
    let busy =
        rows[first..].iter().rposition(|row| row.level.allocations > 0).map_or(0, |at| at + 1);
    let end = if busy >= (rows.len() - first) * 3 / 4 { first + busy } else { rows.len() };
    let stride = (end - first).div_ceil(MOST_INSTANTS).max(1);
    let lowest =
        |from: usize| (from..end.min(from + stride)).min_by_key(|&row| rows[row].level.floor.bytes);
    let instant = |row: usize| {
        let floor = rows[row].level.floor;
        Instant { next_seq: floor.next_seq, bytes: floor.bytes, row, time_us: rows[row].time_us }
    };
    (first..end).step_by(stride).filter_map(lowest).map(instant).collect()
}

/// A `realloc` is a free and an allocation, and between them its block seems to be gone. If `trough`
/// lies there, this gives the instant after the allocation.
fn after_resize(
    trace: &Trace,
    pool: PoolId,
    trough: Instant,
    decoder: &mut ChunkDecoder,
) -> Option<Instant> {
    let pieces = trace.pieces();
    let piece = pieces.get(pieces.partition_point(|own| own.seqs.end <= trough.next_seq))?;
    let batch = trace.batch(piece, Columns::NONE, decoder)?;
    let index = Some(batch.index_of(trough.next_seq)).filter(|&index| index < batch.len())?;
    let next: &Shape = batch.shape(index);
    (next.pool == pool && next.kind == Kind::Allocate && next.flags.has(Flags::REALLOC)).then(
        || Instant {
            next_seq: batch.seq(index).saturating_add(1),
            bytes: trough.bytes.saturating_add(next.block_bytes),
            ..trough
        },
    )
}

/// The instants of the site history, and more at the same spacing in the stretch that has events.
fn kept(trace: &Trace, pool: PoolId, rows: &[Row]) -> Vec<Instant> {
    let instant = |next_seq, time_us: Option<u64>, bytes| {
        let row = rows.partition_point(|row| row.time_us <= time_us).checked_sub(1)?;
        Some(Instant { next_seq, bytes, row, time_us: rows[row].time_us })
    };
    let end_seq = rows.last().map_or(0, |row| row.level.floor.next_seq);
    let levels = site_history(trace, pool).filter(|(at, _)| at.seq <= end_seq);
    let mut all: Vec<Instant> = levels
        .filter_map(|(at, levels)| instant(at.seq, at.time_us, levels.allocated_bytes))
        .collect();
    all.sort_by_key(|one| (one.next_seq, one.row));
    let [first, .., last] = all[..] else { return all };
    let gap = (last.next_seq - first.next_seq) / (all.len() as u64 - 1);
    let gap = gap.max((end_seq - last.next_seq) / MOST_INSTANTS as u64).max(1);
    let later = (last.next_seq..=end_seq).step_by(gap as usize).skip(1);
    all.extend(later.filter_map(|seq| {
        instant(seq, trace.time_of(seq - 1), totals_before(trace, pool, seq)?.allocated_bytes)
    }));
    all.dedup_by(|later, earlier| later.row < earlier.row);
    let every = all.len().div_ceil(MOST_KEPT_INSTANTS);
    all.iter().skip((all.len() - 1) % every).step_by(every).copied().collect()
}

/// The median distance between neighbours.
pub(super) fn usual_move(bytes: impl Iterator<Item = u64> + Clone) -> f64 {
    let mut moves: Vec<u64> =
        bytes.clone().zip(bytes.skip(1)).map(|(a, b)| a.abs_diff(b)).collect();
    moves.sort_unstable();
    moves.get(moves.len() / 2).map_or(0.0, |&bytes| bytes as f64)
}
