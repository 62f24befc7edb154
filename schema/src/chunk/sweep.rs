//! Sums up one pool's events of a batch in a single pass. The sealer does this for every chunk, and
//! a filtered scan for the events that it selects.

use std::ops::Range;

use super::summary::combine;
use super::{Batch, Peak, PoolSummary, SizeBucket, size_class};
use crate::{Kind, PoolId, Shape, Totals};

/// Extremes are found for this many events at a time. Which event reached one is looked up later.
const PART_EVENTS: usize = 256;
/// One more than the [`size_class`] of the largest size.
const SIZE_CLASSES: usize = 496;

/// What the inner loop needs of a shape.
#[derive(Clone, Copy)]
struct Entry {
    allocated_change: u64,
    /// All ones if the shape is selected, else 0: a branch on this would be unpredictable.
    mask: i32,
    uses: u32,
}

/// Events of which at least one is selected, and through which only the allocated total moves.
#[derive(Clone)]
struct Part {
    indexes: Range<usize>,
    before: Totals,
}

/// A highest value. Its event is the first selected one in `part` with `allocated_bytes` or more.
struct Summit {
    bytes: u64,
    allocated_bytes: u64,
    part: Part,
}

struct Sweep<'a> {
    batch: &'a Batch,
    entries: Vec<Entry>,
    selects_all: bool,
    least_allocated_bytes: u64,
    least_reserved_bytes: Option<u64>,
    /// Allocated, active and reserved.
    summits: [Option<Summit>; 3],
    last: Option<Part>,
}

impl PoolSummary {
    /// Sums up the events of `pool` that lie in `places`, which are rising ranges of indexes, and
    /// whose shape is `selected`. `None` if there are none. `opening` is the batch's own.
    pub fn of(
        batch: &Batch,
        pool: PoolId,
        mut places: &[Range<usize>],
        selected: impl Fn(&Shape) -> bool,
    ) -> Option<PoolSummary> {
        let opening = batch.opening_of(pool)?;
        let entry = |shape: &Shape| Entry {
            allocated_change: if shape.pool == pool { shape.allocated_change() } else { 0 },
            mask: -i32::from((shape.pool == pool) & selected(shape)),
            uses: 0,
        };
        let entries: Vec<Entry> = batch.shapes.iter().map(entry).collect();
        if entries.iter().all(|entry| entry.mask == 0) {
            return None;
        }
        let mut sweep = Sweep {
            batch,
            selects_all: entries.iter().all(|entry| entry.mask != 0),
            entries,
            least_allocated_bytes: u64::MAX,
            least_reserved_bytes: None,
            summits: [None, None, None],
            last: None,
        };
        batch.walk(pool, opening, |Range { mut start, end }, mut totals| {
            while start < end
                && let Some(place) = places.first()
            {
                let stop = if start < place.start {
                    let stop = place.start.min(end);
                    totals.allocated_bytes = sweep.pass_over(start..stop, totals.allocated_bytes);
                    stop
                } else {
                    let stop = place.end.min(end).clamp(start, start + PART_EVENTS);
                    totals.allocated_bytes = sweep.add(start..stop, totals);
                    stop
                };
                places = &places[usize::from(stop >= place.end)..];
                start = stop;
            }
            totals.allocated_bytes
        });
        sweep.finish(pool, opening)
    }
}

