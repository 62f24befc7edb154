//! The sealer's fast path. A few compact events are copied out of the ring, and then each column gets
//! a loop of its own: small enough to stay in registers, and with few branches to guess.

use super::codes::Codes;
use super::live_addresses::LiveAddresses;
use super::{Slot, Source};
use crate::{Batch, Kind, PoolId, StackId};

pub const STAGED_SLOTS: usize = 512;

pub struct Stage {
    events: [Slot; STAGED_SLOTS],
    count: usize,
    /// The events that have a stack, by their index here.
    stacks: Vec<(usize, StackId)>,
    codes: Codes,
}

impl Default for Stage {
    fn default() -> Stage {
        Stage {
            events: [Slot::default(); _],
            count: 0,
            stacks: Vec::new(),
            codes: Codes::default(),
        }
    }
}

impl Stage {
    /// How many slots its events took.
    pub fn slots(&self) -> u64 {
        (self.count + self.stacks.len()) as u64
    }

    /// Call this when a new batch begins.
    pub fn forget_codes(&mut self) {
        self.codes.clear();
    }

    /// Takes compact events of `pool` from the start of `slots`, as long as its allocated total covers
    /// their frees, and they fit what is `live`. Returns that total after them, or `None` if it took none.
    #[inline(never)]
    pub fn fill(
        &mut self,
        mut slots: impl Iterator<Item = Slot>,
        pool: PoolId,
        allocated_bytes: u64,
        mut live: Option<&mut LiveAddresses>,
    ) -> Option<u64> {
        let (mut count, mut total) = (0, i64::try_from(allocated_bytes).ok()?);
        let events = &mut self.events;
        let mut take = |index: usize, slot: Slot| {
            let after = total.wrapping_add(slot.change());
            let fits = slot.is_compact_in(pool)
                && after >= 0
                && index < STAGED_SLOTS
                && live.as_mut().is_none_or(|live| {
                    live.try_apply(slot.address(), slot.shape().kind == Kind::Free)
                });
            if fits {
                (events[index], total) = (slot, after);
            }
            fits
        };
        self.stacks.clear();
        while let Some(slot) = slots.next() {
            if !take(count, slot) {
                match slot.as_stack() {
                    Some(stack) if slots.next().is_some_and(|slot| take(count, slot)) => {
                        self.stacks.push((count, stack));
                    }
                    _ => break,
                }
            }
            count += 1;
        }
        self.count = count;
        (count > 0).then_some(total as u64)
    }

    #[inline(never)]
    pub fn add_to(&mut self, batch: &mut Batch, source: &impl Source) {
        let (first, count) = (batch.len(), self.count);
        let slots = self.events[..count].iter();
        if self.codes.is_large() {
            slots
                .clone()
                .for_each(|slot| source.prefetch(self.codes.first_entry(slot.shape_key())));
        }
        batch.addresses.extend(slots.clone().map(Slot::address));
        batch.thread.set_each(first, slots.clone().map(|slot| slot.thread().into()));
        let mut next = 0;
        for &(index, stack) in &self.stacks {
            if next < index {
                batch.stack.set(first + next, None);
            }
            batch.stack.set(first + index, Some(stack.0.into()));
            next = index + 1;
        }
        if next < count {
            batch.stack.set(first + next, None);
        }
        batch.codes.resize(first + count, 0);
        self.codes.assign(&self.events[..count], &mut batch.codes[first..], &mut batch.shapes);
    }
}
