//! Leak, retention or plateau: a verdict on a series of peaks, and the figures behind it.

mod advice;
mod idle;
mod instants;
mod joined;
mod levels;
mod limit;
mod lives;
mod metrics;
mod of_log;
mod of_pool;
mod of_samples;
mod process;
mod residence;
mod rounding;
mod series;
mod shape;
mod site_course;
mod site_trends;
mod split;
mod stretches;
mod survey;
#[cfg(test)]
mod tests;
mod unseen;
mod words;

use std::fmt;

use serde::{Serialize, Serializer};

pub use advice::PYTHON_ARENAS;
pub use instants::Instant;
pub use limit::Limit;
pub use metrics::{Metrics, rolling_means};
pub(super) use of_pool::hides_small_objects;
pub use of_samples::Measure;
pub use residence::{Filling, PartChange};
use residence::{Residence, change_of};
pub use series::{Row, Series, Subject};
pub use shape::{Course, Step, Trajectory};
pub use site_course::{Evidence, SiteCourse};
pub use site_trends::SiteTrend;
use site_trends::SiteTrends;
pub use split::{Footprint, Split};
pub use stretches::By;
pub use survey::{Other, Survey, nothing_selected};
pub use words::rate;

use crate::analysis::blocks::heap::HeapPages;
use crate::analysis::process::Part;
use crate::trace::Trace;
use crate::units;

const SMALL_BLOCK_BYTES: u64 = 4096;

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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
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

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Trend {
    /// The trace that was judged.
    pub path: String,
    /// Its process in a few words, if that is not the one that a command would choose.
    #[serde(skip)]
    pub process: Option<String>,
    pub verdict: Verdict,
    pub rule: Rule,
    /// The verdict in a sentence.
    pub reason: String,
    pub default_verdict: Verdict,
    pub metrics: Metrics,
    /// Of the peaks, or of the floors where only those grow. `None` if there are too few points.
    pub shape: Option<Trajectory>,
    /// The growth shows in the troughs between the peaks, which `shape` then describes.
    pub growth_in_floors: bool,
    pub footprint: Option<Footprint>,
    /// RSS grew inside blocks that the pool already had.
    pub filling: Option<Filling>,
    pub split: Option<Split>,
    /// How the parts of RSS changed, where the verdict needed the censuses.
    pub parts: Vec<PartChange>,
    pub limit: Option<Limit>,
    /// The growth that lasts, for each point. It is `None` unless the default rule finds growth.
    /// Where a cache is filling beside a leak, it is the leak's alone.
    #[serde(rename = "growth_bytes_per_point")]
    pub growth_slope: Option<f64>,
    /// The lowest such slope that fits, the likeliest, and the highest.
    #[serde(skip)]
    pub growth_slopes: Option<[f64; 3]>,
    /// The part of a process's slope that none of its pools accounts for.
    #[serde(skip)]
    own_slope: Option<f64>,
    /// How much of the growth becomes resident, from 0 to 1.
    #[serde(skip)]
    touched_share: f64,
    /// The rise is real, but of only a few bytes a point.
    #[serde(skip)]
    pub is_negligible: bool,
    /// The call sites that grew, the leaks first.
    pub sites: Vec<SiteTrend>,
    /// The same, with a site that holds most of the memory split into its parts.
    pub rows: Vec<SiteTrend>,
    /// A line to paste, which shows the stacks of the first site.
    pub command: Option<String>,
    /// The names of the trace's other pools whose live bytes grow, if they were judged.
    pub other_growing_pools: Vec<String>,
    /// Whatever else was judged, the worst first.
    pub others: Vec<Other>,
    /// The kinds of idle memory, where much of a heap stays idle.
    pub idle: Option<HeapPages>,
    pub advice: Vec<String>,
    /// What limits the report, as sentences.
    pub remarks: Vec<String>,
    pub series: Series,
}

/// What grows beside or inside a series, and where.
#[derive(Default)]
struct Findings {
    slopes: Option<[f64; 3]>,
    own_slope: Option<f64>,
    sites: SiteTrends,
    command: Option<String>,
    footprint: Option<Footprint>,
    filling: Option<Filling>,
    parts: Vec<PartChange>,
    /// The rise lies in files or in the recorder, and is not the program's.
    is_accounted_for: bool,
    /// `None` if all of the growth is taken to be resident.
    touched_share: Option<f64>,
    /// The resident idle memory at the end, where censuses tell.
    idle_bytes: Option<u64>,
}

