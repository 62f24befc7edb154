//! One budget for all the runs in a directory, kept by deleting whole runs that have ended.
//!
//! A file counts as part of a run only if the recorder made it and it still has the name that it
//! got then. So a copy, a renamed trace, a link and any other file are neither counted nor deleted.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use poolscope_schema::note::{Ending, Process};
use poolscope_schema::record::RecordKind;
use poolscope_schema::spool::{self, word};
use poolscope_schema::{Body, decode_notes};

use super::{records, watch};
use crate::options::Options;
use crate::spool::{BLOCK_BYTES, SpoolDir, name_part};
use crate::sys;
use crate::writer::trace_stem;

/// Other live runs grow, so a sealer looks at the directory again this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// A sealer appends every few seconds. An unfinished trace whose spool is out of reach, as on
/// another host, is taken to be live until it has been left alone for this long.
const QUIET: Duration = Duration::from_secs(600);
/// The signals with which a service is asked to stop.
const POLITE_SIGNALS: [i32; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];

/// What [`make_room`] did.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Room {
    pub deleted_runs: u64,
    /// How many of those are not known to have ended cleanly.
    pub deleted_unclean_runs: u64,
    pub deleted_bytes: u64,
    /// What is still missing, because other runs are live or could not be deleted.
    pub missing_bytes: u64,
}

/// How a run ended, in the order in which runs are deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Clean,
    /// A process was ended by a signal that nobody saw, which may have been a request to stop.
    Unknown,
    Failed,
}

/// One trace of a run.
struct Member {
    path: PathBuf,
    process: Box<Process>,
    bytes: u64,
    modified: SystemTime,
}

/// What one run left on one host.
struct Run {
    members: Vec<Member>,
    spool_directory: PathBuf,
    bytes: u64,
}

/// Deletes earlier runs until the directory's budget has room for all that this run may write.
pub fn make_room(options: &Options) -> Room {
    let Some(most_bytes) = options.max_directory_bytes else { return Room::default() };
    let mut runs = other_runs(options);
    let wanted_bytes =
        runs.iter().map(|run| run.bytes).fold(options.max_bytes, u64::saturating_add);
    let mut room =
        Room { missing_bytes: wanted_bytes.saturating_sub(most_bytes), ..Room::default() };
    if room.missing_bytes == 0 {
        return room;
    }
    let live: Vec<Run> = runs.extract_if(.., |run| run.is_live()).collect();
    runs.retain(|run| !live.iter().any(|other| run.ran_beside(other)));
    let mut ended: Vec<(Fate, Run)> = runs.into_iter().map(|run| (run.fate(), run)).collect();
    ended.sort_by_key(|(fate, run)| (*fate, run.modified()));
    for (fate, run) in ended {
        if room.missing_bytes > 0 && run.delete() {
            room.deleted_runs += 1;
            room.deleted_unclean_runs += u64::from(fate != Fate::Clean);
            room.deleted_bytes += run.bytes;
            room.missing_bytes = room.missing_bytes.saturating_sub(run.bytes);
        }
    }
    room
}

/// Keeps the directory's budget on another thread, for as long as `work` lasts.
pub(super) fn keep_during(options: &Options, work: impl FnOnce()) {
    std::thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        if options.max_directory_bytes.is_some() {
            // With no thread to be had, sealing matters more.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                make_room(options);
                while ended.recv_timeout(CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    make_room(options);
                }
            });
        }
        work();
    });
}

/// The runs in the directory, but for the one that `options` describe on this host.
fn other_runs(options: &Options) -> Vec<Run> {
    let mut members = BTreeMap::<_, Vec<Member>>::new();
    for member in entries(&options.directory).filter_map(Member::at) {
        let key = (name_part(&member.process.run_id), name_part(&member.process.host));
        members.entry(key).or_default().push(member);
    }
    members.remove(&(name_part(&options.run_id), name_part(&sys::host_and_kernel().0)));
    let run = |((run_id, host), members): ((String, String), Vec<Member>)| {
        let spool_directory = options.directory.join(SpoolDir::name(&run_id, &host));
        let mut run = Run { members, spool_directory, bytes: 0 };
        let sizes = run.side_files().filter_map(|path| Some(bytes_on_disk(&plain_file(&path)?)));
        run.bytes = sizes.chain(run.members.iter().map(|member| member.bytes)).sum();
        run
    };
    members.into_iter().map(run).collect()
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// `None` for a link, a pipe and the like.
fn plain_file(path: &Path) -> Option<fs::Metadata> {
    fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file)
}

fn bytes_on_disk(file: &fs::Metadata) -> u64 {
    file.len().next_multiple_of(BLOCK_BYTES)
}

fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl Member {
    fn at(path: PathBuf) -> Option<Member> {
        let name = path.file_name()?.to_str()?.strip_suffix(".pscope")?;
        let found = plain_file(&path).filter(|found| found.uid() == sys::user_id())?;
        let process = records::process(&File::open(&path).ok()?)?;
        let is_image =
            |rest: &str| rest.strip_prefix('.').is_some_and(|n| n.parse::<u32>().is_ok());
        let is_as_made = match name.strip_prefix(&trace_stem(&process)) {
            Some(rest) => process.trace_id != 0 && (rest.is_empty() || is_image(rest)),
            None => name == super::others::stem(&process.host, &process.run_id),
        };
        let (bytes, modified) = (bytes_on_disk(&found), found.modified().ok()?);
        is_as_made.then_some(Member { path, process, bytes, modified })
    }

    fn spool_path(&self) -> PathBuf {
        self.path.with_file_name("").join(&self.process.spool_path)
    }

    /// A word of its spool's header, if the spool is still there.
    fn spool_word(&self, index: usize) -> Option<u64> {
        let (path, mut bytes) = (self.spool_path(), [0; 8]);
        fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        File::open(path).ok()?.read_exact_at(&mut bytes, 8 * index as u64).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    fn is_live(&self) -> bool {
        match self.spool_word(word::PID) {
            Some(pid) => {
                let is_there = |ticks| Some(ticks) == self.spool_word(word::START_TICKS);
                is_locked(&self.spool_path()) || watch::start_ticks(pid).is_some_and(is_there)
            }
            None => !self.modified.elapsed().is_ok_and(|age| age > QUIET) && !self.is_finished(),
        }
    }

    fn is_finished(&self) -> bool {
        let last = |file: File| records::walk(&file, self.bytes).last().map(|last| last.kind());
        File::open(&self.path).ok().and_then(last) == Some(RecordKind::END)
    }

    fn ending(&self) -> Option<Ending> {
        if let Some(word) = self.spool_word(word::ENDING) {
            return spool::decode_ending(word);
        }
        let file = File::open(&self.path).ok()?;
        let mut notes: Vec<_> = records::walk(&file, self.bytes).collect();
        notes.retain(|own| matches!(own.kind(), RecordKind::NOTES | RecordKind::PACKED_NOTES));
        notes.iter().rev().find_map(|record| {
            let notes = decode_notes(record.kind(), &record.payload(&file).ok()?).ok()?;
            notes.into_iter().find_map(|note| match note.body {
                Body::Ending(ending) => Some(ending),
                _ => None,
            })
        })
    }
}

impl Run {
    /// Its spool directory's files, and what a sealer left of a rewrite.
    fn side_files(&self) -> impl Iterator<Item = PathBuf> {
        let is_spool_file = |path: &PathBuf| {
            path.extension().is_some_and(|extension| extension == "spool")
                || [SpoolDir::CONTROL, SpoolDir::MARKS].iter().any(|name| path.ends_with(name))
        };
        let is_directory =
            fs::symlink_metadata(&self.spool_directory).is_ok_and(|own| own.is_dir());
        let spools =
            entries(&self.spool_directory).filter(move |own| is_directory && is_spool_file(own));
        spools.chain(self.members.iter().map(|member| member.path.with_extension("rewriting")))
    }

    fn modified(&self) -> Option<SystemTime> {
        self.members.iter().map(|member| member.modified).max()
    }

    fn is_live(&self) -> bool {
        is_locked(&self.spool_directory.join(SpoolDir::CONTROL))
            || self.members.iter().any(Member::is_live)
    }

    /// True if this is another host's part of a job that is still running.
    fn ran_beside(&self, live: &Run) -> bool {
        let start_us = live.members.iter().filter_map(|own| own.process.start_unix_us).min();
        let start =
            start_us.and_then(|us| SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(us)));
        self.members[0].process.run_id == live.members[0].process.run_id && self.modified() >= start
    }

    /// A helper's exit code is its parent's business, but a crash or a kill anywhere is evidence.
    fn fate(&self) -> Fate {
        let fate = |member: &Member| {
            let is_parent = |other: &Member| other.process.pid == member.process.parent_pid;
            match member.ending() {
                Some(Ending::Exited { code: 0 } | Ending::Replaced | Ending::Stopped) => {
                    Fate::Clean
                }
                // A shell or a JVM that was asked to stop exits with 128 plus the signal.
                Some(Ending::Exited { code })
                    if POLITE_SIGNALS.contains(&code.wrapping_sub(128)) =>
                {
                    Fate::Clean
                }
                Some(Ending::Exited { .. }) if self.members.iter().any(is_parent) => Fate::Clean,
                Some(Ending::Signalled { signal, .. }) if POLITE_SIGNALS.contains(&signal) => {
                    Fate::Clean
                }
                Some(Ending::Vanished { out_of_memory: false }) => Fate::Unknown,
                // With no ending at all, the sealer was killed too, as when a container's memory runs out.
                _ => Fate::Failed,
            }
        };
        self.members.iter().map(fate).max().unwrap_or(Fate::Clean)
    }

    /// False if a process is just joining the run, or a trace could not be deleted.
    fn delete(&self) -> bool {
        let directory = File::open(&self.spool_directory);
        if directory.as_ref().is_ok_and(|directory| directory.try_lock().is_err()) || self.is_live()
        {
            return false;
        }
        // The traces go last, since only they show that the other files are a run's.
        self.side_files().for_each(|path| drop(fs::remove_file(path)));
        let _ = fs::remove_dir(&self.spool_directory);
        self.members.iter().for_each(|member| drop(fs::remove_file(&member.path)));
        !self.members.iter().any(|member| member.path.exists())
    }
}
