//! The peaks that a trend is judged on, from a pool, from samples, or from an imported series.

use poolscope_schema::fact::Description;
use poolscope_schema::note::{Basis, Point, Pool, Process, Sample};
use poolscope_schema::spool::{SLOT_BYTES, SLOTS};
use poolscope_schema::{Fact, PoolId};
use serde::Serialize;

use super::levels::{Level, levels};
use super::shape::{Course, Trajectory, warm_up_points};
use super::stretches::{By, Stretches};
use crate::analysis::outcome::{self, Status};
use crate::analysis::reach::{Reach, is_prelude};
use crate::analysis::{gpu, process};
use crate::scan::{Filter, Progress};
use crate::trace::{At, Trace};
use crate::{Error, Result, units};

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
    /// The run ended for lack of memory.
    #[serde(skip)]
    pub(super) ran_out: bool,
}

/// Which of a trace's figures to judge, as a bare series, in place of a pool's live bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Reserved,
    Rss,
    Cgroup,
    Machine,
    /// The memory in use on the fullest GPU.
    Device,
}

impl Measure {
    fn name(self) -> &'static str {
        match self {
            Measure::Reserved => "reserved",
            Measure::Rss => "RSS",
            Measure::Cgroup => "cgroup memory",
            Measure::Machine => "machine memory",
            Measure::Device => "device memory",
        }
    }

    /// A sample's value and limit. `device` picks a GPU.
    fn read(self, sample: &Sample, device: Option<u32>) -> Option<(u64, Option<u64>)> {
        let limits = [sample.cgroup_limit_bytes, sample.machine_total_bytes];
        let limit = limits.into_iter().flatten().min();
        match self {
            Measure::Reserved => None,
            Measure::Rss => Some((sample.rss_bytes?, limit)),
            Measure::Cgroup => Some((sample.cgroup_used_bytes?, limit)),
            Measure::Machine => Some((sample.machine_used_bytes?, sample.machine_total_bytes)),
            Measure::Device => {
                let devices = sample.devices.iter().filter(|d| device.is_none_or(|i| i == d.index));
                devices.map(|device| (device.used_bytes, Some(device.total_bytes))).max()
            }
        }
    }
}

/// Timed values in order of time, and the last limit that came with one.
pub(super) struct Readings {
    pub values: Vec<(u64, u64)>,
    pub limit_bytes: Option<u64>,
}

impl Readings {
    pub fn of(trace: &Trace, measure: Measure, device: Option<u32>, filter: &Filter) -> Readings {
        let mut readings = Readings { values: Vec::new(), limit_bytes: None };
        for (at, sample) in trace.meta().samples.iter().filter(|(at, _)| filter.matches_note(at)) {
            if let Some((time_us, (bytes, limit))) = at.time_us.zip(measure.read(sample, device)) {
                readings.values.push((time_us, bytes));
                readings.limit_bytes = limit.or(readings.limit_bytes);
            }
        }
        readings.values.sort_by_key(|value| value.0);
        readings
    }

    pub fn highest(&self, time_us: Option<&std::ops::Range<u64>>) -> Option<u64> {
        let index = |time_us| self.values.partition_point(|value| value.0 < time_us);
        let within = self.values.get(index(time_us?.start)..index(time_us?.end))?;
        within.iter().map(|value| value.1).max()
    }
}

