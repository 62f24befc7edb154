//! Gates for CI. A gate passes only if the record shows that it holds: what the record cannot show
//! is [`Outcome::Unknown`], which does not pass.

mod baseline;

use std::str::FromStr;

use poolscope_schema::PoolId;
use serde::Serialize;

pub use baseline::{Baseline, Peaks};

use super::outcome::Status;
use super::summary::{self, PoolReport, TraceSummary};
use super::trend::{self, By, Course, Series, Trend};
use crate::analysis::reach::is_prelude;
use crate::scan::{Coverage, Filter, Progress};
use crate::trace::Trace;
use crate::units::{self, ParseError};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    /// Stands for a trace that could not be read.
    Readable,
    PeakAllocated,
    PeakReserved,
    Leaked,
    Growth,
    FailedAllocations,
    AllocatedRegression,
    ReservedRegression,
}

/// From the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The gate does not apply here. One that applies nowhere is unknown.
    Skipped,
    Passed,
    Unknown,
    Failed,
}

/// One gate on one pool of one trace. Failed allocations are a count, and the rest are bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub gate: Gate,
    pub outcome: Outcome,
    pub path: Option<String>,
    pub pool: Option<String>,
    pub value: Option<u64>,
    pub limit: Option<u64>,
    pub detail: Option<String>,
}

impl Finding {
    pub fn unknown(gate: Gate, path: Option<String>, detail: String) -> Finding {
        let (outcome, detail) = (Outcome::Unknown, Some(detail));
        Finding { gate, outcome, path, pool: None, value: None, limit: None, detail }
    }
}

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
    pub leaked_bytes: Option<u64>,
    /// What a lasting slope may add over the whole run.
    pub growth_bytes: Option<u64>,
    pub failed_allocations: Option<u64>,
    pub baseline: Option<(Baseline, Tolerance)>,
}

impl Limits {
    /// The gates that were asked for.
    pub fn gates(&self) -> Vec<Gate> {
        let gates = [
            (Gate::PeakAllocated, self.peak_allocated_bytes.is_some()),
            (Gate::PeakReserved, self.peak_reserved_bytes.is_some()),
            (Gate::Leaked, self.leaked_bytes.is_some()),
            (Gate::Growth, self.growth_bytes.is_some()),
            (Gate::FailedAllocations, self.failed_allocations.is_some()),
            (Gate::AllocatedRegression, self.baseline.is_some()),
        ];
        gates.into_iter().filter(|gate| gate.1).map(|gate| gate.0).collect()
    }

    /// Every gate on every selected pool of a trace.
    pub fn check(&self, trace: &Trace, filter: &Filter) -> Vec<Finding> {
        let request =
            summary::Request { filter: filter.clone(), brief: true, ..Default::default() };
        let summary = TraceSummary::of(trace, &request, &Progress::default());
        let mut findings = Vec::new();
        let declared = trace.meta().pools.iter().filter(|pool| filter.matches_pool(pool.id));
        for (declared, pool) in declared.zip(&summary.pools) {
            if is_prelude(declared) && filter.pool().is_none() {
                continue;
            }
            let mut own = self.check_pool(trace, filter, pool);
            own.extend(
                self.growth_bytes.map(|limit| growth(trace, Some(declared.id), filter, limit)),
            );
            own.iter_mut().for_each(|finding| finding.pool = Some(pool.name.clone()));
            findings.extend(own);
        }
        if trace.meta().pools.is_empty() {
            findings.extend(self.growth_bytes.map(|limit| growth(trace, None, filter, limit)));
        }
        if let Some(limit) = self.failed_allocations.filter(|_| summary.outcome.oom_killed) {
            let detail = Some("the kernel's OOM killer ended the process".to_owned());
            let killed = measured(Gate::FailedAllocations, None, limit);
            findings.push(Finding { outcome: Outcome::Failed, detail, ..killed });
        }
        let doubt = doubt(trace, filter, &summary);
        // A trace that lost all its events has no pools, and must not pass for that.
        if findings.is_empty() && doubt.is_some() && filter.pool().is_none() {
            findings.push(Finding::unknown(Gate::Readable, None, String::new()));
        }
        for finding in &mut findings {
            finding.path = Some(summary.path.clone());
            if doubt.is_some() && finding.outcome != Outcome::Failed {
                (finding.outcome, finding.detail) = (Outcome::Unknown, doubt.clone());
            }
        }
        findings
    }

