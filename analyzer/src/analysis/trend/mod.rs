//! Leak, retention or plateau: a verdict on a series of peaks, and the figures behind it.

mod advice;
mod grown;
mod levels;
mod metrics;
mod series;
mod shape;
mod split;
mod stretches;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::{Serialize, Serializer};

pub use advice::rate;
pub use metrics::{Metrics, rolling_means};
pub use series::{Measure, Row, Series};
pub use shape::{Course, Shape, Step};
pub use split::{Footprint, Split};
pub use stretches::By;

use super::sites::Site;
use crate::analysis::reach::is_prelude;
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use crate::units;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    InsufficientEvidence,
    MonotonicGrowth,
    PossibleAllocatorRetention,
    StablePlateau,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Verdict::InsufficientEvidence => "INSUFFICIENT_EVIDENCE",
            Verdict::MonotonicGrowth => "MONOTONIC_GROWTH",
            Verdict::PossibleAllocatorRetention => "POSSIBLE_ALLOCATOR_RETENTION",
            Verdict::StablePlateau => "STABLE_PLATEAU",
        })
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    /// Weighs a lasting slope against warm-up, cycles, steps and the series' own noise
    #[default]
    Default,
    /// The fixed MiB thresholds that older scripts use
    Thresholds,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settings {
    pub rule: Rule,
    /// The points in the metrics' first and last window, and in the rolling mean.
    pub window: usize,
    /// Overrides the limit that the input states.
    pub limit_bytes: Option<u64>,
    /// How many grown call sites to name.
    pub sites: usize,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { rule: Rule::Default, window: 30, limit_bytes: None, sites: 5 }
    }
}

/// How far off the memory limit is. What is left is `None` unless something is still growing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Limit {
    pub limit_bytes: u64,
    /// The highest footprint in the last tenth of the run.
    pub used_bytes: u64,
    pub points_left: Option<u64>,
    /// At the two ends of the slope's interval. The latest is `None` if the slope may be zero.
    pub earliest_points_left: Option<u64>,
    pub latest_points_left: Option<u64>,
    pub time_left_us: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Trend {
    pub verdict: Verdict,
    pub rule: Rule,
    /// The verdict in a sentence.
    pub reason: String,
    pub default_verdict: Verdict,
    pub metrics: Metrics,
    /// Of the peaks, or of the floors where only those grow. `None` if there are too few points.
    pub shape: Option<Shape>,
    /// The growth shows in the troughs between the peaks, which `shape` then describes.
    pub growth_in_floors: bool,
    pub footprint: Option<Footprint>,
    pub split: Option<Split>,
    pub limit: Option<Limit>,
    /// Their bytes and blocks are their growth, largest first. Empty on a plateau.
    pub sites: Vec<Site>,
    /// The names of the trace's other pools whose live bytes grow, if they were judged.
    pub other_growing_pools: Vec<String>,
    pub advice: Vec<String>,
    /// What limits the report, as sentences.
    pub remarks: Vec<String>,
    pub series: Series,
}

impl Trend {
    /// Judges a series of `trace`, which has at least one row.
    pub fn of(trace: &Trace, mut series: Series, settings: &Settings) -> Trend {
        let peaks = series.peaks();
        let metrics = Metrics::of(&peaks, settings.window);
        let judge = |bytes: &[u64]| Shape::of(bytes).filter(|_| bytes.len() >= settings.window);
        let is_growing = |shape: &Shape| shape.course == Course::Growing;
        let shape = judge(&peaks);
        // Peaks that vary with each step's work can hide a leak that the troughs show plainly.
        let floors: Option<Vec<u64>> = series.rows.iter().map(|row| row.floor_bytes).collect();
        // Being a second chance to err, they must show it beyond doubt.
        let floors = floors.and_then(|floors| judge(&floors));
        let floors = floors.filter(|shape| is_growing(shape) && shape.slope_low > 0.0);
        let floors_grow = floors.is_some();
        let growth_in_floors = floors_grow && !shape.as_ref().is_some_and(is_growing);
        let shape = if growth_in_floors { floors } else { shape };
        let footprint = shape.as_ref().and_then(|_| Footprint::grown(&series));

        let default_verdict = match shape.as_ref().map(|shape| shape.course) {
            Some(Course::Growing) => Verdict::MonotonicGrowth,
            Some(_) if footprint.is_some() => Verdict::PossibleAllocatorRetention,
            Some(Course::LevelledOff) if series.pool.is_none() => {
                Verdict::PossibleAllocatorRetention
            }
            Some(Course::Level | Course::LevelledOff) => Verdict::StablePlateau,
            Some(Course::Unclear) | None => Verdict::InsufficientEvidence,
        };
        let growing =
            shape.iter().chain(footprint.iter().map(|f| &f.shape)).filter(|s| is_growing(s));
        let fastest = growing.max_by(|a, b| a.slope.total_cmp(&b.slope));
        let limit_bytes = settings.limit_bytes.or(series.limit_bytes);
        // Its limit is behind it, and may be one that the trace does not hold.
        let fastest = fastest.filter(|_| !series.ran_out || settings.limit_bytes.is_some());
        let limit = limit_bytes
            .map(|limit_bytes| Limit::of(limit_bytes, &series, fastest, footprint.is_none()));

        let mut remarks = std::mem::take(&mut series.remarks);
        let gaps = trace.meta().gaps.len() + trace.damage().len();
        if gaps > 0 {
            let gaps = units::counted(gaps as u64, "gap");
            remarks.push(format!("the record has {gaps}, where peaks may have been missed"));
        }
        let grew = default_verdict == Verdict::MonotonicGrowth || footprint.is_some();
        let wanted = if grew { settings.sites } else { 0 };
        let sites = grown::sites(trace, &series, floors_grow, wanted, &mut remarks);
        let mut trend = Trend {
            verdict: default_verdict,
            rule: settings.rule,
            reason: String::new(),
            default_verdict,
            split: shape.as_ref().and_then(|_| Split::of(&series)),
            metrics,
            shape,
            growth_in_floors,
            footprint,
            limit,
            sites,
            other_growing_pools: Vec::new(),
            advice: Vec::new(),
            remarks,
            series,
        };
        (trend.verdict, trend.reason) = match (settings.rule, trend.metrics.threshold_verdict()) {
            (Rule::Default, _) => (default_verdict, trend.default_reason()),
            (Rule::Thresholds, (verdict, row)) => {
                (verdict, format!("The threshold rule holds for {row}."))
            }
        };
        trend.advice = advice::advise(&trend);
        trend
    }

