//! Stack ids as source frames, each stack with its site and its row.

use foldhash::{HashMap, HashSet};
use poolscope_schema::StackId;

use super::frame::{Frame, base_name};
use super::frame_table::FrameTable;
use super::patterns::Patterns;
use super::rank::{Rank, is_compiled, is_recorder, method};
use super::weights::Weights;
use super::wrappers::Wrappers;
use super::{debug_files, parts, perf_map};
use crate::trace::Trace;

/// A site is split only if no row keeps this share of it.
const EVEN: f64 = 0.9;
/// The most modules whose missing symbols are remarked on.
const MOST_NAMELESS_MODULES: usize = 2;

/// Which stacks make up one group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Those with the same innermost line of the user's own code.
    #[default]
    OwnLine,
    /// The same, but with the parts that [`Stacks::split`] made of a large site.
    Row,
    /// Those whose frames are all the same.
    Stack,
}

/// The sites and rows that were split, by their functions, so that another run can be split alike.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Splits(HashSet<Vec<String>>);

impl Splits {
    /// Ranks two runs or moments so that a site which is split in one is split in both. `rank` takes
    /// the side, and the splits to make in place of its own.
    pub fn alike<T, E>(
        rank: impl Fn(usize, Option<&Splits>) -> Result<T, E>,
        splits_of: impl Fn(&T) -> &Splits,
    ) -> Result<[T; 2], E> {
        let mut both = [rank(0, None)?, rank(1, None)?];
        let all = Splits(&splits_of(&both[0]).0 | &splits_of(&both[1]).0);
        for (side, ranked) in both.iter_mut().enumerate() {
            if *splits_of(ranked) != all {
                *ranked = rank(side, Some(&all))?;
            }
        }
        Ok(both)
    }
}

/// Methods take `None` for "no stack", which has no frames, as has a stack that was not resolved.
#[derive(Debug, Default)]
pub struct Stacks {
    frames: Vec<(Frame, Rank)>,
    /// For each frame, the first one that reads the same, as overloads and templates do.
    twins: Vec<usize>,
    stacks: HashMap<StackId, Resolved>,
    /// The titles that several rows have.
    shared_titles: HashSet<usize>,
    remarks: Vec<String>,
}

#[derive(Debug)]
struct Resolved {
    /// Indexes into [`Stacks::frames`], innermost first.
    frames: Vec<usize>,
    /// The places of its [path](parts::path). The first is the site.
    path: Vec<usize>,
    /// The twins of the frames at those places.
    key: Vec<usize>,
    /// How much of the path makes its row.
    row_length: usize,
    is_unfocused: bool,
    truncated: bool,
}

impl Stacks {
    /// Resolves these stacks, and finds their sites.
    pub fn resolve(trace: &Trace, ids: impl IntoIterator<Item = StackId>) -> Stacks {
        let mut ids: Vec<StackId> = ids.into_iter().collect();
        ids.sort_unstable();
        ids.dedup();
        let FrameTable { mut frames, stacks, remarks } = FrameTable::of(trace, &ids, usize::MAX);
        if frames.is_empty() {
            return Stacks { remarks, ..Stacks::default() };
        }
        let (patterns, wrappers) = (trace.derived(Patterns::default), Wrappers::of(trace));
        let (mut firsts, mut twins, mut focused) = (HashMap::default(), Vec::new(), Vec::new());
        for (index, (frame, rank)) in frames.iter_mut().enumerate() {
            if patterns.skips(frame) {
                *rank = Rank::Plumbing;
            } else if wrappers.contains(frame) {
                *rank = Rank::Wrapper.min(*rank);
            }
            focused.push(patterns.focuses_on(frame) && !patterns.skips(frame));
            let reading = (frame.short_function(), frame.place(usize::MAX));
            twins.push(*firsts.entry(reading).or_insert(index));
        }
        let mut all = Stacks { frames, twins, remarks, ..Stacks::default() };
        let focus = (!patterns.focus.is_empty()).then_some(&focused[..]);
        for (id, frames) in stacks {
            let truncated = trace.meta().stacks.get(&id).is_some_and(|stack| stack.truncated);
            let resolved = all.finish(frames, truncated, focus);
            all.stacks.insert(id, resolved);
        }
        all.remark_on_nameless_modules(trace);
        all.remarks
            .extend(perf_map::lacking(&trace.meta().process, all.frames.iter().map(|own| &own.0)));
        all
    }

