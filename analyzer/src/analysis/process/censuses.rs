//! The censuses of a trace, and the kernel's own figure for its peak.

use poolscope_schema::Fact;
use poolscope_schema::fact::{Cause, Census, HighWater, Pages};
use serde::Serialize;

use crate::Error;
use crate::trace::Trace;

/// A census, and where it stands.
#[derive(Debug, Clone, Copy)]
pub(super) struct Taken {
    pub seq: u64,
    pub time_us: u64,
    pub census: Census,
}

impl Taken {
    /// In order of time.
    pub fn all(trace: &Trace) -> Vec<Taken> {
        let mut all: Vec<Taken> = (trace.meta().facts.iter())
            .filter_map(|(at, fact)| match fact {
                Fact::Census(census) => {
                    Some(Taken { seq: at.seq, time_us: at.time_us?, census: *census })
                }
                _ => None,
            })
            .collect();
        all.sort_by_key(|taken| (taken.seq, taken.time_us));
        all
    }

    /// No pages at all if their record is damaged, which leaves the whole census unexplained.
    pub fn pages(&self, trace: &Trace) -> Pages {
        let facts = trace.bulky_facts();
        let from = &facts[facts.partition_point(|fact| fact.at.seq < self.seq)..];
        let here = from.iter().take_while(|fact| fact.at.seq == self.seq);
        here.filter(|fact| fact.at.time_us == Some(self.time_us))
            .find_map(|fact| match trace.fact(fact)? {
                Fact::Pages(pages) => Some(pages),
                _ => None,
            })
            .unwrap_or_default()
    }
}

pub fn has_census(trace: &Trace) -> bool {
    trace.meta().facts.iter().any(|(_, fact)| matches!(fact, Fact::Census(_)))
}

/// Why the process's pages could not be read, if they could not.
pub(super) fn refusal(trace: &Trace) -> Option<&str> {
    trace.meta().facts.iter().find_map(|(_, fact)| match fact {
        Fact::Unseen(unseen) if unseen.cause == Cause::NoCensus => Some(unseen.reason.as_str()),
        _ => None,
    })
}

/// The error for a trace that has no census.
pub(super) fn lacking(trace: &Trace) -> Error {
    let help = match refusal(trace) {
        Some(cause) => format!("its pages could not be read ({cause}); record as the process's own user, or as root"),
        None if high_water(trace).is_some() => {
            "the process was too small and too brief to get one; `poolscope summary` has its peak RSS".to_owned()
        }
        None => "this version's `poolscope record` takes them; older and imported traces have none".to_owned(),
    };
    Error::lacks(trace.path(), "census of its resident memory", help)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct PeakRss {
    pub bytes: u64,
    /// The peak had been reached by this time.
    pub time_us: Option<u64>,
    /// The kernel's figure was read as the process ended. If not, the true peak may be higher.
    pub is_exact: bool,
}

fn marks(trace: &Trace) -> impl Iterator<Item = HighWater> {
    trace.meta().facts.iter().filter_map(|(_, fact)| match fact {
        Fact::HighWater(mark) => Some(*mark),
        _ => None,
    })
}

/// The last time at which RSS is known not to have reached `bytes` yet.
pub(super) fn last_below_us(trace: &Trace, bytes: u64) -> u64 {
    marks(trace).filter(|mark| mark.bytes < bytes).map(|mark| mark.by_us).max().unwrap_or(0)
}

/// The highest mark, with the times between which RSS first came within a hair of it.
pub(super) fn high_water(trace: &Trace) -> Option<HighWater> {
    let marks = || marks(trace);
    let bytes = marks().map(|mark| mark.bytes).max()?;
    // The kernel's counters are kept by processor, and two readings of one peak can differ a little.
    let first =
        marks().filter(|mark| mark.bytes >= bytes - bytes / 500).min_by_key(|mark| mark.by_us)?;
    Some(HighWater { bytes, is_final: marks().any(|mark| mark.is_final), ..first })
}

/// The kernel's high-water mark or, in a trace that has none, the highest sample.
pub fn peak_rss(trace: &Trace) -> Option<PeakRss> {
    let samples = trace.meta().samples.iter();
    let highest = samples.filter_map(|(at, sample)| Some((sample.rss_bytes?, at.time_us))).max();
    let sampled = highest.map(|(bytes, time_us)| PeakRss { bytes, time_us, is_exact: false });
    let marked = high_water(trace).map(|mark| PeakRss {
        bytes: mark.bytes,
        time_us: Some(mark.by_us),
        is_exact: mark.is_final,
    });
    match (marked, sampled) {
        (Some(marked), Some(sampled)) if !marked.is_exact && sampled.bytes > marked.bytes => {
            Some(sampled)
        }
        _ => marked.or(sampled),
    }
}
