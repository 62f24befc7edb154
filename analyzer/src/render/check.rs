//! The gates' findings as text.

use super::text::Table;
use crate::diagnose::check::{Check, Finding, Gate, Ruling};
use crate::units;

/// Of the findings that break one gate, this many are listed.
const MOST_ROWS: usize = 20;

/// Each gate shows its violations, or else the one finding that came nearest to the limit.
pub fn report(check: &Check) -> String {
    let mut table = Table::new(["Result", "Gate", ">Value", ">Limit", "Pool", "Trace", "Detail"]);
    let (mut broken, mut gates) = (0, 0);
    for findings in check.checks.chunk_by(|a, b| a.gate == b.gate) {
        let bad = findings.iter().filter(|found| found.outcome > Ruling::Passed).count();
        findings.iter().take(bad.clamp(1, MOST_ROWS)).for_each(|found| table.row(row(found)));
        if bad > MOST_ROWS {
            table.row(["", &format!("and {} more", units::count((bad - MOST_ROWS) as u64))]);
        }
        (broken, gates) = (broken + u64::from(bad > 0), gates + 1);
    }
    let gates = units::counted(gates, "gate");
    let verdict = match check.passed {
        true => format!("Passed {gates}."),
        false => format!("FAILED: {broken} of {gates} did not pass."),
    };
    format!("{}\n{verdict}\n", table.without_empty_columns())
}

fn row(found: &Finding) -> [String; 7] {
    let result = match found.outcome {
        Ruling::Skipped => "skipped",
        Ruling::Passed => "ok",
        Ruling::Unknown => "UNKNOWN",
        Ruling::Failed => "FAIL",
    };
    let gate = match found.gate {
        Gate::Readable => "readable",
        Gate::PeakAllocated => "peak allocated",
        Gate::PeakReserved => "peak reserved",
        Gate::PeakRss => "peak RSS",
        Gate::Leaked => "leaked",
        Gate::Growth => "growth",
        Gate::FailedAllocations => "failed allocations",
        Gate::AllocatedRegression => "allocated against baseline",
        Gate::ReservedRegression => "reserved against baseline",
    };
    let show = if found.gate == Gate::FailedAllocations { units::count } else { units::size };
    let [mut value, mut limit] =
        [found.value, found.limit].map(|v| v.map(show).unwrap_or_default());
    // Rounding must not make a violation look like a tie.
    if value == limit && found.value != found.limit {
        let exact = |bytes: Option<u64>| format!("{} B", units::count(bytes.unwrap_or(0)));
        (value, limit) = (exact(found.value), exact(found.limit));
    }
    let [pool, path, detail] =
        [&found.pool, &found.path, &found.detail].map(|t| t.clone().unwrap_or_default());
    [result.to_owned(), gate.to_owned(), value, limit, pool, path, detail]
}
