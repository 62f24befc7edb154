//! Makes sure that the target's seccomp filters allow every call that a visit makes.

use std::fs;

use libc::*;

use super::super::refusal::Refusal;
use super::super::target::{Target, field, text_of};
use super::threads::Threads;
use super::tracee::Tracee;
use crate::sys;
use crate::sys::seccomp::{Call, READ_WRITE, Verdict, known, verdict};

const CAP_SYS_ADMIN: u32 = 21;

/// Those of the stub, the loader, malloc and the recorder's start.
#[rustfmt::skip]
const CALLS: &[(&str, Call)] = &[
    ("restart_syscall", (SYS_restart_syscall, &[])), ("rt_sigprocmask", (SYS_rt_sigprocmask, &[])),
    ("rt_sigpending", (SYS_rt_sigpending, &[])), ("rt_sigaction", (SYS_rt_sigaction, &[])),
    ("ppoll", (SYS_ppoll, &[])), ("socketpair", (SYS_socketpair, &[known(AF_UNIX)])),
    ("recvmsg", (SYS_recvmsg, &[])), ("sendmsg", (SYS_sendmsg, &[])), ("close", (SYS_close, &[])),
    ("openat", (SYS_openat, &[None, None, known(O_RDONLY | O_CLOEXEC)])), ("read", (SYS_read, &[])),
    ("pread64", (SYS_pread64, &[])), ("fstat", (SYS_fstat, &[])), ("newfstatat", (SYS_newfstatat, &[])),
    ("readlink", (SYS_readlink, &[])), ("mmap", (SYS_mmap, &[None, None, READ_WRITE])),
    ("mmap", (SYS_mmap, &[None, None, known(PROT_READ | PROT_EXEC)])),
    ("mmap", (SYS_mmap, &[None, None, known(PROT_READ)])), ("mmap", (SYS_mmap, &[None, None, known(PROT_WRITE)])),
    ("mmap", (SYS_mmap, &[None, None, known(PROT_NONE)])), ("mprotect", (SYS_mprotect, &[None, None, READ_WRITE])),
    ("mprotect", (SYS_mprotect, &[None, None, known(PROT_READ)])),
    ("mprotect", (SYS_mprotect, &[None, None, known(PROT_NONE)])), ("munmap", (SYS_munmap, &[])),
    ("madvise", (SYS_madvise, &[])), ("brk", (SYS_brk, &[])), ("futex", (SYS_futex, &[])),
    ("getpid", (SYS_getpid, &[])), ("gettid", (SYS_gettid, &[])), ("getrandom", (SYS_getrandom, &[])),
    ("prlimit64", (SYS_prlimit64, &[])), ("clock_gettime", (SYS_clock_gettime, &[])),
    ("sched_getaffinity", (SYS_sched_getaffinity, &[])),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filters {
    /// It has none, or only those of a container that this process runs in too.
    Harmless,
    /// They can be read, once a thread is stopped.
    ToBeRead,
}

fn refusal(reason: &str) -> Refusal {
    Refusal::new(reason, "Start it under `poolscope record`, which works within a filter")
}

impl Filters {
    pub fn of(target: &Target) -> Result<Filters, Refusal> {
        let summary = |status: &str| {
            ["Seccomp", "Seccomp_filters"].map(|name| field(status, name).unwrap_or("0").to_owned())
        };
        let statuses = Threads::ids(target).map(|id| target.read(&format!("task/{id}/status")));
        let mut summaries: Vec<_> =
            statuses.filter(|own| !own.is_empty()).map(|own| summary(&own)).collect();
        summaries.dedup();
        let own_status = text_of("/proc/self/status");
        let rights = field(&own_status, "CapEff").and_then(|own| u64::from_str_radix(own, 16).ok());
        let own = summary(&own_status);
        let is_beside_us = || {
            let mounts = [target.path("ns/mnt"), "/proc/self/ns/mnt".into()]
                .map(|own| fs::read_link(own).ok());
            mounts[0] == mounts[1] && target.read("cgroup") == text_of("/proc/self/cgroup")
        };
        match &summaries[..] {
            [] => Ok(Filters::Harmless),
            [[mode, _]] if mode == "0" => Ok(Filters::Harmless),
            [[mode, _]] if mode == "1" => Err(refusal("it is in seccomp's strict mode")),
            [theirs] if *theirs == own && own[1] != "0" && is_beside_us() => Ok(Filters::Harmless),
            [_] if own[0] == "0" && rights.unwrap_or(0) >> CAP_SYS_ADMIN & 1 == 1 => {
                Ok(Filters::ToBeRead)
            }
            [_] => Err(unreadable()),
            _ => Err(refusal("its threads have different seccomp filters")),
        }
    }

    /// The recorder's needs that the filters deny, if they allow a visit.
    pub fn check(self, thread: &mut Tracee) -> Result<u64, Refusal> {
        if self == Filters::Harmless {
            return Ok(0);
        }
        let programs = thread.filters().map_err(|_| unreadable())?;
        let is_forbidden =
            |call| programs.iter().any(|program| verdict(program, call) != Verdict::Allowed);
        let mut names: Vec<&str> =
            CALLS.iter().filter(|own| is_forbidden(own.1)).map(|own| own.0).collect();
        names.dedup();
        if names.contains(&"restart_syscall") {
            thread.repeat_call_instead_of_resuming()?;
        }
        let listed = match names.len() {
            0 => return Ok(programs.iter().fold(0, |all, program| all | sys::denied_by(program))),
            1..=3 => names.join(", "),
            count => format!("{} and {} more", names[..3].join(", "), count - 3),
        };
        let reason =
            format!("its seccomp filter forbids calls that loading the recorder needs: {listed}");
        Err(refusal(&reason))
    }
}

fn unreadable() -> Refusal {
    Refusal::new(
        "it has a seccomp filter that might kill it for loading the recorder, and this process may not read that filter",
        "Run `poolscope attach` as root on the host",
    )
}
