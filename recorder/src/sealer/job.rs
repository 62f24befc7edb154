//! Seals one spool into its trace.
//!
//! A commit is notes, a chunk and a progress record, appended together. Only when all of it is in
//! the file do its slots go back to the writers, so a kill at any instant loses nothing.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use poolscope_schema::chunk::ChunkEncoder;
use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Ending;
use poolscope_schema::record::{self, RecordKind};
use poolscope_schema::spool::{self, Drain, ExitCensus, Progress, Source, Stop, word};
use poolscope_schema::{Body, Fact, FactNote, Note, NoteEncoder};

use super::budget::{Refusal, Store, TraceId};
use super::resident::{Need, Resident};
use super::system::{Cgroup, System};
use super::watch::Watch;
use super::{procfs, records};
use crate::spool::ring::{Ring, Until};
use crate::spool::{SpoolDir, private_file};
use crate::sys::{self, Mapping, Status};

/// A quiet process's events reach the trace file at least this often. Until then they are safe in
/// the spool from anything but the loss of the machine.
const COMMIT_INTERVAL: Duration = Duration::from_secs(10);
/// The same, where the spool is on another file system and a reader may not be able to reach it.
const COMMIT_INTERVAL_APART: Duration = Duration::from_millis(900);

/// While a trace cannot be written, samples and marks beyond this many are counted as lost.
const MAX_WAITING_NOTES: usize = 1 << 16;

/// Working space that all jobs share.
#[derive(Default)]
pub struct Encoders {
    chunks: ChunkEncoder,
    notes: NoteEncoder,
}

pub struct Job {
    spool: Mapping,
    spool_path: PathBuf,
    trace: TraceId,
    drain: Drain,
    /// The last commit's progress record.
    progress: Progress,
    /// Samples and marks. Only the process writes to its ring, so they go straight to the file.
    own_notes: Vec<Note>,
    own_facts: Vec<FactNote>,
    /// Facts that hold at a certain position of the ring, until the events before it have their ids.
    placed_facts: VecDeque<(u64, FactNote)>,
    /// A commit that the file has not taken all of yet.
    unwritten: Vec<u8>,
    /// Why it did not, for the gap that may follow.
    refusal: Option<String>,
    last_commit: Instant,
    has_more: bool,
    watch: Watch,
    cgroup: Option<Cgroup>,
    pub resident: Resident,
    /// The name of the trace that the process was forked from, if any.
    forked_from: PathBuf,
    ending: Option<Ending>,
    is_closing: bool,
    /// The process is unrecorded, and the trace has only what can be seen from outside.
    is_of_stray: bool,
    has_named_gpus: bool,
    /// The thread through which `/proc` shows the memory, once the first one has ended.
    other_thread: Option<u64>,
}

/// True if `path` is a spool whose header is complete.
pub fn is_ready(path: &Path) -> bool {
    let mut magic = [0; 8];
    File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0)).is_ok()
        && magic == spool::MAGIC.to_le_bytes()
}

fn ring(spool: &Mapping) -> io::Result<Ring<'_>> {
    Ring::new(spool.words()).ok_or(io::ErrorKind::InvalidData.into())
}

impl Job {
    /// Takes on a spool, where an earlier sealer left off if there was one.
    pub fn adopt(spool_path: PathBuf, spool_dir: &SpoolDir, store: &mut Store) -> io::Result<Job> {
        let file = private_file().open(&spool_path)?;
        let spool_bytes = file.metadata()?.len();
        let invalid = || io::Error::from(io::ErrorKind::InvalidData);
        if !is_ready(&spool_path) {
            return Err(invalid());
        }
        let spool = Mapping::shared(&file, spool_bytes)?;
        spool.keep_from_children();
        spool.touch_pages_singly();
        let ring = ring(&spool)?;
        let trace_path = spool_dir
            .trace_directory
            .join(spool_path.file_name().unwrap_or_default())
            .with_extension("pscope");
        let trace = private_file().open(&trace_path)?;
        let process = records::process(&trace)
            .filter(|process| process.trace_id == Source::word(&ring, word::TRACE_ID));
        let process = process
            .filter(|_| spool::is_valid_size(Source::word(&ring, word::SLOTS), spool_bytes))
            .ok_or_else(invalid)?;

        let (mut committed, mut progress, mut has_end) = (None, None, false);
        for record in records::walk(&trace, trace.metadata()?.len()) {
            has_end = record.kind() == RecordKind::END;
            if committed.is_none() || has_end || record.kind() == RecordKind::PROGRESS {
                committed = Some(record.bytes.end);
            }
            if record.kind() == RecordKind::PROGRESS {
                progress = Some(record);
            }
        }
        let progress = progress
            .map(|record| Progress::decode(&record.payload(&trace)?).map_err(io::Error::other))
            .transpose()?;
        if let Some(committed) =
            committed.filter(|&bytes| trace.metadata().is_ok_and(|found| found.len() > bytes))
        {
            trace.set_len(committed)?;
        }
        let (drain, watch) =
            (Drain::new(&ring, progress), Watch::new(&ring, process.source != "sampler"));
        ring.seal(drain.position());
        Ok(Job {
            trace: store.register(trace_path, &trace)?,
            spool,
            spool_path,
            progress: drain.progress(),
            own_notes: Vec::new(),
            own_facts: Vec::new(),
            placed_facts: VecDeque::new(),
            drain,
            unwritten: Vec::new(),
            refusal: None,
            last_commit: Instant::now(),
            has_more: false,
            watch,
            cgroup: None,
            resident: Resident::default(),
            forked_from: process.forked_from.into(),
            ending: has_end.then_some(Ending::Stopped),
            is_closing: has_end,
            is_of_stray: false,
            has_named_gpus: false,
            other_thread: None,
        })
    }

