//! Chooses the thread to borrow, without disturbing any.
//!
//! The best is one that sleeps in a call which the kernel resumes exactly. A call such as `epoll_wait`
//! can only be made anew, with its whole timeout, so it is best caught as it begins. A running thread
//! comes last, because it might just be starting a call that an interruption would cut short.

#![allow(non_upper_case_globals)]

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use libc::*;

use super::super::target::{Target, field};

/// How long to hope for a better thread, before taking a running one or an old timeout.
const BEFORE_RUNNING: Duration = Duration::from_millis(200);
const BEFORE_OLD_TIMEOUT: Duration = Duration::from_secs(5);
/// A timeout that began since a look this recent counts as new.
const NEW_TIMEOUT: Duration = Duration::from_millis(25);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sleep {
    Exact,
    /// Its timeout starts again.
    Timed,
}

/// How a system call resumes. `None` if it may have done a part of its work, which an interruption
/// would end early, or if libc may make it under a lock.
pub fn sleep_in(number: u64, arguments: [u64; 6]) -> Option<Sleep> {
    let timed_if = |has_timeout| Some(if has_timeout { Sleep::Timed } else { Sleep::Exact });
    let unless_whole = |flags: u64| (flags as c_int & MSG_WAITALL == 0).then_some(Sleep::Exact);
    match number as c_long {
        SYS_nanosleep | SYS_clock_nanosleep | SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6
        | SYS_pause | SYS_rt_sigsuspend | SYS_accept | SYS_accept4 | SYS_read | SYS_readv
        | SYS_wait4 | SYS_waitid | SYS_msgrcv | SYS_mq_timedreceive | SYS_restart_syscall => {
            Some(Sleep::Exact)
        }
        // Conditions, semaphores and joins wait in this way. libc's own locks use a plain wait.
        SYS_futex => {
            (arguments[1] as c_int & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET).then_some(Sleep::Exact)
        }
        SYS_recvfrom => unless_whole(arguments[3]),
        SYS_recvmsg => unless_whole(arguments[2]),
        SYS_epoll_wait | SYS_epoll_pwait => timed_if(arguments[3] as c_int > 0),
        SYS_epoll_pwait2 => timed_if(arguments[3] != 0),
        SYS_rt_sigtimedwait => timed_if(arguments[2] != 0),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Candidate {
    pub id: u32,
    /// The stack pointer and the instruction pointer of a thread that sleeps.
    place: Option<[u64; 2]>,
}

pub struct Threads<'a> {
    target: &'a Target,
    ruled_out: HashSet<Candidate>,
    /// How often each thread with a timeout had gone to sleep at the last look, and when that was.
    sleeps: HashMap<u32, (String, Instant)>,
    /// Those that were seen waiting for a part of their data to go.
    writers: HashSet<u32>,
}

impl<'a> Threads<'a> {
    pub fn new(target: &'a Target) -> Threads<'a> {
        Threads {
            target,
            ruled_out: HashSet::new(),
            sleeps: HashMap::new(),
            writers: HashSet::new(),
        }
    }

    pub fn ids(target: &Target) -> impl Iterator<Item = u32> + use<> {
        let entries = target.path("task").read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// The threads that are worth a visit after `waited`, the best first.
    pub fn candidates(&mut self, waited: Duration) -> Vec<Candidate> {
        let mut ranked: Vec<_> =
            Threads::ids(self.target).filter_map(|id| self.look_at(id)).collect();
        ranked.retain(|(after, thread)| *after <= waited && !self.ruled_out.contains(thread));
        // The first thread is the likeliest to have work waiting, and to be sent a signal.
        ranked.sort_by_key(|(after, thread)| (*after, thread.id == self.target.pid()));
        ranked.into_iter().map(|own| own.1).collect()
    }

    /// False if the thread has gone on to something else since it was chosen.
    pub fn is_still(&mut self, thread: Candidate) -> bool {
        self.look_at(thread.id).is_some_and(|(_, now)| now == thread)
    }

    /// Leaves a sleeping thread alone for as long as it sleeps at the same place.
    pub fn rule_out(&mut self, thread: Candidate) {
        self.ruled_out.extend(thread.place.map(|_| thread));
    }

    /// The thread, and how long to hope for a better one.
    fn look_at(&mut self, id: u32) -> Option<(Duration, Candidate)> {
        let state = self.target.read(&format!("task/{id}/syscall"));
        if state.starts_with("running") {
            return (!self.writers.contains(&id))
                .then_some((BEFORE_RUNNING, Candidate { id, place: None }));
        }
        let number = |word: &str| match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => word.parse().ok(),
        };
        let words: Vec<u64> = state.split_whitespace().map_while(number).collect();
        let [call, a, b, c, d, e, f, stack, place] = words[..] else { return None };
        if matches!(
            call as c_long,
            SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendfile | SYS_splice
        ) {
            self.writers.insert(id);
        }
        let after = match sleep_in(call, [a, b, c, d, e, f])? {
            Sleep::Exact => Duration::ZERO,
            Sleep::Timed if self.has_just_fallen_asleep(id) => Duration::from_nanos(1),
            Sleep::Timed => BEFORE_OLD_TIMEOUT,
        };
        Some((after, Candidate { id, place: Some([stack, place]) }))
    }

    fn has_just_fallen_asleep(&mut self, id: u32) -> bool {
        let status = self.target.read(&format!("task/{id}/status"));
        let count = field(&status, "voluntary_ctxt_switches").unwrap_or_default();
        let last = self.sleeps.insert(id, (count.to_owned(), Instant::now()));
        last.is_some_and(|(before, when)| before != count && when.elapsed() < NEW_TIMEOUT)
    }
}
