//! A Perfetto trace: for each of ours a process, with counters, phases, marks and failures.

mod counters;
mod notes;
mod packet;

use std::io::{self, Write};

use foldhash::HashSet;
use prost::Message;

use self::packet::{Annotation, Counter, Envelope, Packet, Process, Track, TrackEvent};
use super::signed;
use crate::scan::{Filter, Progress};
use crate::trace::{At, Trace};
use crate::units;

/// Linux gives out no pid from here up, so these can stand in for unknown or repeated ones.
const FIRST_SPARE_PID: i32 = 1 << 22;

pub struct Writer<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    tracks: u64,
    pids: HashSet<i32>,
    /// Traces share the wall clock's time axis, where they know their start.
    aligned: bool,
}

impl<'a> Writer<'a> {
    /// Unless `aligned`, every trace begins at time zero.
    pub fn new(out: &'a mut dyn Write, aligned: bool) -> Writer<'a> {
        Writer { out, buffer: Vec::new(), tracks: 0, pids: HashSet::default(), aligned }
    }

    /// Writes one trace, with about `most_points` in each counter at most. Returns remarks.
    pub fn add(
        &mut self,
        trace: &Trace,
        filter: &Filter,
        most_points: u64,
        progress: &Progress,
    ) -> io::Result<Vec<String>> {
        let own = &trace.meta().process;
        let spare = FIRST_SPARE_PID.saturating_add(self.pids.len() as i32);
        let pid = own.pid.map(|pid| pid as i32).filter(|pid| (1..FIRST_SPARE_PID).contains(pid));
        let pid = pid.filter(|pid| !self.pids.contains(pid)).unwrap_or(spare);
        self.pids.insert(pid);
        let file = crate::render::text::file_name(trace.path());
        let name = own.rank.map_or(file.to_string(), |rank| format!("rank {rank}: {file}"));
        let process = Some(Process { pid, command: own.command.clone(), name });
        let parent = self.track(Track { process, ..Default::default() })?;

        let is_timed = trace.pieces().is_empty() || trace.has(poolscope_schema::Columns::TIME);
        let origin_us = own.start_unix_us.filter(|_| self.aligned && is_timed).unwrap_or(0);
        let mut timeline = Timeline { writer: self, trace, parent, origin_us, is_timed };
        let stride = counters::write(&mut timeline, filter, most_points, progress)?;
        notes::write(&mut timeline, filter)?;

        let mut remarks = Vec::new();
        if !is_timed {
            remarks.push("it has no times, so each event is shown as one microsecond".to_owned());
        }
        if stride > 1 {
            remarks.push(format!(
                "counters keep the highest, lowest and last value of every {} events; \
                 --max-points keeps more",
                units::count(stride)
            ));
        }
        Ok(remarks)
    }

    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.buffer.clear();
        Envelope { packet: Some(Packet { sequence: 1, ..packet }) }.encode(&mut self.buffer)?;
        self.out.write_all(&self.buffer)
    }

    fn track(&mut self, track: Track) -> io::Result<u64> {
        self.tracks += 1;
        self.packet(Packet {
            track: Some(Track { id: self.tracks, ..track }),
            ..Default::default()
        })?;
        Ok(self.tracks)
    }
}

/// The tracks and the clock of one trace.
struct Timeline<'a, 'out> {
    writer: &'a mut Writer<'out>,
    trace: &'a Trace,
    parent: u64,
    origin_us: u64,
    /// Otherwise sequence ids stand for microseconds.
    is_timed: bool,
}

/// A track that is declared when it gets its first event.
struct Lane {
    track: Result<u64, Track>,
    /// Each event is put after the one before, so that those of one tick keep their order.
    next_ns: u64,
}

impl Lane {
    fn new(name: impl Into<String>) -> Lane {
        Lane { track: Err(Track { name: Some(name.into()), ..Default::default() }), next_ns: 0 }
    }

    fn counter(name: impl Into<String>, scale: Option<String>) -> Lane {
        let counter = Some(Counter { unit: packet::UNIT_SIZE_BYTES, scale });
        Lane {
            track: Err(Track { name: Some(name.into()), counter, ..Default::default() }),
            next_ns: 0,
        }
    }
}

impl Timeline<'_, '_> {
    /// A note without a time takes one from the events around it.
    fn time_us(&self, at: &At) -> u64 {
        if !self.is_timed {
            return at.seq;
        }
        at.time_us.unwrap_or_else(|| {
            let pieces = self.trace.pieces();
            let begun = &pieces[..pieces.partition_point(|piece| piece.seqs.start <= at.seq)];
            let Some(piece) = begun.last().or(pieces.first()) else { return 0 };
            let ((from, to), ids) = (piece.time_us.unwrap_or_default(), &piece.seqs);
            let share = at.seq.saturating_sub(ids.start) as f64 / (ids.end - ids.start) as f64;
            from.saturating_add(((to - from) as f64 * share.min(1.0)) as u64)
        })
    }

    fn emit(&mut self, lane: &mut Lane, time_us: u64, event: TrackEvent) -> io::Result<()> {
        let track = match &mut lane.track {
            Ok(id) => *id,
            Err(new) => {
                self.writer.track(Track { parent: Some(self.parent), ..std::mem::take(new) })?
            }
        };
        let time_ns = self.origin_us.saturating_add(time_us).saturating_mul(1000);
        let time_ns = time_ns.min(1 << 62).max(lane.next_ns);
        *lane = Lane { track: Ok(track), next_ns: time_ns + 1 };
        let event = Some(TrackEvent { track, ..event });
        self.writer.packet(Packet { timestamp_ns: Some(time_ns), event, ..Default::default() })
    }

    fn count(&mut self, lane: &mut Lane, time_us: u64, bytes: u64) -> io::Result<()> {
        let counter_value = Some(signed(bytes));
        self.emit(
            lane,
            time_us,
            TrackEvent { kind: packet::COUNTER, counter_value, ..Default::default() },
        )
    }
}

/// A named event with those of `numbers` that are known.
fn named(kind: i32, name: impl Into<String>, numbers: &[(&str, Option<u64>)]) -> TrackEvent {
    let known = numbers.iter().filter(|number| number.1.is_some());
    let annotations =
        known.map(|&(name, number)| Annotation { name: name.into(), number, text: None });
    TrackEvent {
        kind,
        name: Some(name.into()),
        annotations: annotations.collect(),
        ..Default::default()
    }
}
