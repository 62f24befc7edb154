//! Free blocks in the allocator's order: by size, then by its tie-break.
//!
//! It behaves as one ordered set. Cutting that into narrow size classes, with a bitmap of those in
//! use, keeps each search short however many blocks there are.

use std::collections::BTreeSet;

pub type BlockId = u32;

const CLASS_BITS: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub size_bytes: u64,
    pub order: u64,
    pub id: BlockId,
}

#[derive(Default)]
pub struct FreeList {
    classes: Vec<BTreeSet<Entry>>,
    in_use: Vec<u64>,
}

/// Rises with the size: one class for each small multiple of 512, then 32 to a power of two.
#[inline]
fn class_of(size_bytes: u64) -> usize {
    let units = size_bytes >> 9;
    let shift = (units | 1 << CLASS_BITS).ilog2() - CLASS_BITS;
    ((shift << CLASS_BITS) as u64 + (units >> shift)) as usize
}

impl FreeList {
    #[inline]
    pub fn insert(&mut self, entry: Entry) {
        let class = class_of(entry.size_bytes);
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, BTreeSet::new);
            self.in_use.resize(class / 64 + 1, 0);
        }
        self.classes[class].insert(entry);
        self.in_use[class / 64] |= 1 << (class % 64);
    }

    /// `entry` must be in the list.
    #[inline]
    pub fn remove(&mut self, entry: &Entry) {
        let class = class_of(entry.size_bytes);
        self.classes[class].remove(entry);
        if self.classes[class].is_empty() {
            self.in_use[class / 64] &= !(1 << (class % 64));
        }
    }

    /// The first entry of at least this size.
    #[inline]
    pub fn best_fit(&self, size_bytes: u64) -> Option<Entry> {
        self.first_from(Entry { size_bytes, order: 0, id: 0 })
    }

    pub fn after(&self, entry: Entry) -> Option<Entry> {
        self.first_from(Entry { id: entry.id + 1, ..entry })
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Entry> {
        self.classes.iter().flatten().copied()
    }

    #[inline]
    fn first_from(&self, bound: Entry) -> Option<Entry> {
        let class = class_of(bound.size_bytes);
        let own = self.classes.get(class)?;
        let found = match own.first() {
            Some(first) if *first < bound => own.range(bound..).next(),
            first => first,
        };
        found.or_else(|| self.classes[self.class_in_use_from(class + 1)?].first()).copied()
    }

    #[inline]
    fn class_in_use_from(&self, class: usize) -> Option<usize> {
        let mut index = class / 64;
        let mut word = self.in_use.get(index)? & (u64::MAX << (class % 64));
        while word == 0 {
            index += 1;
            word = *self.in_use.get(index)?;
        }
        Some(index * 64 + word.trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn agrees_with_one_sorted_list(
            steps in prop::collection::vec((0..200u64, 0..40u32, 0..4u64, any::<bool>()), 1..200),
        ) {
            let (mut fast, mut slow) = (FreeList::default(), Vec::new());
            for (id, (units, shift, order, insert)) in (0..).zip(steps) {
                let size_bytes = units << shift;
                let fit = slow.iter().position(|entry: &Entry| entry.size_bytes >= size_bytes);
                prop_assert_eq!(fast.best_fit(size_bytes), fit.map(|at| slow[at]));
                if insert {
                    fast.insert(Entry { size_bytes, order, id });
                    slow.push(Entry { size_bytes, order, id });
                    slow.sort();
                } else if let Some(at) = fit {
                    prop_assert_eq!(fast.after(slow[at]), slow.get(at + 1).copied());
                    fast.remove(&slow.remove(at));
                }
            }
            prop_assert_eq!(fast.iter().collect::<Vec<_>>(), slow);
        }
    }
}
