//! Reads which pages of an address range are there, from `/proc/PID/pagemap`.
//!
//! The kernel holds the process's lock on its mappings while it answers, so each question is small.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::sys::{self, PageRun};

/// About half a millisecond of the kernel's work.
const SCANNED_PAGES: u64 = 1 << 15;
const READ_PAGES: u64 = 1 << 13;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// Linux 6.7 and later give runs of pages, and pass over holes at no cost.
    Scan,
    /// Older kernels give a word for each page, there or not, at three times the cost. They do not
    /// mark huge pages, nor the page of zeroes. That one looks like an anonymous page that is shared,
    /// which a process has only if it `has_relatives`.
    Read { has_relatives: bool },
}

impl Method {
    pub fn best(pagemap: &File, has_relatives: bool) -> Method {
        match sys::scan_pages(pagemap, 0..sys::page_bytes(), 1, &mut [PageRun::default()]) {
            Ok(_) => Method::Scan,
            Err(_) => Method::Read { has_relatives },
        }
    }

    /// Visits the present and the swapped pages at the start of `range`. Returns how far it got.
    pub fn step(
        self,
        pagemap: &File,
        range: Range<u64>,
        mut visit: impl FnMut(PageRun),
    ) -> io::Result<u64> {
        let Method::Read { has_relatives } = self else {
            let mut runs = [PageRun::default(); 256];
            let (filled, stop) = sys::scan_pages(pagemap, range.clone(), SCANNED_PAGES, &mut runs)?;
            runs[..filled].iter().copied().for_each(visit);
            // Some kernels leave the address of an earlier pause here, though they went further.
            let stop = stop.max(runs[..filled].last().map_or(0, |run| run.end));
            return Some(stop)
                .filter(|&stop| stop > range.start)
                .ok_or(io::ErrorKind::UnexpectedEof.into());
        };
        let page = sys::page_bytes();
        let pages = ((range.end - range.start) / page).min(READ_PAGES);
        let mut words = vec![0; pages as usize * 8];
        pagemap.read_exact_at(&mut words, range.start / page * 8)?;
        let categories = |word: &[u8; 8]| {
            let [exclusive, file, swapped, present] =
                [56, 61, 62, 63].map(|bit| u64::from_ne_bytes(*word) >> bit & 1);
            let zero = present & !(exclusive | file | u64::from(has_relatives));
            present * PageRun::PRESENT + swapped * PageRun::SWAPPED + zero * PageRun::ZERO
        };
        let mut start = range.start;
        for alike in words.as_chunks().0.chunk_by(|a, b| categories(a) == categories(b)) {
            let run = PageRun {
                start,
                end: start + alike.len() as u64 * page,
                categories: categories(&alike[0]),
            };
            start = run.end;
            if run.categories != 0 {
                visit(run);
            }
        }
        Ok(start)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn both_methods_find_the_written_pages_and_not_those_only_read() {
        let (page, pages) = (sys::page_bytes(), 3 * READ_PAGES);
        let memory = sys::Mapping::private((pages * page / 8) as usize).unwrap();
        let written: Vec<u64> =
            (0..pages).filter(|&number| sys::mix(number).is_multiple_of(9)).collect();
        let word = |number: u64| &memory.words()[(number * page / 8) as usize];
        (0..pages).step_by(7).for_each(|number| assert_eq!(word(number).load(Relaxed), 0));
        written.iter().for_each(|&number| word(number).store(1, Relaxed));

        let (pagemap, start) =
            (File::open("/proc/self/pagemap").unwrap(), memory.words().as_ptr().addr() as u64);
        for method in [Method::best(&pagemap, false), Method::Read { has_relatives: false }] {
            let (mut at, mut found) = (start, Vec::new());
            while at < start + pages * page {
                let visit = |run: PageRun| {
                    if run.categories & PageRun::ZERO == 0 {
                        found.extend((run.start - start) / page..(run.end - start) / page);
                    }
                };
                at = method.step(&pagemap, at..start + pages * page, visit).unwrap();
            }
            assert!(found == written, "{method:?} found {} of {}", found.len(), written.len());
        }
    }
}
