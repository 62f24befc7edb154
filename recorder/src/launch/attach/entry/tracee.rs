//! One thread of the target, under `ptrace`.
//!
//! The thread is seized, so it is sent no signal. Its stops are looked at and never collected, so a
//! signal that it stopped for is still delivered if this process dies.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_uint};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::user_regs_struct as Registers;

/// What the kernel leaves in `rax` of a call that it will make again: unless a handler runs that
/// lacks `SA_RESTART`; in any case; unless any handler runs; or by `restart_syscall`, likewise.
pub const RESTART_BY_FLAG: i64 = -512;
pub const RESTART_ALWAYS: i64 = -513;
pub const RESTART_UNLESS_HANDLED: i64 = -514;
pub const RESTART_BY_BLOCK: i64 = -516;

const GET_FILTER: c_uint = 0x420c;
const GET_RSEQ: c_uint = 0x420f;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The one that was asked for.
    Interrupted,
    /// At the start or the end of a system call.
    Call,
    /// A signal is about to be delivered, or the whole process is being stopped.
    Signal,
}

/// A thread that is stopped. It goes on when this is dropped.
pub struct Tracee {
    id: libc::pid_t,
    pub stop: Stop,
    pub registers: Registers,
    /// The signal that it stopped for, or 0.
    signal: c_int,
}

fn checked(result: c_long) -> io::Result<c_long> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `data` must be a number, or point at as much as the request reads or writes.
unsafe fn request(
    what: c_uint,
    id: libc::pid_t,
    address: usize,
    data: usize,
) -> io::Result<c_long> {
    // SAFETY: the caller's promise.
    checked(unsafe {
        libc::syscall(libc::SYS_ptrace, c_long::from(what), c_long::from(id), address, data)
    })
}

impl Tracee {
    /// Stops a thread. `is_right` is asked once its id can no longer come to mean another one.
    pub fn stop(id: u32, is_right: impl FnOnce() -> bool) -> io::Result<Tracee> {
        let id = id as libc::pid_t;
        // SAFETY: these requests take numbers, and zeroes are valid registers.
        let mut thread = unsafe {
            request(libc::PTRACE_SEIZE, id, 0, libc::PTRACE_O_TRACESYSGOOD as usize)?;
            if !is_right() {
                return Err(io::Error::other("a thread's id has gone to another process"));
            }
            request(libc::PTRACE_INTERRUPT, id, 0, 0)?;
            Tracee { id, stop: Stop::Interrupted, registers: std::mem::zeroed(), signal: 0 }
        };
        thread.wait()?;
        // Calls such as `epoll_wait` fail at any stop. This has the kernel make them again, unless a
        // handler runs first.
        let Registers { orig_rax: call, rax: result, .. } = thread.registers;
        if call as i64 >= 0
            && call != libc::SYS_close as u64
            && result as i64 == -i64::from(libc::EINTR)
        {
            thread.set(Registers { rax: RESTART_UNLESS_HANDLED as u64, ..thread.registers })?;
        }
        Ok(thread)
    }

