//! What a pool holds at one instant: its live blocks and its segments.
//!
//! A state begins at a checkpoint, or empty, and follows the events from there. Whatever keeps it
//! from being the whole truth is listed in [`PoolState::caveats`]. Memory is in proportion to the
//! live blocks.

mod addresses;
mod bookmark;
pub(crate) mod bounded;
mod caveat;
mod follow;
mod held;
mod layout;
mod levels;
mod lives;
mod pins;
mod remainder;
mod selection;
mod stretch;
mod survivors;
#[cfg(test)]
mod tests;

use std::ops::Range;

use poolscope_schema::chunk::{ChunkDecoder, Curve};
use poolscope_schema::note::{Block, CheckpointReason, Segment};
use poolscope_schema::{Columns, Flags, Kind, PoolId, Totals};

pub use bookmark::Bookmark;
pub use caveat::{Caveat, needs_exact_heap};
use held::{Census, Held};
pub use layout::{BlockState, Extent, Layout, SegmentLayout};
pub use levels::{nearest_with_sites, site_history};
pub use lives::{Birth, Fate, follow_lives};
pub use pins::Pin;
pub use remainder::Remainder;
pub use selection::Selection;

use super::moment::only_outline;
use crate::trace::{CheckpointRef, Trace};
use crate::{Error, Result};

/// One pool, just before the event [`PoolState::seq`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PoolState {
    pub pool: PoolId,
    pub seq: u64,
    /// The pool's own totals, which also cover blocks that are not listed.
    pub totals: Totals,
    /// The allocated and the pending blocks, by address.
    pub blocks: Vec<Block>,
    /// By address. `None` if the trace does not say what the pool holds from the system.
    pub segments: Option<Vec<Segment>>,
    /// Blocks that a checkpoint had no room to list.
    pub site_totals: Vec<Remainder>,
    /// Active bytes that neither `blocks` nor `site_totals` account for.
    pub unlisted_bytes: u64,
    pub caveats: Vec<Caveat>,
}

impl PoolState {
    /// The state just before the event `seq`. Pass a peak's id plus one to see the peak, and
    /// [`Trace::end_seq`] to see the end.
    pub fn at(trace: &Trace, pool: PoolId, seq: u64) -> Result<PoolState> {
        States::new(trace, pool).into_state(seq)
    }

    /// The blocks whose free has not begun.
    pub fn allocated(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| !block.flags.has(Flags::PENDING))
    }

    /// The segments, cut into used, pending and free blocks. `None` if they are not known, or if a
    /// budget kept blocks without their places, which would pass for free.
    pub fn layout(&self) -> Option<Layout> {
        let segments = self.segments.as_ref().filter(|_| self.summed_bytes() == 0)?;
        Some(Layout::new(segments, &self.blocks))
    }

    /// What is left of the blocks that are known only as totals.
    pub fn summed_bytes(&self) -> u64 {
        remainder::bytes_left(&self.site_totals)
    }
}

/// One pool's states at several instants. Asked in rising order, they take one pass together.
pub struct States<'a> {
    trace: &'a Trace,
    pool: PoolId,
    /// The last answer's working state.
    last: Option<Held>,
}

impl<'a> States<'a> {
    pub fn new(trace: &'a Trace, pool: PoolId) -> States<'a> {
        States { trace, pool, last: None }
    }

    /// As [`PoolState::at`].
    pub fn at(&mut self, seq: u64) -> Result<PoolState> {
        let mut held = self.start(seq)?;
        held.follow(self.trace, self.pool, seq);
        self.last = held.levels.is_none().then(|| held.clone());
        self.describe_listed(held)
    }

    /// As [`States::at`], without keeping a copy of the blocks for a later call.
    pub fn into_state(mut self, seq: u64) -> Result<PoolState> {
        let mut held = self.start(seq)?;
        held.follow(self.trace, self.pool, seq);
        self.describe_listed(held)
    }

    /// The state without its blocks, which are folded instead, on several cores and in no stated
    /// order. Where millions are live, this is much faster and smaller than listing them. No argument
    /// may use rayon.
    pub fn fold<T: Send>(
        mut self,
        seq: u64,
        empty: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, &Block) + Sync,
        merge: impl Fn(T, T) -> T + Sync,
    ) -> Result<(PoolState, T)> {
        let mut held = self.start(seq)?;
        let (census, folded) = held.survivors(self.trace, self.pool, seq).fold(
            || (Census::default(), empty()),
            |(census, folded), block| {
                *census = census.and(Census::of(block));
                add(folded, block);
            },
            |a, b| (a.0.and(b.0), merge(a.1, b.1)),
        );
        Ok((self.describe(held, census)?, folded))
    }

