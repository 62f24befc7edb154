//! What the program's seccomp filters still let the recorder do.
//!
//! A filter may kill the process for any system call that the program's author did not foresee, and
//! ours are such calls. So each call that a hook makes belongs to a [`Need`], and the hook first asks
//! whether that is allowed. `docs/coverage.md` lists the calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::*;

use super::environment::for_each_variable;
use super::own_pages::OWN_ACCESS;
use super::seccomp::{Call, READ_WRITE, Verdict, known, verdict};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Without this, writers spin and the sealer polls.
    Futex,
    /// Without this, times are those of the last timer tick.
    Clock,
    /// Without these two, the ids are taken from libc's memory.
    ThreadId,
    ProcessId,
    /// Without this, the recorder's heap lives on its reserve.
    OwnMemory,
    /// Without this, stacks of coroutines and of threads end early.
    ProbePages,
    /// Without this, a thread that lacks the GIL may have no Python stack.
    ReadOwnMemory,
    /// Everything that opening a trace or reading `/proc` takes. Without this, children go unrecorded.
    Files,
    /// Without this, the process does not replace a lost sealer.
    Spawn,
    /// Without this, a program that is about to start is taken to be readable and to lack capabilities.
    Permissions,
    /// Without this, a process that may not make its own files goes unrecorded.
    Socket,
    /// Without this, a process that `attach` has left keeps the hooks, which then only pass calls on.
    Unlink,
}

impl Need {
    const ALL: [Need; 12] = {
        use Need::*;
        [
            Futex,
            Clock,
            ThreadId,
            ProcessId,
            OwnMemory,
            ProbePages,
            ReadOwnMemory,
            Files,
            Spawn,
            Permissions,
            Socket,
            Unlink,
        ]
    };

    /// Its calls, and the least that a filter must grant them. Some needs can cope with an error.
    #[rustfmt::skip]
    const fn calls(self) -> (Verdict, &'static [Call]) {
        match self {
            Need::Futex => const { (Verdict::Allowed, &[
                (SYS_futex, &[None, known(FUTEX_WAIT)]), (SYS_futex, &[None, known(FUTEX_WAKE)]),
            ]) },
            Need::Clock => (Verdict::Allowed, &[(SYS_clock_gettime, &[])]),
            Need::ThreadId => (Verdict::Allowed, &[(SYS_gettid, &[])]),
            Need::ProcessId => (Verdict::Allowed, &[(SYS_getpid, &[])]),
            Need::OwnMemory => const { (Verdict::Allowed, &[
                (SYS_mmap, &[known(0), None, known(OWN_ACCESS), known(MAP_PRIVATE | MAP_ANONYMOUS)]),
                (SYS_munmap, &[]),
            ]) },
            Need::ProbePages => (Verdict::Allowed, &[(SYS_rt_sigprocmask, &[])]),
            Need::ReadOwnMemory => (Verdict::Fails, &[(SYS_getpid, &[]), (SYS_process_vm_readv, &[])]),
            Need::Files => const { (Verdict::Fails, &[
                (SYS_openat, &[]), (SYS_close, &[]), (SYS_read, &[]), (SYS_pread64, &[]),
                (SYS_write, &[]), (SYS_lseek, &[]), (SYS_fcntl, &[]), (SYS_flock, &[]),
                (SYS_fstat, &[]), (SYS_newfstatat, &[]), (SYS_statx, &[]), (SYS_statfs, &[]),
                (SYS_fallocate, &[]), (SYS_getcwd, &[]), (SYS_uname, &[]), (SYS_prlimit64, &[]),
                (SYS_getpid, &[]), (SYS_getppid, &[]), (SYS_geteuid, &[]), (SYS_clock_nanosleep, &[]),
                (SYS_mmap, &[None, None, READ_WRITE]), (SYS_mmap, &[None, None, known(OWN_ACCESS)]),
                (SYS_munmap, &[]), (SYS_madvise, &[]),
                (SYS_prctl, &[known(PR_GET_NAME)]),
                (SYS_MKDIR, &[]), (SYS_READLINK, &[]), (SYS_UNLINK, &[]),
            ]) },
            Need::Spawn => const { (Verdict::Allowed, &[
                (SYS_clone, &[known(CLONE_VM | CLONE_VFORK)]),
                (SYS_clone, &[known(CLONE_VM | CLONE_VFORK | SIGCHLD)]),
                (SYS_rt_sigprocmask, &[]), (SYS_setsid, &[]), (SYS_execve, &[]), (SYS_wait4, &[]),
                (SYS_exit, &[]),
            ]) },
            Need::Permissions => (Verdict::Allowed, &[(SYS_ACCESS, &[]), (SYS_getxattr, &[])]),
            Need::Unlink => const { (Verdict::Fails, &[
                (SYS_mprotect, &[None, None, READ_WRITE]), (SYS_mprotect, &[None, None, known(PROT_READ)]),
                (SYS_mmap, &[None, None, READ_WRITE]), (SYS_madvise, &[]),
            ]) },
            Need::Socket => const { (Verdict::Fails, &[
                (SYS_socket, &[known(AF_UNIX)]), (SYS_connect, &[]), (SYS_getsockopt, &[]),
                (SYS_setsockopt, &[]), (SYS_sendto, &[]), (SYS_shutdown, &[]), (SYS_recvmsg, &[]),
            ]) },
        }
    }

