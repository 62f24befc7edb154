//! A set of addresses, as bitmaps over the stretches of memory that hold any.
//!
//! Allocators keep blocks close together, so millions of them take a few megabytes here and stay in
//! the processor's cache, which a table with an entry for each block does not. A block far from all
//! others takes a bitmap of its own.

use foldhash::HashMap;

/// A bit stands for one of the addresses that lie 16 bytes apart.
const STEP_BITS: u32 = 4;
const WORDS: usize = 32;
/// The bits of an address that give its place in a bitmap. The others, which include any
/// misalignment, are the bitmap's key.
const PLACE: u64 = (64 * WORDS as u64 - 1) << STEP_BITS;
/// No address has this key.
const NO_KEY: u64 = PLACE;
const RECENT_BITS: u32 = 13;
/// Fewer bitmaps than this are not worth a search for empty ones.
const FEW_BITMAPS: usize = if cfg!(test) { 2 } else { 1 << 14 };

pub(super) struct AddressSet {
    bitmaps: Vec<[u64; WORDS]>,
    /// By key, an index into `bitmaps`.
    indexes: HashMap<u64, usize>,
    /// Some entries of `indexes`, each in the one slot that its key allows.
    recent: Box<[(u64, usize); 1 << RECENT_BITS]>,
    /// How many bitmaps the last [`AddressSet::tidy`] left.
    kept: usize,
}

impl Default for AddressSet {
    fn default() -> AddressSet {
        let recent = Box::new([(NO_KEY, 0); 1 << RECENT_BITS]);
        AddressSet { bitmaps: Vec::new(), indexes: HashMap::default(), recent, kept: 0 }
    }
}

impl AddressSet {
    /// Puts `address` in or takes it out, without a branch on which. True if it was in.
    #[inline(always)]
    pub fn set(&mut self, address: u64, is_in: bool) -> bool {
        let (word, bit) = self.place(address);
        let before = *word;
        *word = before & !bit | bit & u64::from(is_in).wrapping_neg();
        before & bit != 0
    }

    #[inline(always)]
    pub fn contains(&mut self, address: u64) -> bool {
        let (word, bit) = self.place(address);
        *word & bit != 0
    }

    pub fn count(&self) -> usize {
        self.bitmaps.as_flattened().iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Drops the empty bitmaps, if the bitmaps have doubled in number. Even a look at an address
    /// makes one, so call this now and then.
    pub fn tidy(&mut self) {
        if self.bitmaps.len() < (2 * self.kept).max(FEW_BITMAPS) {
            return;
        }
        let mut keys = vec![NO_KEY; self.bitmaps.len()];
        self.indexes.drain().for_each(|(key, index)| keys[index] = key);
        let mut keys = keys.into_iter();
        self.bitmaps.retain(|bitmap| {
            let key = keys.next().filter(|_| *bitmap != [0; WORDS]);
            key.map(|key| self.indexes.insert(key, self.indexes.len())).is_some()
        });
        self.recent.fill((NO_KEY, 0));
        self.kept = self.bitmaps.len();
    }

    #[inline(always)]
    fn place(&mut self, address: u64) -> (&mut u64, u64) {
        let (key, place) = (address & !PLACE, ((address & PLACE) >> STEP_BITS) as usize);
        let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize;
        if self.recent[slot].0 != key {
            self.recent[slot] = (key, self.index(key));
        }
        (&mut self.bitmaps[self.recent[slot].1][place / 64], 1 << (place % 64))
    }

    #[cold]
    fn index(&mut self, key: u64) -> usize {
        *self.indexes.entry(key).or_insert_with(|| {
            self.bitmaps.push([0; WORDS]);
            self.bitmaps.len() - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::scan::testing::Random;

    /// Neighbours, misaligned addresses, the highest ones, and more keys than `recent` has slots.
    #[test]
    fn the_set_equals_a_plain_one() {
        let (mut random, mut set, mut plain) = (Random(1), AddressSet::default(), BTreeSet::new());
        for round in 0..60_000 {
            let address = match random.below(4) {
                0 => random.below(3000) << STEP_BITS,
                1 => random.below(200),
                2 => u64::MAX - random.below(200),
                _ => random.below(2 << RECENT_BITS) << 20,
            };
            assert_eq!(set.contains(address), plain.contains(&address));
            let is_in = random.one_in(2);
            let was_in = if is_in { !plain.insert(address) } else { plain.remove(&address) };
            assert_eq!(set.set(address, is_in), was_in);
            if round % 100 == 0 {
                set.tidy();
            }
        }
        assert_eq!(set.count(), plain.len());
    }

    #[test]
    fn addresses_that_are_never_used_again_take_no_room() {
        let mut set = AddressSet::default();
        for address in (1..1000).map(|far| far << 30) {
            set.set(address, true);
            set.set(address - (1 << 30), false);
            set.tidy();
            assert!(set.bitmaps.len() <= FEW_BITMAPS);
        }
    }
}