impl Sweep<'_> {
    fn pass_over(&self, indexes: Range<usize>, allocated_bytes: u64) -> u64 {
        let change = |&code: &u16| self.entries[usize::from(code)].allocated_change;
        self.batch.codes[indexes].iter().map(change).fold(allocated_bytes, u64::wrapping_add)
    }

    /// Returns the allocated total after these events.
    fn add(&mut self, indexes: Range<usize>, before: Totals) -> u64 {
        let (entries, codes) = (&mut self.entries[..], &self.batch.codes[indexes.clone()]);
        let (allocated, least, most) = match self.selects_all {
            true => count(entries, codes, before.allocated_bytes, |_| u64::MAX),
            false => count(entries, codes, before.allocated_bytes, |e| i64::from(e.mask) as u64),
        };
        if least > most {
            return allocated;
        }
        let (part, reserved) = (Part { indexes, before }, before.reserved_bytes);
        self.least_allocated_bytes = self.least_allocated_bytes.min(least);
        self.least_reserved_bytes = combine(self.least_reserved_bytes, reserved, u64::min);
        let active = most.saturating_add(before.pending_bytes);
        let heights = [
            Some((most, most)),
            Some((active, active - before.pending_bytes)),
            reserved.map(|bytes| (bytes, 0)),
        ];
        for (summit, height) in self.summits.iter_mut().zip(heights) {
            if let Some((bytes, allocated_bytes)) = height
                && summit.as_ref().is_none_or(|summit| bytes > summit.bytes)
            {
                *summit = Some(Summit { bytes, allocated_bytes, part: part.clone() });
            }
        }
        self.last = Some(part);
        allocated
    }

    /// The selected events of `part`: each one's index, and the allocated total after it.
    fn events(&self, part: &Part) -> impl Iterator<Item = (usize, u64)> {
        let mut allocated = part.before.allocated_bytes;
        part.indexes.clone().filter_map(move |index| {
            let entry = &self.entries[usize::from(self.batch.codes[index])];
            allocated = allocated.wrapping_add(entry.allocated_change);
            (entry.mask != 0).then_some((index, allocated))
        })
    }

    fn peak(&self, summit: &Summit) -> Option<Peak> {
        let (index, _) = self.events(&summit.part).find(|at| at.1 >= summit.allocated_bytes)?;
        let (seq, time_us) = (self.batch.seq(index), self.batch.time_us.get(index));
        Some(Peak { bytes: summit.bytes, seq, time_us })
    }

    fn finish(&self, pool: PoolId, opening: Totals) -> Option<PoolSummary> {
        let last = self.last.as_ref()?;
        let [allocated, active, reserved] = self.summits.each_ref().map(|s| self.peak(s.as_ref()?));
        let mut counts = [0; Kind::ALL.len()];
        // Every code is written, and only a selected request's is kept, which spares a branch.
        let (mut requests, mut kept) = (vec![0u16; self.entries.len()], 0);
        for (code, (shape, entry)) in self.batch.shapes.iter().zip(&self.entries).enumerate() {
            let count = u64::from(entry.uses & entry.mask as u32);
            counts[shape.kind as usize] += count;
            requests[kept] = code as u16;
            kept += usize::from((shape.kind == Kind::Allocate) & (count > 0));
        }
        let empty = SizeBucket { smallest_bytes: u64::MAX, ..SizeBucket::default() };
        let mut buckets = [empty; SIZE_CLASSES];
        for code in requests[..kept].iter().map(|&code| usize::from(code)) {
            let (size, count) =
                (self.batch.shapes[code].size_bytes, self.entries[code].uses.into());
            buckets[size_class(size)].merge(&SizeBucket {
                smallest_bytes: size,
                largest_bytes: size,
                count,
                total_bytes: size.saturating_mul(count),
            });
        }
        Some(PoolSummary {
            pool,
            counts,
            opening,
            closing: Totals { allocated_bytes: self.events(last).last()?.1, ..last.before },
            least_allocated_bytes: self.least_allocated_bytes,
            least_reserved_bytes: self.least_reserved_bytes,
            peak_allocated: allocated?,
            peak_active: active?,
            peak_reserved: reserved,
            sizes: buckets.iter().filter(|b| b.count > 0).copied().collect(),
        })
    }
}

/// Counts the uses of each entry. Returns the allocated total after the events, and its least and
/// its most after those whose `mask` is set.
#[inline(always)]
fn count(
    entries: &mut [Entry],
    codes: &[u16],
    mut allocated: u64,
    mask: impl Fn(&Entry) -> u64,
) -> (u64, u64, u64) {
    let mut step = |(least, most): (u64, u64), code: u16| {
        let entry = &mut entries[usize::from(code)];
        entry.uses += 1;
        allocated = allocated.wrapping_add(entry.allocated_change);
        (least.min(allocated | !mask(entry)), most.max(allocated & mask(entry)))
    };
    // Two sets of extremes, so that a comparison need not wait for the one before.
    let ((pairs, odd), mut extremes) = (codes.as_chunks(), [(u64::MAX, 0); 2]);
    for &[first, second] in pairs {
        extremes = [step(extremes[0], first), step(extremes[1], second)];
    }
    let (least, most) = odd.iter().copied().fold(extremes[0], step);
    (allocated, least.min(extremes[1].0), most.max(extremes[1].1))
}
