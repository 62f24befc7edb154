//! Keeps `record` and the sealer out of the way of a job's signals and terminal.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

const RELAYED: [c_int; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGWINCH,
];

/// What Rust's runtime changes before `main`: bits 0 to 2 for the standard descriptors that were
/// closed, and bit 3 if `SIGPIPE` was ignored. The command gets them as they were.
static INHERITED: AtomicU8 = AtomicU8::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_INHERITED: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: these calls only ask, and `sigaction` fills the zeroed `action`.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            let closed = (0..3).map(|descriptor| {
                u8::from(libc::fcntl(descriptor, libc::F_GETFD) == -1) << descriptor
            });
            INHERITED.store(
                closed.sum::<u8>() | u8::from(action.sa_sigaction == libc::SIG_IGN) << 3,
                Relaxed,
            );
        }
    }
    note
};

/// Gives the command the standard descriptors and `SIGPIPE` as this process got them.
pub fn hand_on_inherited(command: &mut Command) {
    // SAFETY: the closure makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            let inherited = INHERITED.load(Relaxed);
            for descriptor in (0..3).filter(|descriptor| inherited >> descriptor & 1 == 1) {
                libc::close(descriptor);
            }
            libc::signal(
                libc::SIGPIPE,
                if inherited & 8 != 0 { libc::SIG_IGN } else { libc::SIG_DFL },
            );
            Ok(())
        });
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Takes this process's signals from the moment before a command starts. They stay blocked after it
/// has ended, so that a second `SIGTERM` does not interrupt the sealing.
pub struct Relay(libc::sigset_t);

impl Relay {
    /// Call this while the process has one thread.
    pub fn before_spawn(command: &mut Command) -> Relay {
        hand_on_inherited(command);
        let (blocked, mut mask) = (set_of(RELAYED.into_iter().chain([libc::SIGCHLD])), set_of([]));
        // SAFETY: the sets are initialized, and the closure makes only async-signal-safe calls.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut mask);
            // An ignored `SIGCHLD` would make the kernel throw the command's status away.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            command.pre_exec(move || {
                libc::signal(libc::SIGCHLD, on_child);
                libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                Ok(())
            });
        }
        Relay(blocked)
    }

    /// Waits for `child`, and passes on the signals that other processes send. Those of the terminal
    /// go to the whole process group, so the child has them already.
    pub fn until_exit(
        &self,
        child: &mut Child,
        has_ended: impl Fn() -> bool,
    ) -> io::Result<ExitStatus> {
        loop {
            if has_ended() {
                return child.wait();
            }
            // SAFETY: `sigwaitinfo` fills the zeroed `info`. The child has not been waited for, so its
            // pid is still its own.
            unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let signal = libc::sigwaitinfo(&self.0, &mut info);
                let from_another = info.si_code <= 0 && info.si_pid() != child.id() as libc::pid_t;
                // A hangup goes to a session's leader alone.
                let as_leader = signal == libc::SIGHUP && libc::getsid(0) == libc::getpid();
                if RELAYED.contains(&signal) && (from_another || as_leader) {
                    libc::kill(child.id() as libc::pid_t, signal);
                }
            }
        }
    }
}

/// The signals by which a user asks a command to finish. They are held until they are asked for.
pub struct Interruptions(libc::sigset_t);

impl Interruptions {
    /// Call this while the process has one thread.
    pub fn hold() -> Interruptions {
        // SAFETY: the set is initialized, and `sigaction` only fills the zeroed `hangup`.
        unsafe {
            let mut hangup: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, ptr::null(), &mut hangup);
            // Under `nohup` it is ignored, and must stay so.
            let hangup = (hangup.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP);
            let held = set_of([libc::SIGINT, libc::SIGTERM].into_iter().chain(hangup));
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, ptr::null_mut());
            Interruptions(held)
        }
    }

    /// True if one has come since the last call.
    pub fn take(&self) -> bool {
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call only reads the set and the time.
        unsafe { libc::sigtimedwait(&self.0, ptr::null_mut(), &no_wait) > 0 }
    }
}

/// Ends this process as `signal` would, without a core dump of its own.
pub fn die_by_signal(signal: c_int) {
    // SAFETY: these calls take plain values and initialized structures.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of([signal]), ptr::null_mut());
        libc::raise(signal);
    }
}

pub fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is async-signal-safe.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            Ok(())
        })
    }
}

/// Lets go of all that the sealer inherited, so that no pipe or mount is kept busy by it. It ends
/// when its run does, and so ignores the polite signals that end a whole job at once.
pub fn become_daemon() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> =
        open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: this runs before the process has opened anything of its own.
    unsafe {
        for descriptor in open {
            libc::close(descriptor);
        }
        while matches!(libc::open(c"/dev/null".as_ptr(), libc::O_RDWR), 0 | 1) {}
        libc::chdir(c"/".as_ptr());
        // A batch process keeps its share of the cores, but does not preempt the thread that wakes it.
        // A hardened systemd unit has a filter that kills whoever asks for that.
        if libc::prctl(libc::PR_GET_SECCOMP) == 0 || !Path::new("/run/systemd/system").exists() {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
        for signal in
            [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXFSZ]
        {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &set_of([]), ptr::null_mut());
    }
}
