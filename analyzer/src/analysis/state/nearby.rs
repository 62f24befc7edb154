//! A hash of addresses that keeps neighbours together.
//!
//! Allocators hand out runs of adjacent blocks. If those share cache lines in the table too, a
//! table of millions costs little more than a small one. Regions are scattered with a random seed,
//! and a region's addresses keep their order.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;

pub(super) const REGION_BITS: u32 = 10;
/// Addresses this close share a slot, which leaves a region a run of 32.
const SLOT_BITS: u32 = 5;
/// The standard table tells the entries of a slot apart by these bits of their hashes.
const TAG: u64 = 0x7f << 57;

#[derive(Clone, Default)]
pub(super) struct Nearby {
    scatter: RandomState,
    hash: u64,
}

impl BuildHasher for Nearby {
    type Hasher = Nearby;

    #[inline]
    fn build_hasher(&self) -> Nearby {
        self.clone()
    }
}

impl Hasher for Nearby {
    #[inline]
    fn write_u64(&mut self, address: u64) {
        let within = address & ((1 << REGION_BITS) - 1);
        let slot = self.scatter.hash_one(address >> REGION_BITS).wrapping_add(within >> SLOT_BITS);
        self.hash = slot ^ (within.wrapping_mul(0x9e37_79b9_7f4a_7c15) & TAG);
    }

    fn write(&mut self, bytes: &[u8]) {
        self.hash = self.scatter.hash_one((self.hash, bytes));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.hash
    }
}