impl Series {
    /// A pool's peak allocated in each stretch, with its floor, its reserved total and the samples.
    pub fn of_pool(
        trace: &Trace,
        pool: PoolId,
        by: &By,
        filter: &Filter,
        progress: &Progress,
    ) -> Result<Series> {
        let declared = trace.meta().pool(pool).cloned().unwrap_or_default();
        let is_light = trace.meta().sampling(pool).is_some();
        let stretches =
            Stretches::of_pool(trace, by, &within_reach(trace, &declared, filter), is_light)?;
        let edges = stretches.all.iter().flat_map(|one| [one.seqs.start, one.seqs.end]);
        let cuts: Vec<u64> = [0].into_iter().chain(edges).chain([u64::MAX]).collect();
        let found = levels(trace, pool, filter, &cuts, progress);
        let highest_bytes = found.iter().flatten().map(|level| level.peak.bytes).max();
        let sequel = stretches.sequel(trace).filter(|_| *by == By::Auto);

        // Another GPU's samples would be worse than none.
        let device = Some(gpu::sampled_index(trace, &declared).unwrap_or(u32::MAX));
        let description = trace.meta().description(declared.id);
        let measure = if description.is_on_device() { Measure::Device } else { Measure::Rss };
        let samples = Readings::of(trace, measure, device, &Filter::default());
        let is_filtered = !(filter.takes_any_place() && filter.takes_any_kind_and_size());
        let is_on_host = !description.is_on_device();
        let (mut totals, mut rows) = (declared.opening, Vec::new());
        for (stretch, pair) in stretches.all.into_iter().zip(found.chunks(2)) {
            totals = pair.iter().flatten().last().map_or(totals, |level| level.closing);
            // A pool keeps its level while nothing happens, but a filter may hide what does.
            let steady = (!is_filtered).then(|| Level::steady(totals, stretch.seqs.start));
            let Some(level) = pair[1].or(steady) else { continue };
            rows.push(Row {
                label: stretch.label,
                time_us: stretch.time_us.as_ref().map(|times| times.start),
                peak_bytes: level.peak.bytes,
                floor_bytes: Some(level.floor.bytes),
                // Paddle's reserved total is only the highest allocated total so far.
                reserved_bytes: level
                    .peak_reserved_bytes
                    .filter(|_| description.allocator.reports_current_totals()),
                system_bytes: samples.highest(stretch.time_us.as_ref()),
                recorder_bytes: if is_on_host { ring_bytes(trace, stretch.seqs.end) } else { 0 },
                level,
            });
        }

        let mut remarks = Vec::new();
        let ending = if stretches.noun == "window" { teardown(&rows) } else { 0 };
        if ending > 0 {
            rows.truncate(rows.len() - ending);
            let windows = units::counted(ending as u64, "window");
            remarks.push(format!("left out the last {windows}, in which the program cleans up"));
        }
        let outlined = rows.iter().filter(|row| row.is_outlined()).count() as u64;
        if outlined > 0 {
            remarks.push(format!(
                "{} come from the outline that a disk budget left: each is the peak of a longer stretch",
                units::counted(outlined, "point")
            ));
        }
        // A `ulimit` counts address space, which no row measures.
        let has_ulimit = trace.meta().ulimit(declared.id, u64::MAX).is_some();
        let capacity_bytes = declared.capacity_bytes.filter(|_| !has_ulimit);
        let series = Series {
            name: format!("peak allocated of each {}", stretches.description),
            subject: Subject::Pool,
            peak_rss_bytes: process::peak_rss(trace)
                .filter(|_| is_on_host && filter.takes_any_place())
                .map(|peak| peak.bytes),
            has_capacity: capacity_bytes.is_some(),
            point: stretches.noun,
            system: rows.iter().any(|row| row.system_bytes.is_some()).then(|| measure.name()),
            rows,
            limit_bytes: capacity_bytes.into_iter().chain(samples.limit_bytes).min(),
            remarks,
            description,
            hides_small_objects: hides_small_objects(&trace.meta().process)
                && (description.is_mappings()
                    || description.is_heap() && !process::has_census(trace)),
            ran_out: outcome::status(trace) == Status::Oom,
            is_joined: is_light
                && trace.meta().process.forked_from.is_empty()
                && (declared.opening.allocated_bytes > 0 || declared.basis == Basis::SinceStart),
            pool: Some(declared.name),
            pool_id: Some(pool),
            highest_bytes,
        };
        // An evaluation or a server that follows the training is in no step.
        if let Some(seqs) = sequel.filter(|_| !series.grows()) {
            let filter = filter.clone().only_seqs(seqs);
            let mut later = Series::of_pool(trace, pool, &By::Events, &filter, progress)?;
            // Below the steps' own peak, gathering results or filling a cache costs the job nothing.
            if later.grows() && later.peaks().into_iter().max() > series.peaks().into_iter().max() {
                let point = series.point;
                later
                    .remarks
                    .push(format!("no {point} shows growth, so this judges what follows the last"));
                return Ok(later);
            }
        }
        Ok(series)
    }

