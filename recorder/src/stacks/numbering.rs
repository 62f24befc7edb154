//! Gives each distinct stack, or line of Python, a number, in a fixed amount of memory.
//!
//! The table is a cache. When a hash finds no free entry, it takes the place of the oldest nearby.
//! What was forgotten gets a new number if it comes again, and is written to the trace again. So
//! numbers keep coming for as long as the program runs, and one stack may have several.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::sys::{self, Mapping};

/// How many entries, from the one that a hash points at, may hold it.
const WINDOW: usize = 32;
const TAG: u64 = u64::MAX << 32;

pub struct Numbering {
    /// An entry is the high half of a hash, and then its number plus one. The low half of the hash
    /// says where its window begins.
    entries: Mapping,
    count: AtomicU32,
}

impl Numbering {
    /// A table of `2^bits` entries. Each costs 8 bytes once it is used.
    pub fn new(bits: u32) -> Option<Numbering> {
        Some(Numbering {
            entries: Mapping::private((1 << bits) + WINDOW).ok()?,
            count: AtomicU32::new(0),
        })
    }

    /// Forgets every hash, and gives the memory back.
    pub fn clear(&self) {
        self.entries.clear();
    }

    /// The number of what has this hash. For a new one, `announce` is given a number and must tell the
    /// trace what it means. `None` if that fails.
    #[inline(always)]
    pub fn number(&self, hash: u64, announce: impl FnOnce(u32) -> bool) -> Option<u32> {
        let entries = self.entries.words();
        let window = &entries[hash as usize & (entries.len() - WINDOW - 1)..][..WINDOW];
        for entry in window {
            // Acquire pairs with the store in `add`: the note is ahead of the event that uses it.
            match entry.load(Acquire) {
                0 => break,
                found if (found ^ hash) & TAG == 0 => return Some(found as u32 - 1),
                _ => {}
            }
        }
        self.add(window, hash, announce)
    }

    /// Two threads that race may give one hash two numbers, or overwrite each other. Both are harmless.
    #[cold]
    #[inline(never)]
    fn add(
        &self,
        window: &[AtomicU64],
        hash: u64,
        announce: impl FnOnce(u32) -> bool,
    ) -> Option<u32> {
        let number =
            self.count.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1)).ok()?;
        if !sys::preserving_errno(|| announce(number)) {
            // Otherwise a long gap would use up every number.
            let _ = self.count.compare_exchange(number + 1, number, Relaxed, Relaxed);
            return None;
        }
        // A free entry counts as the oldest, and of several the first is taken.
        let oldest = window.iter().min_by_key(|entry| entry.load(Relaxed) as u32)?;
        oldest.store(hash & TAG | u64::from(number + 1), Release);
        Some(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_coming_and_keep_their_meaning_long_after_the_table_is_full() {
        let (table, mut meanings) = (Numbering::new(10).unwrap(), Vec::new());
        for round in 0..200_000u64 {
            // Every other one is new, and the rest are 50 that keep coming back.
            let hash = sys::mix(sys::mix(if round % 2 == 0 { round + 100 } else { round % 100 }));
            let announce = |number: u32| {
                assert_eq!(number as usize, meanings.len());
                meanings.push(hash);
                true
            };
            let number = table.number(hash, announce).unwrap();
            assert_eq!(meanings[number as usize], hash);
        }
        assert!((100_050..110_000).contains(&meanings.len()), "{}", meanings.len());
    }

    #[test]
    fn nothing_is_forgotten_while_the_table_is_half_empty() {
        let table = Numbering::new(14).unwrap();
        for pass in 0..2 {
            for n in 0..7000 {
                assert_eq!(table.number(sys::mix(sys::mix(n.into())), |_| pass == 0), Some(n));
            }
        }
    }
}
