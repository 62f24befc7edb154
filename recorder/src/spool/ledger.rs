//! The ledger of a run's disk budget. Space is set aside in it before it is used.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use poolscope_schema::spool;

use super::counter::Counter;
use super::directory::{BLOCK_BYTES, SpoolDir};
use crate::sys;

/// The ledger never passes this percentage of the budget. The rest is room to rewrite a trace.
pub const LEDGER_PERCENT: u64 = 70;
/// What a trace is assumed to take once it has been made as small as it can be.
pub const LEAST_TRACE_BYTES: u64 = 2 * BLOCK_BYTES;

impl SpoolDir {
    /// This percentage of the budget.
    pub fn share(&self, percent: u64) -> u64 {
        self.max_bytes / 100 * percent
    }

    /// Sets disk space aside, if the run then uses at most `percent` of its budget.
    pub fn reserve(&self, bytes: u64, percent: u64) -> bool {
        let fits = |used: u64| {
            used.checked_add(bytes).filter(|&sum| bytes == 0 || sum <= self.share(percent))
        };
        self.counter(Counter::UsedBytes).fetch_update(SeqCst, SeqCst, fits).is_ok()
    }

    /// The number of traces is capped so that the smallest that they can get is a fifth of the budget.
    pub fn most_traces(&self) -> u64 {
        self.share(20) / LEAST_TRACE_BYTES
    }

    /// Sets aside a new trace's first `trace_bytes` and its spool, and returns the spool's slots.
    ///
    /// Spools share a quarter of the budget, each taking at most half of what is left of that.
    pub fn admit(&self, trace_bytes: u64) -> io::Result<u64> {
        let room = (self.share(25).saturating_sub(self.get(Counter::SpoolBytes)) / 2)
            .min(sys::file_size_limit());
        let halves = std::iter::successors(Some(*spool::SLOTS.end()), |slots| Some(slots / 2));
        let mut sizes = halves.take_while(|slots| spool::SLOTS.contains(slots));
        let has_place = self.get(Counter::Traces) < self.most_traces();
        let slots = sizes.find(|&slots| {
            let bytes = spool::file_bytes(slots);
            has_place
                && (bytes <= room || slots == *spool::SLOTS.start())
                && self.reserve(bytes + trace_bytes, LEDGER_PERCENT)
        });
        let slots = slots.ok_or(io::Error::from_raw_os_error(libc::EDQUOT))?;
        self.add(Counter::SpoolBytes, spool::file_bytes(slots));
        self.add(Counter::Traces, 1);
        Ok(slots)
    }

    pub fn release_spool(&self, slots: u64) {
        self.subtract(Counter::SpoolBytes, spool::file_bytes(slots));
        self.subtract(Counter::UsedBytes, spool::file_bytes(slots));
    }
}
