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

use poolscope_schema::note::{Ending, Process};
use poolscope_schema::{Body, Fact};

use super::files::Files;
use super::heap_state::{IS_WRAPPED, MALLOC, Mode, RESERVE};
use super::session::Session;
use super::{identity, lane, last_look, mappings, pools, proxy, samples};
use crate::options::Options;
use crate::spool::{Outlook, SpoolDir};
use crate::stacks::python;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping, Published};

/// The states of a process. A forked child starts at zero.
const UNDECIDED: u64 = 0;
const CHANGING: u64 = 1;
const ON: u64 = 2;
const OFF: u64 = 3;

/// Stopping gives up on a sealer thread that has made no round for this long.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

pub type StartSealer = fn(Arc<SpoolDir>) -> io::Result<()>;

static STATE: Published<AtomicU64> = Published::empty();
/// The latest session: in a forked child, at first its parent's.
static SESSION: Published<Session> = Published::empty();
/// How to record this process and its forked children, if at all.
static OPTIONS: Published<Options> = Published::empty();
/// Starts a sealer as a thread of this process. The layer above sets it, in builds that can seal.
pub static START_SEALER_THREAD: Published<StartSealer> = Published::empty();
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
    sys::preserving_errno(|| {
        change(|state| {
            if state != UNDECIDED {
                return state;
            }
            if !sys::may_call_kernel() {
                SESSION
                    .get()
                    .inspect(|parent| parent.spool_dir.report_unrecorded("", Outlook::Sandboxed));
                return OFF;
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
    if STATE.get().is_none()
        && sys::may_call_kernel()
        && let Some(word) = Mapping::word_wiped_in_children()
    {
        STATE.publish(word);
    }
    let Some(state) = STATE.get() else { return };
    loop {
        match state.load(Relaxed) {
            CHANGING => sys::futex_wait(state, CHANGING, Duration::from_millis(1)),
            before if state.compare_exchange(before, CHANGING, Acquire, Relaxed).is_ok() => {
                let after = next(before);
                if after == OFF {
                    pools::note_history(pools::HEAP);
                    samples::stop();
                }
                state.store(after, Release);
                return lane::close_all();
            }
            _ => {}
        }
    }
}

/// This runs inside a hook, on a stack that may be small. Its large parts are never inlined, so that
/// their frames do not add up.
#[inline(never)]
fn open(options: &Options) -> io::Result<()> {
    let parent = SESSION.get().filter(|session| session.pid != sys::process_id());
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
    let mut start_thread = None;
    if options.sealer.is_none() {
        let cannot_seal = || io::Error::other("this build cannot seal, and no sealer was named");
        start_thread = Some(START_SEALER_THREAD.get().ok_or_else(cannot_seal)?);
        // A sealer thread dies with its process, so it serves no other.
        options.run_id = format!("{}-{:06x}", options.run_id, sys::random() >> 40);
    }

    let (spool_dir, files) = get_files(&options, process, parent)?;
    let spool_dir = Arc::new(spool_dir);
    if parent.is_none() {
        spool_dir.strike_own();
    }
    if let Some(start_thread) = start_thread {
        start_thread(spool_dir.clone())?;
    }
    let session = Box::leak(Box::new(Session::new(files, spool_dir, &options)?));
    session.ensure_sealer();
    samples::prepare();
    lane::prepare();
    declare_heap(session);
    samples::follow(session.heap_mode());
    mappings::restate(session, parent.is_some());
    if let Some(text) = python::remark() {
        session.note(None, Body::Remark { text });
    }
    SESSION.set(Some(session));
    if !cfg!(feature = "preload") {
        set_handlers();
    }
    Ok(())
}

/// Makes this process's files, or has the sealer make them. A failure is reported to the sealer, if
/// there is a way to reach it.
#[inline(never)]
fn get_files(
    options: &Options,
    process: Process,
    parent: Option<&Session>,
) -> io::Result<(SpoolDir, Files)> {
    let join = || {
        // Under another root, as after `chroot`, the directory would be made anew with nobody to seal it.
        if let Some(executable) =
            options.sealer.as_ref().filter(|_| !SpoolDir::locate(options).exists())
        {
            executable.metadata()?;
        }
        SpoolDir::join(options)
    };
    let (joined, error) = match join() {
        Ok((spool_dir, _hold)) => {
            match Files::create_when_there_is_room(&spool_dir, process.clone()) {
                Ok(files) => return Ok((spool_dir, files)),
                Err(error) => (Some(spool_dir), error),
            }
        }
        Err(error) => (None, error),
    };
    let program = process.executable.clone();
    if let Some(Ok(granted)) =
        proxy::could_help(&error).then(|| proxy::ask_for_files(options, process))
    {
        return Ok(granted);
    }
    let reachable = joined.as_ref().or(parent.map(|parent| &*parent.spool_dir));
    reachable.inspect(|spool_dir| spool_dir.report_unrecorded(&program, Outlook::failed(&error)));
    Err(error)
}

/// How this process is recorded, once that is decided.
pub fn options() -> Option<&'static Options> {
    OPTIONS.get()
}

/// Declares the heap in a new session, before any thread can move its totals.
#[inline(never)]
pub fn declare_heap(session: &Session) {
    let is_wrapped = IS_WRAPPED.load(Relaxed);
    if is_wrapped {
        RESERVE.pages.prepare();
    }
    if session.heap_mode() != Mode::Off && (cfg!(feature = "preload") || is_wrapped) {
        session.declare(pools::HEAP);
        if let Some(caveat) =
            MALLOC.get().and_then(|malloc| (malloc.caveat)()).filter(|_| !session.began_light)
        {
            session.note(None, caveat);
        }
        if let Some(unseen) = MALLOC.get().and_then(|malloc| (malloc.unseen)()) {
            session.fact(None, Fact::Unseen(unseen));
        }
    }
}

/// Asks to hear of `exit` and `fork`. Both calls take locks that libc may hold while it allocates,
/// so the preload library does this from its constructor, not from a hook.
pub fn set_handlers() {
    extern "C" fn exiting(code: c_int, _: *mut c_void) {
        let ending = Ending::Exited { code: code & 0xff };
        // An outside sealer goes on to the process's last instant. A thread must finish now.
        if OPTIONS.get().is_some_and(|options| options.sealer.is_some()) {
            announce(Some(ending));
            if let Some((session, _thread)) = open_session().zip(Entered::new()) {
                session.replace_dead_sealer();
            }
        } else if let Some(thread) = Entered::new() {
            stop(&thread, ending);
        }
    }
    extern "C" fn forked() {
        // For kernels that cannot wipe a page, and for a hook that a signal handler forked under.
        if let Some(state) = STATE.get() {
            state.store(UNDECIDED, Relaxed);
        }
        lane::close_all();
        // The child's first allocation opens its trace, and its samples are not its parent's.
        Entered::in_any_case(|thread| samples::countdown::reset(thread));
        if let Some(session) = SESSION.get().filter(|_| sys::may_call_kernel()) {
            sys::preserving_errno(|| session.spool.fill_hole());
        }
    }
    if !HANDLERS_SET.swap(true, Relaxed) {
        sys::at_exit(exiting);
        sys::in_forked_child(forked);
    }
}

/// States how this process is about to end. A `vfork` child shares the session and says nothing.
pub fn announce(ending: Option<Ending>) {
    if let Some(session) = open_session().filter(|session| session.pid == sys::process_id()) {
        session.set_ending(ending);
        sys::preserving_errno(|| last_look::take(session, ending));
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
    last_look::take(session, Some(ending));
    session.hand_over();
    let asked = session.spool_dir.ask_to_settle();
    session.spool_dir.sync(FINISH_TIMEOUT, &|| session.spool_dir.has_settled(asked));
    session.spool.detach();
    Some(session)
}

/// Decides against recording, whatever the environment says, unless that has been decided.
pub(super) fn stay_off() {
    ENVIRONMENT_READ.store(true, Relaxed);
    change(|state| if state == UNDECIDED { OFF } else { state });
}

/// Turns recording off if `session` is on. Of several threads, only one gets the session back.
pub(super) fn switch_off(session: &Session) -> Option<&'static Session> {
    let mut ended = None;
    change(|state| {
        ended = SESSION.get().filter(|open| state == ON && std::ptr::eq(*open, session));
        if ended.is_some() { OFF } else { state }
    });
    ended
}

/// Goes on with a session that has been prepared elsewhere. Forked children get none.
pub(super) fn switch_to(session: &'static Session) {
    change(|_| {
        SESSION.set(Some(session));
        samples::follow(session.heap_mode());
        ON
    });
}
