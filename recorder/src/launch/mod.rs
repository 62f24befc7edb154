//! Recording other programs: what `poolscope record`, `env`, `mark` and `seal` are made of.
//!
//! Each of these names the running executable as the sealer, and starts it with the one argument
//! `seal`. That executable must then call [`seal`].

pub mod attach;
mod command_peak;
mod exec;
mod library;
mod signals;

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use exec::Handover;
pub use signals::die_by_signal;

pub use crate::sealer::archive::{Room, make_room};

use crate::options::{Key, Options, Pools};
use crate::sealer::{self, COMMAND_STARTING};
use crate::spool::{Counter, Hold, Outlook, SealerStarts, SpoolDir, private_file};
use crate::sys::{
    self,
    program::{Library, Obstacle, ShortPath},
};
use crate::writer::{Files, identity};

/// How often `record` makes sure that there is still a sealer.
const SEALER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// `record` leaves a sealer that has made no round for this long.
const SEALER_TIMEOUT: Duration = Duration::from_secs(5);

pub type Variables = Vec<(&'static str, OsString)>;

fn settle(mut options: Options) -> io::Result<Options> {
    std::fs::create_dir_all(&options.directory)?;
    options.directory = options.directory.canonicalize()?;
    options.spool_directory = options.spool_directory.map(std::path::absolute).transpose()?;
    options.sealer = Some(sys::executable()?);
    options.key = Key::new().ok();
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

/// Gives all the runs in the directory one budget, which this run's sealer keeps with [`make_room`].
pub fn limit_directory(options: &mut Options, most_bytes: Option<u64>) {
    options.max_directory_bytes = most_bytes;
}

/// Unpacks the preload library, for a program that loads it by itself, and returns its path.
pub fn library() -> io::Result<PathBuf> {
    library::install(None)
}

/// Sets a mark in every live trace of the run that this process belongs to, if there is one.
pub fn mark(name: &str) -> io::Result<()> {
    let Some(spool_dir) = Options::from_environment()
        .map(|options| SpoolDir::locate(&options))
        .filter(|path| path.is_dir())
    else {
        return Ok(());
    };
    let line = format!("{}\n", name.replace('\n', " "));
    private_file()
        .create(true)
        .append(true)
        .open(spool_dir.join(SpoolDir::MARKS))?
        .write_all(line.as_bytes())
}

/// Serves as the sealer of the run that the environment names, until the run has no processes.
pub fn seal() -> io::Result<()> {
    let options = Options::from_environment()
        .ok_or_else(|| io::Error::other("no recording is named in the environment"))?;
    signals::become_daemon();
    if SpoolDir::locate(&options).is_dir() {
        let (spool_dir, hold) = SpoolDir::join(&options)?;
        drop(hold);
        sealer::serve_outside(spool_dir, &options);
    }
    Ok(())
}

/// A recording that is ready for its command.
pub struct Run {
    options: Options,
    spool_dir: Arc<SpoolDir>,
    hold: Option<Hold>,
    variables: Variables,
    sealer: Option<Child>,
    sealer_starts: SealerStarts,
}

/// What became of a recording.
#[derive(Debug)]
pub struct Outcome {
    /// The traces that the run made.
    pub traces: Vec<PathBuf>,
    /// Processes that outlive the command, and are still being recorded.
    pub survivors: u64,
    /// Processes that could not be recorded and that no trace tells of, and why the last could not.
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
        let mut run = Run::without_sealer(options)?;
        run.spool_dir.set(Counter::RecordPid, std::process::id().into());
        run.spool_dir.set(Counter::CommandPid, COMMAND_STARTING);
        run.keep_sealer()?;
        run.await_sealer();
        Ok(run)
    }

    /// Until the sealer has its lock, a recorded process would start another.
    fn await_sealer(&self) {
        self.spool_dir.sync(SEALER_TIMEOUT, &|| self.spool_dir.get(Counter::Rounds) > 0);
    }

    fn without_sealer(options: Options) -> io::Result<Run> {
        let options = settle(options)?;
        let mut variables = options.variables();
        if options.pools != Pools::None {
            // In a container with a read-only root, only the traces' directory can be written.
            let library =
                library::install(None).or_else(|_| library::install(Some(&options.directory)))?;
            variables.push(library::preload_variable(&library));
        }
        let (spool_dir, hold) = SpoolDir::join(&options)?;
        variables.push(("POOLSCOPE_MARKS", spool_dir.marks_path().into()));
        Ok(Run {
            options,
            spool_dir: Arc::new(spool_dir),
            hold: Some(hold),
            variables,
            sealer: None,
            sealer_starts: SealerStarts::default(),
        })
    }

    /// Starts a sealer, unless there is one. It gets a session of its own, so that it lives to
    /// finish the traces when the job's process group is killed.
    fn keep_sealer(&mut self) -> io::Result<()> {
        let is_ours_alive =
            self.sealer.as_mut().is_some_and(|sealer| matches!(sealer.try_wait(), Ok(None)));
        if is_ours_alive || !self.sealer_starts.is_due(&self.spool_dir) {
            return Ok(());
        }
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
        let ((mut command, outlook), time_us) =
            (self.command(program, arguments), sys::monotonic_us());
        let relay = signals::Relay::before_spawn(&mut command);
        let spawned = command.spawn();
        self.spool_dir
            .set(Counter::CommandPid, spawned.as_ref().map_or(0, |child| child.id().into()));
        let mut child = spawned?;
        self.announce((child.id(), std::process::id()), (program, arguments), outlook, time_us);

        let (spool_dir, pid) = (self.spool_dir.clone(), child.id());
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
            let status =
                relay.until_exit(&mut child, || command_peak::note_if_ended(pid, &spool_dir));
            drop(finished);
            status
        })?;
        self.spool_dir.set(Counter::CommandStatus, u64::from(status.into_raw() as u32) + 1);
        Ok(status)
    }

    fn command(&self, program: &OsStr, arguments: &[OsString]) -> (Command, Outlook) {
        let (mut command, outlook) = (Command::new(program), self.outlook(program));
        command.args(arguments).envs(self.variables.iter().map(|(name, value)| (name, value)));
        if outlook == Outlook::Obstacle(Obstacle::OtherLibc) {
            command.env("LD_PRELOAD", std::env::var_os("LD_PRELOAD").unwrap_or_default());
        }
        (command, outlook)
    }

    /// Tells the sealer which process runs the command from `time_us` on.
    fn announce(
        &self,
        (pid, parent_pid): (u32, u32),
        (program, arguments): (&OsStr, &[OsString]),
        outlook: Outlook,
        time_us: u64,
    ) {
        let expect =
            |outlook| self.spool_dir.expect(pid, time_us, program.as_encoded_bytes(), outlook);
        if self.options.pools != Pools::None {
            self.spool_dir.set(Counter::WatchesChildren, 1);
            expect(outlook);
            return;
        }
        let words = std::iter::once(program).chain(arguments.iter().map(OsString::as_os_str));
        let mut process = identity::of_command(
            words.map(|word| word.to_string_lossy().into_owned()).collect(),
            &self.options,
        );
        (process.source, process.pid, process.parent_pid) =
            ("sampler".to_owned(), Some(pid), Some(parent_pid));
        if let Err(error) = Files::create(&self.spool_dir, process) {
            expect(Outlook::failed(&error));
        }
    }

    /// What stands in the way of preloading into `program`, as far as its file shows.
    fn outlook(&self, program: &OsStr) -> Outlook {
        let obstacle = || {
            let (_, preloads) = self.variables.iter().find(|(name, _)| *name == "LD_PRELOAD")?;
            let path =
                &CString::new(preloads.as_encoded_bytes().split(|&byte| byte == b':').next()?)
                    .ok()?;
            let search = std::env::var_os("PATH");
            let program = ShortPath::search(
                program.as_encoded_bytes(),
                search.as_deref().map(OsStr::as_encoded_bytes),
            )?;
            Library { path, loader: None }.obstacle_in(&program)
        };
        obstacle().map_or(Outlook::Good, Outlook::Obstacle)
    }

    /// Waits until the traces of all processes that have ended are finished.
    pub fn finish(mut self) -> Outcome {
        self.hold = None;
        let asked = self.spool_dir.ask_to_settle();
        let mut is_sealed = false;
        for _ in 0..SEALER_TIMEOUT.as_millis() / SEALER_CHECK_INTERVAL.as_millis() {
            let _ = self.keep_sealer();
            let spool_dir = &self.spool_dir;
            is_sealed = spool_dir.sync(SEALER_CHECK_INTERVAL, &|| spool_dir.has_settled(asked));
            if is_sealed {
                break;
            }
        }
        if let Some(sealer) =
            self.sealer.as_mut().filter(|_| self.spool_dir.get(Counter::Retired) != 0)
        {
            let _ = sealer.wait();
        }
        let failures = |count, cause| {
            let error = io::Error::from_raw_os_error(self.spool_dir.get(cause) as i32);
            Some((self.spool_dir.get(count), error)).filter(|(count, _)| *count > 0)
        };
        Outcome {
            traces: sealer::traces_of_run(&self.options.directory, &self.options.run_id),
            survivors: self.spool_dir.get(Counter::Live),
            unrecorded: failures(Counter::Unrecorded, Counter::UnrecordedCause),
            unfinished: failures(Counter::Unfinished, Counter::UnfinishedCause),
            is_sealed,
            lost_events: self.spool_dir.get(Counter::LostEvents),
            has_tensors: self.spool_dir.get(Counter::HasTensors) != 0,
        }
    }
}
