//! Reads the spool of a process that is still running, or was killed along with its sealer.
//!
//! The spool is copied with plain reads, so this works wherever the file can be read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use poolscope_schema::chunk::ChunkEncoder;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Basis, CheckpointReason, Process};
use poolscope_schema::record::{FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES};
use poolscope_schema::spool::{self, Drain, Progress, Slot, Source, Stop, word};
use poolscope_schema::{Body, Columns, NoteEncoder, PoolId, decode_notes};

use super::Trace;

pub struct SpoolCopy {
    words: Vec<u64>,
    first_record_end: usize,
    is_written: bool,
}

/// The spool that the trace's first record names, if it is still there.
pub fn find(trace: &Path) -> Option<SpoolCopy> {
    let (process, first_record_end) = read_process(trace)?;
    let path = trace.parent()?.join(&process.spool_path);
    let length = fs::metadata(&path).ok().filter(|found| found.is_file())?.len();
    if length > spool::file_bytes(*spool::SLOTS.end()) {
        return None;
    }
    let read = || {
        Some(
            fs::read(&path)
                .ok()?
                .as_chunks()
                .0
                .iter()
                .map(|bytes| u64::from_le_bytes(*bytes))
                .collect::<Vec<_>>(),
        )
    };
    let (mut words, again) = (read()?, read()?);
    let valid = words.len() == again.len()
        && words.len() > spool::HEADER_WORDS
        && (words[word::MAGIC], words[word::TRACE_ID]) == (spool::MAGIC, process.trace_id)
        && spool::is_valid_size(words[word::SLOTS], words.len() as u64 * 8);
    if !valid {
        return None;
    }
    // A tag is written after its data. So where the first copy has a tag, the second has its data.
    for data in (spool::HEADER_WORDS..words.len()).step_by(2) {
        words[data] = again[data];
    }
    let is_written = Writer::new(path, &words).is_there();
    Some(SpoolCopy { words, first_record_end, is_written })
}

fn read_process(trace: &Path) -> Option<(Box<Process>, usize)> {
    let mut file = File::open(trace).ok()?;
    let mut start = [0; FILE_HEADER_BYTES + RECORD_HEADER_BYTES];
    file.read_exact(&mut start).ok()?;
    let header = Header::parse(&start[FILE_HEADER_BYTES..]).ok()?;
    let mut payload = Vec::new();
    file.take(header.payload_bytes as u64).read_to_end(&mut payload).ok()?;
    header.verify(&payload).ok()?;
    match decode_notes(header.kind, &payload).ok()?.into_iter().next()?.body {
        Body::Process(process) => Some((process, start.len() + payload.len())),
        _ => None,
    }
}

/// The process that a spool belongs to.
pub struct Writer {
    spool: PathBuf,
    pub pid: u64,
    start_ticks: u64,
    lock_lasts: bool,
}

impl Writer {
    /// Reads only the start of the spool. `None` if that is out of reach.
    pub fn of(trace: &Path, process: &Process) -> Option<Writer> {
        let (spool, mut bytes) =
            (trace.parent()?.join(&process.spool_path), [0; spool::HEADER_BYTES]);
        fs::metadata(&spool).ok().filter(|found| found.is_file())?;
        File::open(&spool).ok()?.read_exact(&mut bytes).ok()?;
        let words: Vec<u64> =
            bytes.as_chunks().0.iter().map(|own| u64::from_le_bytes(*own)).collect();
        (words[word::TRACE_ID] == process.trace_id).then(|| Writer::new(spool, &words))
    }

    fn new(spool: PathBuf, words: &[u64]) -> Writer {
        let (pid, start_ticks) = (words[word::PID], words[word::START_TICKS]);
        Writer { spool, pid, start_ticks, lock_lasts: words[word::LOCK_LASTS] == 1 }
    }

    /// A writer's mapping holds a lock on the spool. Some file systems drop that lock early, and a
    /// process that is only sampled has none, so the process is looked for as well. From another pid
    /// namespace, all that shows is that a sealer has not finished the trace yet.
    pub fn is_there(&self) -> bool {
        let is_locked = |path: &Path| {
            let lock =
                |file: File| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
            path.is_file() && File::open(path).is_ok_and(lock)
        };
        is_locked(&self.spool)
            || self.is_visible()
            || (!self.lock_lasts
                && self.spool.exists()
                && is_locked(&self.spool.with_file_name("control")))
    }

    /// True if its pid means this very process from here.
    pub fn is_visible(&self) -> bool {
        let stat = fs::read(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        spool::start_ticks(&stat) == Some(self.start_ticks)
    }
}

impl Source for SpoolCopy {
    fn word(&self, index: usize) -> u64 {
        self.words[index]
    }

    fn slot(&self, position: u64) -> Option<Slot> {
        let slots = self.words[word::SLOTS];
        let at = spool::HEADER_WORDS + 2 * (position & (slots - 1)) as usize;
        let slot = Slot { data: self.words[at], tag: self.words[at + 1] };
        (slot.tag & 3 == Slot::lap(position, slots)).then_some(slot)
    }
}

impl SpoolCopy {
    pub fn first_record_end(&self) -> usize {
        self.first_record_end
    }

    /// True if the process is still there.
    pub fn is_written(&self) -> bool {
        self.is_written
    }

    /// True if the spool still holds everything after `progress`.
    pub fn reaches(&self, progress: Option<&Progress>) -> bool {
        let slots = self.word(word::SLOTS);
        let position = progress.map_or(slots, |progress| progress.position);
        let in_range = position.max(self.word(word::HEAD)) < u64::MAX / 2;
        in_range
            && (position >= self.word(word::SEALED) || self.word(word::HEAD) <= position + slots)
    }

    /// The records that the sealer would have added to `sealed`.
    pub fn drain(&self, sealed: &Trace, progress: Option<Progress>) -> io::Result<Vec<u8>> {
        let mut drain = Drain::new(self, progress);
        for pool in sealed.meta().pools.iter().filter(|pool| pool.basis == Basis::SinceStart) {
            drain.count_only(
                pool.id,
                live_at_end(sealed, pool.id).blocks().map(|block| block.address),
            );
        }
        let (mut records, mut chunks, mut notes) =
            (Vec::new(), ChunkEncoder::default(), NoteEncoder::default());
        loop {
            let stop = drain.read(self, true);
            if stop != Stop::Full {
                drain.note_losses(self, None, None);
                if let Some(ending) =
                    spool::decode_ending(self.word(word::ENDING)).filter(|_| !self.is_written)
                {
                    drain.note(None, Body::Ending(ending));
                }
            }
            drain.push_notes(&mut notes, &mut records)?;
            notes.flush(&mut records)?;
            chunks.append(drain.batch(), &mut records)?;
            drain.clear();
            if stop != Stop::Full {
                return Ok(records);
            }
        }
    }
}

fn live_at_end(trace: &Trace, pool: PoolId) -> LiveSet {
    let start = trace
        .checkpoints()
        .iter()
        .rfind(|c| (c.pool, c.reason) == (pool, CheckpointReason::Budget));
    let mut live = start.map(|checkpoint| trace.checkpoint(checkpoint)).unwrap_or_default();
    trace.for_each_event(0..u64::MAX, Columns::ADDRESS, |event| {
        if event.shape.pool == pool {
            live.apply(event);
        }
    });
    live
}
