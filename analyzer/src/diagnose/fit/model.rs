//! A job's requests at any value, from those of two or three small runs.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use super::growth::{Growth, Observed};
use super::history::{Event, History, Tensor};
use super::loops::{Loops, Turn};
use super::matching::Matching;
use super::reductions::Reductions;
use crate::analysis::roles::Role;
use crate::analysis::state::sum;
use crate::pytorch_settings::MIN_BLOCK_BYTES;
use crate::replay::policy::{MAX_REQUEST_BYTES, Slot};

/// A job whose loops would make more requests than this is not predicted.
const MOST_STEPS: usize = 20_000_000;

/// What a job asks of its allocator.
#[derive(Debug, Clone, Copy)]
pub enum Step {
    /// `tensor` is an index into the tensors of [`Model::history`], and `None` for a kernel's
    /// scratch memory.
    Allocate {
        slot: Slot,
        bytes: u64,
        tensor: Option<usize>,
    },
    Free {
        slot: Slot,
    },
    EmptyCache,
}

#[derive(Debug, Clone)]
pub struct Model {
    /// The run with the largest value, whose events all predictions follow.
    pub history: History,
    /// For each of its tensors.
    pub growths: Vec<Growth>,
    /// For each of its tensors: no other run has it, so that its growth is a guess.
    pub is_guessed: Vec<bool>,
    loops: Loops,
    reductions: Reductions,
    /// The least share of another run's allocations that this one has too.
    pub found_share: f64,
}

impl Model {
    /// True if any tensor grows with the square of the value.
    pub fn is_curved(&self) -> bool {
        self.growths.iter().any(Growth::is_curved)
    }

    /// `smaller` are one or two runs, at rising values.
    pub fn of(smaller: &[History], history: &History) -> Model {
        let matchings: Vec<Matching> =
            smaller.iter().map(|small| Matching::of(small, history)).collect();
        let loops = match smaller.last().zip(matchings.last()) {
            Some((run, own)) => Loops::of(history, &own.surpluses, history.value - run.value),
            None => Loops::of(history, &[], 1),
        };
        // A round that a smaller run lacks has the sizes of the other rounds.
        let sizes_in = |(run, own): (&History, &Matching)| {
            let mut sizes = HashMap::default();
            for (&family, partner) in loops.families.iter().zip(&own.partners) {
                if let Some(partner) = partner {
                    sizes.entry(family).or_insert(run.tensors[*partner].size);
                }
            }
            sizes
        };
        let sizes: Vec<_> = smaller.iter().zip(&matchings).map(sizes_in).collect();
        let seen_of = |(tensor, family): (&Tensor, &usize)| -> Vec<Observed> {
            let others = sizes.iter().filter_map(|own| own.get(family).copied());
            others.chain([tensor.size]).collect()
        };
        let all_seen = || history.tensors.iter().zip(&loops.families).map(seen_of);
        let exact: BTreeSet<_> =
            all_seen().filter(|own| own.iter().all(Observed::is_exact)).collect();
        let (mut growths, mut is_guessed) = (Vec::new(), Vec::new());
        for (tensor, seen) in history.tensors.iter().zip(all_seen()) {
            let mut seen = sharpened(seen, &exact);
            is_guessed.push(seen.len() == 1);
            let is_fixed =
                matches!(tensor.role, Role::Parameters | Role::Gradients | Role::Optimizer);
            if seen.len() == 1 && is_fixed {
                seen.push(Observed { value: tensor.size.value + 1, ..tensor.size });
            }
            growths.push(Growth::through(&seen));
        }
        let found_share = matchings.iter().map(|own| own.found_share).fold(1.0, f64::min);
        let reductions = Reductions::of(history, &growths);
        Model { history: history.clone(), growths, is_guessed, loops, reductions, found_share }
    }

    pub fn has_loops(&self) -> bool {
        !self.loops.all.is_empty()
    }

