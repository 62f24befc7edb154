//! One trace being written: puts events and notes into its spool, or counts them as lost.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use poolscope_schema::fact::Sampling;
use poolscope_schema::note::{Checkpoint, Ending, Pool};
use poolscope_schema::spool::{self, Control, RawEvent, Slot, word};
use poolscope_schema::{Body, Fact, FactNote, Kind, Note, PoolId, Shape, StackId};

use super::files::Files;
use super::heap_state::Mode;
use super::output::Output;
use super::pools;
use super::samples::{Schedule, countdown};
use super::sealer_watch::SealerWatch;
use crate::options::{HeapMode, Options, Pools};
use crate::spool::ring::Claim;
use crate::spool::{SealerCommand, SpoolDir};
use crate::stacks::StackTable;
use crate::stacks::python::Walk;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping, Published};

pub struct Session {
    pub(super) output: Output,
    /// The coarse clock's value at the last time record.
    pub(super) last_tick: AtomicU64,
    pub stacks: StackTable,
    start_us: u64,
    /// A [`Mode`].
    pub(super) heap_mode: AtomicU8,
    /// The heap is exact until tensors appear, which they have not yet.
    pub(super) awaits_tensors: AtomicBool,
    pub(super) began_light: bool,
    pub(super) sampling: Sampling,
    pub(super) schedule: Schedule,
    pub pools: Pools,
    pub is_exact: bool,
    /// What the trace has been told of each pool.
    pub(super) declarations: Box<[Published<Pool>]>,
    pub spool: &'static Mapping,
    pub spool_dir: Arc<SpoolDir>,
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
    #[inline(never)]
    pub fn new(files: Files, spool_dir: Arc<SpoolDir>, options: &Options) -> io::Result<Session> {
        let spool = files.spool.leak();
        let sealer = SealerWatch::new(SealerCommand::new(options));
        let mode = Mode::of(options);
        let may_turn = (options.pools, options.heap) == (Pools::Auto, HeapMode::Auto);
        Ok(Session {
            output: Output::new(spool, spool_dir.clone(), sealer)
                .ok_or(io::ErrorKind::InvalidInput)?,
            last_tick: AtomicU64::new(0),
            stacks: StackTable::new(options.stacks),
            start_us: files.start_us,
            heap_mode: AtomicU8::new(mode as u8),
            awaits_tensors: AtomicBool::new(may_turn && mode.is_exact()),
            began_light: mode == Mode::Light,
            sampling: Sampling::new(options.sample_interval_bytes(), false),
            schedule: Schedule::new(options),
            pools: options.pools,
            is_exact: options.exact,
            declarations: (0..PoolId::COUNT).map(|_| Published::empty()).collect(),
            spool,
            spool_dir,
            trace_path: files.trace_path,
            pid: sys::process_id(),
        })
    }

    #[inline(always)]
    pub fn heap_mode(&self) -> Mode {
        Mode::from_number(self.heap_mode.load(Relaxed))
    }

    /// The pool that takes the samples of the heap `source`, if that is light.
    pub(super) fn light_pool(&self, source: PoolId) -> Option<PoolId> {
        match self.heap_mode() {
            Mode::Light if self.began_light => Some(source),
            Mode::Light if source == pools::HEAP => Some(pools::LATER_HEAP),
            _ => None,
        }
    }

    /// The time within the trace. Every kind of record asks for it now and then, so this is also
    /// where a lost sealer is noticed.
    pub fn now_us(&self) -> u64 {
        self.replace_dead_sealer();
        sys::monotonic_us().saturating_sub(self.start_us)
    }

    #[inline]
    pub fn replace_dead_sealer(&self) {
        self.output.sealer.replace_if_dead(&self.spool_dir);
    }

    /// Starts a sealer process, unless there is one.
    pub fn ensure_sealer(&self) {
        self.output.sealer.start_if_none(&self.spool_dir);
    }

    #[inline(always)]
    pub fn thread_id(&self, thread: &Entered) -> u32 {
        if thread.session.get() != std::ptr::from_ref(self).addr() {
            self.admit(thread);
        }
        thread.id.get()
    }

    #[cold]
    #[inline(never)]
    fn admit(&self, thread: &Entered) {
        thread.id.set(sys::thread_id());
        thread.session.set(std::ptr::from_ref(self).addr());
        self.stacks.seed(thread);
        countdown::reset(thread);
        sys::thread::ask_for_exit_handler();
    }

    /// Notes the time if the coarse clock has moved. True if it had.
    #[inline(always)]
    pub fn tick(&self) -> bool {
        let tick = self.output.ticker.now();
        let moved = tick != self.last_tick.load(Acquire);
        if moved {
            self.note_tick(tick);
        }
        moved
    }

