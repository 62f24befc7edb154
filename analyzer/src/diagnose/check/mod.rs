//! Gates for CI. A gate passes only if the record shows that it holds: what the record cannot show
//! is [`Ruling::Unknown`], which does not pass.

mod baseline;
mod estimates;
mod finding;
mod growth;
mod resident;

use std::str::FromStr;

use poolscope_schema::Kind;
use serde::Serialize;

pub use baseline::{Baseline, Peaks};
use finding::measured;
pub use finding::{Finding, Gate, Ruling};

use crate::analysis::outcome::{Status, refused_mapping_bytes};
use crate::analysis::reach::is_prelude;
use crate::analysis::summary::{self, PoolReport, TraceSummary};
use crate::scan::{Coverage, Filter, Progress};
use crate::trace::Trace;
use crate::units::{self, ParseError};

/// How far above the baseline a peak may be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tolerance {
    Percent(f64),
    Bytes(u64),
}

impl FromStr for Tolerance {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Tolerance, ParseError> {
        let tolerance =
            match text.trim().strip_suffix('%').map(|number| number.trim().parse::<f64>()) {
                Some(percent) => {
                    percent.ok().filter(|p| (0.0..1e9).contains(p)).map(Tolerance::Percent)
                }
                // A bare number is more likely a share that lost its sign than a few bytes.
                None if text.trim().parse::<f64>().is_ok_and(|number| number != 0.0) => None,
                None => units::parse_size(text).ok().map(Tolerance::Bytes),
            };
        tolerance.ok_or(ParseError {
            expected: "a share such as 5%, or a size with its unit, such as 10MiB",
        })
    }
}

impl Tolerance {
    fn above(self, bytes: u64) -> u64 {
        bytes.saturating_add(match self {
            Tolerance::Percent(percent) => (bytes as f64 * percent / 100.0) as u64,
            Tolerance::Bytes(more) => more,
        })
    }
}

/// The highest values that pass. `None` leaves a gate out.
#[derive(Debug, Clone, Default)]
pub struct Limits {
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    pub leaked_bytes: Option<u64>,
    /// What a lasting slope may add over the whole run.
    pub growth_bytes: Option<u64>,
    pub failed_allocations: Option<u64>,
    pub baseline: Option<(Baseline, Tolerance)>,
}

/// What the gates found in one trace.
#[derive(Debug, Clone, Default)]
pub struct Checked {
    pub findings: Vec<Finding>,
    /// Why a gate that passed may not mean what the user thinks.
    pub warning: Option<String>,
}

impl Limits {
    /// The gates that were asked for.
    pub fn gates(&self) -> Vec<Gate> {
        let gates = [
            (Gate::PeakAllocated, self.peak_allocated_bytes.is_some()),
            (Gate::PeakReserved, self.peak_reserved_bytes.is_some()),
            (Gate::PeakRss, self.peak_rss_bytes.is_some()),
            (Gate::Leaked, self.leaked_bytes.is_some()),
            (Gate::Growth, self.growth_bytes.is_some()),
            (Gate::FailedAllocations, self.failed_allocations.is_some()),
            (Gate::AllocatedRegression, self.baseline.is_some()),
        ];
        gates.into_iter().filter(|gate| gate.1).map(|gate| gate.0).collect()
    }

    /// Every gate on every selected pool of a trace, or with `only_process` on none of them.
    pub fn check(&self, trace: &Trace, filter: &Filter, only_process: bool) -> Checked {
        let request =
            summary::Request { filter: filter.clone(), brief: true, ..Default::default() };
        let summary = TraceSummary::of(trace, &request, &Progress::default());
        let mut findings = Vec::new();
        let declared = filter.pools(trace.meta());
        for (declared, pool) in declared.zip(&summary.pools) {
            if only_process || (is_prelude(declared) && filter.pool().is_none()) {
                continue;
            }
            let mut own = self.check_pool(trace, filter, pool);
            let baseline = self.baseline.as_ref().and_then(|own| own.0.pool(pool)?.sampling);
            let events = trace.pool_summary(declared.id).map_or(0, |own| own.count(Kind::Allocate));
            estimates::weigh(&mut own, pool.description().sampling(), baseline, events);
            if pool.beside_tensors && filter.pool().is_none() {
                own.retain(|finding| finding.gate == Gate::FailedAllocations && pool.ooms > 0);
            }
            own.iter_mut().for_each(|finding| finding.pool = Some(pool.name.clone()));
            findings.extend(own);
        }
        if let Some(limit) = self.growth_bytes {
            findings.extend(growth::findings(trace, filter, only_process, limit));
        }
        let cause = || match summary.outcome.oom_killed {
            true => Some("the kernel's OOM killer ended the process"),
            false => refused_mapping_bytes(trace)
                .map(|_| "the process ended after it was refused a mapping"),
        };
        if let Some(limit) = self.failed_allocations
            && let Some(cause) = cause()
        {
            let detail = Some(cause.to_owned());
            let killed = measured(Gate::FailedAllocations, None, limit);
            findings.push(Finding { outcome: Ruling::Failed, detail, ..killed });
        }
        let doubt = doubt(trace, filter, &summary);
        // A trace that lost all its events has no pools, and must not pass for that.
        if findings.is_empty() && doubt.is_some() && filter.pool().is_none() {
            findings.push(Finding::unknown(Gate::Readable, None, String::new()));
        }
        findings.extend(self.peak_rss_bytes.map(|limit| resident::peak(trace, &summary, limit)));
        for finding in &mut findings {
            finding.path = Some(summary.path.clone());
            // The kernel's peak does not depend on events that were lost.
            let is_sure =
                finding.gate == Gate::PeakRss && summary.outcome.status != Status::Running;
            if doubt.is_some() && !is_sure && finding.outcome != Ruling::Failed {
                (finding.outcome, finding.detail) = (Ruling::Unknown, doubt.clone());
            }
        }
        let unwatched = self.peak_allocated_bytes.filter(|_| self.peak_rss_bytes.is_none());
        let warning = unwatched.and_then(|limit| resident::beyond_pools(&summary, limit));
        Checked { findings, warning }
    }

