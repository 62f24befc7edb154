//! Loads the recorder into a running process.
//!
//! One thread is borrowed, at a place where it can hold no lock that loading needs: see [`threads`]
//! and [`frames`]. It runs the [`stub`], which makes the calls of the [`errand`], and then puts back
//! every register by itself. So the thread goes on as before, at whatever instant this process dies.

mod errand;
mod filters;
mod frames;
mod glibc;
mod image;
mod older;
mod standalone;
mod stub;
mod threads;
mod tracee;
mod visit;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use super::refusal::{RECORD_INSTEAD, Refusal};
use super::target::{Target, field, text_of};
use crate::launch::library;
use crate::sys;
use crate::writer::attached::Request;
use filters::Filters;
use glibc::Glibc;
use image::Image;
use threads::Threads;
use visit::{Visit, Visited};

/// How long to look for a thread at a safe place.
const PATIENCE: Duration = Duration::from_secs(8);
/// How long a process that has only just started may take to load its C library.
const STARTING_TIME: Duration = Duration::from_millis(300);
const ROUND_PAUSE: Duration = Duration::from_millis(2);

/// Returns how long the thread that did the work was held up. `files` are the spool and the control
/// page that the target is to have.
pub fn enter(
    target: &Target,
    request: Request,
    [spool, control]: [&File; 2],
    is_wanted: &dyn Fn() -> bool,
) -> Result<Duration, Refusal> {
    let memory = target.memory.as_ref().map_err(|error| not_permitted(target, error))?;
    let start = Instant::now();
    let (image, glibc) = loop {
        let image = Image::read(target, memory);
        match Glibc::find(target, &image) {
            Ok(glibc) => break (image, glibc),
            Err(refusal) if start.elapsed() >= STARTING_TIME => return Err(refusal),
            Err(_) => std::thread::sleep(STARTING_TIME / 6),
        }
    };
    check_surroundings(target, &image)?;
    let filters = Filters::of(target)?;
    let library = standalone::of(library::LIBRARY).unwrap_or_else(|| library::LIBRARY.to_vec());
    let library = sys::memory_file(&library::file_name(), &library, library.len() as u64)?;
    let request = Request {
        older_bytes: older::allocated_bytes(target, &image, &glibc).unwrap_or(u64::MAX),
        loader_lock: glibc.loader_lock,
        clock_offset_us: clock_offset_us(&target.read("timens_offsets"))
            .wrapping_sub(clock_offset_us(&text_of("/proc/self/timens_offsets"))),
        ..request
    };
    let handle = tracee::Handle::open(target.pid()).map_err(|error| {
        Refusal::new(
            format!("the recorder cannot be handed to it, because pidfd_getfd fails here: {error}"),
            "That call needs Linux 5.6, and in a container the capability SYS_PTRACE",
        )
    })?;
    let files = [spool, control, &library];
    let visit = Visit { target, image: &image, glibc: &glibc, filters, handle, request, files };

    let (mut threads, start, mut longest) = (Threads::new(target), Instant::now(), Duration::ZERO);
    while start.elapsed() < PATIENCE && is_wanted() {
        for thread in threads.candidates(start.elapsed()) {
            if glibc.is_loader_busy(&image) || !is_wanted() {
                break;
            }
            if !threads.is_still(thread) {
                continue;
            }
            let before = Instant::now();
            let visited = visit.to(thread.id).map_err(|error| not_permitted(target, &error))?;
            longest = longest.max(before.elapsed());
            match visited {
                Visited::Entered => return Ok(longest),
                Visited::Refused(refusal) => return Err(refusal),
                Visited::Unsafe => threads.rule_out(thread),
                Visited::NotNow => break,
            }
        }
        std::thread::sleep(ROUND_PAUSE);
    }
    Err(Refusal::new(
        format!(
            "in {} seconds none of its threads came to a place where that is safe, as none does in a Go program",
            PATIENCE.as_secs()
        ),
        "Try again while it is idle, or start it under `poolscope record`",
    ))
}