impl Findings {
    /// Those of a pool or of a bare series.
    fn of(
        trace: &Trace,
        series: &Series,
        shape: &mut Trajectory,
        remarks: &mut Vec<String>,
    ) -> Findings {
        let mut sites = SiteTrends::of(trace, series, remarks);
        if let Some(sampling) = series.description.sampling().filter(|_| series.is_light()) {
            let last_bytes = series.rows.last().map_or(0, |row| row.peak_bytes);
            let error_bytes =
                sites.error_bytes.unwrap_or(1.4 * sampling.error_bytes(last_bytes) as f64);
            allow_for_sampling(
                shape,
                error_bytes.max(sampling.interval_bytes as f64),
                series.rows.len(),
            );
        }
        let mut slopes = sites.lasting_slopes(shape, series);
        if series.is_joined {
            slopes = joined::hold_against_rss(trace, series, shape, &mut sites, slopes);
            remarks.push("the frees of blocks from before the recording are not seen, so the heap's growth is judged by RSS".into());
        }
        let command = sites.command(trace, series).filter(|_| slopes.is_some());
        let footprint = Footprint::grown(series).filter(|_| !series.description.is_mappings());
        let mut found = Findings { slopes, sites, command, footprint, ..Findings::default() };
        let is_on_host = series.subject == Subject::Pool && !series.description.is_on_device();
        if is_on_host
            && (slopes.is_some() || found.footprint.is_some())
            && let Some(residence) = Residence::of(trace)
        {
            found.keep_resident(&residence, series, remarks);
        }
        found
    }

    /// Holds what a pool's own totals say against the censuses.
    fn keep_resident(&mut self, residence: &Residence, series: &Series, remarks: &mut Vec<String>) {
        let description = series.description;
        // A pool that the program reports itself need not have real addresses.
        if !(description.is_heap() || description.holds_tensors() || description.is_mappings()) {
            return;
        }
        let idle_bytes = residence.late_bytes(series, Part::Idle);
        // A run of under a second has too few censuses to show how anything changed.
        if series.point_us().is_some() {
            (self.parts, self.idle_bytes) = (residence.changes(series), Some(idle_bytes));
        }
        if let Some(own) = self.footprint.take_if(|_| series.point_us().is_some()) {
            let (is_reserved, bytes) = (own.measure == "reserved", units::size(own.growth_bytes));
            self.footprint = own.resident(&self.parts, idle_bytes);
            remarks.extend((self.footprint.is_none() && is_reserved).then(|| {
                format!(
                    "the allocator keeps {bytes} more address space, but its pages are not resident"
                )
            }));
        }
        let is_inside = |own: &&Footprint| own.part == Some(Part::Live) && self.slopes.is_none();
        let inside = self.footprint.as_ref().filter(is_inside).filter(|_| !series.is_joined);
        self.filling =
            inside.and_then(|own| residence.filling(series, own.growth_bytes, own.still_growing));
        self.footprint.take_if(|_| self.filling.is_some());
        let leaks = self.sites.sites.iter().filter(|own| own.is_growing());
        let leaks: Vec<&str> = leaks.map(|own| own.site.name.as_str()).collect();
        let share = residence.touched_share(series.pool.as_deref().unwrap_or_default(), &leaks);
        // A leak that is small beside the rest may be missing among the censuses' holders.
        let is_unlisted = share == 0.0 && !description.is_mappings();
        // Small blocks share their pages, and the allocator writes to each.
        let are_small =
            self.sites.leaks().next().is_some_and(|own| {
                own.site.bytes < SMALL_BLOCK_BYTES.saturating_mul(own.site.blocks)
            });
        let is_known = !is_unlisted && (!are_small || description.is_mappings());
        self.touched_share = (share < 0.75 && is_known && self.slopes.is_some()).then_some(share);
    }
}

impl Trend {
    /// Judges a series of `trace`, which has at least one row.
    pub fn of(trace: &Trace, series: Series, settings: &Settings) -> Trend {
        Trend::with_pools(trace, series, settings, &[])
    }

