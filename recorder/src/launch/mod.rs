//! Recording other programs: what `poolscope record`, `env`, `mark` and `seal` are made of.
//!
//! Each of these names the running executable as the sealer, and starts it with the one argument
//! `seal`. That executable must then call [`seal`].

mod library;
mod signals;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use signals::die_by_signal;

use crate::sealer::{self, COMMAND_STARTING};
use crate::station::{Counter, Hold, Station, private_file};
use crate::writer::{Files, identity};
use crate::{Options, Pools};

/// How often `record` makes sure that there is still a sealer.
const SEALER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// `record` leaves a sealer that has made no round for this long.
const SEALER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SEALER_STARTS: usize = 10;

pub type Variables = Vec<(&'static str, OsString)>;

fn settle(mut options: Options) -> io::Result<Options> {
    std::fs::create_dir_all(&options.directory)?;
    options.directory = options.directory.canonicalize()?;
    options.spool_directory = options.spool_directory.map(std::path::absolute).transpose()?;
    options.sealer = Some(crate::sys::executable()?);
    Ok(options)
}

/// The variables that record any process started with them, on any host that sees the same paths.
/// The preload library is put beside the traces for that reason, unless they are `for_this_host`.
pub fn environment(options: Options, for_this_host: bool) -> io::Result<Variables> {
    let options = settle(options)?;
    let mut variables = options.variables();
    // Workers cannot report a directory that they may not write to, so that is tried here.
    let library = library::install((!for_this_host).then_some(&options.directory))?;
    if options.pools != Pools::None {
        variables.push(library::preload_variable(&library));
    }
    Ok(variables)
}

/// Unpacks the preload library, for a program that loads it by itself, and returns its path.
pub fn library() -> io::Result<PathBuf> {
    library::install(None)
}

/// Sets a mark in every live trace of the run that this process belongs to, if there is one.
pub fn mark(name: &str) -> io::Result<()> {
    let Some(station) = Options::from_environment()
        .map(|options| Station::locate(&options))
        .filter(|path| path.is_dir())
    else {
        return Ok(());
    };
    let line = format!("{}\n", name.replace('\n', " "));
    private_file()
        .create(true)
        .append(true)
        .open(station.join(Station::MARKS))?
        .write_all(line.as_bytes())
}

/// Serves as the sealer of the run that the environment names, until the run has no processes.
pub fn seal() -> io::Result<()> {
    let options = Options::from_environment()
        .ok_or_else(|| io::Error::other("no recording is named in the environment"))?;
    signals::become_daemon();
    if Station::locate(&options).is_dir() {
        let (station, hold) = Station::join(&options)?;
        drop(hold);
        sealer::serve_outside(station, &options.run_id);
    }
    Ok(())
}

/// A recording that is ready for its command.
pub struct Run {
    options: Options,
    station: Station,
    hold: Option<Hold>,
    variables: Variables,
    sealer: Option<Child>,
    sealer_starts: usize,
}

/// What became of a recording.
#[derive(Debug)]
pub struct Outcome {
    /// The traces that the run made.
    pub traces: Vec<PathBuf>,
    /// Processes that outlive the command, and are still being recorded.
    pub survivors: u64,
    /// Processes that could not be recorded, and why the last could not.
    pub unrecorded: Option<(u64, io::Error)>,
    /// Traces that could not be finished, and why the last could not.
    pub unfinished: Option<(u64, io::Error)>,
    /// False if the sealer stopped answering, so that some events are still in spools.
    pub is_sealed: bool,
    /// Some process recorded a framework's tensors.
    pub has_tensors: bool,
    /// The events in the gaps of the finished traces.
    pub lost_events: u64,
}

impl Run {
    /// Makes the directory, and starts the sealer.
    pub fn new(options: Options) -> io::Result<Run> {
        let options = settle(options)?;
        let mut variables = options.variables();
        if options.pools != Pools::None {
            variables.push(library::preload_variable(&library::install(None)?));
        }
        let (station, hold) = Station::join(&options)?;
        station.set(Counter::RecordPid, std::process::id().into());
        station.set(Counter::CommandPid, COMMAND_STARTING);
        variables.push(("POOLSCOPE_MARKS", station.marks_path().into()));
        let mut run =
            Run { options, station, hold: Some(hold), variables, sealer: None, sealer_starts: 0 };
        run.keep_sealer()?;
        // Until the sealer has its lock, the command would start another.
        run.station.sync(SEALER_TIMEOUT, &|| run.station.get(Counter::Rounds) > 0);
        Ok(run)
    }

    /// Starts a sealer, unless there is one. It gets a session of its own, so that it lives to
    /// finish the traces when the job's process group is killed.
    fn keep_sealer(&mut self) -> io::Result<()> {
        let is_ours_alive =
            self.sealer.as_mut().is_some_and(|sealer| matches!(sealer.try_wait(), Ok(None)));
        let is_wanted =
            self.station.get(Counter::Retired) == 0 && self.sealer_starts < MAX_SEALER_STARTS;
        if is_ours_alive || !is_wanted || self.station.has_sealer() {
            return Ok(());
        }
        self.sealer_starts += 1;
        let mut command =
            Command::new(self.options.sealer.as_deref().unwrap_or(Path::new("poolscope")));
        command
            .arg("seal")
            .envs(self.options.variables())
            .env_remove("LD_PRELOAD")
            .stdin(Stdio::null());
        self.sealer = Some(signals::in_new_session(&mut command).spawn()?);
        Ok(())
    }

    /// Runs the command to its end, passing on the signals that this process is sent. An error
    /// means that it could not be started.
    pub fn execute(&mut self, program: &OsStr, arguments: &[OsString]) -> io::Result<ExitStatus> {
        let mut command = Command::new(program);
        command.args(arguments).envs(self.variables.iter().map(|(name, value)| (name, value)));
        let relay = signals::Relay::before_spawn(&mut command);
        let spawned = command.spawn();
        self.station
            .set(Counter::CommandPid, spawned.as_ref().map_or(0, |child| child.id().into()));
        let mut child = spawned?;
        if self.options.pools == Pools::None {
            let words = std::iter::once(program).chain(arguments.iter().map(OsString::as_os_str));
            let mut process = identity::of_command(
                words.map(|word| word.to_string_lossy().into_owned()).collect(),
                &self.options,
            );
            (process.source, process.pid, process.parent_pid) =
                ("sampler".to_owned(), Some(child.id()), Some(std::process::id()));
            if let Err(error) = Files::create(&self.station, process) {
                self.station.count_unrecorded(&error);
            }
        }

        let (finished, is_finished) = mpsc::channel::<()>();
        let status = std::thread::scope(|scope| {
            let run = &mut *self;
            scope.spawn(move || {
                while is_finished.recv_timeout(SEALER_CHECK_INTERVAL)
                    == Err(RecvTimeoutError::Timeout)
                {
                    let _ = run.keep_sealer();
                }
            });
            let status = relay.until_exit(&mut child);
            drop(finished);
            status
        })?;
        self.station.set(Counter::CommandStatus, u64::from(status.into_raw() as u32) + 1);
        Ok(status)
    }

    /// Waits until the traces of all processes that have ended are finished.
    pub fn finish(mut self) -> Outcome {
        self.hold = None;
        let asked = self.station.ask_to_settle();
        let mut is_sealed = false;
        for _ in 0..SEALER_TIMEOUT.as_millis() / SEALER_CHECK_INTERVAL.as_millis() {
            let _ = self.keep_sealer();
            let station = &self.station;
            is_sealed = station.sync(SEALER_CHECK_INTERVAL, &|| station.has_settled(asked));
            if is_sealed {
                break;
            }
        }
        if let Some(sealer) =
            self.sealer.as_mut().filter(|_| self.station.get(Counter::Retired) != 0)
        {
            let _ = sealer.wait();
        }
        let failures = |count, cause| {
            let error = io::Error::from_raw_os_error(self.station.get(cause) as i32);
            Some((self.station.get(count), error)).filter(|(count, _)| *count > 0)
        };
        Outcome {
            traces: sealer::traces_of_run(&self.options.directory, &self.options.run_id),
            survivors: self.station.get(Counter::Live),
            unrecorded: failures(Counter::Unrecorded, Counter::UnrecordedCause),
            unfinished: failures(Counter::Unfinished, Counter::UnfinishedCause),
            is_sealed,
            lost_events: self.station.get(Counter::LostEvents),
            has_tensors: self.station.get(Counter::HasTensors) != 0,
        }
    }
}
