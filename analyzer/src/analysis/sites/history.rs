//! What each call site held over a run, and how old its blocks became.

use foldhash::HashMap;
use poolscope_schema::note::StackMode;
use poolscope_schema::{Kind, PoolId, StackId};

use super::calibration::Calibration;
use super::weights::{Weight, Weights};
use crate::Result;
use crate::analysis::state::{Birth, Fate, PoolState, Selection, States, follow_lives};
use crate::trace::Trace;

/// About this many live blocks are followed at most.
const MOST_BLOCKS: u64 = 1 << 21;

/// One site's memory at evenly spaced instants. Any source can make one: a pool's events give
/// everything, and a list of totals is enough.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SiteHistory {
    /// What the site held at each instant.
    pub held: Vec<Amount>,
    /// `None` where the source does not follow single blocks.
    pub ages: Option<Ages>,
}

/// Each list is as long as [`SiteHistory::held`]. Blocks that were live at no instant are left out.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ages {
    /// The blocks that are live at the last instant, by the first instant at which they were.
    pub kept: Vec<Amount>,
    /// The other blocks, by the number of instants at which they were live.
    pub freed: Vec<Amount>,
    /// By instant, the blocks that came or went since the one before.
    pub moved: Vec<Amount>,
}

/// Some blocks, counted or estimated.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amount {
    pub bytes: f64,
    pub blocks: f64,
    /// Of `bytes`, where stacks are sampled.
    pub variance: f64,
    /// The sum of the squares of what each known block stands for. This is the variance of `bytes`
    /// if the blocks come at random times.
    pub squares: f64,
}

impl Amount {
    fn of_block(weight: &Weight) -> Amount {
        let (bytes, blocks) = (weight.bytes() as f64, weight.blocks() as f64);
        Amount { bytes, blocks, variance: weight.variance(), squares: bytes * bytes }
    }

    fn add(&mut self, other: &Amount, times: f64) {
        self.bytes += times * other.bytes;
        self.blocks += times * other.blocks;
        self.variance += times * other.variance;
        self.squares += times * other.squares;
    }

    fn scale(&mut self, factor: f64) {
        (self.bytes, self.blocks) = (self.bytes * factor, self.blocks * factor);
        (self.variance, self.squares) =
            (self.variance * factor * factor, self.squares * factor * factor);
    }

    pub fn sum(amounts: &[Amount]) -> Amount {
        let mut total = Amount::default();
        amounts.iter().for_each(|amount| total.add(amount, 1.0));
        total
    }
}

impl SiteHistory {
    /// One standard error of the change between two instants. Blocks that are live at both add none.
    pub fn error_bytes(&self, from: usize, to: usize) -> f64 {
        let apart = self.held[from].variance + self.held[to].variance;
        let moved = self.ages.as_ref().map(|ages| Amount::sum(&ages.moved[from + 1..=to]).variance);
        moved.map_or(apart, |moved| moved.min(apart)).max(0.0).sqrt()
    }
}

/// What is summed for each stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Entry {
    KeptFrom(u32),
    /// The blocks that were freed later.
    CameAt(u32),
    WentAt(u32),
    FreedAfter(u32),
}

/// The history of each stack of a pool.
#[derive(Debug, Default)]
pub struct StackHistories {
    instants: usize,
    has_ages: bool,
    by_stack: HashMap<StackId, HashMap<Entry, Amount>>,
    /// What each stack holds at the last instant.
    pub last: Weights,
}

impl StackHistories {
    /// Each instant is just before one of `seqs`, which must not fall.
    pub fn of(trace: &Trace, pool: PoolId, seqs: &[u64]) -> Result<StackHistories> {
        let thinning_bytes = thinning_bytes(trace, pool);
        let last = thinning_bytes.map_or_else(
            || Weights::new(trace, pool),
            |interval_bytes| Weights::with_mode(StackMode::Sampled { interval_bytes }),
        );
        let is_followed = |birth: &Birth| {
            birth.stack.is_some() && thinning_bytes.is_none_or(|bytes| is_drawn(birth, bytes))
        };
        let mut all =
            StackHistories { instants: seqs.len(), has_ages: true, last, ..Default::default() };
        let (Some(&first), Some(&end)) = (seqs.first(), seqs.last()) else { return Ok(all) };
        let opening = PoolState::at(trace, pool, first)?;
        let instant_after = |seq: u64| seqs.partition_point(|&other| other <= seq) as u32;
        let mut calibration = Calibration::default();
        let add = |birth: &Birth, fate| {
            let is_brief = matches!(fate, Fate::Freed { at_once: true, .. });
            let Some(stack) = birth.stack.filter(|_| !is_brief || is_followed(birth)) else {
                return;
            };
            let came = birth.seq.map_or(0, instant_after);
            let entries: &[Entry] = match fate {
                Fate::Live => &[Entry::KeptFrom(came)],
                Fate::Freed { seq, .. } => match instant_after(seq) {
                    went if went <= came => return,
                    went => {
                        &[Entry::CameAt(came), Entry::WentAt(went), Entry::FreedAfter(went - came)]
                    }
                },
                Fate::Unknown => return,
            };
            let weight = all.last.weigh(birth.size_bytes, birth.block_bytes);
            if fate == Fate::Live {
                all.last.add_weight(Some(stack), &weight);
                calibration.add(stack, birth.block_bytes, &weight);
            }
            let (sums, amount) =
                (all.by_stack.entry(stack).or_default(), Amount::of_block(&weight));
            entries.iter().for_each(|&entry| sums.entry(entry).or_default().add(&amount, 1.0));
        };
        let older = opening.allocated().copied();
        follow_lives(trace, pool, first..end, older, &Selection::default(), is_followed, add);
        if all.last.is_sampled() {
            for (stack, factor) in calibration.factors(trace, &opening, end) {
                all.by_stack
                    .get_mut(&stack)
                    .into_iter()
                    .flat_map(|sums| sums.values_mut())
                    .for_each(|sum| sum.scale(factor));
            }
        }
        // A stack that holds nothing any more may still show that its site frees old blocks.
        all.by_stack.keys().for_each(|&stack| all.last.add_weight(Some(stack), &Weight::default()));
        Ok(all)
    }

