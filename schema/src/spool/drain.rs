//! Reads the ring in order, numbers its events and keeps the totals that their pools do not.

use std::io;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::live_addresses::LiveAddresses;
use super::stage::{STAGED_SLOTS, Stage};
use super::{Control, DropCause, RawEvent, Slot, Source, word};
use crate::chunk::{BatchBuilder, MAX_EVENTS};
use crate::note::{Basis, Gap};
use crate::record::{self, RecordKind};
use crate::{
    Batch, Body, Entries, Error, Event, Fact, FactNote, Flags, Kind, Note, NoteEncoder, PoolId,
    Shape, StackId, Totals, wire,
};

/// Why [`Drain::read`] returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The batch is full: take it, and read on.
    Full,
    /// A writer has taken the next position and not yet written it.
    Unwritten,
    CaughtUp,
}

/// What writers have dropped.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Losses {
    pub events: u64,
    pub notes: u64,
    /// The pools whose allocated total dropped events moved, with the wrapping sum.
    pub bytes: Vec<(PoolId, u64)>,
}

/// All that is needed to go on from a place in the ring. One follows each commit to the trace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub position: u64,
    pub next_seq: u64,
    pub time_us: u64,
    /// Each pool's totals, with the changes that await its next event.
    pub totals: Vec<(PoolId, Totals)>,
    /// The losses that already have their gap.
    pub losses: Losses,
}

impl Progress {
    pub fn append(&self, out: &mut Vec<u8>) {
        record::append(out, RecordKind::PROGRESS, |out| wire::append(out, self));
    }

    pub fn decode(payload: &[u8]) -> Result<Progress, Error> {
        wire::read(payload, "a progress record")
    }
}

#[derive(Default)]
struct PoolState {
    /// Totals that the pool's next event starts from, where they are not its last event's.
    restated: Option<Totals>,
    /// For a pool that was in use before the recording: the blocks that its totals include.
    counted: Option<HashSet<u64>>,
    /// The id after its last event that was not compact, and the id of its last checkpoint.
    quiet_since: Option<u64>,
    checkpoint_seq: Option<u64>,
}

pub struct Drain {
    builder: BatchBuilder,
    notes: Vec<Note>,
    facts: Vec<FactNote>,
    /// Slots and notes of a newer writer that were stepped over.
    unknown: u64,
    position: u64,
    first_seq: u64,
    time_us: u64,
    losses: Losses,
    pools: HashMap<PoolId, PoolState>,
    /// The compact pools, as bits, whose next event may take the fast path.
    plain_pools: u8,
    /// The pool that the malloc hooks fill, if this drain saw it declared.
    heap: Option<(PoolId, LiveAddresses)>,
    stage: Box<Stage>,
    payload: Vec<u8>,
}

impl Drain {
    /// Starts where `progress` left off, or at the start of the ring.
    pub fn new(source: &impl Source, progress: Option<Progress>) -> Drain {
        let progress = progress
            .unwrap_or(Progress { position: source.word(word::SLOTS), ..Default::default() });
        let mut drain = Drain {
            builder: BatchBuilder::default(),
            notes: Vec::new(),
            facts: Vec::new(),
            unknown: 0,
            position: progress.position,
            first_seq: progress.next_seq,
            time_us: progress.time_us,
            losses: progress.losses,
            pools: HashMap::default(),
            plain_pools: 0,
            heap: None,
            stage: Box::default(),
            payload: Vec::new(),
        };
        drain.builder.skip_to(progress.next_seq);
        for (pool, totals) in progress.totals {
            drain.builder.set_totals(pool, totals);
            drain.pools.entry(pool).or_default();
        }
        drain
    }

