//! Folds the events that a budget takes into checkpoints, so that what they left live is not lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io;

use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Basis, Checkpoint, CheckpointReason};
use poolscope_schema::{Batch, Body, Kind, Note, PoolId, Shape, StackId, Summary};

use super::follow::follow;
use super::site_history::{History, Instant, Sums};
use super::thin::{StackWeights, encode};

/// By pool, what is live where the events begin.
pub type Held = BTreeMap<PoolId, LiveSet>;

/// How many failed allocations of a pool get their state kept: the earliest ones.
const FAILURES_KEPT: usize = 2;
/// How many of the lists that an allocator gave of itself are kept: the latest ones.
const SNAPSHOTS_KEPT: usize = 2;

/// About what a listed block takes, compressed.
const BLOCK_ENTRY_BYTES: u64 = 10;

/// What is kept of a pool at some place among the events.
enum Stop {
    State(u64, CheckpointReason),
    Levels(Instant),
}

#[derive(Default)]
pub struct Fold {
    live: Held,
    sums: BTreeMap<PoolId, Sums>,
    history: History,
    /// The states at peaks and failures, each just after its event.
    moments: BTreeMap<(u64, PoolId, CheckpointReason), LiveSet>,
    /// By pool, the event with the highest allocated total of the whole trace.
    peaks: BTreeMap<PoolId, u64>,
    /// Where the highest census stands. The states there say who held its pages.
    census_seq: Option<u64>,
    /// Heaps whose record gave way to tensors. Their blocks would take the room of what matters.
    ended: HashSet<PoolId>,
}

impl Fold {
    /// Goes on from the checkpoints among `notes`, which it takes. `held` is the budget checkpoint
    /// in full, where that is still known.
    pub fn new(
        notes: &mut Vec<Note>,
        held: Option<Held>,
        whole: Option<&Summary>,
        census_seq: Option<u64>,
        history: History,
    ) -> Fold {
        let pools = whole.iter().flat_map(|whole| &whole.pools);
        let mut fold = Fold {
            peaks: pools.map(|pool| (pool.pool, pool.peak_allocated.seq)).collect(),
            census_seq,
            history,
            ..Default::default()
        };
        notes.retain(|note| {
            let Body::Checkpoint(part) = &note.body else { return true };
            match part.reason {
                CheckpointReason::Budget | CheckpointReason::Opening => {
                    fold.live.entry(part.pool).or_default().restore(part)
                }
                CheckpointReason::Peak
                    if fold.peaks.get(&part.pool).map(|seq| seq + 1) != Some(note.seq)
                        && census_seq != Some(note.seq) => {}
                reason => {
                    fold.moments.entry((note.seq, part.pool, reason)).or_default().restore(part)
                }
            }
            false
        });
        let mut snapshots: BTreeMap<PoolId, usize> = BTreeMap::new();
        let keys: Vec<_> = fold.moments.keys().rev().copied().collect();
        for key in keys.into_iter().filter(|key| key.2 == CheckpointReason::Snapshot) {
            let later = snapshots.entry(key.1).or_default();
            *later += 1;
            if *later > SNAPSHOTS_KEPT {
                fold.moments.remove(&key);
            }
        }
        fold.live = held.unwrap_or(fold.live);
        for note in notes.iter() {
            if let Body::Pool(pool) = &note.body
                && pool.basis == Basis::UntilTensors
            {
                fold.ended.insert(pool.id);
            }
        }
        fold.live.retain(|pool, _| !fold.ended.contains(pool));
        fold.moments.retain(|key, _| !fold.ended.contains(&key.1));
        fold
    }

    pub fn add(&mut self, batch: &Batch) {
        let Some(last) = batch.len().checked_sub(1) else { return };
        let ends = batch.seq(0) + 1..=batch.seq(last) + 1;
        let census = self.census_seq.filter(|seq| ends.contains(seq));
        for &(pool, _) in batch.opening().iter().filter(|(pool, _)| !self.ended.contains(pool)) {
            self.live.entry(pool).or_default();
        }
        for pool in Vec::from_iter(self.live.keys().copied()) {
            let moments = self.moments_in(batch, pool).into_iter();
            let moments = moments.map(|(index, reason)| (batch.seq(index) + 1, reason));
            let kept = moments.chain(census.map(|seq| (seq, CheckpointReason::Peak)));
            let mut stops: Vec<(usize, Stop)> =
                kept.map(|(seq, reason)| (batch.index_of(seq), Stop::State(seq, reason))).collect();
            let instants = self.history.instants(batch, pool).into_iter();
            stops.extend(instants.map(|instant| (instant.index + 1, Stop::Levels(instant))));
            stops.sort_by_key(|stop| stop.0);
            self.follow(batch, pool, stops);
        }
    }

