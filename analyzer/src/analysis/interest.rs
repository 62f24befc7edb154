//! Which of a run's processes a command looks at when the user names none.
//!
//! A process is judged against the others of its run. `timeout` is killed along with its job, and a
//! `grep` in a build exits with 1, but neither is what the user asks about.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use poolscope_schema::PoolId;

use super::casualty::Casualty;
use super::outcome::{Outcome, Status, Weight, main_pool};
use super::process::{PeakRss, peak_rss};
use super::summary::{PoolReport, TraceSummary};
use crate::trace::Trace;

const SIGKILL: i32 = 9;
/// SIGHUP, SIGINT, SIGQUIT and SIGTERM: somebody asked the process to stop.
const STOP_SIGNALS: [i32; 4] = [1, 2, 3, 15];
/// Kills this close together are taken as one, since a kill is noticed only after a while.
const SAME_INSTANT_US: u64 = 250_000;
/// Below this, RSS is mostly the program's code, and the pools tell processes apart better.
const LEAST_TELLING_RSS_BYTES: u64 = 16 << 20;
/// A process is a bystander if the largest of its run is this many times as large.
const BYSTANDER_FACTOR: u64 = 10;

/// What the choice needs to know of one process.
#[derive(Debug, Clone)]
pub struct Candidate {
    outcome: Outcome,
    /// `None` if no pool was used.
    weight: Option<Weight>,
    /// `None` if the user named a pool, since only that pool counts then.
    rss: Option<PeakRss>,
    host: String,
    pid: Option<u32>,
    parent_pid: Option<u32>,
    rank: Option<u32>,
    command: Vec<String>,
    start_unix_us: Option<u64>,
    /// When it failed, or else the last that is known of it.
    end_unix_us: Option<u64>,
}

/// Why a process is chosen, from the weakest claim to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// A service that was stopped and has been started again, or one of its children.
    EarlierLife,
    Size,
    Failed,
    Killed,
    OutOfMemory,
}

/// The place of a process among those of its run. The greatest is chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interest {
    has_something_to_show: bool,
    pub claim: Claim,
    /// The first to go down matters most, as the others often only follow it.
    delay_us: Reverse<u64>,
    size: (Weight, Option<Weight>, Option<u64>),
}

impl Candidate {
    /// With a `pool`, only that pool's size counts.
    pub fn of(trace: &Trace, pool: Option<PoolId>) -> Candidate {
        let (meta, process) = (trace.meta(), &trace.meta().process);
        let own = pool.map_or_else(|| main_pool(trace), |id| meta.pool(id));
        let last_event_us = trace.whole().and_then(|whole| whole.time_us).map(|(_, last)| last);
        let last_us = meta.ending.and_then(|(at, _)| at.time_us).max(last_event_us);
        let end_unix_us = process.start_unix_us.map(|us| us.saturating_add(last_us.unwrap_or(0)));
        Candidate {
            outcome: Outcome::of(trace),
            weight: own.map(|own| Weight::of(trace, own)).filter(|weight| weight.is_used),
            rss: peak_rss(trace).filter(|_| pool.is_none()),
            host: process.host.clone(),
            pid: process.pid,
            parent_pid: process.parent_pid,
            rank: process.rank,
            command: process.command.clone(),
            start_unix_us: process.start_unix_us,
            end_unix_us: Casualty::of(trace).map_or(end_unix_us, |casualty| casualty.unix_us),
        }
    }

    /// The same from a saved summary, where a process is taken to have failed at its end.
    pub fn of_summary(summary: &TraceSummary, pool: Option<&PoolReport>) -> Candidate {
        let weight = pool.or(summary.main_pool()).and_then(|pool| summary.weight(pool));
        let times = summary.start_unix_us.zip(summary.duration_us);
        Candidate {
            outcome: summary.outcome.clone(),
            weight: weight.filter(|weight| weight.is_used),
            rss: summary.peak_rss().filter(|_| pool.is_none()),
            host: summary.host.clone().unwrap_or_default(),
            pid: summary.pid,
            parent_pid: summary.parent_pid,
            rank: summary.rank,
            command: summary.command.clone(),
            start_unix_us: summary.start_unix_us,
            end_unix_us: times.map(|(start, duration)| start.saturating_add(duration)),
        }
    }

