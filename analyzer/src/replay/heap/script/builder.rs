//! Turns events into the script's operations, one by one.

use std::fs::File;
use std::io::{self, Write};

use foldhash::HashMap;
use poolscope_schema::fact::HeapUse;
use poolscope_schema::{Batch, Fact, Flags, Kind, PoolId, Shape};

use super::seats::Seats;
use super::slots::SlotMap;
use super::touches::Touches;
use super::{Counts, Mark, Script, order, scratch_error};
use crate::analysis::process::heap::{HeapSurvey, LARGE_BYTES, Level};
use crate::analysis::process::peak_rss;
use crate::analysis::state::{PoolState, sum};
use crate::replay::heap::op::{Call, MAX_SLOTS, Op};
use crate::trace::{At, Trace};
use crate::{Error, Result};

/// How many times the player reports at even intervals, besides at each census.
const EVEN_MARKS: u64 = 400;
/// A stretch of operations that may be put in another order ends at either of these.
const STRETCH_OPS: usize = 4096;
const STRETCH_BYTES: u64 = 256 << 10;
const WRITTEN_AT_BYTES: usize = 1 << 20;
/// In a value of [`Builder::slots`]: the block is large.
const IS_LARGE: u32 = 1 << 31;

/// Something other than an event that the script has a place for.
pub enum Stop<'a> {
    Use(At, HeapUse),
    Level(&'a Level),
}

impl Stop<'_> {
    pub fn time_us(&self) -> Option<u64> {
        match self {
            Stop::Use(at, _) => at.time_us,
            Stop::Level(level) => Some(level.time_us),
        }
    }
}

pub struct Builder<'a> {
    pool: PoolId,
    levels: &'a [Level],
    peak_rss_bytes: u64,
    /// The alignments that the program asked for, as bits.
    alignments: u64,
    /// By size, the bits that were set in any address of an aligned block.
    address_bits: HashMap<u64, u64>,
    touches: Touches<'a>,
    /// By address.
    slots: SlotMap,
    vacant: Vec<u32>,
    /// Slots that become vacant when the stretch ends.
    leaving: Vec<u32>,
    seats: Seats,
    /// The seat of the latest event, and that of the latest operation written.
    seat: u32,
    written_seat: u32,
    stretch: Vec<(u32, Op)>,
    stretch_bytes: u64,
    time_us: u64,
    /// The time between even marks, that of the next, and that of the end.
    mark_step_us: u64,
    next_mark_us: u64,
    end_us: u64,
    bytes: Vec<u8>,
    failure: Option<io::Error>,
    script: Script,
}

