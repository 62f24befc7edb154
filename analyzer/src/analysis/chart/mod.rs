//! The numbers behind the charts, in an amount that does not grow with the trace.

mod density;
mod gather;
mod lines;
mod resident;
mod roles;
#[cfg(test)]
mod tests;
mod timeline;

pub use density::Density;
pub use gather::{Failure, Level, Slice};
use gather::{Gathered, Plan};
pub use lines::{Contender, LineChart, Overlay};
use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Kind, Totals};
pub use resident::{PartBand, ResidentChart};
pub use roles::RoleChart;
use serde::Serialize;
pub use timeline::{Band, Gauge, Hole, Landmarks, Line, Timeline, XAxis};

use super::moment::{failures, outlined_failures};
use super::phases::{self, SpanIndex};
use super::summary::{PoolTally, Tally, caveat};
use crate::analysis::reach::{Reach, is_prelude};
use crate::scan::{Filter, Progress, fold_pieces};
use crate::trace::Trace;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub struct Options {
    pub axis: XAxis,
    pub log_sizes: bool,
    /// The width of the chart, and the height of its density.
    pub columns: u32,
    pub rows: u8,
    /// False for the curves alone.
    pub requests: bool,
    /// More requests than this are drawn as a density.
    pub most_dots: u64,
    /// With more events than this, pieces as narrow as a cell of the density are not decoded.
    pub most_decoded_events: u64,
    /// The samples to overlay.
    pub gauges: Vec<Gauge>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            axis: XAxis::Seq,
            log_sizes: false,
            columns: 1680,
            rows: 160,
            requests: true,
            most_dots: 10_000,
            most_decoded_events: 20_000_000,
            gauges: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Requests {
    Hidden,
    /// Each request's place and size.
    Dots(Vec<(u64, u64)>),
    Density(Density),
}

/// The paired chart of one pool. A filter chooses the requests and the stretch that is shown; the
/// curves follow every event in that stretch, since a filter never changes totals.
#[derive(Debug, Clone, Serialize)]
pub struct Chart {
    pub pool: String,
    pub timeline: Timeline,
    /// How many events the filter selects, and how many of them are allocations and failures.
    pub events: u64,
    pub allocations: u64,
    pub ooms: u64,
    pub requests: Requests,
    /// The smallest and the largest request.
    pub request_range_bytes: Option<(u64, u64)>,
    pub log_sizes: bool,
    /// False where the sizes of requests are really those of their blocks.
    pub has_request_sizes: bool,
    /// Some requests were placed from summaries: exactly by count, and by size to an eighth.
    pub binned: bool,
    /// The totals before the first slice, if the chart begins where the pool's record does.
    pub opening: Option<Totals>,
    pub slices: Vec<Slice>,
    pub peak: Option<ChartPeak>,
    pub failures: Vec<Failure>,
    pub landmarks: Landmarks,
    pub samples: Vec<Line>,
    pub capacity_bytes: Option<u64>,
    /// What the totals mean, where that is not the usual.
    pub caveat: Option<&'static str>,
}

/// The highest allocated total on a chart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ChartPeak {
    pub x: u64,
    pub bytes: u64,
    /// `None` if the pool opened with it.
    pub seq: Option<u64>,
    pub phase: Option<String>,
    pub step: Option<u64>,
}

impl Chart {
    pub fn of(
        trace: &Trace,
        pool: &Pool,
        filter: &Filter,
        options: &Options,
        progress: &Progress,
    ) -> Result<Chart> {
        if options.axis == XAxis::Time && trace.whole().is_some() && !trace.has(Columns::TIME) {
            return Err(Error::lacks(trace.path(), "times", "draw it with `--x seq`"));
        }
        let filter = &filter.clone().only_pool(pool.id);
        let mut tally = Tally::of(trace, filter, progress);
        let own = tally.pools.remove(&pool.id).unwrap_or_default();
        let reach = Reach::of(trace, pool.id);
        let plan = plan(trace, pool, &reach, filter, options, &tally);
        let (timeline, shown) = (plan.timeline, Filter::default().only_seqs(plan.seqs.clone()));
        let requests = empty_requests(&plan, &own, options);
        let gathered = fold_pieces(
            shown.pieces(trace),
            progress,
            || Gathered::new(requests.clone()),
            |gathered, piece, scratch| plan.add_piece(gathered, piece, scratch),
            |earlier, later| plan.merge(earlier, later),
        );

        let opening = (plan.seqs.start <= reach.seqs.start).then_some(pool.opening);
        let outlined = outlined_failures(trace, pool.id).filter(|seq| plan.seqs.contains(seq));
        let outlined =
            outlined.map(|seq| Failure { x: timeline.x_of_seq(trace, seq), request_bytes: None });
        let device = super::gpu::sampled_index(trace, pool);
        Ok(Chart {
            pool: pool.name.clone(),
            timeline,
            events: own.stats.events(),
            allocations: own.stats.count(Kind::Allocate),
            ooms: own.stats.count(Kind::Failed),
            request_range_bytes: own.requests().map(|all| (all.smallest_bytes, all.largest_bytes)),
            log_sizes: options.log_sizes,
            has_request_sizes: pool.has_request_sizes,
            binned: gathered.binned,
            opening,
            peak: peak(trace, &timeline, &gathered, opening),
            requests: gathered.requests,
            slices: gathered.slices,
            failures: outlined.chain(gathered.failures).collect(),
            landmarks: timeline.landmarks(trace),
            samples: timeline.samples(trace, &options.gauges, device),
            capacity_bytes: pool.capacity_bytes.or_else(|| capacity_at_failure(trace, pool)),
            caveat: caveat(trace.meta(), pool),
        })
    }
}

