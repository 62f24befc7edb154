//! Call sites: who asked for memory.
//!
//! [`Weights`] sums blocks by stack, [`Stacks`] turns stack ids into source frames, and
//! [`Group`] joins the two, grouping stacks by the user's own line.

mod debug_files;
mod demangle;
mod frame;
mod rank;
mod stacks;
mod symbols;
#[cfg(test)]
mod tests;
mod weights;

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::StackId;
use serde::Serialize;

pub use frame::Frame;
use rank::{Rank, rank};
pub use stacks::Stacks;
pub use symbols::{Embedding, embed_symbols};
pub use weights::{Weight, Weights};

/// Which stacks make up one site.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Those with the same innermost line of the user's own code.
    #[default]
    OwnLine,
    /// Those whose frames are all the same.
    Stack,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Site {
    /// The site in a few words, such as `forward (model.py:88)`.
    pub name: String,
    pub bytes: u64,
    pub blocks: u64,
    /// One standard error of `bytes`; `None` where that is exact.
    pub error_bytes: Option<u64>,
    /// The user's own line, or failing that the most telling frame, as an index into `frames`.
    pub own_frame: Option<usize>,
    /// How many different stacks pass through the site.
    pub stacks: usize,
    /// The stack that holds the most, innermost first. Empty for blocks that have no stack.
    pub frames: Vec<Frame>,
    /// The outermost frames were not recorded.
    pub truncated: bool,
}

impl Site {
    pub fn own(&self) -> Option<&Frame> {
        self.frames.get(self.own_frame?)
    }

    /// What the site called to get its memory, unless that was the allocator itself.
    pub fn callee(&self) -> Option<&Frame> {
        let inner = self.frames.get(..self.own_frame?)?;
        if self.own()?.module.is_some() {
            return inner.last().filter(|frame| rank(frame) > Rank::Plumbing);
        }
        // What a Python line calls first is mostly a dispatcher, so look further in.
        let python = inner.iter().rev().max_by_key(|frame| rank(frame));
        let python = python.filter(|frame| rank(frame) >= Rank::PythonRuntime);
        let operator = inner.iter().rfind(|frame| rank::is_operator(frame));
        python.or(operator.filter(|frame| rank(frame) > Rank::Plumbing))
    }

    /// The frames that lead to the site, innermost first, without those of frameworks between.
    pub fn callers(&self) -> impl Iterator<Item = &Frame> {
        let own = self.own().map(rank);
        let outer = self.frames.iter().skip(self.own_frame.map_or(0, |own| own + 1));
        let outer = outer.take_while(|frame| !rank::starts_rust_program(frame));
        outer.filter(move |frame| Some(rank(frame)) >= own && rank(frame) > Rank::Runtime)
    }
}

/// Stacks that make up one site, before its frames are copied out.
#[derive(Debug, Clone)]
pub struct Group {
    /// The stack that holds the most.
    pub leader: Option<StackId>,
    pub members: Vec<Option<StackId>>,
    pub weight: Weight,
}

impl Group {
    /// Groups weighted stacks, largest first.
    pub fn all(stacks: &Stacks, weights: &Weights, grouping: Grouping) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        let mut by_key = HashMap::default();
        for (stack, weight) in weights.largest_first() {
            let index = *by_key.entry(stacks.key(stack, grouping)).or_insert(groups.len());
            if index == groups.len() {
                groups.push(Group { leader: stack, members: vec![], weight: Weight::default() });
            }
            groups[index].members.push(stack);
            groups[index].weight.merge(&weight);
        }
        groups.sort_by_key(|group| Reverse(group.weight.bytes()));
        groups
    }

    pub fn site(&self, stacks: &Stacks) -> Site {
        Site {
            name: stacks.name(self.leader),
            bytes: self.weight.bytes(),
            blocks: self.weight.blocks(),
            error_bytes: self.weight.error_bytes(),
            own_frame: stacks.own_index(self.leader),
            stacks: stacks.count_distinct(&self.members),
            frames: stacks.frames(self.leader).cloned().collect(),
            truncated: stacks.is_truncated(self.leader),
        }
    }
}