    /// The same without ages, for instants that need no events: those of a budget's site history.
    pub fn of_totals(trace: &Trace, pool: PoolId, seqs: &[u64]) -> Result<StackHistories> {
        let mut all = StackHistories { instants: seqs.len(), ..Default::default() };
        let mut states = States::new(trace, pool);
        for (instant, &seq) in (0..).zip(seqs) {
            all.last = Weights::live(trace, &states.at(seq)?);
            for stack in all.last.stack_ids() {
                let weight = all.last.get(Some(stack));
                let variance = (weight.error_bytes().unwrap_or(0) as f64).powi(2);
                let amount = Amount { variance, squares: variance, ..Amount::of_block(&weight) };
                let sums = all.by_stack.entry(stack).or_default();
                sums.extend([
                    (Entry::CameAt(instant), amount),
                    (Entry::WentAt(instant + 1), amount),
                ]);
            }
        }
        for sums in all.by_stack.values_mut() {
            sums.remove(&Entry::WentAt(seqs.len() as u32));
        }
        all.by_stack.keys().for_each(|&stack| all.last.add_weight(Some(stack), &Weight::default()));
        Ok(all)
    }

    /// The history of these stacks together.
    pub fn of_stacks(&self, stacks: &[Option<StackId>]) -> SiteHistory {
        let [mut held, mut kept, mut freed, mut moved] =
            [(); 4].map(|()| vec![Amount::default(); self.instants]);
        let add = |list: &mut [Amount], at: u32, amount: &Amount, times: f64| {
            list.get_mut(at as usize).into_iter().for_each(|sum| sum.add(amount, times));
        };
        let sums = stacks.iter().flatten().filter_map(|stack| self.by_stack.get(stack));
        for (&entry, amount) in sums.flatten() {
            let (at, sign) = match entry {
                Entry::KeptFrom(at) => {
                    add(&mut kept, at, amount, 1.0);
                    (at, 1.0)
                }
                Entry::CameAt(at) => (at, 1.0),
                Entry::WentAt(at) => (at, -1.0),
                Entry::FreedAfter(age) => {
                    add(&mut freed, age, amount, 1.0);
                    continue;
                }
            };
            add(&mut held, at, amount, sign);
            add(&mut moved, at, amount, 1.0);
        }
        for at in 1..held.len() {
            let before = held[at - 1];
            held[at].add(&before, 1.0);
        }
        SiteHistory { held, ages: self.has_ages.then_some(Ages { kept, freed, moved }) }
    }

    /// How much more a stack holds at the last instant than at `instant`.
    pub fn growth_since(&self, stack: Option<StackId>, instant: usize) -> f64 {
        let sums = stack.and_then(|stack| self.by_stack.get(&stack)).into_iter().flatten();
        let change = |(&entry, amount): (&Entry, &Amount)| match entry {
            Entry::KeptFrom(at) | Entry::CameAt(at) if at as usize > instant => amount.bytes,
            Entry::WentAt(at) if at as usize > instant => -amount.bytes,
            _ => 0.0,
        };
        sums.map(change).sum()
    }
}

/// Where every block has a stack and very many may be live, the interval at which to sample them.
fn thinning_bytes(trace: &Trace, pool: PoolId) -> Option<u64> {
    let summary = trace.pool_summary(pool).filter(|_| !Weights::new(trace, pool).is_estimated())?;
    // No allocator's blocks are smaller than this on average.
    let most_live = summary.count(Kind::Allocate).min(summary.peak_allocated.bytes / 16);
    (most_live > MOST_BLOCKS).then_some(summary.peak_allocated.bytes / MOST_BLOCKS)
}

/// Samples as the recorder does, but with the same result each time.
fn is_drawn(birth: &Birth, interval_bytes: u64) -> bool {
    let mixed = birth.seq.unwrap_or(0).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed as f64 / u64::MAX as f64)
        < -(-(birth.block_bytes as f64) / interval_bytes as f64).exp_m1()
}
