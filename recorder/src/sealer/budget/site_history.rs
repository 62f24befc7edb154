//! Site history: what each stack held, at instants spread over the events that a budget takes.
//!
//! It is made as those events are folded, so a run that stays within its budget pays nothing. Each
//! rewrite may thin it, in instants and in stacks, but never drops it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use poolscope_schema::chunk::{Curve, PoolSummary};
use poolscope_schema::fact::{Sampling, SiteLevels};
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Block, SiteTotal};
use poolscope_schema::{Batch, Fact, FactNote, Flags, PoolId, StackId, Summary};

use super::thin::encode_facts;

/// A pool has between half of this many instants and all of them, if there is room.
const MOST_INSTANTS: u64 = 256;
const MOST_STACKS: usize = 1024;

/// A pool's allocated blocks, by stack and class of size.
pub struct Sums {
    sampling: Option<Sampling>,
    /// Blocks and bytes. Most blocks have no stack, and need no search.
    stackless: Classes,
    by_stack: HashMap<(StackId, usize), (f64, u64)>,
}

type Classes = [(f64, u64); SiteTotal::SIZE_CLASSES];

impl Sums {
    pub fn of(live: &LiveSet, sampling: Option<Sampling>) -> Sums {
        let mut sums = Sums { sampling, stackless: [(0.0, 0); _], by_stack: HashMap::new() };
        live.blocks().for_each(|block| sums.count(block, 1));
        for total in live.sites() {
            sums.add(total.stack, total.size_class(), total.blocks as f64, total.block_bytes);
        }
        sums
    }

    /// Adds a block, or with a `sign` of -1 takes it away.
    #[inline]
    pub fn count(&mut self, block: &Block, sign: i64) {
        if block.flags.has(Flags::PENDING) {
            return;
        }
        let Block { size_bytes, block_bytes, .. } = *block;
        let (blocks, own_bytes) = self.sampling.map_or((1.0, block_bytes), |sampling| {
            (sampling.blocks(size_bytes, block_bytes), sampling.own_bytes(size_bytes, block_bytes))
        });
        let (class, bytes) = (own_bytes.max(1).ilog2(), block_bytes.wrapping_mul(sign as u64));
        self.add(block.stack, class as usize, blocks * sign as f64, bytes);
    }

    #[inline]
    fn add(&mut self, stack: Option<StackId>, class: usize, blocks: f64, bytes: u64) {
        let sum = match stack {
            Some(stack) => self.by_stack.entry((stack, class)).or_default(),
            None => &mut self.stackless[class],
        };
        *sum = (sum.0 + blocks, sum.1.wrapping_add(bytes));
    }

    pub fn totals(&mut self) -> Vec<SiteTotal> {
        self.by_stack.retain(|_, sum| sum.1 > 0);
        let stacked = self.by_stack.iter().map(|(&(stack, _), sum)| (Some(stack), sum));
        let all = self.stackless.iter().map(|sum| (None, sum)).chain(stacked);
        let total = |(stack, &(blocks, block_bytes)): (_, &(f64, u64))| {
            let blocks = ((blocks + 0.5) as u64).max(1);
            (block_bytes > 0).then_some(SiteTotal { stack, blocks, block_bytes })
        };
        let mut totals: Vec<SiteTotal> = all.filter_map(total).collect();
        totals.sort_unstable_by_key(|total| (total.stack, total.size_class(), total.block_bytes));
        totals
    }
}

/// A place in a batch, just after which a pool's levels are to be noted.
pub struct Instant {
    pub index: usize,
    note: FactNote,
}

#[derive(Default)]
pub struct History {
    notes: Vec<FactNote>,
    /// By pool: its events in the whole trace, and those that have been folded so far.
    events: BTreeMap<PoolId, (u64, u64)>,
    samplings: BTreeMap<PoolId, Sampling>,
}

fn levels(note: &FactNote) -> Option<&SiteLevels> {
    if let Fact::SiteLevels(levels) = &note.fact { Some(levels) } else { None }
}

/// A power of two, so that the instants of one rewrite are among those of the one before.
fn stride(events: u64, instants: u64) -> u64 {
    events.div_ceil(instants).next_power_of_two()
}

impl History {
    /// Goes on from the history among `facts`, which it takes. `outlines` are those of earlier
    /// rewrites, and `whole` sums up the trace.
    pub fn new(
        facts: &mut Vec<FactNote>,
        outlines: &[Summary],
        whole: Option<&Summary>,
    ) -> History {
        let count = |own: &PoolSummary| own.counts.iter().sum::<u64>();
        let folded = |pool| outlines.iter().filter_map(|own| own.pool(pool)).map(count).sum();
        let pools = whole.iter().flat_map(|whole| &whole.pools);
        let samplings = facts.iter().filter_map(|note| match &note.fact {
            Fact::Description(own) => Some((own.pool, own.sampling()?)),
            _ => None,
        });
        History {
            events: pools.map(|own| (own.pool, (count(own), folded(own.pool)))).collect(),
            samplings: samplings.collect(),
            notes: facts.extract_if(.., |note| levels(note).is_some()).collect(),
        }
    }

    pub fn sampling(&self, pool: PoolId) -> Option<Sampling> {
        self.samplings.get(&pool).copied()
    }

