//! Recognizes a stack that has been walked before, without walking it.
//!
//! A walk is slow because each word that it reads says where the next one is. But from one stack
//! pointer, the same words lead to the same frames. So the words of past walks are kept, and are
//! compared all at once. They form a tree: where one differs, its value names the entry that has
//! the rest.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sys::{self, Mapping};

const BUCKETS: usize = 1 << 15;
/// An entry has at least 8 words, so the buckets are never more than three quarters full.
const ENTRY_WORDS: usize = 6 * BUCKETS;
const LEAST_ENTRY_WORDS: usize = 8;
/// An entry is its key, the stack's hash, its two counts, its words and its modules.
const HEAD_WORDS: usize = 3;
const VALUE_BITS: u32 = 48;

/// A value of 48 bits, with a small number: where on the stack a word was read, or which module an
/// address is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tagged(u64);

impl Tagged {
    pub fn new(tag: usize, value: usize) -> Option<Tagged> {
        (tag >> (64 - VALUE_BITS) | value >> VALUE_BITS == 0)
            .then_some(Tagged((tag as u64) << VALUE_BITS | value as u64))
    }

    #[inline(always)]
    pub fn tag(self) -> usize {
        (self.0 >> VALUE_BITS) as usize
    }

    #[inline(always)]
    pub fn value(self) -> usize {
        (self.0 & ((1 << VALUE_BITS) - 1)) as usize
    }
}

/// What a whole walk depended on.
#[derive(Default)]
pub struct Path {
    pub words: Vec<Tagged>,
    /// Those that can be unloaded, innermost first.
    pub modules: Vec<Tagged>,
}

/// Entries are only ever added. Once there is no room, further stacks are walked each time.
pub struct Memo {
    /// The buckets, each holding where an entry starts, and then the entries.
    memory: Mapping,
    used_words: AtomicUsize,
}

struct Entry<'a> {
    hash: u64,
    words: &'a [AtomicU64],
    modules: &'a [AtomicU64],
}

#[inline(always)]
fn tagged(word: &AtomicU64) -> Tagged {
    Tagged(word.load(Relaxed))
}

#[inline(always)]
fn branch(key: u64, index: usize, found: usize) -> u64 {
    sys::mix(key ^ (index as u64) << VALUE_BITS ^ found as u64)
}

impl Memo {
    pub fn new() -> Option<Memo> {
        let memory = Mapping::private(BUCKETS + ENTRY_WORDS).ok()?;
        Some(Memo { memory, used_words: AtomicUsize::new(BUCKETS) })
    }

    pub fn is_full(&self) -> bool {
        self.used_words.load(Relaxed) >= BUCKETS + ENTRY_WORDS
    }

    /// The entry with this key, or else the empty bucket where it belongs.
    #[inline(always)]
    fn find(&self, key: u64) -> Result<Entry<'_>, &AtomicU64> {
        let (memory, mut index) = (self.memory.words(), key as usize);
        loop {
            let bucket = &memory[index % BUCKETS];
            // Acquire pairs with the exchange in `remember`.
            let entry = match bucket.load(Acquire) {
                0 => return Err(bucket),
                start => &memory[start as usize..],
            };
            if entry[0].load(Relaxed) == key {
                let counts = tagged(&entry[2]);
                let (words, rest) = entry[HEAD_WORDS..].split_at(counts.value());
                let (hash, modules) = (entry[1].load(Relaxed), &rest[..counts.tag()]);
                return Ok(Entry { hash, words, modules });
            }
            index = index.wrapping_add(1);
        }
    }

    /// The hash of the stack that begins at `key`, if it is known. `read` gives the word with a tag.
    #[inline(always)]
    pub fn recall(
        &self,
        mut key: u64,
        read: impl Fn(usize) -> Option<usize>,
        is_loaded: impl Fn(Tagged) -> bool,
    ) -> Option<u64> {
        'entries: loop {
            let entry = self.find(key).ok()?;
            for (index, word) in entry.words.iter().map(tagged).enumerate() {
                let found = read(word.tag())?;
                if found != word.value() {
                    key = branch(key, index, found);
                    continue 'entries;
                }
            }
            return entry.modules.iter().map(tagged).all(is_loaded).then_some(entry.hash);
        }
    }

    /// `None` if there is no room, or if what is kept was made with modules that have gone since.
    pub fn remember(&self, mut key: u64, path: &Path, hash: u64) -> Option<()> {
        let mut rest = &path.words[..];
        let bucket = loop {
            let kept = match self.find(key) {
                Ok(entry) => entry.words,
                Err(bucket) => break bucket,
            };
            let index = kept.iter().zip(rest).position(|(kept, &own)| tagged(kept) != own)?;
            let own = Some(rest[index]).filter(|own| own.tag() == tagged(&kept[index]).tag())?;
            (key, rest) = (branch(key, index, own.value()), &rest[index + 1..]);
        };
        let head = [key, hash, Tagged::new(path.modules.len(), rest.len())?.0];
        let length = (HEAD_WORDS + rest.len() + path.modules.len()).max(LEAST_ENTRY_WORDS);
        let start = self.used_words.fetch_add(length, Relaxed);
        let entry = self.memory.words().get(start..start + length)?;
        let values = head.into_iter().chain(rest.iter().chain(&path.modules).map(|word| word.0));
        entry.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        // Whoever loses a race for the bucket tries again with its next stack.
        bucket.compare_exchange(0, start as u64, Release, Relaxed).ok().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A made-up stack, in which each word says where the next is, and every seventh ends it.
    fn walk(stack: &[usize]) -> (Path, u64) {
        let (mut path, mut at) = (Path::default(), 0);
        while let Some(&word) = stack.get(at) {
            path.words.extend(Tagged::new(at, word));
            at += if word % 7 == 0 { stack.len() } else { 1 + word % 3 };
        }
        let hash = path.words.iter().fold(0, |hash, word| sys::mix(hash ^ word.0));
        (path, hash)
    }

    #[test]
    fn what_is_recalled_is_what_a_walk_finds_until_and_after_the_room_ends() {
        let (memo, mut recalled) = (Memo::new().unwrap(), 0);
        for round in 0..100_000u64 {
            let seed = sys::mix(round) % 40_000;
            let word = |at| sys::mix(sys::mix(seed * 64 + at)) as usize % 13 + 1;
            let stack: Vec<usize> = (0..40).map(word).collect();
            let (key, (path, hash)) = (sys::mix(seed % 3), walk(&stack));
            match memo.recall(key, |at| stack.get(at).copied(), |_| true) {
                Some(found) => {
                    assert_eq!(found, hash);
                    recalled += 1;
                }
                None => assert!(memo.remember(key, &path, hash).is_some() || memo.is_full()),
            }
        }
        assert!(memo.is_full() && recalled > 30_000, "{recalled}");
    }

    #[test]
    fn a_stack_through_an_unloaded_module_is_not_recalled() {
        let (memo, (mut path, hash)) = (Memo::new().unwrap(), walk(&[1, 2, 3]));
        path.modules.extend(Tagged::new(9, 0x1234));
        memo.remember(5, &path, hash).unwrap();
        let recall = |id| memo.recall(5, |at| Some(at + 1), |module| module.tag() == id);
        assert_eq!((recall(9), recall(10)), (Some(hash), None));
    }
}
