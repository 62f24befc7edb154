//! The memory of a run's processes together, with each shared page counted once.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::censuses::{Taken, peak_rss};
use crate::trace::Trace;

/// One process's share of its host's memory over time. It is small, so a run's traces need not all
/// be open at once.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    host: String,
    pid: Option<u32>,
    /// The pid of the process whose pages it inherited.
    forked_from: Option<u32>,
    start_us: u64,
    /// The last is 0.
    levels: Vec<Level>,
    peak_rss_bytes: u64,
}

/// What a process holds from an instant on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Level {
    unix_us: u64,
    /// Each shared page is divided among those that share it.
    proportional_bytes: u64,
    private_bytes: u64,
}

impl Footprint {
    pub fn of(trace: &Trace) -> Footprint {
        let (meta, all) = (trace.meta(), Taken::all(trace));
        let start_us = meta.process.start_unix_us.unwrap_or(0);
        let level = |own: &Taken| {
            let (rss_bytes, sharing) = (own.census.rss_bytes, own.census.sharing);
            Level {
                unix_us: start_us.saturating_add(own.time_us),
                proportional_bytes: sharing.map_or(rss_bytes, |own| own.proportional_bytes),
                private_bytes: rss_bytes.saturating_sub(sharing.map_or(0, |own| own.shared_bytes)),
            }
        };
        let mut levels: Vec<Level> = all.iter().map(level).collect();
        levels.sort_unstable();
        // The sealer notices an end some time after it, but a census at the exit is the end.
        let has_exited = all
            .last()
            .is_some_and(|last| last.census.occasion == poolscope_schema::fact::Occasion::Exit);
        let ended_us = meta
            .ending
            .and_then(|(at, _)| at.time_us)
            .map_or(u64::MAX, |us| start_us.saturating_add(us));
        let end = levels.last().map(|last| Level {
            unix_us: if has_exited { 0 } else { ended_us }.max(last.unix_us.saturating_add(1)),
            ..Level::default()
        });
        levels.extend(end);
        Footprint {
            host: meta.process.host.clone(),
            pid: meta.process.pid,
            forked_from: meta.process.parent_pid.filter(|_| !meta.process.forked_from.is_empty()),
            start_us,
            levels,
            peak_rss_bytes: peak_rss(trace).map_or(0, |peak| peak.bytes),
        }
    }

    /// The instants at which its part of the total changes, each with that part. A parent's census
    /// from before the fork counts the inherited pages in full. Until the parent's next census, the
    /// child therefore adds only its private pages.
    fn parts(&self, parent: Option<&Footprint>) -> Vec<(u64, u64)> {
        let theirs = parent.map_or(&[][..], |parent| &parent.levels);
        let next = theirs.partition_point(|level| level.unix_us < self.start_us);
        let shares_from_us = theirs.get(next).filter(|_| next > 0).map_or(0, |own| own.unix_us);
        let (early, late) =
            self.levels.split_at(self.levels.partition_point(|own| own.unix_us < shares_from_us));
        let shared = |own: &Level| (own.unix_us.max(shares_from_us), own.proportional_bytes);
        let private = early.iter().map(|own| (own.unix_us, own.private_bytes));
        private.chain(early.last().into_iter().chain(late).map(shared)).collect()
    }
}

/// The most that the processes on any one host held together; `None` without censuses. Their
/// censuses are not taken at the same instants, so this is an estimate.
pub fn run_peak(footprints: &[Footprint]) -> Option<u64> {
    let mut changes: Vec<(&str, u64, i128)> = Vec::new();
    let mut by_start: Vec<&Footprint> = footprints.iter().collect();
    by_start.sort_by_key(|own| own.start_us);
    let mut by_pid: HashMap<(&str, u32), &Footprint> = HashMap::default();
    for footprint in by_start {
        let parent = footprint.forked_from.and_then(|pid| by_pid.get(&(&footprint.host, pid)));
        let (parts, mut before) = (footprint.parts(parent.copied()), 0);
        by_pid.extend(footprint.pid.map(|pid| ((footprint.host.as_str(), pid), footprint)));
        for (time_us, bytes) in parts {
            changes.push((
                &footprint.host,
                time_us,
                i128::from(bytes) - i128::from(std::mem::replace(&mut before, bytes)),
            ));
        }
    }
    changes.sort_unstable();
    let totals = changes.iter().scan(0, |total, change| {
        *total += change.2;
        Some(u64::try_from(*total).unwrap_or(u64::MAX))
    });
    let largest_alone = footprints.iter().map(|own| own.peak_rss_bytes).max().unwrap_or(0);
    totals.max().map(|bytes| bytes.max(largest_alone))
}
