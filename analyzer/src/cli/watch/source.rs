//! One file that is being watched.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::analysis::outcome::Status;
use crate::cli::context::Choice;
use crate::cli::report::growing_file::{self, Stamp};
use crate::diagnose::watch::{Findings, Glance};
use crate::trace::{State, Tail, Trace};
use crate::{Error, Result};

/// A trace whose spool is out of reach, as on another host, is running if it grew this recently.
const QUIET: Duration = Duration::from_secs(30);
/// A log is read whole. It is not read again until this many times as long as that took has passed.
const REST_FACTOR: u32 = 20;
/// Without a new census, a process is judged again once it is older by one part in this many.
const AGE_DIVISOR: u64 = 20;

pub struct Source {
    pub path: PathBuf,
    /// Empty if the file cannot be read, or `--process` names another.
    pub glances: Vec<Glance>,
    pub findings: Vec<(Option<String>, Findings)>,
    pub problem: Option<String>,
    /// Counts the changes that call for new findings.
    pub revision: u64,
    /// The process's age at the last such change.
    revised_us: u64,
    /// The revision that the findings are of.
    pub judged: Option<u64>,
    pub stamp: Option<Stamp>,
    tail: Option<Tail>,
    /// When a log may be read again.
    rested: Instant,
}

impl Source {
    pub fn new(path: PathBuf) -> Source {
        let (glances, findings, problem, judged, stamp, tail) = Default::default();
        let rested = Instant::now();
        Source {
            path,
            glances,
            findings,
            problem,
            revision: 0,
            revised_us: 0,
            judged,
            stamp,
            tail,
            rested,
        }
    }

    /// Takes in what the file has gained.
    pub fn refresh(&mut self, choice: &Choice, unix_us: u64) -> Result<()> {
        let stamp = Stamp::of(&self.path, self.stamp);
        let has_changed = stamp != self.stamp;
        let is_running = self.glances.iter().any(|own| own.status == Status::Running);
        let goes_on = match (&mut self.tail, &mut self.glances[..]) {
            _ if self.revision == 0 => false,
            (Some(tail), [glance]) if is_running => {
                let censuses = if has_changed { glance.follow(tail) } else { Some(0) };
                let age_us = glance.readings.last_us().unwrap_or(0);
                let is_older =
                    has_changed && age_us.saturating_sub(self.revised_us) > age_us / AGE_DIVISOR;
                if is_older || censuses > Some(0) {
                    (self.revision, self.revised_us) = (self.revision + 1, age_us);
                }
                self.stamp = stamp;
                censuses.is_some() && tail.is_written().unwrap_or_else(|| grew_lately(&self.path))
            }
            _ if has_changed => Instant::now() < self.rested,
            _ => !is_running || grew_lately(&self.path),
        };
        if !goes_on {
            self.open(choice, stamp)?;
        }
        if let (Some(tail), [glance]) = (&self.tail, &mut self.glances[..])
            && let Some(rss_bytes) = tail.rss_bytes().filter(|_| glance.status == Status::Running)
        {
            glance.add_reading(unix_us, rss_bytes);
        }
        Ok(())
    }

    fn open(&mut self, choice: &Choice, stamp: Option<Stamp>) -> Result<()> {
        let started = Instant::now();
        (self.stamp, self.tail, self.revision) = (stamp, None, self.revision + 1);
        match growing_file::open(&self.path, stamp, &choice.options) {
            Ok(trace) => self.take(&trace, choice),
            // The recorder makes a trace's file before it writes to it.
            Err(Error::Format { .. } | Error::Import { .. })
                if self.path.metadata().is_ok_and(|own| own.len() == 0)
                    && grew_lately(&self.path) => {}
            Err(error) => {
                (self.glances, self.problem) = (Vec::new(), Some(error.to_string()));
                return Err(error);
            }
        }
        let is_log = self.glances.iter().any(|own| own.is_series);
        self.rested = started + started.elapsed() * if is_log { REST_FACTOR } else { 0 };
        Ok(())
    }

    pub fn take(&mut self, trace: &Trace, choice: &Choice) {
        (self.glances, self.problem) = (Vec::new(), None);
        if !choice.admits(trace) {
            return;
        }
        (self.glances, self.tail) = (Glance::all(trace), trace.tail());
        let is_elsewhere =
            trace.state() == State::CutShort && has_no_spool_here(trace) && grew_lately(&self.path);
        self.glances
            .iter_mut()
            .filter(|_| is_elsewhere)
            .for_each(|own| own.status = Status::Running);
        let mut damage = trace.damage();
        damage.truncate(damage.len().saturating_sub(is_elsewhere.into()));
        self.problem =
            damage.first().map(|part| format!("{} is damaged: {part}", self.path.display()));
    }

    pub fn findings_of(&self, glance: &Glance) -> Option<&Findings> {
        let found = self
            .findings
            .iter()
            .find(|(name, _)| name.as_ref().is_none_or(|name| *name == glance.name));
        found.map(|(_, findings)| findings)
    }
}

/// True if the trace's spool is on a host's own disk, or is just being made.
fn has_no_spool_here(trace: &Trace) -> bool {
    Path::new(&trace.meta().process.spool_path).is_absolute()
        || trace.meta().samples.is_empty()
            && trace.pieces().is_empty()
            && trace.meta().process.trace_id != 0
}

fn grew_lately(path: &Path) -> bool {
    let modified = path.metadata().and_then(|found| found.modified());
    modified.is_ok_and(|time| !time.elapsed().is_ok_and(|age| age > QUIET))
}
