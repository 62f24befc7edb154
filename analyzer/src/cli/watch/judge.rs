//! Works out findings on a thread of its own, within a share of one core.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::cli::report::growing_file::{self, Stamp};
use crate::diagnose::watch::{Findings, Question};
use crate::input;

/// Judging again gets one part in this many of a core. A process's first findings are not held back.
const SHARE_DIVISOR: u32 = 20;
/// This much rest may be owed before the thread takes it, so that young processes are judged often.
const MOST_OWED: Duration = Duration::from_secs(40);

pub struct Case {
    pub path: PathBuf,
    pub stamp: Option<Stamp>,
    pub revision: u64,
    pub is_first: bool,
}

pub type Found = Vec<(Option<String>, Findings)>;

impl Case {
    /// Whoever follows the file tells of one that cannot be read.
    pub fn judge(&self, options: &input::Options, question: &Question) -> Found {
        let trace = growing_file::open(&self.path, self.stamp, options);
        trace.map(|trace| Findings::all(&trace, question)).unwrap_or_default()
    }
}

#[derive(Default)]
struct Desk {
    waiting: VecDeque<Case>,
    open: Option<PathBuf>,
    done: Vec<(Case, Found)>,
}

#[derive(Clone, Default)]
pub struct Judge(Arc<(Mutex<Desk>, Condvar)>);

impl Judge {
    pub fn start(options: input::Options, question: Question) -> Option<Judge> {
        // In a pool of one thread, that thread's time is the whole cost.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "judge".into());
        let (pool, judge) = (pool.build().ok()?, Judge::default());
        let worker = judge.clone();
        let work =
            move || worker.work(|case| pool.install(|| timed(|| case.judge(&options, &question))));
        std::thread::Builder::new().spawn(work).ok().map(|_| judge)
    }

    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take_done(&self) -> Vec<(Case, Found)> {
        std::mem::take(&mut self.desk().done)
    }

    /// Replaces the cases that wait. First cases must come first.
    pub fn ask(&self, cases: Vec<Case>) {
        let mut desk = self.desk();
        let is_new = |case: &Case| {
            desk.open.as_ref() != Some(&case.path)
                && desk.done.iter().all(|own| own.0.path != case.path)
        };
        desk.waiting = cases.into_iter().filter(is_new).collect();
        self.0.1.notify_one();
    }

    /// It wakes only when asked, which happens at every refresh.
    fn work(&self, judge: impl Fn(&Case) -> (Found, Duration)) {
        let mut rested = Instant::now();
        loop {
            let may_start = |case: &Case| case.is_first || rested <= Instant::now() + MOST_OWED;
            let idle = self
                .0
                .1
                .wait_while(self.desk(), |desk| !desk.waiting.front().is_some_and(may_start));
            let mut desk = idle.unwrap_or_else(PoisonError::into_inner);
            let Some(case) = desk.waiting.pop_front() else { continue };
            desk.open = Some(case.path.clone());
            drop(desk);
            let (started, (found, cost)) = (Instant::now(), judge(&case));
            if !case.is_first {
                rested = rested.max(started) + cost * SHARE_DIVISOR;
            }
            let mut desk = self.desk();
            desk.open = None;
            desk.done.push((case, found));
        }
    }
}

/// Does `work`, and gives this thread's CPU time for it. Outside Linux, that is the time that passed.
fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let cpu_time = || {
        let figures = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
        figures.split(' ').next()?.parse().ok().filter(|&ns| ns > 0).map(Duration::from_nanos)
    };
    let (started, before, value) = (Instant::now(), cpu_time(), work());
    (
        value,
        cpu_time().zip(before).map_or(started.elapsed(), |(now, then)| now.saturating_sub(then)),
    )
}
