//! The session of a process that `attach` has entered, and what the two sides tell each other.
//!
//! The process gets a spool and a control page in memory, and nothing else. It makes no file, starts
//! no sealer, and stops by itself once the spool says that `attach` has gone.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use poolscope_schema::Body;
use poolscope_schema::spool::word;

use super::files::Files;
use super::session::Session;
use super::{current, heap_state, lane, mappings, pools, samples};
use crate::options::{HeapMode, Options, Pools, Stacks};
use crate::spool::SpoolDir;
use crate::stacks::python;
use crate::sys::{self, Mapping, Need};

/// `attach` loads the library by this path and the number of a descriptor.
pub const LOADING_PATH: &str = "/proc/thread-self/fd/./";
/// The library then gives itself this name, which is no longer. The path would come to mean another
/// file, and a debugger would try to read that.
pub const LOADED_NAME: &CStr = c"/memfd:libpoolscope.so";
/// The function that starts a recording. It returns 0, or an `errno`.
pub const ENTRY: &CStr = c"poolscope_attach";

/// Both sides are the same build, so this travels as it lies in memory.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub spool_bytes: u64,
    /// 0 for off, 1 for sampled and 2 for all.
    pub stacks: u64,
    /// 0 for an exact heap.
    pub interval_bytes: u64,
    /// What glibc's heap holds already, as seen from outside, or `u64::MAX` if that is not known.
    pub older_bytes: u64,
    /// The address of the mutex that the loader holds while it loads or unloads a library.
    pub loader_lock: u64,
    /// What the process's seccomp filters deny.
    pub denied: u64,
    /// What the process's time namespace adds to the monotonic clock. It wraps around.
    pub clock_offset_us: u64,
}

impl Request {
    const STACKS: [Stacks; 3] = [Stacks::Off, Stacks::Sampled, Stacks::All];

    pub fn of(options: &Options) -> Request {
        let stacks = Request::STACKS.iter().position(|&own| own == options.stacks).unwrap_or(0);
        let is_light = options.heap == HeapMode::Light;
        let interval_bytes = if is_light { options.sample_interval_bytes() } else { 0 };
        Request { stacks: stacks as u64, interval_bytes, ..Request::default() }
    }

    pub fn words(&self) -> [u64; 7] {
        [
            self.spool_bytes,
            self.stacks,
            self.interval_bytes,
            self.older_bytes,
            self.loader_lock,
            self.denied,
            self.clock_offset_us,
        ]
    }

    fn options(&self, has_heap: bool) -> Options {
        Options {
            stacks: Request::STACKS.get(self.stacks as usize).copied().unwrap_or_default(),
            pools: if has_heap { Pools::Heap } else { Pools::None },
            heap: if self.interval_bytes == 0 { HeapMode::Exact } else { HeapMode::Light },
            heap_interval_bytes: Some(self.interval_bytes),
            ..Options::new("")
        }
    }
}

fn is_left(session: &Session) -> bool {
    sys::is_marked_dead(&session.spool.words()[word::ATTACHER])
}

/// True while an `attach` wants this process's events.
pub fn is_wanted() -> bool {
    current::open_session().is_some_and(|session| !is_left(session))
}

/// Ends the recording of an `attach` that has gone, and gives its memory back.
pub fn stop_if_left() {
    let open = current::open_session();
    if open.is_none() && !current::is_off() {
        // A forked child, or a process that has never been recorded. It has no session to end.
        return current::stay_off();
    }
    let ended = open.filter(|session| is_left(session)).and_then(current::switch_off);
    if let Some(session) = ended.filter(|_| sys::allows(Need::Unlink)) {
        session.spool.detach();
        session.spool_dir.detach();
        session.stacks.release();
    }
}

/// Makes a session of the files that `attach` has sent. No hook uses it yet.
pub fn prepare(
    request: &Request,
    has_heap: bool,
    [spool, control]: [&File; 2],
) -> io::Result<&'static Session> {
    let options = request.options(has_heap);
    let spool_dir = SpoolDir::with_control(PathBuf::new(), &options, control)?;
    let spool = Mapping::shared(spool, request.spool_bytes)?;
    spool.keep_from_children();
    let start_us = spool.words()[word::START_MONOTONIC_US].load(Acquire);
    let start_us = start_us.wrapping_add(request.clock_offset_us);
    let files = Files { trace_path: PathBuf::new(), spool, start_us };
    Ok(Box::leak(Box::new(Session::new(files, Arc::new(spool_dir), &options)?)))
}

/// Starts recording. `older_bytes` is what the heap holds already, if that is known.
pub fn start(session: &'static Session, older_bytes: Option<u64>) {
    mappings::forget();
    if let Some(bytes) = older_bytes {
        pools::forget_history(pools::HEAP);
        heap_state::set_allocated_bytes(bytes);
        samples::set_older_bytes(bytes);
    }
    samples::prepare();
    lane::prepare();
    current::declare_heap(session);
    if let Some(text) = python::remark() {
        session.note(None, Body::Remark { text });
    }
    session.spool.words()[word::IS_OUTSIDE].store(0, Relaxed);
    current::switch_to(session);
}
