//! Writes phases and steps: the program's own, and those of its training loop.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Body;

use super::Session;
use super::training::{Signal, Spans};
use crate::sys;
use crate::sys::thread::Entered;

struct Writer<'a>(&'a Session, &'a Entered);

impl Writer<'_> {
    fn open(&self, name: &str, step: Option<u64>, thread_only: bool) -> u64 {
        // Ids go on across traces, so that the end of an inherited span ends no other.
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let id = LAST_ID.fetch_add(1, Relaxed) + 1;
        self.0.note(Some(self.1), Body::SpanBegin { id, name: name.to_owned(), step, thread_only });
        id
    }
}

impl Spans for Writer<'_> {
    fn begin(&self, name: &str, step: Option<u64>) -> u64 {
        self.open(name, step, false)
    }

    fn end(&self, id: u64) {
        self.0.note(Some(self.1), Body::SpanEnd { id });
    }
}

/// Marks the id of a thread's span, as the program holds it.
const THREAD_ONLY: u64 = 1 << 63;

/// The id that the trace has for a span that the program holds.
pub fn id_of(handle: u64) -> u64 {
    handle & !THREAD_ONLY
}

impl Session {
    /// Returns the program's handle on the span.
    pub fn begin_span(
        &self,
        thread: &Entered,
        name: &str,
        step: Option<u64>,
        thread_only: bool,
    ) -> u64 {
        let writer = Writer(self, thread);
        if thread_only {
            return writer.open(name, step, true) | THREAD_ONLY;
        }
        self.training.before_own_span(name, step.is_some(), &writer);
        writer.begin(name, step)
    }

    pub fn end_span(&self, thread: &Entered, handle: u64) {
        match handle & THREAD_ONLY {
            0 => self.training.end_own_span(handle, &Writer(self, thread)),
            _ => Writer(self, thread).end(id_of(handle)),
        }
    }

    #[cold]
    pub fn train(&self, thread: &Entered, signal: Signal) {
        sys::unnoticed(|| self.training.signal(signal, &Writer(self, thread)));
    }
}
