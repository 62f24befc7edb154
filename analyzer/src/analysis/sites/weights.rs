//! Blocks summed by stack.
//!
//! Where stacks are sampled, a block that carried one with probability `p` stands for `1 / p`
//! blocks (the Horvitz-Thompson estimator), and the estimates are then scaled so that they add up to
//! the exact total of the blocks without one.
//!
//! A light heap's blocks come with their weights, so its bytes are only summed. What is worked out
//! here is their error, and how many blocks they stand for.

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::fact::Sampling;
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
    blocks_variance: f64,
    /// About what one sample of a light heap stands for. An error that is worked out from a few
    /// samples is too small whenever they are too few, so half of this is added to it.
    grain_bytes: f64,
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

    fn of_request(size_bytes: u64, block_bytes: u64) -> Weight {
        let rounding_bytes = block_bytes.saturating_sub(size_bytes) as f64;
        Weight { rounding_bytes, lacks_requests: false, ..Weight::exact(1, block_bytes) }
    }

    fn of_sample(sampling: Sampling, size_bytes: u64, block_bytes: u64) -> Weight {
        let others = sampling.blocks(size_bytes, block_bytes) - 1.0;
        let variance = sampling.variance(size_bytes, block_bytes);
        Weight {
            unseen_blocks: others,
            blocks_variance: others * (others + 1.0),
            variance,
            grain_bytes: variance.sqrt(),
            ..Weight::exact(1, block_bytes)
        }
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
        let error = self.variance.sqrt() + self.grain_bytes / 2.0 + self.doubt_bytes;
        (error > 0.0).then(|| error.round() as u64)
    }

    /// One standard error of [`Weight::blocks`]; `None` if that is exact.
    pub fn error_blocks(&self) -> Option<u64> {
        Some(self.blocks_variance.sqrt().round() as u64).filter(|&error| error > 0)
    }

    /// The largest change that sampling and doubt could well make: two standard errors.
    pub fn margin_bytes(&self) -> u64 {
        (2.0 * self.variance.sqrt() + self.doubt_bytes) as u64
    }

    pub(super) fn variance(&self) -> f64 {
        self.variance
    }

    /// Scales the estimates so that they stand for exactly `bytes` in `blocks` unsampled blocks.
    /// Returns what they cannot stand for, because they are too few.
    fn share_out_bytes(mut all: Vec<&mut Weight>, blocks: u64, bytes: u64) -> Weight {
        let sum = Weight::sum(&all);
        let factor = scale_factor(bytes, sum.unseen_bytes, sum.variance);
        let blocks_factor = factor.min(blocks as f64 / sum.unseen_blocks.max(1e-9));
        all.iter_mut().for_each(|weight| weight.scale(blocks_factor, factor));
        Weight::rest(blocks, bytes, &Weight::sum(&all))
    }

    /// The same, where it is the number of blocks that matters.
    pub(super) fn share_out_blocks(mut all: Vec<&mut Weight>, blocks: u64, bytes: u64) -> Weight {
        let sum = Weight::sum(&all);
        // Small blocks are seldom sampled, so whole sites of them can be missing. Giving their
        // number to the sites that were sampled would make those far too large.
        let factor = scale_factor(blocks, sum.unseen_blocks, sum.blocks_variance / 4.0);
        let bytes_factor = scale_factor(bytes, sum.unseen_bytes, sum.variance);
        all.iter_mut().for_each(|weight| weight.scale(factor, bytes_factor));
        Weight::rest(blocks, bytes, &Weight::sum(&all))
    }

    fn sum(all: &[&mut Weight]) -> Weight {
        let mut sum = Weight::default();
        all.iter().for_each(|weight| sum.merge(weight));
        sum
    }

    fn rest(blocks: u64, bytes: u64, shared: &Weight) -> Weight {
        let left = |all: u64, taken: f64| all.saturating_sub(taken.round() as u64);
        Weight::exact(left(blocks, shared.unseen_blocks), left(bytes, shared.unseen_bytes))
    }

    fn scale(&mut self, blocks_factor: f64, bytes_factor: f64) {
        let before = self.bytes().max(1) as f64;
        self.unseen_blocks *= blocks_factor;
        self.unseen_bytes *= bytes_factor;
        self.rounding_bytes *= self.bytes() as f64 / before;
        self.variance *= bytes_factor.min(1.0).powi(2);
        self.blocks_variance *= blocks_factor.min(1.0).powi(2);
    }

    pub fn merge(&mut self, other: &Weight) {
        self.seen_bytes = self.seen_bytes.saturating_add(other.seen_bytes);
        self.seen_blocks = self.seen_blocks.saturating_add(other.seen_blocks);
        self.unseen_bytes += other.unseen_bytes;
        self.unseen_blocks += other.unseen_blocks;
        self.variance += other.variance;
        self.blocks_variance += other.blocks_variance;
        self.grain_bytes = self.grain_bytes.max(other.grain_bytes);
        self.doubt_bytes += other.doubt_bytes;
        self.rounding_bytes += other.rounding_bytes;
        self.lacks_requests |= other.lacks_requests;
    }
}

/// What an estimate must be multiplied by to become `exact`, as far as chance can explain that.
pub(super) fn scale_factor(exact: u64, estimate: f64, variance: f64) -> f64 {
    let estimate = estimate.max(1e-9);
    (exact as f64 / estimate).min(1.0 + 3.0 * variance.sqrt() / estimate).min(2.0)
}

