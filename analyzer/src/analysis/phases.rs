//! Which phase and step an event falls in.

use std::collections::{BTreeMap, BTreeSet};

use poolscope_schema::Columns;

use crate::trace::{Meta, Span, Trace};

/// A path names at most this many phases: the innermost.
const MAX_PATH_NAMES: usize = 32;
/// Spans that are never closed nest without end, so searches outward stop after this many.
const MAX_SEARCHED_SPANS: usize = 256;

/// Finds the innermost span at a sequence id. Spans are named by their index in [`Meta::spans`].
#[derive(Debug, Default)]
pub struct SpanIndex {
    /// For the process (`None`) and for each thread with spans of its own: from which id on which
    /// of those spans is the innermost.
    changes: BTreeMap<Option<u32>, Vec<(u64, Option<usize>)>>,
}

impl SpanIndex {
    pub fn new(meta: &Meta) -> SpanIndex {
        let spans = meta.spans.iter().enumerate().filter(|(_, span)| !span.seqs().is_empty());
        let mut edges: Vec<(u64, usize)> = spans
            .flat_map(|(index, span)| [(span.seqs().start, index), (span.seqs().end, index)])
            .collect();
        edges.sort_unstable();
        let mut open: BTreeMap<Option<u32>, BTreeSet<usize>> = BTreeMap::new();
        let mut index = SpanIndex::default();
        for (seq, span) in edges {
            let thread = meta.spans[span].thread;
            let open = open.entry(thread).or_default();
            if !open.remove(&span) {
                open.insert(span);
            }
            let changes = index.changes.entry(thread).or_default();
            changes.pop_if(|last| last.0 == seq);
            changes.push((seq, open.last().copied()));
        }
        index
    }

    /// The innermost span around the event `seq` of `thread`.
    pub fn at(&self, seq: u64, thread: Option<u32>) -> Option<usize> {
        let of = |thread| {
            let changes = self.changes.get(&thread)?;
            changes[..changes.partition_point(|change| change.0 <= seq)].last()?.1
        };
        of(None).max(thread.and_then(|_| of(thread)))
    }

    /// Like [`SpanIndex::at`], but looks up the event's thread if that matters.
    pub fn at_event(&self, trace: &Trace, seq: u64) -> Option<usize> {
        let mut thread = None;
        if self.changes.keys().any(Option::is_some) {
            trace
                .for_each_event(seq..seq.saturating_add(1), Columns::THREAD, |e| thread = e.thread);
        }
        self.at(seq, thread)
    }
}

/// The name of the innermost phase at or around `span`. Steps are not phases.
pub fn name(meta: &Meta, span: Option<usize>) -> Option<&str> {
    phases_around(meta, span).next().map(|phase| phase.name.as_str())
}

/// The phases at and around `span`, outermost first, as in `train/forward`.
pub fn path(meta: &Meta, span: Option<usize>) -> Option<String> {
    let phases = phases_around(meta, span).take(MAX_PATH_NAMES);
    let mut names: Vec<&str> = phases.map(|phase| phase.name.as_str()).collect();
    names.reverse();
    (!names.is_empty()).then(|| names.join("/"))
}

/// The number of the innermost step at or around `span`.
pub fn step(meta: &Meta, span: Option<usize>) -> Option<u64> {
    meta.ancestry(span).take(MAX_SEARCHED_SPANS).find_map(|span| span.step)
}

/// A step may outlive the phase in which it began, which is then not around what follows.
fn phases_around(meta: &Meta, span: Option<usize>) -> impl Iterator<Item = &Span> {
    let inner = meta.ancestry(span).next().map(Span::seqs).filter(|seqs| !seqs.is_empty());
    let is_around =
        move |outer: &Span| inner.as_ref().is_none_or(|own| own.start < outer.seqs().end);
    let spans = meta.ancestry(span).take(MAX_SEARCHED_SPANS);
    spans.filter(move |span| span.step.is_none() && is_around(span))
}