    /// `pools` are the trends of the pools that a process's series includes.
    fn with_pools(
        trace: &Trace,
        mut series: Series,
        settings: &Settings,
        pools: &[&Trend],
    ) -> Trend {
        // RSS is read far less often than a pool's total is.
        let window = match series.is_process() {
            true => settings.window.min((series.rows.len() / 3).max(shape::LEAST_POINTS)),
            false => settings.window,
        };
        let (mut shape, growth_in_floors) = shape_of(&series, window);
        let is_negligible = shape.as_ref().is_some_and(|shape| {
            matches!(shape.course, Course::Growing | Course::Unclear)
                && series.is_negligible(shape.slope_high)
        });
        shape.iter_mut().filter(|_| is_negligible).for_each(|shape| shape.course = Course::Level);

        let mut remarks = std::mem::take(&mut series.remarks);
        let gaps = trace.meta().gaps.len() + trace.damage().len();
        if gaps > 0 {
            let gaps = units::counted(gaps as u64, "gap");
            remarks.push(format!("the record has {gaps}, where peaks may have been missed"));
        }
        let mut found = match shape.as_mut() {
            shape if series.is_process() => {
                process::findings(trace, &series, shape.as_deref(), pools)
            }
            Some(shape) => Findings::of(trace, &series, shape, &mut remarks),
            None => Findings::default(),
        };
        let is_level = found.is_accounted_for && found.slopes.is_none();
        shape.iter_mut().filter(|_| is_level).for_each(|shape| shape.course = Course::Level);
        let default_verdict = match shape.as_ref().map(|shape| shape.course) {
            _ if found.slopes.is_some() => Verdict::MonotonicGrowth,
            _ if found.sites.rows.iter().any(SiteTrend::takes_over) => {
                Verdict::InsufficientEvidence
            }
            _ if found.filling.as_ref().is_some_and(|own| own.still_growing) => {
                Verdict::InsufficientEvidence
            }
            _ if found.footprint.is_some() && series.is_process() => {
                Verdict::PossibleAllocatorRetention
            }
            Some(Course::Growing) | None => Verdict::InsufficientEvidence,
            Some(_) if found.footprint.is_some() => Verdict::PossibleAllocatorRetention,
            Some(Course::LevelledOff) if series.pool.is_none() => {
                Verdict::PossibleAllocatorRetention
            }
            Some(Course::Level | Course::LevelledOff) => Verdict::StablePlateau,
            Some(Course::Unclear) => Verdict::InsufficientEvidence,
        };
        let limit = settings.limit_bytes.or(series.limit_bytes).map(|limit_bytes| {
            // The limit of a run that ran out is behind it, and may be one that the trace does not hold.
            let is_ahead = !series.ran_out || settings.limit_bytes.is_some();
            let (slopes, idle_bytes) = towards_limit(&series, &found);
            Limit::of(limit_bytes, &series, slopes.filter(|_| is_ahead), idle_bytes)
        });
        found.sites.sites.truncate(settings.sites);
        found.sites.rows.truncate(settings.sites);
        let mut trend = Trend {
            path: trace.path().display().to_string(),
            process: None,
            verdict: default_verdict,
            rule: settings.rule,
            reason: String::new(),
            default_verdict,
            split: match series.is_process() {
                true => Split::of_parts(&found.parts),
                false => {
                    shape.as_ref().filter(|_| !series.is_joined).and_then(|_| Split::of(&series))
                }
            },
            parts: found.parts,
            metrics: Metrics::of(&series.peaks(), window),
            shape,
            growth_in_floors,
            footprint: found.footprint,
            filling: found.filling,
            limit,
            growth_slope: found.slopes.map(|slopes| slopes[1]),
            growth_slopes: found.slopes,
            own_slope: found.own_slope,
            touched_share: found.touched_share.unwrap_or(1.0),
            is_negligible,
            sites: found.sites.sites,
            rows: found.sites.rows,
            command: found.command,
            other_growing_pools: Vec::new(),
            others: Vec::new(),
            idle: None,
            advice: Vec::new(),
            remarks,
            series,
        };
        (trend.verdict, trend.reason) = match (settings.rule, trend.metrics.threshold_verdict()) {
            (Rule::Default, _) => (default_verdict, words::reason(&trend)),
            (Rule::Thresholds, (verdict, row)) => {
                (verdict, format!("The threshold rule holds for {row}."))
            }
        };
        trend.advice = advice::advise(&trend);
        trend.weigh_missing_frees(trace);
        trend
    }

    /// True if RSS keeps growing, well beyond the live bytes of a heap that lacks Python's small
    /// objects.
    pub fn may_leak_small_objects(&self) -> bool {
        let grows = |footprint: &Footprint| footprint.measure == "RSS" && footprint.still_growing;
        self.series.hides_small_objects && self.footprint.as_ref().is_some_and(grows)
    }

