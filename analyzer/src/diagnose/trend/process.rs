//! The trend of a whole process.
//!
//! RSS says whether the process grows, and the censuses say in which part. Live blocks are judged
//! by their own pools, which know the blocks' ages. What remains is memory that the program mapped,
//! which can leak, and idle heap, which is retention.

use std::ops::RangeInclusive;

use poolscope_schema::Fact;

use super::instants::Instant;
use super::lives::steady_rise;
use super::of_pool::ring_bytes;
use super::of_samples::{Measure, Readings};
use super::residence::{PartChange, Residence, change_of};
use super::series::{Row, Series, Subject};
use super::shape::{Course, Trajectory};
use super::site_trends::{SiteTrend, SiteTrends};
use super::split::{Footprint, LEAST_GRADUAL_SHARE};
use super::stretches::{By, MOST_WINDOWS, WINDOWS};
use super::{Findings, Trend};
use crate::analysis::outcome::{self, Status, peak_allocated_bytes};
use crate::analysis::process::{self, Part};
use crate::analysis::reach::is_prelude;
use crate::analysis::state::sum;
use crate::scan::Filter;
use crate::trace::Trace;
use crate::units::MIB;
use crate::{Error, Result};

/// RSS is read at least this often: by censuses in a young process, and by samples in any.
const WINDOW_US: [u64; 2] = [250_000, 500_000];
/// Runtimes and allocators take memory in pieces of a MiB or so, and a few of those are no leak.
pub(super) const LEAST_GROWTH_BYTES: f64 = (4 * MIB) as f64;
/// Idle memory that rose for less time than this may only be warming up.
const LASTING_US: f64 = 10e6;
/// Any process may have this much idle.
const ORDINARY_IDLE_BYTES: u64 = 16 * MIB;
/// The parts that the program holds itself, outside any pool of blocks.
const HELD: [Part; 2] = [Part::Mapped, Part::Stacks];

impl Series {
    /// The highest RSS in each window of time, without the recorder's ring. In a trace with steps,
    /// only their time counts.
    pub fn of_process(trace: &Trace, by: &By, filter: &Filter) -> Result<Series> {
        let meta = trace.meta();
        let mut readings = Readings::of(trace, Measure::Rss, None, filter);
        let mut seqs: Vec<(u64, u64)> =
            meta.samples.iter().filter_map(|(at, _)| Some((at.time_us?, at.seq))).collect();
        for (at, fact) in meta.facts.iter().filter(|(at, _)| filter.matches_note(at)) {
            if let (Fact::Census(census), Some(time_us)) = (fact, at.time_us) {
                readings.values.push((time_us, census.rss_bytes));
                seqs.push((time_us, at.seq));
            }
        }
        readings.values.sort_unstable();
        seqs.sort_unstable();
        let Some((first, last)) = readings.values.first().zip(readings.values.last()) else {
            let help = "`poolscope record` samples it twice a second";
            return Err(Error::lacks(trace.path(), "readings of RSS", help));
        };
        let steps = || meta.spans.iter().filter(|span| span.step.is_some());
        let stepped = (steps().filter_map(|step| step.begin.time_us).min())
            .zip(steps().filter_map(|step| step.end?.time_us).max())
            .filter(|_| matches!(by, By::Auto | By::Step) && meta.step_count() >= 2)
            .map(|(from, to)| (from.max(first.0), to.min(last.0)))
            .filter(|(from, to)| from < to);
        let (from_us, to_us) = stepped.unwrap_or((first.0, last.0));
        let whole_us = (to_us - from_us).saturating_add(1);
        let length_us = match by {
            By::Time(Some(length_us)) => (*length_us).max(whole_us / MOST_WINDOWS),
            _ => (whole_us / 20).clamp(WINDOW_US[0], WINDOW_US[1]).max(whole_us / WINDOWS),
        };
        let length_us = length_us.min(whole_us / 2).max(1);

        let (mut rows, mut read) = (Vec::<Row>::new(), 0);
        for window in 0..whole_us / length_us {
            let begin_us = from_us + window * length_us;
            let times = begin_us..begin_us.saturating_add(length_us);
            let highest = readings.highest(Some(&times));
            read += usize::from(highest.is_some());
            let latest = |all: &[(u64, u64)]| {
                all[..all.partition_point(|own| own.0 < times.end)].last().map_or(0, |own| own.1)
            };
            let rss_bytes = highest.unwrap_or_else(|| latest(&readings.values));
            rows.push(Row {
                label: window.to_string(),
                time_us: Some(begin_us),
                peak_bytes: rss_bytes.saturating_sub(ring_bytes(trace, latest(&seqs))),
                system_bytes: Some(rss_bytes),
                ..Row::default()
            });
        }
        let fewest = rows.len() - rows.len() / 10;
        while let [.., before, last] = &rows[..]
            && last.peak_bytes < before.peak_bytes - before.peak_bytes / 10
            && rows.len() > fewest
        {
            rows.pop();
        }
        Ok(Series {
            name: format!("peak RSS of each window of {}", crate::units::duration(length_us)),
            point: "window",
            pool: Some(process::POOL.to_owned()),
            system: Some("RSS"),
            subject: Subject::Process { readings: read },
            limit_bytes: readings.limit_bytes,
            peak_rss_bytes: process::peak_rss(trace).map(|peak| peak.bytes),
            unrecorded_rise_bytes: unrecorded_rise_bytes(trace, &readings.values, from_us..=to_us),
            ran_out: outcome::status(trace) == Status::Oom,
            rows,
            ..Series::default()
        })
    }
}

