//! How often each stack allocates, and how long its blocks live.

use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::{Columns, PoolId, StackId};
use serde::Serialize;

use super::weights::{Weight, Weights};
use crate::analysis::state::{Birth, Fate, Selection, follow_lives, needs_exact_heap, sum};
use crate::trace::Trace;
use crate::{Error, Result};

/// Lifetimes are counted in bins, each of which reaches ten times as far as the one before.
const BINS: usize = 8;
/// A heap's clock ticks about once a millisecond.
const FIRST_BIN_US: u64 = 1_000;
const FIRST_BIN_EVENTS: u64 = 10;

/// What call sites are ranked by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    Bytes,
    Allocations,
    Temporary,
}

impl Sort {
    /// Refuses a count that the trace cannot give.
    pub fn check(self, trace: &Trace, pool: PoolId) -> Result<()> {
        if self == Sort::Temporary {
            needs_exact_heap(trace, pool, "which blocks are freed at once")?;
        }
        if self == Sort::Temporary && !trace.has(Columns::ADDRESS) {
            let help = "use `--sort allocations`";
            return Err(Error::lacks(trace.path(), "block addresses to pair frees by", help));
        }
        Ok(())
    }
}

/// What a site allocated over a stretch of the run.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Calls {
    pub allocations: u64,
    /// The blocks that were freed before anything else in the pool was allocated or freed, and the
    /// `replaced` ones. heaptrack counts the same. A light heap does not know.
    pub temporary: Option<u64>,
    /// The blocks that were freed right after their stack had allocated another of the same size.
    /// They are known only where every block has a stack.
    pub replaced: u64,
    /// One standard error of each; `None` where it is exact.
    pub allocations_error: Option<u64>,
    pub temporary_error: Option<u64>,
    /// The sum of the blocks' sizes.
    pub allocated_bytes: u64,
    pub never_freed: u64,
    /// The blocks that were freed, but not at once, shortest first. Empty bins are left out.
    pub lifetimes: Vec<LifetimeBin>,
}

/// The blocks that lived at most this long, and longer than a tenth of it. The first bin has no
/// lower bound, and the last has no upper one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct LifetimeBin {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_us: Option<u64>,
    /// Used where the trace has no times.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_events: Option<u64>,
    pub blocks: u64,
}

/// Blocks by what became of them.
#[derive(Debug, Clone, Copy, Default)]
struct Fates {
    temporary: Weight,
    others: Weight,
    replaced: u64,
    /// Estimated numbers of `others` and the `replaced`: by lifetime, and last those that were never freed.
    bins: [f64; BINS + 1],
}

/// The calls of each stack of one pool.
#[derive(Debug, Default)]
pub struct StackCalls {
    by_stack: HashMap<Option<StackId>, Fates>,
    is_timed: bool,
    pub is_sampled: bool,
    pub is_light: bool,
    /// These totals are exact where only stacks are sampled.
    pub allocations: u64,
    pub temporary: u64,
    pub allocated_bytes: u64,
}

impl StackCalls {
    /// Counts the selected allocations among the events `seqs`.
    pub fn of(trace: &Trace, pool: PoolId, seqs: Range<u64>, selection: &Selection) -> StackCalls {
        let (scale, is_timed) = (Weights::new(trace, pool), trace.has(Columns::TIME));
        let mut all = StackCalls {
            is_timed,
            is_sampled: scale.is_sampled(),
            is_light: scale.is_light(),
            ..Default::default()
        };
        let is_followed = |birth: &Birth| birth.stack.is_some() || !scale.is_sampled();
        // The blocks without a sampled stack: the others, and the temporary ones.
        let mut undrawn = [(0, 0u64); 2];
        let add = |birth: &Birth, fate| {
            let is_replaced = matches!(fate, Fate::Freed { replaced: true, .. })
                && !all.is_light
                && !all.is_sampled;
            let is_temporary =
                matches!(fate, Fate::Freed { at_once: true, .. }) && !all.is_light || is_replaced;
            all.allocations += 1;
            all.temporary += u64::from(is_temporary);
            all.allocated_bytes = all.allocated_bytes.saturating_add(birth.block_bytes);
            if all.is_sampled && birth.stack.is_none() {
                let (blocks, bytes) = &mut undrawn[usize::from(is_temporary)];
                (*blocks, *bytes) = (*blocks + 1, bytes.saturating_add(birth.block_bytes));
                return;
            }
            let weight = scale.weigh(birth.size_bytes, birth.block_bytes);
            let fates = all.by_stack.entry(birth.stack).or_default();
            if is_temporary { &mut fates.temporary } else { &mut fates.others }.merge(&weight);
            fates.replaced += u64::from(is_replaced);
            if is_temporary && !is_replaced {
                return;
            }
            let bin = match fate {
                Fate::Freed { time_us, .. } if is_timed => {
                    let lived =
                        time_us.zip(birth.time_us).map(|(to, from)| to.saturating_sub(from));
                    lived.map(|lived| bin_of(lived, FIRST_BIN_US))
                }
                Fate::Freed { seq, .. } => {
                    birth.seq.map(|from| bin_of(seq.saturating_sub(from), FIRST_BIN_EVENTS))
                }
                Fate::Live => Some(BINS),
                Fate::Unknown => None,
            };
            bin.into_iter().for_each(|bin| fates.bins[bin] += weight.blocks() as f64);
        };
        follow_lives(trace, pool, seqs, std::iter::empty(), selection, is_followed, add);
        if all.is_sampled {
            all.scale(undrawn[0], |fates| &mut fates.others);
            all.scale(undrawn[1], |fates| &mut fates.temporary);
        }
        if all.is_light {
            all.allocations = sum(all.by_stack.values().map(|fates| fates.others.blocks()));
        }
        all
    }