    /// Names the other pools of `trace` that grow: the one that holds the most may not be the one
    /// that leaks.
    pub fn judge_other_pools(&mut self, trace: &Trace, by: &By, filter: &Filter, bar: &Progress) {
        let Some(judged) = &self.series.pool else { return };
        let settings = Settings { window: self.metrics.window, sites: 0, ..Settings::default() };
        let mut growing = Vec::new();
        for pool in trace.meta().pools.iter().filter(|p| p.name != *judged && !is_prelude(p)) {
            let Ok(series) = Series::of_pool(trace, pool.id, by, filter, bar) else { continue };
            let other = Trend::of(trace, series, &settings);
            if other.verdict == Verdict::MonotonicGrowth {
                self.other_growing_pools.push(pool.name.clone());
                growing.extend(advice::other_pool(&other));
            }
        }
        growing.extend(advice::advise(self));
        self.advice = growing;
    }

    /// True if RSS keeps growing, well beyond the live bytes of a heap that lacks Python's small
    /// objects.
    pub fn may_leak_small_objects(&self) -> bool {
        let grows = |footprint: &Footprint| footprint.measure == "RSS" && footprint.still_growing;
        self.series.hides_small_objects && self.footprint.as_ref().is_some_and(grows)
    }

    /// How many points the default rule needs.
    pub fn least_points(&self) -> usize {
        self.metrics.window.max(shape::LEAST_POINTS)
    }

    /// A slope in words. A window is our own unit, so it gives way to time where it can.
    fn pace(&self, slope: f64) -> String {
        let Series { point, stretch, .. } = &self.series;
        let (bytes, unit) = match (*point, self.series.point_us()) {
            ("window" | "sample", Some(point_us)) => (slope * 60e6 / point_us, "minute"),
            ("window", None) => (slope, stretch.as_deref().unwrap_or(point)),
            _ => (slope, *point),
        };
        format!("{} a {unit}", rate(bytes).trim_start_matches('+'))
    }

    fn default_reason(&self) -> String {
        let Series { point, rows, pool, .. } = &self.series;
        let Some(shape) = &self.shape else {
            let points = units::counted(rows.len() as u64, point);
            return format!("Only {points}: a verdict takes {}.", self.least_points());
        };
        let (it, is) = if pool.is_some() { ("Live bytes", "are") } else { ("The series", "is") };
        let settled = shape.settled_at.and_then(|at| rows.get(at));
        let settled =
            settled.map_or(String::new(), |row| format!(" at about {point} {}", row.label));
        match (shape.course, &self.footprint) {
            (Course::Growing, _) => format!(
                "{it} {is} still growing, by {}{}.",
                self.pace(shape.slope),
                if self.growth_in_floors { ", in the troughs between the peaks" } else { "" }
            ),
            (_, Some(footprint)) if footprint.left_by_burst => format!(
                "The footprint grew for a burst of live data, and {} of it stayed idle afterwards.",
                units::size(footprint.growth_bytes)
            ),
            (_, Some(footprint)) => format!(
                "The footprint ({}) grew by {} after warm-up{}, while live bytes did not.",
                footprint.measure,
                units::size(footprint.growth_bytes),
                if footprint.still_growing { " and is still growing" } else { "" }
            ),
            (Course::LevelledOff, _) => {
                format!("{it} grew well past warm-up, then levelled off{settled}.")
            }
            (Course::Level, _) => format!("{it} {is} not growing."),
            (Course::Unclear, _) => {
                format!("{it} may be growing, but the run is too short to tell.")
            }
        }
    }
}

impl Limit {
    fn of(limit_bytes: u64, series: &Series, growing: Option<&Shape>, can_use_idle: bool) -> Limit {
        let footprint =
            |row: &Row| row.system_bytes.max(row.reserved_bytes).max(Some(row.peak_bytes));
        let late = split::early_and_late(&series.rows).1;
        let used_bytes = late.iter().filter_map(footprint).max().unwrap_or(0);
        // Live data that grows takes the allocator's idle memory first.
        let idle = |row: &Row| row.reserved_bytes.unwrap_or(0).saturating_sub(row.peak_bytes);
        let idle_bytes = late.iter().map(idle).min().filter(|_| can_use_idle).unwrap_or(0);
        let room = limit_bytes.saturating_sub(used_bytes.saturating_sub(idle_bytes)) as f64;
        let left =
            |slope: fn(&Shape) -> f64| growing.map(slope).filter(|&s| s > 0.0).map(|s| room / s);
        let points_left = left(|shape| shape.slope);
        Limit {
            limit_bytes,
            used_bytes,
            points_left: points_left.map(|points| points as u64),
            earliest_points_left: left(|shape| shape.slope_high).map(|points| points as u64),
            latest_points_left: left(|shape| shape.slope_low).map(|points| points as u64),
            time_left_us: points_left.zip(series.point_us()).map(|(n, each)| (n * each) as u64),
        }
    }
}
