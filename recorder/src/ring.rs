//! The spool's protocol: how writers and the sealer share the ring without a lock.
//!
//! A writer takes positions with one atomic add, and publishes each slot by writing its tag last.
//! The sealer reads slots in order and, once their events are in the trace file, moves `SEALED`
//! past them. A writer never touches a slot before `SEALED` says that its last lap is done with.
//!
//! A taken position must be written, or the sealer could never pass it. So writers wait *after*
//! writing, once three quarters of the ring are in use: the last quarter takes the record that each
//! thread has in hand, and giving up on a wait leaves no hole.
//!
//! The code is generic over the atomic so that loom can check it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use poolscope_schema::spool::{DropCause, HEADER_WORDS, Slot, word};

/// The sealer has just read the slots ahead, so fetching them back from its core starts this early.
const PREFETCH_SLOTS: usize = 32;

pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn add(&self, value: u64) -> u64;
    fn replace_if(&self, current: u64, new: u64) -> bool;
}

macro_rules! implement_word {
    ($atomic:ty) => {
        impl Word for $atomic {
            #[inline(always)]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            #[inline(always)]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            #[inline(always)]
            fn add(&self, value: u64) -> u64 {
                self.fetch_add(value, Relaxed)
            }
            fn replace_if(&self, current: u64, new: u64) -> bool {
                self.compare_exchange(current, new, Relaxed, Relaxed).is_ok()
            }
        }
    };
}
implement_word!(AtomicU64);

/// A writer's link to the sealer.
pub trait Sealing {
    /// True if no other thread can be writing, now or until this one starts another.
    fn is_only_writer(&self) -> bool;
    /// Says that there is work.
    fn wake(&self);
    /// Waits until `has_room`. False if the sealer stopped making progress first.
    fn wait(&self, has_room: &dyn Fn() -> bool) -> bool;
}

pub struct Ring<'a, W = AtomicU64> {
    header: &'a [W; HEADER_WORDS],
    slots: &'a [[W; 2]],
}

/// Positions that were taken, and must be published.
#[must_use]
pub struct Claim {
    position: u64,
    count: u64,
}

