//! The peaks that a trend is judged on, from a pool, from samples, or from an imported series.

use poolscope_schema::PoolId;
use poolscope_schema::note::{Basis, LIMIT_SETTING, Pool, Process, Sample};
use serde::Serialize;

use super::levels::{Level, levels};
use super::shape::{Course, Shape};
use super::stretches::{By, Stretches};
use crate::analysis::outcome::{self, Status};
use crate::analysis::reach::{Reach, is_prelude};
use crate::analysis::{gpu, is_gpu};
use crate::scan::{Filter, Progress};
use crate::trace::{At, Trace};
use crate::{Error, Result, units};

/// A shorter run says nothing of what minutes or hours would bring.
const LEAST_TIMED_US: u64 = 1_000_000;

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
    /// Where the pool was at its peak and at its floor.
    #[serde(skip)]
    pub(super) level: Level,
}

impl Row {
    /// It is known only from the outline that a disk budget left.
    pub fn is_outlined(&self) -> bool {
        self.level.outlined
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Series {
    /// Such as `peak allocated of each step`.
    pub name: String,
    /// What one point is called: `step`, `repeat`, `window`, `sample` or `row`.
    pub point: &'static str,
    /// Where this is set, the peaks are the pool's live bytes. Otherwise the series is bare.
    pub pool: Option<String>,
    /// What [`Row::system_bytes`] measures.
    pub system: Option<&'static str>,
    pub rows: Vec<Row>,
    /// What a pool's point stands for, such as `window of 279 events`.
    #[serde(skip)]
    pub(super) stretch: Option<String>,
    /// The limit that the input itself states.
    #[serde(skip)]
    pub limit_bytes: Option<u64>,
    #[serde(skip)]
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub(super) pool_id: Option<PoolId>,
    /// The pool's highest total, which may lie between the rows' stretches.
    #[serde(skip)]
    pub(super) highest_bytes: Option<u64>,
    /// The pool is the heap of a Python that keeps its small objects elsewhere.
    #[serde(skip)]
    pub hides_small_objects: bool,
    /// The run ended for lack of memory.
    #[serde(skip)]
    pub(super) ran_out: bool,
}

/// Which of a trace's figures to judge, as a bare series, in place of a pool's live bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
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
struct Readings {
    values: Vec<(u64, u64)>,
    limit_bytes: Option<u64>,
}

impl Readings {
    fn of(trace: &Trace, measure: Measure, device: Option<u32>, filter: &Filter) -> Readings {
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

    fn highest(&self, time_us: Option<&std::ops::Range<u64>>) -> Option<u64> {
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
        let stretches = Stretches::of(trace, by, &within_reach(trace, &declared, filter))?;
        let edges = stretches.all.iter().flat_map(|one| [one.seqs.start, one.seqs.end]);
        let cuts: Vec<u64> = [0].into_iter().chain(edges).chain([u64::MAX]).collect();
        let found = levels(trace, pool, filter, &cuts, progress);
        let highest_bytes = found.iter().flatten().map(|level| level.peak.bytes).max();
        let sequel = stretches.sequel(trace).filter(|_| *by == By::Auto);

        // Another GPU's samples would be worse than none.
        let device = Some(gpu::sampled_index(trace, &declared).unwrap_or(u32::MAX));
        let measure = if is_gpu(&declared.name) { Measure::Device } else { Measure::Rss };
        let samples = Readings::of(trace, measure, device, &Filter::default());
        let is_filtered = !(filter.takes_any_place() && filter.takes_any_kind_and_size());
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
                    .filter(|_| declared.basis != Basis::Paddle),
                system_bytes: samples.highest(stretch.time_us.as_ref()),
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
        let has_ulimit = declared.settings.iter().any(|(key, _)| key == LIMIT_SETTING);
        let capacity_bytes = declared.capacity_bytes.filter(|_| !has_ulimit);
        let series = Series {
            name: format!("peak allocated of each {}", stretches.description),
            stretch: Some(stretches.description.clone()),
            point: stretches.noun,
            system: rows.iter().any(|row| row.system_bytes.is_some()).then(|| measure.name()),
            rows,
            limit_bytes: capacity_bytes.into_iter().chain(samples.limit_bytes).min(),
            remarks,
            hides_small_objects: declared.name == "heap"
                && hides_small_objects(&trace.meta().process),
            ran_out: outcome::status(trace) == Status::Oom,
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
        Shape::of(&self.peaks()).is_some_and(|shape| shape.course == Course::Growing)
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
        Some(Series { name: name.clone(), point, rows, limit_bytes, ..Default::default() })
    }

    pub fn peaks(&self) -> Vec<u64> {
        self.rows.iter().map(|row| row.peak_bytes).collect()
    }

    /// The mean time from one point to the next. `None` in a run too short to give a rate.
    pub fn point_us(&self) -> Option<f64> {
        let (first, last) = (self.rows.first()?.time_us?, self.rows.last()?.time_us?);
        (last >= first.saturating_add(LEAST_TIMED_US))
            .then(|| (last - first) as f64 / (self.rows.len() - 1) as f64)
    }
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