    /// True if what grows is the arenas of Python's small objects, whose call sites are only a sample.
    fn grows_in_python_arenas(&self) -> bool {
        self.series.hides_small_objects
            && self.series.description.is_mappings()
            && self.rows.first().is_some_and(|row| row.site.has_python_arenas_size())
    }

    /// A site that grows as a leak does, in a pool that does not grow.
    pub fn site_that_takes_over(&self) -> Option<&SiteTrend> {
        self.rows.iter().find(|row| row.takes_over())
    }

    /// True if what leaks is the nodes of PyTorch's autograd graphs.
    fn keeps_graph(&self) -> bool {
        self.rows.iter().any(|row| row.is_growing() && row.site.makes_autograd_nodes())
    }

    /// False if what grows is address space that the program hardly touches.
    fn is_resident(&self) -> bool {
        self.touched_share >= 0.01
    }

    /// True if the memory that a process may be using rose by enough to matter.
    pub fn may_hold_more(&self) -> bool {
        let held = change_of(&self.parts, &[Part::Mapped, Part::Stacks, Part::Unexplained]);
        // Censuses catch more live blocks at some times than at others, so those count only if
        // nothing else grew more.
        let live = self.parts.first().filter(|own| own.part == Part::Live);
        let live = live.map_or(0.0, |own| own.change_bytes as f64);
        self.parts.is_empty() || held.max(live) >= process::LEAST_GROWTH_BYTES
    }

    /// How many points the default rule needs.
    pub fn least_points(&self) -> usize {
        self.metrics.window.max(shape::LEAST_POINTS)
    }
}

/// The shape of the peaks, or of the floors if only those grow, and whether it is the floors'.
fn shape_of(series: &Series, window: usize) -> (Option<Trajectory>, bool) {
    let is_read = !series.is_process() || series.sampled_points() >= shape::LEAST_POINTS;
    let judge =
        |bytes: &[u64]| (is_read && bytes.len() >= window).then(|| Trajectory::of(bytes)).flatten();
    let is_growing = |shape: &Trajectory| shape.course == Course::Growing;
    let peaks = judge(&series.peaks());
    if peaks.as_ref().is_some_and(is_growing) {
        return (peaks, false);
    }
    let unrounded = series.pool.is_none().then(|| rounding::as_ramps(&series.peaks())).flatten();
    if let Some(shape) = unrounded.and_then(|sizes| judge(&sizes)).filter(is_growing) {
        return (Some(shape), false);
    }
    // Peaks that vary with each step's work can hide a leak that the troughs show plainly.
    let floors: Option<Vec<u64>> = series.rows.iter().map(|row| row.floor_bytes).collect();
    // Being a second chance to err, they must show it beyond doubt.
    let floors = floors.and_then(|floors| judge(&floors));
    match floors.filter(|shape| is_growing(shape) && shape.slope_low > 0.0) {
        Some(floors) => (Some(floors), true),
        None => (peaks, false),
    }
}

/// A light heap's total wanders as its samples come and go. A rise within three such errors is none.
fn allow_for_sampling(shape: &mut Trajectory, error_bytes: f64, points: usize) {
    let least_slope = 3.0 * error_bytes / points as f64;
    shape.detectable_slope = shape.detectable_slope.max(1.5 * least_slope);
    shape.steps.retain(|step| step.change_bytes.unsigned_abs() as f64 > 3.0 * error_bytes);
    if shape.slope < least_slope && matches!(shape.course, Course::Growing | Course::Unclear) {
        shape.course = Course::Level;
    }
}

/// The slopes of whatever fills the limit fastest, and the idle memory that it can use first.
fn towards_limit(series: &Series, found: &Findings) -> (Option<[f64; 3]>, u64) {
    let share = found.touched_share.filter(|_| series.is_limited_by_rss()).unwrap_or(1.0);
    let live =
        found.slopes.map(|slopes| slopes.map(|slope| slope * share)).filter(|_| share >= 0.01);
    let footprint = found.footprint.iter().filter(|own| own.still_growing).map(|own| own.slopes);
    let fastest = live.into_iter().chain(footprint).max_by(|a, b| a[1].total_cmp(&b[1]));
    let idle = |row: &Row| row.reserved_bytes.unwrap_or(0).saturating_sub(row.peak_bytes);
    let idle_bytes = series::early_and_late(&series.rows).1.iter().map(idle).min().unwrap_or(0);
    let idle_bytes = found.idle_bytes.map_or(idle_bytes, |resident| resident.min(idle_bytes));
    (fastest, if found.footprint.is_none() { idle_bytes } else { 0 })
}
