//! What one gate found on one pool of one trace.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    /// Stands for a trace that could not be read.
    Readable,
    PeakAllocated,
    PeakReserved,
    PeakRss,
    Leaked,
    Growth,
    FailedAllocations,
    AllocatedRegression,
    ReservedRegression,
}

/// From the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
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
    pub outcome: Ruling,
    pub path: Option<String>,
    pub pool: Option<String>,
    pub value: Option<u64>,
    pub limit: Option<u64>,
    pub detail: Option<String>,
}

impl Finding {
    pub fn unknown(gate: Gate, path: Option<String>, detail: String) -> Finding {
        let (outcome, detail) = (Ruling::Unknown, Some(detail));
        Finding { gate, outcome, path, pool: None, value: None, limit: None, detail }
    }
}

pub(super) fn measured(gate: Gate, value: Option<u64>, limit: u64) -> Finding {
    let (outcome, detail) = match value {
        Some(value) if value > limit => (Ruling::Failed, None),
        Some(_) => (Ruling::Passed, None),
        None => (Ruling::Unknown, Some("the pool does not record this".to_owned())),
    };
    Finding { gate, outcome, path: None, pool: None, value, limit: Some(limit), detail }
}