fn clock_offset_us(offsets: &str) -> u64 {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().unwrap_or(0));
    let [seconds, nanoseconds] = [(); 2].map(|()| numbers.next().unwrap_or(0));
    seconds.wrapping_mul(1_000_000).wrapping_add(nanoseconds / 1000) as u64
}

fn check_surroundings(target: &Target, image: &Image) -> Result<(), Refusal> {
    let status = target.read("status");
    let has = |name, part| field(&status, name).is_some_and(|value| value.contains(part));
    let own_name = format!("memfd:{}", library::file_name());
    Err(
        match image.modules().iter().find(|module| module.is_recorder() && module.name != own_name)
        {
            Some(other) if other.name.starts_with("memfd:") => Refusal::new(
                "another build of poolscope has been attached to it, and its library is still loaded",
                "Attach with that build",
            ),
            Some(_) => Refusal::new(
                "it has the recorder already, from `poolscope record`, `poolscope env` or the Python package",
                "Use that recording",
            ),
            None if has("State", "stop") => Refusal::new(
                "it is stopped",
                "Let it go on first, with `kill -CONT` or in its debugger",
            ),
            None if has("x86_Thread_features", "shstk") || !is_x86_feature_detected!("xsave") => {
                Refusal::new(
                    "its registers could not be put back: it has a shadow stack, or the processor lacks XSAVE",
                    RECORD_INSTEAD,
                )
            }
            None if target.path("root/proc/thread-self").symlink_metadata().is_err() => {
                Refusal::new(
                    "it has no /proc, through which it would load the recorder",
                    "Mount /proc under its root directory",
                )
            }
            None => return Ok(()),
        },
    )
}

/// Works out why the kernel does not let us trace the process.
fn not_permitted(target: &Target, error: &io::Error) -> Refusal {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return io::Error::new(error.kind(), error.to_string()).into();
    }
    let status = target.read("status");
    let mut users = field(&status, "Uid").unwrap_or_default().split_whitespace();
    let other_user = users.find(|user| user.parse() != Ok(sys::user_id()));
    let mut statuses = Threads::ids(target).map(|id| target.read(&format!("task/{id}/status")));
    let tracer = statuses
        .find_map(|own| Some(field(&own, "TracerPid").filter(|&pid| pid != "0")?.to_owned()));
    let scope = text_of("/proc/sys/kernel/yama/ptrace_scope");
    explain(tracer.as_deref(), other_user, scope.trim(), sys::user_id() == 0)
}

fn explain(tracer: Option<&str>, other_user: Option<&str>, scope: &str, is_root: bool) -> Refusal {
    match (tracer, other_user, scope) {
        (Some(tracer), ..) => Refusal::new(
            format!("process {tracer} is tracing it, and it can have only one tracer"),
            "End that debugger or strace first",
        ),
        (_, _, "3") => Refusal::new(
            "kernel.yama.ptrace_scope is 3, which forbids all tracing until the machine restarts",
            RECORD_INSTEAD,
        ),
        _ if is_root => Refusal::new(
            "the system does not let this user trace it, although that is root",
            "In a container, add the capability SYS_PTRACE, or attach from the host",
        ),
        (_, Some(user), _) => Refusal::new(
            format!("it runs as another user ({user})"),
            "Run `poolscope attach` with sudo",
        ),
        (_, _, "1" | "2") => Refusal::new(
            format!("kernel.yama.ptrace_scope is {scope}, which keeps this user from tracing it"),
            "Run `poolscope attach` with sudo, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`",
        ),
        _ => Refusal::new(
            "it may not be traced: it has changed its user or group, has capabilities, or is protected by a security module",
            "Run `poolscope attach` with sudo",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ptrace_scope_is_blamed_only_where_it_is_the_cause() {
        let blames = |user, scope, is_root| {
            explain(None, user, scope, is_root).reason.contains("ptrace_scope")
        };
        assert!(blames(None, "1", false) && blames(None, "2", false) && blames(None, "3", true));
        assert!(
            !blames(None, "0", false) && !blames(None, "1", true) && !blames(Some("7"), "1", false)
        );
    }
}
