//! A trace, mapped and checked: the one shape that every analysis reads.
//!
//! Opening verifies every checksum and decodes the notes, but no events. Events are reached through
//! [`Piece`]s, which decode independently. Damage never fails a read: the damaged part is left out
//! and listed in [`Trace::damage`].

mod bus_error;
mod derived;
mod expansion;
mod format_1;
mod last_step;
mod load;
mod meta;
mod spool;
mod stepped_over;
mod storage;
mod tail;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use poolscope_schema::chunk::{ChunkDecoder, PoolSummary};
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::CheckpointReason;
use poolscope_schema::record::RecordKind;
use poolscope_schema::{
    Batch, Body, Columns, Entries, Event, Fact, FactNote, Note, PoolId, Summary, decode_entries,
};

pub use meta::{At, Meta, ReportedError, Span, Ulimit};
pub use stepped_over::SteppedOver;
use storage::Storage;
pub use tail::Tail;

use crate::error::CHANGED;
use crate::{Error, Result};

pub struct Trace {
    path: PathBuf,
    storage: Storage,
    pieces: Vec<Piece>,
    note_records: Vec<NoteRecord>,
    checkpoints: Vec<CheckpointRef>,
    bulky_facts: Vec<FactRef>,
    whole: Option<Summary>,
    meta: Meta,
    state: State,
    damage: Mutex<Vec<Damage>>,
    derived: derived::Derived,
    stepped_over: SteppedOver,
    /// Where [`Trace::read_further`] goes on, if the trace may still grow.
    verified: Option<load::Found>,
}

/// How far the trace's writer got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Finished,
    /// The process is still running. Its latest events were read from its spool.
    Running,
    /// The process is gone and nobody finished the trace. Its last events were read from its
    /// spool, so none is missing.
    Abandoned,
    /// The trace has no end and no spool, so its tail is missing. This is also listed as damage.
    CutShort,
}

/// A stretch of consecutive events: a chunk, or an outline.
#[derive(Debug, Clone)]
pub struct Piece {
    pub seqs: Range<u64>,
    pub events: u64,
    /// The earliest and the latest time, if every event has one.
    pub time_us: Option<(u64, u64)>,
    pub columns: Columns,
    /// A budget took the events and left only the summary.
    pub is_outline: bool,
    payload: Range<usize>,
}

/// A part of the trace that could not be read.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// Where in the file.
    pub bytes: Range<u64>,
    /// The ids that are missing here: `None` if none are, and ending at `u64::MAX` for a lost tail.
    pub seqs: Option<Range<u64>>,
    pub cause: String,
}

impl std::fmt::Display for Damage {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.seqs {
            Some(seqs) if seqs.end == u64::MAX => {
                write!(f, "anything from event {} on is missing", seqs.start)
            }
            Some(seqs) => write!(f, "events {} to {} are missing", seqs.start, seqs.end - 1),
            None => write!(f, "marks, phases or other notes may be missing"),
        }?;
        write!(f, " (at byte {}: {})", self.bytes.start, self.cause)
    }
}

/// A stored state of one pool, which [`Trace::checkpoint`] loads.
#[derive(Debug, Clone)]
pub struct CheckpointRef {
    pub pool: PoolId,
    pub reason: CheckpointReason,
    /// The state holds just before the event with this id.
    pub seq: u64,
    records: Vec<NoteRecord>,
}

/// A fact that stays in the file until [`Trace::fact`] loads it.
#[derive(Debug, Clone)]
pub struct FactRef {
    pub at: At,
    record: NoteRecord,
    index: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct NoteRecord {
    kind: RecordKind,
    payload: Range<usize>,
}

impl Trace {
    /// Maps a trace file, and reads what its spool still holds.
    pub fn open(path: &Path) -> Result<Trace> {
        Trace::open_after(path, None)
    }

    /// The same file as it is now. The records that were verified before are not verified again,
    /// unless a budget has rewritten the file since. Only the notes are decoded anew.
    pub fn read_further(&self) -> Result<Trace> {
        Trace::open_after(&self.path, self.verified.as_ref())
    }

    fn open_after(path: &Path, verified: Option<&load::Found>) -> Result<Trace> {
        // The spool comes first. Whatever the sealer takes from it meanwhile is then in the file.
        let spool = spool::find(path);
        let storage = File::open(path).and_then(|file| Storage::map(&file));
        load::load(path, storage.map_err(|cause| Error::read(path, cause))?, spool, verified)
    }

    /// Maps an open trace file, such as an importer's temporary one. Messages call it `name`.
    pub fn from_file(name: &Path, file: &File) -> Result<Trace> {
        load::load(name, Storage::map(file).map_err(|cause| Error::read(name, cause))?, None, None)
    }

    pub fn from_bytes(name: &Path, bytes: Vec<u8>) -> Result<Trace> {
        load::load(name, Storage::own(bytes), None, None)
    }

    /// The input's name, as the user gave it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// The trace's one value of this type, which the first call makes.
    pub fn derived<T: Send + Sync + 'static>(&self, make: impl FnOnce() -> T) -> std::sync::Arc<T> {
        self.derived.get_or_make(make)
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// In sequence order, without overlap.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The summary of all pieces together; `None` if there are no events.
    pub fn whole(&self) -> Option<&Summary> {
        self.whole.as_ref()
    }

    /// One pool's part of [`Trace::whole`].
    pub fn pool_summary(&self, pool: PoolId) -> Option<&PoolSummary> {
        self.whole()?.pool(pool)
    }

    /// True if some event has a value in each of `columns`.
    pub fn has(&self, columns: Columns) -> bool {
        self.whole().is_some_and(|whole| whole.columns.contains(columns))
    }

