//! Gives each block its role.
//!
//! What the agent listed is known. The rest follows from the pass in which a block was made and
//! from how long it lived, and from what the block in its place was in a step that was listed.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use poolscope_schema::StackId;
use poolscope_schema::fact::{Role, Tensor};
use poolscope_schema::note::Block;

use super::listed::{Entry, Listed};
use super::lives::Life;
use super::origin::Origin;
use super::passes::{Pass, Passes, Stage};
use crate::pytorch_settings::{MIN_BLOCK_BYTES, SMALL_REQUEST_BYTES};

/// A block lasts if it is live at the end of this many steps after its own.
const LASTING_STEPS: usize = 2;
/// A stack piles blocks up if this many of them last. Fewer are workspaces or cached tables.
const PILE_BLOCKS: u32 = 3;

/// What a block is for.
#[derive(Debug, Clone, Copy)]
pub struct Purpose<'a> {
    pub role: Role,
    pub module: Option<&'a str>,
    /// The tensor that fills the block, where that is known.
    pub tensor: Option<&'a Tensor>,
    /// What was asked for, where that is known. The rest of the block is the allocator's padding.
    pub request_bytes: Option<u64>,
    /// The program keeps it, and ever more like it, long after the pass that made it.
    pub piles_up: bool,
}

impl Purpose<'_> {
    pub const UNKNOWN: Self = Purpose {
        role: Role::Other,
        module: None,
        tensor: None,
        request_bytes: None,
        piles_up: false,
    };

    /// The bytes of `block` that count for its role.
    pub fn bytes_in(&self, block: &Block) -> u64 {
        self.request_bytes.unwrap_or(block.size_bytes).min(block.block_bytes)
    }
}

/// A block's place in its pass: its stack, and how many blocks that stack had made before.
type Place = (Option<StackId>, u32);

pub struct Evidence<'a> {
    pub passes: Passes,
    pub listed: Listed<'a>,
    pub origins: HashMap<StackId, Origin>,
    pub has_request_sizes: bool,
}

/// What one look at every block has shown.
#[derive(Default)]
pub struct Lessons<'a> {
    /// The gradients and saved tensors of the steps that were listed.
    listed: HashMap<Place, Entry<'a>>,
    /// Places whose blocks were live as a listed backward pass began, and were not in its graph.
    unsaved: HashSet<Place>,
    lasting: HashMap<Option<StackId>, u32>,
    parameter_sizes: BTreeSet<u64>,
}

impl<'a> Evidence<'a> {
    fn origin(&self, life: &Life) -> Option<Origin> {
        self.origins.get(&life.block.stack?).copied()
    }

    fn pass(&self, life: &Life) -> Option<&Pass> {
        self.passes.at(life.block.seq?)
    }

    /// True if the block was live as its pass settled, or as a request of that pass failed.
    fn is_kept_by(&self, life: &Life, pass: &Pass) -> bool {
        let failures = &self.passes.failures;
        let next = failures.get(failures.partition_point(|&seq| Some(seq) < life.block.seq));
        life.died.is_none_or(|died| died >= pass.settled)
            || self.is_hoarded(life)
            || next.is_some_and(|&seq| pass.seqs.contains(&seq) && life.is_live_at(seq))
    }

    fn is_hoarded(&self, life: &Life) -> bool {
        self.pass(life).and_then(|pass| pass.hoard_seq).is_some_and(|seq| life.is_live_at(seq))
    }

    fn lasts(&self, life: &Life) -> bool {
        let has_batches = |pass: &&Pass| pass.stage == Stage::Eval || pass.is_overlong;
        if let Some(pass) = self.pass(life).filter(has_batches) {
            return self.is_kept_by(life, pass);
        }
        let ends = &self.passes.step_ends;
        let own = ends.partition_point(|&end| Some(end) <= life.block.seq);
        ends.get(own + LASTING_STEPS).is_some_and(|&end| life.is_live_at(end))
            || self.is_hoarded(life)
    }

