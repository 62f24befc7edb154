//! Programs that run beside a test, and the outside tools that check what they give.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::recording::{signal, wait_until};
use crate::{binary, skipped};

/// A process with a group of its own, which is killed if the test ends first.
pub struct Service(pub Child);

impl Service {
    pub fn start(command: &mut Command) -> Service {
        let command = std::os::unix::process::CommandExt::process_group(command, 0);
        Service(command.stdin(Stdio::null()).spawn().unwrap())
    }

    /// Sends a signal, and returns the exit code.
    pub fn end_with(&mut self, number: i32) -> Option<i32> {
        signal(self.0.id() as i32, number);
        self.0.wait().unwrap().code()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            signal(-(self.0.id() as i32), libc::SIGKILL);
            let _ = self.0.wait();
        }
    }
}

/// Asks for some text, a few times a second, until it passes a test.
#[track_caller]
pub fn await_text(mut ask: impl FnMut() -> String, is_right: impl Fn(&str) -> bool) -> String {
    let mut last = String::new();
    wait_until(|| {
        let text = ask();
        if text != last {
            println!("{text}");
            last = text;
        }
        is_right(&last) || {
            std::thread::sleep(Duration::from_millis(200));
            false
        }
    });
    last
}

/// A program that `tests/setup` installs. Without it, the calling test is reported as skipped.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = binary("poolscope").ancestors().nth(2).unwrap().join("tools").join(name);
    if !path.exists() {
        skipped(&format!("{name} is not installed"));
    }
    path.exists().then_some(path)
}

/// Has Prometheus's own parser and linter look at the metrics.
#[track_caller]
pub fn check_metrics(metrics: &str) {
    let Some(promtool) = tool("promtool") else { return };
    let mut command = Command::new(promtool);
    command.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}{metrics}", String::from_utf8_lossy(&output.stderr));
}

/// The value of the first series of this name whose labels hold `label`.
pub fn metric(metrics: &str, name: &str, label: &str) -> Option<f64> {
    let prefix = format!("poolscope_{name}{{");
    let line = metrics.lines().find(|line| line.starts_with(&prefix) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

/// The whole answer to a request on loopback.
pub fn get(port: u16, host: &str, path: &str) -> String {
    let (mut stream, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}
