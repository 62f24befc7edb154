//! How long blocks live, from allocation to free. Memory is in proportion to the live blocks.

use foldhash::HashMap;
use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Event, Kind, Shape};
use serde::Serialize;

use super::histogram::{EventBin, Histogram, TimeBin};
use crate::scan::{Filter, Progress};
use crate::trace::Trace;

/// The lifetimes of the allocations that a filter selects. Their frees may lie anywhere.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Lifetimes {
    pub by_events: Vec<EventBin>,
    /// Empty if the trace has no times.
    pub by_time: Vec<TimeBin>,
    pub never_freed: u64,
    pub never_freed_bytes: u64,
    /// Allocations that have no address, or whose address was handed out again with no free seen.
    pub unknown: u64,
}

struct Birth {
    seq: u64,
    time_us: Option<u64>,
    /// What the event stands for.
    blocks: u64,
    size_bytes: u64,
}

impl Lifetimes {
    /// `None` if nothing ties the pool's frees to its allocations.
    pub fn of(
        trace: &Trace,
        pool: &Pool,
        filter: &Filter,
        progress: &Progress,
    ) -> Option<Lifetimes> {
        // Paddle gives an allocation and its free one id, and 0 to every block that it did not see.
        let allocator = trace.meta().description(pool.id).allocator;
        let (column, identity): (_, fn(&Event) -> Option<u64>) =
            if allocator.pairs_events_by_source_id() {
                (Columns::SOURCE_ID, |event| event.source_id.filter(|&id| id != 0))
            } else {
                (Columns::ADDRESS, |event| event.address)
            };
        if !trace.has(column) {
            return None;
        }
        let mut live: HashMap<u64, Birth> = HashMap::default();
        let (mut by_events, mut by_time) = (Histogram::<10>::default(), Histogram::<10>::default());
        let (mut unknown, sampling) = (0, trace.meta().sampling(pool.id));
        let mut visit = |event: &Event| match (event.shape.kind, identity(event)) {
            _ if event.shape.pool != pool.id => {}
            (Kind::Allocate, None) => unknown += u64::from(filter.matches(event)),
            (Kind::Allocate, Some(block)) => {
                let Shape { size_bytes, block_bytes, .. } = event.shape;
                let (blocks, size_bytes) = sampling.map_or((1, size_bytes), |sampling| {
                    (sampling.blocks(size_bytes, block_bytes).round() as u64, block_bytes)
                });
                let replaced = match filter.matches(event) {
                    true => live.insert(
                        block,
                        Birth { seq: event.seq, time_us: event.time_us, blocks, size_bytes },
                    ),
                    false => live.remove(&block),
                };
                unknown += u64::from(replaced.is_some());
            }
            (Kind::Free, Some(block)) => {
                let Some(birth) = live.remove(&block) else { return };
                // A light heap's ids count only its samples.
                if sampling.is_none() {
                    by_events.add(event.seq.saturating_sub(birth.seq), 1, birth.size_bytes);
                }
                if let Some((born, freed)) = birth.time_us.zip(event.time_us) {
                    by_time.add(freed.saturating_sub(born), birth.blocks, birth.size_bytes);
                }
            }
            _ => {}
        };
        let columns = column | Columns::TIME | filter.columns();
        progress.expect(trace.pieces().len() as u64);
        for pieces in trace.pieces().chunks(16) {
            let seqs =
                pieces[0].seqs.start.max(filter.seqs().start)..pieces[pieces.len() - 1].seqs.end;
            trace.for_each_event(seqs, columns, &mut visit);
            progress.advance(pieces.len() as u64);
        }
        Some(Lifetimes {
            by_events: by_events.bins(),
            by_time: by_time.bins(),
            never_freed: live.values().map(|b| b.blocks).fold(0, u64::saturating_add),
            never_freed_bytes: live.values().map(|b| b.size_bytes).fold(0, u64::saturating_add),
            unknown,
        })
    }
}