    /// The latest known state from which the events lead to `seq`.
    fn start(&mut self, seq: u64) -> Result<Held> {
        let (trace, pool) = (self.trace, self.pool);
        let (last, earliest) = (self.last.take(), self.followable_from(seq));
        let usable = || self.checkpoints().filter(move |c| (earliest..=seq).contains(&c.seq));
        let is_snapshot = |c: &&CheckpointRef| c.reason == CheckpointReason::Snapshot;

        let base = usable().rfind(|c| !is_snapshot(c));
        let floor = base.map_or(earliest, |base| base.seq);
        let last = last.or_else(|| bookmark::before(trace, pool, seq));
        let resumed = last.filter(|held| (floor..=seq).contains(&held.seq));
        let mut held = resumed
            .or_else(|| base.map(|base| Held::load(trace, base)))
            .or_else(|| (earliest == 0).then(Held::default));

        // The allocator's own list overrules ours, but only the events say who made each block.
        if let Some(snapshot) = usable().rfind(is_snapshot)
            && held.as_ref().is_none_or(|held| held.seq <= snapshot.seq)
        {
            let mut listed = Held::load(trace, snapshot);
            if let Some(mut followed) = held {
                followed.follow(trace, pool, snapshot.seq);
                listed.learn_origins(&followed);
            }
            held = Some(listed);
        }

        let held = held.or_else(|| Held::of_levels(trace, pool, seq));
        held.ok_or_else(|| only_outline(trace, pool, &format!("before event {seq}")))
    }

    fn checkpoints(&self) -> impl DoubleEndedIterator<Item = &'a CheckpointRef> + use<'a> {
        let pool = self.pool;
        self.trace.checkpoints().iter().filter(move |checkpoint| checkpoint.pool == pool)
    }

    /// The lowest id from which a budget has taken none of this pool's events before `seq`.
    fn followable_from(&self, seq: u64) -> u64 {
        let outlines = self.trace.pieces().iter().rev().filter(|piece| piece.is_outline);
        outlines
            .filter(|piece| piece.seqs.start < seq)
            .find(|piece| self.trace.summary(piece).pool(self.pool).is_some())
            .map_or(0, |piece| piece.seqs.end.min(seq))
    }

    fn describe_listed(&self, held: Held) -> Result<PoolState> {
        let census = held.blocks.iter().map(Census::of).fold(Census::default(), Census::and);
        self.describe(held, census)
    }

    fn describe(&self, held: Held, census: Census) -> Result<PoolState> {
        if census.blocks == 0 && held.unaddressed > 0 && held.addressed == 0 {
            return Err(Error::lacks(
                self.trace.path(),
                "block addresses, so frees cannot be paired with their allocations",
                "`summary` and `plot` work without them; for blocks, use a PyTorch memory \
                 snapshot, a newer profiler trace, or `poolscope record`",
            ));
        }
        let known = totals_before(self.trace, self.pool, held.seq).or(held.levels.map(|own| own.0));
        let listed_bytes = census.bytes.saturating_sub(census.pending_bytes);
        let unlisted_bytes =
            known.map_or(0, |own| own.allocated_bytes.saturating_sub(listed_bytes));
        let site_totals =
            remainder::remainders(&held.site_totals, &held.unmatched_frees, unlisted_bytes);
        let site_bytes = remainder::bytes_left(&site_totals);
        let segments: Vec<Segment> = held.segments.segments().copied().collect();
        let reserved_bytes = sum(segments.iter().map(|segment| segment.size_bytes));
        let totals = known.unwrap_or_else(|| Totals {
            allocated_bytes: sum([census.bytes, site_bytes]).saturating_sub(census.pending_bytes),
            pending_bytes: census.pending_bytes,
            reserved_bytes: (!segments.is_empty()).then_some(reserved_bytes),
        });
        let summary = self.trace.pool_summary(self.pool);
        let has_segment_events = summary.is_some_and(|summary| {
            summary.count(Kind::SegmentReserved) > 0 || summary.count(Kind::SegmentReleased) > 0
        });
        // Without segment events, a checkpoint's segments hold only while the total stays put.
        let current = totals.reserved_bytes.is_none_or(|total| total == reserved_bytes);
        let knows_segments = has_segment_events || (!segments.is_empty() && current);
        let mut state = PoolState {
            pool: self.pool,
            seq: held.seq,
            totals,
            segments: knows_segments.then_some(segments),
            site_totals,
            ..Default::default()
        };
        caveat::account(self.trace, &held, census, &mut state);
        Ok(PoolState { blocks: held.blocks, ..state })
    }
}

/// The pool's totals just before `seq`; `None` inside an outline.
pub(crate) fn totals_before(trace: &Trace, pool: PoolId, seq: u64) -> Option<Totals> {
    let begun = trace.pieces().partition_point(|piece| piece.seqs.start < seq);
    for piece in trace.pieces()[..begun].iter().rev() {
        let summary = trace.summary(piece);
        let Some(own) = summary.pool(pool) else { continue };
        if piece.seqs.end <= seq {
            return Some(own.closing);
        }
        let (mut decoder, mut curve) = (ChunkDecoder::default(), Curve::default());
        let batch = trace.batch(piece, Columns::NONE, &mut decoder)?;
        let last = batch.index_of(seq).checked_sub(1)?;
        return batch.curve(pool, &mut curve).then(|| curve.at(last));
    }
    trace.meta().pool(pool).map(|pool| pool.opening)
}

/// A sum that saturates, since sizes in a trace may be anything.
pub(crate) fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
