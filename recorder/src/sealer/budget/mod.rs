//! This host's trace files, kept within the run's budget.
//!
//! When the run nears its budget, its largest trace is rewritten at half its size or less, on
//! another thread, while commits go on being appended to the old file. Then those commits are
//! copied over and the new file is renamed into place, so a reader's mapping stays valid.
//!
//! | Percent of the budget | |
//! | --- | --- |
//! | 55 | rewriting starts |
//! | 65 | commits wait for it |
//! | 70 | new processes and last commits stop |
//! | 20 + 10 more | the new file, and the commits copied to it |

mod censuses;
mod fold;
mod follow;
mod heap_uses;
mod rewrite;
mod site_history;
mod tensor_facts;
mod thin;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use super::records;
use crate::spool::{
    BLOCK_BYTES, Counter, LEAST_TRACE_BYTES, LEDGER_PERCENT, SpoolDir, private_file,
};
use crate::sys;
use fold::Held;

const REWRITE_FROM_PERCENT: u64 = 55;
const COMMIT_PERCENT: u64 = 65;
const REWRITTEN_PERCENT: u64 = 20;
const CAUGHT_UP_PERCENT: u64 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TraceId(usize);

pub enum Refusal {
    /// A rewrite is under way: try again.
    MakingRoom,
    Failed(io::Error),
}

struct TraceFile {
    path: PathBuf,
    inode: u64,
    bytes: u64,
    /// What the ledger has for it.
    charged_bytes: u64,
    /// Its size after a rewrite that could not make it smaller.
    least_bytes: u64,
    /// What was live at its checkpoint, if that did not all fit in the file.
    held: Option<Held>,
}

struct Rewrite {
    trace: TraceId,
    /// The old file's length when the rewrite began.
    covered_bytes: u64,
    outcome: Receiver<io::Result<Option<Held>>>,
}

pub struct Store {
    spool_dir: Arc<SpoolDir>,
    traces: Vec<TraceFile>,
    /// The finished traces that nobody has asked for yet, oldest first.
    finished: VecDeque<TraceId>,
    /// The places of removed traces.
    vacant: Vec<TraceId>,
    rewrite: Option<Rewrite>,
}