    /// Resolves every stack of the trace.
    pub fn all(trace: &Trace) -> Stacks {
        Stacks::resolve(trace, trace.meta().stacks.keys().copied())
    }

    /// `focus` says of each frame whether the user has asked for it, if they asked for any.
    fn finish(&self, mut frames: Vec<usize>, truncated: bool, focus: Option<&[bool]>) -> Resolved {
        let rank = |&index: &usize| self.frames[index].1;
        let recorder = frames
            .iter()
            .rposition(|index| rank(index) == Rank::Plumbing && is_recorder(&self.frames[*index].0))
            .filter(|&last| frames[..last].iter().all(|index| rank(index) < Rank::Own));
        frames.drain(..recorder.map_or(0, |last| last + 1));
        let ranks = self.ranks(&frames);
        let site = match (focus, ranks.iter().max()) {
            (Some(focus), _) => frames.iter().position(|&index| focus[index]),
            (None, Some(Rank::Wrapper)) => ranks.iter().rposition(|&rank| rank == Rank::Wrapper),
            (None, highest) => {
                let own = ranks.iter().position(|rank| Some(rank) == highest);
                own.map(|own| own + self.allocator_depth(&frames[own..]))
            }
        };
        let path = site.map_or_else(Vec::new, |site| {
            let has_line = self.frames[frames[site]].0.line.is_some();
            let is_own_line =
                has_line && matches!(ranks[site], Rank::Own | Rank::Script | Rank::PythonOwn);
            parts::path(&ranks, site, is_own_line)
        });
        let key = path.iter().map(|&at| self.twins[frames[at]]).collect();
        let (row_length, is_unfocused) = (path.len().min(1), site.is_none() && focus.is_some());
        Resolved { frames, path, key, row_length, is_unfocused, truncated }
    }

    /// The frames' ranks. A library's nameless frame gives way to a named one of the same library
    /// that called it, but not to some other library's.
    fn ranks(&self, frames: &[usize]) -> Vec<Rank> {
        let mut ranks: Vec<Rank> = frames.iter().map(|&index| self.frames[index].1).collect();
        let module = |index: &usize| self.frames[*index].0.module.as_deref();
        // The native code outside compiled code is the runtime's own launcher.
        let outer =
            frames.iter().zip(&mut ranks).skip_while(|own| !is_compiled(&self.frames[*own.0].0));
        for (index, rank) in outer.filter(|own| module(own.0).is_some()) {
            *rank = if is_compiled(&self.frames[*index].0) { *rank } else { Rank::Plumbing };
        }
        let mut start = 0;
        for run in frames.chunk_by(|a, b| module(a) == module(b)) {
            let ranks = &mut ranks[start..start + run.len()];
            start += run.len();
            if ranks.iter().max() == Some(&Rank::Nameless)
                && module(&run[0]).is_some_and(|path| base_name(path).contains(".so"))
            {
                let nameless = ranks.iter_mut().filter(|rank| **rank == Rank::Nameless);
                nameless.for_each(|rank| *rank = Rank::Library);
            }
        }
        ranks
    }