/// A pool can be judged in a run that is too short for a verdict on RSS. If the heap is not recorded
/// beside it, the few `readings` are all that could show a leak there.
fn unrecorded_rise_bytes(
    trace: &Trace,
    readings: &[(u64, u64)],
    times_us: RangeInclusive<u64>,
) -> Option<u64> {
    let meta = trace.meta();
    outcome::main_pool(trace).filter(|pool| !meta.description(pool.id).is_mappings())?;
    if meta.pools_where(|own| own.is_heap()).any(|heap| !is_prelude(heap)) {
        return None;
    }
    let (from_us, to_us) = times_us.into_inner();
    let judged_us = from_us + (to_us - from_us) / 10..=to_us;
    let judged = readings.iter().filter(|own| judged_us.contains(&own.0));
    let bytes: Vec<u64> = judged.map(|own| own.1).collect();
    let pools = meta.outermost_host_pools().filter(|pool| !is_prelude(pool));
    let peaks = pools.map(|pool| peak_allocated_bytes(trace, pool));
    let known_bytes = sum(peaks.chain([ring_bytes(trace, trace.end_seq())]));
    let rise_bytes =
        steady_rise(&bytes, LEAST_GROWTH_BYTES as u64 / 2)?.saturating_sub(known_bytes);
    (rise_bytes as f64 >= LEAST_GROWTH_BYTES).then_some(rise_bytes)
}

/// What grows in a process. `pools` are the trends of its pools on the host, mappings included.
pub(super) fn findings(
    trace: &Trace,
    series: &Series,
    shape: Option<&Trajectory>,
    pools: &[&Trend],
) -> Findings {
    let mut found = from_pools(trace, series, pools);
    let course = shape.map(|shape| shape.course);
    let host_pools = trace.meta().outermost_host_pools().filter(|pool| !is_prelude(pool));
    let live_bytes = host_pools.map(|pool| peak_allocated_bytes(trace, pool)).max().unwrap_or(0);
    let may_be_idle = series.peak_rss_bytes.is_some_and(|rss| is_far_above(rss, live_bytes));
    // The censuses cost a pass over the events, which a level process does not need.
    let is_needed =
        may_be_idle || found.slopes.is_some() || course.is_some_and(|c| c != Course::Level);
    let Some(residence) = is_needed.then(|| Residence::of(trace)).flatten() else { return found };
    found.parts = residence.changes(series);
    found.footprint = idle_at_peak(&residence, series, live_bytes);

    let Some(shape) =
        shape.filter(|own| matches!(own.course, Course::Growing | Course::LevelledOff))
    else {
        return found;
    };
    let risen: f64 = found.parts.iter().map(|own| own.change_bytes.max(0) as f64).sum();
    let level = series.rows.last().map_or(0.0, |row| row.peak_bytes as f64);
    let share_of = |parts: &[Part], least: f64| {
        let bytes = change_of(&found.parts, parts);
        (bytes >= LEAST_GROWTH_BYTES.max(least * level).max(risen / 3.0)).then(|| bytes / risen)
    };
    let still_growing = shape.course == Course::Growing;
    if let Some(share) = share_of(&[Part::Idle, Part::Unexplained], LEAST_GRADUAL_SHARE) {
        let is_spare = |own: &&PartChange| matches!(own.part, Part::Idle | Part::Unexplained);
        // An idle peak says more than the rise to it, unless that went on for long.
        let is_brief =
            series.spacing_us().is_none_or(|us| us * (series.rows.len() as f64) < LASTING_US);
        found.footprint = found.footprint.take().filter(|_| is_brief).or(Some(Footprint {
            measure: "RSS",
            growth_bytes: (share * risen) as u64,
            still_growing,
            left_by_burst: false,
            at_peak: false,
            part: found.parts.iter().find(is_spare).map(|own| own.part),
            slopes: shape.slopes(),
        }));
    }
    // The pool of mappings knows its blocks' ages, so its word counts wherever it sees the rise.
    let sees_it = |pool: &&Trend| {
        let rise = pool.split.map_or(0.0, |split| split.live_bytes as f64) * pool.touched_share;
        pool.series.description.is_mappings()
            && pool.shape.as_ref().is_some_and(|shape| shape.course == Course::Growing)
            && rise >= change_of(&found.parts, &HELD) / 2.0
    };
    if let Some(share) =
        share_of(&HELD, 0.01).filter(|_| still_growing && !pools.iter().any(sees_it))
    {
        let own = shape.slopes().map(|slope| slope * share);
        found.own_slope = Some(own[1]);
        found.slopes = Some(add(found.slopes, own));
        add_holders(&mut found.sites, &residence, series);
    }
    found.is_accounted_for = change_of(&found.parts, &[Part::Files, Part::Recorder]) > 0.9 * risen
        || risen < LEAST_GROWTH_BYTES / 2.0;
    found
}

