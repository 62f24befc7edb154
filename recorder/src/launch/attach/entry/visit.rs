//! One attempt to borrow a thread.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::user_regs_struct as Registers;

use super::super::refusal::{RECORD_INSTEAD, Refusal};
use super::super::target::{Target, field};
use super::errand::{Errand, Report};
use super::filters::Filters;
use super::glibc::Glibc;
use super::image::Image;
use super::tracee::{Handle, RESTART_BY_FLAG, Stop, Tracee};
use super::{frames, stub, threads};
use crate::sys::socket;
use crate::writer::attached::{LOADING_PATH, Request};

/// How long to wait for the thread's report.
const REPORT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Visit<'a> {
    pub target: &'a Target,
    pub image: &'a Image<'a>,
    pub glibc: &'a Glibc,
    pub filters: Filters,
    pub handle: Handle,
    pub request: Request,
    /// The spool, the control page and the library.
    pub files: [&'a File; 3],
}

pub enum Visited {
    Entered,
    /// The thread is at a place where it must not be borrowed.
    Unsafe,
    /// Something came between, and another attempt may succeed.
    NotNow,
    Refused(Refusal),
}

impl Visit<'_> {
    pub fn to(&self, id: u32) -> io::Result<Visited> {
        match self.try_thread(id) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(Visited::NotNow),
            // A thread that is ending cannot be traced.
            Err(_) if !self.target.read(&format!("task/{id}/status")).contains("VmRSS") => {
                Ok(Visited::NotNow)
            }
            outcome => outcome,
        }
    }

    fn try_thread(&self, id: u32) -> io::Result<Visited> {
        let status = self.target.read(&format!("task/{id}/status"));
        let own_id =
            field(&status, "NSpid").and_then(|ids| ids.split_whitespace().last()?.parse().ok());
        let mut thread = Tracee::stop(id, || self.target.path(&format!("task/{id}")).exists())?;
        let denied = match self.filters.check(&mut thread) {
            Ok(denied) => denied,
            Err(refusal) => return Ok(Visited::Refused(refusal)),
        };
        if thread.stop != Stop::Interrupted {
            return Ok(Visited::NotNow);
        }
        if self.glibc.loader_owners(self.image).contains(&own_id.unwrap_or(id))
            || !self.is_safe(&thread)
        {
            return Ok(Visited::Unsafe);
        }

        let (before, functions) = (thread.registers, &self.glibc.functions);
        let code = stub::bytes(self.glibc.loader_lock, functions.lock, functions.unlock);
        if self.image.bytes(self.glibc.stub, stub::BYTES).as_ref() != Some(&code) {
            self.image.write(self.glibc.stub, &code)?;
        }
        let (place, frame) = stub::frame(&before);
        // The stub itself pushes one word below its frame.
        if self.image.write_words(place.wrapping_sub(8), &[&[0], &frame[..]].concat()).is_err() {
            return Ok(Visited::Unsafe);
        }
        // From here on the thread finds its own way back. With no call's number, the kernel restarts none.
        thread.set(Registers { rip: self.glibc.stub, rsp: place, orig_rax: u64::MAX, ..before })?;
        let socket = self.accompany(id, &mut thread, before, &Request { denied, ..self.request });
        drop(thread);
        let Some(mut socket) = socket? else { return Ok(Visited::NotNow) };

        let mut report = [0; Report::BYTES];
        socket.set_read_timeout(Some(REPORT_PATIENCE))?;
        socket.read_exact(&mut report)?;
        Ok(match Report::read(&report) {
            Report::Entered => Visited::Entered,
            Report::NotNow => Visited::NotNow,
            Report::NotLoaded(error) => Visited::Refused(not_loaded(&error)),
            Report::NotStarted(errno) => Visited::Refused(not_started(errno)),
        })
    }

    fn is_safe(&self, thread: &Tracee) -> bool {
        let at = &thread.registers;
        let is_in_call = at.orig_rax as i64 >= 0;
        let is_fit = match is_in_call {
            // malloc reads two of the kernel's files under its lock, but never has to wait for them.
            true if at.orig_rax == libc::SYS_read as u64 => (at.rax as i64) <= RESTART_BY_FLAG,
            true => threads::sleep_in(at.orig_rax, [at.rdi, at.rsi, at.rdx, at.r10, at.r8, at.r9])
                .is_some(),
            // The kernel would no longer see that it has to abort a restartable sequence.
            false => thread.sequence_word().is_none_or(|word| self.image.word(word) == Some(0)),
        };
        is_fit && frames::is_safe(self.image, self.glibc, at, is_in_call)
    }

    /// Follows the stub until it has made its socket, and sends the files there. `None` if a signal
    /// came between.
    fn accompany(
        &self,
        id: u32,
        thread: &mut Tracee,
        before: Registers,
        request: &Request,
    ) -> io::Result<Option<UnixStream>> {
        let (mut has_blocked_signals, mut errand) = (false, None);
        loop {
            thread.run_to_call()?;
            if thread.stop != Stop::Call {
                // The kernel then treats the interrupted call as it would have without us.
                if !has_blocked_signals {
                    thread.set(before)?;
                }
                return Ok(None);
            }
            let (call, result) = (thread.registers.orig_rax as libc::c_long, thread.registers.rax);
            match (call, -(result as i64)) {
                // The call is only starting.
                (_, errno) if errno == libc::ENOSYS.into() => has_blocked_signals = true,
                (_, errno @ 1..4096) => return Err(io::Error::from_raw_os_error(errno as i32)),
                (libc::SYS_mmap, _) => {
                    let words = errand.insert(Errand::new(result, self.glibc, request)).words();
                    self.image.write_words(result + 8, &words[1..])?;
                    self.image.write_words(result, &words[..1])?;
                }
                (libc::SYS_socketpair, _) => {
                    let place = errand.ok_or(io::ErrorKind::InvalidData)?.our_socket;
                    return self.send_files(id, place).map(Some);
                }
                (libc::SYS_rt_sigprocmask, _) if errand.is_none() => {}
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    fn send_files(&self, id: u32, place: u64) -> io::Result<UnixStream> {
        let descriptor = self.image.half_word(place).ok_or(io::ErrorKind::InvalidData)? as i32;
        let socket = UnixStream::from(self.handle.copy(descriptor)?);
        // Nothing may be sent in our name to anybody else, whatever the target has put at that number.
        let theirs = fs::read_link(self.target.path(&format!("task/{id}/fd/{descriptor}")))?;
        let ours = fs::read_link(format!("/proc/self/fd/{}", socket.as_raw_fd()))?;
        if theirs != ours || socket::peer(&socket)?.0 != self.target.pid() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        socket::send_files(&socket, b"f", self.files)?;
        Ok(socket)
    }
}

fn not_loaded(error: &str) -> Refusal {
    let is_path = |word: &&str| word.starts_with(LOADING_PATH);
    let words: Vec<&str> =
        error.split(' ').skip_while(is_path).take_while(|&own| own != "(required").collect();
    let remedy = match error.contains("GLIBC_") {
        true => "Install poolscope with pip, whose build needs only glibc 2.28",
        false => RECORD_INSTEAD,
    };
    let error = if error.is_empty() { "it gave no reason".to_owned() } else { words.join(" ") };
    Refusal::new(format!("its loader refused the recorder: {error}"), remedy)
}

fn not_started(errno: i32) -> Refusal {
    match errno {
        libc::EBUSY => Refusal::new(
            "another `poolscope attach` is recording it",
            "Use that recording, or end it first",
        ),
        libc::EACCES => Refusal::new(
            "the system forbids changing its tables of imported functions",
            RECORD_INSTEAD,
        ),
        _ => Refusal::new(
            format!("the recorder could not start in it: {}", io::Error::from_raw_os_error(errno)),
            RECORD_INSTEAD,
        ),
    }
}