    /// Makes the estimated numbers of one kind of block add up to the exact one.
    fn scale(&mut self, (blocks, bytes): (u64, u64), kind: fn(&mut Fates) -> &mut Weight) {
        let rest =
            Weight::share_out_blocks(self.by_stack.values_mut().map(kind).collect(), blocks, bytes);
        if rest.blocks() > 0 {
            kind(self.by_stack.entry(None).or_default()).merge(&rest);
        }
    }

    pub fn stack_ids(&self) -> impl Iterator<Item = StackId> {
        self.by_stack.keys().flatten().copied()
    }

    /// What these stacks allocated together.
    pub fn of_stacks(&self, stacks: &[Option<StackId>]) -> Calls {
        let mut sum = Fates::default();
        for fates in stacks.iter().filter_map(|stack| self.by_stack.get(stack)) {
            sum.temporary.merge(&fates.temporary);
            sum.others.merge(&fates.others);
            sum.replaced += fates.replaced;
            sum.bins.iter_mut().zip(fates.bins).for_each(|(sum, blocks)| *sum += blocks);
        }
        let mut whole = sum.others;
        whole.merge(&sum.temporary);
        let binned: f64 = sum.bins.iter().sum();
        let factor =
            if self.is_sampled { sum.others.blocks() as f64 / binned.max(1.0) } else { 1.0 };
        let blocks = sum.bins.map(|blocks| (blocks * factor).round() as u64);
        let bin = |index: usize| {
            let up_to = |first: u64| (index + 1 < BINS).then(|| first * 10u64.pow(index as u32));
            LifetimeBin {
                up_to_us: up_to(FIRST_BIN_US).filter(|_| self.is_timed),
                up_to_events: up_to(FIRST_BIN_EVENTS).filter(|_| !self.is_timed),
                blocks: blocks[index],
            }
        };
        Calls {
            allocations: whole.blocks(),
            temporary: (!self.is_light).then(|| sum.temporary.blocks()),
            replaced: sum.replaced,
            allocations_error: whole.error_blocks(),
            temporary_error: sum.temporary.error_blocks(),
            allocated_bytes: whole.bytes(),
            never_freed: blocks[BINS],
            lifetimes: (0..BINS).map(bin).filter(|bin| bin.blocks > 0).collect(),
        }
    }

    /// The blocks of each stack that `sort` counts: the temporary ones, or all.
    pub fn blocks(&self, sort: Sort) -> Weights {
        let mut weights = Weights::default();
        for (&stack, fates) in &self.by_stack {
            weights.add_weight(stack, &fates.temporary);
            if sort != Sort::Temporary {
                weights.add_weight(stack, &fates.others);
            }
        }
        weights
    }

    /// Like [`StackCalls::blocks`], but each block counts as one byte, so that whatever ranks or
    /// draws bytes does the same for calls.
    pub fn weights(&self, sort: Sort) -> Weights {
        let mut weights = Weights::default();
        for (stack, weight) in self.blocks(sort).largest_first() {
            weights.add_weight(stack, &Weight::exact(weight.blocks(), weight.blocks()));
        }
        weights
    }
}

fn bin_of(lived: u64, first: u64) -> usize {
    let bin = (lived.saturating_sub(1) / first).checked_ilog10().map_or(0, |power| power + 1);
    (bin as usize).min(BINS - 1)
}
