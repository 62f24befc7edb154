//! What one setting would do to the whole process, worked out from what its player measured.

use serde::Serialize;

use super::child::Played;
use super::conf::Conf;
use super::library::Family;
use super::script::{Mark, Script};
use crate::analysis::process::heap::HeapSurvey;
use crate::analysis::state::sum;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct HeapTrial {
    pub conf: String,
    /// A line to paste into a shell. `None` for the recorded settings, and for a change to the code.
    pub line: Option<String>,
    pub peak_rss_bytes: u64,
    pub final_rss_bytes: u64,
    /// How much lower the peak is than under the recorded settings.
    pub saved_bytes: u64,
    /// The processor time in the allocator's calls, with the page faults that they lead to.
    pub allocator_us: u64,
    /// The peak is within the capacity, or there is none.
    pub fits: bool,
    pub is_recorded: bool,
    /// It calls `malloc_trim` this often.
    pub trim_every_us: Option<u64>,
    #[serde(skip)]
    pub(super) family: Family,
    #[serde(skip)]
    pub curve: Vec<Point>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Point {
    pub time_us: u64,
    /// The most since the point before.
    pub highest_bytes: u64,
    pub rss_bytes: u64,
}

/// Turns the player's anonymous memory into the RSS of the whole recorded process.
pub struct Scale<'a> {
    pub script: &'a Script,
    pub survey: &'a HeapSurvey,
    pub recorded: &'a Conf,
    /// What the player holds itself.
    pub start_bytes: u64,
    pub capacity_bytes: Option<u64>,
}

impl Scale<'_> {
    pub fn trial(&self, name: &str, conf: &Conf, played: &Played) -> HeapTrial {
        // Another allocator brings its code, and that of the libraries that it needs.
        let (mut added_bytes, mut dropped_bytes) = (0, 0);
        if conf.family != self.recorded.family || conf.path.is_some() {
            let modules = &self.survey.modules;
            let is_old = |name: &str| Family::of_file(name) == self.recorded.family;
            let is_new = |name: &str| {
                let stem = |name: &str| name.split(".so").next().map(str::to_owned);
                is_old(name) || !modules.keys().any(|own| stem(own) == stem(name))
            };
            let brought = played.report.libraries.iter().filter(|own| is_new(&own.0));
            let is_preloaded = conf.family != Family::Glibc && !modules.is_empty();
            added_bytes = if is_preloaded { sum(brought.map(|own| own.1)) } else { 0 };
            dropped_bytes = sum(modules.iter().filter(|own| is_old(own.0)).map(|own| *own.1));
        }
        let point = |(mark, bytes): (&Mark, &[u64; 2])| {
            let whole = |bytes: u64| {
                let heap_bytes = bytes.saturating_sub(self.start_bytes);
                sum([heap_bytes, mark.outside_bytes, added_bytes]).saturating_sub(dropped_bytes)
            };
            Point {
                time_us: mark.time_us,
                highest_bytes: whole(bytes[0]),
                rss_bytes: whole(bytes[1]),
            }
        };
        let curve: Vec<Point> = self.script.marks.iter().zip(&played.marks).map(point).collect();
        let peak_rss_bytes = curve.iter().map(|point| point.highest_bytes).max().unwrap_or(0);
        let is_recorded = conf == self.recorded;
        HeapTrial {
            conf: name.to_owned(),
            line: conf.line(self.recorded).filter(|_| !is_recorded),
            peak_rss_bytes,
            final_rss_bytes: curve.last().map_or(0, |point| point.rss_bytes),
            saved_bytes: 0,
            allocator_us: played.report.cpu_us,
            fits: self.capacity_bytes.is_none_or(|bytes| peak_rss_bytes <= bytes),
            is_recorded,
            trim_every_us: conf.trim_every_us,
            family: conf.family,
            curve,
        }
    }
}
