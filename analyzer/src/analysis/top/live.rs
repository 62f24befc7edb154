//! The selected, allocated blocks of one moment, summed as they are found.

use foldhash::HashMap;
use poolscope_schema::note::Block;
use poolscope_schema::{Flags, PoolId};

use super::request::{By, Request};
use crate::Result;
use crate::analysis::phases::SpanIndex;
use crate::analysis::sites::{Weight, Weights};
use crate::analysis::state::{PoolState, Remainder, States, sum};
use crate::trace::Trace;

/// What a block is filed under, before that is put into words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// A span's index, a thread's id, or a size.
    Value(Option<u64>),
    Older,
    SiteTotal,
}

impl Key {
    /// `None` if blocks are grouped by their stacks instead.
    pub fn of(block: &Block, by: By, spans: &SpanIndex) -> Option<Key> {
        Some(match (by, block.seq) {
            (By::Site | By::Stack, _) => return None,
            (By::Size, _) => Key::Value(Some(block.block_bytes)),
            (By::Thread, _) => Key::Value(block.thread.map(u64::from)),
            (_, Some(seq)) => Key::Value(spans.at(seq, block.thread).map(|span| span as u64)),
            (_, None) => Key::Older,
        })
    }
}

#[derive(Default)]
pub(super) struct Live {
    pub bytes: u64,
    pub blocks: u64,
    /// In a light heap, what the listed blocks stand for.
    pub whole: Weight,
    /// Only the one of these two that the grouping needs is filled.
    pub by_stack: Weights,
    pub by_key: HashMap<Key, Weight>,
    /// In place of `by_stack`, the blocks that were allocated after the earlier of two moments.
    pub newer: Weights,
    /// Some block has no stack although its allocation was recorded.
    pub lacks_recorded_stacks: bool,
    /// Where sampled stacks are compared, the blocks that have one, by address.
    pub drawn: Vec<Block>,
    pub site_totals: Vec<Remainder>,
}

impl Live {
    pub fn nothing(trace: &Trace, pool: PoolId) -> Live {
        Live {
            by_stack: Weights::new(trace, pool),
            newer: Weights::new(trace, pool),
            ..Default::default()
        }
    }

    /// The state just before `seq`, without its blocks, and their sums.
    pub fn at(
        trace: &Trace,
        pool: PoolId,
        seq: u64,
        since_seq: Option<u64>,
        by: By,
        request: &Request,
    ) -> Result<(PoolState, Live)> {
        let has_spans = matches!(by, By::Phase | By::Step);
        let spans = if has_spans { SpanIndex::new(trace.meta()) } else { SpanIndex::default() };
        let sampling = trace.meta().sampling(pool);
        let add = |live: &mut Live, block: &Block| {
            if block.flags.has(Flags::PENDING) || !request.selection.takes(block) {
                return;
            }
            let weight = || live.by_stack.own_weight(block.size_bytes, block.block_bytes);
            let key = match sampling {
                Some(own) if by == By::Size => {
                    Some(Key::Value(Some(own.own_bytes(block.size_bytes, block.block_bytes))))
                }
                _ => Key::of(block, by, &spans),
            };
            if sampling.is_some() {
                live.whole.merge(&weight());
            }
            if let Some(key) = key {
                live.by_key.entry(key).or_default().merge(&weight());
                return live.count(1, block.block_bytes);
            }
            live.count(1, block.block_bytes);
            let is_newer = since_seq.is_some() && block.seq >= since_seq;
            if is_newer { &mut live.newer } else { &mut live.by_stack }.add_block(block);
            live.lacks_recorded_stacks |= block.stack.is_none() && block.seq.is_some();
            let is_drawn = live.by_stack.is_sampled() && block.stack.is_some();
            if request.since.is_some() && (is_drawn || sampling.is_some()) {
                live.drawn.push(*block);
            }
        };
        let nothing = || Live::nothing(trace, pool);
        let (state, mut live) = States::new(trace, pool).fold(seq, nothing, add, Live::and)?;
        if sampling.is_some() {
            live.blocks = live.whole.blocks();
        }
        live.drawn.sort_unstable_by_key(|block| block.address);
        // Site totals know too little of their blocks to pass any filter.
        if request.selection.description().is_none() {
            live.add_site_totals(&state);
        }
        Ok((state, live))
    }

    fn count(&mut self, blocks: u64, bytes: u64) {
        (self.blocks, self.bytes) = (sum([self.blocks, blocks]), sum([self.bytes, bytes]));
    }

    fn and(mut self, other: Live) -> Live {
        self.count(other.blocks, other.bytes);
        self.whole.merge(&other.whole);
        self.by_stack.merge(&other.by_stack);
        self.newer.merge(&other.newer);
        for (key, weight) in other.by_key {
            self.by_key.entry(key).or_default().merge(&weight);
        }
        self.lacks_recorded_stacks |= other.lacks_recorded_stacks;
        self.drawn.extend(other.drawn);
        self
    }

    fn add_site_totals(&mut self, state: &PoolState) {
        for remainder in &state.site_totals {
            let (blocks, bytes) = (remainder.left.blocks, remainder.left.block_bytes);
            self.count(blocks, bytes);
            self.by_stack.add_total(remainder);
            self.by_key.entry(Key::SiteTotal).or_default().merge(&Weight::exact(blocks, bytes));
        }
        self.site_totals.clone_from(&state.site_totals);
    }
}
