//! Records what a program does to its heap besides allocating and freeing: `malloc_trim`, `mallopt`,
//! the alignments that it asks for, and the ends of its threads. A replay needs them all.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Fact;
use poolscope_schema::fact::HeapUse;

use crate::sys::thread::{self, Entered};
use crate::writer::{PerTrace, Session, current};

/// The alignments that the trace has been told of. Each is a power of two, and so a bit.
static ALIGNMENTS: PerTrace<AtomicU64> = PerTrace::new();

pub fn record(used: HeapUse) {
    if let Some(thread) = Entered::new()
        && let Some(session) = current::session(&thread)
        && session.heap_mode().is_exact()
    {
        session.fact(Some(&thread), Fact::HeapUse(used));
    }
}

/// Call this for each request with an alignment, which must be a power of two.
#[inline(never)]
pub fn aligned(session: &Session, bytes: u64) {
    let known = ALIGNMENTS.of(session);
    if known.load(Relaxed) & bytes == 0 && known.fetch_or(bytes, Relaxed) & bytes == 0 {
        session.fact(None, Fact::HeapUse(HeapUse::Alignment { bytes }));
    }
}

/// From now on, each thread that has written to a trace says when it ends.
pub fn follow_threads() {
    extern "C" fn ending(_: *mut c_void) {
        if current::open_session().is_some() {
            record(HeapUse::ThreadEnd);
        }
    }
    thread::set_exit_handler(ending);
}