fn add(sum: Option<[f64; 3]>, more: [f64; 3]) -> [f64; 3] {
    [0, 1, 2].map(|at| sum.map_or(0.0, |sum| sum[at]) + more[at])
}

fn is_far_above(bytes: u64, live_bytes: u64) -> bool {
    bytes > live_bytes.saturating_mul(2).saturating_add(ORDINARY_IDLE_BYTES)
}

/// The pools' growth and call sites, in resident bytes and for each point of `series`.
fn from_pools(trace: &Trace, series: &Series, pools: &[&Trend]) -> Findings {
    let mut found = Findings::default();
    for pool in pools.iter().filter(|pool| pool.growth_slope.is_none() || pool.is_resident()) {
        let points = match series.spacing_us().zip(pool.series.spacing_us()) {
            Some((own_us, pool_us)) => own_us / pool_us,
            None => pool.series.rows.len() as f64 / series.rows.len() as f64,
        };
        let factor = points * pool.touched_share;
        // A pool that grows inside another that grows is counted there.
        let is_inside = |outer: &&Trend| {
            let outer_id = outer.series.pool_id.filter(|_| outer.growth_slope.is_some());
            let includes = |id| trace.meta().description(id).sample_interval_bytes.is_none();
            outer_id
                .is_some_and(|id| pool.series.description.draws_from == Some(id) && includes(id))
        };
        if pools.iter().any(is_inside) {
            continue;
        }
        if let Some(slopes) = pool.growth_slopes {
            found.slopes = Some(add(found.slopes, slopes.map(|slope| slope * factor)));
        }
        let scaled = |row: &SiteTrend| row.scaled(pool.touched_share, points);
        found.sites.sites.extend(pool.sites.iter().map(scaled));
        found.sites.rows.extend(pool.rows.iter().map(scaled));
    }
    found.sites.rank();
    let leader = found.sites.rows.first().map(|row| &row.site.name);
    let has_leader = |pool: &&&Trend| pool.rows.first().map(|row| &row.site.name) == leader;
    found.command = pools.iter().filter(has_leader).find_map(|pool| pool.command.clone());
    found
}

/// Judges the holders of mappings and stacks by what the censuses saw of them.
fn add_holders(trends: &mut SiteTrends, residence: &Residence, series: &Series) {
    let instant =
        |(row, own): (usize, &Row)| Instant { next_seq: 0, bytes: 0, row, time_us: own.time_us };
    let instants: Vec<Instant> = series.rows.iter().enumerate().map(instant).collect();
    for (holder, history) in residence.histories(series, &HELD) {
        let Some(trend) = SiteTrend::of(holder.site.clone(), &history, 1.0) else { continue };
        if (trend.site.bytes as f64) < LEAST_GROWTH_BYTES / 4.0 {
            continue;
        }
        let trend = trend.with_curve(&history, &instants);
        for list in [&mut trends.sites, &mut trends.rows] {
            list.retain(|other| other.site.name != trend.site.name);
            list.push(trend.clone());
        }
    }
    trends.rank();
}

/// A peak that was mostly idle heap, and far more than the live blocks ever needed.
fn idle_at_peak(residence: &Residence, series: &Series, live_bytes: u64) -> Option<Footprint> {
    let peak = residence.during(series).max_by_key(|point| point.rss_bytes)?;
    let live_bytes =
        residence.during(series).map(|own| own.parts.live_bytes).fold(live_bytes, u64::max);
    let idle_bytes = peak.parts.idle_bytes;
    (idle_bytes > peak.rss_bytes / 2 && is_far_above(idle_bytes, live_bytes)).then_some(Footprint {
        measure: "RSS",
        growth_bytes: idle_bytes,
        still_growing: false,
        left_by_burst: false,
        at_peak: true,
        part: Some(Part::Idle),
        slopes: [0.0; 3],
    })
}
