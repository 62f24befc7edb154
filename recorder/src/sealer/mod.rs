//! The sealer: moves a station's spools into their traces, samples the system, and keeps the run
//! within its budget. It is a process of its own under `poolscope record`, and otherwise a thread.
//!
//! It keeps no descriptor open between rounds. As a thread it lives among a host that may close
//! and reuse any number, and as a process it may serve more spools than it could hold open.

mod budget;
mod job;
mod marks;
mod nvml;
mod records;
mod system;
mod watch;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use poolscope_schema::Body;
use poolscope_schema::note::Ending;

use crate::station::{Counter, Station};
use crate::sys;
use budget::Store;
use job::{Encoders, Job};
pub use records::traces_of_run;
use system::System;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// How often to look for processes that have ended, and the longest sleep.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// [`Counter::CommandPid`] while `record` is starting its command.
pub const COMMAND_STARTING: u64 = u64::MAX;

/// Seals a station that this process has to itself, until its one trace is finished.
pub fn start_thread(station: Arc<Station>) -> io::Result<()> {
    sys::spawn::thread(move || {
        Sealer::new(station, System::new(nvml::Latest::default())).serve(None)
    })
}

/// Seals a shared station until nobody uses it. Returns at once if it has a sealer already.
#[cfg_attr(not(feature = "embed-preload"), allow(dead_code))]
pub fn serve_outside(station: Station, run_id: &str) {
    // Those who look for a sealer hold the lock for an instant too.
    let lock = (0..20).find_map(|_| {
        station.lock_as_sealer().or_else(|| {
            std::thread::sleep(Duration::from_millis(1));
            None
        })
    });
    if lock.is_some() {
        let station = Arc::new(station);
        marks::ring_on_change(&station);
        let mut sealer = Sealer::new(station, System::new(nvml::follow(SAMPLE_INTERVAL / 2)));
        sealer.store.adopt_earlier_traces(run_id);
        sealer.serve(lock);
    }
}

struct Sealer {
    station: Arc<Station>,
    jobs: Vec<Job>,
    /// Spools that are not to be opened again.
    set_aside: HashSet<std::path::PathBuf>,
    store: Store,
    encoders: Encoders,
    system: System,
    arrivals: Option<u64>,
    next_watch: Instant,
    next_sample: Instant,
}

impl Sealer {
    fn new(station: Arc<Station>, system: System) -> Sealer {
        Sealer {
            store: Store::new(station.clone()),
            station,
            jobs: Vec::new(),
            set_aside: HashSet::new(),
            encoders: Encoders::default(),
            system,
            arrivals: None,
            next_watch: Instant::now(),
            next_sample: Instant::now() + SAMPLE_INTERVAL,
        }
    }

    fn serve(&mut self, _lock: Option<File>) {
        let station = self.station.clone();
        loop {
            let (doorbell, asked) =
                (station.get(Counter::Doorbell), station.get(Counter::SyncAsked));
            let is_settled = self.round(asked != station.get(Counter::SyncDone));
            station.set(Counter::Live, self.jobs.len() as u64);
            let has_retired = self.jobs.is_empty() && self.store.is_idle() && self.retire();
            // Whoever is told of a settled last trace expects the station to be gone.
            if is_settled && !has_retired {
                station.set(Counter::SyncDone, asked);
            }
            station.add(Counter::Rounds, 1);
            sys::futex_wake(station.counter(Counter::Rounds));
            if has_retired {
                return;
            }
            if !self.jobs.iter().any(Job::has_more) {
                sys::futex_wait(station.counter(Counter::Doorbell), doorbell, WATCH_INTERVAL);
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
            self.watch();
        }
        if now >= self.next_sample {
            self.next_sample = (self.next_sample + SAMPLE_INTERVAL).max(now + SAMPLE_INTERVAL / 2);
            self.system.refresh();
            self.jobs.iter_mut().for_each(|job| job.sample(&mut self.system));
        }
        for name in marks::take_new(&self.station) {
            self.jobs.iter_mut().for_each(|job| job.note(Body::Mark { name: name.clone() }));
        }

        self.store.tend();
        let (station, store, encoders, set_aside) =
            (&self.station, &mut self.store, &mut self.encoders, &mut self.set_aside);
        self.jobs.retain_mut(|job| match job.work(store, encoders, station.is_apart()) {
            Ok(false) => true,
            Ok(true) => {
                station.release_spool(job.slots());
                station.add(Counter::LostEvents, job.lost_events());
                false
            }
            // Its spool stays, for a reader to take what it can from.
            Err(error) => {
                station.set(
                    Counter::UnfinishedCause,
                    error.raw_os_error().unwrap_or(libc::EIO) as u64,
                );
                station.add(Counter::Unfinished, 1);
                set_aside.insert(job.spool_path().to_owned());
                false
            }
        });
        watches && !self.jobs.iter().any(Job::has_ended) && self.store.is_idle()
    }

    fn adopt_arrivals(&mut self) {
        let arrivals = Some(self.station.get(Counter::Arrivals));
        if std::mem::replace(&mut self.arrivals, arrivals) == arrivals {
            return;
        }
        let known: HashSet<_> = self.jobs.iter().map(|job| job.spool_path().to_owned()).collect();
        for path in fs::read_dir(&self.station.path)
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
                if let Ok(mut job) = Job::adopt(path, &self.station, &mut self.store) {
                    job.sample(&mut self.system);
                    self.jobs.push(job);
                }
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
        let command_pid = self.station.get(Counter::CommandPid);
        let status =
            self.station.get(Counter::CommandStatus).checked_sub(1).map(|status| status as i32);
        let is_awaited = status.is_none()
            && command_pid != 0
            && watch::start_ticks(self.station.get(Counter::RecordPid)).is_some();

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

    /// Removes the station, unless somebody is using it.
    fn retire(&mut self) -> bool {
        let station = self.station.clone();
        let directory = File::open(&station.path);
        let is_held = directory.as_ref().is_ok_and(|directory| directory.try_lock().is_err());
        if is_held || self.arrivals != Some(station.get(Counter::Arrivals)) {
            return false;
        }
        for entry in fs::read_dir(&station.path).into_iter().flatten().flatten() {
            let path = entry.path();
            if !self.set_aside.contains(&path) && !job::is_ready(&path) {
                let _ = fs::remove_file(path);
            }
        }
        let _ = fs::remove_dir(&station.path);
        station.set(Counter::Retired, 1);
        true
    }
}
