//! The process's current session: opening it on first use, again after `fork`, and ending it.
//!
//! Whether the session is this process's own is kept in a page that the kernel zeroes in a child.
//! A child therefore never writes to its parent's spool, however it was made.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use poolscope_schema::Body;
use poolscope_schema::note::Ending;

use super::{Files, Session, heap, identity, pools};
use crate::Options;
use crate::stacks::python;
use crate::station::Station;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping, Published};

/// The states of a process. A forked child starts at zero.
const UNDECIDED: u64 = 0;
const CHANGING: u64 = 1;
const ON: u64 = 2;
const OFF: u64 = 3;

/// Stopping gives up on a sealer thread that has made no round for this long.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

static STATE: Published<AtomicU64> = Published::empty();
/// The latest session: in a forked child, at first its parent's.
static SESSION: Published<Session> = Published::empty();
/// How to record this process and its forked children, if at all.
static OPTIONS: Published<Options> = Published::empty();
static ENVIRONMENT_READ: AtomicBool = AtomicBool::new(false);
static HANDLERS_SET: AtomicBool = AtomicBool::new(false);

/// The session, if it is open already.
#[inline(always)]
pub fn open_session() -> Option<&'static Session> {
    if STATE.get()?.load(Acquire) == ON { SESSION.get() } else { None }
}

/// True if it is settled that nothing is being recorded.
#[inline(always)]
pub fn is_off() -> bool {
    STATE.get().is_some_and(|state| state.load(Relaxed) == OFF)
}

/// The session, opened now if this process should have one and has not tried yet.
#[inline(always)]
pub fn session(_: &Entered) -> Option<&'static Session> {
    open_session().or_else(|| if is_off() { None } else { decide() })
}

#[cold]
fn decide() -> Option<&'static Session> {
    sys::unnoticed(|| {
        change(|state| {
            if state != UNDECIDED {
                return state;
            }
            if !ENVIRONMENT_READ.swap(true, Relaxed) {
                OPTIONS
                    .set(Options::from_environment().map(|options| &*Box::leak(Box::new(options))));
            }
            if OPTIONS.get().is_some_and(|options| open(options).is_ok()) { ON } else { OFF }
        });
    });
    open_session()
}

/// Moves from one state to the next, while other threads wait.
fn change(next: impl FnOnce(u64) -> u64) {
    if STATE.get().is_none() {
        let Ok(page) = Mapping::private(1) else { return };
        page.wipe_in_children();
        STATE.publish(&page.leak().words()[0]);
    }
    let Some(state) = STATE.get() else { return };
    loop {
        match state.load(Relaxed) {
            CHANGING => sys::futex_wait(state, CHANGING, Duration::from_millis(1)),
            before if state.compare_exchange(before, CHANGING, Acquire, Relaxed).is_ok() => {
                let after = next(before);
                if after == OFF {
                    pools::note_history(pools::HEAP);
                }
                return state.store(after, Release);
            }
            _ => {}
        }
    }
}

fn open(options: &Options) -> io::Result<()> {
    let parent = SESSION.get().filter(|session| session.pid != std::process::id());
    // The heap's total is known across a fork. Other pools' earlier blocks are not.
    SESSION
        .get()
        .iter()
        .flat_map(|s| s.declared_pools())
        .filter(|&pool| pool != pools::HEAP)
        .for_each(pools::note_history);
    let mut process = identity::of_this_process(options);
    if let Some(name) = parent.and_then(|parent| parent.trace_path.file_name()) {
        process.forked_from = name.to_string_lossy().into_owned();
    }
    let mut options = options.clone();
    if options.sealer.is_none() {
        if !cfg!(feature = "sealer") {
            return Err(io::Error::other("this build cannot seal, and no sealer was named"));
        }
        // A sealer thread dies with its process, so it serves no other.
        options.run_id = format!("{}-{:06x}", options.run_id, sys::random() >> 40);
    }

    let count_at_parent =
        |error: &io::Error| parent.iter().for_each(|parent| parent.station.count_unrecorded(error));
    // Under another root, as after `chroot`, the directory would be made anew with nobody to seal it.
    if let Some(executable) = &options.sealer
        && !Station::locate(&options).exists()
    {
        executable.metadata().inspect_err(count_at_parent)?;
    }
    let (station, _hold) = Station::join(&options).inspect_err(count_at_parent)?;
    let station = Arc::new(station);
    let files =
        Files::create(&station, process).inspect_err(|error| station.count_unrecorded(error))?;
    match &options.sealer {
        // If none starts, the spool keeps what fits and counts the rest.
        Some(executable) if !station.has_sealer() => {
            drop(Station::start_sealer(executable, &options))
        }
        Some(_) => {}
        #[cfg(feature = "sealer")]
        None => crate::sealer::start_thread(station.clone())?,
        #[cfg(not(feature = "sealer"))]
        None => {}
    }
    let session = Box::leak(Box::new(Session::new(files, station, &options)?));
    heap::begin(session);
    if let Some(text) = python::remark() {
        session.note(None, Body::Remark { text });
    }
    SESSION.set(Some(session));
    if !cfg!(feature = "preload") {
        set_handlers();
    }
    Ok(())
}

/// Asks to hear of `exit` and `fork`. Both calls take locks that libc may hold while it allocates,
/// so the preload library does this from its constructor, not from a hook.
pub fn set_handlers() {
    extern "C" fn exiting(code: c_int, _: *mut c_void) {
        let ending = Ending::Exited { code: code & 0xff };
        // An outside sealer goes on to the process's last instant. A thread must finish now.
        if OPTIONS.get().is_some_and(|options| options.sealer.is_some()) {
            announce(Some(ending));
        } else if let Some(thread) = Entered::new() {
            stop(&thread, ending);
        }
    }
    extern "C" fn forked() {
        // For kernels that cannot wipe a page, and for a hook that a signal handler forked under.
        if let Some(state) = STATE.get() {
            state.store(UNDECIDED, Relaxed);
        }
        if let Some(session) = SESSION.get() {
            sys::unnoticed(|| session.spool.fill_hole());
        }
    }
    if !HANDLERS_SET.swap(true, Relaxed) {
        sys::at_exit(exiting);
        sys::in_forked_child(forked);
    }
}

/// States how this process is about to end. A `vfork` child shares the session and says nothing.
pub fn announce(ending: Option<Ending>) {
    if let Some(session) = open_session().filter(|session| session.pid == std::process::id()) {
        session.set_ending(ending);
    }
}

/// Starts recording. `Ok(false)` if a recording is on already.
pub fn start(thread: &Entered, options: Options) -> io::Result<bool> {
    session(thread);
    let mut outcome = Ok(false);
    change(|state| {
        if state != ON {
            outcome = open(&options).map(|()| true);
            OPTIONS.set(outcome.is_ok().then(|| &*Box::leak(Box::new(options))));
        }
        if outcome.is_ok() { ON } else { OFF }
    });
    outcome
}

/// Ends the recording, and waits until its trace is finished.
pub fn stop(_: &Entered, ending: Ending) -> Option<&'static Session> {
    let mut stopped = None;
    change(|state| {
        stopped = SESSION.get().filter(|_| state == ON);
        OPTIONS.set(None);
        OFF
    });
    let session = stopped?;
    session.set_ending(Some(ending));
    session.hand_over();
    let asked = session.station.ask_to_settle();
    session.station.sync(FINISH_TIMEOUT, &|| session.station.has_settled(asked));
    session.spool.detach();
    Some(session)
}