    /// One past the last event's id.
    pub fn end_seq(&self) -> u64 {
        self.whole().map_or(0, |whole| whole.end_seq)
    }

    /// As [`Trace::end_seq`], without the events that were read from a spool.
    pub fn sealed_end_seq(&self) -> u64 {
        self.verified.as_ref().map_or(self.end_seq(), load::Found::next_seq)
    }

    /// Where single events begin, if a budget took the earlier ones.
    pub fn detail_begins(&self) -> Option<u64> {
        self.pieces.iter().rfind(|piece| piece.is_outline).map(|piece| piece.seqs.end)
    }

    /// What was found damaged, on opening and while decoding since.
    pub fn damage(&self) -> Vec<Damage> {
        let mut damage = self.damage.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if self.storage.has_changed() {
            let (bytes, cause) = (0..self.storage.len() as u64, CHANGED.to_owned());
            damage = vec![Damage { bytes, seqs: Some(0..u64::MAX), cause }];
        }
        damage
    }

    /// What a newer poolscope wrote here, and this build does not know.
    pub fn stepped_over(&self) -> &SteppedOver {
        &self.stepped_over
    }

    /// Fails if the file is no longer the one that was opened, so that nothing read from it holds.
    pub fn check_unchanged(&self) -> Result<()> {
        if self.storage.has_changed() {
            Err(Error::Changed { path: self.path.clone() })
        } else {
            Ok(())
        }
    }

    pub fn summary(&self, piece: &Piece) -> Summary {
        // Opening decoded the same bytes.
        self.storage.with(piece.payload.clone(), Summary::decode).unwrap_or_default()
    }

    /// Decodes a piece's events. `None` for an outline, for a chunk with no event of a known kind,
    /// and for one that turns out to be malformed, which is then added to [`Trace::damage`].
    pub fn batch<'a>(
        &self,
        piece: &Piece,
        wanted: Columns,
        decoder: &'a mut ChunkDecoder,
    ) -> Option<&'a Batch> {
        if piece.is_outline {
            return None;
        }
        let decoded =
            self.storage.with(piece.payload.clone(), |payload| decoder.decode(payload, wanted));
        decoded
            .map_err(|cause| {
                let bytes = piece.payload.start as u64..piece.payload.end as u64;
                let found =
                    Damage { bytes, seqs: Some(piece.seqs.clone()), cause: cause.to_string() };
                let mut damage = self.damage.lock().unwrap_or_else(PoisonError::into_inner);
                if !damage.contains(&found) {
                    damage.push(found);
                }
            })
            .ok()
            .filter(|batch| !batch.is_empty())
    }

    /// Visits the events with ids in `seqs`, one by one and in order.
    pub fn for_each_event(&self, seqs: Range<u64>, wanted: Columns, mut visit: impl FnMut(&Event)) {
        let mut decoder = ChunkDecoder::default();
        let first = self.pieces.partition_point(|piece| piece.seqs.end <= seqs.start);
        for piece in self.pieces[first..].iter().take_while(|piece| piece.seqs.start < seqs.end) {
            if let Some(batch) = self.batch(piece, wanted, &mut decoder) {
                let events =
                    batch.events().take(batch.index_of(seqs.end)).skip(batch.index_of(seqs.start));
                events.for_each(|event| visit(&event));
            }
        }
    }

    /// The time of the event with this id, if the trace has the event and its time.
    pub fn time_of(&self, seq: u64) -> Option<u64> {
        let piece = self.pieces.get(self.pieces.partition_point(|piece| piece.seqs.end <= seq))?;
        let mut decoder = ChunkDecoder::default();
        let batch = self.batch(piece, Columns::TIME, &mut decoder)?;
        let index = batch.index_of(seq);
        batch.time_us.get(index).filter(|_| index < batch.len() && batch.seq(index) == seq)
    }

    /// Every note as it is stored, in the file's order. [`Trace::meta`] has them sorted out.
    pub fn notes(&self) -> impl Iterator<Item = Note> {
        self.note_records.iter().flat_map(|record| self.entries_in(record).notes)
    }

    /// Every fact, the bulky ones last.
    pub fn facts(&self) -> impl Iterator<Item = FactNote> {
        let small = self.meta.facts.iter().cloned();
        let bulky = self.bulky_facts.iter().filter_map(|own| Some((own.at, self.fact(own)?)));
        small.chain(bulky).map(|(At { seq, time_us, thread }, fact)| FactNote {
            seq,
            time_us,
            thread,
            fact,
        })
    }

    /// The facts that are too large for [`Meta::facts`], in order of `seq`.
    pub fn bulky_facts(&self) -> &[FactRef] {
        &self.bulky_facts
    }

    /// `None` only if the file has changed since it was opened.
    pub fn fact(&self, wanted: &FactRef) -> Option<Fact> {
        self.entries_in(&wanted.record).facts.into_iter().nth(wanted.index).map(|note| note.fact)
    }

    /// In order of `seq`.
    pub fn checkpoints(&self) -> &[CheckpointRef] {
        &self.checkpoints
    }

    pub fn checkpoint(&self, wanted: &CheckpointRef) -> LiveSet {
        let mut live = LiveSet::default();
        for note in wanted.records.iter().flat_map(|record| self.entries_in(record).notes) {
            if let Body::Checkpoint(part) = &note.body
                && (part.pool, part.reason, note.seq) == (wanted.pool, wanted.reason, wanted.seq)
            {
                live.restore(part);
            }
        }
        live
    }

    fn entries_in(&self, record: &NoteRecord) -> Entries {
        // Opening decoded the same bytes.
        self.storage
            .with(record.payload.clone(), |payload| decode_entries(record.kind, payload))
            .unwrap_or_default()
    }
}
