//! The peak RSS of the command, as its parent learns it. This is the only exact figure for a command
//! that was killed, or that has no recorder inside.

use std::fs;

use crate::spool::{Counter, SpoolDir};
use crate::sys::{self, Status};

/// False if the command is still running. Call this before it is reaped.
pub fn note_if_ended(pid: u32, spool_dir: &SpoolDir) -> bool {
    let Some(peak_bytes) = sys::ended_child_peak_bytes(pid) else { return false };
    // The command began as a copy of this process, and that counts towards its figure.
    let own = Status::read("/proc/self/status");
    if own.is_some_and(|own| peak_bytes > own.peak_rss_bytes) {
        spool_dir.set(Counter::CommandHadChildren, had_children(pid).unwrap_or(true).into());
        spool_dir.set(Counter::CommandPeakBytes, peak_bytes);
    }
    true
}

/// By the page faults of the children that it has waited for, which `stat` counts.
fn had_children(pid: u32) -> Option<bool> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Some(fields.split_whitespace().nth(8)? != "0")
}
