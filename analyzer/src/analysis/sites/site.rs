//! A call site as reports show it, and the stacks that make it up.

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::StackId;
use serde::Serialize;

use super::frame::Frame;
use super::rank::{self, Rank, rank};
use super::stacks::{Grouping, Stacks};
use super::weights::{Weight, Weights};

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
    /// Where this is a part of a larger site, that site's frame. `own_frame` is then the frame by
    /// which this part differs from the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site_frame: Option<usize>,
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

    /// The larger site that this is a part of, and how the two are related: `under` or `calling`.
    pub fn whole(&self) -> Option<(&'static str, &Frame)> {
        let frame = self.frames.get(self.site_frame?)?;
        Some((if self.site_frame > self.own_frame { "under" } else { "calling" }, frame))
    }

    /// The name, with that of the larger site that this is a part of.
    pub fn full_name(&self) -> String {
        match self.whole() {
            Some((relation, whole)) => format!("{}, {relation} {whole}", self.name),
            None => self.name.clone(),
        }
    }

    /// True if its blocks are the nodes of PyTorch's autograd graph, and not the tensors themselves.
    pub fn makes_autograd_nodes(&self) -> bool {
        rank::makes_autograd_nodes(&self.frames)
    }

    /// True if its blocks are as large as the arenas of Python's small objects: before 3.10, or since.
    pub fn has_python_arenas_size(&self) -> bool {
        [256 << 10, 1 << 20]
            .into_iter()
            .any(|bytes: u64| self.blocks.saturating_mul(bytes) == self.bytes)
    }

    /// True if Java's or Node's garbage collector takes this memory for its heap.
    pub fn grows_collected_heap(&self) -> bool {
        let is_collectors = |frame: &Frame| {
            let function = frame.function.as_deref().unwrap_or_default();
            ["v8::internal::MemoryAllocator::", "os::commit_memory", "os::pd_commit_memory"]
                .iter()
                .any(|start| function.starts_with(start))
        };
        self.frames.iter().any(is_collectors)
    }

    /// What the site called to get its memory, unless that was the allocator itself.
    pub fn callee(&self) -> Option<&Frame> {
        let inner = self.frames.get(..self.own_frame?)?;
        if self.own()?.module.is_some() {
            return inner
                .last()
                .filter(|frame| ![Rank::Plumbing, Rank::Nameless].contains(&rank(frame)));
        }
        // What a Python line calls first is mostly a dispatcher, so look further in.
        let python = inner.iter().rev().max_by_key(|frame| rank(frame));
        let python = python.filter(|frame| rank(frame) >= Rank::PythonRuntime);
        let operator = inner.iter().rfind(|frame| rank::is_operator(frame));
        python.or(operator.filter(|frame| rank(frame) > Rank::Plumbing))
    }

    /// The frames that lead to the site, innermost first, without those of frameworks between.
    pub fn callers(&self) -> impl Iterator<Item = &Frame> {
        let outermost = self.own_frame.max(self.site_frame);
        let own = outermost.and_then(|at| self.frames.get(at)).map(rank);
        let outer = self.frames.iter().skip(outermost.map_or(0, |own| own + 1));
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
    pub grouping: Grouping,
}

impl Group {
    /// Groups weighted stacks, largest first.
    pub fn all(stacks: &Stacks, weights: &Weights, grouping: Grouping) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        let mut by_key = HashMap::default();
        for (stack, weight) in weights.largest_first() {
            let index = *by_key.entry(stacks.key(stack, grouping)).or_insert(groups.len());
            if index == groups.len() {
                let (members, weight) = Default::default();
                groups.push(Group { leader: stack, members, weight, grouping });
            }
            groups[index].members.push(stack);
            groups[index].weight.merge(&weight);
        }
        groups.sort_by_key(|group| {
            (stacks.is_unfocused(group.leader), Reverse(group.weight.bytes()))
        });
        groups
    }

    pub fn site(&self, stacks: &Stacks) -> Site {
        let (leader, site_frame) = (self.leader, stacks.own_index(self.leader));
        let (name, own_frame) = match self.grouping {
            Grouping::Row => (stacks.row_name(leader), stacks.title_index(leader)),
            _ => (stacks.name(leader), site_frame),
        };
        Site {
            name,
            bytes: self.weight.bytes(),
            blocks: self.weight.blocks(),
            error_bytes: self.weight.error_bytes(),
            own_frame,
            site_frame: site_frame.filter(|_| site_frame != own_frame),
            stacks: stacks.count_distinct(&self.members),
            frames: stacks.frames(leader).filter(|_| own_frame.is_some()).cloned().collect(),
            truncated: stacks.is_truncated(self.leader),
        }
    }
}
