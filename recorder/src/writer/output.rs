//! The writers' end of a spool: puts records into the ring, waits for the sealer when the ring is
//! full, and counts what has to be dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use poolscope_schema::Shape;
use poolscope_schema::spool::{Control, RawEvent, Slot, word};

use super::sealer_watch::SealerWatch;
use crate::spool::ring::{Ring, Sealing};
use crate::spool::{Counter, SpoolDir};
use crate::sys::{self, Mapping, Ticker};

/// Writers give up on a sealer that has made no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const WAIT_STEP: Duration = Duration::from_millis(5);

pub struct Output {
    pub ring: Ring<'static>,
    pub single_threaded: &'static AtomicU8,
    spool_dir: Arc<SpoolDir>,
    pub sealer: SealerWatch,
    pub ticker: Ticker,
}

impl Output {
    pub fn new(
        spool: &'static Mapping,
        spool_dir: Arc<SpoolDir>,
        sealer: SealerWatch,
    ) -> Option<Output> {
        let ring = Ring::new(spool.words())?;
        let single_threaded = sys::single_threaded_flag();
        Some(Output { ring, single_threaded, spool_dir, sealer, ticker: Ticker::new() })
    }

    /// Writes an encoded note or fact. False if it was dropped, which is counted.
    pub fn write_note(&self, bytes: &[u8]) -> bool {
        let count = 1 + Slot::continuation_count(bytes.len());
        let head = Slot::control(Control::Note { bytes: bytes.len() });
        // Notes are few and later events depend on them, so they may use the spare room.
        let fits = count <= self.ring.capacity() / 8;
        let spare = || {
            let claim = self.ring.claim_spare(count);
            claim.map(|claim| self.ring.publish(&claim, head, Slot::continuations(bytes)))
        };
        let written =
            fits && (self.write(count, head, Slot::continuations(bytes)) || spare().is_some());
        if !written {
            self.ring.word(word::LOST_NOTES).fetch_add(1, Relaxed);
        }
        written
    }

    #[inline(always)]
    pub fn write(&self, count: u64, first: Slot, rest: impl IntoIterator<Item = Slot>) -> bool {
        let Some(claim) = self.ring.claim(count, self) else { return false };
        self.ring.publish(&claim, first, rest);
        self.ring.pace(claim, self);
        true
    }

    #[inline(never)]
    pub fn write_event(&self, event: &RawEvent) -> bool {
        let mut buffer = [0; _];
        let bytes = event.encode(&mut buffer);
        let head = Slot::control(Control::Event { bytes: bytes.len() });
        self.write(1 + Slot::continuation_count(bytes.len()), head, Slot::continuations(bytes))
    }

    /// As [`Output::write_event`], without the wait for a sealer that lags.
    pub fn write_event_at_once(&self, event: &RawEvent) -> bool {
        let mut buffer = [0; _];
        let bytes = event.encode(&mut buffer);
        let head = Slot::control(Control::Event { bytes: bytes.len() });
        let claim = self.ring.claim(1 + Slot::continuation_count(bytes.len()), self);
        claim.map(|claim| self.ring.publish(&claim, head, Slot::continuations(bytes))).is_some()
    }

    #[cold]
    pub fn lose(&self, shape: Shape) {
        self.ring
            .word(word::LOST_BYTES + shape.pool.index())
            .fetch_add(shape.allocated_change(), Relaxed);
        // Release: a sealer that sees the count also sees the bytes.
        self.ring.word(word::LOST_EVENTS).fetch_add(1, Release);
    }
}

impl Sealing for Output {
    #[inline(always)]
    fn is_only_writer(&self) -> bool {
        self.single_threaded.load(Relaxed) != 0
    }

    fn wake(&self) {
        sys::preserving_errno(|| {
            self.spool_dir.ring_doorbell();
            self.ticker.verify();
        });
    }

    fn wait(&self, has_room: &dyn Fn() -> bool) -> bool {
        let sealed = self.ring.word(word::SEALED);
        let progress = || {
            let heartbeat = self.ring.word(word::HEARTBEAT).load(Relaxed);
            (sealed.load(Relaxed), heartbeat, self.spool_dir.get(Counter::Steps))
        };
        sys::preserving_errno(|| {
            let mut stalled = Duration::ZERO;
            loop {
                let (before, start_us) = (progress(), sys::monotonic_us());
                // A spool with no magic has been detached: nobody will ever make room in it.
                if has_room()
                    || stalled >= STALL_TIMEOUT
                    || self.ring.word(word::MAGIC).load(Relaxed) == 0
                    || sys::is_marked_dead(self.ring.word(word::ATTACHER))
                {
                    return has_room();
                }
                self.spool_dir.ring_doorbell();
                sys::futex_wait(sealed, before.0, WAIT_STEP);
                // A step counts for no more than it was meant to take: if the whole job was
                // suspended, so was the sealer.
                let waited =
                    Duration::from_micros(sys::monotonic_us() - start_us).min(2 * WAIT_STEP);
                let is_replaced = self.sealer.replace_if_dead(&self.spool_dir);
                let is_stalled = progress() == before && !is_replaced;
                stalled = if is_stalled { stalled + waited } else { Duration::ZERO };
            }
        })
    }
}
