//! A trace's notes, sorted out by kind.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::note::{
    Ending, Frame, Gap, LIMIT_SETTING, LOST_HISTORY, LOST_IN_USE, Module, Point, Pool, Process,
    Sample, Stack,
};
use poolscope_schema::{Body, Note, PoolId, StackId, Summary};

/// Where a note stands: just before the event `seq`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct At {
    pub seq: u64,
    pub time_us: Option<u64>,
    pub thread: Option<u32>,
}

/// A phase, or with a number a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub name: String,
    pub step: Option<u64>,
    /// The one thread that the span applies to; `None` if it is process-wide.
    pub thread: Option<u32>,
    pub begin: At,
    /// `None` if it was still open when the trace ended.
    pub end: Option<At>,
    /// The innermost span that was open, for this one's threads, when it began.
    pub parent: Option<usize>,
}

impl Span {
    pub fn seqs(&self) -> Range<u64> {
        self.begin.seq..self.end.map_or(u64::MAX, |end| end.seq)
    }
}

/// An error that the program reported.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReportedError {
    pub at: At,
    pub type_name: String,
    pub message: String,
    /// The innermost span that was open when it arose, as an index into [`Meta::spans`].
    pub span: Option<usize>,
}

/// A limit of the process that a pool ran into.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ulimit {
    /// Such as `ulimit -v`.
    pub name: String,
    pub bytes: u64,
}

/// Lists are in sequence order.
#[derive(Debug, Default)]
pub struct Meta {
    pub process: Process,
    /// By id. A pool whose declaration was lost gets a made-up name.
    pub pools: Vec<Pool>,
    /// By pool, and by the place from which each holds. A process can change its limits.
    ulimits: BTreeMap<(PoolId, u64), Ulimit>,
    /// The process's labels, and those set while it ran.
    pub labels: BTreeMap<String, String>,
    pub marks: Vec<(At, String)>,
    /// In the order in which they began.
    pub spans: Vec<Span>,
    pub samples: Vec<(At, Sample)>,
    pub gaps: Vec<(At, Gap)>,
    pub ending: Option<(At, Ending)>,
    pub errors: Vec<ReportedError>,
    pub remarks: Vec<String>,
    pub modules: HashMap<u32, Module>,
    pub frames: HashMap<u32, Frame>,
    pub stacks: HashMap<StackId, Stack>,
    /// Frame ids by module and offset.
    pub symbols: HashMap<(u32, u64), Vec<u32>>,
    pub private_pools: HashMap<u32, String>,
    /// Imported series, by name.
    pub series: Vec<(String, Vec<Point>)>,
}

/// Spans deeper than this are not searched for a parent, which bounds the work on odd input.
const MAX_SEARCHED_SPANS: usize = 1024;

impl Meta {
    pub(super) fn builder() -> Builder {
        Builder::default()
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.id == id)
    }

    /// The last limit that the pool had run into by the event `seq`.
    pub fn ulimit(&self, pool: PoolId, seq: u64) -> Option<&Ulimit> {
        self.ulimits.range((pool, 0)..=(pool, seq)).next_back().map(|(_, limit)| limit)
    }

    /// Steps of one number that follow each other are parts of one.
    pub fn step_count(&self) -> usize {
        let numbers = || self.spans.iter().filter_map(|span| span.step);
        numbers().take(1).count() + numbers().zip(numbers().skip(1)).filter(|(a, b)| a != b).count()
    }

    /// True if a budget dropped some marks, phases or steps.
    pub fn history_was_thinned(&self) -> bool {
        self.remarks.iter().any(|remark| [LOST_HISTORY, LOST_IN_USE].contains(&remark.as_str()))
    }

    /// `span` and the spans around it, innermost first.
    pub fn ancestry(&self, span: Option<usize>) -> impl Iterator<Item = &Span> {
        let get = |index: Option<usize>| self.spans.get(index?);
        std::iter::successors(get(span), move |span| get(span.parent))
    }
}

#[derive(Default)]
pub(super) struct Builder {
    meta: Meta,
    /// Notes whose meaning depends on their order, which need not be the file's.
    ordered: Vec<(At, Body)>,
}

