//! The addresses of a heap's live blocks, to tell a free from one whose allocation was never seen.
//!
//! It takes one bit for each 8 bytes of the address space in use.

use foldhash::HashMap;

use crate::fact::{Cause, Unseen};

/// A leaf covers 64 KiB.
type Leaf = [u64; LEAF_WORDS];
const LEAF_WORDS: usize = 128;
const LEAF_SHIFT: u32 = 16;
/// The lowest number of leaves at which the empty ones are dropped.
const SWEEP_FROM: usize = 4096;
/// How many leaves are remembered by their low bits, which spares the search.
const RECENT_LEAVES: usize = 1 << 12;
/// No leaf has this key.
const NO_KEY: u64 = u64::MAX;

pub struct LiveAddresses {
    leaves: Vec<Leaf>,
    /// Where each leaf is, by its key, which is the high bits of its addresses.
    places: HashMap<u64, usize>,
    recent: Box<[(u64, usize); RECENT_LEAVES]>,
    sweep_at: usize,
    /// Live bytes at addresses that are not known: inherited, or allocated in a gap.
    unlisted_bytes: u64,
    /// The number and the bytes of each kind of mismatch, since the last [`LiveAddresses::clear_mismatches`].
    unmatched_frees: (u64, u64),
    missing_frees: (u64, u64),
}

impl Default for LiveAddresses {
    fn default() -> LiveAddresses {
        // This way the array is never on the stack.
        let recent = vec![(NO_KEY, 0); RECENT_LEAVES].try_into();
        LiveAddresses {
            leaves: Vec::new(),
            places: HashMap::default(),
            recent: recent.expect("the length is that of the array"),
            sweep_at: 0,
            unlisted_bytes: 0,
            unmatched_frees: (0, 0),
            missing_frees: (0, 0),
        }
    }
}

impl LiveAddresses {
    /// Forgets every address. The heap holds `allocated_bytes`, wherever they are.
    pub fn restart(&mut self, allocated_bytes: u64) {
        self.keep_leaves(|_| false);
        self.unlisted_bytes = allocated_bytes;
    }

    /// Takes in an allocation or a free. False, with nothing changed, if it does not fit what is live.
    #[inline(always)]
    pub fn try_apply(&mut self, address: u64, is_free: bool) -> bool {
        let key = address >> LEAF_SHIFT;
        let place = match self.recent[key as usize % RECENT_LEAVES] {
            (own, place) if own == key => place,
            _ => self.find_or_add_leaf(key),
        };
        let (index, bit) = ((address >> 9) as usize % LEAF_WORDS, address >> 3 & 63);
        let word = &mut self.leaves[place][index];
        let fits = *word >> bit & 1 == u64::from(is_free);
        if fits {
            *word ^= 1 << bit;
        }
        fits
    }

    #[inline(never)]
    fn find_or_add_leaf(&mut self, key: u64) -> usize {
        let place = self.places.get(&key).copied().unwrap_or_else(|| self.add_leaf(key));
        self.recent[key as usize % RECENT_LEAVES] = (key, place);
        place
    }

    #[cold]
    fn add_leaf(&mut self, key: u64) -> usize {
        if self.leaves.len() >= self.sweep_at.max(SWEEP_FROM) {
            self.keep_leaves(|leaf| *leaf != [0; LEAF_WORDS]);
            self.sweep_at = 2 * self.leaves.len();
        }
        self.places.insert(key, self.leaves.len());
        self.leaves.push([0; _]);
        self.leaves.len() - 1
    }

    fn keep_leaves(&mut self, is_kept: impl Fn(&Leaf) -> bool) {
        let (mut new_places, mut count) = (Vec::with_capacity(self.leaves.len()), 0);
        self.leaves.retain(|leaf| {
            let stays = is_kept(leaf);
            new_places.push(stays.then_some(count));
            count += usize::from(stays);
            stays
        });
        self.places.retain(|_, place| new_places[*place].map(|new| *place = new).is_some());
        self.recent.fill((NO_KEY, 0));
    }

    pub fn allocate(&mut self, address: u64, bytes: u64) {
        if !self.try_apply(address, false) {
            add(&mut self.missing_frees, bytes);
        }
    }

    /// False if the block is not part of the allocated total, which the free must then leave alone.
    pub fn free(&mut self, address: u64, bytes: u64) -> bool {
        if self.try_apply(address, true) {
            return true;
        }
        let left = self.unlisted_bytes.checked_sub(bytes);
        match left {
            Some(left) => self.unlisted_bytes = left,
            None => add(&mut self.unmatched_frees, bytes),
        }
        left.is_some()
    }

    pub fn mismatches(&self) -> impl Iterator<Item = Unseen> {
        [(Cause::UnmatchedFrees, self.unmatched_frees), (Cause::MissingFrees, self.missing_frees)]
            .into_iter()
            .filter(|(_, (count, _))| *count > 0)
            .map(|(cause, (count, bytes))| Unseen::new(cause, "").counting(count, bytes))
    }

    pub fn clear_mismatches(&mut self) {
        (self.unmatched_frees, self.missing_frees) = Default::default();
    }
}

fn add(tally: &mut (u64, u64), bytes: u64) {
    *tally = (tally.0 + 1, tally.1.saturating_add(bytes));
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_across_sweeps() {
        let (mut fast, mut slow, mut random) = (LiveAddresses::default(), HashSet::new(), 1u64);
        for _ in 0..200_000 {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let address =
                ((random >> 50) << LEAF_SHIFT) + (random >> 40 & 1) * (random >> 50 & 0x1fff) * 8;
            let is_free = random >> 30 & 3 != 0;
            let fits = if is_free { slow.remove(&address) } else { slow.insert(address) };
            assert_eq!(fast.try_apply(address, is_free), fits);
        }
        assert!(fast.sweep_at > 0);
    }

    #[test]
    fn inherited_bytes_may_be_freed_once() {
        let mut live = LiveAddresses::default();
        live.restart(100);
        assert_eq!([8, 16, 24].map(|address| live.free(address, 48)), [true, true, false]);
        live.allocate(8, 32);
        live.allocate(8, 32);
        let found: Vec<_> =
            live.mismatches().map(|own| (own.cause, own.count, own.bytes)).collect();
        assert_eq!(found, [(Cause::UnmatchedFrees, 1, 48), (Cause::MissingFrees, 1, 32)]);
    }
}
