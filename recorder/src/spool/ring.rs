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
    /// A writer waits if more slots than this are in use.
    most_used: u64,
    /// A writer wakes the sealer at each multiple of this.
    wake_slots: u64,
}

/// Positions that were taken, and must be published.
#[must_use]
pub struct Claim {
    position: u64,
    count: u64,
    /// The ring has room, and the sealer need not be woken.
    is_calm: bool,
}

/// A part of the ring for which a writer has made every check in advance.
pub struct Stretch<'a, W = AtomicU64> {
    head: &'a W,
    first: u64,
    slots: &'a [[W; 2]],
    lap: u64,
}

impl<W: Word> Stretch<'_, W> {
    /// Takes one position, which must be published.
    #[inline(always)]
    pub fn take(&self, is_only_writer: bool) -> u64 {
        take(self.head, 1, is_only_writer)
    }

    /// False if the position lies beyond the stretch. It must then go to [`Ring::claim_taken`], and
    /// the stretch must not be used again.
    #[inline(always)]
    pub fn publish(&self, position: u64, slot: Slot) -> bool {
        let place = self.slots.get(position.wrapping_sub(self.first) as usize);
        place.inspect(|&place| prefetch_ahead_of(place));
        place.map(|place| write_in_lap(place, slot, self.lap)).is_some()
    }
}

/// Relaxed is enough for sequence order: if one call happens before another, so does its add. An
/// atomic add also waits for all of the program's earlier stores, which is most of its cost.
#[inline(always)]
fn take(head: &impl Word, count: u64, is_only_writer: bool) -> u64 {
    if !is_only_writer {
        return head.add(count);
    }
    let position = head.load(Relaxed);
    head.store(position.wrapping_add(count), Relaxed);
    position
}

#[inline(always)]
fn prefetch_ahead_of<W>(place: *const [W; 2]) {
    crate::sys::prefetch_for_writing(place.wrapping_add(PREFETCH_SLOTS));
}

impl<'a, W: Word> Ring<'a, W> {
    /// `None` unless `words` is a header and a power of two of slots.
    pub fn new(words: &'a [W]) -> Option<Ring<'a, W>> {
        let (header, rest) = words.split_first_chunk()?;
        let slots = rest.as_chunks().0;
        let capacity = slots.len() as u64;
        let (most_used, wake_slots) = (capacity - capacity / 4, capacity / 8);
        capacity.is_power_of_two().then_some(Ring { header, slots, most_used, wake_slots })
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
        let position = take(&self.header[word::HEAD], count, sealing.is_only_writer());
        let index = position as usize & (self.slots.len() - 1);
        prefetch_ahead_of(self.slots.as_ptr().wrapping_add(index));
        self.claim_taken(position, count, sealing)
    }

    /// The same for positions that have been taken already.
    #[inline(always)]
    pub fn claim_taken(&self, position: u64, count: u64, sealing: &impl Sealing) -> Option<Claim> {
        let end = position.wrapping_add(count);
        let is_calm = self.has_room(end) && position ^ end < self.wake_slots;
        (is_calm || self.outwait_overrun(end, sealing)).then_some(Claim {
            position,
            count,
            is_calm,
        })
    }

    /// The positions from the head on at which a record of one slot needs neither a wait nor a wake.
    /// `None` while events are being dropped.
    pub fn calm_stretch(&self) -> Option<Stretch<'a, W>> {
        let first = self.header[word::HEAD].load(Relaxed);
        let room = self.most_used.checked_sub(self.used(first))?;
        let count = room.min(!first & self.wake_slots.checked_sub(1)?) as usize;
        (self.header[word::DROPPING].load(Relaxed) == 0).then(|| Stretch {
            head: &self.header[word::HEAD],
            first,
            slots: &self.slots[first as usize & (self.slots.len() - 1)..][..count],
            lap: Slot::lap(first, self.capacity()),
        })
    }

    #[cold]
    fn outwait_overrun(&self, end: u64, sealing: &impl Sealing) -> bool {
        let fits = || self.used(end) <= self.capacity();
        let has_room = fits() || sealing.wait(&fits);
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
                return Some(Claim { position, count, is_calm: false });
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
        let place = &self.slots[position as usize & (self.slots.len() - 1)];
        write_in_lap(place, slot, Slot::lap(position, self.capacity()));
    }

    /// After publishing: wakes the sealer at each eighth of the ring, and waits if it lags.
    #[inline(always)]
    pub fn pace(&self, claim: Claim, sealing: &impl Sealing) {
        if !claim.is_calm {
            self.pace_slowly(claim.position.wrapping_add(claim.count), sealing);
        }
    }

    #[inline(always)]
    fn has_room(&self, end: u64) -> bool {
        self.used(end) <= self.most_used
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
fn write_in_lap([data, tag]: &[impl Word; 2], slot: Slot, lap: u64) {
    data.store(slot.data, Relaxed);
    // Release pairs with `read_in_lap`.
    tag.store(slot.tag | lap, Release);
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

/// A ring as it was when its head was at an earlier position.
#[cfg(feature = "sealer")]
pub struct Until<'a> {
    pub ring: &'a Ring<'a>,
    pub head: u64,
}

#[cfg(feature = "sealer")]
impl poolscope_schema::spool::Source for Until<'_> {
    fn word(&self, index: usize) -> u64 {
        if index == word::HEAD { self.head } else { self.ring.header[index].load(Acquire) }
    }

    fn slot(&self, position: u64) -> Option<Slot> {
        self.ring.read(position)
    }
}

#[cfg(test)]
mod model;
