//! The state that a replay starts from: a checkpoint's, or one pieced together from addresses.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashSet;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Block, CheckpointReason, Pool, Segment};
use poolscope_schema::{Columns, Event, Flags, Kind, Totals};

use super::caching::{GRANULE_BYTES, SMALL_REQUEST_BYTES, Settings};
use super::policy::MAX_REQUEST_BYTES;
use crate::trace::Trace;

#[derive(Debug, Clone, Default)]
pub struct Opening {
    /// The first event that can be replayed.
    pub seq: u64,
    pub totals: Totals,
    /// Oldest first. Where ages are unknown the highest is first, as drivers hand out addresses.
    pub segments: Vec<Segment>,
    /// By address.
    pub blocks: Vec<Block>,
}

/// Cuts an address down, so that adding a size to it cannot overflow.
pub fn tame_address(address: u64) -> u64 {
    address & (u64::MAX >> 2)
}

pub fn tame_size(bytes: u64) -> u64 {
    bytes.clamp(1, MAX_REQUEST_BYTES)
}

impl Opening {
    pub fn recorded(trace: &Trace, pool: &Pool) -> Opening {
        let seq = trace.detail_begins().unwrap_or(0);
        let checkpoint = trace.checkpoints().iter().find(|checkpoint| {
            let begins = [CheckpointReason::Opening, CheckpointReason::Budget];
            (checkpoint.pool, checkpoint.seq) == (pool.id, seq)
                && begins.contains(&checkpoint.reason)
        });
        let live = checkpoint.map_or_else(LiveSet::default, |found| trace.checkpoint(found));
        let outlines = trace.pieces().iter().rev().filter(|piece| piece.seqs.end <= seq);
        let closing = |piece| trace.summary(piece).pool(pool.id).map(|own| own.closing);
        let mut totals = outlines.into_iter().find_map(closing).unwrap_or(pool.opening);
        if totals.reserved_bytes.is_none() && live.segments().len() == 0 {
            totals.reserved_bytes = first_reserved_bytes(trace, pool, seq);
        }

        let segments = live.segments().map(|segment| Segment {
            address: tame_address(segment.address),
            size_bytes: tame_size(segment.size_bytes),
            ..*segment
        });
        let blocks = live.blocks().map(|block| Block {
            address: tame_address(block.address),
            block_bytes: tame_size(block.block_bytes),
            ..*block
        });
        let mut opening =
            Opening { seq, totals, segments: segments.collect(), blocks: blocks.collect() };
        opening.sort();
        opening
    }

    /// True if the pool held memory at the start, and the trace does not say where.
    pub fn lacks_segments(&self) -> bool {
        self.segments.is_empty() && self.totals.reserved_bytes.is_some_and(|bytes| bytes > 0)
    }

    /// Adds the segments and blocks that later events show to have been there.
    ///
    /// Memory that was used without the reserved total having risen for it is old. Segments are the
    /// aligned ranges around it, and what was never used in them is taken to hold old blocks.
    #[must_use]
    pub fn inferred(mut self, trace: &Trace, pool: &Pool, settings: &Settings) -> Opening {
        let used = self.find_old_memory(trace, pool, settings);
        let listed = self.blocks.iter().fold(0, |sum: u64, b| sum.saturating_add(b.block_bytes));
        let mut unlisted_bytes = self.totals.active_bytes().saturating_sub(listed);
        for (used, small) in used.iter().zip([false, true]) {
            let expandable = settings.expandable_segments;
            let unit = if expandable { settings.page_bytes(small) } else { GRANULE_BYTES };
            let origin = used.0.keys().next().map_or(0, |first| first - first % GRANULE_BYTES);
            let mut hulls = Ranges::default();
            for (&from, &to) in &used.0 {
                let start = from - (from - origin) % unit;
                hulls.add(start, start + (to - start).next_multiple_of(unit));
            }
            for (&start, &end) in &hulls.0 {
                let flags =
                    Flags::INFERRED.with(Flags::SMALL, small).with(Flags::EXPANDABLE, expandable);
                let size_bytes = tame_size(end - start);
                self.segments.push(Segment {
                    address: start,
                    size_bytes,
                    flags,
                    ..Default::default()
                });
                let (mut at, mut last_bytes) = (start, 0);
                for (&from, &to) in used.0.range(start..end).chain([(&end, &end)]) {
                    // A short tail is more likely what was left over from the blocks before it.
                    let is_leftover = from == end && from - at <= last_bytes;
                    if !is_leftover && (1..=unlisted_bytes).contains(&(from - at)) {
                        unlisted_bytes -= from - at;
                        self.blocks.push(old_block(at, from - at));
                    }
                    (at, last_bytes) = (to, to - from);
                }
            }
        }
        self.sort();
        self
    }

