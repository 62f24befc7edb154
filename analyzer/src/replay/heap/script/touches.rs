//! Decides which pages of each large block the player writes to, and when.
//!
//! A block that a census saw gets the pages that were resident in it. Any other is touched as far as
//! the blocks of its size that were seen, or else all over, but never beyond the recorded peak.

use std::ops::Range;

use foldhash::HashMap;

use crate::analysis::process::heap::{HeapSurvey, Level, PageMap, Sighted};
use crate::analysis::state::sum;
use crate::replay::heap::op::Op;

/// A block that was filled faster than this, in bytes a microsecond, may not have been finished when
/// a census saw it.
const SLOW_FILLING: u64 = 50;
const SETTLING_US: u64 = 50_000;

struct Large {
    bytes: u64,
    untouched: Vec<Range<u64>>,
    /// The event that allocated it.
    seq: u64,
}

impl Large {
    fn untouched_bytes(&self) -> u64 {
        self.untouched.iter().map(|range| range.end - range.start).sum()
    }
}

pub struct Touches<'a> {
    survey: &'a HeapSurvey,
    /// By block size, the most that such a block was seen to have touched.
    usual_bytes: HashMap<u64, u64>,
    /// By slot.
    large: HashMap<u32, Large>,
    /// The slots of the blocks that a later census will see.
    watched: Vec<(u32, u64)>,
    /// The touched bytes of all live blocks, the small ones too. It wraps only in a broken trace.
    live_bytes: u64,
    /// Guesses stop where the live blocks would exceed this.
    pub ceiling_bytes: u64,
    /// The most that the live blocks had touched at once.
    pub peak_bytes: u64,
    /// How much was touched only because the kernel's peak shows that something was.
    pub fitted_bytes: u64,
    /// The operations that the last call decided on.
    pub ops: Vec<Op>,
}

/// True if the program was done with the block's pages when it was last seen.
fn is_settled(block: &Sighted) -> bool {
    let has_rested = block.sightings.last().is_some_and(|last| last.0 < block.last_seen_us);
    let age_us = block.last_seen_us.saturating_sub(block.born_us);
    has_rested || age_us >= SETTLING_US + block.touched_bytes / SLOW_FILLING
}

