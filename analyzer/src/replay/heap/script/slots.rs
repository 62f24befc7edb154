//! A number for each live block, by its address.
//!
//! Allocators hand out neighbouring addresses one after another. A table with an entry for each block
//! would miss the processor's cache at nearly every event, so neighbours share a leaf here.

use foldhash::HashMap;

/// A leaf has a place for each of this many addresses, which lie 16 bytes apart.
const PLACES: usize = 64;
const STEP_BITS: u32 = 4;
/// The bits of an address that give its place. The others, which include any misalignment, are the
/// leaf's key.
const PLACE: u64 = (PLACES as u64 - 1) << STEP_BITS;
const VACANT: u32 = u32::MAX;

struct Leaf {
    taken: u32,
    values: [u32; PLACES],
}

#[derive(Default)]
pub struct SlotMap {
    leaves: Vec<Leaf>,
    /// By key, an index into `leaves`. None of those is empty.
    indexes: HashMap<u64, usize>,
    empty: Vec<usize>,
}

fn place(address: u64) -> usize {
    ((address & PLACE) >> STEP_BITS) as usize
}

impl SlotMap {
    /// Returns the value that the address had. `value` must not be `u32::MAX`.
    #[inline]
    pub fn insert(&mut self, address: u64, value: u32) -> Option<u32> {
        let index = *self.indexes.entry(address & !PLACE).or_insert_with(|| {
            self.empty.pop().unwrap_or_else(|| {
                self.leaves.push(Leaf { taken: 0, values: [VACANT; PLACES] });
                self.leaves.len() - 1
            })
        });
        let leaf = &mut self.leaves[index];
        let old = std::mem::replace(&mut leaf.values[place(address)], value);
        leaf.taken += u32::from(old == VACANT);
        (old != VACANT).then_some(old)
    }

    #[inline]
    pub fn remove(&mut self, address: u64) -> Option<u32> {
        let index = *self.indexes.get(&(address & !PLACE))?;
        let leaf = &mut self.leaves[index];
        let old = std::mem::replace(&mut leaf.values[place(address)], VACANT);
        leaf.taken -= u32::from(old != VACANT);
        if leaf.taken == 0 {
            self.indexes.remove(&(address & !PLACE));
            self.empty.push(index);
        }
        (old != VACANT).then_some(old)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_plain_map(steps in prop::collection::vec((0..4u64, 0..6u64, any::<bool>()), 0..200)) {
            let (mut map, mut plain) = (SlotMap::default(), HashMap::default());
            for (value, (leaf, offset, inserts)) in (0..).zip(steps) {
                let address = leaf * 1008 + offset * 8;
                match inserts {
                    true => prop_assert_eq!(map.insert(address, value), plain.insert(address, value)),
                    false => prop_assert_eq!(map.remove(address), plain.remove(&address)),
                }
            }
        }
    }
}
