//! The gates on a process as a whole.

use super::finding::{Finding, Gate, Ruling, measured};
use crate::analysis::process;
use crate::analysis::summary::TraceSummary;
use crate::trace::Trace;
use crate::units::{round_size, size};

/// A process may be this much larger than twice its pools before `--max-peak` warns of it.
const ORDINARY_BYTES: u64 = 32 << 20;

/// `--max-rss`. `summary` is of the selected part of the trace.
pub(super) fn peak(trace: &Trace, summary: &TraceSummary, limit: u64) -> Finding {
    let selected = summary.peak_rss();
    let whole = process::peak_rss(trace).filter(|peak| peak.is_exact);
    let finding = measured(Gate::PeakRss, selected.or(whole).map(|peak| peak.bytes), limit);
    let (outcome, detail) = match (selected, whole) {
        (Some(peak), _) if peak.bytes > limit => (Ruling::Failed, None),
        (_, Some(peak)) if peak.bytes <= limit => (Ruling::Passed, None),
        (_, Some(peak)) => (
            Ruling::Unknown,
            Some(format!("RSS reached {}, perhaps between the selected samples", size(peak.bytes))),
        ),
        (Some(_), None) => (
            Ruling::Unknown,
            Some("the trace has only samples of RSS, and the peak may lie between two".to_owned()),
        ),
        (None, None) => (Ruling::Unknown, Some("the trace does not record RSS".to_owned())),
    };
    Finding { outcome, detail, pool: Some(process::POOL.to_owned()), ..finding }
}

/// The warning for a process that passes `--max-peak` in every pool, and yet is far larger than them.
pub(super) fn beyond_pools(summary: &TraceSummary, limit: u64) -> Option<String> {
    let rss_bytes = summary.peak_rss()?.bytes;
    let is_on_device = summary.main_pool().is_some_and(|pool| pool.description().is_on_device());
    let pool_bytes = summary.pools.iter().filter_map(|pool| pool.peak_allocated_bytes).max();
    let pool_bytes = pool_bytes.unwrap_or(0);
    let is_far_larger = rss_bytes > pool_bytes.saturating_mul(2).saturating_add(ORDINARY_BYTES);
    (is_far_larger && !is_on_device && pool_bytes <= limit).then(|| {
        format!(
            "{}: the process reached {}, but --max-peak limits only its pools, which held {}; to \
             limit the process, use --max-rss {}",
            summary.path,
            size(rss_bytes),
            size(pool_bytes),
            round_size(limit).replace([' ', ','], ""),
        )
    })
}