    fn check_pool(&self, trace: &Trace, filter: &Filter, pool: &PoolReport) -> Vec<Finding> {
        let is_whole = filter.takes_any_place() && filter.takes_any_kind_and_size();
        let (allocated, reserved) = (pool.peak_allocated_bytes, pool.peak_reserved_bytes);
        if allocated.is_none() || allocated == Some(0) && pool.ooms == 0 && reserved.is_none() {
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
        let was = baseline.pool(&pool.name).unwrap_or_default();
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
    let own = trace.meta().pools.iter().find(|own| own.name == pool.name);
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

fn measured(gate: Gate, value: Option<u64>, limit: u64) -> Finding {
    let (outcome, detail) = match value {
        Some(value) if value > limit => (Outcome::Failed, None),
        Some(_) => (Outcome::Passed, None),
        None => (Outcome::Unknown, Some("the pool does not record this".to_owned())),
    };
    Finding { gate, outcome, path: None, pool: None, value, limit: Some(limit), detail }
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

/// The growth of a pool's live bytes, or without a pool that of the trace's series or samples.
fn growth(trace: &Trace, pool: Option<PoolId>, filter: &Filter, limit: u64) -> Finding {
    let series = match pool {
        Some(pool) => Series::of_pool(trace, pool, &By::Auto, filter, &Progress::default()).ok(),
        None => Series::imported(trace, filter, None)
            .or_else(|| Series::of_samples(trace, None, &By::Auto, filter).ok()),
    };
    let settings = trend::Settings { sites: 0, ..Default::default() };
    let trend = Trend::of(trace, series.unwrap_or_default(), &settings);
    let finding =
        Finding { detail: Some(trend.reason.clone()), ..measured(Gate::Growth, None, limit) };
    let Some(shape) = &trend.shape else { return Finding { outcome: Outcome::Skipped, ..finding } };
    let rise = |slope: f64| (slope * trend.series.rows.len() as f64).ceil() as u64;
    let (outcome, value) = match shape.course {
        Course::Growing if rise(shape.slope) > limit => (Outcome::Failed, rise(shape.slope)),
        Course::Unclear if rise(shape.slope_high) > limit => (Outcome::Unknown, rise(shape.slope)),
        Course::Growing | Course::Unclear => (Outcome::Passed, rise(shape.slope)),
        Course::Level | Course::LevelledOff => (Outcome::Passed, 0),
    };
    if outcome == Outcome::Passed && trend.may_leak_small_objects() {
        let detail = "RSS keeps growing where Python keeps its small objects; record with PYTHONMALLOC=malloc";
        return Finding { outcome: Outcome::Unknown, detail: Some(detail.to_owned()), ..finding };
    }
    Finding { outcome, value: Some(value), ..finding }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Check {
    pub passed: bool,
    /// By gate; within a gate, the worst first.
    pub checks: Vec<Finding>,
}

impl Check {
    /// The verdict on all the traces' findings.
    pub fn of(limits: &Limits, mut checks: Vec<Finding>) -> Check {
        for gate in limits.gates() {
            if !checks.iter().any(|found| found.gate == gate && found.outcome != Outcome::Skipped) {
                let skipped = checks.iter().find(|found| found.gate == gate);
                let why = skipped.and_then(|found| found.detail.clone());
                let why =
                    why.unwrap_or_else(|| "no pool has any of the selected events".to_owned());
                checks.retain(|found| found.gate != gate);
                checks.push(Finding::unknown(gate, None, why));
            }
        }
        checks.sort_by_key(|found| (found.gate, std::cmp::Reverse((found.outcome, found.value))));
        Check { passed: checks.iter().all(|found| found.outcome <= Outcome::Passed), checks }
    }
}