    /// How far out the site moves if `frames` begin in an allocator of the program's own: a type
    /// whose `allocate` they were reached through.
    fn allocator_depth(&self, frames: &[usize]) -> usize {
        let is_own = |&index: &usize| self.frames[index].1 == Rank::Own;
        let mut methods = frames.iter().map_while(|&index| method(&self.frames[index].0));
        if !is_own(&frames[0]) {
            return 0;
        }
        let Some(first) = methods.next() else { return 0 };
        let same_type = methods.take_while(|other| other.0 == first.0);
        let allocates: Vec<bool> = std::iter::once(first.1).chain(same_type.map(|m| m.1)).collect();
        let Some(entry) = allocates.iter().rposition(|&allocates| allocates) else { return 0 };
        frames[entry + 1..].iter().position(is_own).map_or(0, |beyond| entry + 1 + beyond)
    }

    /// Says which debug files would give better sites: those of the nameless frames that lie at or
    /// inside a site which has no source line.
    fn remark_on_nameless_modules(&mut self, trace: &Trace) {
        let mut counts: HashMap<&str, usize> = HashMap::default();
        for stack in self.stacks.values() {
            let frame = |at: usize| &self.frames[stack.frames[at]];
            let Some(&site) = stack.path.first().filter(|&&at| frame(at).0.line.is_none()) else {
                continue;
            };
            let nameless = (0..=site).rev().map(frame).find(|frame| frame.1 == Rank::Nameless);
            if let Some(module) = nameless.and_then(|frame| frame.0.module.as_deref()) {
                *counts.entry(module).or_default() += 1;
            }
        }
        let mut paths = Vec::from_iter(counts);
        paths.retain(|(path, _)| !self.remarks.iter().any(|remark| remark.starts_with(path)));
        paths.sort_by_key(|&(path, count)| (usize::MAX - count, path));
        let least = paths.first().map_or(0, |first| first.1.div_ceil(4));
        let modules =
            paths.iter().filter(|own| own.1 >= least).take(MOST_NAMELESS_MODULES).filter_map(
                |(path, _)| trace.meta().modules.values().find(|module| module.path == *path),
            );
        let remarks: Vec<String> = modules.map(debug_files::lacks_symbols).collect();
        self.remarks.extend(remarks);
    }

    /// Splits a site that holds most of `weights` into rows that differ.
    pub fn split(&mut self, weights: &Weights) {
        self.split_with(weights, EVEN);
        self.remark_on_jax(weights);
    }

    /// Like [`Stacks::split`], however small the rows beside the largest are.
    pub fn split_unequally(&mut self, weights: &Weights) {
        self.split_with(weights, 1.0);
    }

    /// JAX runs a computation on a thread of its own, whose stack has no Python frames.
    fn remark_on_jax(&mut self, weights: &Weights) {
        let bytes = |id| weights.get(Some(id)).bytes() as f64;
        let is_jaxs = |id: &StackId| {
            self.own(Some(*id))
                .and_then(|own| own.module.as_ref())
                .is_some_and(|path| path.contains("/jaxlib/"))
        };
        if weights.stack_ids().filter(is_jaxs).map(bytes).sum::<f64>()
            > weights.stack_ids().map(bytes).sum::<f64>() / 3.0
        {
            let remark = "JAX allocated much of this on its own threads, which have no Python lines; \
                          to get those, record with JAX_CPU_ENABLE_ASYNC_DISPATCH=false";
            self.remarks.push(remark.to_owned());
        }
    }

    fn split_with(&mut self, weights: &Weights, evenness: f64) {
        let weighed = |id| Some((&self.stacks.get(&id)?.key[..], weights.get(Some(id)).bytes()));
        let mut paths: Vec<_> = weights.stack_ids().filter_map(weighed).collect();
        paths.retain(|path| !path.0.is_empty());
        let whole = paths.iter().fold(0, |sum, path| path.1.saturating_add(sum));
        let passed = parts::too_short(&paths, whole, evenness);
        self.lengthen_rows(|_, stack, length| passed.contains(&stack.key[..length]));
    }

    /// Splits what was split in another run.
    pub fn split_like(&mut self, splits: &Splits) {
        let is_short = |all: &Stacks, stack: &Resolved, length| {
            !splits.0.is_empty() && splits.0.contains(&all.functions(stack, length))
        };
        self.lengthen_rows(is_short);
    }