fn in_blocks(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

impl TraceFile {
    /// Opens the file, unless its name has come to mean another.
    fn open(&self) -> io::Result<File> {
        let file = private_file().open(&self.path)?;
        if file.metadata()?.ino() == self.inode {
            Ok(file)
        } else {
            Err(io::Error::from_raw_os_error(libc::ENOENT))
        }
    }

    fn next_path(&self) -> PathBuf {
        self.path.with_extension("rewriting")
    }
}

impl Store {
    pub fn new(spool_dir: Arc<SpoolDir>) -> Store {
        Store {
            spool_dir,
            traces: Vec::new(),
            finished: VecDeque::new(),
            vacant: Vec::new(),
            rewrite: None,
        }
    }

    /// Takes on a trace whose present size is in the ledger already.
    pub fn register(&mut self, path: PathBuf, file: &File) -> io::Result<TraceId> {
        let found = file.metadata()?;
        let (inode, bytes) = (found.ino(), found.len());
        let trace = TraceFile {
            path,
            inode,
            bytes,
            charged_bytes: in_blocks(bytes),
            least_bytes: LEAST_TRACE_BYTES,
            held: None,
        };
        if let Some(id) = self.vacant.pop() {
            self.traces[id.0] = trace;
            return Ok(id);
        }
        self.traces.push(trace);
        Ok(TraceId(self.traces.len() - 1))
    }

    pub fn note_finished(&mut self, id: TraceId) {
        self.finished.push_back(id);
    }

    /// Gives each finished trace once, with its path and size.
    pub fn next_finished(&mut self) -> Option<(TraceId, PathBuf, u64)> {
        let id = self.finished.pop_front()?;
        Some((id, self.traces[id.0].path.clone(), self.traces[id.0].bytes))
    }

    /// Deletes a finished trace, which must not be the one that is being rewritten.
    pub fn remove(&mut self, id: TraceId) {
        let trace = &mut self.traces[id.0];
        if fs::remove_file(&trace.path).is_ok() {
            self.spool_dir.subtract(Counter::UsedBytes, trace.charged_bytes);
            self.spool_dir.subtract(Counter::Traces, 1);
            (trace.bytes, trace.held) = (0, None);
            self.vacant.push(id);
        }
    }

    /// Takes on what earlier sealers of this run finished on this host, so that the budget goes on
    /// covering it.
    pub fn adopt_earlier_traces(&mut self, run_id: &str) {
        let is_new_ledger = self.spool_dir.add(Counter::Adopted, 1) == 0;
        if is_new_ledger && self.spool_dir.get(Counter::RecordPid) != 0 {
            return;
        }
        for path in records::traces_of_run(&self.spool_dir.trace_directory, run_id) {
            let Ok(file) = File::open(&path) else { continue };
            // One that is just being made has its first record, and not yet its spool.
            let has_begun = records::walk(&file, u64::MAX).nth(1).is_some();
            if has_begun
                && !self
                    .spool_dir
                    .path
                    .join(path.file_name().unwrap_or_default())
                    .with_extension("spool")
                    .exists()
                && let Ok(TraceId(index)) = self.register(path, &file)
            {
                self.note_finished(TraceId(index));
                if !is_new_ledger {
                    continue;
                }
                self.spool_dir.add(Counter::UsedBytes, self.traces[index].charged_bytes);
                self.spool_dir.add(Counter::Traces, 1);
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.rewrite.is_none()
    }

    /// Appends `bytes`, and leaves in them whatever the file did not take.
    pub fn append(
        &mut self,
        id: TraceId,
        bytes: &mut Vec<u8>,
        is_last: bool,
    ) -> Result<(), Refusal> {
        let trace = &self.traces[id.0];
        let end = trace.bytes + bytes.len() as u64;
        let is_too_far = |rewrite: &Rewrite| {
            rewrite.trace == id
                && end - rewrite.covered_bytes > self.spool_dir.share(CAUGHT_UP_PERCENT)
        };
        if self.rewrite.as_ref().is_some_and(is_too_far) {
            return Err(Refusal::MakingRoom);
        }
        if end > sys::file_size_limit() {
            return Err(Refusal::Failed(io::Error::from_raw_os_error(libc::EFBIG)));
        }
        let more = in_blocks(end).saturating_sub(trace.charged_bytes);
        if !self.spool_dir.reserve(more, if is_last { LEDGER_PERCENT } else { COMMIT_PERCENT }) {
            self.start_rewrite(1);
            let over_budget = Refusal::Failed(io::Error::from_raw_os_error(libc::EDQUOT));
            return Err(if self.is_idle() { over_budget } else { Refusal::MakingRoom });
        }
        let trace = &mut self.traces[id.0];
        trace.charged_bytes += more;
        let file = trace.open().map_err(Refusal::Failed)?;
        while !bytes.is_empty() {
            match file.write_at(bytes, trace.bytes) {
                Ok(written) => {
                    trace.bytes += written as u64;
                    bytes.drain(..written);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Refusal::Failed(error)),
            }
        }
        Ok(())
    }

    /// Finishes a rewrite that is ready, and starts one that is due.
    pub fn tend(&mut self) {
        if let Some(rewrite) = &self.rewrite {
            let outcome = match rewrite.outcome.try_recv() {
                Err(TryRecvError::Empty) => return,
                received => received.unwrap_or_else(|gone| Err(io::Error::other(gone))),
            };
            let (id, covered_bytes) = (rewrite.trace, rewrite.covered_bytes);
            self.rewrite = None;
            if outcome.and_then(|held| self.replace(id, covered_bytes, held)).is_err() {
                let trace = &mut self.traces[id.0];
                let _ = fs::remove_file(trace.next_path());
                trace.least_bytes = trace.bytes;
            }
        }
        if self.spool_dir.get(Counter::UsedBytes) > self.spool_dir.share(REWRITE_FROM_PERCENT) {
            self.start_rewrite(2);
        }
    }

    /// Starts on the largest trace that is more than `factor` times its least size.
    fn start_rewrite(&mut self, factor: u64) {
        let shrinkable = self
            .traces
            .iter_mut()
            .enumerate()
            .filter(|(_, trace)| trace.bytes > factor * trace.least_bytes);
        let (None, Some((index, trace))) =
            (&self.rewrite, shrinkable.max_by_key(|(_, trace)| trace.bytes))
        else {
            return;
        };
        let most_bytes = self.spool_dir.share(REWRITTEN_PERCENT).min(trace.bytes);
        let plan = rewrite::Plan {
            covered_bytes: trace.bytes,
            target_bytes: most_bytes.min(trace.bytes / 2),
            most_bytes,
        };
        let (old, new, held) = (trace.open(), trace.next_path(), trace.held.take());
        let (spool_dir, (sender, outcome)) = (self.spool_dir.clone(), mpsc::sync_channel(1));
        self.rewrite =
            Some(Rewrite { trace: TraceId(index), covered_bytes: plan.covered_bytes, outcome });
        // If no thread starts, the sender is dropped, which reads as a failure.
        let _ = sys::spawn::thread(move || {
            let new = private_file().create(true).truncate(true).open(new);
            let _ = sender.send(old.and_then(|old| rewrite::rewrite(&old, &new?, &plan, held)));
            spool_dir.ring_doorbell();
        });
    }

    fn replace(&mut self, id: TraceId, covered_bytes: u64, held: Option<Held>) -> io::Result<()> {
        let trace = &mut self.traces[id.0];
        let (mut old, mut new) = (trace.open()?, private_file().open(trace.next_path())?);
        let rewritten_bytes = new.seek(SeekFrom::End(0))?;
        old.seek(SeekFrom::Start(covered_bytes))?;
        io::copy(&mut old, &mut new)?;
        let found = new.metadata()?;
        fs::rename(trace.next_path(), &trace.path)?;

        if rewritten_bytes > covered_bytes / 4 * 3 {
            trace.least_bytes = found.len().max(LEAST_TRACE_BYTES);
        }
        self.spool_dir.subtract(
            Counter::UsedBytes,
            trace.charged_bytes.saturating_sub(in_blocks(found.len())),
        );
        (trace.inode, trace.bytes, trace.charged_bytes, trace.held) =
            (found.ino(), found.len(), in_blocks(found.len()), held);
        Ok(())
    }
}