/// What the pool held and the device had free, when the device last could not serve a request.
fn capacity_at_failure(trace: &Trace, pool: &Pool) -> Option<u64> {
    let event = failures(trace, pool.id).next_back()?;
    let free_bytes = event.device_free_bytes.filter(|&bytes| bytes < event.shape.size_bytes)?;
    event.totals.reserved_bytes?.checked_add(free_bytes)
}

fn plan<'a>(
    trace: &'a Trace,
    pool: &Pool,
    reach: &Reach,
    filter: &'a Filter,
    options: &Options,
    tally: &Tally,
) -> Plan<'a> {
    // Without a filter by place the chart is as wide as the pool's record, whatever requests it shows.
    let (seqs, times) = if filter.takes_any_place() {
        let times = tally.time_us.into_iter().chain(reach.time_us);
        (reach.seqs.clone(), times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))))
    } else {
        (tally.seqs.clone().unwrap_or(0..0), tally.time_us)
    };
    let (mut from, mut to) = match options.axis {
        XAxis::Seq => (seqs.start, seqs.end.saturating_sub(1)),
        XAxis::Time => times.unwrap_or_default(),
    };
    if options.axis == XAxis::Time && !options.gauges.is_empty() && filter.takes_any_place() {
        let begins_late = trace.whole().is_some_and(|whole| whole.first_seq < reach.seqs.start);
        for time_us in trace.meta().samples.iter().filter_map(|(at, _)| at.time_us) {
            from = if begins_late { from } else { from.min(time_us) };
            to = if is_prelude(pool) { to } else { to.max(time_us) };
        }
    }
    let is_large = seqs.end.saturating_sub(seqs.start) > options.most_decoded_events;
    Plan {
        trace,
        pool: pool.id,
        filter,
        seqs,
        timeline: Timeline { axis: options.axis, from, to, columns: options.columns.max(1) },
        summarized_columns: is_large.then_some(Density::CELL_COLUMNS),
        most_dots: options.most_dots,
    }
}

fn empty_requests(plan: &Plan, own: &PoolTally, options: &Options) -> Requests {
    let has_outline = plan.trace.detail_begins().is_some_and(|seq| seq > plan.seqs.start);
    match own.requests() {
        _ if !options.requests => Requests::Hidden,
        Some(all) if all.count > options.most_dots || has_outline => {
            Requests::Density(Density::new(
                (all.smallest_bytes, all.largest_bytes),
                options.log_sizes,
                plan.timeline.columns,
                options.rows.max(1).into(),
            ))
        }
        _ => Requests::Dots(Vec::new()),
    }
}

fn peak(
    trace: &Trace,
    timeline: &Timeline,
    gathered: &Gathered,
    opening: Option<Totals>,
) -> Option<ChartPeak> {
    let opening_bytes = opening.map(|totals| totals.allocated_bytes);
    let Some(peak) = gathered.peak.filter(|peak| Some(peak.bytes) >= opening_bytes) else {
        let bytes = opening_bytes.filter(|&bytes| bytes > 0)?;
        return Some(ChartPeak { x: timeline.from, bytes, seq: None, phase: None, step: None });
    };
    let span = SpanIndex::new(trace.meta()).at_event(trace, peak.seq);
    let time_us = peak.time_us.filter(|_| timeline.axis == XAxis::Time);
    Some(ChartPeak {
        x: time_us.unwrap_or_else(|| timeline.x_of_seq(trace, peak.seq)),
        bytes: peak.bytes,
        seq: Some(peak.seq),
        phase: phases::name(trace.meta(), span).map(str::to_owned),
        step: phases::step(trace.meta(), span),
    })
}
