//! One trace being written: puts events and notes into its spool, or counts them as lost.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use poolscope_schema::note::Ending;
use poolscope_schema::spool::{self, Control, RawEvent, Slot, word};
use poolscope_schema::{Body, Kind, Note, PoolId, Shape, StackId};

use super::{Files, pools};
use crate::ring::{Claim, Ring, Sealing};
use crate::stacks::StackTable;
use crate::station::Station;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping};
use crate::{Options, Pools};

/// Writers give up on a sealer that has made no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const WAIT_STEP: Duration = Duration::from_millis(5);

pub struct Session {
    ring: Ring<'static>,
    /// The coarse clock's value at the last time record.
    last_tick: AtomicU64,
    single_threaded: &'static AtomicU8,
    stacks: StackTable,
    start_us: u64,
    /// False where only samples and marks are wanted.
    pub records_events: bool,
    declared: [AtomicBool; PoolId::COUNT],
    pub spool: &'static Mapping,
    pub station: Arc<Station>,
    pub trace_path: PathBuf,
    pub pid: u32,
}

/// A free that has its place in the sequence, and may yet be called off.
pub struct HeldFree {
    claim: Option<Claim>,
    address: u64,
    thread: u32,
}

impl Session {
    pub fn new(files: Files, station: Arc<Station>, options: &Options) -> io::Result<Session> {
        let spool = files.spool.leak();
        Ok(Session {
            ring: Ring::new(spool.words()).ok_or(io::ErrorKind::InvalidInput)?,
            last_tick: AtomicU64::new(0),
            single_threaded: sys::single_threaded_flag(),
            stacks: StackTable::new(options.stacks),
            start_us: files.start_us,
            records_events: options.pools != Pools::None,
            declared: [const { AtomicBool::new(false) }; PoolId::COUNT],
            spool,
            station,
            trace_path: files.trace_path,
            pid: std::process::id(),
        })
    }

    pub fn now_us(&self) -> u64 {
        sys::monotonic_us().saturating_sub(self.start_us)
    }

    #[inline(always)]
    pub fn thread_id(&self, thread: &Entered) -> u32 {
        let own = std::ptr::from_ref(self).addr();
        if thread.session.get() != own {
            thread.id.set(sys::thread_id());
            thread.session.set(own);
            self.stacks.seed(thread);
        }
        thread.id.get()
    }

    /// Declares `pool` if this trace has not seen it yet.
    #[inline]
    pub fn declare(&self, pool: PoolId) {
        // Acquire pairs with the store below: the note has its position before this thread's event.
        if !self.declared[pool.index()].load(Acquire) {
            self.declare_now(pool);
        }
    }

    #[cold]
    fn declare_now(&self, pool: PoolId) {
        // Racing threads declare it twice, alike, which does no harm.
        let described =
            sys::unnoticed(|| Body::Pool(Box::new(pools::describe(pool, self.stacks.mode()))));
        self.note(None, described);
        self.declared[pool.index()].store(true, Release);
    }

