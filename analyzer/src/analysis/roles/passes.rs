//! Cuts a pool's history into the passes of a training loop: by its phases where it has them, and
//! otherwise by the stacks of its allocations.

use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::{Columns, Event, Kind, PoolId, StackId};

use super::origin::Origin;
use crate::trace::{Meta, Trace};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Forward,
    /// A forward pass without gradients.
    Eval,
    Backward,
    Optimizer,
}

#[derive(Debug, Clone)]
pub struct Pass {
    pub stage: Stage,
    pub seqs: Range<u64>,
    /// What the pass made and is still live just before this event is what it keeps.
    pub settled: u64,
    /// A phase shows that it ran to its end.
    pub is_complete: bool,
    /// A forward pass that is several times as long as any other. It is really many, as in an
    /// evaluation that has gradients turned on.
    pub is_overlong: bool,
    /// In a pass of many batches that piled blocks up and then let them go, the last event with the pile.
    pub hoard_seq: Option<u64>,
}

/// How the pool's total went during the requests of one phase.
#[derive(Clone, Copy, Default)]
struct Rise {
    opening_bytes: u64,
    /// The highest rise in the first quarter of the phase, and in all of it.
    early_bytes: u64,
    highest_bytes: u64,
    /// Just after the last request at which the rise was over half of its highest, and after the last of all.
    high_seq: u64,
    last_seq: Option<u64>,
}

impl Rise {
    fn add(&mut self, event: &Event, phase: &Range<u64>) {
        if self.last_seq.replace(event.seq + 1).is_none() {
            self.opening_bytes = event.totals.allocated_bytes;
        }
        let bytes = event.totals.allocated_bytes.saturating_sub(self.opening_bytes);
        self.highest_bytes = self.highest_bytes.max(bytes);
        if event.seq - phase.start <= (phase.end - phase.start) / 4 {
            self.early_bytes = self.highest_bytes;
        }
        if bytes > self.highest_bytes / 2 {
            self.high_seq = event.seq + 1;
        }
    }

    fn hoard_seq(&self) -> Option<u64> {
        (self.highest_bytes / 2 > self.early_bytes && Some(self.high_seq) < self.last_seq)
            .then_some(self.high_seq)
    }
}

#[derive(Debug, Default)]
pub struct Passes {
    /// In order. They do not overlap.
    pub all: Vec<Pass>,
    /// The failed requests.
    pub failures: Vec<u64>,
    /// Where each step's work ends.
    pub step_ends: Vec<u64>,
    /// Just after the last request. Later frees may be the program's clean-up.
    pub end_seq: u64,
}

impl Passes {
    pub fn of(trace: &Trace, pool: PoolId, origins: &HashMap<StackId, Origin>) -> Passes {
        let phases = phases(trace.meta());
        let has = |stage| phases.iter().any(|pass| pass.stage == stage);
        let has_all = has(Stage::Forward) && has(Stage::Backward) && has(Stage::Optimizer);
        // Each phase gets the place of its last request, and other requests make passes of their own.
        let (mut passes, mut rises) = (Passes::default(), vec![Rise::default(); phases.len()]);
        let (mut inferred, mut stage) = (Vec::<Pass>::new(), None);
        trace.for_each_event(0..u64::MAX, Columns::STACK, |event: &Event| {
            let (seq, kind) = (event.seq, event.shape.kind);
            if event.shape.pool != pool || !matches!(kind, Kind::Allocate | Kind::Failed) {
                return;
            }
            passes.end_seq = seq + 1;
            passes.failures.extend((kind == Kind::Failed).then_some(seq));
            let before = stage.take();
            if let Some(index) = find(&phases, seq) {
                rises[index].add(event, &phases[index].seqs);
            } else if !has_all && !origins.is_empty() {
                stage = infer(event.stack.map(|stack| origins.get(&stack).copied()), before);
                match (stage, inferred.last_mut()) {
                    (Some(_), Some(last)) if stage == before => last.seqs.end = seq + 1,
                    (Some(stage), _) => {
                        inferred.push(Pass {
                            stage,
                            seqs: seq..seq + 1,
                            settled: 0,
                            is_complete: false,
                            is_overlong: false,
                            hoard_seq: None,
                        });
                    }
                    (None, _) => {}
                }
            }
            // An optimizer's last temporaries are gone by the next request, and its state is not.
            if let Some(last) = inferred.iter_mut().rev().take(2).find(|pass| pass.seqs.end <= seq)
                && last.settled == 0
            {
                last.settled = seq;
            }
        });
        for index in 0..inferred.len() {
            let next = inferred.get(index + 1).map(|next| next.stage);
            let pass = &mut inferred[index];
            // Gradients may be cleared before the next request, unless that is the optimizer's.
            if pass.settled == 0
                || (pass.stage != Stage::Optimizer && next != Some(Stage::Optimizer))
            {
                pass.settled = pass.seqs.end;
            }
        }
        passes.all = inferred;
        for (mut pass, rise) in phases.into_iter().zip(rises) {
            let failure = passes.failures.partition_point(|&seq| seq < pass.seqs.start);
            pass.is_complete &=
                passes.failures.get(failure).is_none_or(|&seq| seq >= pass.seqs.end);
            if !pass.is_complete || matches!(pass.stage, Stage::Forward | Stage::Eval) {
                pass.settled = rise.last_seq.unwrap_or(pass.seqs.start);
                pass.hoard_seq = rise.hoard_seq().filter(|_| pass.is_complete);
            }
            passes.all.push(pass);
        }
        passes.all.sort_by_key(|pass| pass.seqs.start);
        passes.link();
        passes
    }