    fn dies_in_backward(&self, life: &Life) -> bool {
        let pass = life.died.and_then(|died| self.passes.at(died));
        pass.is_some_and(|pass| pass.stage == Stage::Backward)
    }

    pub fn study(&self, life: &Life<'a>, lessons: &mut Lessons<'a>) {
        let place = (life.block.stack, life.nth);
        match (life.entry, self.pass(life)) {
            (Some(entry), _) if entry.role == Role::Parameters => {
                lessons.parameter_sizes.insert(entry.tensor.bytes);
                return;
            }
            (Some(entry), Some(_)) if matches!(entry.role, Role::Gradients | Role::Activations) => {
                lessons.listed.insert(place, entry);
            }
            (None, Some(pass)) if pass.stage == Stage::Forward => {
                let was_listed =
                    self.listed.has_list(Role::Activations, pass.settled, pass.settled);
                if was_listed && life.is_live_at(pass.settled) {
                    lessons.unsaved.insert(place);
                }
            }
            (None, None) if self.origin(life) == Some(Origin::Model) && self.listed.is_empty() => {
                lessons.parameter_sizes.insert(life.block.size_bytes);
            }
            _ => {}
        }
        if self.lasts(life) {
            *lessons.lasting.entry(life.block.stack).or_default() += 1;
        }
    }

