//! Tells from outside whether a process image is still there, and how it ended.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use poolscope_schema::note::Ending;
use poolscope_schema::spool::{self, Source, word};

use crate::spool::ring::Ring;

pub fn start_ticks(pid: u64) -> Option<u64> {
    spool::start_ticks(&fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// The ending that a `wait` status stands for.
pub fn ending_of(status: i32) -> Ending {
    if libc::WIFSIGNALED(status) {
        Ending::Signalled { signal: libc::WTERMSIG(status), out_of_memory: false }
    } else {
        Ending::Exited { code: libc::WEXITSTATUS(status) }
    }
}

#[derive(Clone, Copy)]
pub struct Watch {
    pub pid: u64,
    start_ticks: u64,
    pub start_us: u64,
    lock_lasts: bool,
    /// False where the process is only sampled, and knows nothing of the spool.
    pub is_writer: bool,
    /// At the last look: the spool was still mapped, as far as its lock tells.
    is_locked: bool,
    is_running: bool,
}

impl Watch {
    pub fn new(ring: &Ring, is_writer: bool) -> Watch {
        let word = |index| Source::word(ring, index);
        Watch {
            pid: word(word::PID),
            start_ticks: word(word::START_TICKS),
            start_us: word(word::START_MONOTONIC_US),
            lock_lasts: word(word::LOCK_LASTS) == 1,
            is_writer,
            is_locked: true,
            is_running: true,
        }
    }

    /// The same for every image of one process.
    pub fn process(&self) -> (u64, u64) {
        (self.pid, self.start_ticks)
    }

    /// True if the process lives on without this image.
    pub fn has_let_go(&self) -> bool {
        self.lock_lasts && !self.is_locked && self.is_running
    }

    /// False once it has died, and also if its pid means something else from here.
    pub fn is_visible(&self) -> bool {
        start_ticks(self.pid) == Some(self.start_ticks)
    }

    pub fn look(&mut self, spool: &Path) {
        let locked = || {
            File::open(spool)
                .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
        };
        self.is_locked = self.lock_lasts && locked();
        self.is_running = self.is_locked || self.is_visible();
    }

    /// False once the pid has come to mean another image or another process.
    pub fn is_same_image(&mut self, ring: &Ring, spool: &Path) -> bool {
        self.look(spool);
        let is_leaving =
            spool::decode_ending(Source::word(ring, word::ENDING)) == Some(Ending::Replaced);
        !is_leaving && if self.lock_lasts { self.is_locked } else { self.is_running }
    }

    /// How the image ended, if by the last look it had.
    pub fn ending(&self, ring: &Ring, spool: &Path, has_successor: bool) -> Option<Ending> {
        let announced = spool::decode_ending(Source::word(ring, word::ENDING));
        let is_left = self.is_running && crate::sys::is_marked_dead(ring.word(word::ATTACHER));
        if is_left || Source::word(ring, word::DETACHED) != 0 {
            return announced.or(Some(Ending::Stopped));
        }
        let left_by_exec = has_successor || announced == Some(Ending::Replaced);
        match () {
            _ if self.is_locked => None,
            _ if left_by_exec => {
                (!self.is_running || !self.maps(spool)).then_some(Ending::Replaced)
            }
            // It is on its way out, or went on through an `exec` that no hook saw.
            _ if self.is_running => None,
            _ => announced.or(Some(Ending::Vanished { out_of_memory: false })),
        }
    }

    /// An announced `exec` can still fail. Where the lock cannot tell, the list of mappings does.
    fn maps(&self, spool: &Path) -> bool {
        let name = spool.file_name().unwrap_or_default().to_string_lossy();
        let listed = |maps: Vec<u8>| String::from_utf8_lossy(&maps).contains(&*name);
        !self.lock_lasts && fs::read(format!("/proc/{}/maps", self.pid)).map_or(true, listed)
    }
}