    fn grows(&self) -> bool {
        Trajectory::of(&self.peaks()).is_some_and(|shape| shape.course == Course::Growing)
    }

    /// A pool's reserved totals, as a bare series. `None` if it has none.
    pub fn into_reserved(self) -> Option<Series> {
        let reserved = |row: Row| {
            let peak_bytes = row.reserved_bytes?;
            Some(Row { label: row.label, time_us: row.time_us, peak_bytes, ..Default::default() })
        };
        let rows: Vec<Row> = self.rows.into_iter().filter_map(reserved).collect();
        let name = self.name.replacen("allocated", "reserved", 1);
        (!rows.is_empty()).then_some(Series {
            name,
            rows,
            subject: Subject::Bare,
            peak_rss_bytes: None,
            pool: None,
            pool_id: None,
            highest_bytes: None,
            system: None,
            ..self
        })
    }

    /// The samples of one measure, or of the first that the trace has: each a point, unless `by`
    /// says otherwise.
    pub fn of_samples(
        trace: &Trace,
        measure: Option<Measure>,
        by: &By,
        filter: &Filter,
    ) -> Result<Series> {
        let usual = [Measure::Rss, Measure::Cgroup, Measure::Machine, Measure::Device];
        let wanted = usual.into_iter().filter(|&one| measure.is_none_or(|own| own == one));
        let mut found = wanted.map(|one| (one, Readings::of(trace, one, None, filter)));
        let (measure, readings) =
            found.find(|found| !found.1.values.is_empty()).ok_or_else(|| {
                let needed = measure.map_or("events, samples or series".to_owned(), |measure| {
                    format!("samples of {}", measure.name())
                });
                Error::lacks(
                    trace.path(),
                    needed,
                    "`poolscope record` samples memory twice a second",
                )
            })?;
        let has_steps = trace.meta().step_count() >= 2;
        let row =
            |label, time_us, peak_bytes| Row { label, time_us, peak_bytes, ..Default::default() };
        let (point, each, rows) = if *by == By::Auto && !has_steps {
            let values = readings.values.iter().enumerate();
            let rows =
                values.map(|(index, &(time, bytes))| row(index.to_string(), Some(time), bytes));
            ("sample", "sample".to_owned(), rows.collect())
        } else {
            let stretches = Stretches::of(trace, by, filter)?;
            let rows = stretches.all.into_iter().filter_map(|stretch| {
                let peak_bytes = readings.highest(stretch.time_us.as_ref())?;
                Some(row(stretch.label, stretch.time_us.map(|times| times.start), peak_bytes))
            });
            (stretches.noun, stretches.description, rows.collect())
        };
        let name = format!("{} of each {each}", measure.name());
        Ok(Series { name, point, rows, limit_bytes: readings.limit_bytes, ..Default::default() })
    }

    /// The trace's first imported series, if it has one. A filter's ids count its rows from 0, and
    /// windows of `length_us` each keep their highest row.
    pub fn imported(trace: &Trace, filter: &Filter, length_us: Option<u64>) -> Option<Series> {
        let (name, points) = trace.meta().series.first()?;
        Some(Series::of_points(trace, name, points, filter, length_us))
    }

