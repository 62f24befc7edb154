//! Live blocks ranked by phase, step, thread or size. These figures are exact whether or not
//! stacks were sampled, unless the heap is light.

use std::collections::BTreeMap;

use super::live::{Key, Live};
use super::ranking::{Ranking, Row, Tally};
use super::request::{By, Request};
use crate::analysis::phases;
use crate::analysis::sites::Site;
use crate::trace::Trace;
use crate::units;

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
            tally.uncertain.merge(weight);
        }
    }
    let describe = |name: &String| Row {
        site: Site { name: name.clone(), ..Site::default() },
        ..Row::default()
    };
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
