//! `poolscope record`, and the commands that belong to a recording.

pub mod attach;
pub mod env;
pub mod mark;
mod program;
mod report_files;
pub mod reporter;
mod settings;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use poolscope_recorder::launch::{self, Handover, Outcome, Run};
use rayon::prelude::*;

use super::context::Context;
use crate::analysis::unseen::{self, Hides};
use crate::trace::{State, Trace};
use crate::{Error, Result, units};
use program::Program;
use settings::Settings;

/// The codes with which a shell reports a command that it cannot run, or cannot find.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// Opening a larger trace would hold up the end of the job. The next command says what it lacks.
const MOST_REVIEWED_BYTES: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope record --report -- sort README.md
  poolscope record -o runs/nightly --max-size 200MiB --label model=small -- python3 train.py
  poolscope record --pools none -- ./static-program
  poolscope record --exec -o /var/lib/traces --max-dir-size 2GiB -- ./service

`record` ends as its command did.")]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// When the command ends, write a chart, a table, a summary and an HTML page beside the trace
    #[arg(long)]
    report: bool,
    /// Become the command instead of starting it as a child, so that it keeps this process's pid, as
    /// systemd's Type=notify needs
    #[arg(long, conflicts_with = "report")]
    exec: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let (name, arguments) = (&args.command[0], &args.command[1..]);
    let Some(program) = Program::find(name) else {
        cannot_run(name, &io::ErrorKind::NotFound.into(), context);
        return Ok(());
    };
    let options = args.settings.make_room(&program.short_name(), context)?;
    let directory = options.directory.clone();
    if args.exec {
        let handover = Handover::new(options).map_err(|cause| Error::write(&directory, cause))?;
        let Err(cause) = handover.exec(name, arguments);
        cannot_run(name, &cause, context);
        return Ok(());
    }
    let mut run = Run::new(options).map_err(|cause| Error::write(&directory, cause))?;
    let status = run.execute(name, arguments);
    let outcome = run.finish();
    let status = match status {
        Ok(status) => status,
        Err(cause) => {
            // This removes only a directory that is empty.
            let _ = std::fs::remove_dir(&directory);
            cannot_run(name, &cause, context);
            return Ok(());
        }
    };

    describe(&outcome, &directory, context);
    tell_of_unseen(&outcome.traces, context);
    if args.settings.asks_for_tensors() && !outcome.has_tensors {
        context.warn("no tensors were recorded: the command made none, or its PyTorch is linked statically and reports them to nobody");
    }
    if args.settings.records_pools() && !outcome.has_tensors {
        program.explain(context);
    }
    if args.report && !outcome.traces.is_empty() {
        reporter::start_and_wait(&outcome.traces, &directory, context);
    }
    if let Some(signal) = status.signal() {
        launch::die_by_signal(signal);
    }
    context.exit_with(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8);
    Ok(())
}

pub fn seal() -> Result<()> {
    launch::seal().map_err(|cause| {
        Error::usage(cause.to_string(), "`poolscope record` starts this command itself")
    })
}

pub fn print_library(context: &Context) -> Result<()> {
    let path = launch::library().map_err(|cause| Error::write(&std::env::temp_dir(), cause))?;
    context.print(format!("{}\n", path.display()))
}

fn cannot_run(name: &OsString, cause: &io::Error, context: &Context) {
    let is_missing = cause.kind() == io::ErrorKind::NotFound;
    context.report(&if is_missing {
        Error::usage(
            format!("cannot run {}: command not found", name.display()),
            "check its name and PATH, and the interpreter that a script names",
        )
    } else {
        Error::usage(
            format!("cannot run {}: {cause}", name.display()),
            "check that it is a program that you may execute",
        )
    });
    context.exit_with(if is_missing { NOT_FOUND } else { CANNOT_EXECUTE });
}

fn describe(outcome: &Outcome, directory: &Path, context: &Context) {
    if !outcome.traces.is_empty() {
        let bytes = outcome
            .traces
            .iter()
            .filter_map(|trace| trace.metadata().ok())
            .map(|found| found.len())
            .sum();
        let traces = units::counted(outcome.traces.len() as u64, "trace");
        context.remark(format!(
            "recorded {traces} ({}) in {}",
            units::size(bytes),
            directory.display()
        ));
    }
    if outcome.survivors > 0 && outcome.is_sealed {
        context.remark(format!(
            "still recording processes that outlive the command: {}",
            outcome.survivors
        ));
    }
    if !directory.is_dir() {
        context.warn(format!(
            "{} was removed while the command ran, and its traces with it",
            directory.display()
        ));
    } else if let Some((count, cause)) = &outcome.unfinished {
        let traces = units::counted(*count, "trace");
        context.warn(format!("{traces} could not be finished: {}. Keep the spool directory, which has the last events", reason(cause)));
    }
    if let Some((count, cause)) = &outcome.unrecorded {
        context.warn(format!(
            "processes that could not be recorded: {count}, the last because: {}",
            reason(cause)
        ));
    }
    if outcome.lost_events > 0 {
        let events = units::counted(outcome.lost_events, "event");
        context.warn(format!(
            "{events} could not be recorded; `poolscope summary` says where and why"
        ));
    }
    if !outcome.is_sealed {
        context.warn(
            "the sealer is not answering. Keep the spool directory, which has the last events",
        );
    }
}

fn tell_of_unseen(traces: &[PathBuf], context: &Context) {
    let is_small =
        |path: &&PathBuf| path.metadata().is_ok_and(|found| found.len() <= MOST_REVIEWED_BYTES);
    let is_stray = |path: &PathBuf| {
        Trace::open(path).is_ok_and(|trace| {
            // A process that has only just died looks abandoned until the sealer notices it.
            if trace.state() != State::Abandoned {
                context.unseen.note(&trace);
            }
            unseen::of(&trace).iter().any(|blind| blind.hides() == Hides::Process)
                && trace.meta().pools.is_empty()
        })
    };
    let strays = traces.par_iter().filter(is_small).filter(|path| is_stray(path)).count();
    if strays > 0 && strays == traces.len() {
        context.warn("nothing was recorded but samples of memory, taken from outside");
    }
    context.warn_of_unseen();
}

fn reason(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::QuotaExceeded => "--max-size or the disk quota is used up".to_owned(),
        _ => cause.to_string(),
    }
}