    /// `None` if there would be too many.
    pub fn steps(&self, value: u64, is_on_gpu: bool) -> Option<Vec<Step>> {
        let history = &self.history;
        let units = value.saturating_sub(history.value) as f64;
        let loops =
            self.loops.all.iter().map(|own| (&own.round, (units * own.rate).ceil() as usize));
        let added = loops.clone().map(|(round, more)| round.len().saturating_mul(more));
        if added.fold(0, usize::saturating_add) > MOST_STEPS {
            return None;
        }
        let live = vec![VecDeque::new(); history.tensors.len()];
        let mut script =
            Script { model: self, value, is_on_gpu, steps: Vec::new(), slots: 0, live };
        let mut played = 0;
        for (round, more) in loops {
            history.events[played..round.end].iter().for_each(|event| script.play(event, false));
            let rounds = std::iter::repeat_n(&history.events[round.clone()], more);
            rounds.flatten().for_each(|event| script.play(event, true));
            played = round.end;
        }
        history.events[played..].iter().for_each(|event| script.play(event, false));
        Some(script.steps)
    }
}

/// A recording without request sizes leaves a temporary's size in doubt. But most temporaries have
/// the shape of a parameter or an activation, whose `exact` sizes the agent has listed.
fn sharpened(seen: Vec<Observed>, exact: &BTreeSet<Vec<Observed>>) -> Vec<Observed> {
    if seen.len() < 2 || seen.iter().all(Observed::is_exact) {
        return seen;
    }
    let least = vec![Observed { most_bytes: 0, ..seen[0] }];
    let most = vec![Observed { least_bytes: seen[0].most_bytes.saturating_add(1), ..seen[0] }];
    let is_admitted = |known: &&Vec<Observed>| {
        let admits = |(a, b): (&Observed, &Observed)| a.value == b.value && a.admits(b.most_bytes);
        known.len() == seen.len() && seen.iter().zip(*known).all(admits)
    };
    let spare = |known: &&Vec<Observed>| {
        sum(seen.iter().zip(*known).map(|(own, known)| own.most_bytes - known.most_bytes))
    };
    let nearest = exact.range(least..most).filter(is_admitted).min_by_key(spare);
    let is_better = |known: &&Vec<Observed>| {
        spare(known) < MIN_BLOCK_BYTES * seen.len() as u64 || !Growth::leaves_no_tail(&seen)
    };
    nearest.filter(is_better).unwrap_or(&seen).clone()
}

/// The steps so far.
struct Script<'a> {
    model: &'a Model,
    value: u64,
    is_on_gpu: bool,
    steps: Vec<Step>,
    slots: Slot,
    /// The live tensors of each family, oldest first.
    live: Vec<VecDeque<Slot>>,
}

impl Script<'_> {
    fn play(&mut self, &Event { tensor, is_free, follows_flush }: &Event, is_added: bool) {
        let Model { loops, reductions, growths, .. } = self.model;
        self.steps.extend(follows_flush.then_some(Step::EmptyCache));
        if self.is_on_gpu && reductions.recorded.contains(&tensor) {
            return;
        }
        let family = loops.families[tensor];
        if is_free {
            let live = &mut self.live[family];
            let last = live.len().saturating_sub(1);
            let places = match loops.turns[tensor] {
                _ if live.is_empty() => 0..0,
                Turn::AfterOldest(older) => older.min(last)..older.min(last) + 1,
                Turn::BeforeYoungest(n) => last.saturating_sub(n)..last.saturating_sub(n) + 1,
                Turn::Last if is_added => 0..1,
                Turn::Last => 0..live.len(),
            };
            return self.steps.extend(live.drain(places).map(|slot| Step::Free { slot }));
        }
        let slot = self.allocate(growths[tensor].at(self.value), Some(tensor));
        self.live[family].push_back(slot);
        let reduction = reductions.all.get(&tensor).filter(|_| self.is_on_gpu);
        if let Some(bytes) = reduction.and_then(|own| own.scratch_bytes(self.value)) {
            let slot = self.allocate(bytes, None);
            self.steps.push(Step::Free { slot });
        }
    }

    fn allocate(&mut self, bytes: u64, tensor: Option<usize>) -> Slot {
        let slot = self.slots;
        self.steps.push(Step::Allocate { slot, bytes: bytes.min(MAX_REQUEST_BYTES), tensor });
        self.slots += 1;
        slot
    }
}
