//! Turns events and notes into the records of a trace.

use std::io::{self, Write};

use crate::chunk::{BatchBuilder, ChunkEncoder, inflate};
use crate::record::{self, MAX_PAYLOAD_BYTES, RecordKind};
use crate::{Body, Entries, Error, Event, FactNote, Note, Summary, wire};

/// Notes gather into records of about this size.
const NOTES_RECORD_BYTES: usize = 1 << 20;
/// Below this, a zstd frame's own header eats what compression saves.
const PACK_FROM_BYTES: usize = 128;

/// Gathers notes and facts into records.
#[derive(Default)]
pub struct NoteEncoder {
    framed: Vec<u8>,
}

impl NoteEncoder {
    /// Adds a note, and appends a record to `out` once enough have gathered.
    pub fn push(&mut self, note: &Note, out: &mut Vec<u8>) -> io::Result<()> {
        self.push_entry(note, out)
    }

    /// The same for a fact.
    pub fn push_fact(&mut self, fact: &FactNote, out: &mut Vec<u8>) -> io::Result<()> {
        self.push_entry(fact, out)
    }

    fn push_entry(&mut self, note: &impl serde::Serialize, out: &mut Vec<u8>) -> io::Result<()> {
        let before = self.framed.len();
        wire::append_framed(&mut self.framed, note);
        let (bytes, limit) = ((self.framed.len() - before) as u64, MAX_PAYLOAD_BYTES as u64 / 2);
        if bytes > limit {
            self.framed.truncate(before);
            return Err(io::Error::other(Error::TooLarge { what: "a note", bytes, limit }));
        }
        if self.framed.len() >= NOTES_RECORD_BYTES { self.flush(out) } else { Ok(()) }
    }

    /// Appends the gathered notes to `out`, if there are any.
    pub fn flush(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        if self.framed.len() >= PACK_FROM_BYTES {
            let packed = zstd::bulk::compress(&self.framed, 1)?;
            record::append(out, RecordKind::PACKED_NOTES, |out| out.extend(packed));
        } else if !self.framed.is_empty() {
            record::append(out, RecordKind::NOTES, |out| out.extend(&self.framed));
        }
        self.framed.clear();
        Ok(())
    }
}

/// The notes of a [`RecordKind::NOTES`] or [`RecordKind::PACKED_NOTES`] record. Notes of kinds that
/// this build does not know are stepped over.
pub fn decode_notes(kind: RecordKind, payload: &[u8]) -> Result<Vec<Note>, Error> {
    decode_entries(kind, payload).map(|entries| entries.notes)
}

/// The same with the record's facts, and with a count of what was stepped over.
pub fn decode_entries(kind: RecordKind, payload: &[u8]) -> Result<Entries, Error> {
    let mut inflated = Vec::new();
    let mut rest = payload;
    if kind == RecordKind::PACKED_NOTES {
        inflate(&mut zstd::zstd_safe::DCtx::create(), payload, MAX_PAYLOAD_BYTES, &mut inflated)?;
        rest = &inflated;
    }
    let mut entries = Entries::default();
    while !rest.is_empty() {
        entries.read(wire::take_framed(&mut rest, "a note")?);
    }
    Ok(entries)
}

/// Writes a whole trace, in one pass and bounded memory. This is how importers make one.
///
/// Events must come in rising order of `seq`, each with its totals. Declare a pool, with a
/// [`Body::Pool`] note, before its first event; other notes may come in any order.
pub struct TraceWriter<W: Write> {
    out: W,
    records: Vec<u8>,
    builder: BatchBuilder,
    chunks: ChunkEncoder,
    notes: NoteEncoder,
    chunk_events: usize,
    has_events: [bool; crate::PoolId::COUNT],
}

impl<W: Write> TraceWriter<W> {
    pub fn new(out: W) -> TraceWriter<W> {
        let mut records = Vec::new();
        record::append_file_header(&mut records);
        TraceWriter {
            out,
            records,
            builder: BatchBuilder::default(),
            chunks: ChunkEncoder::default(),
            notes: NoteEncoder::default(),
            chunk_events: crate::chunk::MAX_EVENTS,
            has_events: [false; crate::PoolId::COUNT],
        }
    }

    /// Ends each chunk after at most this many events.
    #[must_use]
    pub fn with_chunk_events(mut self, events: usize) -> TraceWriter<W> {
        self.chunk_events = events.clamp(1, crate::chunk::MAX_EVENTS);
        self
    }

    /// The lowest sequence id that the next event may have.
    pub fn next_seq(&self) -> u64 {
        self.builder.next_seq()
    }

    pub fn event(&mut self, event: &Event) -> io::Result<()> {
        if event.seq < self.next_seq() || event.seq == u64::MAX {
            return Err(io::Error::other(Error::Malformed { what: "the order of events" }));
        }
        if self.builder.len() >= self.chunk_events {
            self.flush()?;
        }
        self.has_events[event.shape.pool.index()] = true;
        self.builder.skip_to(event.seq);
        self.builder.push(event);
        Ok(())
    }

    pub fn note(&mut self, note: &Note) -> io::Result<()> {
        if let Body::Pool(pool) = &note.body
            && !self.has_events[pool.id.index()]
        {
            self.builder.set_totals(pool.id, pool.opening);
        }
        self.notes.push(note, &mut self.records)?;
        self.write_records()
    }

    pub fn fact(&mut self, fact: &FactNote) -> io::Result<()> {
        self.notes.push_fact(fact, &mut self.records)?;
        self.write_records()
    }

    /// Writes the summary of a stretch whose events are gone.
    pub fn outline(&mut self, summary: &Summary) -> io::Result<()> {
        self.flush()?;
        summary.append_outline(&mut self.records);
        for pool in &summary.pools {
            self.has_events[pool.pool.index()] = true;
            self.builder.set_totals(pool.pool, pool.closing);
        }
        self.builder.skip_to(summary.end_seq);
        self.write_records()
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        record::append(&mut self.records, RecordKind::END, |_| ());
        self.write_records()?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.notes.flush(&mut self.records)?;
        self.chunks.append(self.builder.batch(), &mut self.records)?;
        self.builder.clear();
        self.write_records()
    }

    fn write_records(&mut self) -> io::Result<()> {
        self.out.write_all(&self.records)?;
        self.records.clear();
        Ok(())
    }
}