impl Builder {
    pub fn add(&mut self, Note { seq, time_us, thread, body }: Note) {
        let (meta, at) = (&mut self.meta, At { seq, time_us, thread });
        match body {
            Body::Process(process) => {
                meta.labels.extend(process.labels.iter().cloned());
                meta.process = *process;
            }
            Body::Pool(pool) => {
                let limit = pool.settings.iter().find(|(key, _)| key == LIMIT_SETTING);
                if let Some(((_, name), bytes)) = limit.zip(pool.capacity_bytes) {
                    meta.ulimits.insert((pool.id, seq), Ulimit { name: name.clone(), bytes });
                }
                meta.pools.retain(|other| other.id != pool.id);
                meta.pools.push(*pool);
            }
            Body::Mark { name } => meta.marks.push((at, name)),
            Body::SpanBegin { .. } | Body::SpanEnd { .. } | Body::Error { .. } => {
                self.ordered.push((at, body))
            }
            Body::Sample(sample) => meta.samples.push((at, *sample)),
            Body::Gap(gap) => meta.gaps.push((at, gap)),
            Body::Ending(ending) => meta.ending = Some((at, ending)),
            Body::Label { key, value } => drop(meta.labels.insert(key, value)),
            Body::Remark { text } => meta.remarks.push(text),
            Body::Module(module) => drop(meta.modules.insert(module.id, module)),
            Body::Frame(frame) => drop(meta.frames.insert(frame.id, frame)),
            Body::Stack(stack) => drop(meta.stacks.insert(stack.id, stack)),
            Body::Symbol { module, offset, frames } => {
                drop(meta.symbols.insert((module, offset), frames))
            }
            Body::PrivatePool { id, name } => drop(meta.private_pools.insert(id, name)),
            Body::Series { name, points } => {
                match meta.series.iter_mut().rfind(|series| series.0 == name) {
                    Some(series) => series.1.extend(points),
                    None => meta.series.push((name, points)),
                }
            }
            // These can be large, so they stay in the file until they are asked for.
            Body::Checkpoint(_) => {}
        }
    }

    pub fn finish(mut self, whole: Option<&Summary>) -> Meta {
        for pool in whole.iter().flat_map(|whole| &whole.pools) {
            if self.meta.pool(pool.pool).is_none() {
                let name = format!("pool-{}", pool.pool.0);
                self.meta.pools.push(Pool {
                    id: pool.pool,
                    name,
                    opening: pool.opening,
                    ..Default::default()
                });
            }
        }
        self.pair_spans();
        let mut meta = self.meta;
        meta.pools.sort_by_key(|pool| pool.id);
        meta.marks.sort_by_key(|(at, _)| (at.seq, at.time_us));
        meta.samples.sort_by_key(|(at, _)| (at.seq, at.time_us));
        meta.gaps.sort_by_key(|(at, _)| at.seq);
        meta
    }

    fn pair_spans(&mut self) {
        self.ordered.sort_by_key(|(at, _)| at.seq);
        let spans = &mut self.meta.spans;
        let mut by_id: HashMap<u64, usize> = HashMap::default();
        let mut open = std::collections::BTreeSet::new();
        for (at, body) in self.ordered.drain(..) {
            let innermost = |thread: Option<u32>| {
                let mut outward = open.iter().rev().take(MAX_SEARCHED_SPANS).copied();
                outward.find(|&index: &usize| {
                    spans[index].thread.is_none_or(|own| Some(own) == thread)
                })
            };
            match body {
                Body::SpanBegin { id, name, step, thread_only } => {
                    let thread = at.thread.filter(|_| thread_only);
                    let parent = innermost(thread);
                    by_id.insert(id, spans.len());
                    open.insert(spans.len());
                    spans.push(Span { name, step, thread, begin: at, end: None, parent });
                }
                Body::SpanEnd { id } => {
                    if let Some(&index) = by_id.get(&id).filter(|&index| open.remove(index)) {
                        spans[index].end = Some(at);
                    }
                }
                Body::Error { type_name, message, span } => {
                    let named = span.and_then(|id| by_id.get(&id).copied());
                    self.meta.errors.push(ReportedError {
                        at,
                        type_name,
                        message,
                        span: named.or_else(|| innermost(at.thread)),
                    });
                }
                _ => {}
            }
        }
    }
}