impl<'a, W: Word> Ring<'a, W> {
    /// `None` unless `words` is a header and a power of two of slots.
    pub fn new(words: &'a [W]) -> Option<Ring<'a, W>> {
        let (header, rest) = words.split_first_chunk()?;
        let slots = rest.as_chunks().0;
        slots.len().is_power_of_two().then_some(Ring { header, slots })
    }

    /// Prepares a zeroed spool. Positions start at the second lap, so that zeroes read as unwritten.
    pub fn initialize(&self) {
        for index in [word::SLOTS, word::HEAD, word::SEALED] {
            self.header[index].store(self.capacity(), Relaxed);
        }
    }

    #[inline(always)]
    pub fn word(&self, index: usize) -> &'a W {
        &self.header[index]
    }

    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        self.slots.len() as u64
    }

    /// How many slots are in use if positions below `end` are.
    #[inline(always)]
    fn used(&self, end: u64) -> u64 {
        // Acquire pairs with `seal`: the sealer has finished reading what is overwritten next.
        end.saturating_sub(self.header[word::SEALED].load(Acquire))
    }

    /// Takes `count` positions. `None` if the record has to be dropped.
    #[inline(always)]
    pub fn claim(&self, count: u64, sealing: &impl Sealing) -> Option<Claim> {
        if self.header[word::DROPPING].load(Relaxed) != 0 {
            return None;
        }
        // Relaxed is enough for sequence order: if one call happens before another, so does its add.
        // An atomic add also waits for all of the program's earlier stores, which is most of its cost.
        let head = &self.header[word::HEAD];
        let position = if sealing.is_only_writer() {
            let position = head.load(Relaxed);
            head.store(position.wrapping_add(count), Relaxed);
            position
        } else {
            head.add(count)
        };
        crate::sys::prefetch_for_writing(
            self.slots
                .as_ptr()
                .wrapping_add((position as usize + PREFETCH_SLOTS) & (self.slots.len() - 1)),
        );
        let end = position.wrapping_add(count);
        (self.used(end) <= self.capacity() || self.outwait_overrun(end, sealing))
            .then_some(Claim { position, count })
    }

    #[cold]
    fn outwait_overrun(&self, end: u64, sealing: &impl Sealing) -> bool {
        let has_room = sealing.wait(&|| self.used(end) <= self.capacity());
        if !has_room {
            self.header[word::DROPPING].store(DropCause::Overrun as u64, Relaxed);
        }
        has_room
    }

    /// Takes `count` positions only if that needs no wait, even while events are being dropped.
    pub fn claim_spare(&self, count: u64) -> Option<Claim> {
        loop {
            let position = self.header[word::HEAD].load(Relaxed);
            let end = position.wrapping_add(count);
            if self.used(end) > self.capacity() - self.capacity() / 8 {
                return None;
            }
            if self.header[word::HEAD].replace_if(position, end) {
                return Some(Claim { position, count });
            }
        }
    }

    /// Writes a record. Its first slot goes last, so whoever sees that one sees them all.
    #[inline(always)]
    pub fn publish(&self, claim: &Claim, first: Slot, rest: impl IntoIterator<Item = Slot>) {
        for (offset, slot) in (1..claim.count).zip(rest) {
            self.write(claim.position.wrapping_add(offset), slot);
        }
        self.write(claim.position, first);
    }

    #[inline(always)]
    fn write(&self, position: u64, slot: Slot) {
        let [data, tag] = &self.slots[position as usize & (self.slots.len() - 1)];
        data.store(slot.data, Relaxed);
        // Release pairs with `read_in_lap`.
        tag.store(slot.tag | Slot::lap(position, self.capacity()), Release);
    }

    /// After publishing: wakes the sealer at each eighth of the ring, and waits if it lags.
    #[inline(always)]
    pub fn pace(&self, claim: Claim, sealing: &impl Sealing) {
        let end = claim.position.wrapping_add(claim.count);
        if claim.position ^ end >= self.capacity() / 8 || !self.has_room(end) {
            self.pace_slowly(end, sealing);
        }
    }

    #[inline(always)]
    fn has_room(&self, end: u64) -> bool {
        self.used(end) <= self.capacity() - self.capacity() / 4
    }

    #[cold]
    fn pace_slowly(&self, end: u64, sealing: &impl Sealing) {
        let has_room = || self.has_room(end);
        sealing.wake();
        let dropping = &self.header[word::DROPPING];
        if !has_room() && !sealing.wait(&|| has_room() || dropping.load(Relaxed) != 0) {
            dropping.replace_if(0, DropCause::Stalled as u64);
        }
    }

    /// The slot at `position`, if it has been written in that position's lap.
    #[inline(always)]
    pub fn read(&self, position: u64) -> Option<Slot> {
        let slot = &self.slots[position as usize & (self.slots.len() - 1)];
        read_in_lap(slot, Slot::lap(position, self.capacity()))
    }

    /// Hands the slots before `position` back to the writers.
    pub fn seal(&self, position: u64) {
        self.header[word::SEALED].store(position, Release);
    }

    /// Lets writers that gave up on a full ring write again.
    pub fn resume(&self) {
        self.header[word::DROPPING].replace_if(DropCause::Stalled as u64, 0);
    }
}

#[inline(always)]
fn read_in_lap([data, tag]: &[impl Word; 2], lap: u64) -> Option<Slot> {
    let tag = tag.load(Acquire);
    (tag & 3 == lap).then(|| Slot { data: data.load(Relaxed), tag })
}

#[cfg(feature = "sealer")]
impl poolscope_schema::spool::Source for Ring<'_> {
    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        self.header[index].load(Acquire)
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> Option<Slot> {
        self.read(position)
    }

    /// Up to the end of the lap.
    #[inline(always)]
    fn slots(&self, positions: std::ops::Range<u64>) -> impl Iterator<Item = Slot> {
        let (lap, first) = (
            Slot::lap(positions.start, self.capacity()),
            positions.start as usize & (self.slots.len() - 1),
        );
        let count = (positions.end - positions.start) as usize;
        self.slots[first..self.slots.len().min(first + count)].iter().map_while(move |slot| {
            crate::sys::prefetch(std::ptr::from_ref(slot).wrapping_add(4 * PREFETCH_SLOTS));
            read_in_lap(slot, lap)
        })
    }

    #[inline(always)]
    fn prefetch(&self, place: *const u64) {
        crate::sys::prefetch(place);
    }
}

#[cfg(test)]
mod model;
