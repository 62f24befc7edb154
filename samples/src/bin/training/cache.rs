//! A small caching allocator, in the manner of a GPU framework's, that reports to poolscope.
//!
//! It takes segments from the system, splits them into blocks by best fit, and merges freed
//! neighbours. It gives a segment back only when it would otherwise exceed its capacity.

use std::collections::BTreeMap;

use poolscope_recorder::{Event, Kind, Pool};

const ROUNDING_BYTES: u64 = 512;
const SEGMENT_ROUNDING_BYTES: u64 = 2 << 20;

#[derive(Debug)]
pub struct OutOfMemory {
    pub request_bytes: u64,
}

/// A block that its holder must give back with [`Cache::free`].
#[must_use]
pub struct Tensor {
    address: u64,
    bytes: u64,
}

#[derive(Clone, Copy)]
struct FreeBlock {
    bytes: u64,
    segment: u64,
}

pub struct Cache {
    pool: Pool,
    capacity_bytes: u64,
    allocated_bytes: u64,
    reserved_bytes: u64,
    /// By address. Nothing is written to them, so they cost address space alone.
    segments: BTreeMap<u64, Vec<u8>>,
    free: BTreeMap<u64, FreeBlock>,
}

impl Cache {
    pub fn new(name: &str, capacity_bytes: u64) -> Cache {
        let (pool, segments, free) =
            (Pool::with_own_totals(name), BTreeMap::new(), BTreeMap::new());
        Cache { pool, capacity_bytes, allocated_bytes: 0, reserved_bytes: 0, segments, free }
    }

    fn report(&self, event: Event) {
        self.pool.report(event.totals(self.allocated_bytes, self.reserved_bytes));
    }

    pub fn allocate(&mut self, request_bytes: u64) -> Result<Tensor, OutOfMemory> {
        let bytes = request_bytes.max(1).next_multiple_of(ROUNDING_BYTES);
        let fitting = self.free.iter().filter(|(_, block)| block.bytes >= bytes);
        let best =
            fitting.min_by_key(|(_, block)| block.bytes).map(|(&address, &block)| (address, block));
        let Some((address, block)) = best.or_else(|| self.grow(bytes)) else {
            self.report(
                Event::new(Kind::Failed, 0, request_bytes)
                    .device_free(self.capacity_bytes - self.reserved_bytes),
            );
            return Err(OutOfMemory { request_bytes });
        };
        self.free.remove(&address);
        if block.bytes > bytes {
            self.free.insert(address + bytes, FreeBlock { bytes: block.bytes - bytes, ..block });
        }
        self.allocated_bytes += bytes;
        self.report(Event::new(Kind::Allocate, address, request_bytes).block(bytes));
        Ok(Tensor { address, bytes })
    }

    pub fn free(&mut self, Tensor { mut address, mut bytes }: Tensor) {
        self.allocated_bytes -= bytes;
        self.report(Event::new(Kind::Free, address, bytes));
        let segment =
            *self.segments.range(..=address).next_back().expect("a tensor lies in a segment").0;
        if let Some(after) =
            self.free.get(&(address + bytes)).copied().filter(|after| after.segment == segment)
        {
            self.free.remove(&(address + bytes));
            bytes += after.bytes;
        }
        if let Some((&start, before)) = self.free.range(segment..address).next_back()
            && start + before.bytes == address
        {
            (address, bytes) = (start, before.bytes + bytes);
        }
        self.free.insert(address, FreeBlock { bytes, segment });
    }

    fn grow(&mut self, least_bytes: u64) -> Option<(u64, FreeBlock)> {
        let bytes = least_bytes.next_multiple_of(SEGMENT_ROUNDING_BYTES);
        if self.reserved_bytes + bytes > self.capacity_bytes {
            self.release_idle_segments();
        }
        if self.reserved_bytes + bytes > self.capacity_bytes {
            return None;
        }
        let memory = Vec::<u8>::with_capacity(bytes as usize);
        let address = memory.as_ptr().addr() as u64;
        self.segments.insert(address, memory);
        self.reserved_bytes += bytes;
        self.report(Event::new(Kind::SegmentReserved, address, bytes));
        Some((address, FreeBlock { bytes, segment: address }))
    }

    pub fn release_idle_segments(&mut self) {
        for (address, block) in self.free.clone() {
            if self
                .segments
                .get(&address)
                .is_some_and(|memory| memory.capacity() as u64 == block.bytes)
            {
                self.reserved_bytes -= block.bytes;
                self.report(Event::new(Kind::SegmentReleased, address, block.bytes));
                self.free.remove(&address);
                self.segments.remove(&address);
            }
        }
    }
}
