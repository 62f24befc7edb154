//! What the censuses say of the heap alone: which of its pages were resident, and how much the
//! process held beside it.

mod page_map;
mod survey;

use poolscope_schema::fact::Pages;

pub use page_map::PageMap;
pub use survey::{HeapSurvey, LARGE_BYTES, Level, Sighted};

use super::censuses::Taken;
use super::estimate;
use crate::trace::Trace;

/// "Lately" is the last tenth of the time before a census, and at least this long.
const LATELY_US: u64 = 200_000;

/// A census whose pages have not been loaded yet.
#[derive(Debug, Clone, Copy)]
pub struct CensusRef(Taken);

impl CensusRef {
    /// In order of time, without those whose events a budget has taken.
    pub fn all(trace: &Trace) -> Vec<CensusRef> {
        let begins = trace.detail_begins().unwrap_or(0);
        let has_blocks = |own: &Taken| {
            own.seq >= begins || trace.checkpoints().iter().any(|kept| kept.seq == own.seq)
        };
        Taken::all(trace).into_iter().filter(has_blocks).map(CensusRef).collect()
    }

    pub fn seq(&self) -> u64 {
        self.0.seq
    }

    pub fn time_us(&self) -> u64 {
        self.0.time_us
    }

    pub fn rss_bytes(&self) -> u64 {
        self.0.census.rss_bytes
    }

    /// How far the live bytes fell shortly before it, as they do when a program cleans up to end.
    pub fn lately_freed_bytes(&self, trace: &Trace) -> u64 {
        let from_us = self.time_us().saturating_sub(LATELY_US.max(self.time_us() / 10));
        estimate::freed_since(trace, from_us, &self.0).1
    }

    pub fn pages(&self, trace: &Trace) -> Pages {
        self.0.pages(trace)
    }
}
