//! What happened in a trace: how it ended, and its pools' counts and peaks.

mod histogram;
mod lifetimes;
mod light;
mod openings;
mod runs;
mod spans;
mod system;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use histogram::Histogram;
pub use histogram::{Bin, EventBin, SizeBin, TimeBin};
pub use lifetimes::Lifetimes;
use poolscope_schema::Kind;
use poolscope_schema::fact::Description;
use poolscope_schema::note::{Basis, Point, Pool};
pub use runs::{Outlier, RunTotal, Runs, stand_apart};
use serde::{Deserialize, Serialize};
pub use spans::{PhaseReport, SpanStats, phase_reports};
pub use system::{DeviceReport, SystemReport, UnexplainedRss};
pub use tally::{PoolTally, Tally};

use super::outcome::{self, Outcome, Weight};
use super::phases::{self, SpanIndex};
use super::process::{Footprint, PeakRss};
use super::unseen::{self, Blind};
use crate::Error;
use crate::analysis::reach::is_prelude;
use crate::scan::{Filter, Progress};
use crate::trace::{Meta, Trace};

/// What to find out. The default is everything but lifetimes, of all events.
#[derive(Debug, Clone, Default)]
pub struct Request {
    pub filter: Filter,
    pub lifetimes: bool,
    /// Leaves out the phases, which can take decoding.
    pub brief: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceSummary {
    pub path: String,
    /// Why the input could not be read. If so, nothing else is known of it.
    pub unreadable: Option<String>,
    pub command: Vec<String>,
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The selected events.
    pub events: Option<u64>,
    /// In gaps and damaged parts of the whole trace; `None` if some were lost uncounted.
    pub lost_events: Option<u64>,
    pub pools: Vec<PoolReport>,
    /// The pool that failed, else the one with the highest peak.
    pub main_pool: Option<String>,
    pub source: Option<String>,
    pub run_id: Option<String>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub parent_pid: Option<u32>,
    pub rank: Option<u32>,
    pub working_directory: Option<String>,
    pub start_unix_us: Option<u64>,
    /// From the trace's start, as all times are, to the last thing in it.
    pub duration_us: Option<u64>,
    /// Of the selected events.
    pub first_event_us: Option<u64>,
    pub last_event_us: Option<u64>,
    pub versions: BTreeMap<String, String>,
    pub environment: BTreeMap<String, String>,
    pub steps: usize,
    pub marks: usize,
    /// Some steps, phases or marks may be gone, so their counts are lower bounds.
    pub history_is_incomplete: bool,
    #[serde(skip_deserializing)]
    pub gaps: Vec<GapReport>,
    pub damage: Vec<String>,
    pub remarks: Vec<String>,
    /// What the recording should have held and does not.
    #[serde(skip_deserializing)]
    pub unseen: Vec<Blind>,
    /// Where single events begin, if a budget took the earlier ones.
    pub detail_begins_seq: Option<u64>,
    /// Events before that point which the filter might select. They are left out.
    pub undecided_events: u64,
    pub system: Option<SystemReport>,
    #[serde(skip_deserializing)]
    pub series: Vec<SeriesReport>,
    /// Phases and lifetimes were not looked for.
    #[serde(skip)]
    pub is_brief: bool,
    /// What the process adds to its run's total. A saved summary has none.
    #[serde(skip)]
    pub footprint: Option<Footprint>,
}

/// Totals are `None` where they are unknown, or where the filter selects none of the pool's events.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolReport {
    pub name: String,
    pub allocations: u64,
    pub frees: u64,
    pub ooms: u64,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_active_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub final_allocated_bytes: Option<u64>,
    pub final_reserved_bytes: Option<u64>,
    /// The event that first reached the peak of allocated; `None` if the pool opened with it.
    pub peak_seq: Option<u64>,
    pub peak_time_us: Option<u64>,
    pub peak_phase: Option<String>,
    pub peak_step: Option<u64>,
    pub opening_allocated_bytes: u64,
    pub segments_reserved: u64,
    pub segments_released: u64,
    pub allocator: Option<String>,
    pub capacity_bytes: Option<u64>,
    /// What the totals mean, where that is not the usual.
    pub caveat: Option<String>,
    /// A saved summary has none: see [`PoolReport::description`].
    #[serde(skip)]
    pub described: Option<Description>,
    /// As [`is_prelude`].
    #[serde(rename = "until_tensors")]
    pub is_prelude: bool,
    /// Set for a light heap. Its totals, its counts and its sizes are then estimates, apart from
    /// `ooms` and a phase's `allocations`, which count events.
    pub sample_interval_bytes: Option<u64>,
    pub estimated: bool,
    /// One standard error of a light heap's peak and of its final total, at most.
    pub peak_error_bytes: Option<u64>,
    pub final_error_bytes: Option<u64>,
    /// As [`Description::is_beside_tensors`].
    pub beside_tensors: bool,
    /// False where the sizes of requests are really those of their blocks.
    pub has_request_sizes: bool,
    pub requested_bytes: u64,
    pub largest_request_bytes: Option<u64>,
    /// By powers of two.
    #[serde(skip_deserializing)]
    pub request_sizes: Vec<SizeBin>,
    pub phases: Vec<PhaseReport>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub lifetimes: Option<Lifetimes>,
}

