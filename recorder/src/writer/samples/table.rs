//! The sampled blocks that are live, by address. It takes no lock, so a forked child and a signal
//! handler can use it as they find it.
//!
//! Every free asks the filter, which has a count for each class of addresses. Only if that is not
//! zero are the levels searched. A block goes into the first level whose bucket has room, and each
//! level is four times the size of the one before, so nothing ever has to move. A heap of many GiB
//! fills the filter, so a wider one guards the large levels, which are not in the processor's cache.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::sys::{self, Published};

const FILTER_CELLS: usize = 1 << 16;
const WIDE_FILTER_CELLS: usize = 1 << 20;
/// The levels from this one on are searched only if the wide filter agrees. Those before it have room
/// for about 5,000 samples, so a smaller heap touches none of that filter's pages.
const FIRST_FAR_LEVEL: usize = 3;
const WAYS: usize = 8;
const FIRST_BUCKETS: usize = 32;
/// The last has room for some hundred million blocks.
const LEVELS: usize = 11;
const VACANT: u64 = 0;
/// An entry whose value is being written.
const CLAIMED: u64 = u64::MAX;

pub type Value = [u64; 3];

#[derive(Default)]
struct Bucket {
    keys: [AtomicU64; WAYS],
    values: [[AtomicU64; 3]; WAYS],
}

pub struct Table {
    /// A count that has reached its highest value stays there.
    filter: [AtomicU8; FILTER_CELLS],
    wide_filter: [AtomicU8; WIDE_FILTER_CELLS],
    levels: [Published<Vec<Bucket>>; LEVELS],
}

/// A place in the table.
pub struct Entry<'a> {
    key: &'a AtomicU64,
    pub value: &'a [AtomicU64; 3],
}

impl Entry<'_> {
    pub fn key(&self) -> Option<u64> {
        // Acquire pairs with the store in `insert`.
        Some(self.key.load(Acquire)).filter(|key| ![VACANT, CLAIMED].contains(key))
    }
}

impl Bucket {
    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.keys.iter().zip(&self.values).map(|(key, value)| Entry { key, value })
    }
}

fn bucket_of(level: &[Bucket], key: u64) -> &Bucket {
    &level[sys::mix(key) as usize & (level.len() - 1)]
}

/// The first entry in the key's buckets that `is_wanted`, and the number of its level.
fn find(
    levels: impl Iterator<Item = &'static Vec<Bucket>>,
    key: u64,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Option<(usize, Entry<'static>)> {
    let found = |(number, level): (usize, &'static Vec<Bucket>)| {
        Some((number, bucket_of(level, key).entries().find(&is_wanted)?))
    };
    levels.enumerate().find_map(found)
}

impl Table {
    pub const fn new() -> Table {
        Table {
            filter: [const { AtomicU8::new(0) }; _],
            wide_filter: [const { AtomicU8::new(0) }; _],
            levels: [const { Published::empty() }; _],
        }
    }

    /// Neighbouring blocks have neighbouring cells, so the filter is as cached as the blocks are.
    #[inline(always)]
    fn cell(&self, key: u64) -> &AtomicU8 {
        &self.filter[(key >> 4) as usize % FILTER_CELLS]
    }

    /// False if the table surely lacks a key with these low bits.
    #[inline(always)]
    pub fn may_hold(&self, key: u64) -> bool {
        self.cell(key).load(Relaxed) != 0
    }

    fn wide_cell(&self, key: u64) -> &AtomicU8 {
        &self.wide_filter[(sys::mix(key) >> 32) as usize % WIDE_FILTER_CELLS]
    }

    fn count(&self, key: u64, level: usize, change: i8) {
        let counted =
            |count: u8| if count == u8::MAX { None } else { count.checked_add_signed(change) };
        let _ = self.cell(key).fetch_update(Relaxed, Relaxed, counted);
        if level >= FIRST_FAR_LEVEL {
            let _ = self.wide_cell(key).fetch_update(Relaxed, Relaxed, counted);
        }
    }

    fn levels(&self) -> impl Iterator<Item = &'static Vec<Bucket>> {
        self.levels.iter().map_while(Published::get)
    }

    fn level(&self, number: usize) -> Option<&'static Vec<Bucket>> {
        self.levels[number].get().or_else(|| {
            let (mut buckets, count) = (Vec::new(), FIRST_BUCKETS << (2 * number));
            sys::preserving_errno(|| {
                buckets.try_reserve_exact(count).ok()?;
                buckets.resize_with(count, Bucket::default);
                Some(self.levels[number].get_or_publish(|| buckets))
            })
        })
    }

    /// False if there is no memory for it.
    pub fn insert(&self, key: u64, value: Value) -> bool {
        let claims = |entry: &Entry| {
            entry.key.load(Relaxed) == VACANT
                && entry.key.compare_exchange(VACANT, CLAIMED, Acquire, Relaxed).is_ok()
        };
        let levels = (0..LEVELS).map_while(|number| self.level(number));
        let Some((level, entry)) = find(levels, key, claims) else { return false };
        entry.value.iter().zip(value).for_each(|(word, value)| word.store(value, Relaxed));
        self.count(key, level, 1);
        entry.key.store(key, Release);
        true
    }

    /// Only the thread that is freeing a block may remove it. The value's last word is left zero, so
    /// that whoever has been looking at the entry can tell.
    pub fn remove(&self, key: u64) -> Option<Value> {
        let may_be_in = |&(number, _): &(usize, _)| {
            number != FIRST_FAR_LEVEL || self.wide_cell(key).load(Relaxed) != 0
        };
        let levels = self.levels().enumerate().take_while(may_be_in).map(|(_, level)| level);
        let (level, entry) = find(levels, key, |entry| entry.key.load(Acquire) == key)?;
        let [first, second, last] = entry.value;
        let value = [first.load(Relaxed), second.load(Relaxed), last.swap(0, AcqRel)];
        entry.key.store(VACANT, Release);
        self.count(key, level, -1);
        Some(value)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'static>> {
        self.levels().flatten().flat_map(Bucket::entries)
    }

    pub fn clear(&self) {
        self.entries().filter_map(|entry| entry.key()).for_each(|key| _ = self.remove(key));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn threads_that_share_it_each_find_what_a_plain_map_does() {
        static TABLE: Table = Table::new();
        let work = |thread: u64| {
            let mut plain = HashMap::new();
            for step in 0..30_000 {
                // The page-aligned half of the keys fills some cells of the filter to the brim.
                let number = 1 + sys::mix(sys::mix(thread << 32 | step)) % 8000;
                let key = thread << 50 | number << if number.is_multiple_of(2) { 20 } else { 4 };
                let expected = plain.remove(&key);
                assert!(expected.is_none() || TABLE.may_hold(key));
                assert_eq!(TABLE.remove(key), expected);
                if step % 4 != 0 {
                    assert!(TABLE.insert(key, [step, thread, number]));
                    plain.insert(key, [step, thread, number]);
                }
            }
            plain.len()
        };
        let threads = [1, 2, 3].map(|thread| std::thread::spawn(move || work(thread)));
        let live: usize = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
        assert_eq!(TABLE.entries().filter_map(|entry| entry.key()).count(), live);
        assert!(TABLE.levels().count() > FIRST_FAR_LEVEL);
        TABLE.clear();
        assert!((1..FILTER_CELLS as u64).all(|cell| !TABLE.may_hold(cell << 4)));
    }
}
