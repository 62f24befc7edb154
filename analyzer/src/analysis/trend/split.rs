//! Where a pool's growth went: into live data, idle memory in the allocator, or memory outside it.

use serde::Serialize;

use super::metrics::mean;
use super::series::{Row, Series};
use super::shape::{Course, Shape, warm_up_points};

/// Gradual growth of less than this share of the footprint is the allocator settling.
const LEAST_GRADUAL_SHARE: f64 = 0.05;
/// Idle growth of this share of what the allocator holds counts, whatever its shape.
const LARGE_SHARE: f64 = 0.25;
/// How many times the later live bytes a burst, and what it left reserved, must be.
const BURST_FACTOR: u64 = 4;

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

/// The two stretches that are compared.
pub fn early_and_late(rows: &[Row]) -> (&[Row], &[Row]) {
    let (skipped, reach) = (warm_up_points(rows.len()), rows.len().div_ceil(10));
    (&rows[skipped..skipped + reach], &rows[rows.len() - reach..])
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
                Some(row.system_bytes? as f64 - row.reserved_bytes.unwrap_or(row.peak_bytes) as f64)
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
    #[serde(skip)]
    pub(super) shape: Shape,
}

impl Footprint {
    /// The one that grew most, if any did.
    pub fn grown(series: &Series) -> Option<Footprint> {
        let reserved = Footprint::of(series, "reserved", |row| row.reserved_bytes);
        let system = series.system.and_then(|name| Footprint::of(series, name, |r| r.system_bytes));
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
        let shape = Shape::of(&values)?.stretched(rows.len() as f64 / values.len() as f64);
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
            shape,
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
        let shape =
            Shape::of(&rows.iter().filter_map(|row| row.reserved_bytes).collect::<Vec<_>>())?;
        let growth_bytes = held_bytes - live_bytes;
        Some(Footprint {
            measure: "reserved",
            growth_bytes,
            still_growing: false,
            left_by_burst: true,
            shape,
        })
    }
}