#[derive(Debug, Clone, Serialize)]
pub struct GapReport {
    pub seq: u64,
    pub events: Option<u64>,
    pub cause: String,
}

/// An imported series of sizes.
#[derive(Debug, Clone, Serialize)]
pub struct SeriesReport {
    pub name: String,
    pub points: usize,
    pub first_bytes: u64,
    pub last_bytes: u64,
    pub least_bytes: u64,
    pub peak_bytes: u64,
    /// It stands for one GPU, container or process of a log.
    pub is_member: bool,
    pub limit_bytes: Option<u64>,
}

impl TraceSummary {
    pub fn of(trace: &Trace, request: &Request, progress: &Progress) -> TraceSummary {
        let (meta, filter) = (trace.meta(), &request.filter);
        let (process, tally) = (&meta.process, Tally::of(trace, filter, progress));
        let spans = SpanIndex::new(meta);
        let pools = filter.pools(meta);
        let pools =
            pools.map(|pool| PoolReport::of(trace, pool, &tally, &spans, request, progress));
        let pools = pools.collect();
        let main_pool = filter.pool().map_or_else(|| outcome::main_pool(trace), |id| meta.pool(id));
        let gaps = meta.gaps.iter().map(|(at, gap)| GapReport {
            seq: at.seq,
            events: gap.events,
            cause: gap.cause.clone(),
        });
        TraceSummary {
            path: trace.path().display().to_string(),
            unreadable: None,
            command: process.command.clone(),
            labels: meta.labels.clone(),
            outcome: Outcome::of(trace),
            events: Some(tally.events()),
            lost_events: lost_events(trace),
            pools,
            main_pool: main_pool.map(|pool| pool.name.clone()),
            source: known(&process.source),
            run_id: known(&process.run_id),
            host: known(&process.host),
            pid: process.pid,
            parent_pid: process.parent_pid,
            rank: process.rank,
            working_directory: known(&process.working_directory),
            start_unix_us: process.start_unix_us,
            duration_us: duration_us(trace, &tally),
            first_event_us: tally.time_us.map(|(first, _)| first),
            last_event_us: tally.time_us.map(|(_, last)| last),
            versions: process.versions.iter().cloned().collect(),
            environment: process.environment.iter().cloned().collect(),
            steps: meta.step_count(),
            marks: meta.marks.len(),
            history_is_incomplete: history_is_incomplete(trace),
            gaps: gaps.collect(),
            damage: trace.damage().iter().map(ToString::to_string).collect(),
            remarks: meta.remarks.clone(),
            unseen: unseen::of(trace),
            detail_begins_seq: trace.detail_begins(),
            undecided_events: tally.undecided_events,
            is_brief: request.brief,
            footprint: filter.takes_any_place().then(|| Footprint::of(trace)),
            system: SystemReport::of(trace, filter),
            series: SeriesReport::all(trace),
        }
    }

    /// The row of an input that cannot be read.
    pub fn unreadable(path: &Path, error: &Error) -> TraceSummary {
        let (path, unreadable) = (path.display().to_string(), Some(error.to_string()));
        TraceSummary { path, unreadable, ..TraceSummary::default() }
    }

