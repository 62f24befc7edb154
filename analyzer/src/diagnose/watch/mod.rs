//! How the processes of a run stand now: their memory against its limit, and the time left.
//!
//! A [`Glance`] is cheap, and is brought up to date from what a trace has gained. [`Findings`] take
//! a pass over the whole trace, so they are older. A [`View`] joins the two.

mod findings;
mod glance;
mod readings;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::path::Path;

use serde::Serialize;

pub use findings::{Census, Findings, Question, SiteGrowth};
pub use glance::{Glance, Limit, LimitKind, PoolLevel};
pub use readings::Readings;

use super::trend::Verdict;
use crate::analysis::outcome::Status;
use crate::analysis::unseen::Blind;

/// All processes at one instant.
#[derive(Debug, Serialize)]
pub struct View<'a> {
    pub unix_us: u64,
    /// Those that run come first, and of them the most alarming.
    pub processes: Vec<Watched<'a>>,
    pub unseen: Vec<Blind>,
    /// Why some files could not be read, or not all of them.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Watched<'a> {
    /// The input that it was found in.
    #[serde(skip)]
    pub input: &'a Path,
    #[serde(flatten)]
    pub glance: &'a Glance,
    /// The latest reading: of RSS, unless this is a series of a log.
    pub bytes: Option<u64>,
    pub limit: Option<Limit>,
    /// How fast its memory grows, if it does.
    pub growth_bytes_per_second: Option<f64>,
    /// That pace is the last minute's, because the whole run shows none as fast.
    pub is_surging: bool,
    pub time_left: Option<TimeLeft>,
    pub findings: Option<&'a Findings>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct TimeLeft {
    pub time_us: u64,
    /// What runs out, where that is not the process's limit: a GPU's pool, for example.
    pub subject: Option<String>,
    /// How many other processes grow towards the same limit.
    pub others_growing: usize,
}

impl<'a> Watched<'a> {
    /// `limit_bytes` takes the place of the limit that the trace states.
    pub fn new(
        input: &'a Path,
        glance: &'a Glance,
        findings: Option<&'a Findings>,
        limit_bytes: Option<u64>,
    ) -> Watched<'a> {
        let lasting = findings.and_then(|own| own.growth_bytes_per_second);
        let surge = glance.readings.climb().filter(|_| glance.status == Status::Running);
        let surge = surge.filter(|&surge| lasting.is_none_or(|lasting| surge > 2.0 * lasting));
        Watched {
            input,
            glance,
            bytes: glance.readings.last_bytes(),
            limit: glance.limit(limit_bytes),
            growth_bytes_per_second: surge.or(lasting),
            is_surging: surge.is_some(),
            time_left: None,
            findings,
        }
    }

    /// True unless it is known to have ended. A log does not say.
    pub fn is_current(&self) -> bool {
        self.glance.status == Status::Running || self.glance.is_series
    }

    pub fn verdict(&self) -> Option<Verdict> {
        self.findings?.verdict
    }

    pub fn is_growing(&self) -> bool {
        self.growth_bytes_per_second.is_some() || self.verdict() == Some(Verdict::MonotonicGrowth)
    }

    pub fn is_near_limit(&self) -> bool {
        self.is_current() && self.limit.is_some_and(|own| own.used_bytes >= own.bytes / 10 * 9)
    }

    /// A trace does not name its cgroup. Processes of one run with the same limit are taken to
    /// share it.
    fn shares_limit_with(&self, other: &Watched) -> bool {
        let (own, theirs) = (self.glance, other.glance);
        self.limit.zip(other.limit).is_some_and(|(a, b)| {
            let is_shared = a.kind == LimitKind::Machine
                || (a.kind == LimitKind::Cgroup && own.run_id == theirs.run_id);
            is_shared && (a.kind, a.bytes, &own.host) == (b.kind, b.bytes, &theirs.host)
        })
    }

    /// `growing` are the current processes that have a pace.
    fn find_time_left(&self, growing: &[&Watched], unix_us: u64) -> Option<TimeLeft> {
        let own = self.limit.zip(self.growth_bytes_per_second).map(|(limit, pace)| {
            let others = growing.iter().filter(|other| !std::ptr::eq(**other, self));
            let others = others.filter(|other| self.shares_limit_with(other));
            let paces: Vec<f64> = others.filter_map(|own| own.growth_bytes_per_second).collect();
            let idle_bytes =
                self.findings.filter(|_| !self.is_surging).map_or(0, |own| own.idle_bytes);
            let room_bytes =
                limit.bytes.saturating_sub(limit.used_bytes.saturating_sub(idle_bytes));
            let time_us = (room_bytes as f64 / (pace + paces.iter().sum::<f64>()) * 1e6) as u64;
            TimeLeft { time_us, subject: None, others_growing: paces.len() }
        });
        let pool = self.findings.and_then(|findings| {
            let (time_us, subject) = findings.first_to_run_out.clone()?;
            let time_us = time_us.saturating_sub(unix_us.saturating_sub(findings.unix_us));
            Some(TimeLeft { time_us, subject: Some(subject), others_growing: 0 })
        });
        own.into_iter().chain(pool).min_by_key(|left| left.time_us)
    }

    /// The greatest comes first.
    fn urgency(&self) -> impl Ord + use<> {
        let glance = self.glance;
        let is_urgent = |left: &&TimeLeft| left.subject.is_some() || left.others_growing == 0;
        let left = self.time_left.as_ref();
        // Those that share a limit have the same time left, and the fastest of them is to blame.
        let doubling = left.map(|left| Reverse(left.time_us.max(1).ilog2()));
        let alone_us = left.filter(is_urgent).map(|left| Reverse(left.time_us));
        let pace = self.growth_bytes_per_second.unwrap_or(0.0) as u64;
        let current = self.is_current().then(|| (doubling, alone_us, self.is_growing(), pace));
        let ended =
            (!self.is_current()).then_some((glance.status == Status::Oom, glance.is_helper()));
        let ended = ended.map(|(is_oom, is_helper)| {
            (is_oom, !is_helper, glance.end_unix_us().map(|us| us / 10_000_000))
        });
        (current, ended, glance.peak_bytes)
    }
}

impl<'a> View<'a> {
    /// Works out the time left, and puts the processes in order.
    pub fn new(mut processes: Vec<Watched<'a>>, problems: Vec<String>, unix_us: u64) -> View<'a> {
        let mut unseen = Vec::new();
        let current: Vec<&Watched> = processes.iter().filter(|own| own.is_current()).collect();
        let runs: foldhash::HashSet<_> = current.iter().map(|own| &own.glance.run_id).collect();
        for own in
            processes.iter().filter(|own| runs.is_empty() || runs.contains(&own.glance.run_id))
        {
            own.glance.unseen.iter().for_each(|blind| blind.clone().add_to(&mut unseen));
        }
        let growing: Vec<&Watched> =
            current.into_iter().filter(|own| own.growth_bytes_per_second.is_some()).collect();
        let find = |own: &Watched| {
            own.is_current().then(|| own.find_time_left(&growing, unix_us)).flatten()
        };
        let times: Vec<Option<TimeLeft>> = processes.iter().map(find).collect();
        processes.iter_mut().zip(times).for_each(|(own, left)| own.time_left = left);
        processes.retain(|own| own.glance.is_listed);
        processes.sort_by_cached_key(|own| Reverse(own.urgency()));
        View { unix_us, processes, unseen, problems }
    }
}