    /// The pools that have events in this trace.
    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        (0..=u8::MAX).map(PoolId).filter(|pool| self.declared[pool.index()].load(Relaxed))
    }

    /// Notes the time if the coarse clock has moved. True if it had.
    #[inline(always)]
    pub fn tick(&self) -> bool {
        let tick = sys::coarse_tick();
        let moved = tick != self.last_tick.load(Acquire);
        if moved {
            // The record goes first, so that no thread's event can slip in under the old time.
            self.control(Control::Tick { time_us: self.now_us() });
            self.last_tick.store(tick, Release);
        }
        moved
    }

    /// Writes an allocation or a free of a heap, which takes its time from the last tick.
    #[inline(always)]
    pub fn heap_event(&self, thread: &Entered, shape: Shape, address: u64) {
        let id = self.thread_id(thread);
        let stack = self.stack_for(thread, &shape);
        let written = match (Slot::compact(&shape, address, id), stack) {
            (Some(slot), None) => self.write(1, slot, None),
            (Some(slot), Some(stack)) => {
                self.write(2, Slot::control(Control::Stack(stack)), Some(slot))
            }
            (None, _) => self.write_event(&RawEvent {
                shape,
                address,
                thread: id,
                stack,
                ..Default::default()
            }),
        };
        if !written {
            self.lose(shape);
        }
    }

    /// Writes any event, with its exact time.
    pub fn event(&self, thread: &Entered, event: RawEvent) {
        self.declare(event.shape.pool);
        let id = self.thread_id(thread);
        let stack = self.stack_for(thread, &event.shape);
        if !self.write_event(&RawEvent { time_us: self.now_us(), thread: id, stack, ..event }) {
            self.lose(event.shape);
        }
    }

    #[inline(always)]
    fn stack_for(&self, thread: &Entered, shape: &Shape) -> Option<StackId> {
        let wanted = match shape.kind {
            Kind::Allocate => self.stacks.is_due(thread, shape.block_bytes),
            Kind::Failed => self.stacks.is_on(),
            _ => false,
        };
        if wanted { self.stacks.capture(thread, &|body| self.note(None, body)) } else { None }
    }

    /// Numbers the free half of a `realloc` before the call: once the old block is released,
    /// another thread may be handed its address, and must be numbered later.
    #[inline(always)]
    pub fn hold_free(&self, thread: &Entered, shape: Shape, address: u64) -> HeldFree {
        let thread = self.thread_id(thread);
        let count = if Slot::compact(&shape, address, thread).is_some() {
            1
        } else {
            1 + Slot::continuation_count(RawEvent::MAX_BYTES)
        };
        HeldFree { claim: self.ring.claim(count, self), address, thread }
    }

    /// Publishes a held free, or if it did not happen, gives its positions up as void.
    #[inline(always)]
    pub fn settle_free(
        &self,
        HeldFree { claim, address, thread }: HeldFree,
        shape: Shape,
        happened: bool,
    ) {
        let Some(claim) = claim else {
            return if happened {
                self.lose(shape)
            };
        };
        match Slot::compact(&shape, address, thread).filter(|_| happened) {
            Some(slot) => self.ring.publish(&claim, slot, None),
            None => self.settle_rarely(
                &claim,
                happened.then_some(RawEvent { shape, address, thread, ..Default::default() }),
            ),
        }
        self.ring.pace(claim, self);
    }

    #[cold]
    fn settle_rarely(&self, claim: &Claim, event: Option<RawEvent>) {
        let (void, mut buffer) = (Slot::control(Control::Void), [0; _]);
        let bytes = event.map_or(&[][..], |event| event.encode(&mut buffer));
        let first = if bytes.is_empty() {
            void
        } else {
            Slot::control(Control::Event { bytes: bytes.len() })
        };
        self.ring.publish(claim, first, Slot::continuations(bytes).chain(std::iter::repeat(void)));
    }

    /// False if the record was dropped.
    #[inline(never)]
    pub fn control(&self, control: Control) -> bool {
        self.write(1, Slot::control(control), None)
    }

    /// False if the note was dropped, which is counted.
    #[cold]
    pub fn note(&self, thread: Option<&Entered>, body: Body) -> bool {
        sys::unnoticed(|| {
            let note = Note {
                seq: 0,
                time_us: thread.map(|_| self.now_us()),
                thread: thread.map(|t| self.thread_id(t)),
                body,
            };
            let bytes = spool::encode_note(&note);
            let count = 1 + Slot::continuation_count(bytes.len());
            let head = Slot::control(Control::Note { bytes: bytes.len() });
            // Notes are few and later events depend on them, so they may use the spare room.
            let fits = count <= self.ring.capacity() / 8;
            let spare = || {
                self.ring
                    .claim_spare(count)
                    .map(|claim| self.ring.publish(&claim, head, Slot::continuations(&bytes)))
            };
            let written =
                fits && (self.write(count, head, Slot::continuations(&bytes)) || spare().is_some());
            if !written {
                self.ring.word(word::LOST_NOTES).fetch_add(1, Relaxed);
            }
            written
        })
    }

    /// States how this process is about to end, or takes that back.
    pub fn set_ending(&self, ending: Option<Ending>) {
        self.ring.word(word::ENDING).store(ending.map_or(0, spool::encode_ending), Release);
    }

    /// Has the sealer finish the trace although the process goes on.
    pub fn hand_over(&self) {
        self.ring.word(word::DETACHED).store(1, Release);
        self.station.ring_doorbell();
    }

    #[inline(always)]
    fn write(&self, count: u64, first: Slot, rest: impl IntoIterator<Item = Slot>) -> bool {
        let Some(claim) = self.ring.claim(count, self) else { return false };
        self.ring.publish(&claim, first, rest);
        self.ring.pace(claim, self);
        true
    }

    #[inline(never)]
    fn write_event(&self, event: &RawEvent) -> bool {
        let mut buffer = [0; _];
        let bytes = event.encode(&mut buffer);
        let head = Slot::control(Control::Event { bytes: bytes.len() });
        self.write(1 + Slot::continuation_count(bytes.len()), head, Slot::continuations(bytes))
    }

    #[cold]
    fn lose(&self, shape: Shape) {
        self.ring
            .word(word::LOST_BYTES + shape.pool.index())
            .fetch_add(shape.allocated_change(), Relaxed);
        // Release: a sealer that sees the count also sees the bytes.
        self.ring.word(word::LOST_EVENTS).fetch_add(1, Release);
    }
}

impl Sealing for Session {
    #[inline(always)]
    fn is_only_writer(&self) -> bool {
        self.single_threaded.load(Relaxed) != 0
    }

    fn wake(&self) {
        sys::unnoticed(|| self.station.ring_doorbell());
    }

    fn wait(&self, has_room: &dyn Fn() -> bool) -> bool {
        let sealed = self.ring.word(word::SEALED);
        let progress = || (sealed.load(Relaxed), self.ring.word(word::HEARTBEAT).load(Relaxed));
        sys::unnoticed(|| {
            let mut stalled = Duration::ZERO;
            loop {
                let (before, start_us) = (progress(), sys::monotonic_us());
                // A spool with no magic has been detached: nobody will ever make room in it.
                if has_room()
                    || stalled >= STALL_TIMEOUT
                    || self.ring.word(word::MAGIC).load(Relaxed) == 0
                {
                    return has_room();
                }
                self.station.ring_doorbell();
                sys::futex_wait(sealed, before.0, WAIT_STEP);
                // A step counts for no more than it was meant to take: if the whole job was
                // suspended, so was the sealer.
                let waited =
                    Duration::from_micros(sys::monotonic_us() - start_us).min(2 * WAIT_STEP);
                stalled = if progress() == before { stalled + waited } else { Duration::ZERO };
            }
        })
    }
}