    pub fn main_pool(&self) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| Some(&pool.name) == self.main_pool.as_ref())
    }

    /// `None` if none of the pool's events were selected.
    pub fn weight(&self, pool: &PoolReport) -> Option<Weight> {
        let process = self.pools.iter().map(PoolReport::description);
        Some(Weight::new(pool.description(), pool.is_prelude, pool.peak_allocated_bytes?, process))
    }

    pub fn peak_rss(&self) -> Option<PeakRss> {
        let system = self.system.as_ref()?;
        let is_exact = system.peak_rss_is_exact;
        Some(PeakRss { bytes: system.peak_rss_bytes?, time_us: None, is_exact })
    }
}

impl PoolReport {
    /// What the pool is. For a saved summary, that is what the pool's declaration would imply.
    pub fn description(&self) -> Description {
        let declared = || Pool { name: self.name.clone(), ..Pool::default() };
        self.described.unwrap_or_else(|| {
            let mut implied = Description::implied(&declared(), &[]);
            implied.sample_interval_bytes = self.sample_interval_bytes;
            implied.is_beside_tensors = self.beside_tensors;
            implied
        })
    }

    fn of(
        trace: &Trace,
        pool: &Pool,
        tally: &Tally,
        spans: &SpanIndex,
        Request { filter, lifetimes, brief }: &Request,
        progress: &Progress,
    ) -> PoolReport {
        let nothing = PoolTally::default();
        let own = tally.pools.get(&pool.id).unwrap_or(&nothing);
        let stats = &own.stats;
        // What a pool held before its first event belongs to the whole trace, and to no selection.
        let unfiltered = filter.takes_any_place() && filter.takes_any_kind_and_size();
        let opening = unfiltered.then_some(pool.opening);
        let opening_bytes = opening.map(|totals| totals.allocated_bytes);
        let peak = stats.peak_allocated.filter(|peak| Some(peak.bytes) >= opening_bytes);
        let peak_span = peak.and_then(|peak| spans.at_event(trace, peak.seq));
        let closing = stats.closing.or(opening);
        let mut sizes = Histogram::<2>::default();
        own.sizes.values().for_each(|b| sizes.add(b.smallest_bytes, b.count, b.total_bytes));
        let (description, sampling) =
            (trace.meta().description(pool.id), trace.meta().sampling(pool.id));
        let error = |bytes: Option<u64>| Some(sampling?.error_bytes(bytes?));
        let mut report = PoolReport {
            name: pool.name.clone(),
            allocations: stats.count(Kind::Allocate),
            frees: stats.count(Kind::Free),
            ooms: stats.count(Kind::Failed),
            peak_allocated_bytes: peak.map(|peak| peak.bytes).or(opening_bytes),
            peak_active_bytes: stats.peak_active_bytes.max(opening.map(|t| t.active_bytes())),
            peak_reserved_bytes: stats
                .peak_reserved_bytes
                .max(opening.and_then(|t| t.reserved_bytes)),
            final_allocated_bytes: closing.map(|totals| totals.allocated_bytes),
            final_reserved_bytes: closing.and_then(|totals| totals.reserved_bytes),
            peak_seq: peak.map(|peak| peak.seq),
            peak_time_us: peak.and_then(|peak| peak.time_us),
            peak_phase: phases::path(trace.meta(), peak_span),
            peak_step: phases::step(trace.meta(), peak_span),
            opening_allocated_bytes: pool.opening.allocated_bytes,
            segments_reserved: stats.count(Kind::SegmentReserved),
            segments_released: stats.count(Kind::SegmentReleased),
            allocator: known(&pool.allocator),
            capacity_bytes: pool.capacity_bytes,
            caveat: caveat(trace.meta(), pool).map(str::to_owned),
            described: Some(description),
            sample_interval_bytes: description.sample_interval_bytes,
            estimated: sampling.is_some(),
            peak_error_bytes: error(peak.map(|peak| peak.bytes).or(opening_bytes)),
            final_error_bytes: error(closing.map(|totals| totals.allocated_bytes)),
            beside_tensors: description.is_beside_tensors,
            is_prelude: is_prelude(pool),
            has_request_sizes: pool.has_request_sizes,
            requested_bytes: own.requests().map_or(0, |all| all.total_bytes),
            largest_request_bytes: own.requests().map(|all| all.largest_bytes),
            request_sizes: sizes.bins(),
            phases: if *brief {
                Vec::new()
            } else {
                phase_reports(trace, pool.id, filter, progress)
            },
            lifetimes: lifetimes.then(|| Lifetimes::of(trace, pool, filter, progress)).flatten(),
        };
        if let Some(sampling) = sampling {
            let all = light::Estimates::of(trace, pool.id, sampling, filter);
            (report.allocations, report.frees) = (all.allocations(), all.frees());
            (report.requested_bytes, report.request_sizes) = (all.requested_bytes, all.sizes());
        }
        report
    }
}

