//! Makes a process's two files: the trace with its first record, and the spool.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use poolscope_schema::note::Process;
use poolscope_schema::spool::{self, word};
use poolscope_schema::{Body, Note, record};

use crate::options::LIBRARY_PREFIX;
use crate::spool::ring::Ring;
use crate::spool::{BLOCK_BYTES, Counter, SpoolDir, name_part, private_file};
use crate::sys::{self, Mapping};

/// A new process gives up on a sealer that has made no round for this long.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Files {
    pub trace_path: PathBuf,
    pub spool: Mapping,
    pub start_us: u64,
}

impl Files {
    /// Like [`Files::create`]. If the budget has no room, this waits for the sealer to finish and fold
    /// the traces of processes that have ended, which it may have fallen behind with.
    pub fn create_when_there_is_room(spool_dir: &SpoolDir, process: Process) -> io::Result<Files> {
        for _ in 0..3 {
            match Files::create(spool_dir, process.clone()) {
                Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {}
                outcome => return outcome,
            }
            let round = || spool_dir.get(Counter::Rounds) + 1;
            let (asked, has_stalled) =
                (spool_dir.ask_to_settle(), spool_dir.get(Counter::StalledAt) == round());
            if has_stalled
                || !spool_dir.has_sealer()
                || !spool_dir.sync(ROOM_TIMEOUT, &|| spool_dir.has_settled(asked))
            {
                spool_dir.set(Counter::StalledAt, round());
                break;
            }
        }
        Files::create(spool_dir, process)
    }

    /// Makes the files for `process`, and tells the sealer. The caller holds the spool directory.
    pub fn create(spool_dir: &SpoolDir, process: Process) -> io::Result<Files> {
        Files::create_with(spool_dir, process, |path, _| private_file().create_new(true).open(path))
    }

    /// The same with a spool in memory, which is returned too. Whoever is given that can do nothing to
    /// this user's files. The spool directory has a link to it, for as long as it is open here.
    pub fn create_in_memory(spool_dir: &SpoolDir, process: Process) -> io::Result<(Files, File)> {
        let mut kept = None;
        let files = Files::create_with(spool_dir, process, |path, bytes| {
            let file =
                kept.insert(sys::memory_file(&format!("{LIBRARY_PREFIX}spool"), &[], bytes)?);
            symlink(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), path)?;
            file.try_clone()
        })?;
        Ok((files, kept.ok_or(io::ErrorKind::NotFound)?))
    }

    /// `make_spool` is given the spool's path and its size.
    fn create_with(
        spool_dir: &SpoolDir,
        mut process: Process,
        make_spool: impl FnOnce(&Path, u64) -> io::Result<File>,
    ) -> io::Result<Files> {
        let (trace_path, mut trace) = create_trace(&spool_dir.trace_directory, &process)?;
        let spool_path =
            spool_dir.path.join(trace_path.file_name().unwrap_or_default()).with_extension("spool");
        let named = spool_path
            .strip_prefix(&spool_dir.trace_directory)
            .ok()
            .filter(|_| !spool_dir.is_apart());
        process.spool_path = named.unwrap_or(&spool_path).to_string_lossy().into_owned();
        process.trace_id = sys::random() | 1;
        process.start_unix_us = Some(sys::unix_us());
        let start_us = sys::monotonic_us();
        let (trace_id, pid) = (process.trace_id, process.pid.unwrap_or(0));
        let is_writer = pid == std::process::id() && process.source != "sampler";

        let mut start = Vec::new();
        record::append_file_header(&mut start);
        record::append_notes(&mut start, &[Note::at(0, Body::Process(Box::new(process)))]);
        let trace_bytes = (start.len() as u64).next_multiple_of(BLOCK_BYTES);
        let spool = spool_dir.admit(trace_bytes).and_then(|slots| {
            let spool = trace
                .write_all(&start)
                .and_then(|()| make_spool(&spool_path, spool::file_bytes(slots)))
                .and_then(|file| prepare_spool(file, &spool_path, slots, pid, is_writer));
            spool.inspect_err(|_| {
                let _ = fs::remove_file(&spool_path);
                spool_dir.release_spool(slots);
                spool_dir.subtract(Counter::UsedBytes, trace_bytes);
                spool_dir.subtract(Counter::Traces, 1);
            })
        });
        let spool = spool.inspect_err(|_| drop(fs::remove_file(&trace_path)))?;

        let words = spool.words();
        words[word::TRACE_ID].store(trace_id, Relaxed);
        words[word::START_MONOTONIC_US].store(start_us, Relaxed);
        // Release pairs with the sealer's first look: it sees the header whole or not at all.
        words[word::MAGIC].store(spool::MAGIC, Release);
        spool_dir.add(Counter::Arrivals, 1);
        spool_dir.ring_doorbell();
        Ok(Files { trace_path, spool, start_us })
    }
}

/// `HOST-PROGRAM-PID[-rankN]`.
pub fn trace_stem(process: &Process) -> String {
    let program =
        process.command.first().filter(|name| !name.is_empty()).unwrap_or(&process.executable);
    let program = name_part(program.rsplit('/').next().unwrap_or_default());
    let rank = process.rank.map(|rank| format!("-rank{rank}")).unwrap_or_default();
    format!("{}-{program}-{}{rank}", name_part(&process.host), process.pid.unwrap_or(0))
}

/// `STEM[.2].pscope`. The counter tells apart the images of one process.
fn create_trace(directory: &Path, process: &Process) -> io::Result<(PathBuf, File)> {
    let (stem, mut image) = (trace_stem(process), 1);
    loop {
        let path = directory.join(if image == 1 {
            format!("{stem}.pscope")
        } else {
            format!("{stem}.{image}.pscope")
        });
        match private_file().create_new(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => image += 1,
            opened => return Ok((path, opened?)),
        }
    }
}

fn prepare_spool(
    file: File,
    path: &Path,
    slots: u64,
    pid: u32,
    is_writer: bool,
) -> io::Result<Mapping> {
    sys::preallocate(&file, spool::file_bytes(slots))?;
    let mapping = Mapping::shared(&file, spool::file_bytes(slots))?;
    mapping.keep_from_children();
    mapping.touch_pages_singly();
    let ring = Ring::new(mapping.words()).ok_or(io::ErrorKind::InvalidInput)?;
    ring.initialize();

    // A lock lasts as long as any use of the open file, and the mapping is one. So the lock ends
    // exactly when this process image does, whatever it does with its descriptors. Stacked file
    // systems drop it at the close, which the second look finds out.
    let locked = is_writer && file.lock().is_ok();
    drop(file);
    let lasts =
        locked && matches!(File::open(path)?.try_lock_shared(), Err(TryLockError::WouldBlock));
    ring.word(word::LOCK_LASTS).store(lasts.into(), Relaxed);
    ring.word(word::PID).store(pid.into(), Relaxed);
    // In a pid namespace that kept the outer `/proc`, the process's own id is another's there.
    let name = if is_writer { "self".to_owned() } else { pid.to_string() };
    let stat = fs::read(format!("/proc/{name}/stat")).unwrap_or_default();
    ring.word(word::START_TICKS).store(spool::start_ticks(&stat).unwrap_or(0), Relaxed);
    Ok(mapping)
}
