//! Which tensors are recorded. The agent sets these switches, and the hooks read them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::{Session, current};

/// The CPU allocator keeps a table of sizes only while it is told to. A table that misses blocks
/// gives wrong totals and warnings, so once this is set it stays.
pub static TRACKS_CPU: AtomicBool = AtomicBool::new(false);
/// The code object of a module's call.
pub static MODULE_CALL: AtomicUsize = AtomicUsize::new(0);
/// While poolscope makes tensors itself, to test the hook or to probe, this is its thread. Their
/// events are counted and not recorded.
pub static MUTED_THREAD: AtomicU32 = AtomicU32::new(0);
pub static MUTED_EVENTS: AtomicU64 = AtomicU64::new(0);

/// Keeps the CPU's totals right for a recording that may start later.
pub fn stand_by() {
    TRACKS_CPU.store(true, Relaxed);
}

#[inline]
pub fn is_muted() -> bool {
    let muted = MUTED_THREAD.load(Relaxed);
    muted != 0 && muted == sys::thread_id()
}

/// The session, if it records tensors.
pub fn session(thread: &Entered) -> Option<&'static Session> {
    current::session(thread).filter(|session| session.pools.has_tensors())
}
