//! Reserved ranges, looked up by any address inside them.

use std::collections::BTreeMap;

use poolscope_schema::note::Segment;

/// No two overlap. Pages of one expandable segment may be several ranges.
#[derive(Clone, Default)]
pub struct Ranges {
    by_address: BTreeMap<u64, Segment>,
    total_bytes: u64,
}

pub fn end(segment: &Segment) -> u64 {
    segment.address.saturating_add(segment.size_bytes)
}

impl Ranges {
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.by_address.values()
    }

    pub fn at(&self, address: u64) -> Option<&Segment> {
        let (_, segment) = self.by_address.range(..=address).next_back()?;
        (address < end(segment)).then_some(segment)
    }

    pub fn insert(&mut self, segment: Segment) {
        self.remove(segment.address, segment.size_bytes);
        self.keep(segment, segment.address, end(&segment));
    }

    pub fn remove(&mut self, address: u64, size_bytes: u64) {
        let stop = address.saturating_add(size_bytes);
        while let Some((_, &last)) = self.by_address.range(..stop).next_back()
            && end(&last) > address
            && address < stop
        {
            self.by_address.remove(&last.address);
            self.total_bytes -= last.size_bytes;
            self.keep(last, last.address, address);
            self.keep(last, stop, end(&last));
        }
    }

    fn keep(&mut self, segment: Segment, from: u64, to: u64) {
        if from < to {
            self.by_address
                .insert(from, Segment { address: from, size_bytes: to - from, ..segment });
            self.total_bytes += to - from;
        }
    }
}
