//! Notices that the sealer has died, and starts another.
//!
//! The recorded processes do this themselves, because under `poolscope env` nothing else is there.
//! The kernel marks a shared word at the sealer's death, so looking takes no system call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::spool::{Counter, SealerCommand, SpoolDir};
use crate::sys;

/// A new sealer gets this long to take over before the process tries again.
const RETRY_US: u64 = 250_000;

pub struct SealerWatch {
    /// `None` where the sealer is a thread of this process.
    command: Option<SealerCommand>,
    next_try_us: AtomicU64,
}

impl SealerWatch {
    pub fn new(command: Option<SealerCommand>) -> SealerWatch {
        SealerWatch { command, next_try_us: AtomicU64::new(0) }
    }

    /// True if the sealer had died, and another has been started.
    #[inline]
    pub fn replace_if_dead(&self, spool_dir: &SpoolDir) -> bool {
        sys::is_marked_dead(spool_dir.counter(Counter::SealerLife)) && self.start_if_none(spool_dir)
    }

    /// True if there was no sealer, and one has been started. Of several threads, only one tries.
    #[cold]
    #[inline(never)]
    pub fn start_if_none(&self, spool_dir: &SpoolDir) -> bool {
        let now_us = sys::monotonic_us();
        let is_due = |due_us| (now_us >= due_us).then_some(now_us + RETRY_US);
        let start =
            |command: &SealerCommand| sys::preserving_errno(|| command.start_if_needed(spool_dir));
        self.next_try_us.fetch_update(Relaxed, Relaxed, is_due).is_ok()
            && self.command.as_ref().is_some_and(start)
    }
}