    fn check_pool(&self, trace: &Trace, filter: &Filter, pool: &PoolReport) -> Vec<Finding> {
        let is_whole = filter.takes_any_place() && filter.takes_any_kind_and_size();
        let (allocated, reserved) = (pool.peak_allocated_bytes, pool.peak_reserved_bytes);
        let is_unused = allocated == Some(0) && pool.ooms == 0 && reserved.is_none();
        if allocated.is_none() || is_unused && !pool.estimated {
            return Vec::new();
        }
        let gate = |gate, value, limit: Option<u64>| Some(measured(gate, value, limit?));
        let opening =
            if is_whole { pool.opening_allocated_bytes } else { opening(trace, filter, pool) };
        let leaked = pool.final_allocated_bytes.map(|bytes| bytes.saturating_sub(opening));
        let mut findings: Vec<Finding> = [
            gate(Gate::PeakAllocated, allocated, self.peak_allocated_bytes),
            gate(Gate::PeakReserved, reserved, self.peak_reserved_bytes),
            gate(Gate::Leaked, leaked, self.leaked_bytes),
            gate(Gate::FailedAllocations, Some(pool.ooms), self.failed_allocations),
        ]
        .into_iter()
        .flatten()
        .collect();
        let Some((baseline, tolerance)) = &self.baseline else { return findings };
        let was = baseline.pool(pool).unwrap_or_default();
        let regression = |gate, value, was: u64| Finding {
            detail: Some(format!("the baseline has {}", units::size(was))),
            ..measured(gate, value, tolerance.above(was))
        };
        findings.push(match was.peak_allocated_bytes {
            Some(was) => regression(Gate::AllocatedRegression, allocated, was),
            None => {
                let detail = "the baseline has no such pool; --pool leaves it out".to_owned();
                Finding {
                    value: allocated,
                    ..Finding::unknown(Gate::AllocatedRegression, None, detail)
                }
            }
        });
        let was_reserved = was.peak_reserved_bytes.filter(|_| reserved.is_some());
        findings
            .extend(was_reserved.map(|was| regression(Gate::ReservedRegression, reserved, was)));
        findings
    }
}

/// The allocated total before the pool's first selected event.
fn opening(trace: &Trace, filter: &Filter, pool: &PoolReport) -> u64 {
    let own = trace.meta().all_pools().find(|own| own.name == pool.name);
    let filter = filter.clone().only_pool(own.map(|own| own.id).unwrap_or_default());
    let mut pieces = filter.pieces(trace).iter();
    let first = pieces.find_map(|piece| {
        if filter.coverage(piece) == Coverage::Nothing {
            return None;
        }
        if piece.is_outline {
            return Some(trace.summary(piece).pool(filter.pool()?)?.opening.allocated_bytes);
        }
        let mut decoder = Default::default();
        let event = trace
            .batch(piece, filter.columns(), &mut decoder)?
            .events()
            .find(|e| filter.matches(e))?;
        Some(event.totals.allocated_bytes.wrapping_sub(event.shape.allocated_change()))
    });
    first.filter(|&bytes| bytes <= i64::MAX as u64).unwrap_or(0)
}

/// Why the record may not show a violation.
fn doubt(trace: &Trace, filter: &Filter, summary: &TraceSummary) -> Option<String> {
    let hidden = "could hide a violation";
    if let Some((at, gap)) = trace.meta().gaps.first() {
        Some(format!("the gap at event {} ({}) {hidden}", units::count(at.seq), gap.cause))
    } else if !trace.damage().is_empty() {
        Some(format!("the damaged parts {hidden}"))
    } else if summary.undecided_events > 0 {
        Some(format!("the events that a disk budget took {hidden} within the filter"))
    } else if filter.misses_spans {
        Some(format!("the phases and steps that a disk budget took {hidden}"))
    } else {
        (summary.outcome.status == Status::Running)
            .then(|| "the process is still running".to_owned())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Check {
    pub passed: bool,
    /// By gate; within a gate, the worst first.
    pub checks: Vec<Finding>,
    pub warnings: Vec<String>,
}

impl Check {
    /// The verdict on all the traces' findings.
    pub fn of(limits: &Limits, traces: Vec<Checked>) -> Check {
        let warnings = traces.iter().filter_map(|own| own.warning.clone()).collect();
        let mut checks: Vec<Finding> = traces.into_iter().flat_map(|own| own.findings).collect();
        for gate in limits.gates() {
            if !checks.iter().any(|found| found.gate == gate && found.outcome != Ruling::Skipped) {
                let skipped = checks.iter().find(|found| found.gate == gate);
                let why = skipped.and_then(|found| found.detail.clone());
                let why =
                    why.unwrap_or_else(|| "no pool has any of the selected events".to_owned());
                checks.retain(|found| found.gate != gate);
                checks.push(Finding::unknown(gate, None, why));
            }
        }
        checks.sort_by_key(|found| (found.gate, std::cmp::Reverse((found.outcome, found.value))));
        Check {
            passed: checks.iter().all(|found| found.outcome <= Ruling::Passed),
            checks,
            warnings,
        }
    }
}
