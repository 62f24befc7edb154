//! Walks a trace's records, keeps those that are intact, and accounts for the rest.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use poolscope_schema::record::{self, FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope_schema::spool::Progress;
use poolscope_schema::{Body, Error as FormatError, Fact, Note, Summary, decode_entries};
use rayon::prelude::*;

use super::expansion::Expansion;
use super::spool::SpoolCopy;
use super::{
    At, CheckpointRef, Damage, FactRef, Meta, NoteRecord, Piece, State, SteppedOver, Storage, Trace,
};
use crate::{Error, Result};

/// Records are checked in parallel, in groups of about this many bytes.
const GROUP_BYTES: usize = 16 << 20;
const GROUP_RECORDS: usize = 256;
/// Small tasks keep every core at work to the end of a group.
const TASK_RECORDS: usize = 8;
const SEARCH_BYTES: usize = 1 << 20;
const WITNESS_BYTES: usize = 256;

type Framed = (Range<usize>, std::result::Result<Header, FormatError>);
type Checked = std::result::Result<(RecordKind, Content), FormatError>;

enum Content {
    Piece(Summary),
    Notes,
    Progress(Progress),
    End,
    Unknown,
}

/// What the records read so far amount to.
#[derive(Clone, Default)]
pub(super) struct Found {
    format_version: u32,
    pieces: Vec<Piece>,
    whole: Option<Summary>,
    note_records: Vec<NoteRecord>,
    unknown_records: u64,
    damage: Vec<Damage>,
    /// The last progress record, and the offset behind it.
    progress: Option<(Progress, usize)>,
    /// The offset up to which the file was read, and the bytes just before it.
    read_to: (usize, Vec<u8>),
    ended: bool,
}

/// `earlier` is what a load of the same path verified, which holds if the file has only grown since.
pub(super) fn load(
    path: &Path,
    mut storage: Storage,
    spool: Option<SpoolCopy>,
    earlier: Option<&Found>,
) -> Result<Trace> {
    let version = storage.with(0..storage.len().min(FILE_HEADER_BYTES), record::format_version);
    let format_version = version.map_err(|cause| Error::Format { path: path.to_owned(), cause })?;
    let file_end = storage.len();
    let read_up_to = |end: usize| {
        let holds = |earlier: &&Found| {
            let offset = earlier.read_to.0;
            offset <= end && earlier.read_to == witness(&storage, offset)
        };
        let mut found = earlier.filter(holds).cloned().unwrap_or_default();
        found.extend(&storage, found.read_to.0.max(FILE_HEADER_BYTES)..end);
        Found { format_version, read_to: witness(&storage, end), ..found }
    };
    let mut found = read_up_to(file_end);
    if found.ended {
        return Ok(found.into_trace(path, storage, State::Finished));
    }

    let (progress, committed) = found.progress.clone().unzip();
    let Some(spool) = spool.filter(|spool| spool.reaches(progress.as_ref())) else {
        let verified = if committed == Some(file_end) { Some(&found) } else { earlier }.cloned();
        found.note_missing_tail(file_end);
        return Ok(Trace { verified, ..found.into_trace(path, storage, State::CutShort) });
    };
    // What follows the last progress record is an unfinished commit. The spool has it too.
    let committed = committed.unwrap_or(spool.first_record_end());
    if committed < file_end {
        found = read_up_to(committed);
    }
    let verified = Some(found.clone());
    let sealed = found.clone().into_trace(path, storage, State::Abandoned);
    let tail = spool.drain(&sealed, progress).map_err(|cause| Error::read(path, cause))?;
    storage = sealed.storage;
    storage.append(&tail);
    found.extend(&storage, file_end..storage.len());
    let state = if spool.is_written() { State::Running } else { State::Abandoned };
    Ok(Trace { verified, ..found.into_trace(path, storage, state) })
}

/// The bytes before `offset`. They end a commit, so they hold checksums and a position in the spool,
/// which a rewritten file does not have in the same place.
fn witness(storage: &Storage, offset: usize) -> (usize, Vec<u8>) {
    (offset, storage.with(offset.saturating_sub(WITNESS_BYTES)..offset, <[u8]>::to_vec))
}

