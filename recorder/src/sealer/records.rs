//! Reads back the records of a trace that the sealer wrote.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use poolscope_schema::note::Process;
use poolscope_schema::record::{FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope_schema::{Body, decode_notes};

use crate::spool::name_part;
use crate::sys;

pub struct Record {
    header: Header,
    /// Where it is in the file, header included.
    pub bytes: Range<u64>,
}

impl Record {
    pub fn kind(&self) -> RecordKind {
        self.header.kind
    }

    pub fn payload(&self, file: &File) -> io::Result<Vec<u8>> {
        let mut payload = vec![0; self.header.payload_bytes];
        file.read_exact_at(&mut payload, self.bytes.start + RECORD_HEADER_BYTES as u64)?;
        self.header.verify(&payload).map_err(io::Error::other)?;
        Ok(payload)
    }
}

/// The whole records in the first `length` bytes.
pub fn walk(file: &File, length: u64) -> impl Iterator<Item = Record> {
    let read = move |start: u64| {
        let mut bytes = [0; RECORD_HEADER_BYTES];
        file.read_exact_at(&mut bytes, start).ok()?;
        let header = Header::parse(&bytes).ok()?;
        let end = start + (RECORD_HEADER_BYTES + header.payload_bytes) as u64;
        (end <= length).then_some(Record { header, bytes: start..end })
    };
    std::iter::successors(read(FILE_HEADER_BYTES as u64), move |last| read(last.bytes.end))
}

/// What the first record says.
pub fn process(file: &File) -> Option<Box<Process>> {
    let first = walk(file, u64::MAX).next()?;
    match decode_notes(first.kind(), &first.payload(file).ok()?).ok()?.into_iter().next()?.body {
        Body::Process(process) => Some(process),
        _ => None,
    }
}

/// The traces in `directory` that a run made on this host, by name.
pub fn traces_of_run(directory: &Path, run_id: &str) -> Vec<PathBuf> {
    let host = name_part(&sys::host_and_kernel().0);
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let process = || process(&File::open(path).ok()?);
        name.starts_with(&host)
            && name.ends_with(".pscope")
            && process().is_some_and(|p| p.run_id == run_id && name_part(&p.host) == host)
    };
    let mut traces: Vec<_> = directory
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(is_ours)
        .collect();
    traces.sort();
    traces
}
