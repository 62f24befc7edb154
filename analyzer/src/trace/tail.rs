//! Follows a trace that is being written, and reads nothing twice.
//!
//! A [`Tail`] sees only what the sealer has appended, so it is up to ten seconds behind a quiet
//! process. In return it never copies the spool, and never decodes an event or an old note.

use std::fs::{self, File};
use std::path::PathBuf;

use poolscope_schema::{Entries, Summary, decode_entries};

use super::load::Found;
use super::spool::Writer;
use super::{Storage, Trace};

pub struct Tail {
    path: PathBuf,
    found: Found,
    writer: Option<Writer>,
}

impl Trace {
    /// What follows this reading of the trace. `None` if it cannot grow.
    pub fn tail(&self) -> Option<Tail> {
        let (found, writer) = (self.verified.clone()?, Writer::of(&self.path, &self.meta.process));
        Some(Tail { path: self.path.clone(), found, writer })
    }
}

impl Tail {
    /// Shows `visit` the notes that have been appended since the last call. False if the trace has
    /// ended, has been rewritten or is damaged, which takes [`Trace::open`] to make sense of.
    pub fn read(&mut self, mut visit: impl FnMut(Entries)) -> bool {
        let Ok(storage) = File::open(&self.path).and_then(|file| Storage::map(&file)) else {
            return false;
        };
        let Some(records) = self.found.read_on(&storage) else { return false };
        records.into_iter().all(|record| {
            let decode = |payload: &[u8]| decode_entries(record.kind, payload);
            storage.with(record.payload, decode).map(&mut visit).is_ok()
        })
    }

    /// The summary of all the events so far.
    pub fn whole(&self) -> Option<&Summary> {
        self.found.whole()
    }

    /// `None` if the spool is out of reach, as on another host.
    pub fn is_written(&self) -> Option<bool> {
        self.writer.as_ref().map(Writer::is_there)
    }

    /// The process's RSS at this instant, if the process can be seen from here.
    pub fn rss_bytes(&self) -> Option<u64> {
        let writer = self.writer.as_ref()?;
        let status = fs::read(format!("/proc/{}/status", writer.pid)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
        let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
        writer.is_visible().then(|| kib.saturating_mul(1024))
    }
}