impl<'a> Touches<'a> {
    pub fn new(survey: &'a HeapSurvey) -> Touches<'a> {
        let mut usual_bytes = HashMap::<u64, u64>::default();
        for block in survey.sighted.values().filter(|block| is_settled(block)) {
            if !survey.whole_sizes.contains(&block.block_bytes) {
                let usual = usual_bytes.entry(block.block_bytes).or_default();
                *usual = block.touched_bytes.max(*usual);
            }
        }
        Touches {
            survey,
            usual_bytes,
            large: HashMap::default(),
            watched: Vec::new(),
            live_bytes: 0,
            ceiling_bytes: u64::MAX,
            peak_bytes: 0,
            fitted_bytes: 0,
            ops: Vec::new(),
        }
    }

    /// Counts touched bytes, with a wrapping change.
    #[inline]
    pub fn count(&mut self, change: u64) {
        self.live_bytes = self.live_bytes.wrapping_add(change);
        self.peak_bytes = self.peak_bytes.max(self.live());
    }

    #[inline]
    fn live(&self) -> u64 {
        (self.live_bytes as i64).max(0) as u64
    }

    /// A new large block, or one that was resized if the slot has one.
    pub fn asked(&mut self, slot: u32, seq: u64, bytes: u64, block_bytes: u64) {
        let (old_bytes, mut untouched) =
            self.freed(slot).map_or((0, Vec::new()), |old| (old.0.min(bytes), old.1));
        untouched.iter_mut().for_each(|range| range.end = range.end.min(bytes));
        untouched.push(old_bytes..bytes);
        untouched.retain(|range| !range.is_empty());
        let block = Large { bytes, untouched, seq };
        self.count(bytes - block.untouched_bytes());
        self.large.insert(slot, block);

        let survey = self.survey;
        match survey.sighted.get(&seq).and_then(|block| block.sightings.first()) {
            Some((_, offsets)) => {
                self.watched.push((slot, seq));
                self.touch(slot, &PageMap::new(offsets.iter().cloned()), u64::MAX);
            }
            None => {
                let end = self.usual_bytes.get(&block_bytes).copied().unwrap_or(bytes);
                self.guess(slot, old_bytes..end);
            }
        }
    }

    /// Forgets a large block, and returns its size and what was untouched of it.
    pub fn freed(&mut self, slot: u32) -> Option<(u64, Vec<Range<u64>>)> {
        let block = self.large.remove(&slot)?;
        self.count((block.bytes - block.untouched_bytes()).wrapping_neg());
        Some((block.bytes, block.untouched))
    }

    /// Touches what a level found resident.
    pub fn reach(&mut self, level: &Level) {
        if level.is_estimate {
            return self.fit(level.live_bytes);
        }
        for (slot, block) in self.watched_blocks() {
            let seen = block.sightings.partition_point(|own| own.0 <= level.time_us);
            if let Some((_, offsets)) = block.sightings[..seen].last() {
                self.touch(slot, &PageMap::new(offsets.iter().cloned()), u64::MAX);
            }
        }
    }

    /// After a level: finishes the blocks that no later census sees, and that were still filling.
    pub fn pass(&mut self, level: &Level) {
        let survey = self.survey;
        for (slot, block) in self.watched_blocks() {
            if block.last_seen_us <= level.time_us && !is_settled(block) {
                let end = self.usual_bytes.get(&block.block_bytes).copied().unwrap_or(u64::MAX);
                self.guess(slot, 0..end);
            }
        }
        self.watched.retain(|(_, seq)| survey.sighted[seq].last_seen_us > level.time_us);
    }

    fn watched_blocks(&self) -> Vec<(u32, &'a Sighted)> {
        let survey = self.survey;
        let is_live = |own: &&(u32, u64)| self.large.get(&own.0).is_some_and(|b| b.seq == own.1);
        self.watched
            .iter()
            .filter(is_live)
            .map(|(slot, seq)| (*slot, &survey.sighted[seq]))
            .collect()
    }

    /// Touches more of the blocks that are partly touched, until all live blocks have `live_bytes`.
    fn fit(&mut self, live_bytes: u64) {
        let weigh = |(&slot, block): (&u32, &Large)| {
            let untouched_bytes = block.untouched_bytes();
            (slot, untouched_bytes.min(block.bytes - untouched_bytes))
        };
        let mut weights: Vec<_> = self.large.iter().map(weigh).filter(|own| own.1 > 0).collect();
        weights.sort_unstable_by_key(|&(slot, weight)| (weight, slot));
        let (mut left, before) = (sum(weights.iter().map(|own| own.1)), self.live());
        let everything = PageMap::new(std::iter::once(0..u64::MAX));
        for (slot, weight) in weights {
            let share = weight as f64 / left.max(1) as f64;
            let bytes = (live_bytes.saturating_sub(self.live()) as f64 * share) as u64;
            self.touch(slot, &everything, bytes);
            left = left.saturating_sub(weight);
        }
        self.fitted_bytes = self.fitted_bytes.max(self.live().saturating_sub(before));
    }

    fn guess(&mut self, slot: u32, offsets: Range<u64>) {
        let (before, room) = (self.live(), self.ceiling_bytes.saturating_sub(self.live()));
        let wanted_bytes = offsets.end.saturating_sub(offsets.start);
        self.touch(slot, &PageMap::new(std::iter::once(offsets)), room);
        // The ceiling is itself a little uncertain, so only a block that is far beyond it counts.
        if wanted_bytes / 2 > room && self.live() >= self.ceiling_bytes {
            self.fitted_bytes = self.fitted_bytes.max(self.live().saturating_sub(before));
        }
    }

    /// Touches at most `most_bytes` of the `wanted` offsets that are still untouched.
    fn touch(&mut self, slot: u32, wanted: &PageMap, most_bytes: u64) {
        let Some(block) = self.large.get_mut(&slot) else { return };
        let (mut left_bytes, mut untouched) = (most_bytes, Vec::new());
        for range in &block.untouched {
            untouched.extend(wanted.outside(range.clone()));
            for Range { start, end } in wanted.within(range.clone()) {
                let bytes = (end - start).min(left_bytes);
                left_bytes -= bytes;
                let ends_block = start + bytes == block.bytes;
                self.ops.extend((bytes > 0).then_some(Op::Touch {
                    slot,
                    offset: start,
                    bytes,
                    ends_block,
                }));
                untouched.extend((start + bytes < end).then_some(start + bytes..end));
            }
        }
        untouched.sort_unstable_by_key(|range| range.start);
        block.untouched = untouched;
        self.count(most_bytes - left_bytes);
    }
}
