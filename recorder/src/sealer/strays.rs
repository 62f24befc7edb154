//! Finds the strays: the processes of a run that go unrecorded.
//!
//! Most are announced by the hook that launched them, and then never arrive. A launcher that makes
//! its own system calls, as Go's does, passes no hook, so the run's descendants are looked at too.
//! That also finds a forked child that never allocates, which has no events but can hold memory.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::io;
use std::time::{Duration, Instant};

use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Process;

use super::procfs::{self, Stat};
use super::watch::Watch;
use crate::options::{LIBRARY_PREFIX, Options};
use crate::spool::{Counter, Launch, Outlook, SpoolDir};
use crate::sys;
use crate::sys::program::{Library, Obstacle, ShortPath};
use crate::writer::identity;

/// An `exec` that fails is taken back well within this time.
const GRACE_US: u64 = 100_000;
/// A program that has the library, and sleeps without a trace after this long, will not get one.
const GIVE_UP_US: u64 = 10_000_000;
/// More clock ticks than any loader takes before it has mapped the preload library.
const LOADING_TICKS: u64 = 3;
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
/// A forked child without events gets a trace once it has this many resident pages.
const LARGE_FORK_PAGES: u64 = 4096;
const MAX_ARRIVALS: usize = 4096;
const MOST_GENERATIONS: usize = 64;
/// The kernel keeps this much of a program's name.
const NAME_BYTES: usize = 15;

pub struct Stray {
    /// 0 if it is not known.
    pub pid: u64,
    /// `None` for a forked child that has had nothing to record.
    pub unseen: Option<Unseen>,
    /// Its process has gone on as another program.
    pub is_replaced: bool,
}

#[derive(Default)]
pub struct Strays {
    /// When each process last got a trace.
    arrivals: HashMap<u64, u64>,
    /// When each process last said that it could not get one.
    failures: HashMap<u64, u64>,
    /// The processes that lacked the library at the last look, with their user time at the first.
    suspects: HashMap<u64, u64>,
    /// The run's descendants, each with true once nothing more is to be learnt of it.
    family: HashMap<u64, bool>,
    strangers: HashSet<u64>,
    large_forks: HashSet<u64>,
    newest_pid: Option<u64>,
    last_search: Option<Instant>,
}

impl Strays {
    pub fn note_arrival(&mut self, watch: Watch) {
        if self.arrivals.len() >= MAX_ARRIVALS {
            let now_us = sys::monotonic_us();
            self.arrivals.retain(|_, start_us| now_us.saturating_sub(*start_us) < GIVE_UP_US);
        }
        if watch.is_writer {
            self.arrivals.insert(watch.pid, watch.start_us);
            self.suspects.remove(&watch.pid);
        }
    }

    /// The launches that will bring no trace, unless it has come already. So take in the new spools
    /// after this, and then call [`Strays::confirm`].
    pub fn overdue(&mut self, spool_dir: &SpoolDir) -> Vec<Launch> {
        let now_us = sys::monotonic_us();
        self.failures.retain(|_, time_us| now_us.saturating_sub(*time_us) < 2 * GIVE_UP_US);
        let failed = spool_dir.launches().filter(|own| matches!(own.outlook, Outlook::Failed(_)));
        self.failures.extend(failed.map(|own| (own.pid, own.ticket.time_us)));
        let mut is_overdue = |launch: &Launch| {
            let age_us = sys::monotonic_us().saturating_sub(launch.ticket.time_us);
            if self.has_arrived(launch) || matches!(launch.outlook, Outlook::Failed(_)) {
                return true;
            }
            procfs::stat(launch.pid).is_none_or(|stat| {
                let is_sure = launch.outlook == Outlook::Sandboxed;
                (age_us > GRACE_US && (is_sure || self.runs_without_us(launch.pid, &stat)))
                    || (age_us > GIVE_UP_US && stat.is_asleep)
            })
        };
        spool_dir.launches().filter(|launch| is_overdue(launch)).collect()
    }

    /// `watches` are those of all the traces that are open.
    pub fn confirm(
        &mut self,
        spool_dir: &SpoolDir,
        launch: Launch,
        watches: &[Watch],
    ) -> Option<Stray> {
        let is_replaced = self.has_arrived(&launch);
        self.suspects.remove(&launch.pid);
        // A launcher may announce a program after that has already told of its failure.
        let is_told = self.failures.get(&launch.pid).is_some_and(|&us| us >= launch.ticket.time_us);
        (spool_dir.strike(launch.ticket)
            && (launch.outlook.is_final() || !(is_replaced || is_told)))
            .then(|| Stray {
                pid: if self.is_here(spool_dir, &launch, watches) { launch.pid } else { 0 },
                unseen: Some(describe(launch.outlook, launch.program)),
                is_replaced,
            })
    }

