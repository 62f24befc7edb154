//! Live blocks ranked by phase, step, thread or size. These figures are exact whether or not
//! stacks were sampled.

use std::collections::BTreeMap;

use poolscope_schema::note::Block;

use super::{By, Live, Ranking, Request, Tally};
use crate::analysis::phases::{self, SpanIndex};
use crate::analysis::sites::Site;
use crate::trace::Trace;
use crate::units;

/// What a block is filed under, before that is put into words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// A span's index, a thread's id, or a size.
    Value(Option<u64>),
    Older,
    SiteTotal,
}

impl Key {
    /// `None` if blocks are grouped by their stacks instead.
    pub fn of(block: &Block, by: By, spans: &SpanIndex) -> Option<Key> {
        Some(match (by, block.seq) {
            (By::Site | By::Stack, _) => return None,
            (By::Size, _) => Key::Value(Some(block.block_bytes)),
            (By::Thread, _) => Key::Value(block.thread.map(u64::from)),
            (_, Some(seq)) => Key::Value(spans.at(seq, block.thread).map(|span| span as u64)),
            (_, None) => Key::Older,
        })
    }
}

pub(super) fn rank(trace: &Trace, by: By, moments: [&Live; 2], request: &Request) -> Ranking {
    let meta = trace.meta();
    let name = |key: Key| {
        let value = match key {
            Key::Value(value) => value,
            Key::Older => return "(older than the history)".to_owned(),
            Key::SiteTotal => return "(kept only as totals by call site)".to_owned(),
        };
        let span = value.map(|span| span as usize);
        let (name, otherwise) = match by {
            By::Phase => (phases::path(meta, span), "(in no phase)"),
            By::Step => (phases::step(meta, span).map(|n| format!("step {n}")), "(in no step)"),
            By::Thread => (value.map(|id| format!("thread {id}")), "(unknown thread)"),
            _ => (value.map(size_name), ""),
        };
        name.unwrap_or_else(|| otherwise.to_owned())
    };

    // Many spans share one name, so keys are summed first and named after.
    let mut tallies: BTreeMap<String, Tally> = BTreeMap::new();
    for (live, is_after) in moments.into_iter().zip([false, true]) {
        for (&key, weight) in &live.by_key {
            let tally = tallies.entry(name(key)).or_default();
            if is_after { &mut tally.after } else { &mut tally.before }.merge(weight);
        }
    }
    let describe = |name: &String| Site { name: name.clone(), ..Default::default() };
    Ranking::of(tallies.into_iter().collect(), request, describe)
}

/// Different sizes get different names.
fn size_name(bytes: u64) -> String {
    if bytes < 1024 {
        units::size(bytes)
    } else {
        format!("{} ({} bytes)", units::size(bytes), units::count(bytes))
    }
}
