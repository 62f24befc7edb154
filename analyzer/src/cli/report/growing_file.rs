//! Notices that an input has changed, and reads one that another program is still writing.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::trace::Trace;
use crate::{Error, Result, input};

/// A last line without its line break counts once the file has been left alone for this long.
const QUIET: Duration = Duration::from_secs(60);
/// An unfinished line is looked for in this many of the last bytes.
const TAIL_BYTES: u64 = 4096;

/// How a file stood. A pipe has no stamp, since it cannot be read again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    modified: SystemTime,
    length: u64,
    /// The end of a line that is still being written. Its `55` may yet become `556764000`.
    unfinished_bytes: u64,
}

impl Stamp {
    /// `earlier` is the stamp of what was last read. Only a file that has changed since is taken to
    /// be still written.
    pub fn of(path: &Path, earlier: Option<Stamp>) -> Option<Stamp> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let (modified, length) = (metadata.modified().ok()?, metadata.len());
        let whole = Stamp { modified, length, unfinished_bytes: 0 };
        let is_written = earlier.is_some_and(|earlier| earlier != whole)
            && !modified.elapsed().is_ok_and(|age| age > QUIET);
        let unfinished_bytes = is_written.then(|| unfinished_line(path, length)).flatten();
        Some(Stamp { unfinished_bytes: unfinished_bytes.unwrap_or(0), ..whole })
    }
}

/// The length of what follows the last line break, if the file ends in text.
fn unfinished_line(path: &Path, length: u64) -> Option<u64> {
    let (mut file, mut tail) = (File::open(path).ok()?, Vec::new());
    file.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES))).ok()?;
    file.take(length.min(TAIL_BYTES)).read_to_end(&mut tail).ok()?;
    let is_text = tail.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    tail.iter().rev().position(|&byte| byte == b'\n').filter(|_| is_text).map(|bytes| bytes as u64)
}

/// Opens an input without its unfinished line. JSON whose last line is only a bracket cannot be read
/// that way, and is read whole.
pub fn open(path: &Path, stamp: Option<Stamp>, options: &input::Options) -> Result<Trace> {
    let finished_lines = |stamp: Stamp| {
        let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
        input::read(path, file.take(stamp.length - stamp.unfinished_bytes), options)
    };
    let is_written = |stamp: &Stamp| stamp.unfinished_bytes > 0;
    let trace = stamp.filter(is_written).and_then(|stamp| finished_lines(stamp).ok());
    trace.map_or_else(|| input::open(path, options), Ok)
}