impl<'a> Builder<'a> {
    pub fn new(trace: &Trace, pool: PoolId, survey: &'a HeapSurvey, file: File) -> Builder<'a> {
        let times =
            trace.pieces().iter().filter(|own| !own.is_outline).filter_map(|own| own.time_us);
        let (start_us, last_us) =
            times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let end_us = survey.levels.last().map_or(0, |level| level.time_us).max(last_us);
        let alignment = |(_, fact): &(At, Fact)| match fact {
            Fact::HeapUse(HeapUse::Alignment { bytes }) if bytes.is_power_of_two() => *bytes,
            _ => 0,
        };
        let highest = survey.levels.iter().max_by_key(|level| level.rss_bytes());
        let recorder_bytes = highest.map_or(0, |level| level.recorder_bytes);
        let mut builder = Builder {
            pool,
            levels: &survey.levels,
            peak_rss_bytes: peak_rss(trace)
                .map_or(u64::MAX, |own| own.bytes.saturating_sub(recorder_bytes)),
            alignments: trace.meta().facts.iter().map(alignment).fold(0, |all, own| all | own),
            address_bits: HashMap::default(),
            touches: Touches::new(survey),
            slots: SlotMap::default(),
            vacant: Vec::new(),
            leaving: Vec::new(),
            seats: Seats::new(trace.meta().process.pid),
            seat: 0,
            written_seat: 0,
            stretch: Vec::new(),
            stretch_bytes: 0,
            time_us: start_us,
            mark_step_us: end_us.saturating_sub(start_us) / EVEN_MARKS + 1,
            next_mark_us: start_us.saturating_add(1),
            end_us,
            bytes: Vec::new(),
            failure: None,
            script: Script { file, marks: Vec::new(), counts: Counts::default() },
        };
        builder.set_ceiling();
        builder.alone(Op::Time { time_us: start_us });
        builder
    }

    /// Allocates the blocks that were live where the events begin.
    pub fn open(&mut self, trace: &Trace, begins: u64) -> Result<()> {
        if begins == 0 {
            let pool = trace.meta().pool(self.pool);
            self.script.counts.unknown_bytes = pool.map_or(0, |pool| pool.opening.allocated_bytes);
            return Ok(());
        }
        let mut state = PoolState::at(trace, self.pool, begins)?;
        self.script.counts.unknown_bytes = sum([state.unlisted_bytes, state.summed_bytes()]);
        self.script.counts.relaid_bytes = sum(state.blocks.iter().map(|block| block.block_bytes));
        // The program's settings come before its blocks.
        for (_, fact) in trace.meta().facts.iter().filter(|(at, _)| at.seq < begins) {
            if let Fact::HeapUse(HeapUse::Tune { parameter, value }) = *fact {
                self.alone(Op::Tune { parameter, value });
            }
        }
        state.blocks.sort_by_key(|block| block.seq);
        for block in &state.blocks {
            let shape = Shape::new(self.pool, Kind::Allocate, block.block_bytes);
            self.seat = self.seat_of(block.thread);
            let shape = Shape { size_bytes: block.size_bytes, ..shape };
            self.allocate(&shape, block.address, block.seq.unwrap_or(0));
        }
        self.script.counts.allocations = 0;
        self.check()
    }

    pub fn events(&mut self, batch: &Batch, indexes: std::ops::Range<usize>) {
        for (indexes, time_us) in batch.time_us.spans(indexes) {
            self.advance(time_us.unwrap_or(0));
            for (indexes, thread) in batch.thread.spans(indexes) {
                let mut is_seated = false;
                for index in indexes {
                    let shape = batch.shape(index);
                    let address = batch.addresses().get(index).copied().unwrap_or(0);
                    if shape.pool != self.pool || shape.kind > Kind::Free || address == 0 {
                        continue;
                    }
                    if !std::mem::replace(&mut is_seated, true) {
                        self.seat = self.seat_of(thread.map(|id| id as u32));
                    }
                    self.script.counts.events += 1;
                    match shape.kind {
                        Kind::Free => self.free(shape, address),
                        // Only large blocks are known by their event.
                        _ if shape.block_bytes < LARGE_BYTES => self.allocate(shape, address, 0),
                        _ => self.allocate(shape, address, batch.seq(index)),
                    }
                }
            }
        }
    }

    #[inline]
    fn allocate(&mut self, shape: &Shape, address: u64, seq: u64) {
        let resized = match shape.flags.has(Flags::REALLOC) {
            true => self.seats.resizing[self.seat as usize].take(),
            false => None,
        };
        let call = match resized {
            Some(_) => Call::Realloc,
            None if shape.flags.has(Flags::ZEROED) => Call::Calloc,
            None if shape.flags.has(Flags::ALIGNED) => self.aligned(shape.size_bytes, address),
            None => Call::Malloc,
        };
        let slot = resized.map(|held| held & !IS_LARGE).or_else(|| self.vacant.pop());
        let slot = slot.unwrap_or_else(|| {
            self.script.counts.slots += 1;
            (self.script.counts.slots - 1).min(MAX_SLOTS - 1)
        });
        let is_large = shape.block_bytes >= LARGE_BYTES;
        // Only a trace that lacks a free has the address twice.
        if let Some(held) = self.slots.insert(address, slot | if is_large { IS_LARGE } else { 0 }) {
            self.release(held);
        }
        // A `realloc` to no bytes would free the block.
        let bytes = shape.size_bytes.min(shape.block_bytes).max(resized.is_some().into());
        self.script.counts.allocations += 1;
        self.stretch_bytes = self.stretch_bytes.saturating_add(bytes);
        self.stretch.push((self.seat, Op::Ask { call, slot, bytes, touches: !is_large }));
        if is_large {
            self.touches.asked(slot, seq, bytes, shape.block_bytes);
            self.take_touches();
        } else {
            if resized.is_some_and(|held| held & IS_LARGE != 0) {
                self.touches.freed(slot);
            }
            self.touches.count(shape.block_bytes);
        }
        if self.stretch.len() >= STRETCH_OPS || self.stretch_bytes >= STRETCH_BYTES {
            self.end_stretch();
        }
    }

    /// The largest alignment that the program asked for, and that every block of this size has had.
    fn aligned(&mut self, bytes: u64, address: u64) -> Call {
        let bits = self.address_bits.entry(bytes).or_default();
        *bits |= address;
        let possible = self.alignments & (*bits ^ (*bits - 1));
        let power = possible.checked_ilog2().unwrap_or(bits.trailing_zeros().min(6));
        Call::Aligned(power.clamp(4, 30) as u8)
    }

    #[inline]
    fn free(&mut self, shape: &Shape, address: u64) {
        let Some(held) = self.slots.remove(address) else { return };
        if held & IS_LARGE == 0 {
            self.touches.count(shape.block_bytes.wrapping_neg());
        }
        let is_resizing = shape.flags.has(Flags::REALLOC);
        // A resize that no allocation followed was one to no bytes.
        let resizing = &mut self.seats.resizing[self.seat as usize];
        if let Some(earlier) = std::mem::replace(resizing, is_resizing.then_some(held)) {
            self.release(earlier);
        }
        if !is_resizing {
            self.release(held);
        }
        if self.stretch.len() >= STRETCH_OPS {
            self.end_stretch();
        }
    }

    #[inline]
    fn release(&mut self, held: u32) {
        let slot = held & !IS_LARGE;
        if held & IS_LARGE != 0 {
            self.touches.freed(slot);
        }
        self.stretch.push((self.seat, Op::Free { slot }));
        self.leaving.push(slot);
    }

    fn take_touches(&mut self) {
        let seat = self.seat;
        self.stretch.extend(self.touches.ops.drain(..).map(|op| (seat, op)));
    }

    fn seat_of(&mut self, thread: Option<u32>) -> u32 {
        thread.map_or(0, |thread| self.seats.take(thread, self.time_us))
    }

    pub fn stop(&mut self, stop: Stop) {
        self.advance(stop.time_us().unwrap_or(0).min(self.end_us));
        match stop {
            Stop::Level(level) => {
                self.touches.reach(level);
                self.take_touches();
                self.mark(Some(level));
                self.set_ceiling();
                self.touches.pass(level);
                self.take_touches();
            }
            Stop::Use(at, HeapUse::Trim { pad_bytes }) => {
                self.seat = self.seat_of(at.thread);
                self.alone(Op::Trim { pad_bytes });
            }
            Stop::Use(_, HeapUse::Tune { parameter, value }) => {
                self.alone(Op::Tune { parameter, value })
            }
            Stop::Use(At { thread: Some(thread), .. }, HeapUse::ThreadEnd) => {
                self.end_thread(thread)
            }
            Stop::Use(..) => {}
        }
    }

    fn end_thread(&mut self, thread: u32) {
        let Some(seat) = self.seats.vacate(thread, self.time_us) else { return };
        if let Some(held) = self.seats.resizing[seat as usize].take() {
            self.seat = seat;
            self.release(held);
        }
        self.seat = 0;
        self.alone(Op::End { seat });
    }

    /// Moves the clock, by way of the even marks before `time_us`.
    fn advance(&mut self, time_us: u64) {
        if time_us <= self.time_us {
            return;
        }
        while self.next_mark_us <= time_us && self.script.marks.len() < 1 << 20 {
            self.time_us = self.next_mark_us;
            self.alone(Op::Time { time_us: self.time_us });
            self.mark(None);
            let Some(next_us) = self.next_mark_us.checked_add(self.mark_step_us) else { break };
            self.next_mark_us = next_us;
        }
        self.time_us = time_us;
        self.alone(Op::Time { time_us });
    }

    /// The levels on either side of the present.
    fn neighbours(&self) -> Option<(&Level, &Level)> {
        let later = self.levels.partition_point(|level| level.time_us <= self.time_us);
        let after = self.levels.get(later).or(self.levels.last())?;
        Some((&self.levels[later.saturating_sub(1)], after))
    }

    fn set_ceiling(&mut self) {
        let least =
            |(before, after): (&Level, &Level)| before.outside_bytes.min(after.outside_bytes);
        let outside_bytes = self.neighbours().map_or(0, least);
        self.touches.ceiling_bytes = self.peak_rss_bytes.saturating_sub(outside_bytes);
    }

    fn mark(&mut self, level: Option<&Level>) {
        self.alone(Op::Mark);
        let between = |(before, after): (&Level, &Level)| {
            let whole_us = after.time_us.saturating_sub(before.time_us).max(1);
            let share =
                (self.time_us.saturating_sub(before.time_us) as f64 / whole_us as f64).min(1.0);
            (before.outside_bytes as f64 * (1.0 - share) + after.outside_bytes as f64 * share)
                as u64
        };
        let outside_bytes = level.map(|own| own.outside_bytes).or(self.neighbours().map(between));
        self.script.marks.push(Mark {
            time_us: self.time_us,
            events: self.script.counts.events,
            outside_bytes: sum([outside_bytes.unwrap_or(0), self.script.counts.unknown_bytes]),
            recorded_bytes: level.map(Level::rss_bytes),
        });
    }

    /// Writes an operation that nothing may be moved across.
    fn alone(&mut self, op: Op) {
        self.end_stretch();
        // The clock and the marks belong to no thread, and are not worth a change of thread.
        let is_anyones = matches!(op, Op::Time { .. } | Op::Mark);
        self.write(if is_anyones { self.written_seat } else { self.seat }, op);
    }

    fn end_stretch(&mut self) {
        let mut stretch = std::mem::take(&mut self.stretch);
        order::gather(&mut stretch);
        stretch.drain(..).for_each(|(seat, op)| self.write(seat, op));
        (self.stretch, self.stretch_bytes) = (stretch, 0);
        self.vacant.append(&mut self.leaving);
        if self.bytes.len() >= WRITTEN_AT_BYTES {
            self.flush();
        }
    }

    #[inline]
    fn write(&mut self, seat: u32, op: Op) {
        if std::mem::replace(&mut self.written_seat, seat) != seat {
            Op::Switch { seat }.encode(&mut self.bytes);
        }
        op.encode(&mut self.bytes);
    }

    fn flush(&mut self) {
        if self.failure.is_none() {
            self.failure = self.script.file.write_all(&self.bytes).err();
        }
        self.bytes.clear();
    }

    pub fn check(&mut self) -> Result<()> {
        if self.script.counts.slots >= MAX_SLOTS {
            let message = format!("more than {MAX_SLOTS} blocks are live at once");
            return Err(Error::usage(message, "record a smaller run of the same job"));
        }
        self.failure.take().map_or(Ok(()), |cause| Err(scratch_error(cause)))
    }

    pub fn finish(mut self) -> Result<Script> {
        self.advance(self.end_us);
        self.end_stretch();
        // The main thread has the last word.
        self.write(0, Op::Time { time_us: self.time_us });
        self.mark(None);
        self.flush();
        self.check()?;
        let counts = &mut self.script.counts;
        counts.seats = self.seats.resizing.len() as u32;
        (counts.threads, counts.is_crowded) = (self.seats.threads, self.seats.is_crowded);
        (counts.touched_bytes, counts.fitted_bytes) =
            (self.touches.peak_bytes, self.touches.fitted_bytes);
        Ok(self.script)
    }
}
