//! Fills in a moment that no census caught, such as a short spike. The kernel says how much was
//! resident then, and the events say what was live. Who had the difference is an estimate.

use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::fact::{Description, HighWater, Pages, RegionKind};
use poolscope_schema::{Columns, Shape};

use super::book::{Detail, Layer};
use super::censuses::Taken;
use super::join::{Between, join};
use super::ledger::Ledger;
use super::tally::{Amounts, Owner, Tally, shares};
use crate::analysis::moment::first_seq_after;
use crate::trace::Trace;

/// A heap's events carry the time of their timer tick, which can be this much earlier.
const TICK_US: u64 = 10_000;

pub(super) struct Estimate {
    pub seq: u64,
    pub tally: Tally,
    /// The bytes that the census before did not see.
    pub filled_bytes: u64,
    pub before: Option<Taken>,
}

fn seq_from(trace: &Trace, time_us: u64) -> u64 {
    time_us.checked_sub(TICK_US).map_or(0, |us| first_seq_after(trace, us))
}

/// The likeliest place of the high-water mark among the events.
pub(super) fn place_of(trace: &Trace, mark: &HighWater) -> u64 {
    let seqs = seq_from(trace, mark.after_us)..first_seq_after(trace, mark.by_us);
    fullest(trace, seqs, |pool| !pool.is_on_device()).0
}

/// An allocator keeps the pages of freed blocks, so a census can see all of the peak's pages after the
/// blocks that needed them are gone. This finds the place since `from_us` where they were still live,
/// if they are a good part of the census.
pub(super) fn fuller_before(trace: &Trace, from_us: u64, taken: &Taken) -> Option<u64> {
    let (seq, freed_bytes) = freed_since(trace, from_us, taken);
    (freed_bytes > taken.census.rss_bytes / 20).then_some(seq)
}

/// The place since `from_us` at which the most was live, and how much less is live at the census.
pub(super) fn freed_since(trace: &Trace, from_us: u64, taken: &Taken) -> (u64, u64) {
    let seqs = seq_from(trace, from_us).max(trace.detail_begins().unwrap_or(0))..taken.seq;
    fullest(trace, seqs, |pool| !pool.is_on_device() && !pool.is_mappings())
}

/// The account at the high-water mark, which stands at `seq`. `censuses` are all of the trace's.
pub(super) fn at_mark(
    trace: &Trace,
    mark: &HighWater,
    mut seq: u64,
    censuses: &[Taken],
    detail: Detail,
) -> Estimate {
    // A budget keeps the blocks at the highest census, and at no other moment before the events begin.
    if trace.detail_begins().is_some_and(|begins| seq < begins) {
        seq = censuses.iter().max_by_key(|own| own.census.rss_bytes).map_or(seq, |own| own.seq);
    }
    let first_later = censuses
        .partition_point(|own| own.seq < seq || own.seq == seq && own.time_us <= mark.by_us);
    let (before, after) = (censuses[..first_later].last().copied(), censuses.get(first_later));

    let first_seq = before.map_or(0, |own| own.seq);
    let mut states: Vec<Vec<Layer>> = Vec::new();
    let seqs: Vec<u64> = [first_seq, seq].into_iter().chain(after.map(|own| own.seq)).collect();
    Ledger::walk(trace, &seqs, detail, |_, ledger| states.push(ledger.layers()));
    let (pages, later) = (
        before.map_or_else(Pages::default, |own| own.pages(trace)),
        after.map(|own| own.pages(trace)),
    );
    let survivors = states.get(2).into_iter().flatten().flat_map(|layer| &layer.placed);
    let between = Between {
        first_seq,
        later: later.as_ref(),
        survivors: survivors.map(|block| block.seq).collect(),
    };

    let mut tally = join(trace, &states[1], &pages, &between);
    forget_what_was_released(&mut tally, &join(trace, &states[0], &pages, &Between::default()));
    let filled_bytes = mark.bytes.saturating_sub(tally.parts().total());
    fit(&mut tally, mark.bytes);
    Estimate { seq, tally, filled_bytes, before }
}

