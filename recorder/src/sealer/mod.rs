//! The sealer: moves a run's spools into their traces, samples the system, and keeps the run
//! within its budget. It is a process of its own under `poolscope record`, and otherwise a thread.
//!
//! It keeps no descriptor open between rounds. As a thread it lives among a host that may close
//! and reuse any number, and as a process it may serve more spools than it could hold open.

pub mod archive;
mod budget;
mod census;
mod crowd;
mod job;
mod marks;
mod nvml;
mod others;
mod peaks;
pub(crate) mod procfs;
mod proxy;
mod records;
mod resident;
mod rota;
mod strays;
mod system;
mod watch;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use poolscope_schema::Body;
use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Ending;

use crate::options::Options;
use crate::spool::{Counter, SpoolDir};
use crate::sys;
use crate::writer::Files;
use budget::Store;
use crowd::Crowd;
use job::{Encoders, Job};
use others::Digest;
pub use records::traces_of_run;
use rota::Rota;
use strays::{Stray, Strays};
use system::System;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// How often to look for processes that have ended, and the longest sleep.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// [`Counter::CommandPid`] while `record` is starting its command.
pub const COMMAND_STARTING: u64 = u64::MAX;

/// Seals a spool directory that this process has to itself, until its one trace is finished.
pub fn start_thread(spool_dir: Arc<SpoolDir>) -> io::Result<()> {
    sys::spawn::thread(move || {
        Sealer::new(spool_dir, System::new(nvml::Latest::default())).serve(None)
    })
}

/// Seals a shared spool directory until nobody uses it. Returns at once if it has a sealer already.
#[cfg_attr(not(feature = "embed-preload"), allow(dead_code))]
pub fn serve_outside(spool_dir: SpoolDir, options: &Options) {
    // Those who look for a sealer hold the lock for an instant too.
    let lock = (0..20).find_map(|_| {
        spool_dir.lock_as_sealer().or_else(|| {
            std::thread::sleep(Duration::from_millis(1));
            None
        })
    });
    if lock.is_some() {
        sys::mark_at_death(spool_dir.counter(Counter::SealerLife));
        // The launcher's memory must not be taken for the command's. Its hold ends with its `exec`.
        if spool_dir.counter(Counter::IsHandingOver).swap(0, SeqCst) == 1 {
            let _ = File::open(&spool_dir.path).and_then(|directory| directory.lock());
        }
        let spool_dir = Arc::new(spool_dir);
        marks::ring_on_change(&spool_dir);
        // Without it, processes of other users go unrecorded, and are counted.
        let _ = proxy::serve(&spool_dir, options);
        let mut sealer = Sealer::new(spool_dir, System::new(nvml::follow(SAMPLE_INTERVAL / 2)));
        sealer.store.adopt_earlier_traces(&options.run_id);
        sealer.options = Some(options.clone());
        archive::keep_during(options, || sealer.serve(lock));
    }
}

struct Sealer {
    spool_dir: Arc<SpoolDir>,
    jobs: Vec<Job>,
    /// Spools that are not to be opened again.
    set_aside: HashSet<std::path::PathBuf>,
    store: Store,
    encoders: Encoders,
    system: System,
    rota: Rota,
    /// How long the censuses let the sealer sleep.
    rest: Duration,
    /// `None` for a thread, which serves one process and so has no strays and no crowd.
    options: Option<Options>,
    strays: Strays,
    crowd: Crowd,
    arrivals: Option<u64>,
    next_watch: Instant,
    next_sample: Instant,
}

impl Sealer {
    fn new(spool_dir: Arc<SpoolDir>, system: System) -> Sealer {
        Sealer {
            store: Store::new(spool_dir.clone()),
            spool_dir,
            jobs: Vec::new(),
            set_aside: HashSet::new(),
            encoders: Encoders::default(),
            system,
            rota: Rota::new(),
            rest: Duration::ZERO,
            options: None,
            strays: Strays::default(),
            crowd: Crowd::default(),
            arrivals: None,
            next_watch: Instant::now(),
            next_sample: Instant::now() + SAMPLE_INTERVAL,
        }
    }

