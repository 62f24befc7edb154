//! The resident memory of a process, at its peak or at the moment when it was killed.

use poolscope_schema::note::Pool;
use serde::Serialize;

use super::account::MAX_HOLDERS;
use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::outcome::{self, Outcome, Status};
use crate::analysis::process::{self, Holder, Part, Parts};
use crate::analysis::sites::{Frame, Grouping, Site};
use crate::diagnose::idle::IdleHeap;
use crate::diagnose::trend::hides_small_objects;
use crate::trace::Trace;

/// The code and stacks of an ordinary process come to less than this.
const TRIFLE_BYTES: u64 = 16 << 20;
/// A holder of less than this fraction of RSS is not named.
const LEAST_SHARE: u64 = 100;
/// How far back from a kill to look for what grew.
const GROWTH_WINDOW_US: u64 = 10_000_000;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Resident {
    /// The moment, in words.
    pub moment: String,
    /// The account is of the process's last moment, and not of its peak.
    pub is_at_end: bool,
    pub time_us: Option<u64>,
    pub rss_bytes: u64,
    /// They add up to `rss_bytes`.
    pub parts: Parts,
    /// Settings that were tried, and lowered the peak.
    pub fixes: Vec<ResidentFix>,
    /// Where much of it is idle heap: the kind, and the replays behind `fixes`.
    pub idle: Option<Box<IdleHeap>>,
    /// The largest first.
    pub holders: Vec<Share>,
    /// Before a kill: the holders that grew in the last `grew_in_us`, each with its growth.
    pub grew: Vec<Share>,
    pub grew_in_us: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    /// The peak is the kernel's own figure, and not merely the highest sample.
    pub peak_is_exact: bool,
    /// What the census itself saw. `estimated_bytes` were filled in from the events since.
    pub census_rss_bytes: u64,
    pub estimated_bytes: u64,
    pub swapped_bytes: u64,
    pub huge_bytes: u64,
    pub shared_bytes: Option<u64>,
    /// The largest holder is the arenas of Python's small objects.
    #[serde(skip)]
    pub leads_with_arenas: bool,
    #[serde(skip)]
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ResidentFix {
    pub conf: String,
    /// A line to paste into a shell.
    pub line: String,
    pub saved_bytes: u64,
}

/// A call site, a file or the like, with its resident bytes.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Share {
    pub name: String,
    pub bytes: u64,
    /// One standard error of all that it holds, where that rests on samples.
    pub error_bytes: Option<u64>,
    pub part: Part,
    pub pool: Option<String>,
    /// What it was given and never touched, which is not resident.
    pub untouched_bytes: u64,
    /// Innermost first. Empty unless it is a call site.
    pub frames: Vec<Frame>,
}

impl Share {
    fn new(holder: &Holder, bytes: u64) -> Share {
        Share {
            name: holder.site.full_name(),
            bytes,
            error_bytes: holder.site.error_bytes,
            part: holder.part,
            pool: holder.pool.clone(),
            untouched_bytes: holder.untouched_bytes,
            frames: holder.site.frames.clone(),
        }
    }
}

impl Resident {
    /// The account at the kill if there was one, and else at the peak of RSS.
    pub fn of(trace: &Trace, outcome: &Outcome) -> Result<Resident> {
        let is_at_end = outcome.oom_killed || outcome.status == Status::Killed;
        let moment = if is_at_end { Moment::End } else { Moment::Peak };
        let account = process::Account::at(trace, &moment)?;
        let matters = |share: &Share| share.bytes >= (account.rss_bytes / LEAST_SHARE).max(1);
        let largest = |mut shares: Vec<Share>| {
            shares.retain(matters);
            shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
            shares.truncate(MAX_HOLDERS);
            shares
        };
        // The other parts are each one row, which says no more than the part's own line.
        let is_named =
            |holder: &Holder| matches!(holder.part, Part::Live | Part::Mapped | Part::Files);
        let holders = account.rows.iter().filter(|holder| is_named(holder));
        let earlier = Some(account.time_us).filter(|_| is_at_end).and_then(|end_us| {
            let from_us = end_us.checked_sub(GROWTH_WINDOW_US)?;
            process::Account::grouped(
                trace,
                &Moment::TimeUs(from_us),
                Grouping::OwnLine,
                Some(&account.splits),
            )
            .ok()
        });
        let changes =
            earlier.iter().flat_map(|earlier| process::compare(&earlier.rows, &account.rows));
        let grew = changes
            .map(|own| Share::new(&own.holder, own.after_bytes.saturating_sub(own.before_bytes)));
        let peak = process::peak_rss(trace);
        let first = account.rows.iter().find(|own| !own.site.frames.is_empty());
        let are_arenas = |own: &Holder| {
            let bytes = own.site.bytes.saturating_add(own.untouched_bytes);
            own.part == Part::Mapped && Site { bytes, ..own.site.clone() }.has_python_arenas_size()
        };
        Ok(Resident {
            moment: account.at.description.clone(),
            is_at_end,
            time_us: Some(account.time_us),
            rss_bytes: account.rss_bytes,
            parts: account.parts,
            fixes: Vec::new(),
            idle: None,
            holders: largest(holders.map(|own| Share::new(own, own.site.bytes)).collect()),
            grew: largest(grew.collect()),
            grew_in_us: earlier.map(|earlier| account.time_us.saturating_sub(earlier.time_us)),
            peak_rss_bytes: peak.map(|peak| peak.bytes),
            peak_is_exact: peak.is_some_and(|peak| peak.is_exact),
            census_rss_bytes: account.census_rss_bytes,
            estimated_bytes: account.estimated_bytes,
            swapped_bytes: account.swapped_bytes,
            huge_bytes: account.huge_bytes,
            shared_bytes: account.shared_bytes,
            leads_with_arenas: hides_small_objects(&trace.meta().process)
                && first.is_some_and(are_arenas),
            remarks: account.remarks,
        })
    }

    /// The parts that hold anything, the largest first.
    pub fn ranked_parts(&self) -> Vec<(Part, u64)> {
        let parts = Part::ALL.into_iter().map(|part| (part, self.parts.get(part)));
        let mut parts: Vec<_> = parts.filter(|part| part.1 > 0).collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.1));
        parts
    }

    /// True if `pool` alone would mislead: much of the process is not live blocks, or much of the
    /// pool was never touched. A GPU's pool is never outweighed, since its memory is not the process's.
    pub fn outweighs(&self, trace: &Trace, pool: &Pool) -> bool {
        let pool_bytes = outcome::peak_allocated_bytes(trace, pool);
        let outside_bytes = self.rss_bytes.saturating_sub(self.parts.live_bytes.min(pool_bytes));
        let untouched_bytes = pool_bytes.saturating_sub(self.rss_bytes);
        !trace.meta().description(pool.id).is_on_device()
            && outside_bytes.max(untouched_bytes) > TRIFLE_BYTES.max(self.rss_bytes / 4)
    }
}
