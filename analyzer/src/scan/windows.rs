//! The stretches of a trace that a set of phases or steps covers.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::trace::Span;

/// Each list is sorted, and its ranges do not touch.
#[derive(Debug, Clone, Default)]
pub(super) struct Windows {
    process: Vec<Range<u64>>,
    /// For threads with spans of their own: those, and the process-wide ones.
    threads: BTreeMap<u32, Vec<Range<u64>>>,
    /// What is covered for at least one thread.
    any: Vec<Range<u64>>,
}

impl Windows {
    pub fn of<'a>(spans: impl Iterator<Item = &'a Span>) -> Windows {
        let mut windows = Windows::default();
        for span in spans {
            windows.any.push(span.seqs());
            match span.thread {
                Some(thread) => windows.threads.entry(thread).or_default().push(span.seqs()),
                None => windows.process.push(span.seqs()),
            }
        }
        join(&mut windows.process);
        join(&mut windows.any);
        for own in windows.threads.values_mut() {
            own.extend(windows.process.iter().cloned());
            join(own);
        }
        windows
    }

    pub fn depend_on_thread(&self) -> bool {
        !self.threads.is_empty()
    }

    /// The windows of `thread` that overlap `seqs`.
    pub fn within(&self, seqs: &Range<u64>, thread: Option<u32>) -> &[Range<u64>] {
        overlapping(thread.and_then(|id| self.threads.get(&id)).unwrap_or(&self.process), seqs)
    }

    /// The windows of any thread that overlap `seqs`.
    pub fn any_within(&self, seqs: &Range<u64>) -> &[Range<u64>] {
        overlapping(&self.any, seqs)
    }
}

fn overlapping<'a>(ranges: &'a [Range<u64>], seqs: &Range<u64>) -> &'a [Range<u64>] {
    let rest = &ranges[ranges.partition_point(|range| range.end <= seqs.start)..];
    &rest[..rest.partition_point(|range| range.start < seqs.end)]
}

fn join(ranges: &mut Vec<Range<u64>>) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let touch = later.start <= earlier.end;
        if touch {
            earlier.end = earlier.end.max(later.end);
        }
        touch
    });
}