    /// False if the launch's id belongs to some other process. A launcher in a pid namespace of its own
    /// gives an id that means something else here, and a stranger must never be recorded.
    fn is_here(&self, spool_dir: &SpoolDir, launch: &Launch, watches: &[Watch]) -> bool {
        let Some(stat) = procfs::stat(launch.pid) else { return true };
        let file_name = launch.program.rsplit('/').next().unwrap_or_default().as_bytes();
        // A daemon has lost its parents, so it is known by its name, if it is no older than the run.
        let has_its_name = stat.name == file_name[..file_name.len().min(NAME_BYTES)]
            && watches.iter().any(|watch| watch.is_writer && watch.process().1 <= stat.start_ticks);
        let upward = |(_, own): &(u64, Stat)| Some((own.parent, procfs::stat(own.parent)?));
        let mut line =
            std::iter::successors(Some((launch.pid, stat)), upward).take(MOST_GENERATIONS);
        has_its_name
            || line.any(|(pid, own)| {
                self.family.contains_key(&pid)
                    || pid == spool_dir.get(Counter::CommandPid)
                    || watches.iter().any(|watch| watch.process() == (pid, own.start_ticks))
            })
    }

    fn has_arrived(&self, launch: &Launch) -> bool {
        self.arrivals.get(&launch.pid).is_some_and(|&start_us| start_us >= launch.ticket.time_us)
    }

    /// True once the process is past its loader, and has been seen twice without the library.
    fn runs_without_us(&mut self, pid: u64, stat: &Stat) -> bool {
        if procfs::has_mapped(pid, LIBRARY_PREFIX) {
            self.suspects.remove(&pid);
            return false;
        }
        let first_ticks = self.suspects.get(&pid).copied();
        self.suspects.entry(pid).or_insert(stat.user_ticks);
        first_ticks.is_some_and(|first| stat.is_asleep || stat.user_ticks >= first + LOADING_TICKS)
    }

    /// The strays that nobody announced. `watches` are those of the traces that have not ended.
    pub fn search(&mut self, spool_dir: &SpoolDir, watches: &[Watch]) -> Vec<Stray> {
        let is_due = self.last_search.is_none_or(|last| last.elapsed() >= SEARCH_INTERVAL);
        if !is_due || spool_dir.get(Counter::WatchesChildren) == 0 {
            return Vec::new();
        }
        self.last_search = Some(Instant::now());
        let launches =
            spool_dir.launches().filter(|launch| self.is_here(spool_dir, launch, watches));
        let announced: HashSet<u64> = launches.map(|launch| launch.pid).collect();
        if std::mem::replace(&mut self.newest_pid, procfs::newest_pid()) != self.newest_pid {
            self.sort_new_processes(watches, &announced);
        }
        // An image that has let go of its spool, in a process that lives on, made an `exec` of its own.
        let (left, present): (Vec<&Watch>, Vec<&Watch>) =
            watches.iter().partition(|own| own.has_let_go());
        let accounted: HashSet<u64> =
            present.iter().map(|watch| watch.pid).chain(announced).collect();
        let open = self.family.iter().filter(|(_, is_settled)| !**is_settled).map(|(&pid, _)| pid);
        let candidates: HashSet<u64> = open.chain(left.iter().map(|watch| watch.pid)).collect();
        candidates.difference(&accounted).filter_map(|&pid| self.examine(pid)).collect()
    }

    fn sort_new_processes(&mut self, watches: &[Watch], announced: &HashSet<u64>) {
        let pids = procfs::pids();
        let alive: HashSet<u64> = pids.iter().copied().collect();
        self.family.retain(|pid, _| alive.contains(pid));
        self.suspects.retain(|pid, _| alive.contains(pid));
        self.strangers.retain(|pid| alive.contains(pid));
        self.large_forks.retain(|pid| alive.contains(pid));
        let recorded: HashMap<u64, u64> = watches.iter().map(Watch::process).collect();
        let is_new = |pid: &u64| !self.family.contains_key(pid) && !self.strangers.contains(pid);
        let mut new: Vec<(u64, Stat)> = pids
            .into_iter()
            .filter(is_new)
            .filter_map(|pid| Some((pid, procfs::stat(pid)?)))
            .collect();
        new.sort_by_key(|(pid, stat)| (stat.start_ticks, *pid));
        for (pid, Stat { parent, .. }) in new {
            // A trace made in another pid namespace has an id that means something else here.
            let is_recorded =
                |&ticks: &u64| procfs::stat(parent).is_some_and(|own| own.start_ticks == ticks);
            let is_ours = self.family.contains_key(&parent)
                || (announced.contains(&parent) && parent != 1)
                || recorded.get(&parent).is_some_and(is_recorded);
            if is_ours {
                self.family.insert(pid, false);
            } else {
                self.strangers.insert(pid);
            }
        }
    }