    /// When going on in a [`Basis::SinceStart`] pool: the addresses of its counted live blocks.
    pub fn count_only(&mut self, pool: PoolId, live: impl Iterator<Item = u64>) {
        self.pools.entry(pool).or_default().counted = Some(live.collect());
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn batch(&self) -> &Batch {
        self.builder.batch()
    }

    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    pub fn facts(&self) -> &[FactNote] {
        &self.facts
    }

    /// Adds the notes and the facts to `encoder`, and the count of any that were not understood.
    pub fn push_notes(&self, encoder: &mut NoteEncoder, out: &mut Vec<u8>) -> io::Result<()> {
        self.notes.iter().try_for_each(|note| encoder.push(note, out))?;
        let unknown = (self.unknown > 0).then(|| {
            FactNote::at(self.builder.next_seq(), Fact::NotUnderstood { count: self.unknown })
        });
        let mismatches = self.heap.iter().flat_map(|(_, live)| live.mismatches());
        mismatches
            .map(|unseen| FactNote::at(self.builder.next_seq(), Fact::Unseen(unseen)))
            .try_for_each(|fact| encoder.push_fact(&fact, out))?;
        self.facts.iter().chain(&unknown).try_for_each(|fact| encoder.push_fact(fact, out))
    }

    pub fn totals(&self, pool: PoolId) -> Totals {
        self.pools.get(&pool).and_then(|state| state.restated).unwrap_or(self.builder.totals(pool))
    }

    pub fn progress(&self) -> Progress {
        let mut totals: Vec<_> = self.pools.keys().map(|&pool| (pool, self.totals(pool))).collect();
        totals.sort_by_key(|(pool, _)| *pool);
        Progress {
            position: self.position,
            next_seq: self.builder.next_seq(),
            time_us: self.time_us,
            totals,
            losses: self.losses.clone(),
        }
    }

    /// Forgets the batch and the notes, once they are safe elsewhere.
    pub fn clear(&mut self) {
        self.builder.clear();
        self.notes.clear();
        self.facts.clear();
        self.unknown = 0;
        self.heap.iter_mut().for_each(|(_, live)| live.clear_mismatches());
        self.stage.forget_codes();
        self.plain_pools = 0;
    }

    /// Adds a note before the next event.
    pub fn note(&mut self, time_us: Option<u64>, body: Body) {
        self.notes.push(Note { seq: self.builder.next_seq(), time_us, thread: None, body });
    }

    /// Adds a fact before the next event.
    pub fn fact(&mut self, time_us: Option<u64>, fact: Fact) {
        self.facts.push(FactNote { time_us, ..FactNote::at(self.builder.next_seq(), fact) });
    }

    /// Reads up to the ring's head. Once the writers are gone (`abandoned`), an unwritten slot is a
    /// call that never returned, and is stepped over.
    pub fn read(&mut self, source: &impl Source, abandoned: bool) -> Stop {
        // Whatever the head says, nothing can be written a whole ring past what is sealed.
        let slots = source.word(word::SLOTS);
        let end = source
            .word(word::HEAD)
            .min(source.word(word::SEALED).max(self.position).saturating_add(slots));
        while self.position < end {
            let Some(slot) = source.slot(self.position) else {
                if !abandoned {
                    return Stop::Unwritten;
                }
                self.position += 1;
                continue;
            };
            if !self.builder.is_full()
                && let Some((slot, stack)) = heap_event(slot, source, self.position)
            {
                self.compact(slot, stack, source, end);
                continue;
            }
            let control = slot.as_control();
            // A late change belongs to the last event, so a full batch still takes it.
            if self.builder.is_full()
                && !matches!(control, Some(Control::Reserved { late: true, .. }))
            {
                return Stop::Full;
            }
            self.position += 1;
            match control {
                Some(control) => self.control(control, source, end),
                None => self.unknown += u64::from(slot.is_control()),
            }
        }
        Stop::CaughtUp
    }

    /// Turns what writers have dropped since the last call into a gap. Call it when caught up.
    pub fn note_losses(&mut self, source: &impl Source, time_us: Option<u64>, cause: Option<&str>) {
        let (events, notes) = (source.word(word::LOST_EVENTS), source.word(word::LOST_NOTES));
        if (events, notes) == (self.losses.events, self.losses.notes) {
            return;
        }
        let moved = (0..=u8::MAX)
            .map(|pool| (PoolId(pool), source.word(word::LOST_BYTES + usize::from(pool))));
        let before =
            std::mem::replace(&mut self.losses, Losses { events, notes, bytes: moved.collect() });
        for (pool, sum) in self.losses.bytes.clone() {
            let accounted =
                before.bytes.iter().find(|entry| entry.0 == pool).map_or(0, |entry| entry.1);
            if sum != accounted {
                let totals = self.totals(pool);
                let allocated_bytes = totals
                    .allocated_bytes
                    .saturating_add_signed(sum.wrapping_sub(accounted) as i64);
                self.restate(pool, Totals { allocated_bytes, ..totals });
            }
        }
        self.losses.bytes.retain(|entry| entry.1 != 0);

        let cause = cause.unwrap_or(if source.word(word::DROPPING) == DropCause::Overrun as u64 {
            "more threads waited for the spool than it has room for"
        } else {
            "the spool stayed full: the sealer was stopped, gone or too slow"
        });
        if let lost @ 1.. = events.saturating_sub(before.events) {
            self.note(time_us, Body::Gap(Gap { events: Some(lost), cause: cause.to_owned() }));
            self.builder.skip_to(self.builder.next_seq().saturating_add(lost).min(u64::MAX / 2));
            if let Some((pool, mut live)) = self.heap.take() {
                live.restart(self.totals(pool).allocated_bytes);
                self.heap = Some((pool, live));
            }
            self.plain_pools = 0;
        }
        if let lost @ 1.. = notes.saturating_sub(before.notes) {
            let text = format!("{lost} marks, phases or other notes were lost ({cause})");
            self.note(time_us, Body::Remark { text });
        }
    }

    /// A record's control slot is written last, so the slots behind it are there, even past `end`.
    fn control(&mut self, control: Control, source: &impl Source, end: u64) {
        match control {
            Control::Void | Control::Stack(_) => {}
            Control::Tick { time_us } => self.advance_clock(time_us),
            Control::Reserved { pool, change, late } => {
                let totals = self.totals(pool);
                let reserved_bytes =
                    totals.reserved_bytes.map(|bytes| bytes.saturating_add_signed(change as i64));
                let totals = Totals { reserved_bytes, ..totals };
                if late && self.pools.get(&pool).is_some_and(|state| state.restated.is_none()) {
                    self.builder.set_totals(pool, totals);
                } else {
                    self.restate(pool, totals);
                }
            }
            Control::Event { bytes } => match self
                .payload(bytes, source, end)
                .and_then(|bytes| wire::read(bytes, "an event in the spool").ok())
            {
                Some(event) => self.event(event),
                None => {
                    let cause = "an event in the spool could not be read".to_owned();
                    self.note(None, Body::Gap(Gap { events: None, cause }));
                }
            },
            Control::Note { bytes } => {
                let mut entries = Entries::default();
                if let Some(bytes) = self.payload(bytes, source, end) {
                    entries.read(bytes);
                }
                self.unknown += entries.unknown + entries.partly_known_pools.len() as u64;
                entries.notes.into_iter().for_each(|note| self.accept(note));
                for fact in entries.facts {
                    let time_us = self.time_of(fact.time_us);
                    self.facts.push(FactNote { seq: self.builder.next_seq(), time_us, ..fact });
                }
            }
        }
    }

    fn payload(&mut self, bytes: usize, source: &impl Source, end: u64) -> Option<&[u8]> {
        let stop = self
            .position
            .checked_add(Slot::continuation_count(bytes))
            .filter(|&stop| stop <= end)?;
        self.payload.clear();
        for position in self.position..stop {
            self.payload.extend(source.slot(position)?.payload());
        }
        self.position = stop;
        Some(&self.payload[..bytes])
    }

    fn accept(&mut self, note: Note) {
        if let Body::Pool(pool) = &note.body
            && !self.pools.contains_key(&pool.id)
        {
            let counted = (pool.basis == Basis::SinceStart).then(HashSet::default);
            self.pools.insert(pool.id, PoolState { counted, ..Default::default() });
            self.builder.set_totals(pool.id, pool.opening);
            // Only the preload library names a heap's allocator, and its blocks are aligned.
            if pool.name == "heap" && pool.basis == Basis::Summed && !pool.allocator.is_empty() {
                let live = &mut self.heap.insert((pool.id, LiveAddresses::default())).1;
                live.restart(pool.opening.allocated_bytes);
            }
        }
        let time_us = self.time_of(note.time_us);
        let mut seq = self.builder.next_seq();
        // What a pool lists has held since its last event, whatever other pools have done since.
        if let Body::Checkpoint(part) = &note.body
            && let Some(state) = self.pools.get_mut(&part.pool)
        {
            let continued = state.checkpoint_seq.filter(|_| note.seq != 0);
            seq = continued.or(state.quiet_since).unwrap_or(self.first_seq);
            state.checkpoint_seq = Some(seq);
        }
        self.notes.push(Note { seq, time_us, ..note });
    }

    /// The time that a note gets, if it came with one.
    fn time_of(&mut self, stated_us: Option<u64>) -> Option<u64> {
        self.advance_clock(stated_us?);
        Some(self.time_us)
    }

    /// Threads read the clock before they take a position, so times can arrive out of order. They
    /// are raised to the latest seen, which keeps time and sequence in one order.
    fn advance_clock(&mut self, time_us: u64) {
        if time_us > self.time_us {
            self.time_us = time_us;
            self.plain_pools = 0;
        }
    }

    fn restate(&mut self, pool: PoolId, totals: Totals) {
        self.pools.entry(pool).or_default().restated = Some(totals);
        self.plain_pools = 0;
    }

    /// Takes `first`, which is at the position or behind its stack, and some of the slots up to `end`
    /// that are as plain and of the same pool.
    fn compact(&mut self, first: Slot, stack: Option<StackId>, source: &impl Source, end: u64) {
        let pool = first.shape().pool;
        if self.plain_pools >> pool.0 & 1 == 1 {
            let (stage, room) = (&mut self.stage, MAX_EVENTS - self.builder.len());
            let before = self.builder.totals(pool).allocated_bytes;
            let slots = source.slots(
                self.position..end.min(self.position.saturating_add(room.min(STAGED_SLOTS) as u64)),
            );
            if let Some(after) = stage.fill(slots, pool, before, live_in(&mut self.heap, pool)) {
                self.position += stage.slots();
                return self.builder.extend_alike(pool, after, |batch| stage.add_to(batch, source));
            }
        }
        self.position += 1 + u64::from(stack.is_some());
        self.compact_slowly(first, stack);
    }

    #[cold]
    fn compact_slowly(&mut self, slot: Slot, stack: Option<StackId>) {
        let (shape, plain_pools) = (slot.shape(), self.plain_pools);
        self.event(RawEvent {
            shape,
            address: slot.address(),
            thread: slot.thread(),
            stack,
            ..Default::default()
        });
        let counts_all = self.pools.get(&shape.pool).is_some_and(|state| state.counted.is_none());
        self.plain_pools = plain_pools | u8::from(counts_all) << shape.pool.0;
    }

    fn event(&mut self, raw: RawEvent) {
        self.advance_clock(raw.time_us);
        self.plain_pools = 0;
        let state = self.pools.entry(raw.shape.pool).or_default();
        state.quiet_since = Some(self.builder.next_seq().saturating_add(1));
        let mut before = state.restated.take().unwrap_or(self.builder.totals(raw.shape.pool));
        let Shape { kind, block_bytes, flags, .. } = raw.shape;
        let mut live = live_in(&mut self.heap, raw.shape.pool);
        if let (Kind::Allocate, Some(live)) = (kind, &mut live) {
            live.allocate(raw.address, block_bytes);
        }
        let was_counted = match (kind, &mut state.counted) {
            _ if raw.allocated_bytes.is_some() => true,
            (Kind::Allocate, Some(counted)) => {
                counted.insert(raw.address);
                true
            }
            (Kind::Free, Some(counted)) if raw.address != 0 => {
                counted.remove(&raw.address) && block_bytes <= before.allocated_bytes
            }
            (Kind::Free, _) => {
                live.is_none_or(|live| live.free(raw.address, block_bytes))
                    && block_bytes <= before.allocated_bytes
            }
            (Kind::FreeCompleted, _) => block_bytes <= before.pending_bytes,
            _ => true,
        };
        // A pool's first segment shows that it reports them, from nothing.
        if kind == Kind::SegmentReserved && state.counted.is_none() {
            before.reserved_bytes.get_or_insert(0);
        }
        let shape = Shape { flags: flags.with(Flags::UNCOUNTED, !was_counted), ..raw.shape };
        let kept = before.after(&shape);
        let kept_reserved = match kind {
            Kind::SegmentReleased => {
                before.reserved_bytes.map(|bytes| bytes.saturating_sub(block_bytes))
            }
            _ => kept.reserved_bytes,
        };
        self.builder.push(&Event {
            shape,
            totals: Totals {
                allocated_bytes: raw.allocated_bytes.unwrap_or(kept.allocated_bytes),
                pending_bytes: kept.pending_bytes,
                reserved_bytes: raw.reserved_bytes.or(kept_reserved),
            },
            address: Some(raw.address),
            time_us: Some(self.time_us),
            thread: Some(raw.thread),
            stream: raw.stream,
            stack: raw.stack,
            private_pool: raw.private_pool,
            device_free_bytes: raw.device_free_bytes,
            source_id: raw.source_id,
            ..Default::default()
        });
    }
}

fn live_in(heap: &mut Option<(PoolId, LiveAddresses)>, pool: PoolId) -> Option<&mut LiveAddresses> {
    heap.as_mut().filter(|(own, _)| *own == pool).map(|(_, live)| live)
}

/// The compact event that begins with `slot`, and its stack. A record's first slot is written last,
/// so the one behind a stack is there.
#[inline(always)]
fn heap_event(slot: Slot, source: &impl Source, position: u64) -> Option<(Slot, Option<StackId>)> {
    if slot.is_compact() {
        return Some((slot, None));
    }
    let stack = slot.as_stack()?;
    Some((source.slot(position.checked_add(1)?).filter(Slot::is_compact)?, Some(stack)))
}
