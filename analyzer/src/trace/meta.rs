//! A trace's notes, sorted out by kind.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::fact::{Description, Sampling};
use poolscope_schema::note::{
    Basis, Ending, Frame, Gap, LIMIT_SETTING, Module, Point, Pool, Process, Sample, Stack,
};
use poolscope_schema::{Body, Fact, FactNote, Note, PoolId, StackId, Summary};

use super::format_1;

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
    /// The pools of address space. They are kept apart, because they are shown only when named.
    pub mappings: Vec<Pool>,
    descriptions: BTreeMap<PoolId, Description>,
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
    /// All but the bulky ones, which [`Trace::bulky_facts`](super::Trace::bulky_facts) lists.
    pub facts: Vec<(At, Fact)>,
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
    /// True if no recorder was inside the process.
    pub(crate) fn is_from_outside(&self) -> bool {
        self.process.source == "sampler" || self.is_attached() && self.all_pools().next().is_none()
    }

    /// True if the process was already running when its recording began.
    pub(crate) fn is_attached(&self) -> bool {
        self.process.source == "attach"
    }

    pub(super) fn builder() -> Builder {
        Builder::default()
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.all_pools().find(|pool| pool.id == id)
    }

    /// The pools, and then those of address space.
    pub fn all_pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.iter().chain(&self.mappings)
    }

    /// True for the trace that holds only the counts of many small, finished processes.
    pub fn is_folded(&self) -> bool {
        self.facts.iter().any(|(_, fact)| matches!(fact, Fact::Folded(_)))
    }

    /// What a pool is. An id that the trace does not have is a pool of unknown contents on the host.
    pub fn description(&self, id: PoolId) -> Description {
        self.descriptions.get(&id).copied().unwrap_or_default()
    }

    /// What a pool's events stand for, if it is a light heap.
    pub fn sampling(&self, id: PoolId) -> Option<Sampling> {
        self.description(id).sampling()
    }

    /// The pools whose description passes `test`.
    pub fn pools_where(&self, test: impl Fn(&Description) -> bool) -> impl Iterator<Item = &Pool> {
        self.pools.iter().filter(move |pool| test(&self.description(pool.id)))
    }

    /// The pools on the host that can be added up, because none of them lies inside another.
    pub fn outermost_host_pools(&self) -> impl Iterator<Item = &Pool> {
        // A heap whose record ends where the tensors begin does not include them.
        let includes = |outer| self.pool(outer).is_some_and(|own| own.basis != Basis::UntilTensors);
        let has_turned = self.pools_where(|own| own.is_beside_tensors).next().is_some();
        self.pools_where(move |own| !own.is_on_device() && !own.draws_from.is_some_and(includes))
            .filter(move |pool| !has_turned || pool.basis != Basis::UntilTensors)
    }

    pub fn has_fact(&self, wanted: &Fact) -> bool {
        self.facts.iter().any(|(_, fact)| fact == wanted)
    }

    /// The GPUs, containers or processes of a monitor's log, in the order of their series.
    pub fn members(&self) -> impl Iterator<Item = &poolscope_schema::fact::Member> {
        self.facts.iter().filter_map(|(_, fact)| match fact {
            Fact::Member(member) => Some(member),
            _ => None,
        })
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
        self.has_fact(&Fact::HistoryThinned)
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

    pub fn add_fact(&mut self, FactNote { seq, time_us, thread, fact }: FactNote) {
        if let Fact::Description(description) = fact {
            self.meta.descriptions.insert(description.pool, description);
        }
        self.meta.facts.push((At { seq, time_us, thread }, fact));
    }

    pub fn finish(mut self, whole: Option<&Summary>, format_version: u32) -> Meta {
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
        self.settle_exit_error();
        self.pair_spans();
        let mut meta = self.meta;
        meta.pools.sort_by_key(|pool| pool.id);
        for pool in &meta.pools {
            let implied = || Description::implied(pool, &meta.pools);
            meta.descriptions.entry(pool.id).or_insert_with(implied);
        }
        // A light heap leaves the tensors out, so they are no part of its totals.
        let light = meta.pools_where(|own| own.sampling().is_some());
        let light: Vec<PoolId> = light.map(|pool| pool.id).collect();
        for description in meta.descriptions.values_mut() {
            description.draws_from.take_if(|outer| light.contains(outer));
        }
        let is_mappings = |pool: &mut Pool| meta.descriptions[&pool.id].is_mappings();
        meta.mappings = meta.pools.extract_if(.., is_mappings).collect();
        if format_version == 1 {
            let phases = meta.spans.iter().map(|span| span.name.as_str());
            let implied = format_1::implied_facts(&meta.remarks, phases);
            meta.facts.extend(implied.into_iter().map(|fact| (At::default(), fact)));
        }
        meta.facts.sort_by_key(|(at, _)| at.seq);
        for (_, fact) in &meta.facts {
            if let Fact::Detail(detail) = fact {
                detail.apply_to(&mut meta.process);
            }
        }
        meta.marks.sort_by_key(|(at, _)| (at.seq, at.time_us));
        meta.samples.sort_by_key(|(at, _)| (at.seq, at.time_us));
        meta.gaps.sort_by_key(|(at, _)| at.seq);
        meta
    }

    /// Of the requests to exit, only the last can have ended the process. The others were caught.
    fn settle_exit_error(&mut self) {
        let requests = self.meta.facts.iter().filter_map(|(at, fact)| match fact {
            Fact::ExitError(error) => Some((*at, error)),
            _ => None,
        });
        if let Some((at, error)) = requests.max_by_key(|(at, _)| at.time_us)
            && self
                .meta
                .ending
                .is_some_and(|(_, ending)| ending == Ending::Exited { code: error.code.into() })
        {
            let (type_name, message) = (error.type_name.clone(), error.message.clone());
            // Spans that ended on the way out may have the same sequence id, and must come after.
            let earlier =
                |(other, _): &(At, Body)| (other.seq, other.time_us) <= (at.seq, at.time_us);
            let place = self.ordered.iter().rposition(earlier).map_or(0, |last| last + 1);
            self.ordered.insert(place, (at, Body::Error { type_name, message, span: error.span }));
        }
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