    /// The same for each member of a log. A trace that declares none has its first series alone.
    pub fn members(trace: &Trace, filter: &Filter, length_us: Option<u64>) -> Vec<Series> {
        let limits: foldhash::HashMap<&str, Option<u64>> = (trace.meta().facts.iter())
            .filter_map(|(_, fact)| match fact {
                Fact::Member(member) => Some((member.series.as_str(), member.limit_bytes)),
                _ => None,
            })
            .collect();
        if limits.is_empty() {
            return Vec::from_iter(Series::imported(trace, filter, length_us));
        }
        let subject = if limits.len() > 1 { Subject::Member } else { Subject::Bare };
        let member = |(name, points): &(String, Vec<Point>)| {
            let limit_bytes = *limits.get(name.as_str())?;
            let series = Series::of_points(trace, name, points, filter, length_us);
            Some(Series { subject, limit_bytes: limit_bytes.or(series.limit_bytes), ..series })
        };
        trace.meta().series.iter().filter_map(member).collect()
    }

    fn of_points(
        trace: &Trace,
        name: &str,
        points: &[Point],
        filter: &Filter,
        length_us: Option<u64>,
    ) -> Series {
        let mut rows: Vec<Row> = Vec::new();
        for (seq, point) in (0..).zip(points) {
            if !filter.matches_note(&At { seq, time_us: point.time_us, thread: None }) {
                continue;
            }
            let window = |time_us: Option<u64>| time_us?.checked_div(length_us?);
            match rows.last_mut() {
                Some(last)
                    if window(point.time_us).is_some_and(|w| Some(w) == window(last.time_us)) =>
                {
                    last.peak_bytes = last.peak_bytes.max(point.bytes);
                }
                _ => rows.push(Row {
                    label: if point.label.is_empty() {
                        seq.to_string()
                    } else {
                        point.label.clone()
                    },
                    time_us: point.time_us,
                    peak_bytes: point.bytes,
                    ..Default::default()
                }),
            }
        }
        let machine = Readings::of(trace, Measure::Machine, None, filter);
        let point = if length_us.is_some() { "window" } else { "row" };
        let limit_bytes = machine.limit_bytes;
        Series { name: name.to_owned(), point, rows, limit_bytes, ..Default::default() }
    }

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

/// The recorder's ring lies in the program's memory, and becomes resident as events first fill it.
pub(super) fn ring_bytes(trace: &Trace, events: u64) -> u64 {
    let is_recorded = trace.meta().process.trace_id != 0;
    if is_recorded { events.min(*SLOTS.end()) * SLOT_BYTES as u64 } else { 0 }
}

fn hides_small_objects(process: &Process) -> bool {
    let uses_malloc =
        |(key, value): &(String, String)| key == "PYTHONMALLOC" && value.starts_with("malloc");
    let program = process.executable.rsplit('/').next().unwrap_or_default();
    program.starts_with("python") && !process.environment.iter().any(uses_malloc)
}

/// Narrows `filter` to the pool's record. A pool that falls silent still holds its memory.
fn within_reach(trace: &Trace, pool: &Pool, filter: &Filter) -> Filter {
    let seqs = Reach::of(trace, pool.id).seqs;
    let begins_late = trace.whole().is_some_and(|whole| whole.first_seq < seqs.start);
    let (start, end) = (
        if begins_late { seqs.start } else { 0 },
        if is_prelude(pool) { seqs.end } else { u64::MAX },
    );
    filter.clone().only_seqs(start..end)
}

/// How many windows at the end do little but free, with the one in which that begins. A program that
/// frees its hoard before it exits grew all the same.
fn teardown(rows: &[Row]) -> usize {
    let frees_most = |row: &&Row| row.level.frees / 2 >= row.level.allocations;
    let ending = &rows[rows.len() - rows.iter().rev().take_while(frees_most).count()..];
    let Some(first) = ending.iter().position(|row| row.level.frees > 0) else { return 0 };
    let (from, to) = (&ending[first].level, &ending[ending.len() - 1].level);
    let count = ending.len() - first + 1;
    // A program that frees and then lives on is not leaving.
    let lingers =
        ending.iter().rev().take_while(|row| row.level.frees == 0).count() > rows.len() / 10;
    let empties = to.closing.allocated_bytes < from.peak.bytes / 2;
    if empties && !lingers && count <= rows.len() * 3 / 5 { count } else { 0 }
}
