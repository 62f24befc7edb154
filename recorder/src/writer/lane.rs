//! The exact heap's fast path. A thread works out once all that its next events have in common: the
//! session, the time, its id, and a stretch of the ring that has room. That is its lane.
//!
//! One comparison tells whether the lane still holds. It ends at the next tick of the clock, with its
//! stretch, in a forked child, and whenever the recording changes. An event that is in any way
//! unusual leaves the lane unused, and takes the path of [`super::heap`], which opens the next one.

#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use poolscope_schema::spool::{Control, Slot};
use poolscope_schema::{Flags, Kind, Shape};

use super::heap_state::{self, Block, Mode};
use super::pools::HEAP;
use super::samples;
use super::session::Session;
use crate::spool::ring::Stretch;
use crate::sys::thread::{Entered, zeroed_thread_local};
use crate::sys::{self, Mapping, Published, TickWords};

/// Lanes hold only while this keeps its value. The kernel zeroes it in a forked child.
static GATE: Published<AtomicU64> = Published::empty();

pub struct Lane {
    pub session: &'static Session,
    gate: &'static AtomicU64,
    tick: &'static TickWords,
    /// The sum of those two when the lane was opened.
    key: u64,
    stretch: Stretch<'static>,
    single_threaded: &'static AtomicU8,
    /// A slot's tag with nothing in it but the thread.
    thread_tag: u64,
    share: &'static AtomicU64,
    /// The heap keeps samples for when it turns light, and so needs a look at each large block.
    is_turning: bool,
    most_bytes: u64,
}

struct Local {
    is_open: Cell<bool>,
    lane: UnsafeCell<MaybeUninit<Lane>>,
}

zeroed_thread_local!(fn own_local() -> *const Local = "poolscope_lane");

#[inline(always)]
fn local(_: &Entered) -> &Local {
    // SAFETY: it lives as long as its thread, which the borrowed `Entered` cannot leave.
    unsafe { &*own_local() }
}

/// Ends every thread's lane. Call this after a change to the recording.
pub(super) fn close_all() {
    /// The steps are too large for the clock to make up for.
    const STEP: u64 = 1 << 44;
    static LAST: AtomicU64 = AtomicU64::new(0);
    if let Some(gate) = GATE.get() {
        gate.store(LAST.fetch_add(STEP, Relaxed).wrapping_add(STEP), Release);
    }
}

/// Call this as a recording starts. It makes a system call that the hooks may not make later.
pub(super) fn prepare() {
    if let Some(word) = GATE.get().is_none().then(Mapping::word_wiped_in_children).flatten() {
        GATE.publish(word);
    }
}

impl Lane {
    /// The thread's lane, if it still holds.
    #[inline(always)]
    pub fn of(thread: &Entered) -> Option<&Lane> {
        let local = local(thread);
        // SAFETY: `open` has written it, and its callers hold no reference when they call it again.
        let lane = local.is_open.get().then(|| unsafe { (*local.lane.get()).assume_init_ref() })?;
        (sys::read_tick(lane.tick).wrapping_add(lane.gate.load(Relaxed)) == lane.key)
            .then_some(lane)
    }

    /// Opens a lane if the thread can have one. `is_current` says whether `session` is still on.
    ///
    /// # Safety
    /// No reference from [`Lane::of`] may be in use on this thread.
    #[inline(never)]
    pub unsafe fn open(
        thread: &Entered,
        session: &'static Session,
        is_current: impl FnOnce() -> bool,
    ) -> Option<()> {
        let tick = session.output.ticker.words()?;
        let gate = GATE.get()?;
        if gate.load(Relaxed) == 0 {
            close_all();
        }
        // The gate is read first, so a change that the checks below miss still closes this lane.
        let key = gate.load(Acquire).wrapping_add(session.last_tick.load(Acquire));
        let mode = Some(session.heap_mode()).filter(|mode| mode.is_exact() && is_current())?;
        let is_turning = mode == Mode::Turning;
        let lane = Lane {
            session,
            gate,
            tick,
            key,
            stretch: session.output.ring.calm_stretch()?,
            single_threaded: session.output.single_threaded,
            thread_tag: Slot::compact(&Shape::default(), 0, session.thread_id(thread))?.tag,
            share: heap_state::own_share(thread)?,
            is_turning,
            most_bytes: if is_turning { session.sampling.interval_bytes - 1 } else { u64::MAX },
        };
        // SAFETY: the caller's promise.
        unsafe { (*local(thread).lane.get()).write(lane) };
        local(thread).is_open.set(true);
        Some(())
    }

    /// Records a block that has been obtained. False, with nothing done, if it is unusual.
    #[inline(always)]
    pub fn allocated(&self, thread: &Entered, block: Block, size_bytes: u64, flags: Flags) -> bool {
        let shape = Shape { flags, size_bytes, ..Shape::new(HEAP, Kind::Allocate, block.bytes) };
        let Some(slot) = Slot::compact(&shape, block.address, 0) else { return false };
        let until_stack = thread.bytes_until_stack.get() - block.bytes as i64;
        if until_stack < 0 || size_bytes > self.most_bytes {
            return false;
        }
        thread.bytes_until_stack.set(until_stack);
        self.publish(thread, self.take(), slot);
        true
    }

    /// Numbers the free of a block that is still live. `None`, with nothing done, if it is unusual.
    #[inline(always)]
    pub fn freeing(&self, block: Block, flags: Flags) -> Option<NumberedFree> {
        let shape = Shape { flags, ..Shape::new(HEAP, Kind::Free, block.bytes) };
        let slot = Slot::compact(&shape, block.address, 0)?;
        let may_be_sample = self.is_turning && samples::may_hold(block.address);
        (!may_be_sample).then(|| NumberedFree { position: self.take(), slot })
    }

    /// Publishes that free, or if it did not happen, gives its position up as void.
    #[inline(always)]
    pub fn settle(&self, thread: &Entered, free: NumberedFree, happened: bool) {
        match happened {
            true => self.publish(thread, free.position, free.slot),
            false => self.leave(thread, free.position, Slot::control(Control::Void)),
        }
    }

    #[inline(always)]
    fn take(&self) -> u64 {
        self.stretch.take(self.single_threaded.load(Relaxed) != 0)
    }

    #[inline(always)]
    fn publish(&self, thread: &Entered, position: u64, slot: Slot) {
        self.share.store(self.share.load(Relaxed).wrapping_add_signed(slot.change()), Relaxed);
        let slot = Slot { tag: slot.tag | self.thread_tag, ..slot };
        if !self.stretch.publish(position, slot) {
            self.leave(thread, position, slot);
        }
    }

    /// Ends the lane, and publishes its last slot with every check.
    #[cold]
    #[inline(never)]
    fn leave(&self, thread: &Entered, position: u64, slot: Slot) {
        local(thread).is_open.set(false);
        let output = &self.session.output;
        match output.ring.claim_taken(position, 1, output) {
            Some(claim) => {
                output.ring.publish(&claim, slot, None);
                output.ring.pace(claim, output);
            }
            None if slot.is_compact() => output.lose(slot.shape()),
            None => {}
        }
    }
}

/// A free that has its place in the sequence, and must be settled.
#[must_use]
pub struct NumberedFree {
    position: u64,
    slot: Slot,
}
