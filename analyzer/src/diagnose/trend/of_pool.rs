//! Makes a series of a pool's events.

use poolscope_schema::PoolId;
use poolscope_schema::note::{Basis, Pool, Process};
use poolscope_schema::spool::{SLOT_BYTES, SLOTS};

use super::Settings;
use super::levels::{Level, levels};
use super::of_samples::{Measure, Readings};
use super::series::{Row, Series, Subject};
use super::shape::{Course, Trajectory};
use super::stretches::{By, Stretches};
use crate::analysis::outcome::{self, Status};
use crate::analysis::reach::{Reach, is_prelude};
use crate::analysis::{gpu, process};
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use crate::{Result, units};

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
            let share = units::percent(ending as f64 / (ending + rows.len()) as f64);
            remarks.push(format!(
                "left out the last {share} of the run, in which the program cleans up"
            ));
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
            unrecorded_rise_bytes: None,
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
            let can_be_judged = later.rows.len() >= Settings::default().window;
            if can_be_judged
                && later.grows()
                && later.peaks().into_iter().max() > series.peaks().into_iter().max()
            {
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
}

/// The recorder's ring lies in the program's memory, and becomes resident as events first fill it.
pub(super) fn ring_bytes(trace: &Trace, events: u64) -> u64 {
    let is_recorded = trace.meta().process.trace_id != 0;
    if is_recorded { events.min(*SLOTS.end()) * SLOT_BYTES as u64 } else { 0 }
}

pub fn hides_small_objects(process: &Process) -> bool {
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
