//! Recording by a call, with a sealer thread inside the process.

use std::io;
use std::path::PathBuf;

use poolscope_schema::note::Ending;

use super::{spans, table};
use crate::options::Options;
use crate::sys::thread::Entered;
use crate::writer::current;

/// Starts recording this process, and the children that it forks.
///
/// If the process is being recorded already, as under `poolscope record`, that recording goes on:
/// it takes the labels, and the other options are not used.
pub fn start(mut options: Options) -> io::Result<Recording> {
    options.directory = std::path::absolute(&options.directory)?;
    let owns_trace = match Entered::new() {
        // The copy is made and dropped inside the recorder, so that the heap's totals see neither.
        Some(thread) if table::is_own() => current::start(&thread, options.clone())?,
        _ => false,
    };
    if !owns_trace {
        options.labels.iter().for_each(|(key, value)| spans::label(key, value));
    }
    Ok(Recording { owns_trace })
}

/// A recording that lasts until this is dropped, or the program exits.
#[derive(Debug)]
#[must_use = "the recording stops when this is dropped"]
pub struct Recording {
    owns_trace: bool,
}

impl Recording {
    /// Finishes the trace and returns its path. `None` if another recording was on already, and
    /// goes on.
    pub fn stop(mut self) -> Option<PathBuf> {
        self.finish()
    }

    fn finish(&mut self) -> Option<PathBuf> {
        if !std::mem::take(&mut self.owns_trace) {
            return None;
        }
        Some(current::stop(&Entered::new()?, Ending::Stopped)?.trace_path.clone())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.finish();
    }
}
