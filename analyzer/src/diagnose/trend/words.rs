//! A verdict as a sentence, and slopes and points in the reader's own units.

use super::series::{Row, Series, Subject};
use super::shape::{Course, LEAST_POINTS};
use super::site_course::Evidence;
use super::{Trend, Verdict};
use crate::analysis::process::Part;
use crate::units::{self, counted, duration, size};

/// A run that lasts longer than this has its rates given by the hour.
const LONG_RUN_US: f64 = 6.0 * 3600e6;

/// A slope in bytes, which may be less than one.
pub fn rate(bytes: f64) -> String {
    if bytes.abs() < 10.0 && bytes != 0.0 {
        let digits = format!("{:+.2}", bytes);
        return format!("{} B", if digits.ends_with("0.00") { "0" } else { &digits });
    }
    units::size_change(bytes.round() as i128)
}

impl Series {
    /// A slope in words, such as `23 MiB a minute`. A window is our own unit, so it is never used.
    pub fn pace(&self, slope: f64) -> String {
        let points = self.rows.len() as f64;
        let (bytes, unit) = match (self.point, self.point_us()) {
            ("step" | "repeat", _) | ("sample" | "row", None) => {
                (slope, format!("a {}", self.point))
            }
            (_, Some(us)) if us * points > LONG_RUN_US => (slope * 3600e6 / us, "an hour".into()),
            (_, Some(us)) => (slope * 60e6 / us, "a minute".into()),
            (_, None) => (slope * points, "over the run".into()),
        };
        format!("{} {unit}", rate(bytes).trim_start_matches('+'))
    }

    /// What the series is of, such as `pool heap` or `GPU 2`.
    pub fn subject_name(&self) -> String {
        match (self.subject, &self.pool) {
            (Subject::Process { .. }, _) => "the resident memory".to_owned(),
            _ if self.description.is_mappings() && self.pool.is_some() => "the mappings".to_owned(),
            (_, Some(pool)) => format!("pool {pool}"),
            (_, None) => self.name.clone(),
        }
    }

    /// Where a point lies, such as `step 30` or `4.20 s`.
    pub fn place(&self, row: &Row) -> String {
        match (self.point, row.time_us) {
            ("window" | "sample", Some(time_us))
                if self.point == "sample" || self.point_us().is_some() || self.is_process() =>
            {
                duration(time_us)
            }
            ("window", _) => format!("event {}", units::count(row.level.peak.next_seq)),
            (point, _) => format!("{point} {}", row.label),
        }
    }

    /// The whole series in words, such as `300 steps` or `12.0 s`.
    pub fn extent(&self) -> String {
        self.span(self.rows.len())
    }

    /// The same for some of its points.
    pub fn span(&self, points: usize) -> String {
        match (self.point, self.point_us()) {
            ("window", Some(point_us)) => duration((point_us * points as f64) as u64),
            ("window", None) if points >= self.rows.len() => "the run".to_owned(),
            ("window", None) => {
                format!("{} of the run", units::percent(points as f64 / self.rows.len() as f64))
            }
            (point, _) => counted(points as u64, point),
        }
    }
}

