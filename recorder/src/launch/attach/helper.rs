//! The process that enters the target. It has a session of its own, so that neither Ctrl-Z nor a
//! kill of `attach` reaches it while it holds one of the target's threads.

#![allow(unsafe_code)]

use std::io::{self, PipeReader, Read, Write};
use std::time::Duration;

use super::refusal::Refusal;

/// It ends by itself after this long, as when a thread that it waits for is stuck in the kernel.
const LIFE_SECONDS: u32 = 30;

pub struct Helper {
    pid: libc::pid_t,
    answer: PipeReader,
}

impl Helper {
    /// Does `work` in a forked child. It may use no lock that another thread could be holding.
    pub fn start(work: impl FnOnce() -> Result<Duration, Refusal>) -> io::Result<Helper> {
        let (answer, mut writer) = io::pipe()?;
        // SAFETY: glibc keeps malloc usable in a child, and the child never returns to its caller.
        unsafe {
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    libc::setsid();
                    libc::signal(libc::SIGCHLD, libc::SIG_DFL);
                    libc::signal(libc::SIGALRM, libc::SIG_DFL);
                    libc::alarm(LIFE_SECONDS);
                    let text = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
                        Ok(Ok(pause)) => pause.as_micros().to_string(),
                        Ok(Err(refusal)) => refusal.to_lines(),
                        Err(_) => String::new(),
                    };
                    let _ = writer.write_all(text.as_bytes());
                    libc::_exit(0)
                }
                pid => Ok(Helper { pid, answer }),
            }
        }
    }

    /// What the work came to, once it has ended.
    pub fn outcome(&mut self) -> Option<Result<Duration, Refusal>> {
        // SAFETY: the call takes plain values.
        if unsafe { libc::waitpid(self.pid, std::ptr::null_mut(), libc::WNOHANG) } == 0 {
            return None;
        }
        let mut text = [0; 4096];
        let length = self.answer.read(&mut text).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]);
        Some(match (text.parse(), text.split_once('\n')) {
            (Ok(pause_us), _) => Ok(Duration::from_micros(pause_us)),
            (_, Some((reason, remedy))) => Err(Refusal::new(reason, remedy)),
            _ => Err(io::Error::other("it was cut short").into()),
        })
    }
}
