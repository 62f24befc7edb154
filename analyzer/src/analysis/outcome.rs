//! How a run ended, and which of its pools deserves the first look.

use poolscope_schema::fact::Description;
use poolscope_schema::note::{Ending, Pool};
use poolscope_schema::{Columns, Kind, PoolId};
use serde::{Deserialize, Serialize};

use super::library_errors::LibraryError;
use super::moment::{failures, outlined_failures};
use super::phases::{self, SpanIndex};
use super::reach::is_prelude;
use crate::trace::{State, Trace};
use crate::units::size;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Failed,
    Oom,
    Killed,
    Running,
    #[default]
    Unknown,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Status::Ok => "ok",
            Status::Failed => "failed",
            Status::Oom => "oom",
            Status::Killed => "killed",
            Status::Running => "running",
            Status::Unknown => "unknown",
        }
    }

    /// True for `failed`, `oom` and `killed`.
    pub fn is_failure(self) -> bool {
        matches!(self, Status::Failed | Status::Oom | Status::Killed)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub status: Status,
    /// The type of the error that the program reported; or else `OOMKilled`, `OutOfMemory` or the
    /// signal's name.
    pub error_type: Option<String>,
    pub error_message: Option<String>,
    /// The innermost phase that was open when the run failed.
    pub failed_phase: Option<String>,
    /// The same with the phases around it, as in `train/backward`.
    pub failed_phase_path: Option<String>,
    pub failed_step: Option<u64>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// The kernel's OOM killer is known to have ended the process.
    pub oom_killed: bool,
    /// How the process ended, in words; `None` if the trace does not say.
    pub ending: Option<String>,
}

impl Outcome {
    /// True if the record ends before the program's own end: it was killed, or still runs.
    pub fn was_cut_off(&self) -> bool {
        matches!(self.status, Status::Killed | Status::Running) || self.oom_killed
    }

    pub fn of(trace: &Trace) -> Outcome {
        let meta = trace.meta();
        let status = status(trace);
        let (exit_code, signal) = match ending(trace) {
            Some(Ending::Exited { code }) => (Some(code), None),
            Some(Ending::Signalled { signal, .. }) => (None, Some(signal)),
            _ => (None, None),
        };
        let oom_killed = is_oom_killed(trace);
        let error = meta.errors.last();
        let refused = status == Status::Oom && !oom_killed;
        let span = match error {
            Some(error) => error.span,
            None if refused => span_of_last_failure(trace),
            None if status.is_failure() => meta.spans.iter().rposition(|span| span.end.is_none()),
            None => None,
        };
        let error_type = match error {
            Some(error) => Some(error.type_name.clone()),
            None if oom_killed => Some("OOMKilled".to_owned()),
            None if refused => Some("OutOfMemory".to_owned()),
            None => signal.map(signal_name),
        };
        Outcome {
            status,
            error_type,
            error_message: match error {
                Some(error) => Some(error.message.clone()).filter(|m| !m.is_empty()),
                None => refused_mapping_bytes(trace).map(|bytes| {
                    format!(
                        "The kernel refused a mapping of {}. Look at `ulimit -v`, `ulimit -d`, \
                         vm.overcommit_memory and vm.max_map_count.",
                        size(bytes)
                    )
                }),
            },
            failed_phase: phases::name(meta, span).map(str::to_owned),
            failed_phase_path: phases::path(meta, span),
            failed_step: phases::step(meta, span),
            exit_code,
            signal,
            oom_killed,
            ending: ending_in_words(trace),
        }
    }
}