impl SeriesReport {
    fn all(trace: &Trace) -> Vec<SeriesReport> {
        let members = trace.meta().members().map(|own| (&own.series, own.limit_bytes));
        let members: foldhash::HashMap<_, _> = members.collect();
        let series = trace.meta().series.iter();
        series
            .filter_map(|(name, points)| SeriesReport::of(name, points, members.get(name)))
            .collect()
    }

    /// `member` holds a member's limit.
    fn of(name: &str, points: &[Point], member: Option<&Option<u64>>) -> Option<SeriesReport> {
        let sizes = || points.iter().map(|point| point.bytes);
        Some(SeriesReport {
            name: name.to_owned(),
            points: points.len(),
            first_bytes: sizes().next()?,
            last_bytes: sizes().next_back()?,
            least_bytes: sizes().min()?,
            peak_bytes: sizes().max()?,
            is_member: member.is_some(),
            limit_bytes: member.copied().flatten(),
        })
    }
}

/// What a pool's totals mean, where that is not the usual.
pub fn caveat(meta: &Meta, pool: &Pool) -> Option<&'static str> {
    let description = meta.description(pool.id);
    match pool.basis {
        _ if description.is_beside_tensors => Some(
            "Estimated from a sample of the blocks, without the tensors; `--heap exact` records all.",
        ),
        Basis::SinceStart if description.sampling().is_some() => Some(
            "Estimated from a sample of the blocks allocated since the recording began; older ones \
             are left out.",
        ),
        _ if description.sampling().is_some() => {
            Some("Estimated from a sample of the blocks; `record --heap exact` records them all.")
        }
        Basis::Summed | Basis::Reported => None,
        Basis::SinceStart => Some(
            "Totals count only blocks allocated since the recording began; older ones are left out.",
        ),
        Basis::UntilTensors => {
            Some("Recorded in full only until the first tensor; `--pools heap,tensors` goes on.")
        }
        Basis::Paddle => Some(
            "Paddle reads allocated before each allocation, so the true peak may be higher; its \
             reserved is the peak so far, and never falls.",
        ),
    }
}

fn duration_us(trace: &Trace, tally: &Tally) -> Option<u64> {
    let meta = trace.meta();
    let notes = [meta.ending.map(|last| last.0), meta.samples.last().map(|last| last.0)];
    let notes = notes.into_iter().chain([meta.marks.last().map(|last| last.0)]).flatten();
    // Where only some events have times, the pieces do not say, and the tally has looked.
    let events = [trace.whole().and_then(|whole| whole.time_us), tally.time_us];
    let events = events.into_iter().flatten().map(|(_, last)| last);
    let points = meta.series.iter().filter_map(|(_, points)| points.last()?.time_us);
    notes.filter_map(|at| at.time_us).chain(events).chain(points).max()
}

fn history_is_incomplete(trace: &Trace) -> bool {
    let meta = trace.meta();
    meta.history_was_thinned() || !meta.gaps.is_empty() || !trace.damage().is_empty()
}

/// The events in gaps and damaged parts; `None` if some were lost uncounted.
fn lost_events(trace: &Trace) -> Option<u64> {
    let damaged = trace.damage().into_iter().filter_map(|damage| damage.seqs);
    let damaged = damaged.map(|seqs| (seqs.end < u64::MAX).then(|| seqs.end - seqs.start));
    let gaps = trace.meta().gaps.iter().map(|(_, gap)| gap.events);
    gaps.chain(damaged).try_fold(0u64, |sum, events| Some(sum.saturating_add(events?)))
}

fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}
