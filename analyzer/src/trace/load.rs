//! Walks a trace's records, keeps those that are intact, and accounts for the rest.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use poolscope_schema::record::{self, FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope_schema::spool::Progress;
use poolscope_schema::{Body, Error as FormatError, Note, Summary, decode_notes};
use rayon::prelude::*;

use super::expansion::Expansion;
use super::spool::SpoolCopy;
use super::{CheckpointRef, Damage, Meta, NoteRecord, Piece, State, Storage, Trace};
use crate::{Error, Result};

/// Records are checked in parallel, in groups of about this many bytes.
const GROUP_BYTES: usize = 16 << 20;
const GROUP_RECORDS: usize = 256;
/// Small tasks keep every core at work to the end of a group.
const TASK_RECORDS: usize = 8;
const SEARCH_BYTES: usize = 1 << 20;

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
#[derive(Default)]
struct Found {
    pieces: Vec<Piece>,
    whole: Option<Summary>,
    note_records: Vec<NoteRecord>,
    damage: Vec<Damage>,
    /// The last progress record, and the offset behind it.
    progress: Option<(Progress, usize)>,
    ended: bool,
}

pub(super) fn load(path: &Path, mut storage: Storage, spool: Option<SpoolCopy>) -> Result<Trace> {
    let checked = storage.with(0..storage.len().min(FILE_HEADER_BYTES), record::check_file_header);
    checked.map_err(|cause| Error::Format { path: path.to_owned(), cause })?;
    let file_end = storage.len();
    let mut found = Found::read(&storage, FILE_HEADER_BYTES..file_end);

    let progress = found.progress.take();
    let state = match spool
        .filter(|spool| !found.ended && spool.reaches(progress.as_ref().map(|p| &p.0)))
    {
        Some(spool) => {
            // What follows the last progress record is an unfinished commit. The spool has it too.
            let committed =
                progress.as_ref().map_or(spool.first_record_end(), |progress| progress.1);
            if committed < file_end {
                found = Found::read(&storage, FILE_HEADER_BYTES..committed);
            }
            let sealed = found.into_trace(path, storage, State::Abandoned);
            let tail = spool.drain(&sealed, progress.map(|progress| progress.0));
            (storage, found) = Found::take_apart(sealed);
            storage.append(&tail.map_err(|cause| Error::read(path, cause))?);
            found.extend(&storage, file_end..storage.len());
            if spool.is_written() { State::Running } else { State::Abandoned }
        }
        None if found.ended => State::Finished,
        None => {
            found.note_missing_tail(file_end);
            State::CutShort
        }
    };
    Ok(found.into_trace(path, storage, state))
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
    fn read(storage: &Storage, range: Range<usize>) -> Found {
        let mut found = Found::default();
        found.extend(storage, range);
        found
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

    fn next_seq(&self) -> u64 {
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
            Content::Unknown => {}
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

    fn take_apart(trace: Trace) -> (Storage, Found) {
        let damage = trace.damage();
        let Trace { storage, pieces, whole, note_records, .. } = trace;
        (storage, Found { pieces, whole, note_records, damage, progress: None, ended: false })
    }

    fn into_trace(mut self, path: &Path, storage: Storage, state: State) -> Trace {
        let mut checkpoints: BTreeMap<_, Vec<NoteRecord>> = BTreeMap::new();
        let mut meta = Meta::builder();
        let mut expansion = Expansion::default();
        self.note_records.retain(|record| {
            let notes = storage.with(record.payload.clone(), |payload| {
                expansion.admit(record.kind, payload)?;
                decode_notes(record.kind, payload).map_err(|cause| cause.to_string())
            });
            let notes = notes.map_err(|cause| {
                let bytes = record.payload.start as u64..record.payload.end as u64;
                self.damage.push(Damage { bytes, seqs: None, cause });
            });
            let Ok(notes) = notes else { return false };
            for note in notes {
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
            true
        });
        let checkpoints = checkpoints.into_iter();
        Trace {
            path: path.to_owned(),
            storage,
            pieces: self.pieces,
            note_records: self.note_records,
            checkpoints: checkpoints
                .map(|((seq, pool, reason), records)| CheckpointRef { pool, reason, seq, records })
                .collect(),
            meta: meta.finish(self.whole.as_ref()),
            whole: self.whole,
            state,
            damage: Mutex::new(self.damage),
        }
    }
}