    pub fn spool_path(&self) -> &Path {
        &self.spool_path
    }

    pub fn slots(&self) -> u64 {
        ring(&self.spool).map_or(0, |ring| ring.capacity())
    }

    pub fn lost_events(&self) -> u64 {
        self.progress.losses.events
    }

    pub fn watch(&self) -> Watch {
        self.watch
    }

    /// The id under which `/proc` shows the process's memory.
    pub fn memory_id(&self) -> u64 {
        self.other_thread.unwrap_or(self.watch.pid)
    }

    pub fn look(&mut self) {
        self.watch.look(&self.spool_path);
    }

    pub fn seen_ending(&self, has_successor: bool) -> Option<Ending> {
        self.watch.ending(&ring(&self.spool).ok()?, &self.spool_path, has_successor)
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// True if another round would find work without waiting.
    pub fn has_more(&self) -> bool {
        self.has_more
    }

    pub fn now_us(&self) -> u64 {
        sys::monotonic_us().saturating_sub(self.watch.start_us)
    }

    /// Adds a note at the place that the writers have reached.
    pub fn note(&mut self, body: Body) {
        if !self.has_ended() && self.own_notes.len() < MAX_WAITING_NOTES {
            self.own_notes.push(Note { time_us: Some(self.now_us()), ..Note::at(0, body) });
        } else if !self.has_ended() {
            self.spool.words()[word::LOST_NOTES].fetch_add(1, Relaxed);
        }
    }

    /// The same for a fact, which may also come after the process has ended.
    pub fn fact(&mut self, fact: Fact) {
        if self.own_facts.len() < MAX_WAITING_NOTES {
            self.own_facts.push(FactNote { time_us: Some(self.now_us()), ..FactNote::at(0, fact) });
        } else {
            self.spool.words()[word::LOST_NOTES].fetch_add(1, Relaxed);
        }
    }

    pub fn mark_as_stray(&mut self, unseen: Option<Unseen>) {
        self.is_of_stray = true;
        unseen.into_iter().for_each(|unseen| self.fact(Fact::Unseen(unseen)));
    }

    /// True if this only watched from outside a process that now has the `later` trace.
    pub fn gives_way_to(&self, later: &Job) -> bool {
        self.is_of_stray
            && !self.has_ended()
            && self.watch.process() == later.watch.process()
            && self.watch.start_us < later.watch.start_us
    }

    pub fn trace(&self) -> TraceId {
        self.trace
    }

    pub fn sample(&mut self, system: &mut System) {
        if !self.has_ended() && self.watch.is_visible() {
            let id = self.memory_id();
            let cgroup = self.cgroup.get_or_insert_with(|| system.cgroup_of(id));
            let sample = system.sample(id, cgroup);
            self.resident.note_limit(&sample);
            if !sample.devices.is_empty() && !std::mem::replace(&mut self.has_named_gpus, true) {
                system.gpus().into_iter().for_each(|gpu| self.fact(Fact::Gpu(gpu)));
            }
            self.note(Body::Sample(Box::new(sample)));
            self.report_peak();
        }
    }

    /// The position that the writers have reached.
    pub fn position(&self) -> u64 {
        self.spool.words()[word::HEAD].load(Acquire)
    }

    /// Adds facts that held at `position`, which the sealer has not read past yet.
    pub fn facts_at(&mut self, position: u64, time_us: u64, facts: impl IntoIterator<Item = Fact>) {
        /// While a trace cannot be written, this many are kept.
        const MOST_WAITING: usize = 32;
        if self.placed_facts.len() < MOST_WAITING {
            let note =
                |fact| (position, FactNote { time_us: Some(time_us), ..FactNote::at(0, fact) });
            self.placed_facts.extend(facts.into_iter().map(note));
        }
        self.report_peak();
    }

    fn stated_peak_bytes(&self) -> u64 {
        self.spool.words()[word::FINAL_PEAK_BYTES].load(Acquire)
    }

    /// True if the peak RSS was read as the process ended.
    pub fn has_stated_peak(&self) -> bool {
        self.stated_peak_bytes() > 0
    }

    pub fn peak_bytes(&self) -> u64 {
        self.resident.peak_bytes().max(self.stated_peak_bytes())
    }

    fn report_peak(&mut self) {
        if let Some(mark) = self.resident.news(self.has_ended()) {
            self.fact(Fact::HighWater(mark));
        }
    }

    pub fn was_forked(&self) -> bool {
        self.forked_from.file_stem().is_some()
    }

    pub fn was_forked_from(&self, other: &Job) -> bool {
        !self.has_ended() && self.forked_from.file_stem() == other.spool_path.file_stem()
    }

    /// True if what `/proc` has just said of the pid was about this process image.
    pub fn is_same_image(&mut self) -> bool {
        ring(&self.spool).is_ok_and(|ring| self.watch.is_same_image(&ring, &self.spool_path))
    }

    /// Reads the RSS if that is due. Returns how many microseconds there are until it is due again.
    pub fn look_at_rss(&mut self, least_pause_us: u64) -> Option<u64> {
        if self.has_ended() {
            return None;
        }
        let is_exiting = self.awaits_exit_census();
        if is_exiting || self.now_us() >= self.resident.next_look_us(least_pause_us) {
            let status = self.status();
            self.resident.looked(status, self.now_us());
            if let Some(status) = status.filter(|_| is_exiting) {
                self.resident.ended_with(status.peak_rss_bytes, self.now_us());
                self.spool.words()[word::FINAL_PEAK_BYTES]
                    .fetch_max(status.peak_rss_bytes, Release);
            }
        }
        Some(self.resident.next_look_us(least_pause_us).saturating_sub(self.now_us()))
    }

    fn status(&mut self) -> Option<Status> {
        // In another pid namespace, or under a `/proc` that hides it, the pid is not this process.
        if self.resident.rss_bytes == 0 && !self.watch.is_visible() {
            if self.is_same_image() && !std::mem::replace(&mut self.resident.is_closed, true) {
                let reason = "it is in another pid namespace, or the sealer's /proc hides it";
                self.fact(Fact::Unseen(Unseen::new(Cause::NoCensus, "").because(reason)));
            }
            return None;
        }
        let read = |id: u64| Status::read(&format!("/proc/{id}/status"));
        let status = read(self.memory_id()).or_else(|| {
            self.other_thread = procfs::id_with_memory(self.watch.pid);
            read(self.other_thread?)
        })?;
        (status.peak_rss_bytes <= self.resident.peak_bytes() || self.is_same_image())
            .then_some(status)
    }

    pub fn awaits_exit_census(&self) -> bool {
        !self.has_ended()
            && self.spool.words()[word::EXIT_CENSUS].load(Acquire) == ExitCensus::Asked as u64
    }

    pub fn answer_exit_census(&self) {
        let request = &self.spool.words()[word::EXIT_CENSUS];
        request.store(ExitCensus::Answered as u64, Release);
        sys::futex_wake(request);
    }

    pub fn census_need(&self) -> Option<Need> {
        match self.spool.words()[word::EXIT_CENSUS].load(Acquire) {
            _ if self.has_ended() => None,
            0 => self.resident.need(self.now_us(), self.position()),
            _ => self.awaits_exit_census().then_some(Need::Exit),
        }
    }

    /// The process is gone: from now on the job works towards finishing the trace.
    pub fn end(&mut self, ending: Ending, system: &mut System) {
        let is_outside = self.spool.words()[word::IS_OUTSIDE].load(Relaxed) != 0;
        let mut was_oom_killed = || system.has_new_oom_kill(self.cgroup.as_mut());
        self.ending = Some(match ending {
            Ending::Signalled { signal: signal @ libc::SIGKILL, .. } => {
                Ending::Signalled { signal, out_of_memory: was_oom_killed() }
            }
            Ending::Vanished { .. } => match was_oom_killed() {
                // A stray announces no ending, so that this one is no sign of a kill.
                false if self.is_of_stray || is_outside => Ending::Stopped,
                out_of_memory => Ending::Vanished { out_of_memory },
            },
            other => other,
        });
        if self.has_stated_peak() {
            let time_us = self.spool.words()[word::FINAL_PEAK_TIME_US].load(Relaxed);
            self.resident.ended_with(self.stated_peak_bytes(), time_us);
        }
        self.report_peak();
    }

    /// Makes at most one commit. True once the trace is finished and the spool removed; an error
    /// if the trace can never be.
    pub fn work(
        &mut self,
        store: &mut Store,
        encoders: &mut Encoders,
        is_apart: bool,
    ) -> io::Result<bool> {
        self.has_more = false;
        // The spool of `attach` is in memory.
        let is_apart = is_apart || self.spool.words()[word::ATTACHER].load(Relaxed) != 0;
        if self.unwritten.is_empty() && !self.is_closing {
            self.gather(encoders, if is_apart { COMMIT_INTERVAL_APART } else { COMMIT_INTERVAL })?;
        }
        let ring = ring(&self.spool)?;
        if !self.unwritten.is_empty() {
            match store.append(self.trace, &mut self.unwritten, self.ending.is_some()) {
                Ok(()) => {
                    ring.seal(self.progress.position);
                    sys::futex_wake(ring.word(word::SEALED));
                    self.has_more = true;
                }
                Err(Refusal::MakingRoom) => {
                    ring.word(word::HEARTBEAT).fetch_add(1, Relaxed);
                    return Ok(false);
                }
                Err(Refusal::Failed(error))
                    if self.has_ended() || error.kind() == io::ErrorKind::NotFound =>
                {
                    // Writers would otherwise wait out their timeout before they learn it.
                    ring.word(word::DROPPING).store(spool::DropCause::Stalled as u64, Relaxed);
                    return Err(error);
                }
                Err(Refusal::Failed(error)) => {
                    self.refusal = Some(format!("the trace could not be written: {error}"));
                    return Ok(false);
                }
            }
        }
        if self.is_closing {
            let _ = fs::remove_file(&self.spool_path);
        }
        Ok(self.is_closing)
    }

    /// Reads the ring, and encodes a commit if one is due.
    fn gather(&mut self, encoders: &mut Encoders, interval: Duration) -> io::Result<()> {
        let (ring, now_us) = (ring(&self.spool)?, Some(self.now_us()));
        let is_dropping = Source::word(&ring, word::DROPPING) != 0;
        let mut has_placed = false;
        while let Some((head, fact)) = self.placed_facts.front_mut()
            && self.drain.read(&Until { ring: &ring, head: *head }, self.ending.is_some())
                == Stop::CaughtUp
        {
            (fact.seq, has_placed) = (self.drain.progress().next_seq, true);
            encoders.notes.push_fact(fact, &mut self.unwritten)?;
            self.placed_facts.pop_front();
        }
        let stop = self.drain.read(&ring, self.ending.is_some());
        let held_slots = self.drain.position().saturating_sub(Source::word(&ring, word::SEALED));
        let is_crowded = held_slots >= ring.capacity() / 8 * 3;
        // Writers that gave up start again only when there is room, and right behind their gap.
        if stop == Stop::CaughtUp && (!is_crowded || self.ending.is_some()) {
            self.drain.note_losses(&ring, now_us, self.refusal.as_deref());
            if is_dropping {
                ring.resume();
            } else {
                self.refusal = None;
            }
        }
        if let Some(ending) = self.ending.filter(|_| stop == Stop::CaughtUp) {
            self.drain.note(now_us, Body::Ending(ending));
            self.is_closing = true;
        }

        let has_news = held_slots > 0 || !self.drain.notes().is_empty();
        let is_due = stop == Stop::Full
            || is_crowded
            || self.is_closing
            || (has_news && self.last_commit.elapsed() >= interval);
        if !is_due && !has_placed && self.own_notes.is_empty() && self.own_facts.is_empty() {
            return Ok(());
        }
        let (out, progress) = (&mut self.unwritten, self.drain.progress());
        self.own_notes.drain(..).try_for_each(|note| {
            encoders.notes.push(&Note { seq: progress.next_seq, ..note }, out)
        })?;
        self.own_facts.drain(..).try_for_each(|fact| {
            encoders.notes.push_fact(&FactNote { seq: progress.next_seq, ..fact }, out)
        })?;
        if is_due {
            self.drain.push_notes(&mut encoders.notes, out)?;
            encoders.notes.flush(out)?;
            encoders.chunks.append(self.drain.batch(), out)?;
            (self.progress, self.last_commit) = (progress, Instant::now());
            self.drain.clear();
        }
        // Our own notes alone are committed by repeating the progress record, so that the events
        // can wait for a fuller chunk.
        encoders.notes.flush(out)?;
        self.progress.append(out);
        if self.is_closing {
            record::append(out, RecordKind::END, |_| ());
        }
        Ok(())
    }
}