    fn bit(self) -> u64 {
        1 << self as u32
    }
}

#[cfg(target_arch = "x86_64")]
use libc::{
    SYS_access as SYS_ACCESS, SYS_mkdir as SYS_MKDIR, SYS_readlink as SYS_READLINK,
    SYS_unlink as SYS_UNLINK,
};
#[cfg(not(target_arch = "x86_64"))]
use libc::{
    SYS_faccessat as SYS_ACCESS, SYS_mkdirat as SYS_MKDIR, SYS_readlinkat as SYS_READLINK,
    SYS_unlinkat as SYS_UNLINK,
};

/// The low half has a bit for each need that is denied. The high half counts the filters that are
/// being installed, during which all are.
static DENIED: AtomicU64 = AtomicU64::new(0);
const INSTALLING: u64 = 1 << 32;
const EVERY_NEED: u64 = INSTALLING - 1;
/// Tells a program that a launcher starts what the filters that it inherits deny.
pub const FILTER_VARIABLE: &str = "POOLSCOPE_DENIED";

#[inline]
pub fn allows(need: Need) -> bool {
    DENIED.load(Relaxed) & (need.bit() | !EVERY_NEED) == 0
}

/// False if a filter could kill the process for opening, reading or asking about a file.
#[inline]
pub fn may_call_kernel() -> bool {
    allows(Need::Files)
}

/// Calls `install`, which says whether it has installed a filter, and takes note of that filter.
/// `program` is called only then. It returns `None` for strict mode, which denies everything.
///
/// Other threads may get the filter at once, so they make no call until it has been looked at.
pub fn install_filter<'a>(
    install: impl FnOnce() -> bool,
    program: impl FnOnce() -> Option<&'a [sock_filter]>,
) {
    DENIED.fetch_add(INSTALLING, SeqCst);
    if install() {
        DENIED.fetch_or(program().map_or(EVERY_NEED, denied_by), SeqCst);
    }
    DENIED.fetch_sub(INSTALLING, SeqCst);
}

/// Takes note of what [`denied_by`] has found in filters that were installed unseen.
pub fn deny(needs: u64) {
    DENIED.fetch_or(needs & EVERY_NEED, SeqCst);
}

/// Call this before `prctl(PR_SET_TSC)`, after which reading a fine clock may crash the process.
pub fn deny_clock() {
    deny(Need::Clock.bit());
}

/// A bit for each need that the filter denies.
pub fn denied_by(program: &[sock_filter]) -> u64 {
    let is_denied = |need: &Need| {
        let (least, calls) = need.calls();
        calls.iter().any(|&call| verdict(program, call) < least)
    };
    Need::ALL.into_iter().filter(is_denied).map(Need::bit).sum()
}

/// The entry that a child's environment must have, if this process has a filter that matters.
///
/// It ends in a zero byte. Making it takes no allocation.
pub fn filter_variable() -> Option<[u8; 32]> {
    let denied = Some(DENIED.load(Relaxed) & EVERY_NEED).filter(|&denied| denied != 0)?;
    let mut entry = [0; _];
    std::io::Write::write_fmt(&mut &mut entry[..], format_args!("{FILTER_VARIABLE}={denied}"))
        .ok()?;
    Some(entry)
}

/// Takes note of the filters that a launcher has left on this process. It makes no system call.
pub fn inherit_filters() {
    for_each_variable(|name, value| {
        if name == FILTER_VARIABLE.as_bytes() {
            let denied = str::from_utf8(value).ok().and_then(|value| value.parse::<u32>().ok());
            DENIED.fetch_or(denied.map_or(0, u64::from), SeqCst);
        }
    });
}