    pub fn splits(&self) -> Splits {
        let passed = self.stacks.values().flat_map(|stack| {
            (1..stack.row_length).map(move |length| self.functions(stack, length))
        });
        Splits(passed.collect())
    }

    /// The functions of the start of a path, after the one that the site calls. Unlike lines, they
    /// stay the same when the program is edited.
    fn functions(&self, stack: &Resolved, length: usize) -> Vec<String> {
        let places =
            stack.path[0].checked_sub(1).into_iter().chain(stack.path[..length].iter().copied());
        places.map(|at| self.frames[stack.frames[at]].0.short_function()).collect()
    }

    fn lengthen_rows(&mut self, is_short: impl Fn(&Stacks, &Resolved, usize) -> bool) {
        let mut stacks = std::mem::take(&mut self.stacks);
        for stack in stacks.values_mut() {
            let mut lengths = 1..stack.path.len();
            stack.row_length =
                lengths.find(|&length| !is_short(self, stack, length)).unwrap_or(stack.path.len());
        }
        let rows: HashSet<&[usize]> = stacks.values().map(|s| &s.key[..s.row_length]).collect();
        let mut titles = HashSet::default();
        let last_frames = rows.iter().filter_map(|row| row.last().copied());
        self.shared_titles = last_frames.filter(|&title| !titles.insert(title)).collect();
        self.stacks = stacks;
    }

    /// True if some site has several rows.
    pub fn is_split(&self) -> bool {
        self.stacks.values().any(|stack| stack.row_length > 1)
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
        self.get(id)?.path.first().copied()
    }

    /// Where the frame that titles the stack's row stands among [`Stacks::frames`].
    pub(super) fn title_index(&self, id: Option<StackId>) -> Option<usize> {
        self.get(id).and_then(|stack| stack.path[..stack.row_length].last().copied())
    }

    /// The site in a few words, such as `forward (model.py:88)`.
    pub fn name(&self, id: Option<StackId>) -> String {
        let otherwise = if self.is_unfocused(id) { "(outside the focus)" } else { "(no stack)" };
        self.own(id).map_or_else(|| otherwise.to_owned(), Frame::to_string)
    }

    /// The stack's row in a few words. No other row has the same.
    pub fn row_name(&self, id: Option<StackId>) -> String {
        let Some(stack) = self.get(id).filter(|stack| stack.row_length > 1) else {
            return self.name(id);
        };
        let frame = |step: usize| self.frames[stack.key[step]].0.to_string();
        let last = stack.row_length - 1;
        match self.shared_titles.contains(&stack.key[last]) {
            true => format!("{}, with {}", frame(last), frame(last - 1)),
            false => frame(last),
        }
    }

    /// True if the user asked to focus on some frames, and this stack has none of them.
    pub fn is_unfocused(&self, id: Option<StackId>) -> bool {
        self.get(id).is_some_and(|stack| stack.is_unfocused)
    }

    pub fn is_truncated(&self, id: Option<StackId>) -> bool {
        self.get(id).is_some_and(|stack| stack.truncated)
    }

    /// Why some frames have no names, as sentences for the user.
    pub fn remarks(&self) -> &[String] {
        &self.remarks
    }

    /// Equal for the stacks of one group.
    pub(crate) fn key(&self, id: Option<StackId>, grouping: Grouping) -> &[usize] {
        let Some(stack) = self.get(id) else { return &[] };
        match (grouping, stack.path.first()) {
            _ if stack.is_unfocused => &[usize::MAX],
            (Grouping::OwnLine, Some(&own)) => &stack.frames[own..=own],
            (Grouping::Row, Some(_)) => &stack.key[..stack.row_length],
            _ => &stack.frames,
        }
    }

    pub(super) fn count_distinct(&self, ids: &[Option<StackId>]) -> usize {
        let stacks = ids.iter().map(|&id| self.indexes(id)).filter(|frames| !frames.is_empty());
        stacks.collect::<HashSet<_>>().len()
    }
}