    fn pool_bytes(&self) -> u64 {
        self.weight.map_or(0, |weight| weight.peak_bytes)
    }

    /// The peak RSS where it tells something, and else the pool's peak.
    fn size_bytes(&self) -> u64 {
        let rss_bytes = self.rss.map(|rss| rss.bytes).filter(|&b| b >= LEAST_TELLING_RSS_BYTES);
        match self.rss.is_some_and(|rss| rss.is_exact) {
            true => rss_bytes.unwrap_or(self.pool_bytes().min(LEAST_TELLING_RSS_BYTES)),
            // Samples can miss the peak.
            false => rss_bytes.unwrap_or(0).max(self.pool_bytes()),
        }
    }

    /// Processes with tensors are compared by their pools, and others by their size.
    fn weight(&self) -> Weight {
        match self.weight {
            Some(weight) if weight.process_has_tensors => weight,
            _ => Weight::of_host_memory(self.size_bytes()),
        }
    }

    /// `largest` are the highest RSS and the highest [`Candidate::size_bytes`] of the run.
    fn claim(&self, largest: [u64; 2]) -> Claim {
        let is_dwarfed = |bytes: u64, by: u64| bytes.saturating_mul(BYSTANDER_FACTOR) < by;
        let is_bystander = self.rss.is_some_and(|rss| {
            // Beside a small job, a `grep` that found nothing has much of the RSS, but little heap.
            let is_helper = self.outcome.status == Status::Failed && rss.is_exact;
            is_dwarfed(rss.bytes.max(self.pool_bytes()), largest[0])
                || is_helper && is_dwarfed(self.size_bytes(), largest[1])
        });
        match self.outcome.status {
            Status::Oom => Claim::OutOfMemory,
            _ if is_bystander => Claim::Size,
            Status::Killed if self.outcome.signal.is_none_or(|own| own == SIGKILL) => Claim::Killed,
            Status::Killed | Status::Failed => Claim::Failed,
            Status::Ok | Status::Running | Status::Unknown => Claim::Size,
        }
    }

    /// What two lives of one service have in common.
    fn service(&self) -> (&str, Option<u32>, &[String]) {
        (&self.host, self.rank, &self.command)
    }

    fn began_after(&self, other: &Candidate) -> bool {
        self.start_unix_us.zip(other.end_unix_us).is_some_and(|(start, end)| start > end)
    }
}

/// The interest of each of a run's processes.
pub fn rate(run: &[Candidate]) -> Vec<Interest> {
    let is_past = earlier_lives(run);
    let present = || run.iter().zip(&is_past).filter(|(_, past)| !**past).map(|(own, _)| own);
    let largest = [
        present().filter_map(|own| Some(own.rss?.bytes)).max().unwrap_or(0),
        present().map(Candidate::size_bytes).max().unwrap_or(0),
    ];
    let claims: Vec<Claim> = (run.iter().zip(&is_past))
        .map(|(own, &is_past)| match own.claim(largest) {
            claim if is_past && claim != Claim::OutOfMemory => Claim::EarlierLife,
            claim => claim,
        })
        .collect();
    let first_end = |claim| {
        let alike = run.iter().zip(&claims).filter(|(_, own)| **own == claim);
        alike.filter_map(|(own, _)| own.end_unix_us).min().unwrap_or(0)
    };
    let (first_kill_us, first_oom_us) = (first_end(Claim::Killed), first_end(Claim::OutOfMemory));
    let interest = |(own, &claim): (&Candidate, &Claim)| {
        let since = |first_us: u64| own.end_unix_us.map_or(u64::MAX, |us| us - first_us);
        let delay_us = match claim {
            Claim::OutOfMemory if !own.outcome.oom_killed => since(first_oom_us),
            Claim::OutOfMemory => since(first_oom_us).saturating_sub(SAME_INSTANT_US),
            Claim::Killed => since(first_kill_us).saturating_sub(SAME_INSTANT_US),
            _ => 0,
        };
        Interest {
            has_something_to_show: own.weight().is_used,
            claim,
            delay_us: Reverse(delay_us),
            size: (own.weight(), own.weight, own.rss.map(|rss| rss.bytes)),
        }
    };
    run.iter().zip(&claims).map(interest).collect()
}

