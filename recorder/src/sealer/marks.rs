//! Marks from programs that do not link to the recorder: each line appended to the run's marks
//! file becomes a mark in every live trace. A plain file never blocks its writer, as a pipe would.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::spool::{BLOCK_BYTES, Counter, SpoolDir, private_file};
use crate::sys;

/// A longer line is cut into several marks.
const MAX_LINE_BYTES: usize = 2048;

/// Wakes the sealer whenever the file is written, so that a mark lands where it was set.
pub fn ring_on_change(spool_dir: &Arc<SpoolDir>) {
    let created = private_file().create(true).open(spool_dir.marks_path());
    let Some(mut changes) =
        created.ok().and_then(|_| sys::watch_for_writes(&spool_dir.marks_path()))
    else {
        return;
    };
    let spool_dir = spool_dir.clone();
    let _ = sys::spawn::thread(move || {
        while changes.read(&mut [0; 4096]).is_ok() {
            spool_dir.ring_doorbell();
        }
    });
}

/// The whole lines that have been added since the last call.
pub fn take_new(spool_dir: &SpoolDir) -> Vec<String> {
    let (path, mut read) = (spool_dir.marks_path(), spool_dir.get(Counter::MarksRead));
    let length = fs::metadata(&path).map_or(read, |found| found.len());
    if length == read {
        return Vec::new();
    }
    // Somebody wrote with `>`.
    read = if length < read { 0 } else { read };
    let mut bytes = vec![0; (length - read).min(64 << 10) as usize];
    if File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, read)).is_err() {
        return Vec::new();
    }
    let lines =
        bytes.split_inclusive(|&byte| byte == b'\n').flat_map(|line| line.chunks(MAX_LINE_BYTES));
    let lines: Vec<&[u8]> =
        lines.take_while(|line| line.ends_with(b"\n") || line.len() == MAX_LINE_BYTES).collect();
    let end = read + lines.iter().map(|line| line.len() as u64).sum::<u64>();
    spool_dir.set(Counter::MarksRead, end);
    spool_dir.add(Counter::UsedBytes, (end / BLOCK_BYTES - read / BLOCK_BYTES) * BLOCK_BYTES);
    let names = lines.iter().map(|line| String::from_utf8_lossy(line).trim().to_owned());
    names.filter(|name| !name.is_empty()).collect()
}
