//! Blocks summed by stack.
//!
//! Where stacks are sampled, a block that carried one with probability `p` stands for `1 / p`
//! blocks (the Horvitz-Thompson estimator), and blocks without one count for nothing.

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::note::{Block, StackMode};
use poolscope_schema::{PoolId, StackId};

use crate::analysis::state::{PoolState, Remainder};
use crate::trace::Trace;

/// An amount of memory, exact or estimated.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Weight {
    seen_bytes: u64,
    seen_blocks: u64,
    /// What the sampled blocks stand for, besides themselves.
    unseen_bytes: f64,
    unseen_blocks: f64,
    variance: f64,
    /// The most that frees at unknown sites can change the bytes by. Such errors do not cancel.
    doubt_bytes: f64,
    /// How much of the bytes was not asked for.
    rounding_bytes: f64,
    /// Some blocks' requests are unknown.
    lacks_requests: bool,
}

impl Weight {
    pub fn exact(blocks: u64, bytes: u64) -> Weight {
        Weight {
            seen_bytes: bytes,
            seen_blocks: blocks,
            lacks_requests: true,
            ..Default::default()
        }
    }

    pub fn of_block(block: &Block) -> Weight {
        Weight::of_request(block.size_bytes, block.block_bytes)
    }

    fn of_request(size_bytes: u64, block_bytes: u64) -> Weight {
        let rounding_bytes = block_bytes.saturating_sub(size_bytes) as f64;
        Weight { rounding_bytes, lacks_requests: false, ..Weight::exact(1, block_bytes) }
    }

    pub fn bytes(&self) -> u64 {
        self.seen_bytes.saturating_add(self.unseen_bytes.round() as u64)
    }

    /// What was asked for; `None` if some blocks are known only as totals.
    pub fn requested_bytes(&self) -> Option<u64> {
        (!self.lacks_requests)
            .then(|| self.bytes().saturating_sub(self.rounding_bytes.round() as u64))
    }

    pub fn blocks(&self) -> u64 {
        self.seen_blocks.saturating_add(self.unseen_blocks.round() as u64)
    }

    /// One standard error of [`Weight::bytes`], plus its doubt; `None` if that is exact.
    pub fn error_bytes(&self) -> Option<u64> {
        let error = self.variance.sqrt() + self.doubt_bytes;
        (error > 0.0).then(|| error.round() as u64)
    }

    pub fn merge(&mut self, other: &Weight) {
        self.seen_bytes = self.seen_bytes.saturating_add(other.seen_bytes);
        self.seen_blocks = self.seen_blocks.saturating_add(other.seen_blocks);
        self.unseen_bytes += other.unseen_bytes;
        self.unseen_blocks += other.unseen_blocks;
        self.variance += other.variance;
        self.doubt_bytes += other.doubt_bytes;
        self.rounding_bytes += other.rounding_bytes;
        self.lacks_requests |= other.lacks_requests;
    }
}

#[derive(Debug, Clone, Default)]
pub struct Weights {
    interval_bytes: Option<u64>,
    by_stack: HashMap<Option<StackId>, Weight>,
}

impl Weights {
    /// No weight yet, for blocks of `pool`.
    pub fn new(trace: &Trace, pool: PoolId) -> Weights {
        Weights::with_mode(trace.meta().pool(pool).map_or(StackMode::Off, |pool| pool.stacks))
    }

    pub fn with_mode(mode: StackMode) -> Weights {
        let interval_bytes = match mode {
            StackMode::Sampled { interval_bytes } => Some(interval_bytes),
            StackMode::Off | StackMode::All => None,
        };
        Weights { interval_bytes, by_stack: HashMap::default() }
    }

    /// The allocated blocks of a state, those known only as site totals included.
    pub fn live(trace: &Trace, state: &PoolState) -> Weights {
        let mut weights = Weights::new(trace, state.pool);
        state.allocated().for_each(|block| weights.add_block(block));
        state.site_totals.iter().for_each(|total| weights.add_total(total));
        weights
    }

    #[inline]
    pub fn add_block(&mut self, block: &Block) {
        self.add(block.stack, Weight::of_block(block));
    }

    /// Sampled blocks whose own sizes are gone are weighted by their mean size.
    pub fn add_total(&mut self, Remainder { left, doubt_bytes, .. }: &Remainder) {
        if left.blocks > 0 || *doubt_bytes > 0 {
            let exact = Weight::exact(left.blocks, left.block_bytes);
            self.add(left.stack, Weight { doubt_bytes: *doubt_bytes as f64, ..exact });
        }
    }

    #[inline]
    fn add(&mut self, stack: Option<StackId>, mut weight: Weight) {
        if let Some(interval_bytes) = self.interval_bytes {
            if stack.is_none() {
                return;
            }
            let (blocks, bytes) = (weight.seen_blocks as f64, weight.seen_bytes as f64);
            let mean_bytes = (bytes / blocks.max(1.0)).max(1.0);
            // With p = 1 - exp(-x), a block stands for 1 / p - 1 = 1 / (exp(x) - 1) others.
            let others = 1.0 / (mean_bytes / interval_bytes as f64).exp_m1();
            weight.unseen_blocks = blocks * others;
            weight.unseen_bytes = bytes * others;
            weight.rounding_bytes *= others + 1.0;
            weight.doubt_bytes *= others + 1.0;
            weight.variance = bytes * mean_bytes * others * (others + 1.0);
        }
        self.by_stack.entry(stack).or_default().merge(&weight);
    }

    pub fn merge(&mut self, other: &Weights) {
        for (stack, weight) in &other.by_stack {
            self.by_stack.entry(*stack).or_default().merge(weight);
        }
    }

    pub fn is_sampled(&self) -> bool {
        self.interval_bytes.is_some()
    }

    /// Some frees could not be traced to their sites.
    pub fn is_in_doubt(&self) -> bool {
        self.by_stack.values().any(|weight| weight.doubt_bytes > 0.0)
    }

    pub fn is_estimated(&self) -> bool {
        self.is_sampled() || self.is_in_doubt()
    }

    pub fn get(&self, stack: Option<StackId>) -> Weight {
        self.by_stack.get(&stack).copied().unwrap_or_default()
    }

    pub fn stack_ids(&self) -> impl Iterator<Item = StackId> {
        self.by_stack.keys().flatten().copied()
    }

    /// Each stack's weight. `None` stands for the blocks that have no stack.
    pub fn largest_first(&self) -> Vec<(Option<StackId>, Weight)> {
        let mut all: Vec<_> = self.by_stack.iter().map(|(&id, &weight)| (id, weight)).collect();
        all.sort_unstable_by_key(|(id, weight)| (Reverse(weight.bytes()), *id));
        all
    }
}
