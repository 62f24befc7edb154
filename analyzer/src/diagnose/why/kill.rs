//! The last seconds of a process whose end no failed allocation explains.

use poolscope_schema::PoolId;
use poolscope_schema::note::{Pool, Sample};
use serde::Serialize;

use super::Cause;
use super::account::MAX_HOLDERS;
use super::cause::host_limit;
use super::resident::Resident;
use crate::analysis::moment::Moment;
use crate::analysis::outcome::{self, Outcome};
use crate::analysis::reach::is_prelude;
use crate::analysis::sites::Site;
use crate::analysis::state::States;
use crate::analysis::top::{self, By, Top};
use crate::trace::{At, Trace};

const WINDOW_US: u64 = 10_000_000;
const MAX_READINGS: usize = 6;
/// A process this near its limit is taken to have met it.
const NEAR_SHARE: f64 = 0.9;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Kill {
    /// What took most of the limit: live blocks, the pool's idle memory, or memory outside the
    /// pool. `Unknown` if nothing shows that memory ran out.
    pub cause: Cause,
    /// The pool of host memory, if one was recorded.
    pub pool: Option<String>,
    pub time_us: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// The limit is a cgroup's, not the machine's memory.
    pub limit_is_cgroup: bool,
    /// Some of the last samples, and then the pool at its last event.
    pub readings: Vec<Reading>,
    /// These four add up to the use at the last census, or without one at the last sample. Live
    /// blocks count only as far as they are resident.
    pub live_bytes: Option<u64>,
    pub idle_bytes: Option<u64>,
    pub outside_pool_bytes: Option<u64>,
    pub other_processes_bytes: Option<u64>,
    /// How much the pool grew after the last sample.
    pub late_growth_bytes: u64,
    /// The sites that grew since the first reading, by how much they did.
    pub grew: Vec<Site>,
    pub holders: Vec<Site>,
    /// The same two lists, with a site that holds most of the memory split into its parts.
    pub grew_rows: Vec<Site>,
    pub holder_rows: Vec<Site>,
    pub sites_by: Option<By>,
    pub sites_are_estimated: bool,
    /// The process gave up because the kernel refused it a mapping.
    #[serde(skip)]
    pub lacked_mapping: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Reading {
    pub seq: u64,
    pub time_us: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub rss_bytes: Option<u64>,
    /// What counts against the limit: the cgroup's use, or the machine's.
    pub used_bytes: Option<u64>,
}

impl Kill {
    pub(super) fn of(
        trace: &Trace,
        pool: Option<PoolId>,
        outcome: &Outcome,
        resident: Option<&Resident>,
        remarks: &mut Vec<String>,
    ) -> Kill {
        let meta = trace.meta();
        let on_host = meta
            .pools_where(|own| !own.is_on_device())
            .filter(|own| pool.map_or(!is_prelude(own), |id| id == own.id));
        let pool = on_host.max_by_key(|pool| outcome::peak_allocated_bytes(trace, pool));
        let limit_bytes = host_limit(trace);
        let is_limit = |(_, sample): &(At, Sample)| {
            limit_bytes.is_some() && sample.cgroup_limit_bytes == limit_bytes
        };
        let last_event_us = trace.whole().and_then(|whole| whole.time_us).map(|(_, last)| last);
        let notes_us = meta
            .ending
            .map(|(at, _)| at)
            .into_iter()
            .chain(meta.samples.last().map(|sample| sample.0));
        let mut kill = Kill {
            pool: pool.map(|pool| pool.name.clone()),
            time_us: notes_us.filter_map(|at| at.time_us).chain(last_event_us).max(),
            limit_bytes,
            limit_is_cgroup: meta.samples.iter().any(is_limit),
            lacked_mapping: !outcome.oom_killed && outcome::refused_mapping_bytes(trace).is_some(),
            ..Default::default()
        };
        let mut states = pool.map(|pool| States::new(trace, pool.id));
        kill.read_samples(trace, &mut states);
        let sampled = kill.readings.last().copied().unwrap_or_default();
        let end =
            reading(&mut states, At { seq: trace.end_seq(), time_us: last_event_us, thread: None });
        if end.allocated_bytes.is_some() && (end.seq > sampled.seq || kill.readings.is_empty()) {
            kill.readings.push(Reading { time_us: end.time_us.max(sampled.time_us), ..end });
        }
        kill.divide(&sampled, &end, resident);
        kill.judge(resident.is_some(), outcome);
        if let Some(pool) = pool {
            kill.find_sites(trace, pool, remarks);
        }
        kill
    }

    fn read_samples(&mut self, trace: &Trace, states: &mut Option<States>) {
        // A sample taken after the kill shows a process that is already gone.
        let samples = &trace.meta().samples;
        let alive =
            samples.iter().rposition(|(_, sample)| sample.rss_bytes.is_some_and(|bytes| bytes > 0));
        let samples = &samples[..alive.map_or(samples.len(), |last| last + 1)];
        let from_us =
            samples.last().and_then(|(at, _)| at.time_us).unwrap_or(0).saturating_sub(WINDOW_US);
        let recent =
            &samples[samples.partition_point(|(at, _)| at.time_us.unwrap_or(0) < from_us)..];
        let shown = recent.len().min(MAX_READINGS);
        for number in 0..shown {
            let (at, sample) = &recent[number * (recent.len() - 1) / (shown - 1).max(1)];
            let used_bytes = if self.limit_is_cgroup {
                sample.cgroup_used_bytes
            } else {
                sample.machine_used_bytes
            };
            self.readings.push(Reading {
                rss_bytes: sample.rss_bytes,
                used_bytes,
                ..reading(states, *at)
            });
        }
    }

    fn divide(&mut self, sampled: &Reading, end: &Reading, resident: Option<&Resident>) {
        self.late_growth_bytes =
            end.allocated_bytes.unwrap_or(0).saturating_sub(sampled.allocated_bytes.unwrap_or(0));
        let Some(rss_bytes) = resident.map(|own| own.rss_bytes).or(sampled.rss_bytes) else {
            return;
        };
        (self.live_bytes, self.idle_bytes) = match resident.filter(|_| self.pool.is_some()) {
            Some(resident) => (Some(resident.parts.live_bytes), Some(resident.parts.idle_bytes)),
            None => {
                let live = sampled.allocated_bytes.map(|bytes| bytes.min(rss_bytes));
                let least = live.unwrap_or(0);
                (live, sampled.reserved_bytes.map(|bytes| bytes.clamp(least, rss_bytes) - least))
            }
        };
        let in_pool = self.live_bytes.unwrap_or(0).saturating_add(self.idle_bytes.unwrap_or(0));
        self.outside_pool_bytes = Some(rss_bytes.saturating_sub(in_pool));
        let both = sampled.used_bytes.zip(sampled.rss_bytes);
        self.other_processes_bytes = both.map(|(used, own)| used.saturating_sub(own));
    }

    /// Finds the cause. A census's account already holds what the pool took after it.
    fn judge(&mut self, has_census: bool, outcome: &Outcome) {
        if self.outside_pool_bytes.is_none() {
            return;
        }
        let late_bytes = if has_census { 0 } else { self.late_growth_bytes };
        let live_bytes = self.live_bytes.unwrap_or(0).saturating_add(late_bytes);
        let rest = [self.idle_bytes, self.outside_pool_bytes, self.other_processes_bytes];
        let used_bytes = rest.into_iter().flatten().fold(live_bytes, u64::saturating_add);
        let is_near =
            self.limit_bytes.is_some_and(|limit| used_bytes as f64 >= NEAR_SHARE * limit as f64);
        if !is_near && !outcome.oom_killed {
            return;
        }
        let (own, others) =
            (self.outside_pool_bytes.unwrap_or(0), self.other_processes_bytes.unwrap_or(0));
        // Without a pool, all of the process's own memory counts as live.
        let (live, outside) = match self.pool {
            Some(_) => (live_bytes, own.saturating_add(others)),
            None => (own, others),
        };
        let idle = self.idle_bytes.unwrap_or(0);
        // Memory can fill between two samples. What no reading accounts for could be anything.
        let unseen = self.limit_bytes.unwrap_or(0).saturating_sub(used_bytes);
        let shares = [
            (unseen, Cause::Unknown),
            (outside, Cause::OutsidePool),
            (idle, Cause::Fragmented),
            (live, Cause::Exhausted),
        ];
        self.cause =
            shares.into_iter().max_by_key(|share| share.0).map_or(Cause::Unknown, |share| share.1);
    }

    fn find_sites(&mut self, trace: &Trace, pool: &Pool, remarks: &mut Vec<String>) {
        let first_seq =
            self.readings.first().filter(|_| self.readings.len() > 1).map_or(0, |first| first.seq);
        let first_seq = first_seq.max(trace.detail_begins().unwrap_or(0));
        let since = first_seq.checked_sub(1).map_or(Moment::Start, Moment::Seq);
        let rank = |since| {
            Top::of(
                trace,
                pool.id,
                &top::Request { at: Moment::End, since, limit: MAX_HOLDERS, ..Default::default() },
            )
        };
        let sites = |top: Top| {
            [top.sites, top.rows]
                .map(|rows| rows.into_iter().map(|row| row.site).collect::<Vec<_>>())
        };
        match rank(None) {
            Ok(mut top) => {
                remarks.append(&mut top.remarks);
                (self.sites_by, self.sites_are_estimated) = (Some(top.by), top.estimated);
                [self.holders, self.holder_rows] = sites(top);
                [self.grew, self.grew_rows] = rank(Some(since)).map(sites).unwrap_or_default();
            }
            Err(error) => remarks.push(error.to_string()),
        }
    }
}

fn reading(states: &mut Option<States>, at: At) -> Reading {
    let totals =
        states.as_mut().and_then(|states| states.at(at.seq).ok()).map(|state| state.totals);
    Reading {
        seq: at.seq,
        time_us: at.time_us,
        allocated_bytes: totals.map(|totals| totals.allocated_bytes),
        reserved_bytes: totals.and_then(|totals| totals.reserved_bytes),
        ..Default::default()
    }
}