    /// Settles each forward pass where its backward pass begins, and finds the steps.
    fn link(&mut self) {
        let (mut backward, mut next) = (None, None);
        for pass in self.all.iter_mut().rev() {
            // Reentrant checkpointing runs a forward pass with gradients turned off.
            if (pass.stage, next) == (Stage::Eval, Some(Stage::Backward)) {
                pass.stage = Stage::Forward;
            }
            match pass.stage {
                Stage::Forward => pass.settled = backward.unwrap_or(pass.settled),
                Stage::Backward => backward = Some(pass.seqs.start),
                Stage::Optimizer => backward = None,
                Stage::Eval => {}
            }
            next = Some(pass.stage);
        }
        let length = |pass: &Pass| pass.settled.min(pass.seqs.end).saturating_sub(pass.seqs.start);
        let is_trained =
            |pair: &&[Pass]| (pair[0].stage, pair[1].stage) == (Stage::Forward, Stage::Backward);
        let mut lengths =
            Vec::from_iter(self.all.windows(2).filter(is_trained).map(|pair| length(&pair[0])));
        lengths.sort_unstable();
        let (median, usual) = (lengths.get(lengths.len() / 2).copied(), lengths.last().copied());
        for pass in self.all.iter_mut().filter(|pass| Some(length(pass) / 3) <= median) {
            pass.hoard_seq = None;
        }
        if let Some((usual, last)) = usual.zip(self.all.last_mut()) {
            last.is_overlong = last.stage == Stage::Forward && length(last) / 3 > usual;
        }
        let last = if self.has(Stage::Optimizer) { Stage::Optimizer } else { Stage::Backward };
        let ends_step = |(index, pass): &(usize, &Pass)| {
            pass.stage == last && self.all.get(index + 1).is_none_or(|next| next.stage != last)
        };
        self.step_ends =
            self.all.iter().enumerate().filter(ends_step).map(|p| p.1.settled).collect();
    }

    pub fn has(&self, stage: Stage) -> bool {
        self.all.iter().any(|pass| pass.stage == stage)
    }

    /// The index of the pass that the event `seq` is in.
    pub fn index_at(&self, seq: u64) -> Option<usize> {
        find(&self.all, seq)
    }

    pub fn at(&self, seq: u64) -> Option<&Pass> {
        self.all.get(self.index_at(seq)?)
    }

    /// The first pass that begins after the event `seq`.
    pub fn after(&self, seq: u64) -> Option<&Pass> {
        self.all.get(self.all.partition_point(|pass| pass.seqs.start <= seq))
    }
}

fn find(passes: &[Pass], seq: u64) -> Option<usize> {
    let index = passes.partition_point(|pass| pass.seqs.start <= seq).checked_sub(1)?;
    passes[index].seqs.contains(&seq).then_some(index)
}

/// The stage of a request, from its stack's origin (`None` without a stack) and the stage before.
fn infer(origin: Option<Option<Origin>>, before: Option<Stage>) -> Option<Stage> {
    match origin {
        Some(Some(Origin::Forward)) => Some(Stage::Forward),
        // Autograd's threads run no Python, so a snapshot has no stack for them.
        Some(Some(Origin::Backward)) | None => Some(Stage::Backward),
        Some(Some(Origin::Update | Origin::Optimizer)) => Some(Stage::Optimizer),
        Some(Some(Origin::Model | Origin::Data)) => None,
        // The loss is often computed outside any module.
        Some(None) => before.filter(|&stage| stage == Stage::Forward),
    }
}

pub fn has_backward_phase(meta: &Meta) -> bool {
    phases(meta).iter().any(|pass| pass.stage == Stage::Backward)
}

/// The phases that are passes. Of two that overlap, the inner one counts.
fn phases(meta: &Meta) -> Vec<Pass> {
    let mut passes: Vec<Pass> = Vec::new();
    for span in meta.spans.iter().filter(|span| span.step.is_none()) {
        let stage = match span.name.as_str() {
            "forward" => Stage::Forward,
            "eval" => Stage::Eval,
            "backward" => Stage::Backward,
            "optimizer" => Stage::Optimizer,
            name if name.starts_with("Optimizer.step#") => Stage::Optimizer,
            _ => continue,
        };
        let seqs = span.seqs();
        if let Some(outer) = passes.last_mut().filter(|outer| outer.seqs.end > seqs.start) {
            (outer.seqs.end, outer.settled) = (seqs.start, seqs.start);
        }
        let is_complete = span.end.is_some();
        passes.push(Pass {
            stage,
            settled: seqs.end,
            seqs,
            is_complete,
            is_overlong: false,
            hoard_seq: None,
        });
    }
    passes
}