    /// Each stop comes after its number of the batch's events.
    fn follow(&mut self, batch: &Batch, pool: PoolId, stops: Vec<(usize, Stop)>) {
        let (live, sampling) = (self.live.entry(pool).or_default(), self.history.sampling(pool));
        let sums = self.sums.entry(pool).or_insert_with(|| Sums::of(live, sampling));
        let has_events = batch.opening().iter().any(|opening| opening.0 == pool);
        let mut start = if has_events { 0 } else { batch.len() };
        for (end, stop) in stops {
            if start < end {
                follow(live, sums, batch, pool, std::mem::replace(&mut start, end)..end);
            }
            match stop {
                Stop::State(seq, reason) => {
                    _ = self.moments.insert((seq, pool, reason), live.clone())
                }
                Stop::Levels(instant) => self.history.add(instant, sums),
            }
        }
        if start < batch.len() {
            follow(live, sums, batch, pool, start..batch.len());
        }
    }

    /// The indexes of the events after which the pool's state is kept, in order.
    fn moments_in(&self, batch: &Batch, pool: PoolId) -> Vec<(usize, CheckpointReason)> {
        let indexes = 0..batch.len();
        let is_failure = |shape: &Shape| (shape.pool, shape.kind) == (pool, Kind::Failed);
        let mut moments = Vec::new();
        if batch.shapes().iter().any(is_failure) {
            let kept = self
                .moments
                .keys()
                .filter(|key| (key.1, key.2) == (pool, CheckpointReason::Failure));
            let failures = indexes.clone().filter(|&index| is_failure(batch.shape(index)));
            let wanted = failures.take(FAILURES_KEPT.saturating_sub(kept.count()));
            moments.extend(wanted.map(|index| (index, CheckpointReason::Failure)));
        }
        if let Some(&seq) = self.peaks.get(&pool)
            && let index = batch.index_of(seq)
            && indexes.contains(&index)
            && batch.seq(index) == seq
        {
            moments.push((index, CheckpointReason::Peak));
        }
        moments.sort_unstable();
        moments
    }

    /// The site history as records, and the stacks that it names.
    pub fn history(&mut self, room_bytes: u64) -> io::Result<(Vec<u8>, HashSet<StackId>)> {
        std::mem::take(&mut self.history).finish(room_bytes, |pool| !self.ended.contains(&pool))
    }

    /// The stacks that the checkpoints name, with their bytes.
    pub fn stacks(&self) -> StackWeights {
        let mut weights = StackWeights::default();
        for live in self.live.values().chain(self.moments.values()) {
            live.blocks().for_each(|block| weights.add(block.stack, block.block_bytes));
            live.sites().iter().for_each(|site| weights.add(site.stack, site.block_bytes));
        }
        weights
    }

    /// The checkpoints as records, with as much detail as fits in `room_bytes`, and what must be
    /// remembered because it did not. The events that are kept begin at `seq`.
    pub fn finish(self, seq: u64, room_bytes: u64) -> io::Result<(Vec<u8>, Option<Held>)> {
        let current =
            self.live.iter().map(|(&pool, live)| ((seq, pool, CheckpointReason::Budget), live));
        // The events that follow depend on the first, so it has the first claim on the room.
        let (mut records, is_whole) = fitted(current.collect(), room_bytes / 3 * 2)?;
        let moments = self.moments.iter().map(|(&key, live)| (key, live));
        records
            .extend(fitted(moments.collect(), room_bytes.saturating_sub(records.len() as u64))?.0);
        Ok((records, (!is_whole).then_some(self.live)))
    }
}

/// Which of a state's blocks are listed. The others are summed by call site.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    All,
    WithStacks,
    /// This many. They are the likeliest to be freed soon, and only a listed block's free has a site.
    Youngest(usize),
}

impl Listing {
    fn parts(self, live: &LiveSet, pool: PoolId, reason: CheckpointReason) -> Vec<Checkpoint> {
        match self {
            Listing::All => live.checkpoint(pool, reason, |_| true),
            Listing::WithStacks => live.checkpoint(pool, reason, |block| block.stack.is_some()),
            Listing::Youngest(count) => {
                let mut seqs: Vec<_> = live.blocks().map(|block| Reverse(block.seq)).collect();
                let too_old = (count < seqs.len()).then(|| seqs.select_nth_unstable(count).1.0);
                live.checkpoint(pool, reason, |block| too_old.is_none_or(|seq| block.seq > seq))
            }
        }
    }
}

/// Lists as many blocks as fit. True if all are listed.
fn fitted(
    states: Vec<((u64, PoolId, CheckpointReason), &LiveSet)>,
    room_bytes: u64,
) -> io::Result<(Vec<u8>, bool)> {
    let most = (room_bytes / BLOCK_ENTRY_BYTES) as usize / states.len().max(1);
    let youngest = [most, most / 3, 0].map(Listing::Youngest);
    let (mut records, mut is_whole) = (Vec::new(), false);
    for listing in [Listing::All, Listing::WithStacks].into_iter().chain(youngest) {
        let parts = states.iter().flat_map(|&((seq, pool, reason), live)| {
            let parts = listing.parts(live, pool, reason).into_iter();
            parts.map(move |part| Note::at(seq, Body::Checkpoint(Box::new(part))))
        });
        (records, is_whole) = (encode(parts)?, listing == Listing::All);
        if records.len() as u64 <= room_bytes {
            break;
        }
    }
    Ok((records, is_whole))
}
