//! The trace of the others: one row of counts for the finished processes that gave up their own
//! traces, and for strays that could not be given one.
//!
//! It is an ordinary trace with one outline, so every command reads it. Its peaks are the highest of
//! any one process, and its final total is the most that any left allocated. A gate that it passes
//! would therefore have passed each of them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use poolscope_schema::chunk::PoolSummary;
use poolscope_schema::fact::{Cause, Description, Folded, HighWater, Unseen};
use poolscope_schema::note::{Basis, Ending, Pool, Process, Sample, StackMode};
use poolscope_schema::record::RecordKind;
use poolscope_schema::{
    Body, Fact, FactNote, Kind, Note, PoolId, Summary, Totals, TraceWriter, decode_entries,
};

use super::records;
use crate::options::Options;
use crate::spool::{name_part, private_file};
use crate::sys;

/// The trace names this many programs, and this many things that went unseen.
const MAX_NAMES: usize = 48;
const OTHER_PROGRAMS: &str = "other programs";

/// What is kept of one finished trace, or of many.
#[derive(Default)]
pub struct Digest {
    folded: Folded,
    pools: Vec<(Pool, Option<Description>, PoolSummary)>,
    unseen: Vec<Unseen>,
    peak_rss_bytes: Option<u64>,
    /// How many of the processes have the kernel's own figure for their peak.
    exact_peaks: u64,
    /// It was killed, met an error or a failed allocation, or has marks or gaps.
    pub is_notable: bool,
    /// The most that any pool, or the RSS, rose.
    pub rise_bytes: u64,
    pub is_of_many: bool,
}

impl Digest {
    pub fn read(path: &Path) -> io::Result<Digest> {
        let file = File::open(path)?;
        let (mut whole, mut notes, mut facts) = (Summary::default(), Vec::new(), Vec::new());
        for record in records::walk(&file, file.metadata()?.len()) {
            match record.kind() {
                RecordKind::CHUNK | RecordKind::OUTLINE => {
                    whole.merge(
                        &Summary::decode(&record.payload(&file)?).map_err(io::Error::other)?,
                    );
                }
                kind @ (RecordKind::NOTES | RecordKind::PACKED_NOTES) => {
                    let entries =
                        decode_entries(kind, &record.payload(&file)?).map_err(io::Error::other)?;
                    notes.extend(entries.notes.into_iter().map(|note| note.body));
                    facts.extend(entries.facts.into_iter().map(|note| note.fact));
                }
                _ => {}
            }
        }
        let mut digest = Digest::default();
        let is_forked = digest.take_notes(notes, &whole);
        facts.into_iter().for_each(|fact| digest.take_fact(fact));
        // A forked child's RSS is mostly its parent's.
        digest.rise_bytes =
            digest.rise_bytes.max(digest.peak_rss_bytes.filter(|_| !is_forked).unwrap_or(0));
        Ok(digest)
    }

    /// True if the process was forked.
    fn take_notes(&mut self, notes: Vec<Body>, whole: &Summary) -> bool {
        let (mut program, mut is_forked, mut is_whole) = (String::new(), false, false);
        for body in notes {
            match body {
                Body::Process(process) => {
                    let path = process.command.first().unwrap_or(&process.executable);
                    program = name_part(path.rsplit('/').next().unwrap_or_default());
                    is_forked = !process.forked_from.is_empty();
                }
                Body::Pool(pool) => {
                    self.pools.retain(|own| own.0.id != pool.id);
                    let summary = whole.pool(pool.id).cloned();
                    self.pools.extend(summary.map(|summary| (*pool, None, summary)));
                }
                Body::Sample(sample) => {
                    self.peak_rss_bytes = self.peak_rss_bytes.max(sample.rss_bytes)
                }
                Body::Ending(ending) => {
                    is_whole = matches!(
                        ending,
                        Ending::Exited { .. } | Ending::Replaced | Ending::Stopped
                    );
                    self.folded.failed =
                        u64::from(!is_whole || matches!(ending, Ending::Exited { code: 1.. }));
                }
                Body::Gap(_) => {
                    self.add_unseen(Unseen::new(Cause::Cap, "a folded trace had lost events"))
                }
                Body::Error { .. } | Body::Mark { .. } | Body::SpanBegin { .. } => {
                    self.is_notable = true
                }
                _ => {}
            }
        }
        self.is_notable |= !is_whole || !self.unseen.is_empty();
        if !is_whole {
            self.add_unseen(Unseen::new(Cause::Cap, "a folded trace was that of a killed process"));
        }
        for (_, _, summary) in &mut self.pools {
            let opening_bytes = std::mem::take(&mut summary.opening).allocated_bytes;
            self.rise_bytes =
                self.rise_bytes.max(summary.peak_allocated.bytes.saturating_sub(opening_bytes));
            self.is_notable |= summary.count(Kind::Failed) > 0;
            let allocated_bytes = summary.closing.allocated_bytes.saturating_sub(opening_bytes);
            summary.closing = Totals { allocated_bytes, ..summary.closing };
        }
        (self.folded.processes, self.folded.programs) = (1, vec![(program, 1)]);
        is_forked
    }