/// The last place within `seqs` at which the pools that count hold the most together, and how much
/// less they hold at the end of `seqs`.
fn fullest(trace: &Trace, seqs: Range<u64>, counts: fn(Description) -> bool) -> (u64, u64) {
    let (mut decoder, mut level, mut best) = (ChunkDecoder::default(), 0i64, (0, seqs.start));
    let change = |shape: &Shape| {
        if counts(trace.meta().description(shape.pool)) {
            shape.allocated_change() as i64
        } else {
            0
        }
    };
    for piece in
        trace.pieces().iter().filter(|own| own.seqs.start < seqs.end && seqs.start < own.seqs.end)
    {
        let Some(batch) = trace.batch(piece, Columns::NONE, &mut decoder) else { continue };
        let changes: Vec<i64> = batch.shapes().iter().map(change).collect();
        for index in batch.index_of(seqs.start)..batch.index_of(seqs.end) {
            level = level.saturating_add(changes[usize::from(batch.codes()[index])]);
            if level >= best.0 {
                best = (level, batch.seq(index).saturating_add(1));
            }
        }
    }
    (best.1, best.0.abs_diff(level))
}

/// Pages that had an owner at the census and have none now went back to the kernel with it.
fn forget_what_was_released(tally: &mut Tally, at_census: &Tally) {
    for (owner, amounts) in &mut tally.0 {
        if matches!(
            owner,
            Owner::Unknown
                | Owner::Region { kind: RegionKind::File | RegionKind::SharedMemory, .. }
        ) {
            amounts.resident = amounts.resident.min(at_census.resident(owner));
        }
    }
}

/// Makes the resident bytes add up to `rss_bytes`, from the likeliest holders first.
fn fit(tally: &mut Tally, rss_bytes: u64) {
    // Each gives what an owner may have had besides, and its weight among the others.
    type Tier = fn(&Owner, &Amounts) -> (u64, u64);
    fn has_blocks(owner: &Owner) -> bool {
        matches!(owner, Owner::Blocks { .. } | Owner::Region { .. })
    }
    let tiers: [Tier; 5] = [
        |owner, own| if has_blocks(owner) { (own.later, own.later) } else { (0, 0) },
        |_, own| (own.fresh, own.fresh),
        // Of an older block's untouched pages, those are likeliest whose neighbours are in use.
        |_, own| (own.older, own.resident.min(own.older)),
        |_, own| (own.older, own.older),
        |_, own| (own.later, own.later),
    ];
    let total_bytes = tally.parts().total();
    let Some(mut missing_bytes) = rss_bytes.checked_sub(total_bytes) else {
        let weights: Vec<f64> = tally.0.values().map(|own| own.resident as f64).collect();
        return tally
            .0
            .values_mut()
            .zip(shares(rss_bytes, &weights))
            .for_each(|(own, bytes)| own.resident = bytes);
    };
    for (number, tier) in tiers.into_iter().enumerate() {
        let (room, weights): (Vec<u64>, Vec<f64>) = (tally.0.iter())
            .map(|(owner, amounts)| tier(owner, amounts))
            .map(|(room, weight)| (room, weight as f64))
            .unzip();
        for ((own, room), share) in
            tally.0.values_mut().zip(room).zip(shares(missing_bytes, &weights))
        {
            let bytes = share.min(room);
            (own.resident, missing_bytes) = (own.resident + bytes, missing_bytes - bytes);
            match number {
                0 | 4 => own.later -= bytes,
                1 => own.untouched = own.untouched.saturating_sub(bytes),
                _ => {
                    (own.older, own.untouched) =
                        (own.older - bytes, own.untouched.saturating_sub(bytes))
                }
            }
        }
    }
    tally.top_up(rss_bytes);
}