    #[cold]
    #[inline(never)]
    fn note_tick(&self, tick: u64) {
        // The record goes first, so that no thread's event can slip in under the old time.
        self.control(Control::Tick { time_us: self.now_us() });
        self.last_tick.store(tick, Release);
        self.output.ticker.count_tick();
    }

    /// Writes an allocation or a free of a heap, which takes its time from the last tick.
    /// Returns its stack.
    #[inline(always)]
    pub fn heap_event(&self, thread: &Entered, shape: Shape, address: u64) -> Option<StackId> {
        let id = self.thread_id(thread);
        let stack = self.stack_for(thread, &shape);
        match Slot::compact(&shape, address, id).filter(|_| stack.is_none()) {
            Some(slot) if self.output.write(1, slot, None) => {}
            Some(slot) => self.lose_compact(slot),
            None => self.longer_heap_event(shape, address, id, stack),
        }
        stack
    }

    #[cold]
    #[inline(never)]
    fn lose_compact(&self, slot: Slot) {
        self.output.lose(slot.shape());
    }

    /// For an event that takes more than one slot.
    #[inline(never)]
    fn longer_heap_event(&self, shape: Shape, address: u64, thread: u32, stack: Option<StackId>) {
        let event = || RawEvent { shape, address, thread, stack, ..Default::default() };
        let written = match Slot::compact(&shape, address, thread).zip(stack) {
            Some((slot, stack)) => {
                self.output.write(2, Slot::control(Control::Stack(stack)), Some(slot))
            }
            None => self.output.write_event(&event()),
        };
        if !written {
            self.output.lose(shape);
        }
    }

    /// Writes an event of a declared pool, with its exact time and with the stack that it has.
    pub fn placed_event(&self, thread: &Entered, event: RawEvent) {
        let thread = self.thread_id(thread);
        if !self.output.write_event(&RawEvent { time_us: self.now_us(), thread, ..event }) {
            self.output.lose(event.shape);
        }
    }

    #[inline(always)]
    pub(super) fn stack_for(&self, thread: &Entered, shape: &Shape) -> Option<StackId> {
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
        HeldFree { claim: self.output.ring.claim(count, &self.output), address, thread }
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
                self.output.lose(shape)
            };
        };
        match Slot::compact(&shape, address, thread).filter(|_| happened) {
            Some(slot) => self.output.ring.publish(&claim, slot, None),
            None => self.settle_rarely(
                &claim,
                happened.then_some(RawEvent { shape, address, thread, ..Default::default() }),
            ),
        }
        self.output.ring.pace(claim, &self.output);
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
        self.output.ring.publish(
            claim,
            first,
            Slot::continuations(bytes).chain(std::iter::repeat(void)),
        );
    }

    /// False if the record was dropped.
    #[inline(never)]
    pub fn control(&self, control: Control) -> bool {
        self.output.write(1, Slot::control(control), None)
    }

    /// False if the note was dropped, which is counted.
    #[cold]
    pub fn note(&self, thread: Option<&Entered>, body: Body) -> bool {
        self.write_note(0, thread, body)
    }

    /// False if the fact was dropped, which is counted. With `thread`, it has a time and a thread.
    #[cold]
    pub fn fact(&self, thread: Option<&Entered>, fact: Fact) -> bool {
        sys::preserving_errno(|| {
            let time_us = thread.map(|_| self.now_us());
            let thread = thread.map(|thread| self.thread_id(thread));
            self.output.write_note(&spool::encode_fact(&FactNote { seq: 0, time_us, thread, fact }))
        })
    }

    /// Writes one part of what a pool holds after its last event.
    pub fn checkpoint(&self, part: Checkpoint, continues: bool) {
        self.write_note(continues.into(), None, Body::Checkpoint(Box::new(part)));
    }

    fn write_note(&self, seq: u64, thread: Option<&Entered>, body: Body) -> bool {
        sys::preserving_errno(|| {
            let note = Note {
                seq,
                time_us: thread.map(|_| self.now_us()),
                thread: thread.map(|t| self.thread_id(t)),
                body,
            };
            self.output.write_note(&spool::encode_note(&note))
        })
    }

    /// States how this process is about to end, or takes that back.
    pub fn set_ending(&self, ending: Option<Ending>) {
        self.output.ring.word(word::ENDING).store(ending.map_or(0, spool::encode_ending), Release);
    }

    /// Has the sealer finish the trace although the process goes on.
    pub fn hand_over(&self) {
        self.output.ring.word(word::DETACHED).store(1, Release);
        self.spool_dir.ring_doorbell();
    }
}
