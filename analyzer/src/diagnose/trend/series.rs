//! The peaks that a trend is judged on, and what is known beside them.

use poolscope_schema::PoolId;
use poolscope_schema::fact::Description;
use serde::Serialize;

use super::levels::Level;
use super::shape::warm_up_points;
use crate::units;

/// A shorter run says nothing of what minutes or hours would bring.
const LEAST_TIMED_US: u64 = 1_000_000;
/// An allocator's smallest block for a tensor, which is what a kept number costs.
const FEW_BYTES: f64 = 65.0;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Row {
    pub label: String,
    /// When the stretch began.
    pub time_us: Option<u64>,
    pub peak_bytes: u64,
    /// The lowest allocated total in the stretch.
    pub floor_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// The highest sample in the stretch: of RSS, or for a GPU's pool of the device's memory in use.
    pub system_bytes: Option<u64>,
    /// How much of `system_bytes` is the recorder's own ring, at most.
    #[serde(skip)]
    pub(super) recorder_bytes: u64,
    /// Where the pool was at its peak and at its floor.
    #[serde(skip)]
    pub(super) level: Level,
}

impl Row {
    /// [`Row::system_bytes`], less the recorder's own.
    pub(super) fn program_bytes(&self) -> Option<u64> {
        Some(self.system_bytes?.saturating_sub(self.recorder_bytes))
    }

    /// It is known only from the outline that a disk budget left.
    pub fn is_outlined(&self) -> bool {
        self.level.outlined
    }
}

/// The two stretches that are compared: the tenth after warm-up, and the last tenth.
pub(super) fn early_and_late(rows: &[Row]) -> (&[Row], &[Row]) {
    let (skipped, reach) = (warm_up_points(rows.len()), rows.len().div_ceil(10));
    (&rows[skipped..skipped + reach], &rows[rows.len() - reach..])
}

/// What a series is of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Subject {
    /// A figure by itself, such as a column of a table.
    #[default]
    Bare,
    /// One of the GPUs, containers or processes that a log follows.
    Member,
    /// The live bytes of a pool.
    Pool,
    /// The resident memory of a process. Only `readings` of its rows have a reading of their own.
    Process { readings: usize },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Series {
    /// Such as `peak allocated of each step`.
    pub name: String,
    /// What one point is called: `step`, `repeat`, `window`, `sample` or `row`.
    pub point: &'static str,
    /// Where this is set, the peaks are the pool's live bytes, or for `process` its RSS.
    pub pool: Option<String>,
    /// What [`Row::system_bytes`] measures.
    pub system: Option<&'static str>,
    pub rows: Vec<Row>,
    #[serde(skip)]
    pub subject: Subject,
    /// The kernel's peak, if the series is of memory on the host.
    #[serde(skip)]
    pub(super) peak_rss_bytes: Option<u64>,
    /// The limit is the pool's own capacity, and not that of a cgroup or a machine.
    #[serde(skip)]
    pub(super) has_capacity: bool,
    /// The limit that the input itself states.
    #[serde(skip)]
    pub limit_bytes: Option<u64>,
    #[serde(skip)]
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub(super) pool_id: Option<PoolId>,
    #[serde(skip)]
    pub description: Description,
    /// The pool's highest total, which may lie between the rows' stretches.
    #[serde(skip)]
    pub(super) highest_bytes: Option<u64>,
    /// A Python keeps its small objects in arenas. These are its mappings, or its heap with no census
    /// to show those arenas.
    #[serde(skip)]
    pub hides_small_objects: bool,
    /// The pool is a light heap that was joined late, so it misses the frees of its older blocks.
    #[serde(skip)]
    pub(super) is_joined: bool,
    /// How far RSS kept rising after warm-up, beyond the pools of a process whose heap was not recorded.
    #[serde(skip)]
    pub(super) unrecorded_rise_bytes: Option<u64>,
    /// The run ended for lack of memory.
    #[serde(skip)]
    pub(super) ran_out: bool,
}

impl Series {
    pub fn is_process(&self) -> bool {
        matches!(self.subject, Subject::Process { .. })
    }

    /// True if its figures are a light heap's estimates.
    pub fn is_light(&self) -> bool {
        self.subject == Subject::Pool && self.description.sampling().is_some()
    }

    /// True if its limit is one on the resident memory of its process.
    pub fn is_limited_by_rss(&self) -> bool {
        self.system == Some("RSS") && !self.has_capacity
    }

    /// True if this slope is a few bytes a point, which add up to next to nothing.
    pub(super) fn is_negligible(&self, slope: f64) -> bool {
        slope < self.least_slope()
    }

    /// The least slope that counts as growth.
    pub(super) fn least_slope(&self) -> f64 {
        let level = self.rows.last().map_or(0, |row| row.peak_bytes) as f64;
        FEW_BYTES.min((level / 200.0).clamp(1024.0, units::MIB as f64) / self.rows.len() as f64)
    }

    /// How many points have a sample of [`Series::system`].
    pub(super) fn sampled_points(&self) -> usize {
        match self.subject {
            Subject::Process { readings } => readings,
            _ => self.rows.iter().filter(|row| row.system_bytes.is_some()).count(),
        }
    }

    pub fn peaks(&self) -> Vec<u64> {
        self.rows.iter().map(|row| row.peak_bytes).collect()
    }

    /// The mean time from one point to the next. `None` in a run too short to give a rate.
    pub fn point_us(&self) -> Option<f64> {
        self.spacing_us()
            .filter(|us| (us * (self.rows.len() - 1) as f64).round() >= LEAST_TIMED_US as f64)
    }

    /// The same in a run of any length.
    pub(super) fn spacing_us(&self) -> Option<f64> {
        let (first, last) = (self.rows.first()?.time_us?, self.rows.last()?.time_us?);
        (last > first).then(|| (last - first) as f64 / (self.rows.len() - 1) as f64)
    }
}
