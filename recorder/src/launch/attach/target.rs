//! The process to be recorded, as `/proc` shows it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Process;
use poolscope_schema::spool::start_ticks;

use crate::options::Options;
use crate::sealer::procfs;
use crate::sys::Status;
use crate::writer::identity;

/// A running process.
pub struct Target {
    pid: u32,
    start_ticks: u64,
    name: String,
    /// It stays tied to the program that was running when it was opened.
    pub(super) memory: io::Result<File>,
}

/// The value on the line that begins with `name` and a colon.
pub fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// A file's text, or nothing if it cannot be read.
pub fn text_of(path: impl AsRef<std::path::Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Target {
    /// The process with this id, or with a thread that has it.
    pub fn find(id: u32) -> io::Result<Target> {
        let missing = || io::Error::new(io::ErrorKind::NotFound, "there is no such process");
        let status = text_of(format!("/proc/{id}/status"));
        let pid = field(&status, "Tgid").and_then(|own| own.parse().ok()).ok_or_else(missing)?;
        let path = |file: &str| format!("/proc/{pid}/{file}");
        let has_ended = || io::Error::new(io::ErrorKind::NotFound, "it has ended");
        let start_ticks = start_ticks(&fs::read(path("stat"))?).ok_or_else(has_ended)?;
        if Status::read(&path("status")).is_none() {
            return Err(io::Error::other(
                "it has no memory to look at: it is a kernel thread, or its first thread has ended",
            ));
        }
        if pid == std::process::id() {
            return Err(io::Error::other("that is this command itself"));
        }
        let name = text_of(path("comm")).trim_end_matches('\n').to_owned();
        let memory = File::options().read(true).write(true).open(path("mem"));
        Ok(Target { pid, start_ticks, name, memory })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Its short name, as `ps` shows it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }

    pub(super) fn read(&self, file: &str) -> String {
        text_of(self.path(file))
    }

    pub(super) fn is_running(&self) -> bool {
        start_ticks(self.read("stat").as_bytes()) == Some(self.start_ticks)
    }

    /// True if it has gone on as another program. The old program's memory then reads as empty,
    /// where an address that is not mapped gives an error.
    pub(super) fn is_replaced(&self) -> bool {
        self.memory.as_ref().is_ok_and(|memory| matches!(memory.read_at(&mut [0], 0), Ok(0)))
            && field(&self.read("status"), "VmRSS").is_some()
    }

    /// Its children, if it has any. The one that runs this command is none of its work.
    pub(super) fn unrecorded_children(&self) -> Option<Unseen> {
        const MOST_NAMED: usize = 8;
        let parent_of = |pid: &u64| Some(procfs::stat(*pid)?.parent);
        let own: Vec<u64> =
            std::iter::successors(Some(std::process::id().into()), parent_of).take(64).collect();
        let mut children = procfs::pids();
        children.retain(|pid| parent_of(pid) == Some(self.pid.into()) && !own.contains(pid));
        let named =
            Vec::from_iter(children.iter().take(MOST_NAMED).map(|pid| format!("pid {pid}")));
        let more = if children.len() > MOST_NAMED { " and more" } else { "" };
        let unseen = Unseen::new(Cause::Children, self.name()).because(named.join(", ") + more);
        (!children.is_empty()).then(|| unseen.counting(children.len() as u64, 0))
    }

    pub(super) fn description(&self, options: &Options) -> Process {
        let link = |file| {
            let path = fs::read_link(self.path(file)).unwrap_or_default();
            path.to_string_lossy().trim_end_matches(" (deleted)").to_owned()
        };
        // A program that sets its own title fills the rest with zeroes.
        let command =
            self.read("cmdline").trim_end_matches('\0').split('\0').map(str::to_owned).collect();
        let variables = self.read("environ");
        let mut process = identity::of_command_with(command, options, |visit| {
            let pairs = variables.split('\0').filter_map(|entry| entry.split_once('='));
            pairs.for_each(|(name, value)| visit(name.as_bytes(), value.as_bytes()));
        });
        // In a container, the process has another one than this.
        process.versions.retain(|(name, _)| name != "glibc");
        Process {
            source: "attach".to_owned(),
            executable: link("exe"),
            working_directory: link("cwd"),
            pid: Some(self.pid),
            parent_pid: field(&self.read("status"), "PPid").and_then(|own| own.parse().ok()),
            ..process
        }
    }
}
