//! Holds the traces against the peak RSS that the kernel gives for the command. That is the highest
//! of the command itself and of all the descendants that were waited for.

use std::sync::atomic::Ordering::SeqCst;

use poolscope_schema::Fact;
use poolscope_schema::fact::{Cause, Unseen};

use super::job::Job;
use crate::spool::{Counter, SpoolDir};

/// A peak that is no more than this and a quarter above all traces is not worth a warning.
const SLACK_BYTES: u64 = 8 << 20;

/// Call this before the jobs that have ended are dropped.
pub fn note_ended(jobs: &[Job], spool_dir: &SpoolDir) {
    for job in jobs.iter().filter(|job| job.has_ended()) {
        spool_dir.counter(Counter::EndedPeakBytes).fetch_max(job.peak_bytes(), SeqCst);
    }
}

/// Gives the peak to the command's last image if it can be no other's. If it is that of a process
/// which nothing saw, the command's trace says so.
pub fn credit_command(jobs: &mut [Job], spool_dir: &SpoolDir) {
    let (pid, peak_bytes) =
        (spool_dir.get(Counter::CommandPid), spool_dir.get(Counter::CommandPeakBytes));
    let images =
        jobs.iter().enumerate().filter(|(_, job)| job.watch().pid == pid && peak_bytes > 0);
    let Some((last, _)) = images.max_by_key(|(_, job)| job.watch().start_us) else { return };
    let others = jobs.iter().enumerate().filter(|&(index, _)| index != last);
    let others = others.map(|(_, job)| job.peak_bytes());
    let others = others.fold(spool_dir.get(Counter::EndedPeakBytes), u64::max);
    let job = &mut jobs[last];
    // Children that were not recorded may have been of any size, and the run has told of them.
    let knows_children = job.watch().is_writer && spool_dir.get(Counter::HasStrays) == 0
        || spool_dir.get(Counter::CommandHadChildren) == 0;
    let seen_bytes = others.max(job.peak_bytes());
    match job.has_stated_peak() {
        _ if !knows_children => {}
        false if peak_bytes > others + others / 10 => {
            job.resident.ended_with(peak_bytes, job.now_us())
        }
        true if peak_bytes > seen_bytes + seen_bytes / 4 + SLACK_BYTES => {
            spool_dir.set(Counter::CommandPeakBytes, 0);
            job.fact(Fact::Unseen(Unseen::new(Cause::HigherPeak, "").counting(1, peak_bytes)));
        }
        _ => {}
    }
}
