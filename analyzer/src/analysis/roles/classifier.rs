//! One pool's blocks, with their roles.

use foldhash::HashMap;
use poolscope_schema::PoolId;
use poolscope_schema::fact::{Role, Tensor};
use poolscope_schema::note::Block;

use super::listed::{Entry, Listed};
use super::lives::{self, Life};
use super::origin;
use super::passes::{self, Passes};
use super::rules::{Evidence, Lessons, Purpose};
use crate::analysis::state::{PoolState, sum};
use crate::trace::Trace;
use crate::{Error, Result};

/// Roles take several passes over a pool's events. With more than this many, only a command that is
/// asked for them finds them.
const MOST_QUICK_EVENTS: u64 = 5_000_000;

pub struct Roles<'a> {
    pub trace: &'a Trace,
    pub pool: PoolId,
    evidence: Evidence<'a>,
    lessons: Lessons<'a>,
    /// The listed parameters that lay in none of the pool's blocks.
    mapped: Vec<Entry<'a>>,
}

/// Something that is live at a moment.
#[derive(Debug, Clone, Copy)]
pub struct Held<'a> {
    pub bytes: u64,
    pub blocks: u64,
    /// `None` for a parameter outside the pool, and for what the trace holds only as a total.
    pub block: Option<Block>,
    pub purpose: Purpose<'a>,
    /// These are the bytes by which the block is larger than its tensor. Their role is `other`.
    pub is_padding: bool,
}

impl<'a> Held<'a> {
    fn unplaced(bytes: u64, blocks: u64, purpose: Purpose<'a>) -> Held<'a> {
        Held { bytes, blocks, block: None, purpose, is_padding: false }
    }
}

impl<'a> Roles<'a> {
    /// Fails unless the pool holds the tensors of a model.
    pub fn of(trace: &'a Trace, pool: PoolId) -> Result<Roles<'a>> {
        let meta = trace.meta();
        let declared = meta.pool(pool).cloned().unwrap_or_default();
        if !meta.description(pool).holds_tensors() {
            return Err(Error::lacks(
                trace.path(),
                format!(
                    "roles in pool {}, which does not hold a framework's tensors",
                    declared.name
                ),
                "roles are for PyTorch's pools, such as `--pool cpu` or `--pool gpu:0`",
            ));
        }
        let (origins, listed) = (origin::of_stacks(meta), Listed::of(meta, pool));
        if listed.is_empty() && origins.is_empty() && !passes::has_backward_phase(meta) {
            return Err(Error::lacks(
                trace.path(),
                "sign of a model or a training loop, so its tensors have no roles",
                "record the job with `poolscope record`; for a snapshot, call \
                 `torch.cuda.memory._record_memory_history()` before the model is built",
            ));
        }
        let passes = Passes::of(trace, pool, &origins);
        let has_request_sizes = declared.has_request_sizes;
        let evidence = Evidence { passes, listed, origins, has_request_sizes };
        let mut lessons = Lessons::default();
        let study = |life: &Life<'a>| evidence.study(life, &mut lessons);
        let mut mapped = lives::follow(trace, pool, &evidence.passes, &evidence.listed, study)?;
        mapped.retain(|entry| entry.role == Role::Parameters);
        Ok(Roles { trace, pool, evidence, lessons, mapped })
    }

    /// True if the pool's roles take only a moment to find.
    pub fn are_quick(trace: &Trace, pool: PoolId) -> bool {
        trace.pool_summary(pool).is_none_or(|own| sum(own.counts) <= MOST_QUICK_EVENTS)
    }

    pub fn pool_name(&self) -> String {
        self.trace.meta().pool(self.pool).map(|pool| pool.name.clone()).unwrap_or_default()
    }

    /// True if the program's own objects were not asked, so that all rests on stacks and lifetimes.
    pub fn are_inferred(&self) -> bool {
        self.evidence.listed.is_empty()
    }

    /// Where the work of each training step ends.
    pub fn step_ends(&self) -> &[u64] {
        &self.evidence.passes.step_ends
    }

    /// Every module's path that the trace has, some of them many times.
    pub fn module_paths(&self) -> impl Iterator<Item = &'a str> {
        let listed = &self.evidence.listed;
        let owners = listed.entries.iter().filter_map(|entry| entry.tensor.module.as_deref());
        owners.chain(listed.modules.values().copied())
    }

    /// The parameters that lie outside the pool just before the event `seq`. They are mapped from a
    /// file, or older than the recording.
    pub fn mapped_at(&self, seq: u64) -> impl Iterator<Item = &'a Tensor> {
        let latest = self.evidence.listed.latest(Role::Parameters, seq);
        self.mapped.iter().filter(move |entry| Some(entry.list) == latest).map(|entry| entry.tensor)
    }

