//! Finds the native functions that only pass a request for memory on to the allocator.
//!
//! A wrapper lies next to the allocator or to another wrapper, does little else, and is called from
//! several functions, which decide the size. All of that shows in the trace, so the function's name
//! serves only as a hint.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use poolscope_schema::note::FrameRef;
use poolscope_schema::{Columns, Kind, StackId};

use super::frame::Frame;
use super::frame_table::FrameTable;
use super::rank::{Rank, is_compiled};
use crate::scan::{Progress, Scratch, fold_pieces};
use crate::trace::{Piece, Trace};

/// Wrappers are looked for among this many of a stack's innermost places.
const DEPTH: usize = 10;
/// At most this many stacks, and the sizes in this many chunks, are the evidence.
const MOST_STACKS: usize = 20_000;
const MOST_CHUNKS: usize = 48;
/// A function that reaches the allocator in more ways than this does work of its own.
const MOST_WAYS: usize = 4;
/// With this many callers, a function is a wrapper even if they all ask for the same size.
const MANY_CALLERS: usize = 8;
/// This many functions, each with one caller, may lie between a wrapper and the allocator.
const MOST_LINKS: usize = 2;
/// A pool takes its memory in pieces of at least this size.
const LEAST_SLAB_BYTES: f64 = 2000.0;

/// The wrappers of one trace, by the labels of their functions.
#[derive(Debug, Clone, Default)]
pub struct Wrappers(HashSet<String>);

impl Wrappers {
    pub(super) fn of(trace: &Trace) -> Arc<Wrappers> {
        trace.derived(|| Wrappers::find(trace))
    }

    /// Makes a wrapper in one of these traces a wrapper in both, so that their sites can be
    /// compared. Call it before any of their stacks is resolved.
    pub fn share(traces: [&Trace; 2]) {
        let all = Wrappers(traces.iter().flat_map(|trace| Wrappers::find(trace).0).collect());
        for trace in traces {
            trace.derived(|| all.clone());
        }
    }

    pub(super) fn contains(&self, frame: &Frame) -> bool {
        !self.0.is_empty() && frame.module.is_some() && self.0.contains(&frame.function_label())
    }

    fn find(trace: &Trace) -> Wrappers {
        let native = trace.meta().stacks.values();
        // Under a Python frame, native ones are never the site.
        let native = native.filter(|s| s.frames.iter().all(|f| matches!(f, FrameRef::Code { .. })));
        let mut ids: Vec<StackId> = native.map(|stack| stack.id).collect();
        if ids.len() < 2 {
            return Wrappers::default();
        }
        ids.sort_unstable();
        let every = ids.len().div_ceil(MOST_STACKS);
        let ids: Vec<StackId> = ids.into_iter().step_by(every).collect();
        Search::new(&FrameTable::of(trace, &ids, DEPTH), &sizes_by_stack(trace)).run()
    }
}

/// The sums from which the mean and the spread of the logarithms of some sizes follow.
#[derive(Debug, Clone, Copy, Default)]
struct Sizes {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Sizes {
    fn add(&mut self, other: Sizes) {
        self.count += other.count;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    /// The squared distances from the mean, summed.
    fn spread(&self) -> f64 {
        (self.squares - self.sum * self.sum / self.count.max(1.0)).max(0.0)
    }
}

/// The sizes that each stack asked for, in chunks from all over the trace.
fn sizes_by_stack(trace: &Trace) -> HashMap<StackId, Sizes> {
    let chunks = || trace.pieces().iter().filter(|piece| !piece.is_outline);
    let every = chunks().count().div_ceil(MOST_CHUNKS).max(1);
    let chunks: Vec<Piece> = chunks().step_by(every).cloned().collect();
    let add = |all: &mut HashMap<StackId, Sizes>, piece: &Piece, scratch: &mut Scratch| {
        let Some(batch) = trace.batch(piece, Columns::STACK, &mut scratch.decoder) else { return };
        for (run, stack) in batch.stack.spans(0..batch.len()) {
            let (Some(stack), shape) = (stack, batch.shape(run.start)) else { continue };
            if shape.kind == Kind::Allocate {
                let size = (shape.size_bytes.max(1) as f64).ln();
                let sizes = Sizes { count: 1.0, sum: size, squares: size * size };
                all.entry(StackId(stack as u32)).or_default().add(sizes);
            }
        }
    };
    fold_pieces(&chunks, &Progress::default(), HashMap::default, add, |all, more| {
        more.into_iter().for_each(|(stack, sizes)| all.entry(stack).or_default().add(sizes));
    })
}

/// A stack without the frames that are known to be wrappers, and the sizes that it asked for.
type Rest<'a> = (&'a [usize], Sizes);

struct Search<'a> {
    table: &'a FrameTable,
    stacks: Vec<Rest<'a>>,
    labels: Vec<String>,
    /// For each frame, its function, as the index of that function's first frame.
    functions: Vec<usize>,
    /// For each function, its distinct pairs of a line and what is called there.
    ways: HashMap<usize, HashSet<(usize, Option<usize>)>>,
    found: HashSet<usize>,
}

