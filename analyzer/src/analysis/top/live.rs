//! The selected, allocated blocks of one moment, summed as they are found.

use foldhash::HashMap;
use poolscope_schema::note::Block;
use poolscope_schema::{Flags, PoolId};

use super::by_property::Key;
use super::{By, Request};
use crate::Result;
use crate::analysis::phases::SpanIndex;
use crate::analysis::sites::{Weight, Weights};
use crate::analysis::state::{PoolState, Remainder, States, sum};
use crate::trace::Trace;

#[derive(Default)]
pub(super) struct Live {
    pub bytes: u64,
    pub blocks: u64,
    /// Only the one of these two that the grouping needs is filled.
    pub by_stack: Weights,
    pub by_key: HashMap<Key, Weight>,
    /// Some block has no stack although its allocation was recorded.
    pub lacks_recorded_stacks: bool,
    /// Where sampled stacks are compared, the blocks that have one, by address.
    pub drawn: Vec<Block>,
    pub site_totals: Vec<Remainder>,
}

impl Live {
    pub fn nothing(trace: &Trace, pool: PoolId) -> Live {
        Live { by_stack: Weights::new(trace, pool), ..Default::default() }
    }

    /// The state just before `seq`, without its blocks, and their sums.
    pub fn at(
        trace: &Trace,
        pool: PoolId,
        seq: u64,
        by: By,
        request: &Request,
    ) -> Result<(PoolState, Live)> {
        let has_spans = matches!(by, By::Phase | By::Step);
        let spans = if has_spans { SpanIndex::new(trace.meta()) } else { SpanIndex::default() };
        let add = |live: &mut Live, block: &Block| {
            if block.flags.has(Flags::PENDING) || !request.selection.takes(block) {
                return;
            }
            live.count(1, block.block_bytes);
            if let Some(key) = Key::of(block, by, &spans) {
                return live.by_key.entry(key).or_default().merge(&Weight::of_block(block));
            }
            live.by_stack.add_block(block);
            live.lacks_recorded_stacks |= block.stack.is_none() && block.seq.is_some();
            if request.since.is_some() && live.by_stack.is_sampled() && block.stack.is_some() {
                live.drawn.push(*block);
            }
        };
        let nothing = || Live::nothing(trace, pool);
        let (state, mut live) = States::new(trace, pool).fold(seq, nothing, add, Live::and)?;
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
        self.by_stack.merge(&other.by_stack);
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