/// The index of the process that mattered most. Of equals, the first wins.
pub fn choose(run: &[Candidate]) -> Option<usize> {
    rate(run).into_iter().enumerate().rev().max_by_key(|own| own.1).map(|own| own.0)
}

/// The index of the process that `--process latest` stands for: the one that mattered in the command
/// that was started last, or its newest life if it was restarted.
pub fn latest(run: &[Candidate]) -> Option<usize> {
    let roots = inherited(run, |index, parent| parent.unwrap_or(index));
    let newest = roots.iter().copied().max_by_key(|&root| run[root].start_unix_us)?;
    let family: Vec<usize> = (0..run.len()).filter(|&index| roots[index] == newest).collect();
    let members: Vec<Candidate> = family.iter().map(|&index| run[index].clone()).collect();
    let chosen = family[choose(&members)?];
    let is_later_life = |&index: &usize| {
        run[index].service() == run[chosen].service() && run[index].began_after(&run[chosen])
    };
    let later_lives = family.into_iter().filter(is_later_life);
    later_lives.max_by_key(|&index| run[index].start_unix_us).or(Some(chosen))
}

/// For each process, whether it belongs to a life of a service that has since been started again.
fn earlier_lives(run: &[Candidate]) -> Vec<bool> {
    let mut newest: HashMap<_, &Candidate> = HashMap::default();
    let mut running = HashSet::default();
    for own in run.iter().filter(|own| !own.command.is_empty()) {
        let known = newest.entry(own.service()).or_insert(own);
        *known = if own.start_unix_us > known.start_unix_us { own } else { known };
        running.extend((own.outcome.status == Status::Running).then(|| own.service()));
    }
    inherited(run, |index, parent| {
        let own = &run[index];
        let was_stopped = own.outcome.signal.is_some_and(|signal| STOP_SIGNALS.contains(&signal));
        // Most services catch SIGTERM, and exit as if nothing had happened.
        let has_left = parent.is_none()
            && own.outcome.exit_code == Some(0)
            && running.contains(&own.service());
        let is_back = newest.get(&own.service()).is_some_and(|newest| newest.began_after(own));
        parent == Some(true) || (is_back && (was_stopped || has_left))
    })
}