/// Splits `range` into records, and stretches in which no record starts.
fn frames(storage: &Storage, range: Range<usize>) -> impl Iterator<Item = Framed> {
    let (mut at, end) = (range.start, range.end);
    std::iter::from_fn(move || {
        let start = at;
        if start >= end {
            return None;
        }
        let mut header = storage.with(start..end.min(start + RECORD_HEADER_BYTES), Header::parse);
        match header {
            Ok(whole) if whole.payload_bytes <= end - start - RECORD_HEADER_BYTES => {
                at += RECORD_HEADER_BYTES + whole.payload_bytes;
            }
            Ok(_) => (at, header) = (end, Err(FormatError::Truncated { what: "a record" })),
            Err(_) => {
                let search = |from: usize| {
                    let window = from..end.min(from + SEARCH_BYTES + RECORD_HEADER_BYTES);
                    storage.with(window, record::find_header).map(|offset| from + offset)
                };
                at = (start + 1..end).step_by(SEARCH_BYTES).find_map(search).unwrap_or(end);
            }
        }
        Some((start..at, header))
    })
}

fn check(storage: &Storage, (bytes, header): &Framed) -> Checked {
    let header = header.clone()?;
    storage.with(bytes.start + RECORD_HEADER_BYTES..bytes.end, |payload| {
        header.verify(payload)?;
        let content = match header.kind {
            RecordKind::CHUNK | RecordKind::OUTLINE => Content::Piece(Summary::decode(payload)?),
            RecordKind::NOTES | RecordKind::PACKED_NOTES => Content::Notes,
            RecordKind::PROGRESS => Content::Progress(Progress::decode(payload)?),
            RecordKind::END => Content::End,
            _ => Content::Unknown,
        };
        Ok((header.kind, content))
    })
}

impl Found {
    /// Takes in the whole records that the file has gained, and returns those that hold notes. `None`
    /// if the trace has ended, is newly damaged, or has not merely grown.
    pub(super) fn read_on(&mut self, storage: &Storage) -> Option<Vec<NoteRecord>> {
        let (from, damaged) = (self.read_to.0, self.damage.len());
        if from > storage.len() || self.read_to != witness(storage, from) {
            return None;
        }
        let whole = frames(storage, from..storage.len()).filter(|frame| frame.1.is_ok());
        let end = whole.last().map_or(from, |frame| frame.0.end);
        self.note_records.clear();
        self.pieces.drain(..self.pieces.len().saturating_sub(1));
        self.extend(storage, from..end);
        self.read_to = witness(storage, end);
        (!self.ended && self.damage.len() == damaged)
            .then(|| std::mem::take(&mut self.note_records))
    }

    pub(super) fn whole(&self) -> Option<&Summary> {
        self.whole.as_ref()
    }

    fn extend(&mut self, storage: &Storage, range: Range<usize>) {
        let mut frames = frames(storage, range).peekable();
        let mut next_group = || -> Vec<Framed> {
            let start = frames.peek().map_or(0, |frame| frame.0.start);
            let near =
                std::iter::from_fn(|| frames.next_if(|frame| frame.0.start < start + GROUP_BYTES));
            near.take(GROUP_RECORDS).collect()
        };
        // While one group is checked, the one before it is taken in and the one after it is found.
        let (mut group, mut checked) = (next_group(), Vec::new());
        while !group.is_empty() {
            let one = |frame: Framed| (check(storage, &frame), frame.0);
            (group, checked) = rayon::join(
                || {
                    self.take_in(checked);
                    next_group()
                },
                || group.into_par_iter().with_max_len(TASK_RECORDS).map(one).collect(),
            );
        }
        self.take_in(checked);
    }

    fn take_in(&mut self, records: Vec<(Checked, Range<usize>)>) {
        for (checked, bytes) in records {
            match checked {
                Ok((kind, content)) => self.accept(bytes, kind, content),
                Err(cause) => self.reject(bytes, &cause),
            }
        }
    }

