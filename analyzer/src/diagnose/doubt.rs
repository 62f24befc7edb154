//! Takes back the conclusions that what went unseen could overturn.

use poolscope_schema::note::Ending;

use super::check::{Finding, Gate, Ruling};
use crate::analysis::unseen::{Blind, Hides};
use crate::scan::Filter;
use crate::trace::{At, State, Trace};

/// Amends the findings of one trace. `gates` are those that were asked for, and `filter` is `None`
/// if the trace lacks the pool or phase that was named.
pub fn weigh_findings(
    findings: &mut Vec<Finding>,
    gates: &[Gate],
    trace: &Trace,
    filter: Option<&Filter>,
    unseen: &[Blind],
) {
    let meta = trace.meta();
    let heaps: Vec<_> = meta.pools_where(|own| own.is_heap()).collect();
    let is_heap_selected = filter.is_some_and(|filter| {
        filter.pool().is_none() || heaps.iter().any(|heap| filter.matches_pool(heap.id))
    });
    let is_of_heap =
        |finding: &Finding| heaps.iter().any(|heap| finding.pool.as_ref() == Some(&heap.name));
    // RSS is read from outside, so it is known of a process that is otherwise unrecorded.
    let is_sampled = !meta.is_folded();
    let is_of_rss = |finding: &Finding| finding.gate == Gate::PeakRss;
    let doubt = |finding: &mut Finding, why: &str| {
        (finding.outcome, finding.detail) = (Ruling::Unknown, Some(why.to_owned()))
    };

    if let Some(why) = filter.and_then(|filter| lost_end(trace, filter)) {
        findings
            .iter_mut()
            .filter(|own| own.gate == Gate::Leaked)
            .for_each(|finding| doubt(finding, why));
    }
    for blind in unseen {
        let is_seen =
            |own: &Finding| is_of_rss(own) && !blind.hides_rss_above(own.limit.unwrap_or(0));
        let is_hidden = |gate: Gate| match blind.hides() {
            _ if is_sampled && findings.iter().any(|own| own.gate == gate && is_seen(own)) => false,
            Hides::Process => true,
            Hides::Heap => is_heap_selected,
            Hides::Ending => gate == Gate::FailedAllocations,
            Hides::Allocations | Hides::Frees | Hides::Holders => false,
        };
        let hidden: Vec<Gate> = gates.iter().copied().filter(|&gate| is_hidden(gate)).collect();
        // A value that was seen stays in its own row, and can still fail there.
        findings.retain(|own| own.outcome > Ruling::Passed || !hidden.contains(&own.gate));
        let path = || Some(trace.path().display().to_string());
        findings.extend(
            hidden.into_iter().map(|gate| Finding::unknown(gate, path(), blind.detail.clone())),
        );

        // The heap's reserved total and its failures do not depend on matching frees.
        let is_summed = |gate| {
            matches!(
                gate,
                Gate::PeakAllocated | Gate::Leaked | Gate::Growth | Gate::AllocatedRegression
            )
        };
        for finding in findings.iter_mut().filter(|own| is_summed(own.gate) && is_of_heap(own)) {
            let Some((value, limit)) = finding.value.zip(finding.limit) else { continue };
            let is_within_reach = match (blind.hides(), finding.outcome) {
                (Hides::Allocations, Ruling::Passed) => value.saturating_add(blind.bytes) > limit,
                (Hides::Frees, Ruling::Failed) => {
                    value.saturating_sub(blind.missed_bytes()) <= limit
                }
                _ => false,
            };
            if is_within_reach {
                doubt(finding, &blind.detail);
            }
        }
    }
}

/// Why the last total that `filter` selects is not what the program would have left allocated.
fn lost_end(trace: &Trace, filter: &Filter) -> Option<&'static str> {
    let time_us = trace.whole().and_then(|whole| whole.time_us).map(|(_, last)| last);
    let last = At { seq: trace.end_seq().saturating_sub(1), time_us, thread: None };
    if !filter.takes_any_place() && !filter.matches_note(&last) {
        return None;
    }
    match (trace.meta().ending.map(|(_, ending)| ending), trace.state()) {
        (Some(Ending::Signalled { .. } | Ending::Vanished { .. }), _)
        | (None, State::Abandoned) => {
            Some("the process was killed before it could free its memory")
        }
        (None, State::CutShort) => {
            Some("the end of the trace is missing, and with it any later frees")
        }
        (None, State::Running) => Some("the process is still running, and may yet free its memory"),
        _ => None,
    }
}