    fn serve(&mut self, _lock: Option<File>) {
        let spool_dir = self.spool_dir.clone();
        loop {
            let (doorbell, asked) =
                (spool_dir.get(Counter::Doorbell), spool_dir.get(Counter::SyncAsked));
            let is_settled = self.round(asked != spool_dir.get(Counter::SyncDone));
            let expected = self.options.iter().flat_map(|_| spool_dir.launches());
            let live = self.jobs.len() + expected.count();
            spool_dir.set(Counter::Live, live as u64);
            let has_retired = live == 0 && self.store.is_idle() && self.retire();
            // Whoever is told of a settled last trace expects the spool directory to be gone.
            if is_settled && !has_retired {
                spool_dir.set(Counter::SyncDone, asked);
            }
            spool_dir.add(Counter::Rounds, 1);
            sys::futex_wake(spool_dir.counter(Counter::Rounds));
            if has_retired {
                return;
            }
            if !self.jobs.iter().any(Job::has_more) {
                spool_dir.await_doorbell(doorbell, WATCH_INTERVAL.min(self.rest));
            }
        }
    }

    /// True if no process that has ended is left with an unfinished trace.
    fn round(&mut self, is_urgent: bool) -> bool {
        let now = Instant::now();
        self.adopt_arrivals();
        let watches = is_urgent || now >= self.next_watch;
        if watches {
            self.next_watch = now + WATCH_INTERVAL;
            self.find_strays();
            self.watch();
        }
        if now >= self.next_sample {
            self.next_sample = (self.next_sample + SAMPLE_INTERVAL).max(now + SAMPLE_INTERVAL / 2);
            self.system.refresh();
            self.jobs.iter_mut().for_each(|job| job.sample(&mut self.system));
        }
        for name in marks::take_new(&self.spool_dir) {
            self.jobs.iter_mut().for_each(|job| job.note(Body::Mark { name: name.clone() }));
        }

        self.rest = self.rota.tend(&mut self.jobs, self.spool_dir.get(Counter::CommandPid));
        peaks::note_ended(&self.jobs, &self.spool_dir);
        self.store.tend();
        let (spool_dir, store, encoders, set_aside) =
            (&self.spool_dir, &mut self.store, &mut self.encoders, &mut self.set_aside);
        self.jobs.retain_mut(|job| match job.work(store, encoders, spool_dir.is_apart()) {
            Ok(false) => true,
            Ok(true) => {
                spool_dir.release_spool(job.slots());
                spool_dir.add(Counter::LostEvents, job.lost_events());
                store.note_finished(job.trace());
                spool_dir.add(Counter::Steps, 1);
                false
            }
            // Its spool stays, for a reader to take what it can from.
            Err(error) => {
                spool_dir.set(
                    Counter::UnfinishedCause,
                    error.raw_os_error().unwrap_or(libc::EIO) as u64,
                );
                spool_dir.add(Counter::Unfinished, 1);
                set_aside.insert(job.spool_path().to_owned());
                false
            }
        });
        if let Some(options) = &self.options {
            self.crowd.tend(&self.spool_dir, &mut self.store, options);
        }
        watches && !self.jobs.iter().any(Job::has_ended) && self.store.is_idle()
    }