    fn examine(&mut self, pid: u64) -> Option<Stray> {
        let stat = procfs::stat(pid)?;
        if !stat.has_executed {
            return self.examine_fork(pid, &stat);
        }
        // A process of another recording, and a sealer, are accounted for elsewhere.
        let is_elsewhere = procfs::has_mapped(pid, ".spool")
            || procfs::command(pid).get(1..) == Some(&["seal".into()]);
        let is_stray = !is_elsewhere && self.runs_without_us(pid, &stat);
        self.family.insert(pid, is_elsewhere || is_stray);
        is_stray.then(|| {
            let program =
                procfs::executable(pid).or_else(|| procfs::command(pid).into_iter().next());
            let program = program.unwrap_or_default();
            let library = CString::default();
            let obstacle = ShortPath::joined(&[program.as_bytes()])
                .and_then(|path| Library { path: &library, loader: None }.obstacle_in(&path));
            let unseen = describe(obstacle.map_or(Outlook::Good, Outlook::Obstacle), program);
            Stray { pid, unseen: Some(unseen), is_replaced: false }
        })
    }

    /// Most forked children run another program or allocate at once, so it takes two looks.
    fn examine_fork(&mut self, pid: u64, stat: &Stat) -> Option<Stray> {
        let is_silent = stat.resident_pages >= LARGE_FORK_PAGES
            && !self.large_forks.insert(pid)
            && !procfs::has_mapped(pid, ".spool");
        is_silent.then(|| {
            self.family.insert(pid, true);
            Stray { pid, unseen: None, is_replaced: false }
        })
    }
}

impl Stray {
    /// Its description, for a trace that holds what can be seen of it from outside.
    pub fn process(&mut self, options: &Options) -> Process {
        let is_there = !self.is_replaced && self.pid != 0;
        let command = if is_there { procfs::command(self.pid) } else { Vec::new() };
        let executable = match &mut self.unseen {
            Some(unseen) => {
                if unseen.subject.is_empty() {
                    unseen.subject = command.first().cloned().unwrap_or_default();
                }
                unseen.subject.clone()
            }
            None => procfs::executable(self.pid).unwrap_or_default(),
        };
        let command = if command.is_empty() { vec![executable.clone()] } else { command };
        Process {
            source: "sampler".to_owned(),
            executable,
            pid: Some(self.pid as u32).filter(|&pid| pid != 0),
            parent_pid: procfs::stat(self.pid).map(|stat| stat.parent as u32),
            // These would be the sealer's own.
            working_directory: String::new(),
            environment: Vec::new(),
            rank: None,
            ..identity::of_command(command, options)
        }
    }
}

fn describe(outlook: Outlook, program: String) -> Unseen {
    let unseen = |cause| Unseen::new(cause, program);
    match outlook {
        Outlook::Good => unseen(Cause::NotPreloaded),
        Outlook::Obstacle(Obstacle::Static) => unseen(Cause::StaticProgram),
        Outlook::Obstacle(Obstacle::Privileged) => unseen(Cause::PrivilegedProgram),
        Outlook::Obstacle(Obstacle::OtherLibc) => unseen(Cause::OtherLibc),
        Outlook::Cleared => unseen(Cause::ClearedEnvironment),
        Outlook::Sandboxed => unseen(Cause::Sandbox),
        Outlook::NoLibrary => unseen(Cause::NotPreloaded)
            .because("its user or its root directory cannot reach the library"),
        Outlook::Failed(libc::EDQUOT) => {
            unseen(Cause::NoTrace).because("--max-size or the disk quota is used up")
        }
        Outlook::Failed(errno) => {
            unseen(Cause::NoTrace).because(io::Error::from_raw_os_error(errno).to_string())
        }
    }
}
