//! Decides which process gets a census when, so that all of them together stay under 1% of a core.
//!
//! The sealer earns time for censuses as the run goes on, and spends it on the best reason first.
//! Weaker reasons must leave some for the stronger ones that may follow.

use std::cmp::Reverse;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use poolscope_schema::Fact;
use poolscope_schema::fact::{Cause, HeapUse, Unseen};

use super::census::{Count, Counted, ModuleFiles};
use super::job::Job;
use super::resident::{Need, QUICK_LOOK_US};
use crate::sys;

/// Censuses get one part in this many of a core. The rest of the 1% is for looking at RSS.
const EARNING_DIVISOR: u32 = 160;
/// What a run starts with, so that a short one has censuses too, and the most that it can save up.
const OPENING_US: i64 = 15_000;
const MOST_SAVED_US: i64 = 100_000;
/// The more processes there are, the less often each is looked at, up to this pause.
const LONGEST_PAUSE_US: u64 = 500_000;
/// After this many censuses that did not add up, the next is kept as it is.
const MOST_MISSES: u32 = 2;

pub struct Rota {
    balance_us: i64,
    earned_until: Instant,
    /// The highest RSS of any census so far.
    largest_bytes: u64,
    under_way: Option<UnderWay>,
    files: ModuleFiles,
}

struct UnderWay {
    spool_path: PathBuf,
    need: Need,
    count: Count,
    cpu_us: u64,
}

impl Rota {
    pub fn new() -> Rota {
        let (earned_until, files) = (Instant::now(), ModuleFiles::default());
        Rota { balance_us: OPENING_US, earned_until, largest_bytes: 0, under_way: None, files }
    }

    /// Looks at the processes that are due, and takes a slice of a census. Returns how long the
    /// sealer may sleep.
    pub fn tend(&mut self, jobs: &mut [Job], command_pid: u64) -> Duration {
        let earned = self.earned_until.elapsed() / EARNING_DIVISOR;
        self.earned_until += earned * EARNING_DIVISOR;
        self.balance_us = (self.balance_us + earned.as_micros() as i64).min(MOST_SAVED_US);

        let pause_us = (QUICK_LOOK_US * jobs.len().div_ceil(2) as u64).min(LONGEST_PAUSE_US);
        let sleep_us = jobs.iter_mut().filter_map(|job| job.look_at_rss(pause_us)).min();
        let mut cpu_before = None;
        if self.under_way.is_none()
            && let Some((index, need)) = self.neediest(jobs, command_pid)
        {
            cpu_before = Some(sys::thread_cpu_time());
            self.begin(jobs, index, need);
        }
        if let Some(under_way) = self.under_way.take() {
            let cpu_before = *cpu_before.get_or_insert_with(sys::thread_cpu_time);
            if let Some(job) = jobs.iter_mut().find(|job| job.spool_path() == under_way.spool_path)
            {
                self.advance(job, under_way, cpu_before);
            }
        }
        self.balance_us -= cpu_before.map_or(0, cpu_since_us) as i64;
        let has_more = self.under_way.is_some() || jobs.iter().any(Job::awaits_exit_census);
        Duration::from_micros(if has_more { 0 } else { sleep_us.unwrap_or(LONGEST_PAUSE_US) })
    }

    /// Also lets those go that wait for a census which there is no time for.
    fn neediest(&self, jobs: &mut [Job], command_pid: u64) -> Option<(usize, Need)> {
        let mut affordable = Vec::new();
        for (index, job) in jobs.iter_mut().enumerate() {
            let Some(need) = job.census_need() else { continue };
            let resident = &job.resident;
            let is_largest =
                resident.peak_bytes().max(resident.covered_bytes) >= self.largest_bytes;
            let stands_out = resident.peak_bytes() > self.largest_bytes + self.largest_bytes / 10;
            // A census takes about 5 ms for each GiB.
            let cost_us = (300 + (resident.rss_bytes >> 20) * 5) as i64;
            let least_balance_us = match need {
                Need::Exit if job.watch().pid == command_pid || stands_out => i64::MIN,
                Need::Exit | Need::High if is_largest => -cost_us,
                Need::NearLimit => -4 * cost_us,
                Need::Exit | Need::High => 0,
                Need::Climbing if is_largest => cost_us,
                Need::Climbing | Need::Interval => (2 * cost_us).min(MOST_SAVED_US - 1),
            };
            if self.balance_us > least_balance_us && !resident.is_closed {
                let size = if need == Need::Interval { 0 } else { resident.rss_bytes };
                let since_us = job.watch().start_us + resident.last_census_us();
                affordable.push((need, size, Reverse(since_us), index));
            } else if need == Need::Exit {
                job.answer_exit_census();
            }
        }
        affordable.into_iter().max().map(|(need, _, _, index)| (index, need))
    }

    fn begin(&mut self, jobs: &mut [Job], index: usize, need: Need) {
        let job = &jobs[index];
        let has_relatives =
            jobs.iter().any(|other| job.was_forked_from(other) || other.was_forked_from(job));
        match Count::begin(job.memory_id(), has_relatives || job.was_forked(), &mut self.files) {
            Ok(count) => {
                let spool_path = job.spool_path().to_owned();
                self.under_way = Some(UnderWay { spool_path, need, count, cpu_us: 0 });
            }
            Err(error) => give_up(&mut jobs[index], need, &error),
        }
    }

    fn advance(&mut self, job: &mut Job, mut under_way: UnderWay, cpu_before: Duration) {
        let need = under_way.need;
        match under_way.count.advance() {
            Ok(true) => {}
            Ok(false) => {
                under_way.cpu_us += cpu_since_us(cpu_before);
                return self.under_way = Some(under_way);
            }
            Err(error) => return give_up(job, need, &error),
        }
        let (position, time_us) = (job.position(), job.now_us());
        let Counted { mut census, pages, adds_up } = match under_way.count.finish() {
            Ok(counted) => counted,
            Err(error) => return give_up(job, need, &error),
        };
        let is_worth_keeping = adds_up || need == Need::Exit || job.resident.misses >= MOST_MISSES;
        job.resident.misses += 1;
        if is_worth_keeping && job.is_same_image() {
            (census.occasion, census.cpu_us) =
                (need.occasion(), under_way.cpu_us + cpu_since_us(cpu_before));
            if let (0, count @ 1..) = (job.resident.last_census_us(), job.resident.processors) {
                job.facts_at(position, time_us, [Fact::HeapUse(HeapUse::Processors { count })]);
            }
            job.resident.counted(census.rss_bytes, time_us, position);
            self.largest_bytes = self.largest_bytes.max(census.rss_bytes);
            job.facts_at(position, time_us, [Fact::Census(census), Fact::Pages(pages)]);
        }
        if need == Need::Exit {
            job.answer_exit_census();
        }
    }
}

fn cpu_since_us(before: Duration) -> u64 {
    sys::thread_cpu_time().saturating_sub(before).as_micros() as u64
}

/// A census failed. Unless the process has just ended, its pages are closed to us.
fn give_up(job: &mut Job, need: Need, error: &io::Error) {
    let has_memory = sys::Status::read(&format!("/proc/{}/status", job.memory_id())).is_some();
    let is_refused =
        matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound);
    if is_refused && has_memory && job.is_same_image() {
        job.resident.is_closed = true;
        job.fact(Fact::Unseen(Unseen::new(Cause::NoCensus, "").because(error.to_string())));
    }
    // It gets no other census until a look has found it alive.
    job.resident.rss_bytes = 0;
    if need == Need::Exit {
        job.answer_exit_census();
    }
}