/// The default rule's verdict, in a sentence or two.
pub(super) fn reason(trend: &Trend) -> String {
    let series = &trend.series;
    let (it, is) = match series.subject {
        Subject::Pool if series.description.is_mappings() => ("Mappings", "are"),
        Subject::Pool => ("Live bytes", "are"),
        Subject::Process { .. } => ("Resident memory", "is"),
        Subject::Member => (series.name.as_str(), "is"),
        Subject::Bare => ("The series", "is"),
    };
    if let Some(slope) = trend.growth_slope {
        let is_estimate = trend.shape.as_ref().is_none_or(|shape| shape.slope != slope)
            && trend.rows.first().is_some_and(|row| row.site.error_bytes.is_some());
        let pace = format!("{}{}", if is_estimate { "about " } else { "" }, series.pace(slope));
        return match trend.rows.first().filter(|row| row.is_growing()) {
            Some(leak) if leak.slope > 0.6 * slope => {
                format!("{it} {is} still growing, by {pace}, at {}.", leak.site.full_name())
            }
            _ if trend.growth_in_floors => {
                format!("{it} {is} still growing, by {pace}, in the troughs between the peaks.")
            }
            _ => format!("{it} {is} still growing, by {pace}."),
        };
    }
    if let Some(row) = trend.site_that_takes_over() {
        return format!(
            "{it} {is} not growing, but {} gained {} and frees none of its old blocks. Other sites \
             shrank meanwhile, which can hide a leak.",
            row.site.full_name(),
            size(row.site.bytes)
        );
    }
    if let Some(filling) = &trend.filling {
        return format!(
            "RSS grew by {} after warm-up{}. The program is filling blocks that it had already \
             allocated, at {}.",
            size(filling.growth_bytes),
            if filling.still_growing { " and is still growing" } else { ", and then stopped" },
            filling.site
        );
    }
    if let Some(footprint) = trend.footprint.as_ref().filter(|_| series.is_process()) {
        let bytes = size(footprint.growth_bytes);
        let goes_on = if footprint.still_growing { " and is still growing" } else { "" };
        return match footprint.part {
            _ if footprint.at_peak => format!(
                "RSS peaked at {}, and {bytes} of that was idle heap: freed, but kept by the allocator.",
                size(series.peak_rss_bytes.unwrap_or(0).max(trend.metrics.highest_bytes))
            ),
            Some(Part::Idle) => format!("Idle heap grew by {bytes} after warm-up{goes_on}."),
            _ => format!(
                "Resident memory that no pool explains grew by {bytes} after warm-up{goes_on}."
            ),
        };
    }
    let Some(shape) = &trend.shape else {
        let needed = trend.least_points();
        if let Some(bytes) = trend.brief_rise_bytes() {
            let (bytes, extent) = (size(bytes), series.extent());
            if series.is_process() {
                return format!(
                    "RSS rose by {bytes} outside the recorded pools, and the run is too short to say whether that lasts."
                );
            }
            return format!("{it} rose by {bytes} in only {extent}, and a verdict takes {needed}.");
        }
        return match series.point {
            _ if series.is_process() => format!(
                "RSS has too few samples ({}) for a verdict, which takes {needed}.",
                series.sampled_points()
            ),
            "window" => format!("The run is too short for a verdict, which takes {needed} points."),
            point => format!(
                "Only {}: a verdict takes {needed}.",
                counted(series.rows.len() as u64, point)
            ),
        };
    };
    let cache =
        trend.rows.iter().filter(|row| row.evidence.is_bounded()).max_by_key(|row| row.site.bytes);
    let settled = shape.settled_at.and_then(|at| series.rows.get(at));
    let settled = settled.map_or(String::new(), |row| format!(" at about {}", series.place(row)));
    let sentence = match (shape.course, &trend.footprint, cache) {
        (Course::Growing, _, Some(cache)) | (Course::Unclear, None, Some(cache)) => format!(
            "{it} rose until late in the run, but no leak was found: {} {}.",
            cache.site.full_name(),
            match cache.evidence {
                Evidence::TurnsOver => "frees its old blocks, as a cache does while it fills",
                Evidence::Replaces => "keeps new blocks, which may only replace older ones",
                Evidence::Slowing => "grows ever more slowly, as a cache does while it fills",
                _ => "grew, and then stopped",
            }
        ),
        (_, Some(footprint), _) if footprint.left_by_burst => format!(
            "The footprint grew for a burst of live data, and {} of it stayed idle afterwards.",
            size(footprint.growth_bytes)
        ),
        (_, Some(footprint), _) => format!(
            "The footprint ({}) grew by {} after warm-up{}, while live bytes did not.",
            footprint.measure,
            size(footprint.growth_bytes),
            if footprint.still_growing { " and is still growing" } else { "" }
        ),
        (Course::Level, _, Some(cache)) if series.is_joined => format!(
            "RSS is not growing. The new blocks of {} most likely replace older ones, as in a full cache.",
            cache.site.full_name()
        ),
        _ if trend.is_negligible => {
            format!("{it} {is} not growing by more than {}.", series.pace(shape.slope_high))
        }
        (Course::Level | Course::LevelledOff, _, Some(cache))
            if cache.site.bytes > trend.metrics.highest_bytes / 10 =>
        {
            format!(
                "{it} {is} no longer growing. What rose earlier was {}, which then levelled off.",
                cache.site.full_name()
            )
        }
        (Course::LevelledOff, ..) => {
            format!("{it} grew well past warm-up, then levelled off{settled}.")
        }
        (Course::Level, ..) => format!("{it} {is} not growing."),
        (Course::Growing, ..) if series.is_process() => {
            format!("{it} {is} still rising, but no call site was found to keep more and more.")
        }
        _ => format!("{it} may be growing, but the run is too short to tell."),
    };
    match unjudged_outside(trend).filter(|_| trend.default_verdict == Verdict::StablePlateau) {
        Some(caveat) => format!("{sentence} {caveat}"),
        None => sentence,
    }
}

/// Says so if a pool's series has too few samples to judge the memory outside the pool.
pub(super) fn unjudged_outside(trend: &Trend) -> Option<String> {
    let series = &trend.series;
    let samples = series.sampled_points();
    if series.subject != Subject::Pool || samples >= LEAST_POINTS {
        return None;
    }
    let measure = if series.description.is_on_device() { "Device memory" } else { "RSS" };
    Some(format!(
        "{measure} has too few samples ({samples}) to say whether memory grows outside this pool."
    ))
}