    fn take_fact(&mut self, fact: Fact) {
        match fact {
            Fact::Unseen(unseen) => self.add_unseen(unseen),
            Fact::Folded(folded) => (self.folded, self.is_of_many) = (folded, true),
            Fact::HighWater(mark) => {
                self.peak_rss_bytes = self.peak_rss_bytes.max(Some(mark.bytes));
                self.exact_peaks = if mark.is_final { self.folded.processes } else { 0 };
            }
            Fact::Description(description) => {
                let own = self.pools.iter_mut().filter(|own| own.0.id == description.pool);
                own.for_each(|own| own.1 = Some(description));
            }
            _ => {}
        }
    }

    pub fn add_unseen(&mut self, mut unseen: Unseen) {
        if self.unseen.len() >= MAX_NAMES
            && self.unseen.iter().all(|own| own.subject != unseen.subject)
        {
            (unseen.subject, unseen.reason) = (OTHER_PROGRAMS.to_owned(), String::new());
        }
        unseen.add_to(&mut self.unseen);
    }

    pub fn add(&mut self, more: Digest) {
        self.folded.processes += more.folded.processes;
        self.folded.failed += more.folded.failed;
        self.exact_peaks += more.exact_peaks;
        for (program, count) in more.folded.programs {
            let programs = &mut self.folded.programs;
            match programs.iter().position(|own| own.0 == program) {
                Some(index) => programs[index].1 += count,
                None => programs.extend((programs.len() < MAX_NAMES).then_some((program, count))),
            }
        }
        more.unseen.into_iter().for_each(|unseen| self.add_unseen(unseen));
        self.peak_rss_bytes = self.peak_rss_bytes.max(more.peak_rss_bytes);
        for (pool, description, summary) in more.pools {
            match self.pools.iter_mut().find(|own| own.0.name == pool.name) {
                Some((_, _, own)) => {
                    let closing = std::cmp::max_by_key(own.closing, summary.closing, |end| {
                        end.allocated_bytes
                    });
                    own.merge(&summary);
                    own.closing = closing;
                }
                None => self.pools.push((pool, description, summary)),
            }
        }
    }

    /// Adds this to the run's trace of the others, which is replaced whole.
    pub fn add_to_file(self, options: &Options) -> io::Result<()> {
        let (host, path) = (sys::host_and_kernel().0, path(options));
        let mut all = if path.exists() { Digest::read(&path)? } else { Digest::default() };
        all.add(self);
        let process = Process {
            run_id: options.run_id.clone(),
            source: "folded".to_owned(),
            command: vec![format!("({} other processes)", all.folded.processes)],
            labels: options.labels.clone(),
            host,
            ..Default::default()
        };
        let draft = path.with_extension("rewriting");
        let bytes = all.encode(process)?;
        let written = private_file().create(true).truncate(true).open(&draft)?.write_all(&bytes);
        written
            .and_then(|()| fs::rename(&draft, &path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    pub fn unseen_count(&self) -> u64 {
        self.unseen.iter().map(|unseen| unseen.count).sum()
    }

    pub fn count_stray(&mut self, unseen: Unseen) {
        self.folded.processes += 1;
        self.add_unseen(unseen);
    }

    fn encode(self, process: Process) -> io::Result<Vec<u8>> {
        let mut writer = TraceWriter::new(Vec::new());
        writer.note(&Note::at(0, Body::Process(Box::new(process))))?;
        let is_final = self.exact_peaks == self.folded.processes;
        let mut facts = vec![Fact::Folded(self.folded)];
        facts.extend(
            self.peak_rss_bytes
                .map(|bytes| Fact::HighWater(HighWater { bytes, is_final, ..Default::default() })),
        );
        facts.extend(self.unseen.into_iter().map(Fact::Unseen));
        let mut whole = Summary::default();
        // Processes number their pools each in its own way.
        for ((pool, description, mut summary), id) in
            self.pools.into_iter().zip((0..=u8::MAX).map(PoolId))
        {
            let (basis, stacks, opening) = (Basis::Reported, StackMode::Off, Totals::default());
            writer.note(&Note::at(
                0,
                Body::Pool(Box::new(Pool { id, basis, stacks, opening, ..pool })),
            ))?;
            facts.extend(description.map(|mut description| {
                (description.pool, description.draws_from) = (id, None);
                Fact::Description(description)
            }));
            let peaks = [&mut summary.peak_allocated, &mut summary.peak_active];
            for peak in peaks.into_iter().chain(&mut summary.peak_reserved) {
                (peak.seq, peak.time_us) = (0, None);
            }
            whole.events += summary.counts.iter().sum::<u64>();
            whole.pools.push(PoolSummary { pool: id, ..summary });
        }
        if self.peak_rss_bytes.is_some() {
            let sample = Sample { rss_bytes: self.peak_rss_bytes, ..Default::default() };
            writer.note(&Note::at(0, Body::Sample(Box::new(sample))))?;
        }
        facts.into_iter().try_for_each(|fact| writer.fact(&FactNote::at(0, fact)))?;
        whole.end_seq = whole.events;
        if whole.events > 0 {
            writer.outline(&whole)?;
        }
        writer.note(&Note::at(whole.end_seq, Body::Ending(Ending::Stopped)))?;
        writer.finish()
    }
}

/// The name of a run's trace of the others, without its extension.
pub fn stem(host: &str, run_id: &str) -> String {
    format!("{}-others-{}", name_part(host), name_part(run_id))
}

fn path(options: &Options) -> PathBuf {
    options.directory.join(format!("{}.pscope", stem(&sys::host_and_kernel().0, &options.run_id)))
}
