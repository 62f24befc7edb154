//! A [`Comparison`] as text, and as a chart.

mod chart;
pub mod heap;

pub use chart::chart;

use super::text::{Table, paragraph};
use crate::replay::{Comparison, Fidelity, Trial, Trust};
use crate::units::{MIB, count, counted, percent, size};

/// The fidelity in a sentence, and what lowers the trust in a list.
pub(super) fn trust(fidelity: &Fidelity) -> String {
    let Fidelity { matched, allocations, .. } = *fidelity;
    let measured = match fidelity.share() {
        None => "not measured".to_owned(),
        Some(share) => format!(
            "{} of {} placed as recorded ({}), by the rules of PyTorch {}",
            count(matched),
            counted(allocations, "allocation"),
            // Rounding must not make a near miss look perfect.
            percent((share * 1000.0).floor() / 1000.0),
            fidelity.tie_break_versions,
        ),
    };
    paragraph("Fidelity  ", &measured) + &trust_lines(fidelity.trust, &fidelity.caveats)
}

pub(super) fn trust_in_words(trust: Trust) -> &'static str {
    match trust {
        Trust::High => "high",
        Trust::Fair => "fair: large differences are real, small ones may not be",
        Trust::Low => "low: take the replay as a rough guide only",
    }
}

fn trust_lines(trust: Trust, caveats: &[String]) -> String {
    let caveats = caveats.iter().map(|caveat| paragraph("          - ", caveat));
    paragraph("Trust     ", trust_in_words(trust)) + &caveats.collect::<String>()
}

pub fn text(comparison: &Comparison) -> String {
    let Comparison { baseline, relaid_baseline, results, capacity_bytes, .. } = comparison;
    let mut recorded = format!(
        "{}, settings {}, peak reserved {}",
        comparison.pool,
        comparison.recorded_conf,
        comparison.recorded_peak_reserved_bytes.map_or("unknown".to_owned(), mebibytes)
    );
    if comparison.recorded_failures > 0 {
        recorded += &format!(", {}", counted(comparison.recorded_failures, "failed request"));
    }
    let capacity = capacity_bytes.map_or("no limit (--capacity sets one)".to_owned(), mebibytes);
    let demand = mebibytes(comparison.peak_demand_bytes);
    let mut out = paragraph("Recorded  ", &recorded);
    out += &paragraph("Capacity  ", &format!("{capacity}; the live requests alone need {demand}"));
    out += &trust(&comparison.fidelity);

    let mut table = Table::new([
        "Fits",
        ">Peak reserved",
        ">Smallest capacity",
        ">Driver calls",
        ">Flushes",
        "Settings",
    ]);
    let unlisted = Some(baseline).filter(|_| !results.iter().any(|trial| trial.is_recorded));
    for trial in results.iter().chain(unlisted).chain(relaid_baseline) {
        let role = match (trial.is_recorded, trial.relaid) {
            (true, true) => " (recorded, re-laid)",
            (true, false) => " (recorded)",
            (false, _) => "",
        };
        table.row([
            capacity_bytes.map_or_else(String::new, |_| fits(trial, comparison.recorded_failures)),
            mebibytes(trial.peak_reserved_bytes),
            trial.smallest_capacity_bytes.map_or_else(String::new, mebibytes),
            count(trial.driver_calls),
            capacity_bytes.map_or_else(String::new, |_| count(trial.cache_flushes)),
            format!("{}{role}", trial.conf),
        ]);
    }
    out += &format!("\n{}", table.without_empty_columns());
    out.extend(conclusion(comparison).map(|text| format!("\n{}", paragraph("", &text))));
    out
}

/// Settings differ by a percent or two, which three digits of GiB would hide.
pub(super) fn mebibytes(bytes: u64) -> String {
    match bytes {
        ..MIB => size(bytes),
        _ => format!("{} MiB", count(bytes.saturating_add(MIB / 2) / MIB)),
    }
}

fn fits(trial: &Trial, recorded_failures: u64) -> String {
    match trial.stopped_at_seq {
        _ if trial.fits => "yes".to_owned(),
        Some(seq) => format!("no (event {})", count(seq)),
        None if recorded_failures > 1 => {
            format!("no (serves {} of {})", count(trial.failures_served), count(recorded_failures))
        }
        None => "no".to_owned(),
    }
}

fn conclusion(comparison: &Comparison) -> Option<String> {
    let Comparison { results, peak_demand_bytes, .. } = comparison;
    let capacity_bytes = comparison.capacity_bytes?;
    let control_fits = comparison.relaid_baseline.as_ref().is_some_and(|trial| trial.fits);
    if *peak_demand_bytes > capacity_bytes {
        let over = size(peak_demand_bytes - capacity_bytes);
        Some(format!("No setting can fit: the live requests alone exceed the capacity by {over}."))
    } else if control_fits && !comparison.baseline.fits {
        let text = "Once re-laid, the recorded settings fit too, so a fit here says little about \
                    a setting. Record the history from the start of the job to tell them apart.";
        Some(text.to_owned())
    } else if comparison.recorded_failures > 0 && results.iter().any(|trial| trial.fits) {
        let text = "A setting fits if it gets past the failed request. The trace cannot show what \
                    the job would have asked for after that.";
        Some(text.to_owned())
    } else {
        None
    }
}
