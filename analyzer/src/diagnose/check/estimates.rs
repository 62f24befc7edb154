//! Gates on a light heap, whose totals are estimates. One whose limit lies within the error is unknown.

use poolscope_schema::fact::Sampling;

use super::finding::{Finding, Gate, Ruling};
use crate::units::size;

/// How many standard errors an estimate must be from its limit.
const ERRORS: f64 = 2.0;

/// Amends the findings of a pool with `events` events. `own` is its sampling, and `baseline` that of
/// the pool that it is compared with.
pub(super) fn weigh(
    findings: &mut [Finding],
    own: Option<Sampling>,
    baseline: Option<Sampling>,
    events: u64,
) {
    // The highest of many estimates lies above the true peak, by about this many errors at most.
    let highest = (2.0 * (events.max(1) as f64).ln()).sqrt().max(ERRORS);
    for finding in findings {
        let Some((value, limit)) = finding.value.zip(finding.limit) else { continue };
        // The question is whether a heap that is just at the limit could have given this estimate.
        let [own, baseline] =
            [own, baseline].map(|it| it.map_or(0, |it| it.error_bytes(limit)) as f64);
        let (error, below, above) = match finding.gate {
            Gate::PeakAllocated => (own, ERRORS, highest),
            Gate::AllocatedRegression => (own.hypot(baseline), ERRORS, highest),
            Gate::Leaked => (own, ERRORS, ERRORS),
            _ => continue,
        };
        if error == 0.0 {
            continue;
        }
        let errors = (value as f64 - limit as f64) / error;
        let estimate = format!("a light heap's estimate, ± {}", size(error as u64));
        let estimate =
            finding.detail.take().map_or(estimate.clone(), |was| format!("{was}; {estimate}"));
        finding.detail = Some(if (-below..=above).contains(&errors) {
            finding.outcome = Ruling::Unknown;
            format!(
                "{estimate}: the limit is within its error, and `record --heap exact` would decide"
            )
        } else {
            estimate
        });
    }
}
