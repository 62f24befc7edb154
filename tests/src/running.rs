//! A process that goes on beside a test.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::recording::{Scratch, signal, wait_until};

/// A process that writes to a file, and is killed when this is dropped.
pub struct Running {
    pub child: Child,
    output: tempfile::NamedTempFile,
}

impl Running {
    pub fn start(scratch: &Scratch, line: &str) -> Running {
        let output = tempfile::NamedTempFile::new().unwrap();
        let file = File::options().append(true).open(output.path()).unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("exec {line}")])
            .current_dir(scratch.path())
            .stdin(Stdio::null());
        Running {
            child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            output,
        }
    }

    pub fn ready(scratch: &Scratch, line: &str) -> Running {
        let mut running = Running::start(scratch, line);
        running.await_text("ready");
        running
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn text(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap_or_default()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    #[track_caller]
    pub fn await_text(&mut self, part: &str) {
        wait_until(|| self.text().contains(part) || self.child.try_wait().unwrap().is_some());
        assert!(self.text().contains(part), "no {part:?} in: {}", self.text());
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{}", self.text());
    }

    #[track_caller]
    pub fn end(mut self, by: i32) -> String {
        self.assert_alive();
        // A wait that begins just after the signal needs another.
        wait_until(|| {
            signal(self.pid(), by);
            std::thread::sleep(Duration::from_millis(20));
            self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.wait().unwrap().success(), "{}", self.text());
        self.text()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