    /// Hands over every block of the detailed history, in the order of their frees.
    pub fn for_each_life(&self, mut visit: impl FnMut(&Life<'a>, Purpose<'a>)) -> Result<()> {
        let Evidence { passes, listed, .. } = &self.evidence;
        let judge = |life: &Life<'a>| visit(life, self.evidence.purpose(life, true, &self.lessons));
        lives::follow(self.trace, self.pool, passes, listed, judge).map(drop)
    }

    /// All that is allocated just before the event `seq`, and the parameters outside the pool.
    pub fn held_at(&self, seq: u64) -> Result<(PoolState, Vec<Held<'a>>)> {
        let state = PoolState::at(self.trace, self.pool, seq)?;
        let mut followed = HashMap::default();
        self.for_each_life(|life, purpose| {
            if life.is_live_at(seq) {
                followed.insert(life.block.address, (*life, purpose));
            }
        })?;
        let mut unfollowed: Vec<Life> = Vec::new();
        let mut held = Vec::new();
        for &block in state.allocated() {
            match followed.get(&block.address) {
                Some(&(life, purpose)) => self.hold(&Life { block, ..life }, purpose, &mut held),
                None => unfollowed.push(Life::of(block)),
            }
        }
        // These are the blocks of a moment whose events a budget took. They are sorted by address.
        for &entry in self.evidence.listed.entries.iter().take_while(|entry| entry.seq <= seq) {
            let after =
                unfollowed.partition_point(|life| life.block.address <= entry.tensor.address);
            if let Some(life) = after.checked_sub(1).map(|index| &mut unfollowed[index])
                && life.holds(entry.tensor.address)
                && life.is_live_at(entry.seq)
            {
                life.learn(entry);
            }
        }
        let guess = |life: &Life<'a>| self.evidence.purpose(life, false, &self.lessons);
        unfollowed.iter().for_each(|life| self.hold(life, guess(life), &mut held));
        for total in state.site_totals.iter().map(|remainder| remainder.left) {
            let size_bytes = total.block_bytes / total.blocks.max(1);
            let typical = Life::of(Block { size_bytes, stack: total.stack, ..Default::default() });
            held.push(Held::unplaced(total.block_bytes, total.blocks, guess(&typical)));
        }

        let mut unlisted_bytes = state.totals.allocated_bytes;
        held.iter().for_each(|held| unlisted_bytes = unlisted_bytes.saturating_sub(held.bytes));
        for tensor in self.mapped_at(seq) {
            let purpose = Purpose { role: Role::Parameters, ..Purpose::UNKNOWN };
            held.push(Held::unplaced(tensor.bytes, 1, of_tensor(tensor, purpose)));
            unlisted_bytes = unlisted_bytes.saturating_sub(tensor.bytes);
        }
        held.push(Held::unplaced(unlisted_bytes, 0, Purpose::UNKNOWN));
        held.retain(|own| own.bytes > 0 || own.blocks > 0);
        Ok((state, held))
    }

    /// Adds the parts of one block: its tensors, and its padding. A bucket of gradients, or a flat
    /// buffer of weights, holds tensors of many modules.
    fn hold(&self, life: &Life<'a>, purpose: Purpose<'a>, held: &mut Vec<Held<'a>>) {
        let block = Some(life.block);
        let part =
            |bytes, blocks, purpose| Held { block, ..Held::unplaced(bytes, blocks, purpose) };
        let mut rest_bytes = purpose.bytes_in(&life.block);
        let padding = Purpose { module: purpose.module, ..Purpose::UNKNOWN };
        held.push(Held {
            is_padding: true,
            ..part(life.block.block_bytes - rest_bytes, 0, padding)
        });
        if let Some(entry) = life.entry.filter(|_| life.is_shared) {
            let list = self.evidence.listed.list(entry.list).map(|own| own.tensor);
            for tensor in list.filter(|own| life.holds(own.address)) {
                let bytes = tensor.bytes.min(rest_bytes);
                held.push(part(bytes, 0, of_tensor(tensor, purpose)));
                rest_bytes -= bytes;
            }
        }
        held.push(part(rest_bytes, 1, purpose));
    }
}

fn of_tensor<'a>(tensor: &'a Tensor, purpose: Purpose<'a>) -> Purpose<'a> {
    Purpose { module: tensor.module.as_deref().or(purpose.module), tensor: Some(tensor), ..purpose }
}