impl<'a> Search<'a> {
    fn new(table: &'a FrameTable, sizes: &HashMap<StackId, Sizes>) -> Search<'a> {
        let labels: Vec<String> = table.frames.iter().map(|f| f.0.function_label()).collect();
        let mut firsts = HashMap::default();
        let functions: Vec<usize> = labels
            .iter()
            .enumerate()
            .map(|(at, label)| *firsts.entry(label).or_insert(at))
            .collect();
        let mut ways: HashMap<usize, HashSet<_>> = HashMap::default();
        for (_, frames) in &table.stacks {
            for (at, &frame) in frames.iter().enumerate() {
                let callee = at.checked_sub(1).map(|inner| functions[frames[inner]]);
                ways.entry(functions[frame]).or_default().insert((frame, callee));
            }
        }
        let with_sizes = |(id, frames): &'a (StackId, Vec<usize>)| {
            // Compiled code is no wrapper, and what lies beyond it only started the runtime.
            let native =
                frames.iter().take_while(|&&frame| !is_compiled(&table.frames[frame].0)).count();
            (&frames[..native], sizes.get(id).copied().unwrap_or_default())
        };
        let stacks = table.stacks.iter().map(with_sizes).collect();
        Search { table, stacks, labels, functions, ways, found: HashSet::default() }
    }

    /// Peels wrappers off the stacks, one layer in each round.
    fn run(mut self) -> Wrappers {
        for _ in 0..DEPTH {
            let mut by_function: HashMap<usize, Vec<Rest>> = HashMap::default();
            for &(frames, sizes) in &self.stacks {
                let is_passed = |frame: &usize| {
                    self.table.frames[*frame].1 == Rank::Plumbing
                        || self.found.contains(&self.functions[*frame])
                };
                // A frame without a name may be a part of the next one, so both are candidates.
                let candidates = (0..frames.len()).filter(|&at| !is_passed(&frames[at]));
                for at in candidates.take(MOST_LINKS) {
                    let function = self.functions[frames[at]];
                    by_function.entry(function).or_default().push((&frames[at..], sizes));
                    if self.table.frames[frames[at]].1 != Rank::Nameless {
                        break;
                    }
                }
            }
            let known = self.found.len();
            let more: Vec<usize> =
                by_function.values().flat_map(|stacks| self.chain(stacks)).collect();
            self.found.extend(more);
            if self.found.len() == known {
                break;
            }
        }
        Wrappers(self.found.iter().map(|&function| self.labels[function].clone()).collect())
    }

    /// The wrappers with which these stacks begin. They all begin in one function.
    fn chain(&self, stacks: &[Rest]) -> Vec<usize> {
        let mut chain = Vec::new();
        for depth in 0..=MOST_LINKS {
            let Some(&frame) = stacks.iter().find_map(|stack| stack.0.get(depth)) else { break };
            let (function, rank) = (self.functions[frame], self.table.frames[frame].1);
            if rank < Rank::Nameless {
                break;
            }
            chain.push(function);
            let mut callers: HashMap<usize, Sizes> = HashMap::default();
            for (frames, sizes) in stacks {
                let outer = frames.iter().skip(depth + 1).map(|&frame| self.functions[frame]);
                // A function that calls itself has no more callers for that.
                if let Some(caller) = outer.take(1).find(|&caller| caller != function) {
                    callers.entry(caller).or_default().add(*sizes);
                }
            }
            let is_thin = self.ways[&function].len() <= MOST_WAYS;
            let is_named_so =
                rank != Rank::Nameless && says_it_allocates(&self.table.frames[frame].0);
            let is_shared = callers.len() >= 2;
            // Without lines it is a packaged program, and not the user's own build.
            let is_packaged = rank == Rank::Library
                || is_thin && self.table.frames[frame].0.line.is_none() && depth == 0;
            if is_named_so && (is_shared || is_packaged)
                || is_thin && callers.len() >= MANY_CALLERS
                || is_thin && self.table.frames[frame].0.line.is_none() && refills_a_pool(&callers)
                || is_thin && is_shared && callers_set_the_size(&callers, depth)
            {
                return chain;
            }
            if !is_thin || callers.len() != 1 {
                break;
            }
        }
        Vec::new()
    }
}

fn says_it_allocates(frame: &Frame) -> bool {
    let function = frame.short_function().to_ascii_lowercase();
    let name = function.rsplit("::").next().unwrap_or_default();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    has(&["alloc", "memalign", "strdup", "memdup", "mmap"])
        || has(&["memory", "pages"]) && has(&["commit", "reserve", "map"])
}

/// True if several callers all get large blocks of one size, which a pool then cuts up for them.
fn refills_a_pool(callers: &HashMap<usize, Sizes>) -> bool {
    let mut all = Sizes::default();
    callers.values().for_each(|&sizes| all.add(sizes));
    callers.len() >= 3
        && all.count >= 32.0
        && all.sum / all.count > LEAST_SLAB_BYTES.ln()
        && all.spread() < 1e-3 * all.count
}

/// True if the sizes differ far more between the callers than for each of them. The further the
/// function is from the allocator, the more callers that takes.
fn callers_set_the_size(callers: &HashMap<usize, Sizes>, depth: usize) -> bool {
    let known = || callers.values().filter(|sizes| sizes.count > 0.0);
    let (mut all, count) = (Sizes::default(), known().count());
    // Each caller counts alike, so that the busiest does not hide the others.
    for sizes in known() {
        let mean = sizes.sum / sizes.count;
        all.add(Sizes { count: 1.0, sum: mean, squares: mean * mean });
    }
    let repeats: f64 = known().map(|sizes| sizes.count - 1.0).sum();
    let within = known().map(Sizes::spread).sum::<f64>() / repeats.max(1.0);
    let between = all.spread() / (count.max(2) - 1) as f64;
    count >= 2 + depth.min(1) && between > 1e-3 && between > within
}
