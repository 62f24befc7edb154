//! What every command shares: choosing its input, remarks, output, and the exit code.
//!
//! Results go to standard output, and remarks and progress to standard error.

mod choice;
mod output;
mod progress;
mod review;
mod unseen;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use choice::Choice;
pub use output::default_output;
#[cfg(target_os = "linux")]
pub use output::draft_prefix;

use crate::analysis::when::When;
use crate::render::text;
use crate::trace::Trace;
use crate::{Error, Result};

const CHECK_FAILED: u8 = 1;
const UNUSABLE: u8 = 2;
const DAMAGED: u8 = 3;

#[derive(Default)]
pub struct Context {
    state: Mutex<State>,
    /// Of every trace that was looked at, also those that were not chosen.
    pub unseen: unseen::Unseen,
    /// The time by the clock that the command asks about. A process that lived then is chosen first.
    clock: Option<When>,
}

#[derive(Default)]
struct State {
    /// Files that no output may replace.
    inputs: Vec<PathBuf>,
    /// Decoding can find more damage, so these are looked at once more at the end.
    traces: Vec<Arc<Trace>>,
    damaged: bool,
    exit_code: Option<u8>,
}

impl State {
    fn check_unchanged(&self) -> Result<()> {
        self.traces.iter().try_for_each(|trace| trace.check_unchanged())
    }
}

impl Context {
    pub fn asking_about(clock: Option<When>) -> Context {
        Context { clock, ..Context::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the user something on standard error.
    pub fn remark(&self, remark: impl Display) {
        say("note", remark);
    }

    pub fn warn(&self, warning: impl Display) {
        say("warning", warning);
    }

    /// Warns of what went unseen. [`Context::finish`] does this, unless it was done before.
    pub fn warn_of_unseen(&self) {
        self.unseen.take_warnings().iter().for_each(|warning| self.warn(warning));
    }

    /// Names a part of the input that was skipped. The command then ends with code 3.
    pub fn skipped(&self, what: impl Display) {
        self.warn(what);
        self.state().damaged = true;
    }

    /// Ends the command with code 1, unless it meets an error.
    pub fn fail_check(&self) {
        self.exit_with(CHECK_FAILED);
    }

    /// Ends the command with this code, unless it meets an error.
    pub fn exit_with(&self, code: u8) {
        self.state().exit_code = Some(code);
    }

    /// Prints an error and its next step, without ending the command.
    pub fn report(&self, error: &Error) {
        say("error", error);
        say("help", error.help());
    }

    /// Reports how a command ended.
    pub fn finish(&self, result: Result<()>) -> ExitCode {
        // A trace that changed under the command explains any other error.
        let unchanged = self.state().check_unchanged();
        if unchanged.is_ok() {
            let traces = std::mem::take(&mut self.state().traces);
            traces.iter().for_each(|trace| self.review_damage(trace));
        }
        self.warn_of_unseen();
        match unchanged.and(result) {
            // Whoever closed the pipe has seen enough.
            Err(Error::Write { cause, .. }) if cause.kind() == io::ErrorKind::BrokenPipe => {}
            Err(error) => {
                self.report(&error);
                return UNUSABLE.into();
            }
            Ok(()) => {}
        }
        let state = self.state();
        state.exit_code.unwrap_or(if state.damaged { DAMAGED } else { 0 }).into()
    }
}

fn say(level: &str, message: impl Display) {
    let line = format!("{level}: {}\n", text::terminal(&message.to_string()));
    // There is nowhere left to report that standard error is closed.
    let _ = io::stderr().write_all(line.as_bytes());
}