    /// Fails with `ESRCH` if the thread has ended.
    fn wait(&mut self) -> io::Result<()> {
        let (id, flags) = (self.id as libc::id_t, libc::WSTOPPED | libc::WEXITED | libc::__WALL);
        // SAFETY: `waitid` fills the zeroed `info`, and the request fills the registers.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let is_stopped = libc::waitid(libc::P_PID, id, &mut info, flags | libc::WNOWAIT) == 0
                && info.si_code == libc::CLD_TRAPPED;
            if !is_stopped {
                // Its process cannot end until the tracer has collected it.
                libc::waitid(libc::P_PID, id, &mut info, flags | libc::WNOHANG);
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
            (self.stop, self.signal) = match (info.si_status() >> 8, info.si_status() & 0xff) {
                (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => (Stop::Interrupted, 0),
                (0, signal) if signal == libc::SIGTRAP | 0x80 => (Stop::Call, 0),
                (0, signal) => (Stop::Signal, signal),
                _ => (Stop::Signal, 0),
            };
            request(libc::PTRACE_GETREGS, self.id, 0, (&raw mut self.registers).expose_provenance())
                .map(drop)
        }
    }

    /// Sets all the registers in one step.
    pub fn set(&mut self, registers: Registers) -> io::Result<()> {
        self.registers = registers;
        // SAFETY: the request only reads the registers.
        unsafe {
            request(
                libc::PTRACE_SETREGS,
                self.id,
                0,
                (&raw const self.registers).expose_provenance(),
            )
        }
        .map(drop)
    }

    /// Lets the thread run until it starts or ends a system call, or gets a signal.
    pub fn run_to_call(&mut self) -> io::Result<()> {
        // SAFETY: the request takes numbers.
        unsafe { request(libc::PTRACE_SYSCALL, self.id, 0, 0) }?;
        self.wait()
    }

    /// For a thread whose filter would kill it for `restart_syscall`. Its sleep may last longer.
    pub fn repeat_call_instead_of_resuming(&mut self) -> io::Result<()> {
        match self.registers.orig_rax as i64 >= 0 && self.registers.rax as i64 == RESTART_BY_BLOCK {
            true => self.set(Registers { rax: RESTART_UNLESS_HANDLED as u64, ..self.registers }),
            false => Ok(()),
        }
    }

    /// The programs of its seccomp filters.
    pub fn filters(&self) -> io::Result<Vec<Vec<libc::sock_filter>>> {
        let mut programs = Vec::new();
        loop {
            let empty = libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 };
            let mut program = vec![empty; libc::BPF_MAXINSNS as usize];
            // SAFETY: no filter is longer than this.
            match unsafe {
                request(
                    GET_FILTER,
                    self.id,
                    programs.len(),
                    program.as_mut_ptr().expose_provenance(),
                )
            } {
                Ok(length) => program.truncate(length as usize),
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(programs),
                Err(error) => return Err(error),
            }
            programs.push(program);
        }
    }

    /// The address of the word that names the restartable sequence that the thread may be in.
    pub fn sequence_word(&self) -> Option<u64> {
        let mut configuration = [0u64; 3];
        // SAFETY: the request writes at most as many bytes as it is told.
        unsafe {
            request(
                GET_RSEQ,
                self.id,
                size_of_val(&configuration),
                configuration.as_mut_ptr().expose_provenance(),
            )
        }
        .ok()?;
        configuration[0].checked_add(8).filter(|_| configuration[0] != 0)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // SAFETY: the request takes numbers.
        let _ = unsafe { request(libc::PTRACE_DETACH, self.id, 0, self.signal as usize) };
    }
}

/// A process whose descriptors can be copied.
pub struct Handle(OwnedFd);

impl Handle {
    pub fn open(pid: u32) -> io::Result<Handle> {
        // SAFETY: the descriptor is new, and the `OwnedFd` is its only owner.
        let handle = Handle(unsafe {
            OwnedFd::from_raw_fd(
                checked(libc::syscall(libc::SYS_pidfd_open, c_long::from(pid), 0))? as c_int,
            )
        });
        match handle.copy(-1) {
            Err(error) if error.raw_os_error() != Some(libc::EBADF) => Err(error),
            _ => Ok(handle),
        }
    }

    /// The copy has the rights that the process has, whatever ours are.
    pub fn copy(&self, descriptor: c_int) -> io::Result<OwnedFd> {
        let [own, descriptor] = [self.0.as_raw_fd(), descriptor].map(c_long::from);
        // SAFETY: as in `open`.
        unsafe {
            Ok(OwnedFd::from_raw_fd(checked(libc::syscall(
                libc::SYS_pidfd_getfd,
                own,
                descriptor,
                0,
            ))? as c_int))
        }
    }
}
