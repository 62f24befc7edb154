//! What can be known of a process without looking at its events.

use std::path::Path;

use poolscope_schema::note::{Ending, Sample};
use poolscope_schema::{Body, Entries, Fact, PoolId, Summary};
use serde::Serialize;

use super::readings::Readings;
use crate::analysis::outcome::{Outcome, Status};
use crate::analysis::process::peak_rss;
use crate::analysis::reach::is_prelude;
use crate::analysis::unseen::{self, Blind, Hides};
use crate::diagnose::trend::Series;
use crate::scan::Filter;
use crate::trace::{State, Tail, Trace};
use crate::units::MIB;

/// A process that ended without ever holding this much is of little interest.
const HELPER_BYTES: u64 = 8 * MIB;

/// A process, or one series of a log.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Glance {
    pub path: String,
    /// The program's name, or the series'.
    pub name: String,
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    pub host: String,
    pub run_id: String,
    pub start_unix_us: Option<u64>,
    pub status: Status,
    /// How it ended, as in "the process ...".
    pub ending: Option<String>,
    pub is_series: bool,
    pub peak_bytes: Option<u64>,
    pub pools: Vec<PoolLevel>,
    pub lost_events: u64,
    #[serde(skip)]
    pub readings: Readings,
    /// What it hides that could grow.
    #[serde(skip)]
    pub unseen: Vec<Blind>,
    /// False for a program that went on as another, and for the counts of small processes.
    #[serde(skip)]
    pub is_listed: bool,
    /// The last one.
    #[serde(skip)]
    sample: Sample,
    /// The limit that a log gives.
    #[serde(skip)]
    stated_limit_bytes: Option<u64>,
    /// The pools' levels hold just before this event.
    #[serde(skip)]
    end_seq: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PoolLevel {
    #[serde(skip)]
    id: PoolId,
    pub name: String,
    pub allocated_bytes: u64,
    pub reserved_bytes: Option<u64>,
    /// `allocated_bytes` comes from a sample of the blocks.
    pub is_estimate: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Limit {
    pub kind: LimitKind,
    pub bytes: u64,
    /// For a cgroup or a machine, this counts the other processes too.
    pub used_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitKind {
    /// The user or a log gave it, for this process alone.
    Given,
    Cgroup,
    Machine,
}

impl Glance {
    /// One for a process, and one for each series of a log.
    pub fn all(trace: &Trace) -> Vec<Glance> {
        let own = Glance::of_process(trace);
        let series = Series::members(trace, &Filter::default(), None);
        let member = |series: &Series| {
            let mut readings = Readings::default();
            // Rows without times are set a microsecond apart, which is too short for any pace.
            for (index, row) in (0..).zip(&series.rows) {
                readings.add(row.time_us.unwrap_or(index), row.peak_bytes);
            }
            Glance {
                name: series.name.clone(),
                pid: None,
                is_series: true,
                peak_bytes: series.peaks().into_iter().max(),
                readings,
                sample: Sample::default(),
                stated_limit_bytes: series.limit_bytes,
                ..own.clone()
            }
        };
        if series.is_empty() { vec![own] } else { series.iter().map(member).collect() }
    }

    fn of_process(trace: &Trace) -> Glance {
        let (meta, process, outcome) = (trace.meta(), &trace.meta().process, Outcome::of(trace));
        let program = process.command.first().filter(|name| !name.is_empty());
        let program = program.map_or(trace.path(), Path::new).file_name().unwrap_or_default();
        let pools = meta.pools.iter().filter(|pool| !is_prelude(pool)).map(|pool| PoolLevel {
            id: pool.id,
            name: pool.name.clone(),
            allocated_bytes: pool.opening.allocated_bytes,
            reserved_bytes: pool.opening.reserved_bytes,
            is_estimate: meta.sampling(pool.id).is_some(),
        });
        let mut unseen = unseen::of(trace);
        unseen.retain(|blind| matches!(blind.hides(), Hides::Process | Hides::Heap));
        let is_replaced = matches!(meta.ending, Some((_, Ending::Replaced)));
        let mut glance = Glance {
            path: trace.path().display().to_string(),
            name: program.to_string_lossy().into_owned(),
            pid: process.pid,
            rank: process.rank,
            host: process.host.clone(),
            run_id: process.run_id.clone(),
            start_unix_us: process.start_unix_us,
            status: outcome.status,
            ending: outcome.ending.filter(|_| trace.state() != State::Running),
            peak_bytes: peak_rss(trace).map(|peak| peak.bytes),
            pools: pools.collect(),
            lost_events: meta
                .gaps
                .iter()
                .map(|(_, gap)| gap.events.unwrap_or(1))
                .fold(0, u64::saturating_add),
            unseen,
            is_listed: !is_replaced && !meta.is_folded(),
            ..Glance::default()
        };
        meta.samples.iter().for_each(|(at, sample)| glance.add_sample(at.time_us, sample));
        glance.set_pools(trace.whole());
        glance
    }

    /// Takes in what the trace has gained, and returns the number of new censuses. `None` if there
    /// is more to it than new readings, so that the trace must be opened again.
    pub fn follow(&mut self, tail: &mut Tail) -> Option<usize> {
        let (mut censuses, mut is_plain) = (0, true);
        let goes_on = tail.read(|Entries { notes, facts, .. }| {
            for note in notes {
                match note.body {
                    Body::Sample(sample) => self.add_sample(note.time_us, &sample),
                    Body::Pool(_) | Body::Gap(_) | Body::Ending(_) => is_plain = false,
                    _ => {}
                }
            }
            for note in facts {
                match note.fact {
                    Fact::Census(_) => censuses += 1,
                    Fact::HighWater(mark) => {
                        self.peak_bytes = self.peak_bytes.max(Some(mark.bytes))
                    }
                    Fact::Unseen(_) | Fact::Description(_) => is_plain = false,
                    _ => {}
                }
            }
        });
        self.set_pools(tail.whole());
        (goes_on && is_plain).then_some(censuses)
    }

    /// Adds a reading of RSS that was taken at this time by the clock.
    pub fn add_reading(&mut self, unix_us: u64, rss_bytes: u64) {
        if let Some(start_us) = self.start_unix_us {
            self.readings.add(unix_us.saturating_sub(start_us), rss_bytes);
            self.peak_bytes = self.peak_bytes.max(Some(rss_bytes));
        }
    }

    fn add_sample(&mut self, time_us: Option<u64>, sample: &Sample) {
        if let Some((time_us, bytes)) = time_us.zip(sample.rss_bytes) {
            self.readings.add(time_us, bytes);
            self.peak_bytes = self.peak_bytes.max(Some(bytes));
            self.sample.clone_from(sample);
        }
    }

    fn set_pools(&mut self, whole: Option<&Summary>) {
        let Some(whole) = whole.filter(|whole| whole.end_seq > self.end_seq) else { return };
        self.end_seq = whole.end_seq;
        for pool in &mut self.pools {
            if let Some(totals) = whole.pool(pool.id).map(|own| own.closing) {
                (pool.allocated_bytes, pool.reserved_bytes) =
                    (totals.allocated_bytes, totals.reserved_bytes);
            }
        }
    }

    /// The given limit, or else whichever of the cgroup's and the machine's has less room.
    pub fn limit(&self, given_bytes: Option<u64>) -> Option<Limit> {
        let (sample, now_bytes) = (&self.sample, self.readings.last_bytes()?);
        if let Some(bytes) = given_bytes.or(self.stated_limit_bytes) {
            return Some(Limit { kind: LimitKind::Given, bytes, used_bytes: now_bytes });
        }
        let limit = |kind, bytes: Option<u64>, used_bytes: Option<u64>| {
            // The process may have grown since the sample.
            let then_bytes = sample.rss_bytes?;
            let used_bytes = used_bytes.unwrap_or(then_bytes).saturating_add(now_bytes);
            Some(Limit { kind, bytes: bytes?, used_bytes: used_bytes.saturating_sub(then_bytes) })
        };
        let limits = [
            limit(LimitKind::Cgroup, sample.cgroup_limit_bytes, sample.cgroup_used_bytes),
            limit(LimitKind::Machine, sample.machine_total_bytes, sample.machine_used_bytes),
        ];
        limits.into_iter().flatten().min_by_key(|own| own.bytes.saturating_sub(own.used_bytes))
    }

    /// The time of the last reading.
    pub fn end_unix_us(&self) -> Option<u64> {
        Some(self.start_unix_us?.saturating_add(self.readings.last_us().unwrap_or(0)))
    }

    pub fn is_helper(&self) -> bool {
        self.peak_bytes.is_some_and(|bytes| bytes < HELPER_BYTES)
    }
}
