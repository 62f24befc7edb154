//! Follows one process's RSS between censuses: its peak, and whether another census would say more.

use poolscope_schema::fact::{HighWater, Occasion};
use poolscope_schema::note::Sample;

use crate::sys::Status;

/// How often to read the RSS of a process that is growing, and of one that has long been level.
pub const QUICK_LOOK_US: u64 = 15_000;
const SLOW_LOOK_US: u64 = 120_000;
/// Censuses at intervals come every twentieth of the process's age, within these bounds.
const INTERVAL_US: [u64; 2] = [250_000, 300_000_000];
/// A change that is too small for a census of its own, in a process of any size.
const LEAST_CHANGE_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub struct Resident {
    pub rss_bytes: u64,
    pub processors: u32,
    is_climbing: bool,
    /// The RSS at which the cgroup or the machine would be nine tenths full, by the last sample.
    crowded_bytes: Option<u64>,
    looked_us: u64,
    /// The time of the last look that found the process.
    seen_us: u64,
    pause_us: u64,
    peak: HighWater,
    /// What the trace has been told of the peak.
    reported: HighWater,
    /// The time and the RSS of the last census, and the spool's position at it.
    last: Option<(u64, u64, u64)>,
    /// The highest RSS that a census has covered.
    pub covered_bytes: u64,
    /// The censuses in a row that did not add up.
    pub misses: u32,
    /// The process's pages cannot be read, and its trace says so.
    pub is_closed: bool,
}

/// Why a census would be worth taking now. A later variant is the better reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Interval,
    /// RSS is above every census so far, and will soon be higher still.
    Climbing,
    /// RSS has come to rest above every census so far, or is far above them.
    High,
    NearLimit,
    Exit,
}

impl Need {
    pub fn occasion(self) -> Occasion {
        match self {
            Need::Interval => Occasion::Interval,
            Need::Climbing | Need::High => Occasion::NewHigh,
            Need::NearLimit => Occasion::NearLimit,
            Need::Exit => Occasion::Exit,
        }
    }
}

impl Resident {
    /// When to look next, if looks are to be at least `least_pause_us` apart.
    pub fn next_look_us(&self, least_pause_us: u64) -> u64 {
        self.looked_us + self.pause_us.max(least_pause_us)
    }

    pub fn looked(&mut self, status: Option<Status>, now_us: u64) {
        let rss_bytes = status.map_or(self.rss_bytes, |status| status.rss_bytes);
        self.is_climbing = rss_bytes > self.rss_bytes + self.rss_bytes / 1000;
        self.pause_us =
            if self.is_climbing { 0 } else { (self.pause_us + QUICK_LOOK_US).min(SLOW_LOOK_US) };
        if let Some(status) = status {
            self.reached(status.peak_rss_bytes, now_us);
            (self.seen_us, self.processors) = (now_us, status.processors);
        }
        (self.rss_bytes, self.looked_us) = (rss_bytes, now_us);
    }

    pub fn note_limit(&mut self, sample: &Sample) {
        let cgroup = sample.cgroup_used_bytes.zip(sample.cgroup_limit_bytes);
        let limits =
            cgroup.into_iter().chain(sample.machine_used_bytes.zip(sample.machine_total_bytes));
        let room = limits.map(|(used, limit)| (limit / 10 * 9).saturating_sub(used)).min();
        self.crowded_bytes =
            room.zip(sample.rss_bytes).map(|(room, rss)| if room == 0 { 0 } else { rss + room });
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak.bytes
    }

    fn reached(&mut self, bytes: u64, now_us: u64) {
        if bytes > self.peak.bytes {
            let after_us = self.seen_us.min(now_us);
            self.peak = HighWater { bytes, after_us, by_us: now_us, is_final: false };
        }
    }

    /// Takes the kernel's peak as it was when the process ended.
    pub fn ended_with(&mut self, peak_bytes: u64, time_us: u64) {
        self.reached(peak_bytes, time_us);
        self.peak.is_final = true;
    }

    /// The peak, if the trace should now be told of it. While the process runs, tiny rises wait.
    pub fn news(&mut self, has_ended: bool) -> Option<HighWater> {
        let has_risen = self.peak.bytes > self.reported.bytes + self.reported.bytes / 500;
        (has_risen || has_ended && self.peak != self.reported).then(|| {
            self.reported = self.peak;
            self.peak
        })
    }

    /// `position` is the spool's head, which tells whether there have been events.
    pub fn need(&self, now_us: u64, position: u64) -> Option<Need> {
        let (last_us, last_bytes, last_position) = self.last.unwrap_or_default();
        let exceeds = |bytes: u64, percent: u64| {
            self.rss_bytes > bytes + LEAST_CHANGE_BYTES.max(bytes / 100 * percent)
        };
        let interval_us = (now_us / 20).clamp(INTERVAL_US[0], INTERVAL_US[1]);
        let has_changed = self.rss_bytes != last_bytes || position != last_position;
        let is_near_limit = self.crowded_bytes.is_some_and(|bytes| self.rss_bytes >= bytes);
        Some(match () {
            _ if self.is_closed || self.rss_bytes == 0 => return None,
            _ if is_near_limit && exceeds(last_bytes, 1) => Need::NearLimit,
            _ if exceeds(self.covered_bytes, if self.is_climbing { 50 } else { 1 }) => Need::High,
            _ if exceeds(self.covered_bytes, 4) => Need::Climbing,
            _ if has_changed && now_us >= last_us + interval_us => Need::Interval,
            _ => return None,
        })
    }

    pub fn last_census_us(&self) -> u64 {
        self.last.map_or(0, |last| last.0)
    }

    pub fn counted(&mut self, rss_bytes: u64, now_us: u64, position: u64) {
        self.last = Some((now_us, self.rss_bytes, position));
        (self.covered_bytes, self.misses) = (self.covered_bytes.max(rss_bytes), 0);
    }
}