/// A trace's status alone, which decodes at most the chunk of each pool's last failure.
pub fn status(trace: &Trace) -> Status {
    let meta = trace.meta();
    // cuDNN asks for a large workspace, and goes on with a smaller one if that fails. A heap also
    // serves a program that is only printing its last words.
    let is_fatal = |pool: &Pool| {
        has_failures(trace, pool.id)
            && !(meta.ending.is_some()
                && meta.description(pool.id).holds_tensors()
                && went_on_after_failure(trace, pool.id))
    };
    match (ending(trace), meta.errors.last()) {
        (None, _) if trace.state() == State::Running => Status::Running,
        _ if is_oom_killed(trace) => Status::Oom,
        (_, Some(error)) if means_out_of_memory(&error.type_name, &error.message) => Status::Oom,
        (Some(Ending::Signalled { signal, .. }), _) if !is_crash(signal) => Status::Killed,
        (_, Some(_)) => Status::Failed,
        (Some(Ending::Exited { code: 0 } | Ending::Replaced | Ending::Stopped), _) => Status::Ok,
        (Some(Ending::Vanished { .. }), _) => Status::Killed,
        (None, _) if trace.state() == State::Abandoned => Status::Killed,
        _ if meta.pools.iter().any(is_fatal) || ends_without_mapping(trace) => Status::Oom,
        (Some(_), _) => Status::Failed,
        (None, _) => Status::Unknown,
    }
}

/// The highest allocated total of a pool, counting the one that it opened with.
pub fn peak_allocated_bytes(trace: &Trace, pool: &Pool) -> u64 {
    let reached = trace.pool_summary(pool.id).map_or(0, |own| own.peak_allocated.bytes);
    reached.max(pool.opening.allocated_bytes)
}

/// How much a pool matters, against the others of its process and of its run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight {
    pub(super) is_used: bool,
    is_on_device: bool,
    /// A launcher's heap is no match for its workers' pools, however few tensors they have.
    pub(super) process_has_tensors: bool,
    covers_the_job: bool,
    pub peak_bytes: u64,
}

impl Weight {
    /// `process` describes all the pools of the pool's process.
    pub fn new(
        pool: Description,
        is_prelude: bool,
        peak_bytes: u64,
        mut process: impl Iterator<Item = Description>,
    ) -> Weight {
        Weight {
            is_used: peak_bytes > 0,
            is_on_device: pool.is_on_device(),
            process_has_tensors: process.any(|pool| pool.holds_tensors()),
            covers_the_job: !is_prelude && !pool.is_beside_tensors,
            peak_bytes,
        }
    }

    /// The weight of a process without tensors, which held this much.
    pub fn of_host_memory(peak_bytes: u64) -> Weight {
        Weight { is_used: peak_bytes > 0, covers_the_job: true, peak_bytes, ..Weight::default() }
    }

    pub fn of(trace: &Trace, pool: &Pool) -> Weight {
        let describe = |pool: &Pool| trace.meta().description(pool.id);
        let process = trace.meta().pools.iter().map(describe);
        Weight::new(describe(pool), is_prelude(pool), peak_allocated_bytes(trace, pool), process)
    }
}

/// The pool that failed, else the weightiest.
pub fn main_pool(trace: &Trace) -> Option<&Pool> {
    let pools = trace.meta().pools.iter().rev();
    pools.max_by_key(|pool| (has_failures(trace, pool.id), Weight::of(trace, pool)))
}

/// True if the pool served a request after the last one that it refused.
pub fn went_on_after_failure(trace: &Trace, pool: PoolId) -> bool {
    for piece in trace.pieces().iter().rev() {
        let summary = trace.summary(piece);
        let count = |kind| summary.pool(pool).map_or(0, |own| own.count(kind));
        if count(Kind::Failed) > 0 {
            let mut last = Kind::Failed;
            trace.for_each_event(piece.seqs.clone(), Columns::NONE, |event| {
                let is_request = matches!(event.shape.kind, Kind::Allocate | Kind::Failed);
                if is_request && event.shape.pool == pool {
                    last = event.shape.kind;
                }
            });
            return last == Kind::Allocate;
        } else if count(Kind::Allocate) > 0 {
            return true;
        }
    }
    true
}

