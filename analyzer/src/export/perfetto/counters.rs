//! The pools' totals as counters, and their failed allocations.
//!
//! A viewer cannot hold every event of a long run. Of each stride of events a counter keeps the
//! highest, the lowest and the last value, so no peak is lost.

use std::collections::BTreeMap;
use std::io;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Columns, Kind, PoolId, Totals};

use super::{Lane, Timeline, named, packet};
use crate::scan::{Coverage, Filter, Progress};
use crate::trace::At;
use crate::units;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Point {
    seq: u64,
    time_us: u64,
    bytes: u64,
}

struct Counter {
    lane: Lane,
    /// The stride's highest, lowest and last point.
    held: Option<[Point; 3]>,
    written_bytes: Option<u64>,
}

impl Counter {
    fn add(&mut self, point: Point) {
        let [highest, lowest, last] = self.held.get_or_insert([point; 3]);
        *last = point;
        if point.bytes > highest.bytes {
            *highest = point;
        } else if point.bytes < lowest.bytes {
            *lowest = point;
        }
    }

    fn flush(&mut self, timeline: &mut Timeline) -> io::Result<()> {
        let Some(mut points) = self.held.take() else { return Ok(()) };
        points.sort_unstable();
        for point in points {
            if self.written_bytes.replace(point.bytes) != Some(point.bytes) {
                timeline.count(&mut self.lane, point.time_us, point.bytes)?;
            }
        }
        Ok(())
    }
}

struct Pool {
    name: String,
    /// Allocated, active and reserved.
    counters: [Counter; 3],
    /// Active is shown only where it can differ from allocated.
    has_pending: bool,
    held_events: u64,
}

impl Pool {
    fn add(&mut self, seq: u64, time_us: u64, totals: Totals) {
        let active = self.has_pending.then(|| totals.active_bytes());
        let figures = [Some(totals.allocated_bytes), active, totals.reserved_bytes];
        for (counter, bytes) in self.counters.iter_mut().zip(figures) {
            bytes.into_iter().for_each(|bytes| counter.add(Point { seq, time_us, bytes }));
        }
        self.held_events += 1;
    }

    fn flush(&mut self, timeline: &mut Timeline) -> io::Result<()> {
        self.held_events = 0;
        self.counters.iter_mut().try_for_each(|counter| counter.flush(timeline))
    }
}

/// Returns the stride.
pub fn write(
    timeline: &mut Timeline,
    filter: &Filter,
    most_points: u64,
    progress: &Progress,
) -> io::Result<u64> {
    let trace = timeline.trace;
    let pieces = filter.pieces(trace).iter().filter(|p| filter.coverage(p) != Coverage::Nothing);
    let detailed = pieces.clone().filter(|piece| !piece.is_outline);
    let events = detailed.fold(0, |sum: u64, piece| sum.saturating_add(piece.events));
    let stride = if events <= most_points { 1 } else { events.div_ceil((most_points / 3).max(1)) };

    let mut pools: BTreeMap<PoolId, Pool> = BTreeMap::new();
    let mut time_us = timeline.time_us(&At::default());
    for declared in filter.pools(trace.meta()) {
        let (name, summary) = (declared.name.clone(), trace.pool_summary(declared.id));
        let counters = ["allocated", "active", "reserved"].map(|figure| Counter {
            lane: Lane::counter(format!("{name} {figure}"), Some(name.clone())),
            held: None,
            written_bytes: None,
        });
        let has_pending = declared.opening.pending_bytes > 0
            || summary
                .is_some_and(|s| s.count(Kind::FreeCompleted) > 0 || s.closing.pending_bytes > 0);
        let mut pool = Pool { name, counters, has_pending, held_events: 0 };
        if filter.takes_any_place() {
            pool.add(0, time_us, declared.opening);
            pool.flush(timeline)?;
        }
        pools.insert(declared.id, pool);
    }

    let (mut failures, mut decoder) = (Lane::new("Failed allocations"), ChunkDecoder::default());
    progress.expect(pieces.clone().count() as u64);
    for piece in pieces {
        progress.advance(1);
        if piece.is_outline {
            let (seq, ends_us) = (piece.seqs.end, piece.time_us.map(|times| times.1));
            let ends_us = timeline.time_us(&At { seq, time_us: ends_us, thread: None });
            for own in trace.summary(piece).pools {
                let Some(pool) = pools.get_mut(&own.pool) else { continue };
                let active = pool.has_pending.then_some(own.peak_active);
                let peaks = [Some(own.peak_allocated), active, own.peak_reserved];
                for (counter, peak) in pool.counters.iter_mut().zip(peaks) {
                    let Some(peak) = peak else { continue };
                    let at = At { seq: peak.seq, time_us: peak.time_us, thread: None };
                    counter.add(Point {
                        seq: at.seq,
                        time_us: timeline.time_us(&at),
                        bytes: peak.bytes,
                    });
                }
                pool.add(seq, ends_us, own.closing);
                pool.flush(timeline)?;
                if own.count(Kind::Failed) > 0 {
                    let count = units::counted(own.count(Kind::Failed), "failed allocation");
                    let name = format!("{}: {count} in the outline before here", pool.name);
                    timeline.emit(&mut failures, ends_us, named(packet::INSTANT, name, &[]))?;
                }
            }
            continue;
        }
        let columns = filter.columns() | Columns::TIME | Columns::DEVICE_FREE;
        let Some(batch) = trace.batch(piece, columns, &mut decoder) else { continue };
        for event in batch.events().filter(|event| filter.matches(event)) {
            let Some(pool) = pools.get_mut(&event.shape.pool) else { continue };
            time_us = if timeline.is_timed { event.time_us.unwrap_or(time_us) } else { event.seq };
            pool.add(event.seq, time_us, event.totals);
            if pool.held_events >= stride {
                pool.flush(timeline)?;
            }
            if event.shape.kind == Kind::Failed {
                let numbers = [
                    ("seq", Some(event.seq)),
                    ("request_bytes", Some(event.shape.size_bytes)),
                    ("allocated_bytes", Some(event.totals.allocated_bytes)),
                    ("reserved_bytes", event.totals.reserved_bytes),
                    ("device_free_bytes", event.device_free_bytes),
                ];
                let name = format!("{}: {} failed", pool.name, units::size(event.shape.size_bytes));
                timeline.emit(&mut failures, time_us, named(packet::INSTANT, name, &numbers))?;
            }
        }
    }
    pools.values_mut().try_for_each(|pool| pool.flush(timeline))?;
    Ok(stride)
}
