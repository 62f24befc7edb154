//! One census, from the list of mappings to its facts. A large one is taken in slices, so that the
//! sealer can empty the spools in between. The process is never stopped for it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use poolscope_schema::fact::{Census, PageRuns, Pages, Region, RegionKind, Sharing};

use super::layout::{self, Area};
use super::module_files::ModuleFiles;
use super::pagemap::Method;
use super::runs::Runs;
use crate::sys::{self, PageRun, Status};

const SLICE: Duration = Duration::from_millis(4);
/// Where each page costs whether it is there or not, a census reads this much more address space
/// than four times the RSS.
const SPARE_READ_BYTES: u64 = 8 << 30;

pub struct Count {
    pid: u64,
    has_relatives: bool,
    began: Instant,
    before: Status,
    method: Method,
    areas: Vec<Area>,
    /// The addresses still to be read, highest first.
    unread: Vec<Range<u64>>,
    resident: Runs,
    swapped: Runs,
    huge_bytes: u64,
}

pub struct Counted {
    pub census: Census,
    pub pages: Pages,
    /// False if the process gave up memory meanwhile, so that the pages do not add up to its RSS.
    pub adds_up: bool,
}

fn status(pid: u64) -> io::Result<Status> {
    Status::read(&format!("/proc/{pid}/status")).ok_or(io::Error::from_raw_os_error(libc::ESRCH))
}

impl Count {
    /// A process `has_relatives` if it was forked from another that still runs, or the reverse.
    pub fn begin(pid: u64, has_relatives: bool, files: &mut ModuleFiles) -> io::Result<Count> {
        let (began, before) = (Instant::now(), status(pid)?);
        let method = Method::best(&File::open(format!("/proc/{pid}/pagemap"))?, has_relatives);
        let areas =
            layout::areas(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?), files);
        let (resident, swapped) = Default::default();
        let unread = worth_reading(&areas, method, before.rss_bytes);
        Ok(Count {
            pid,
            has_relatives,
            began,
            before,
            method,
            areas,
            unread,
            resident,
            swapped,
            huge_bytes: 0,
        })
    }

    /// Reads on for a few milliseconds. True once every page has been looked at.
    pub fn advance(&mut self) -> io::Result<bool> {
        let (pagemap, began) = (File::open(format!("/proc/{}/pagemap", self.pid))?, Instant::now());
        while began.elapsed() < SLICE
            && let Some(range) = self.unread.pop()
        {
            let stop = self.method.step(&pagemap, range.clone(), |run| self.add(run))?;
            self.unread.extend((stop < range.end).then_some(stop..range.end));
        }
        Ok(self.unread.is_empty())
    }

    fn add(&mut self, PageRun { start, end, categories }: PageRun) {
        if categories & PageRun::ZERO != 0 {
            return;
        }
        let is_present = categories & PageRun::PRESENT != 0;
        self.huge_bytes +=
            if is_present && categories & PageRun::HUGE != 0 { end - start } else { 0 };
        let runs = if is_present { &mut self.resident } else { &mut self.swapped };
        let first = self.areas.partition_point(|area| area.range.end <= start);
        for (index, area) in
            self.areas.iter().enumerate().skip(first).take_while(|own| own.1.range.start < end)
        {
            runs.push(index, start.max(area.range.start)..end.min(area.range.end));
        }
    }

    pub fn finish(self) -> io::Result<Counted> {
        let (after, found_bytes) = (status(self.pid)?, self.resident.bytes());
        let least_bytes = self.before.rss_bytes.min(after.rss_bytes);
        let slack_bytes = least_bytes / 50 + (512 << 10);
        let mut census = Census::default();
        census.duration_us = self.began.elapsed().as_micros() as u64;
        census.rss_bytes = found_bytes.max(least_bytes);
        (census.swapped_bytes, census.hugetlb_bytes) = (after.swapped_bytes, after.hugetlb_bytes);
        census.huge_bytes = self.huge_bytes;
        // This walks every page again, at three times the cost.
        let may_share = self.has_relatives || after.shared_memory_bytes > slack_bytes;
        census.sharing = may_share.then(|| sharing(self.pid)).flatten();

        let regions = self.areas.iter().enumerate().map(|(index, area)| self.region(index, area));
        let regions = regions.filter(|own| !own.resident.is_empty() || !own.swapped.is_empty());
        Ok(Counted {
            census,
            pages: Pages { page_bytes: sys::page_bytes(), regions: regions.collect() },
            adds_up: found_bytes + slack_bytes >= least_bytes
                && found_bytes <= after.rss_bytes + slack_bytes,
        })
    }

    fn region(&self, index: usize, area: &Area) -> Region {
        let Range { start, end } = area.range;
        let page_runs = |runs: &Runs| {
            // No block lies in these, so it is enough to know how many pages they have.
            if matches!(
                area.kind,
                RegionKind::Module | RegionKind::UnwindTables | RegionKind::Recorder
            ) {
                let bytes: u64 = runs.of(index).map(|run| run.end - run.start).sum();
                return PageRuns::new(
                    start,
                    sys::page_bytes(),
                    (bytes > 0).then_some(start..start + bytes),
                );
            }
            PageRuns::new(start, sys::page_bytes(), runs.of(index))
        };
        Region {
            address: start,
            size_bytes: end - start,
            kind: area.kind,
            name: area.name.clone(),
            resident: page_runs(&self.resident),
            swapped: page_runs(&self.swapped),
        }
    }
}

/// The addresses to read, highest first. What is left out shows as unexplained if it has pages.
fn worth_reading(areas: &[Area], method: Method, rss_bytes: u64) -> Vec<Range<u64>> {
    let wanted = areas.iter().filter(|area| method == Method::Scan || area.is_accessible);
    let mut ranges: Vec<Range<u64>> = wanted.map(|area| area.range.clone()).collect();
    if method != Method::Scan {
        let mut room_bytes = 4 * rss_bytes + SPARE_READ_BYTES;
        ranges.sort_by_key(|range| range.end - range.start);
        ranges.retain(|range| {
            room_bytes = room_bytes.saturating_sub(range.end - range.start);
            room_bytes > 0
        });
        ranges.sort_by_key(|range| range.start);
    }
    ranges.dedup_by(|next, joined| {
        let touches = joined.end == next.start;
        joined.end = if touches { next.end } else { joined.end };
        touches
    });
    ranges.reverse();
    ranges
}

fn sharing(pid: u64) -> Option<Sharing> {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let size = |name| sys::size_in(&text, name);
    Some(Sharing {
        shared_bytes: size("Shared_Clean:")? + size("Shared_Dirty:")?,
        proportional_bytes: size("Pss:")?,
    })
}
