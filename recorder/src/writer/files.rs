//! Makes a process's two files: the trace with its first record, and the spool.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, Release};

use poolscope_schema::note::Process;
use poolscope_schema::spool::{self, word};
use poolscope_schema::{Body, Note, record};

use crate::ring::Ring;
use crate::station::{BLOCK_BYTES, Counter, Station, name_part, private_file};
use crate::sys::{self, Mapping};

pub struct Files {
    pub trace_path: PathBuf,
    pub spool: Mapping,
    pub start_us: u64,
}

impl Files {
    /// Makes the files for `process`, and tells the station's sealer. The caller holds the station.
    pub fn create(station: &Station, mut process: Process) -> io::Result<Files> {
        let (trace_path, mut trace) = create_trace(&station.trace_directory, &process)?;
        let spool_path =
            station.path.join(trace_path.file_name().unwrap_or_default()).with_extension("spool");
        let named =
            spool_path.strip_prefix(&station.trace_directory).ok().filter(|_| !station.is_apart());
        process.spool_path = named.unwrap_or(&spool_path).to_string_lossy().into_owned();
        process.trace_id = sys::random() | 1;
        process.start_unix_us = Some(sys::unix_us());
        let start_us = sys::monotonic_us();
        let (trace_id, pid) = (process.trace_id, process.pid.unwrap_or(0));

        let mut start = Vec::new();
        record::append_file_header(&mut start);
        record::append_notes(&mut start, &[Note::at(0, Body::Process(Box::new(process)))]);
        let trace_bytes = (start.len() as u64).next_multiple_of(BLOCK_BYTES);
        let spool = station.admit(trace_bytes).and_then(|slots| {
            let spool =
                trace.write_all(&start).and_then(|()| create_spool(&spool_path, slots, pid));
            spool.inspect_err(|_| {
                let _ = fs::remove_file(&spool_path);
                station.release_spool(slots);
                station.subtract(Counter::UsedBytes, trace_bytes);
                station.subtract(Counter::Traces, 1);
            })
        });
        let spool = spool.inspect_err(|_| drop(fs::remove_file(&trace_path)))?;

        let words = spool.words();
        words[word::TRACE_ID].store(trace_id, Relaxed);
        words[word::START_MONOTONIC_US].store(start_us, Relaxed);
        // Release pairs with the sealer's first look: it sees the header whole or not at all.
        words[word::MAGIC].store(spool::MAGIC, Release);
        station.add(Counter::Arrivals, 1);
        station.ring_doorbell();
        Ok(Files { trace_path, spool, start_us })
    }
}

/// `HOST-PROGRAM-PID[-rankN][.2].pscope`. The counter tells apart the images of one process.
fn create_trace(directory: &Path, process: &Process) -> io::Result<(PathBuf, File)> {
    let program =
        process.command.first().filter(|name| !name.is_empty()).unwrap_or(&process.executable);
    let program = name_part(program.rsplit('/').next().unwrap_or_default());
    let rank = process.rank.map(|rank| format!("-rank{rank}")).unwrap_or_default();
    let stem = format!("{}-{program}-{}{rank}", name_part(&process.host), process.pid.unwrap_or(0));
    let mut image = 1;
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

fn create_spool(path: &Path, slots: u64, pid: u32) -> io::Result<Mapping> {
    let file = private_file().create_new(true).open(path)?;
    sys::preallocate(&file, spool::file_bytes(slots))?;
    let mapping = Mapping::shared(&file, spool::file_bytes(slots))?;
    mapping.keep_from_children();
    mapping.touch_pages_singly();
    let ring = Ring::new(mapping.words()).ok_or(io::ErrorKind::InvalidInput)?;
    ring.initialize();

    // A lock lasts as long as any use of the open file, and the mapping is one. So the lock ends
    // exactly when this process image does, whatever it does with its descriptors. Stacked file
    // systems drop it at the close, which the second look finds out.
    let locked = pid == std::process::id() && file.lock().is_ok();
    drop(file);
    let lasts =
        locked && matches!(File::open(path)?.try_lock_shared(), Err(TryLockError::WouldBlock));
    ring.word(word::LOCK_LASTS).store(lasts.into(), Relaxed);
    ring.word(word::PID).store(pid.into(), Relaxed);
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    ring.word(word::START_TICKS).store(spool::start_ticks(&stat).unwrap_or(0), Relaxed);
    Ok(mapping)
}
