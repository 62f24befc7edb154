//! Sorts any number of fixed-size records in bounded memory, through a temporary file.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use super::fault::{Fault, Result};

const RUN_BYTES: usize = 32 << 20;
/// Of each run, this many records are read back at a time.
const READ_RECORDS: usize = 1024;

/// Records are compared word by word.
pub struct Sorter<const WORDS: usize> {
    records: Vec<[u64; WORDS]>,
    run_records: usize,
    file: Option<File>,
    /// The sorted runs in the file, as ranges of records.
    runs: Vec<Range<u64>>,
}

impl<const WORDS: usize> Sorter<WORDS> {
    const RECORD_BYTES: usize = WORDS * size_of::<u64>();

    pub fn new() -> Sorter<WORDS> {
        Sorter::with_runs_of(RUN_BYTES / Self::RECORD_BYTES)
    }

    fn with_runs_of(run_records: usize) -> Sorter<WORDS> {
        Sorter { records: Vec::new(), run_records, file: None, runs: Vec::new() }
    }

    pub fn push(&mut self, record: [u64; WORDS]) -> Result<()> {
        if self.records.len() == self.run_records {
            self.spill().map_err(Fault::Temporary)?;
        }
        self.records.push(record);
        Ok(())
    }

    /// Visits the records from least to greatest.
    pub fn drain(mut self, mut visit: impl FnMut([u64; WORDS]) -> Result<()>) -> Result<()> {
        if self.runs.is_empty() {
            self.records.sort_unstable();
            return self.records.into_iter().try_for_each(visit);
        }
        self.spill().map_err(Fault::Temporary)?;
        self.records = Vec::new();
        let runs = self.runs.len();
        let mut buffers = vec![VecDeque::new(); runs];
        let mut heads = BinaryHeap::new();
        let mut next = |run: usize| {
            if buffers[run].is_empty() {
                self.read_on(run, &mut buffers[run]).map_err(Fault::Temporary)?;
            }
            Ok::<_, Fault>(buffers[run].pop_front().map(|record| Reverse((record, run))))
        };
        for run in 0..runs {
            heads.extend(next(run)?);
        }
        while let Some(Reverse((record, run))) = heads.pop() {
            visit(record)?;
            heads.extend(next(run)?);
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        self.records.sort_unstable();
        let mut out = BufWriter::with_capacity(1 << 16, Self::opened(&mut self.file)?);
        self.records.iter().flatten().try_for_each(|word| out.write_all(&word.to_le_bytes()))?;
        out.flush()?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.records.len() as u64);
        self.records.clear();
        Ok(())
    }

    fn read_on(&mut self, run: usize, records: &mut VecDeque<[u64; WORDS]>) -> io::Result<()> {
        let (run, file) = (&mut self.runs[run], Self::opened(&mut self.file)?);
        let count = (run.end - run.start).min(READ_RECORDS as u64);
        let mut bytes = vec![0; count as usize * Self::RECORD_BYTES];
        file.seek(SeekFrom::Start(run.start * Self::RECORD_BYTES as u64))?;
        file.read_exact(&mut bytes)?;
        run.start += count;
        let words = bytes.as_chunks().0.as_chunks::<WORDS>().0;
        records.extend(words.iter().map(|record| record.map(u64::from_le_bytes)));
        Ok(())
    }

    fn opened(file: &mut Option<File>) -> io::Result<&mut File> {
        match file {
            Some(file) => Ok(file),
            None => Ok(file.insert(tempfile::tempfile()?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_on_disk_merge_into_the_order_of_a_plain_sort() {
        for (count, run_records) in [(0, 4), (4, 4), (5, 4), (100, 7), (7000, 2500)] {
            let scattered = |n: u64| [n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57, n];
            let mut expected: Vec<[u64; 2]> = (0..count).map(scattered).collect();
            let mut sorter = Sorter::with_runs_of(run_records);
            expected.iter().for_each(|&record| sorter.push(record).unwrap());
            let mut sorted = Vec::new();
            let keep = |record| {
                sorted.push(record);
                Ok(())
            };
            sorter.drain(keep).unwrap();
            expected.sort();
            assert_eq!(sorted, expected);
        }
    }
}
