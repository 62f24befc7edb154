//! Making recordings, and reading them back through the command line.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Outcome, binary, poolscope, skipped};

/// A scratch directory, with the traces in its `run`.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Scratch {
        Scratch(tempfile::tempdir().unwrap())
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// `poolscope record -o run OPTIONS --`, ready for its command.
    pub fn recorder(&self, options: &str) -> Command {
        let mut command = Command::new(binary("poolscope"));
        command
            .current_dir(self.path())
            .args(["record", "-o", "run"])
            .args(options.split_whitespace())
            .arg("--");
        command
    }

    pub fn record(&self, options: &str, program: impl AsRef<OsStr>, arguments: &[&str]) -> Outcome {
        Outcome::of(self.recorder(options).arg(program).args(arguments))
    }

    /// Runs `poolscope` with these words.
    pub fn poolscope(&self, line: &str) -> Outcome {
        poolscope(self.path(), line.split_whitespace())
    }

    /// Each trace's summary, in the order in which they began.
    #[track_caller]
    pub fn traces(&self) -> Vec<Value> {
        let mut traces = self.poolscope("summary run --json").exits(0).json()["traces"]
            .as_array()
            .unwrap()
            .clone();
        traces.sort_by_key(|trace| trace["start_unix_us"].as_u64());
        traces
    }

    /// The summary of the run's only trace.
    #[track_caller]
    pub fn trace(&self) -> Value {
        let mut traces = self.traces();
        assert_eq!(traces.len(), 1, "{traces:#?}");
        traces.remove(0)
    }

    /// The heap allocations of exactly `size` bytes, in all traces.
    pub fn allocations_of(&self, size: u64) -> u64 {
        let summary =
            self.poolscope(&format!("summary run --json --size {size}..{size}")).exits(0).json();
        let pools = summary["traces"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|trace| trace["pools"].as_array().unwrap());
        pools.map(|pool| number(&pool["allocations"])).sum()
    }

    /// The rows of `poolscope table`, without the header.
    #[track_caller]
    pub fn rows(&self, arguments: &str) -> Vec<Vec<String>> {
        let table = self.poolscope(&format!("table {arguments}")).exits(0).stdout;
        table
            .lines()
            .skip(1)
            .map(|line| line.split(['\t', ',']).map(str::to_owned).collect())
            .collect()
    }

    /// Every file below `run`.
    pub fn files(&self) -> Vec<PathBuf> {
        fn walk(path: PathBuf) -> Vec<PathBuf> {
            match path.read_dir() {
                Ok(entries) => entries.flatten().flat_map(|entry| walk(entry.path())).collect(),
                Err(_) => vec![path],
            }
        }
        walk(self.path().join("run")).into_iter().filter(|path| path.is_file()).collect()
    }

    /// Waits until the sealer has finished every trace, and has gone.
    #[track_caller]
    pub fn await_sealer(&self) {
        let is_spool_dir =
            |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with("spool-");
        wait_until(|| !self.path().join("run").read_dir().unwrap().flatten().any(is_spool_dir));
    }
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

/// A trace's pool, by name.
#[track_caller]
pub fn pool<'a>(trace: &'a Value, name: &str) -> &'a Value {
    trace["pools"]
        .as_array()
        .unwrap()
        .iter()
        .find(|pool| pool["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {trace}"))
}

/// Polls a condition. The limit is only there to turn a hang into a failure.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The little-endian words of a file that a test program keeps its counts in.
pub fn words(path: &Path) -> Vec<u64> {
    std::fs::read(path)
        .unwrap_or_default()
        .as_chunks()
        .0
        .iter()
        .map(|bytes| u64::from_le_bytes(*bytes))
        .collect()
}

/// The process that holds the lock on the control file of the recording in `spools`.
pub fn sealer_in(spools: &Path) -> i32 {
    let holder = || {
        let control = spools
            .read_dir()
            .ok()?
            .flatten()
            .find_map(|entry| entry.path().join("control").metadata().ok())?;
        let file = format!(
            "{:02x}:{:02x}:{}",
            libc::major(control.dev()),
            libc::minor(control.dev()),
            control.ino()
        );
        let locks = std::fs::read_to_string("/proc/locks").unwrap();
        locks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[1..] {
            ["FLOCK", _, "WRITE", pid, locked, ..] if locked == file => {
                // A lock whose owner is unknown has the id 0, which `kill` takes for this group.
                pid.parse().ok().filter(|&pid| pid > 0)
            }
            _ => None,
        })
    };
    let mut found = None;
    wait_until(|| {
        found = holder();
        found.is_some()
    });
    found.unwrap()
}

/// Signals a process that the test started or, with a negative id, its group.
pub fn signal(pid: i32, signal: i32) {
    // SAFETY: `kill` takes plain numbers.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

/// An installed program, preferring the system's own to a version manager's shim. Without it, the
/// calling test is reported as skipped.
pub fn installed(name: &str) -> Option<PathBuf> {
    let search = format!("/usr/bin:{}", std::env::var("PATH").unwrap_or_default());
    let found = std::env::split_paths(&search)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    if found.is_none() {
        skipped(&format!("{name} is not installed"));
    }
    found
}