    pub(super) fn next_seq(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.seqs.end)
    }

    fn accept(&mut self, bytes: Range<usize>, kind: RecordKind, content: Content) {
        let payload = bytes.start + RECORD_HEADER_BYTES..bytes.end;
        match content {
            // A commit that was written twice.
            Content::Piece(summary) if summary.end_seq <= self.next_seq() => {}
            Content::Piece(summary) if summary.first_seq < self.next_seq() => {
                self.reject(bytes, &FormatError::Malformed { what: "the order of chunks" });
            }
            Content::Piece(summary) => {
                self.close_damage(summary.first_seq);
                self.pieces.push(Piece {
                    seqs: summary.first_seq..summary.end_seq,
                    events: summary.events,
                    time_us: summary.time_us,
                    columns: summary.columns,
                    is_outline: kind == RecordKind::OUTLINE,
                    payload,
                });
                match &mut self.whole {
                    Some(whole) => whole.merge(&summary),
                    None => self.whole = Some(summary),
                }
            }
            Content::Notes => self.note_records.push(NoteRecord { kind, payload }),
            Content::Progress(progress) => {
                self.progress = Some((progress, bytes.end));
            }
            Content::End => {
                if let Some((progress, after)) = &self.progress
                    && *after == bytes.start
                {
                    self.close_damage(progress.next_seq);
                }
                self.ended = true;
            }
            Content::Unknown => self.unknown_records += 1,
        }
    }

    /// Until an intact chunk says otherwise, everything from here on counts as missing.
    fn reject(&mut self, bytes: Range<usize>, cause: &dyn std::fmt::Display) {
        let (bytes, seqs) = (bytes.start as u64..bytes.end as u64, Some(self.next_seq()..u64::MAX));
        match self.damage.last_mut().filter(|last| last.seqs == seqs) {
            Some(last) => last.bytes.end = bytes.end,
            None => self.damage.push(Damage { bytes, seqs, cause: cause.to_string() }),
        }
    }

    fn close_damage(&mut self, next_seq: u64) {
        if let Some(damage) = self.damage.last_mut()
            && let Some(seqs) = damage.seqs.clone().filter(|seqs| seqs.end == u64::MAX)
        {
            damage.seqs = Some(seqs.start..next_seq).filter(|seqs| !seqs.is_empty());
        }
    }

    fn note_missing_tail(&mut self, end: usize) {
        self.reject(
            end..end,
            &"the trace has no end: it was cut short, or its spool is out of reach",
        );
    }

    fn into_trace(mut self, path: &Path, storage: Storage, state: State) -> Trace {
        let mut checkpoints: BTreeMap<_, Vec<NoteRecord>> = BTreeMap::new();
        let (mut meta, mut bulky_facts) = (Meta::builder(), Vec::new());
        let (mut unknown_notes, mut partly_known_pools) = (0, Vec::new());
        let mut expansion = Expansion::default();
        self.note_records.retain(|record| {
            let entries = storage.with(record.payload.clone(), |payload| {
                expansion.admit(record.kind, payload)?;
                decode_entries(record.kind, payload).map_err(|cause| cause.to_string())
            });
            let entries = entries.map_err(|cause| {
                let bytes = record.payload.start as u64..record.payload.end as u64;
                self.damage.push(Damage { bytes, seqs: None, cause });
            });
            let Ok(entries) = entries else { return false };
            unknown_notes += entries.unknown;
            partly_known_pools.extend(entries.partly_known_pools);
            for note in entries.notes {
                match note {
                    Note { seq, body: Body::Checkpoint(part), .. } => {
                        let records = checkpoints.entry((seq, part.pool, part.reason)).or_default();
                        if records.last() != Some(record) {
                            records.push(record.clone());
                        }
                    }
                    note => meta.add(note),
                }
            }
            for (index, note) in entries.facts.into_iter().enumerate() {
                if note.fact.is_bulky() {
                    let at = At { seq: note.seq, time_us: note.time_us, thread: note.thread };
                    bulky_facts.push(FactRef { at, record: record.clone(), index });
                } else {
                    meta.add_fact(note);
                }
            }
            true
        });
        bulky_facts.sort_by_key(|fact: &FactRef| fact.at.seq);
        let mut meta = meta.finish(self.whole.as_ref(), self.format_version);
        super::last_step::end(&mut meta);
        let left_out = meta.facts.iter().map(|(_, fact)| match fact {
            Fact::NotUnderstood { count } => *count,
            _ => 0,
        });
        let pools = meta.pools.iter().filter(|pool| partly_known_pools.contains(&pool.id));
        let stepped_over = SteppedOver {
            events: self.whole.as_ref().map_or(0, Summary::unknown_events),
            notes: unknown_notes,
            records: self.unknown_records,
            columns: self.whole.as_ref().map_or(0, |whole| whole.columns.unknown().into()),
            left_out: left_out.fold(0, u64::saturating_add),
            pools: pools.map(|pool| pool.name.clone()).collect(),
        };
        let checkpoints = checkpoints.into_iter();
        Trace {
            path: path.to_owned(),
            storage,
            pieces: self.pieces,
            note_records: self.note_records,
            checkpoints: checkpoints
                .map(|((seq, pool, reason), records)| CheckpointRef { pool, reason, seq, records })
                .collect(),
            bulky_facts,
            meta,
            whole: self.whole,
            state,
            damage: Mutex::new(self.damage),
            derived: Default::default(),
            stepped_over,
            verified: None,
        }
    }
}