/// A value for each process, made from its index and from the value of its parent, if that is in the
/// run. The parent of a program that `exec` started is the image that it replaced.
fn inherited<T: Copy + Default>(
    run: &[Candidate],
    value: impl Fn(usize, Option<T>) -> T,
) -> Vec<T> {
    let mut by_start: Vec<usize> = (0..run.len()).collect();
    by_start.sort_by_key(|&index| run[index].start_unix_us);
    let mut values = vec![T::default(); run.len()];
    let mut by_pid: HashMap<(&str, u32), usize> = HashMap::default();
    for index in by_start {
        let own = &run[index];
        let find = |pid: Option<u32>| by_pid.get(&(own.host.as_str(), pid?)).copied();
        // In a container, each life of a service has the same pid.
        let has_ended = |other: usize| {
            let Outcome { exit_code, signal, status, .. } = run[other].outcome;
            exit_code.or(signal).is_some() || status.is_failure()
        };
        let replaced = find(own.pid).filter(|&other| !has_ended(other));
        let parent = replaced.or(find(own.parent_pid));
        values[index] = value(index, parent.map(|parent| values[parent]));
        by_pid.extend(own.pid.map(|pid| ((own.host.as_str(), pid), index)));
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process that ran from `start` to `end`, in seconds, and exited with code 0.
    fn process(name: &str, pid: u32, parent: u32, mib: u64, (start, end): (u64, u64)) -> Candidate {
        Candidate {
            outcome: Outcome { status: Status::Ok, exit_code: Some(0), ..Outcome::default() },
            weight: Some(Weight::of_host_memory(10_000)),
            rss: Some(PeakRss { bytes: mib << 20, time_us: None, is_exact: true }),
            host: String::new(),
            pid: Some(pid),
            parent_pid: Some(parent),
            rank: None,
            command: vec![name.to_owned()],
            start_unix_us: Some(start * 1_000_000),
            end_unix_us: Some(end * 1_000_000),
        }
    }

    fn ended(status: Status, signal: Option<i32>, process: Candidate) -> Candidate {
        Candidate { outcome: Outcome { status, signal, ..Outcome::default() }, ..process }
    }

    #[test]
    fn the_compiler_is_chosen_over_an_assembler_with_a_larger_heap_and_a_grep_that_failed() {
        let mut assembler = process("as", 3, 1, 60, (5, 6));
        assembler.weight = Some(Weight::of_host_memory(50 << 20));
        let grep = ended(Status::Failed, None, process("grep", 4, 1, 2, (6, 7)));
        assert_eq!(choose(&[assembler, grep, process("cc1plus", 2, 1, 320, (0, 5))]), Some(2));
    }

    #[test]
    fn a_small_job_is_chosen_over_a_grep_that_failed() {
        let grep = ended(Status::Failed, None, process("grep", 4, 1, 3, (0, 1)));
        let mut job = process("job", 5, 1, 8, (1, 5));
        job.weight = Some(Weight::of_host_memory(5 << 20));
        assert_eq!(choose(&[grep.clone(), job]), Some(1));
        assert_eq!(choose(&[grep, process("sh", 5, 1, 3, (0, 5))]), Some(0));
    }

    #[test]
    fn of_processes_killed_at_once_the_largest_is_chosen_and_otherwise_the_first() {
        let killed = |process| ended(Status::Killed, Some(SIGKILL), process);
        let launcher = killed(process("launcher", 2, 1, 100, (0, 9)));
        let mut worker = killed(process("worker", 3, 2, 300, (1, 9)));
        worker.end_unix_us = Some(9_020_000);
        assert_eq!(choose(&[launcher.clone(), worker.clone()]), Some(1));
        let first = killed(process("worker", 4, 2, 200, (1, 5)));
        assert_eq!(choose(&[launcher, worker, first]), Some(2));
    }

    #[test]
    fn a_service_s_current_life_is_chosen_unless_an_earlier_one_ran_out_of_memory() {
        let old = process("server", 7, 1, 900, (0, 50));
        let old_worker = process("worker", 8, 7, 950, (1, 49));
        let current = ended(Status::Running, None, process("server", 7, 1, 40, (60, 70)));
        let stopped = ended(Status::Killed, Some(15), old.clone());
        for old in [old.clone(), stopped] {
            assert_eq!(choose(&[old, old_worker.clone(), current.clone()]), Some(2));
        }
        let run = [ended(Status::Oom, Some(SIGKILL), old), old_worker, current];
        assert_eq!((choose(&run), latest(&run)), (Some(0), Some(2)));
    }

    #[test]
    fn the_latest_is_the_job_of_the_last_command_and_not_its_helper() {
        let run = [
            process("job", 2, 1, 900, (0, 5)),
            process("sh", 3, 1, 2, (10, 30)),
            process("job", 4, 3, 300, (11, 15)),
            process("job", 5, 3, 200, (16, 20)),
            process("sleep", 6, 3, 2, (21, 29)),
        ];
        assert_eq!((choose(&run), latest(&run)), (Some(0), Some(3)));
    }
}
