//! Stack ids as source frames. Each distinct frame is kept once.

use foldhash::{HashMap, HashSet};
use poolscope_schema::StackId;
use poolscope_schema::note::FrameRef;

use super::rank::{Rank, is_recorder, method, rank};
use super::{Frame, Grouping, symbols};
use crate::trace::Trace;

/// Methods take `None` for "no stack", which has no frames, as has a stack that was not resolved.
#[derive(Debug, Default)]
pub struct Stacks {
    frames: Vec<(Frame, Rank)>,
    stacks: HashMap<StackId, Resolved>,
    remarks: Vec<String>,
}

#[derive(Debug)]
struct Resolved {
    /// Indexes into [`Stacks::frames`], innermost first.
    frames: Vec<usize>,
    own: Option<usize>,
    truncated: bool,
}

impl Stacks {
    /// Resolves these stacks. Native frames take their names from the trace if it has them, and
    /// otherwise from the binaries on this machine.
    pub fn resolve(trace: &Trace, ids: impl IntoIterator<Item = StackId>) -> Stacks {
        let meta = trace.meta();
        let ids: HashSet<StackId> = ids.into_iter().collect();
        let wanted = || ids.iter().filter_map(|id| meta.stacks.get(id));
        let found = symbols::look_up(trace, wanted());

        let source = |id: &u32| meta.frames.get(id).map(Frame::from_note).unwrap_or_default();
        let expand = |place: FrameRef| match place {
            FrameRef::Source(id) => vec![source(&id)],
            FrameRef::Code { module, offset } => {
                let mut frames: Vec<Frame> = match meta.symbols.get(&(module, offset)) {
                    Some(ids) => ids.iter().map(source).collect(),
                    None => found.frames.get(&(module, offset)).cloned().unwrap_or_default(),
                };
                frames.resize(frames.len().max(1), Frame::default());
                for frame in &mut frames {
                    frame.module = meta.modules.get(&module).map(|module| module.path.clone());
                    frame.offset = frame.function.is_none().then_some(offset);
                }
                frames
            }
        };

        let mut all = Stacks::default();
        let mut indexes: HashMap<Frame, usize> = HashMap::default();
        let mut places: HashMap<FrameRef, Vec<usize>> = HashMap::default();
        for stack in wanted() {
            let mut frames = Vec::with_capacity(stack.frames.len());
            for &place in &stack.frames {
                let intern = |frame: Frame| {
                    *indexes.entry(frame).or_insert_with_key(|frame| {
                        all.frames.push((frame.clone(), rank(frame)));
                        all.frames.len() - 1
                    })
                };
                let known = places
                    .entry(place)
                    .or_insert_with(|| expand(place).into_iter().map(intern).collect());
                frames.extend(known.iter().take(MAX_INLINED_FRAMES));
            }
            let resolved = all.finish(frames, stack.truncated);
            all.stacks.insert(stack.id, resolved);
        }
        all.remarks = found.remarks;
        all
    }

    /// Resolves every stack of the trace.
    pub fn all(trace: &Trace) -> Stacks {
        Stacks::resolve(trace, trace.meta().stacks.keys().copied())
    }

    fn finish(&self, mut frames: Vec<usize>, truncated: bool) -> Resolved {
        let rank = |&index: &usize| self.frames[index].1;
        let recorder = frames
            .iter()
            .rposition(|index| rank(index) == Rank::Plumbing && is_recorder(&self.frames[*index].0))
            .filter(|&last| frames[..last].iter().all(|index| rank(index) < Rank::Own));
        frames.drain(..recorder.map_or(0, |last| last + 1));
        let highest = frames.iter().map(rank).max();
        let own = frames.iter().position(|index| Some(rank(index)) == highest);
        let own = own.map(|own| own + self.allocator_depth(&frames[own..]));
        Resolved { frames, own, truncated }
    }

    /// How far out the site moves if `frames` begin in an allocator of the program's own: a type
    /// whose `allocate` they were reached through.
    fn allocator_depth(&self, frames: &[usize]) -> usize {
        let is_own = |&index: &usize| self.frames[index].1 == Rank::Own;
        let mut methods = frames.iter().map_while(|&index| method(&self.frames[index].0));
        let Some(first) = methods.next().filter(|_| is_own(&frames[0])) else { return 0 };
        let same_type = methods.take_while(|other| other.0 == first.0);
        let allocates: Vec<bool> = std::iter::once(first.1).chain(same_type.map(|m| m.1)).collect();
        let Some(entry) = allocates.iter().rposition(|&allocates| allocates) else { return 0 };
        frames[entry + 1..].iter().position(is_own).map_or(0, |beyond| entry + 1 + beyond)
    }

    fn get(&self, id: Option<StackId>) -> Option<&Resolved> {
        self.stacks.get(&id?)
    }

    fn indexes(&self, id: Option<StackId>) -> &[usize] {
        self.get(id).map_or(&[], |stack| &stack.frames)
    }

    /// Innermost first, with inlined calls as frames of their own.
    pub fn frames(
        &self,
        id: Option<StackId>,
    ) -> impl DoubleEndedIterator<Item = &Frame> + ExactSizeIterator {
        self.indexes(id).iter().map(|&index| &self.frames[index].0)
    }

    /// The user's own line, or failing that the most telling frame.
    pub fn own(&self, id: Option<StackId>) -> Option<&Frame> {
        self.frames(id).nth(self.own_index(id)?)
    }

    /// Where [`Stacks::own`] stands among [`Stacks::frames`].
    pub fn own_index(&self, id: Option<StackId>) -> Option<usize> {
        self.get(id)?.own
    }

    /// The site in a few words, such as `forward (model.py:88)`.
    pub fn name(&self, id: Option<StackId>) -> String {
        self.own(id).map_or_else(|| "(no stack)".to_owned(), Frame::to_string)
    }

    pub fn is_truncated(&self, id: Option<StackId>) -> bool {
        self.get(id).is_some_and(|stack| stack.truncated)
    }

    /// Why some frames have no names, as sentences for the user.
    pub fn remarks(&self) -> &[String] {
        &self.remarks
    }

    /// Equal for the stacks of one site.
    pub(super) fn key(&self, id: Option<StackId>, grouping: Grouping) -> &[usize] {
        match (grouping, self.own_index(id)) {
            (Grouping::OwnLine, Some(own)) => &self.indexes(id)[own..=own],
            _ => self.indexes(id),
        }
    }

    pub(super) fn count_distinct(&self, ids: &[Option<StackId>]) -> usize {
        let stacks = ids.iter().map(|&id| self.indexes(id)).filter(|frames| !frames.is_empty());
        stacks.collect::<HashSet<_>>().len()
    }
}

/// Far above what compilers produce; it keeps an odd trace from multiplying a stack's length.
const MAX_INLINED_FRAMES: usize = 128;
