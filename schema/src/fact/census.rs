//! What the kernel says of a process's resident memory. None of it depends on the recorder being
//! inside the process: a reader joins it with the blocks that were live at the same sequence id.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The totals of one census. Its [`Pages`] are the next fact, with the same id and time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Census {
    pub occasion: Occasion,
    /// The sum of its pages, or the kernel's own count if that is higher.
    pub rss_bytes: u64,
    pub swapped_bytes: u64,
    /// The part of `rss_bytes` that is in transparent huge pages.
    pub huge_bytes: u64,
    /// Pages of hugetlbfs, which the kernel counts apart from RSS.
    pub hugetlb_bytes: u64,
    /// Measured only for a process that may share more than its libraries.
    pub sharing: Option<Sharing>,
    /// How long before the fact's time the census began. The process ran on meanwhile.
    pub duration_us: u64,
    pub cpu_us: u64,
}

/// Why a census was taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Occasion {
    #[default]
    Interval,
    NewHigh,
    NearLimit,
    /// The process was about to end, and waited for it.
    Exit,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    /// The resident bytes that another process has too.
    pub shared_bytes: u64,
    /// RSS with each page divided among the processes that have it: the kernel's PSS.
    pub proportional_bytes: u64,
}

/// Where the resident pages of a census are.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    pub page_bytes: u64,
    /// By address. Regions that have no resident or swapped page are left out.
    pub regions: Vec<Region>,
}

/// A stretch of the address space that is of one kind.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub address: u64,
    pub size_bytes: u64,
    pub kind: RegionKind,
    /// The path of its file, or the name that the program gave it; empty if it has neither.
    pub name: String,
    pub resident: PageRuns,
    pub swapped: PageRuns,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[non_exhaustive]
pub enum RegionKind {
    /// Private memory of which the kernel says nothing more.
    #[default]
    Anonymous,
    /// What lies below the program break.
    Break,
    /// Shaped like the heap that glibc makes for a thread's arena.
    Arena,
    MainStack,
    /// Shaped like a thread's stack: it lies just above a guard.
    ThreadStack,
    /// The code and data of the executable or of a library.
    Module,
    /// A module's variables that start as zeroes.
    StaticData,
    /// Any other file.
    File,
    SharedMemory,
    /// The recorder's own code, spool and tables.
    Recorder,
    /// The part of a module from which stacks are unwound.
    UnwindTables,
}

/// Some of a region's pages: from its start, pairs of a number to skip and a number to take.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRuns(Vec<(u64, u64)>);

impl PageRuns {
    /// `ranges` are rising addresses from `start` on, in whole pages.
    pub fn new(
        start: u64,
        page_bytes: u64,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> PageRuns {
        let mut end = start;
        let pair = |range: Range<u64>| {
            let skipped_bytes = range.start - std::mem::replace(&mut end, range.end);
            (skipped_bytes / page_bytes, (range.end - range.start) / page_bytes)
        };
        PageRuns(ranges.into_iter().map(pair).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The addresses, rising and within `region`, whatever the numbers say.
    pub fn ranges(&self, region: &Region, page_bytes: u64) -> impl Iterator<Item = Range<u64>> {
        let (mut at, end) = (region.address, region.address.saturating_add(region.size_bytes));
        let mut advance = move |pages: u64| {
            at = at.saturating_add(pages.saturating_mul(page_bytes)).min(end);
            at
        };
        let ranges = self.0.iter().map(move |&(skipped, taken)| advance(skipped)..advance(taken));
        ranges.filter(|range| !range.is_empty())
    }
}

/// The highest RSS so far, by the kernel's own high-water mark.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HighWater {
    pub bytes: u64,
    /// It was reached between these two times.
    pub after_us: u64,
    pub by_us: u64,
    /// It was still the highest when the process ended.
    pub is_final: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_come_back_as_they_were_and_never_leave_their_region() {
        let region = Region { address: 0x1000, size_bytes: 0x9000, ..Default::default() };
        let ranges = [0x1000..0x3000, 0x5000..0x6000, 0x9000..0xa000];
        let runs = PageRuns::new(region.address, 0x1000, ranges.clone());
        assert!(runs.ranges(&region, 0x1000).eq(ranges));
        let wild = PageRuns(vec![(8, u64::MAX), (u64::MAX, 1)]);
        assert!(wild.ranges(&region, 0x1000).eq(std::iter::once(0x9000..0xa000)));
    }
}
