//! Where a pool's growth went: into live data, idle memory in the allocator, or memory outside it.

use serde::Serialize;

use super::metrics::mean;
use super::residence::{PartChange, change_of};
use super::series::{Row, Series, early_and_late};
use super::shape::{Course, Trajectory};
use crate::analysis::process::Part;

/// Gradual growth of less than this share of the footprint is the allocator settling.
pub(super) const LEAST_GRADUAL_SHARE: f64 = 0.05;
/// Idle growth of this share of what the allocator holds counts, whatever its shape.
const LARGE_SHARE: f64 = 0.25;
/// How many times the later live bytes a burst, and what it left reserved, must be.
const BURST_FACTOR: u64 = 4;
/// Less growth of RSS than this can be the recorder's tables of stacks, or code being paged in.
pub(super) const LEAST_RSS_BYTES: u64 = 2 << 20;

/// Changes from the first tenth of the run after warm-up to its last tenth.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Split {
    pub live_bytes: i64,
    /// Of reserved less live; `None` where the pool does not say what it has reserved.
    pub idle_bytes: Option<i64>,
    /// Of the system's figure less reserved, or less live where that is all that is known. `None`
    /// unless both tenths hold a sample.
    pub outside_bytes: Option<i64>,
}

/// A figure's late mean, and its change since the early one.
fn late_and_change(rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Option<(f64, f64)> {
    let mean_of = |rows: &[Row]| {
        let values: Vec<f64> = rows.iter().filter_map(&figure).collect();
        (!values.is_empty()).then(|| mean(&values))
    };
    let (early, late) = early_and_late(rows);
    let late = mean_of(late)?;
    Some((late, late - mean_of(early)?))
}

impl Split {
    /// The same from the parts of RSS.
    pub(super) fn of_parts(parts: &[PartChange]) -> Option<Split> {
        let change = |wanted: &[Part]| change_of(parts, wanted) as i64;
        (!parts.is_empty()).then(|| Split {
            live_bytes: change(&[Part::Live]),
            idle_bytes: Some(change(&[Part::Idle])),
            outside_bytes: Some(change(&[
                Part::Mapped,
                Part::Files,
                Part::Stacks,
                Part::Unexplained,
            ])),
        })
    }

    /// `None` for a bare series.
    pub fn of(series: &Series) -> Option<Split> {
        series.pool.as_ref()?;
        let change = |figure: fn(&Row) -> Option<f64>| {
            late_and_change(&series.rows, figure).map(|(_, change)| change.round() as i64)
        };
        Some(Split {
            live_bytes: change(|row| Some(row.peak_bytes as f64))?,
            idle_bytes: change(|row| Some(row.reserved_bytes? as f64 - row.peak_bytes as f64)),
            outside_bytes: change(|row| {
                Some(
                    row.program_bytes()? as f64
                        - row.reserved_bytes.unwrap_or(row.peak_bytes) as f64,
                )
            }),
        })
    }
}

/// A footprint that grew by more than live bytes account for.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Footprint {
    /// `reserved`, or [`Series::system`].
    pub measure: &'static str,
    pub growth_bytes: u64,
    pub still_growing: bool,
    /// It grew with live data that has since gone. `growth_bytes` is then what stays idle.
    pub left_by_burst: bool,
    /// `growth_bytes` is what lay idle at the peak of RSS.
    pub at_peak: bool,
    /// The part of RSS that grew, where censuses tell.
    pub part: Option<Part>,
    /// The lowest slope that fits, the likeliest, and the highest.
    #[serde(skip)]
    pub(super) slopes: [f64; 3],
}

impl Footprint {
    /// What is left of it in resident memory, given how the `parts` of RSS changed and how much is
    /// idle at the end. Pages that were given back cost nothing, and the kernel can drop a file's.
    pub(super) fn resident(self, parts: &[PartChange], idle_bytes: u64) -> Option<Footprint> {
        let (part, bytes) = match self.measure {
            "reserved" if self.left_by_burst => (Part::Idle, idle_bytes as f64),
            "reserved" => (Part::Idle, change_of(parts, &[Part::Idle, Part::Live])),
            _ => {
                let own = [Part::Live, Part::Idle, Part::Mapped, Part::Stacks, Part::Unexplained];
                (parts.iter().find(|one| own.contains(&one.part))?.part, change_of(parts, &own))
            }
        };
        let share = (bytes / self.growth_bytes.max(1) as f64).min(1.0);
        let share = if share > 0.75 { 1.0 } else { share };
        (share >= 0.25).then(|| Footprint {
            growth_bytes: (self.growth_bytes as f64 * share) as u64,
            part: Some(part),
            slopes: self.slopes.map(|slope| slope * share),
            ..self
        })
    }

    /// The one that grew most, if any did.
    pub fn grown(series: &Series) -> Option<Footprint> {
        let reserved = Footprint::of(series, "reserved", |row| row.reserved_bytes);
        let system = series.system.and_then(|name| Footprint::of(series, name, Row::program_bytes));
        let system =
            system.filter(|own| own.measure != "RSS" || own.growth_bytes >= LEAST_RSS_BYTES);
        match (reserved, system) {
            (Some(own), Some(all)) if all.growth_bytes / 2 > own.growth_bytes => Some(all),
            (reserved, system) => {
                reserved.or(system).or_else(|| Footprint::left_by_burst(&series.rows))
            }
        }
    }

    fn of(
        series: &Series,
        measure: &'static str,
        figure: fn(&Row) -> Option<u64>,
    ) -> Option<Footprint> {
        let rows = &series.rows;
        let (size, growth) = late_and_change(rows, |row| Some(figure(row)? as f64))?;
        let (_, excess) =
            late_and_change(rows, |row| Some(figure(row)? as f64 - row.peak_bytes as f64))?;
        if growth <= LEAST_GRADUAL_SHARE * size || excess < growth / 2.0 {
            return None;
        }
        // Samples may be rarer than rows.
        let values: Vec<u64> = rows.iter().filter_map(figure).collect();
        let shape = Trajectory::of(&values)?.stretched(rows.len() as f64 / values.len() as f64);
        let lasts = early_and_late(rows)
            .1
            .iter()
            .filter_map(figure)
            .all(|bytes| bytes as f64 > size - growth / 2.0);
        let is_large = measure == "reserved" && lasts && excess.min(growth) >= LARGE_SHARE * size;
        let still_growing = shape.course == Course::Growing;
        let growth_bytes = growth as u64;
        (still_growing || shape.course == Course::LevelledOff || is_large).then_some(Footprint {
            measure,
            growth_bytes,
            still_growing,
            left_by_burst: false,
            at_peak: false,
            part: None,
            slopes: shape.slopes(),
        })
    }

    /// A reserved total that grew for a burst of live data, however early, and outlasted it.
    fn left_by_burst(rows: &[Row]) -> Option<Footprint> {
        let late = early_and_late(rows).1;
        let live_bytes = late.iter().map(|row| row.peak_bytes).max()?;
        let held_bytes = late.iter().map(|row| row.reserved_bytes).min()??;
        let burst_bytes = rows.iter().map(|row| row.peak_bytes).max()?;
        // A heap far larger than the burst would have been there without it.
        if held_bytes.min(burst_bytes) / BURST_FACTOR <= live_bytes || held_bytes / 2 > burst_bytes
        {
            return None;
        }
        let growth_bytes = held_bytes - live_bytes;
        Some(Footprint {
            measure: "reserved",
            growth_bytes,
            still_growing: false,
            left_by_burst: true,
            at_peak: false,
            part: None,
            slopes: [0.0; 3],
        })
    }
}