    fn adopt_arrivals(&mut self) {
        let arrivals = Some(self.spool_dir.get(Counter::Arrivals));
        if std::mem::replace(&mut self.arrivals, arrivals) == arrivals {
            return;
        }
        let known: HashSet<_> = self.jobs.iter().map(|job| job.spool_path().to_owned()).collect();
        for path in fs::read_dir(&self.spool_dir.path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
        {
            if path.extension().is_some_and(|extension| extension == "spool")
                && !known.contains(&path)
                && !self.set_aside.contains(&path)
            {
                // One that is still being made rings again when it is ready.
                if let Ok(mut job) = Job::adopt(path, &self.spool_dir, &mut self.store) {
                    job.sample(&mut self.system);
                    self.strays.note_arrival(job.watch());
                    for earlier in self.jobs.iter_mut().filter(|own| own.gives_way_to(&job)) {
                        earlier.end(Ending::Replaced, &mut self.system);
                    }
                    self.jobs.push(job);
                    self.spool_dir.add(Counter::Steps, 1);
                }
            }
        }
    }

    /// Gives each process that runs unrecorded a trace of samples, which says why.
    fn find_strays(&mut self) {
        let Some(options) = self.options.clone() else { return };
        let spool_dir = self.spool_dir.clone();
        let overdue = self.strays.overdue(&spool_dir);
        self.adopt_arrivals();
        let all: Vec<_> = self.jobs.iter().map(Job::watch).collect();
        let mut strays: Vec<Stray> = overdue
            .into_iter()
            .filter_map(|launch| self.strays.confirm(&spool_dir, launch, &all))
            .collect();
        if strays.is_empty() {
            let watches: Vec<_> =
                self.jobs.iter().filter(|job| !job.has_ended()).map(Job::watch).collect();
            strays = self.strays.search(&spool_dir, &watches);
        }
        let mut others = None::<Digest>;
        for mut stray in strays {
            spool_dir.set(Counter::HasStrays, 1);
            let is_left = |job: &&mut Job| {
                job.watch().pid == stray.pid && job.watch().has_let_go() && !job.has_ended()
            };
            self.jobs
                .iter_mut()
                .filter(is_left)
                .for_each(|job| job.end(Ending::Replaced, &mut self.system));
            let mut process = stray.process(&options);
            if stray.unseen.is_none() {
                let is_parent = |job: &&Job| Some(job.watch().pid as u32) == process.parent_pid;
                let parent = self.jobs.iter().rfind(is_parent);
                let name = parent.and_then(|job| job.spool_path().file_stem()).unwrap_or_default();
                process.forked_from = format!("{}.pscope", name.to_string_lossy());
            }
            let files = Files::create(&spool_dir, process);
            self.adopt_arrivals();
            let stem = files.as_ref().ok().and_then(|files| files.trace_path.file_stem());
            match self.jobs.iter_mut().find(|job| job.spool_path().file_stem() == stem) {
                Some(job) => {
                    job.mark_as_stray(stray.unseen);
                    if stray.is_replaced {
                        job.end(Ending::Replaced, &mut self.system);
                    }
                }
                None => {
                    let no_room = || Unseen::new(Cause::Cap, "a forked process got no trace");
                    others
                        .get_or_insert_default()
                        .count_stray(stray.unseen.unwrap_or_else(no_room));
                }
            }
        }
        if let count @ 1.. = spool_dir.counter(Counter::UnwatchedLaunches).swap(0, SeqCst) {
            let unseen =
                Unseen::new(Cause::Cap, "programs were started faster than they could be followed");
            others.get_or_insert_default().add_unseen(unseen.counting(count, 0));
        }
        if let Some(others) = others {
            let count = others.unseen_count();
            // With no room even for that, `record` is the only one left to tell.
            if let Err(error) = others.add_to_file(&options) {
                spool_dir.set(
                    Counter::UnrecordedCause,
                    error.raw_os_error().unwrap_or(libc::EIO) as u64,
                );
                spool_dir.add(Counter::Unrecorded, count);
            }
        }
    }

    /// Finds the processes that have ended, and how.
    fn watch(&mut self) {
        self.jobs.iter_mut().for_each(Job::look);
        // A process that left by `exec` had its next image arrive before it could die.
        self.adopt_arrivals();
        let mut latest_image = HashMap::new();
        for watch in self.jobs.iter().map(Job::watch).filter(|watch| watch.is_writer) {
            let latest = latest_image.entry(watch.process()).or_insert(0);
            *latest = watch.start_us.max(*latest);
        }
        let command_pid = self.spool_dir.get(Counter::CommandPid);
        let status =
            self.spool_dir.get(Counter::CommandStatus).checked_sub(1).map(|status| status as i32);
        if status.is_some() {
            peaks::credit_command(&mut self.jobs, &self.spool_dir);
        }
        let is_awaited = status.is_none()
            && command_pid != 0
            && watch::start_ticks(self.spool_dir.get(Counter::RecordPid)).is_some();

        for job in self.jobs.iter_mut().filter(|job| !job.has_ended()) {
            let watch = job.watch();
            let has_successor = watch.is_writer
                && latest_image.get(&watch.process()).is_some_and(|&us| us > watch.start_us);
            let is_command = watch.pid == command_pid || command_pid == COMMAND_STARTING;
            let ending = match (job.seen_ending(has_successor), status) {
                (Some(Ending::Exited { .. } | Ending::Vanished { .. }), _)
                    if is_command && is_awaited =>
                {
                    None
                }
                (Some(Ending::Exited { .. } | Ending::Vanished { .. }), Some(status))
                    if is_command =>
                {
                    Some(watch::ending_of(status))
                }
                (seen, _) => seen,
            };
            if let Some(ending) = ending {
                job.end(ending, &mut self.system);
            }
        }
    }

    /// Removes the spool directory, unless somebody is using it.
    fn retire(&mut self) -> bool {
        let spool_dir = self.spool_dir.clone();
        let directory = File::open(&spool_dir.path);
        let is_held = directory.as_ref().is_ok_and(|directory| directory.try_lock().is_err());
        if is_held
            || spool_dir.is_sealer_kept()
            || self.arrivals != Some(spool_dir.get(Counter::Arrivals))
        {
            return false;
        }
        for entry in fs::read_dir(&spool_dir.path).into_iter().flatten().flatten() {
            let path = entry.path();
            if !self.set_aside.contains(&path) && !job::is_ready(&path) {
                let _ = fs::remove_file(path);
            }
        }
        let _ = fs::remove_dir(&spool_dir.path);
        spool_dir.set(Counter::Retired, 1);
        true
    }
}
