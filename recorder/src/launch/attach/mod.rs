//! Recording a process that is already running: what `poolscope attach` is made of.
//!
//! The trace is made from outside, and the sealer takes samples and censuses at once. Then a helper
//! process loads the recorder into the target and hands it the trace's spool. The target stops
//! recording by itself when this process finishes or dies, so leaving needs no second visit.

#[cfg(target_arch = "x86_64")]
mod entry;
mod helper;
mod refusal;
mod target;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use poolscope_schema::Fact;
use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Ending;
use poolscope_schema::spool::word;

use super::signals::Interruptions;
use super::{Outcome, Run, SEALER_CHECK_INTERVAL, SEALER_TIMEOUT};
use crate::options::{HeapMode, LIBRARY_PREFIX, Options, Pools};
use crate::spool::{CONTROL_BYTES, Counter, SpoolDir};
use crate::sys::{self, Mapping};
use crate::writer::attached::Request;
use crate::writer::{Files, Session, last_look};
use helper::Helper;
pub use refusal::Refusal;
pub use target::Target;

/// How soon a signal, the target's end or the helper's answer is noticed.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// Finer than that of `record`, because a leak has to show within a short visit.
const HEAP_INTERVAL_BYTES: u64 = 64 << 10;

/// Why a recording has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    TimeUp,
    Interrupted,
    ProcessEnded,
    /// The process runs another program now.
    ProcessReplaced,
}

/// A running process that is being recorded.
pub struct Attachment {
    run: Run,
    target: Target,
    options: Options,
    interruptions: Interruptions,
    /// This process's own end of the spool. It writes only while the target does not.
    session: Session,
    spool: File,
    /// The target's control page. The run's own would let it steer a sealer that has our rights.
    guest: SpoolDir,
    control: File,
    relayed_doorbell: u64,
    end: Option<End>,
}

impl Attachment {
    /// Starts watching from outside. Call this on the first thread, while there is no other.
    pub fn begin(target: Target, mut options: Options) -> io::Result<Attachment> {
        let interruptions = Interruptions::hold();
        if options.heap != HeapMode::Exact {
            options.heap = HeapMode::Light;
            options.heap_interval_bytes.get_or_insert(HEAP_INTERVAL_BYTES);
        }
        let mut run = Run::without_sealer(Options { pools: Pools::None, ..options.clone() })?;
        run.spool_dir.set(Counter::CommandPid, target.pid().into());
        run.keep_sealer()?;
        run.await_sealer();

        let process = target.description(&options);
        let (files, spool) = Files::create_in_memory(&run.spool_dir, process)?;
        sys::mark_at_death(&files.spool.words()[word::ATTACHER]);
        files.spool.words()[word::IS_OUTSIDE].store(1, Relaxed);
        let quiet = Options { stacks: crate::Stacks::Off, ..options.clone() };
        let session = Session::new(files, Arc::clone(&run.spool_dir), &quiet)?;
        if let Some(children) = target.unrecorded_children() {
            session.fact(None, Fact::Unseen(children));
        }
        let control = sys::memory_file(&format!("{LIBRARY_PREFIX}control"), &[], CONTROL_BYTES)?;
        let guest = SpoolDir::with_control(PathBuf::new(), &options, &control)?;
        // The link to the spool lasts only as long as this process, so the sealer must have it open.
        run.spool_dir.sync(SEALER_TIMEOUT, &|| run.spool_dir.get(Counter::Steps) > 0);
        let (relayed_doorbell, end) = (0, None);
        Ok(Attachment {
            run,
            target,
            options,
            interruptions,
            session,
            spool,
            guest,
            control,
            relayed_doorbell,
            end,
        })
    }

    pub fn trace_path(&self) -> &Path {
        &self.session.trace_path
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.session.spool.words()[index]
    }

    /// Keeps the recording going until `is_done`, or until it ends for another reason.
    pub fn wait_until(&mut self, mut is_done: impl FnMut() -> bool) {
        let mut checked = Instant::now();
        while self.end.is_none() && !is_done() {
            sys::futex_wait(
                self.guest.counter(Counter::Doorbell),
                self.relayed_doorbell,
                LOOK_INTERVAL,
            );
            let doorbell = self.guest.get(Counter::Doorbell);
            if std::mem::replace(&mut self.relayed_doorbell, doorbell) != doorbell {
                self.run.spool_dir.ring_doorbell();
            }
            if checked.elapsed() >= SEALER_CHECK_INTERVAL {
                checked = Instant::now();
                let _ = self.run.keep_sealer();
            }
            self.end = match () {
                _ if !self.target.is_running() => Some(End::ProcessEnded),
                _ if self.target.is_replaced() => Some(End::ProcessReplaced),
                _ => self.interruptions.take().then_some(End::Interrupted),
            };
        }
    }

    /// Loads the recorder into the target, and returns how long one of its threads was held up.
    /// After a refusal the recording goes on from outside, and its trace says why. `None` if the
    /// recording ended first.
    pub fn enter(&mut self) -> Option<Result<Duration, Refusal>> {
        if self.end.is_some() {
            return None;
        }
        let spool_bytes = size_of_val(self.session.spool.words()) as u64;
        let request = Request { spool_bytes, ..Request::of(&self.options) };
        let helper = Helper::start(|| {
            // A forked child does not get the spool's mapping.
            let spool = Mapping::shared(&self.spool, spool_bytes)?;
            let is_wanted = || !sys::is_marked_dead(&spool.words()[word::ATTACHER]);
            enter(&self.target, request, [&self.spool, &self.control], &is_wanted)
        });
        let outcome = match helper {
            Ok(mut helper) => {
                let mut outcome = None;
                self.wait_until(|| {
                    outcome = helper.outcome();
                    outcome.is_some()
                });
                outcome
            }
            Err(error) => Some(Err(error.into())),
        };
        // A helper that was lost may have done its work first.
        let is_outside = self.word(word::IS_OUTSIDE).load(Acquire) != 0;
        let refusal = match &outcome {
            Some(Ok(_)) => return outcome,
            _ if !is_outside => return Some(Ok(Duration::ZERO)),
            Some(Err(refusal)) => refusal.clone(),
            None => Refusal::new("the recording ended first", "Attach for longer"),
        };
        let unseen = Unseen::new(Cause::NotEntered, self.target.name()).because(refusal.to_lines());
        self.session.fact(None, Fact::Unseen(unseen));
        outcome
    }

    /// Leaves the target, and finishes the trace.
    pub fn finish(self) -> (End, Outcome) {
        let end = self.end.unwrap_or(End::TimeUp);
        match end {
            End::ProcessEnded => {}
            End::ProcessReplaced => self.session.set_ending(Some(Ending::Replaced)),
            End::TimeUp | End::Interrupted => {
                let now_us = self.session.now_us();
                self.word(word::FINAL_PEAK_TIME_US).store(now_us, Relaxed);
                last_look::await_sealer(&self.session);
            }
        }
        sys::mark_dead(self.word(word::ATTACHER));
        (end, self.run.finish())
    }
}

#[cfg(target_arch = "x86_64")]
use entry::enter;

#[cfg(not(target_arch = "x86_64"))]
fn enter(_: &Target, _: Request, _: [&File; 2], _: &dyn Fn() -> bool) -> Result<Duration, Refusal> {
    Err(Refusal::new("a running process can be entered only on x86-64", refusal::RECORD_INSTEAD))
}