/// True if the kernel refused the last mapping that the program asked for.
fn ends_without_mapping(trace: &Trace) -> bool {
    trace
        .meta()
        .mappings
        .iter()
        .any(|pool| has_failures(trace, pool.id) && !went_on_after_failure(trace, pool.id))
}

/// The size of that mapping, in a run that ended for lack of memory.
pub fn refused_mapping_bytes(trace: &Trace) -> Option<u64> {
    let is_cause = ends_without_mapping(trace) && status(trace) == Status::Oom;
    let mut pools = trace.meta().mappings.iter().filter(|_| is_cause);
    pools.find_map(|pool| Some(failures(trace, pool.id).next_back()?.shape.size_bytes))
}

fn has_failures(trace: &Trace, pool: PoolId) -> bool {
    trace.pool_summary(pool).is_some_and(|own| own.count(Kind::Failed) > 0)
}

fn ending(trace: &Trace) -> Option<Ending> {
    trace.meta().ending.map(|(_, ending)| ending)
}

fn is_oom_killed(trace: &Trace) -> bool {
    matches!(
        ending(trace),
        Some(
            Ending::Signalled { out_of_memory: true, .. }
                | Ending::Vanished { out_of_memory: true }
        )
    )
}

fn span_of_last_failure(trace: &Trace) -> Option<usize> {
    let last_of = |pool: &Pool| {
        let detailed = failures(trace, pool.id).next_back().map(|e| (e.seq, e.thread));
        detailed.or_else(|| Some((outlined_failures(trace, pool.id).next_back()?, None)))
    };
    let (seq, thread) = trace.meta().pools.iter().filter_map(last_of).max()?;
    SpanIndex::new(trace.meta()).at(seq, thread)
}

fn means_out_of_memory(type_name: &str, message: &str) -> bool {
    let type_name = type_name.to_lowercase().replace(['_', ' '], "");
    let types = ["outofmemory", "memoryerror", "badalloc", "resourceexhausted", "allocerror"];
    let message = message.to_lowercase();
    types.iter().any(|word| type_name.contains(word))
        || LibraryError::of(&message).is_some()
        || ["out of memory", "can't allocate memory"].iter().any(|words| message.contains(words))
}

/// True for the signals that a program brings on itself.
fn is_crash(signal: i32) -> bool {
    matches!(signal, 4..=8 | 11 | 31)
}

/// Traces are recorded on Linux, so the numbers are Linux's wherever they are read.
fn signal_name(signal: i32) -> String {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
                         STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO \
                         PWR SYS";
    let named = NAMES.split(' ').zip(1..).find(|&(_, number)| number == signal);
    named.map_or_else(|| format!("signal {signal}"), |(name, _)| format!("SIG{name}"))
}

/// What became of the process, as in "the process ...".
fn ending_in_words(trace: &Trace) -> Option<String> {
    Some(match (ending(trace), trace.state()) {
        _ if is_oom_killed(trace) => "was killed by the kernel's OOM killer".to_owned(),
        (Some(Ending::Exited { code }), _) => format!("exited with code {code}"),
        (Some(Ending::Signalled { signal, .. }), _) => {
            let verb = if is_crash(signal) { "crashed with" } else { "was killed by" };
            format!("{verb} {}", signal_name(signal))
        }
        (Some(Ending::Replaced), _) => "went on as another program, through exec".to_owned(),
        (Some(Ending::Stopped), _) if trace.meta().is_attached() => {
            match trace.meta().is_from_outside() {
                true => "ended, or was left by `attach`".to_owned(),
                false => "was still running when `attach` left it".to_owned(),
            }
        }
        (Some(Ending::Stopped), _) => "stopped its recording".to_owned(),
        (Some(Ending::Vanished { .. }), _) | (None, State::Abandoned) => {
            "was killed, or ended without finishing its trace".to_owned()
        }
        (None, State::Running) => "is still running".to_owned(),
        (None, _) => return None,
    })
}