#[derive(Debug, Clone, Default)]
pub struct Weights {
    interval_bytes: Option<u64>,
    light: Option<Sampling>,
    /// The blocks that were not sampled, until [`Weights::scale_to_total`] shares them out.
    undrawn: Weight,
    by_stack: HashMap<Option<StackId>, Weight>,
}

impl Weights {
    /// No weight yet, for blocks of `pool`.
    pub fn new(trace: &Trace, pool: PoolId) -> Weights {
        let mode = trace.meta().pool(pool).map_or(StackMode::Off, |pool| pool.stacks);
        match trace.meta().sampling(pool) {
            None => Weights::with_mode(mode),
            light => Weights { light, ..Weights::default() },
        }
    }

    pub fn with_mode(mode: StackMode) -> Weights {
        let interval_bytes = match mode {
            StackMode::Sampled { interval_bytes } => Some(interval_bytes),
            StackMode::Off | StackMode::All => None,
        };
        Weights { interval_bytes, ..Weights::default() }
    }

    /// The allocated blocks of a state, those known only as site totals included.
    pub fn live(trace: &Trace, state: &PoolState) -> Weights {
        let mut weights = Weights::new(trace, state.pool);
        state.allocated().for_each(|block| weights.add_block(block));
        state.site_totals.iter().for_each(|total| weights.add_total(total));
        weights.scale_to_total();
        weights
    }

    #[inline]
    pub fn add_block(&mut self, block: &Block) {
        self.add(block.stack, self.own_weight(block.size_bytes, block.block_bytes));
    }

    /// What one event stands for, whether or not it has a stack.
    #[inline]
    pub fn own_weight(&self, size_bytes: u64, block_bytes: u64) -> Weight {
        match self.light {
            Some(sampling) => Weight::of_sample(sampling, size_bytes, block_bytes),
            None => Weight::of_request(size_bytes, block_bytes),
        }
    }

    /// Sampled blocks whose own sizes are gone are weighted by their mean size.
    pub fn add_total(&mut self, Remainder { left, doubt_bytes, .. }: &Remainder) {
        if left.blocks > 0 || *doubt_bytes > 0 {
            let variance =
                self.light.map_or(0.0, |own| own.variance_of_sum(left.blocks, left.block_bytes));
            let exact = Weight { variance, ..Weight::exact(left.blocks, left.block_bytes) };
            self.add(left.stack, Weight { doubt_bytes: *doubt_bytes as f64, ..exact });
        }
    }

    #[inline]
    fn add(&mut self, stack: Option<StackId>, weight: Weight) {
        if self.is_sampled() && stack.is_none() {
            return self.undrawn.merge(&weight);
        }
        self.add_weight(stack, &self.inflate(weight));
    }

    /// What one block with a stack stands for.
    pub fn weigh(&self, size_bytes: u64, block_bytes: u64) -> Weight {
        self.inflate(self.own_weight(size_bytes, block_bytes))
    }

    #[inline]
    fn inflate(&self, mut weight: Weight) -> Weight {
        if let Some(interval_bytes) = self.interval_bytes {
            let (blocks, bytes) = (weight.seen_blocks as f64, weight.seen_bytes as f64);
            let mean_bytes = (bytes / blocks.max(1.0)).max(1.0);
            // With p = 1 - exp(-x), a block stands for 1 / p - 1 = 1 / (exp(x) - 1) others.
            let others = 1.0 / (mean_bytes / interval_bytes as f64).exp_m1();
            weight.unseen_blocks = blocks * others;
            weight.unseen_bytes = bytes * others;
            weight.rounding_bytes *= others + 1.0;
            weight.doubt_bytes *= others + 1.0;
            weight.blocks_variance = blocks * others * (others + 1.0);
            weight.variance = mean_bytes * mean_bytes * weight.blocks_variance;
        }
        weight
    }

    /// Adds blocks that are weighed already.
    pub fn add_weight(&mut self, stack: Option<StackId>, weight: &Weight) {
        self.by_stack.entry(stack).or_default().merge(weight);
    }

    /// Makes the weights add up to the exact total of the blocks that were added. What the samples
    /// cannot account for goes to "no stack".
    pub fn scale_to_total(&mut self) {
        if self.is_light() {
            return;
        }
        let undrawn = std::mem::take(&mut self.undrawn);
        let all = self.by_stack.values_mut().collect();
        let rest = Weight::share_out_bytes(all, undrawn.blocks(), undrawn.bytes());
        if rest.bytes() > 0 {
            self.add_weight(None, &rest);
        }
    }

    /// Adds the blocks that were not sampled in `earlier`, less those in `later`.
    pub fn add_undrawn_between(&mut self, earlier: &Weights, later: &Weights) {
        let (was, is) = (earlier.undrawn, later.undrawn);
        let blocks = was.blocks().saturating_sub(is.blocks());
        self.undrawn.merge(&Weight::exact(blocks, was.bytes().saturating_sub(is.bytes())));
    }

    pub fn merge(&mut self, other: &Weights) {
        self.undrawn.merge(&other.undrawn);
        for (stack, weight) in &other.by_stack {
            self.by_stack.entry(*stack).or_default().merge(weight);
        }
    }

    /// The events themselves are a sample.
    pub fn is_light(&self) -> bool {
        self.light.is_some()
    }

    /// Only some of the events have a stack.
    pub fn is_sampled(&self) -> bool {
        self.interval_bytes.is_some()
    }

    /// Some frees could not be traced to their sites.
    pub fn is_in_doubt(&self) -> bool {
        self.by_stack.values().any(|weight| weight.doubt_bytes > 0.0)
    }

    pub fn is_estimated(&self) -> bool {
        self.is_sampled() || self.is_light() || self.is_in_doubt()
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