    /// The old large and small memory that was used. Blocks that are freed unborn join the list.
    fn find_old_memory(&mut self, trace: &Trace, pool: &Pool, settings: &Settings) -> [Ranges; 2] {
        let (mut used, mut new) = ([Ranges::default(), Ranges::default()], Ranges::default());
        let class = |bytes: u64| usize::from(bytes <= SMALL_REQUEST_BYTES);
        let mut live = HashSet::default();
        for block in &self.blocks {
            used[class(block.block_bytes)].add(block.address, block.address + block.block_bytes);
            live.insert(block.address);
        }
        let mut reserved_bytes = self.totals.reserved_bytes;
        trace.for_each_event(self.seq..u64::MAX, Columns::ADDRESS, |event: &Event| {
            let Some(address) = event.address.filter(|_| event.shape.pool == pool.id) else {
                return;
            };
            let (address, bytes) = (tame_address(address), tame_size(event.shape.block_bytes));
            let before = std::mem::replace(&mut reserved_bytes, event.totals.reserved_bytes);
            let mut end = address + bytes;
            match event.shape.kind {
                Kind::Allocate => {
                    live.insert(address);
                    if let (Some(before), Some(now)) = (before, reserved_bytes)
                        && before != now
                    {
                        // New pages may only finish a block that begins in old ones.
                        let gained =
                            now.checked_sub(before).filter(|_| settings.expandable_segments);
                        let from = gained
                            .map_or(address, |gained| end.saturating_sub(gained).max(address));
                        new.add(from, address + settings.growth_bytes(bytes));
                        end = from;
                    }
                }
                Kind::Free
                    if !live.remove(&address) && !event.shape.flags.has(Flags::UNCOUNTED) =>
                {
                    // An old block's memory cannot have been used before its free.
                    if new.holds(address) || used[class(bytes)].holds(address) {
                        return;
                    }
                    self.blocks.push(old_block(address, bytes));
                }
                _ => return,
            }
            if address < end && !new.holds(address) {
                used[class(bytes)]
                    .add(address, new.next_start(address).map_or(end, |to| to.min(end)));
            }
        });
        used
    }

    fn sort(&mut self) {
        self.segments.sort_by_key(|segment| (segment.seq, Reverse(segment.address)));
        self.blocks.sort_unstable_by_key(|block| block.address);
    }
}

/// The reserved total after the pool's first event, for a pool that does not say what it was before.
fn first_reserved_bytes(trace: &Trace, pool: &Pool, from_seq: u64) -> Option<u64> {
    let mut pieces = trace.pieces().iter().filter(|piece| piece.seqs.start >= from_seq);
    let piece = pieces.find(|piece| trace.summary(piece).pool(pool.id).is_some())?;
    let mut first = None;
    trace.for_each_event(piece.seqs.clone(), Columns::NONE, |event| {
        first = first.or((event.shape.pool == pool.id).then_some(*event));
    });
    // With nothing allocated before, the first block is taken to have brought the first segment.
    let was_empty = |event: &Event| {
        event.totals.allocated_bytes == event.shape.block_bytes
            && event.totals.reserved_bytes
                == Some(Settings::default().segment_bytes(event.shape.block_bytes))
    };
    first.and_then(|event| if was_empty(&event) { Some(0) } else { event.totals.reserved_bytes })
}

fn old_block(address: u64, bytes: u64) -> Block {
    Block { address, size_bytes: bytes, block_bytes: tame_size(bytes), ..Default::default() }
}

/// Ends by starts. Ranges that overlap are joined; those that only touch are not.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    fn add(&mut self, mut start: u64, mut end: u64) {
        while let Some((&from, &to)) =
            self.0.range(..end).next_back().filter(|(_, to)| **to > start)
        {
            if from <= start && end <= to {
                return;
            }
            self.0.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        self.0.insert(start, end);
    }

    fn holds(&self, address: u64) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }

    fn next_start(&self, address: u64) -> Option<u64> {
        self.0.range(address..).next().map(|(&start, _)| start)
    }
}