    /// With `is_followed` false, the trace does not say when the block was freed.
    pub fn purpose(
        &self,
        life: &Life<'a>,
        is_followed: bool,
        lessons: &Lessons<'a>,
    ) -> Purpose<'a> {
        let place = (life.block.stack, life.nth);
        let lesson = lessons.listed.get(&place).filter(|_| is_followed).copied();
        let has_pile = lessons.lasting.get(&life.block.stack).is_some_and(|&n| n >= PILE_BLOCKS);
        // The last steps are too late to show that their blocks last, but those of a pile do.
        let lasts = is_followed && (self.lasts(life) || (has_pile && self.is_left_over(life)));
        let pass = self.pass(life);
        let role = match (life.entry, pass) {
            (Some(entry), _) if entry.role != Role::Activations => entry.role,
            (Some(_), None) if life.block.seq.is_some() => Role::Inputs,
            (Some(_), _) => Role::Activations,
            (None, Some(pass)) if is_followed && !self.is_kept_by(life, pass) => Role::Temporaries,
            (None, Some(pass)) => match pass.stage {
                Stage::Forward if lasts && !has_pile => Role::Other,
                Stage::Forward => {
                    let is_output = lesson.is_none() && lessons.unsaved.contains(&place);
                    let is_saved = lasts || !is_output || self.dies_in_backward(life);
                    if is_saved { Role::Activations } else { Role::Temporaries }
                }
                Stage::Eval if lasts && has_pile => Role::Other,
                Stage::Backward if self.is_gradient(life, pass, lessons) => Role::Gradients,
                Stage::Backward if lasts => Role::Other,
                Stage::Optimizer if self.is_state(life, pass, is_followed) => Role::Optimizer,
                Stage::Eval | Stage::Backward | Stage::Optimizer => Role::Temporaries,
            },
            (None, None) => self.role_outside_passes(life, lasts, lessons),
        };
        let fills = |entry: &Entry| self.fits(entry.tensor.bytes, life.block.size_bytes);
        let entry = life.entry.or(lesson.filter(|entry| entry.role == role && fills(entry)));
        let module = entry.and_then(|entry| entry.tensor.module.as_deref());
        let tensor = entry.filter(|own| !life.is_shared && fills(own)).map(|own| own.tensor);
        // An activation of another step may have had another length.
        let has_its_size = |tensor: &&Tensor| {
            life.entry.is_some()
                || role == Role::Gradients
                || life.block.size_bytes - tensor.bytes < MIN_BLOCK_BYTES
        };
        let tensor = tensor.filter(has_its_size);
        let stated = self.has_request_sizes.then_some(life.block.size_bytes);
        Purpose {
            role,
            module: module.or_else(|| self.listed.modules.get(&life.block.stack?).copied()),
            tensor,
            request_bytes: stated.or(tensor.map(|tensor| tensor.bytes)),
            piles_up: lasts
                && has_pile
                && pass.is_some()
                && matches!(role, Role::Activations | Role::Other),
        }
    }

    /// True if it outlived both its own step and the trace's last request.
    fn is_left_over(&self, life: &Life) -> bool {
        let ends = &self.passes.step_ends;
        let own = ends.partition_point(|&end| Some(end) <= life.block.seq);
        own < ends.len() && life.is_live_at(self.passes.end_seq)
    }

    /// True if a block of `size_bytes` could be one that was asked for a tensor of `tensor_bytes`.
    fn fits(&self, tensor_bytes: u64, size_bytes: u64) -> bool {
        size_bytes.checked_sub(tensor_bytes).is_some_and(|spare| spare <= self.slack(size_bytes))
    }

    fn slack(&self, size_bytes: u64) -> u64 {
        match size_bytes {
            _ if self.has_request_sizes => 0,
            ..=SMALL_REQUEST_BYTES => MIN_BLOCK_BYTES,
            _ => SMALL_REQUEST_BYTES + MIN_BLOCK_BYTES,
        }
    }

    fn has_parameter_size(&self, life: &Life, lessons: &Lessons) -> bool {
        let (size, sizes) = (life.block.size_bytes, &lessons.parameter_sizes);
        sizes.is_empty()
            || sizes.range(size.saturating_sub(self.slack(size))..=size).next().is_some()
    }

    fn is_gradient(&self, life: &Life, pass: &Pass, lessons: &Lessons) -> bool {
        let was_listed = self.listed.has_list(Role::Gradients, pass.settled, pass.settled);
        let is_ruled_out = was_listed && life.died.is_some();
        // Parameters that are mapped from a file have no blocks to take their sizes from.
        let is_learnt = lessons.listed.get(&(life.block.stack, life.nth)).is_some_and(|entry| {
            entry.role == Role::Gradients && self.fits(entry.tensor.bytes, life.block.size_bytes)
        });
        !is_ruled_out && (is_learnt || (!was_listed && self.has_parameter_size(life, lessons)))
    }

    fn is_state(&self, life: &Life, pass: &Pass, is_followed: bool) -> bool {
        (pass.is_complete && is_followed) || self.origin(life) != Some(Origin::Update)
    }

    fn role_outside_passes(&self, life: &Life, lasts: bool, lessons: &Lessons) -> Role {
        let born = life.block.seq;
        let was_listed = |role| self.listed.has_list(role, born.map_or(0, |seq| seq + 1), u64::MAX);
        let next = born.and_then(|seq| self.passes.after(seq));
        match self.origin(life) {
            _ if next.is_some_and(|pass| !life.is_live_at(pass.seqs.start)) => Role::Temporaries,
            Some(Origin::Model) if !was_listed(Role::Parameters) => Role::Parameters,
            Some(Origin::Data) => Role::Inputs,
            // The block is older than the history, or than the phases that a budget kept.
            Some(Origin::Forward) => Role::Activations,
            Some(Origin::Backward) if self.has_parameter_size(life, lessons) => Role::Gradients,
            Some(Origin::Optimizer) if !was_listed(Role::Optimizer) => Role::Optimizer,
            Some(Origin::Backward | Origin::Update) => Role::Temporaries,
            None if born.is_none() && self.dies_in_backward(life) => Role::Activations,
            None if next.is_some() && !lasts && self.is_like_a_batch(life) => Role::Inputs,
            _ => Role::Other,
        }
    }

    /// What is made between two steps is taken for a batch. What is made before the first one must
    /// also be freed while the job goes on.
    fn is_like_a_batch(&self, life: &Life) -> bool {
        let first_pass = self.passes.all.first().map(|pass| pass.seqs.start);
        life.block.seq > first_pass || !life.is_live_at(self.passes.end_seq)
    }
}