    /// The instants that fall in the next batch, in order. Each is at the lowest total of its
    /// stretch, where the fewest blocks are about to be freed.
    pub fn instants(&mut self, batch: &Batch, pool: PoolId) -> Vec<Instant> {
        let Some((all, folded)) = self.events.get_mut(&pool) else { return Vec::new() };
        let own: Vec<bool> = batch.shapes().iter().map(|shape| shape.pool == pool).collect();
        let indexes = || (0..batch.len()).filter(|&index| own[usize::from(batch.codes()[index])]);
        let (stride, before) = (stride(*all, MOST_INSTANTS), *folded);
        *folded += if own.contains(&false) { indexes().count() } else { batch.len() } as u64;
        let (first, mut curve) = (before.next_multiple_of(stride), Curve::default());
        if first >= *folded || !batch.curve(pool, &mut curve) {
            return Vec::new();
        }
        let numbered: Vec<(u64, usize)> =
            (before..).zip(indexes()).skip((first - before) as usize).collect();
        let instant = |stretch: &[(u64, usize)]| {
            let &(events, index) = stretch.iter().min_by_key(|own| curve.allocated_bytes[own.1])?;
            let allocated_bytes = curve.allocated_bytes[index];
            let levels = SiteLevels { pool, events, allocated_bytes, ..Default::default() };
            let note = FactNote::at(batch.seq(index) + 1, Fact::SiteLevels(levels));
            Some(Instant { index, note: FactNote { time_us: batch.time_us.get(index), ..note } })
        };
        numbered.chunks(stride as usize).filter_map(instant).collect()
    }

    pub fn add(&mut self, Instant { mut note, .. }: Instant, sums: &mut Sums) {
        if let Fact::SiteLevels(levels) = &mut note.fact {
            levels.sites = sums.totals();
        }
        self.notes.push(note);
    }

    /// The history as records, thinned to fit `room_bytes`, and the stacks that it names. It leaves
    /// out the pools that are not `wanted`, and those without stacks.
    pub fn finish(
        mut self,
        room_bytes: u64,
        wanted: impl Fn(PoolId) -> bool,
    ) -> io::Result<(Vec<u8>, HashSet<StackId>)> {
        let has_stacks = |own: &&SiteLevels| own.sites.iter().any(|site| site.stack.is_some());
        let pools: HashSet<PoolId> =
            self.notes.iter().filter_map(levels).filter(has_stacks).map(|own| own.pool).collect();
        self.notes.retain(|note| {
            levels(note).is_some_and(|own| pools.contains(&own.pool) && wanted(own.pool))
        });
        // Like with like compresses best.
        self.notes.sort_by_key(|note| (note.fact.pool(), note.seq));
        let (mut instants, mut stacks) = (MOST_INSTANTS, MOST_STACKS);
        loop {
            self.keep_instants(instants);
            let named = self.keep_stacks(stacks);
            let records = encode_facts(&self.notes)?;
            if records.len() as u64 <= room_bytes || stacks == 1 {
                return Ok((records, named));
            }
            // A few sites in good detail say more of a leak than all of them at a few instants.
            match (stacks, instants) {
                (65.., _) | (17.., ..=64) | (_, ..=16) => stacks /= 2,
                _ => instants /= 2,
            }
        }
    }

    fn keep_instants(&mut self, most: u64) {
        let events = &self.events;
        self.notes.dedup_by_key(|note| {
            let own = levels(note)?;
            Some((own.pool, own.events / stride(events.get(&own.pool)?.0, most)))
        });
    }

    /// Keeps the `most` stacks of each pool that ever held the most, and returns them.
    fn keep_stacks(&mut self, most: usize) -> HashSet<StackId> {
        let by_stack = |own: &SiteLevels| -> Vec<(StackId, u64)> {
            let stacks = own.sites.chunk_by(|a, b| a.stack == b.stack);
            let sum = |same: &[SiteTotal]| same.iter().map(|site| site.block_bytes).sum();
            stacks.filter_map(|same| Some((same[0].stack?, sum(same)))).collect()
        };
        let mut named = HashSet::new();
        for notes in self.notes.chunk_by_mut(|a, b| a.fact.pool() == b.fact.pool()) {
            let mut highest: HashMap<StackId, u64> = HashMap::new();
            for (stack, bytes) in notes.iter().filter_map(levels).flat_map(by_stack) {
                let high = highest.entry(stack).or_default();
                *high = bytes.max(*high);
            }
            let mut ranked: Vec<_> = highest.into_iter().collect();
            ranked.sort_unstable_by_key(|&(stack, bytes)| (Reverse(bytes), stack));
            let kept: HashSet<StackId> = ranked.into_iter().take(most).map(|own| own.0).collect();
            for note in notes {
                let Fact::SiteLevels(own) = &mut note.fact else { continue };
                let cut = by_stack(own).into_iter().filter(|(stack, _)| !kept.contains(stack));
                own.cutoff_bytes = cut.map(|(_, bytes)| bytes).fold(own.cutoff_bytes, u64::max);
                own.sites = without_other_stacks(&own.sites, &kept);
            }
            named.extend(kept);
        }
        named
    }
}

/// The blocks of the stacks that are not `kept` join those that have none.
fn without_other_stacks(sites: &[SiteTotal], kept: &HashSet<StackId>) -> Vec<SiteTotal> {
    let is_kept = |site: &&SiteTotal| site.stack.is_some_and(|stack| kept.contains(&stack));
    let (named, others): (Vec<&SiteTotal>, Vec<_>) = sites.iter().partition(is_kept);
    let mut rest = SiteTotal::default();
    others.into_iter().for_each(|&site| rest.add(site));
    Some(rest)
        .filter(|rest| rest.blocks > 0)
        .into_iter()
        .chain(named.into_iter().copied())
        .collect()
}
