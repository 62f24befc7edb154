//! One trace being written: puts events and notes into its spool, or counts them as lost.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use poolscope_schema::note::{Checkpoint, Ending};
use poolscope_schema::spool::{self, Control, RawEvent, Slot, word};
use poolscope_schema::{Body, Kind, Note, Shape, StackId};

use super::Files;
use super::declarations::{self, Declarations};
use super::training::Training;
use crate::ring::{Claim, Ring, Sealing};
use crate::stacks::StackTable;
use crate::stacks::python::Walk;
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
    pub stacks: StackTable,
    start_us: u64,
    pub records_heap: AtomicBool,
    pub pools: Pools,
    pub is_exact: bool,
    pub(super) declarations: Declarations,
    pub training: Training,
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
            records_heap: AtomicBool::new(declarations::records_heap(options.pools)),
            pools: options.pools,
            is_exact: options.exact,
            declarations: Declarations::new(),
            training: Training::default(),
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
        self.thread_id(thread);
        self.placed_event(
            thread,
            RawEvent { stack: self.stack_for(thread, &event.shape), ..event },
        );
    }

    /// The same for an event of a declared pool that has the stack it is to have.
    pub fn placed_event(&self, thread: &Entered, event: RawEvent) {
        let thread = self.thread_id(thread);
        if !self.write_event(&RawEvent { time_us: self.now_us(), thread, ..event }) {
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
        if wanted { self.native_stack(thread) } else { None }
    }

    /// The caller's native stack, which under an interpreter goes on as its Python stack.
    #[inline(never)]
    pub fn native_stack(&self, thread: &Entered) -> Option<StackId> {
        if !self.stacks.is_on() {
            return None;
        }
        let walk = Walk::begin(thread.id.get() == self.pid);
        self.stacks.capture(thread, walk.as_ref(), &|body| self.note(None, body))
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
        self.write_note(0, thread, body)
    }

    /// Writes one part of what a pool holds after its last event.
    pub fn checkpoint(&self, part: Checkpoint, continues: bool) {
        self.write_note(continues.into(), None, Body::Checkpoint(Box::new(part)));
    }

    fn write_note(&self, seq: u64, thread: Option<&Entered>, body: Body) -> bool {
        sys::unnoticed(|| {
            let note = Note {
                seq,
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
