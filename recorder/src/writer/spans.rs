//! Writes phases and steps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Body;

use super::session::Session;
use crate::sys::Published;
use crate::sys::thread::Entered;

/// Set by a layer that adds spans of its own making, which must nest with the program's.
pub static AUTOMATIC_SPANS: Published<AutomaticSpans> = Published::empty();

pub struct AutomaticSpans {
    /// Called before the program opens a process-wide span.
    pub make_way: fn(&SpanWriter, name: &str, is_step: bool),
    /// Ends such a span, after any automatic ones that began inside it.
    pub end_around: fn(&SpanWriter, id: u64),
}

pub struct SpanWriter<'a> {
    pub session: &'a Session,
    pub thread: &'a Entered,
}

impl SpanWriter<'_> {
    /// Returns the new span's id. Ids rise.
    pub fn open(&self, name: &str, step: Option<u64>, thread_only: bool) -> u64 {
        // Ids go on across traces, so that the end of an inherited span ends no other.
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let id = LAST_ID.fetch_add(1, Relaxed) + 1;
        if step.is_some() {
            self.session.schedule.note_step();
        }
        let body = Body::SpanBegin { id, name: name.to_owned(), step, thread_only };
        self.session.note(Some(self.thread), body);
        id
    }

    pub fn close(&self, id: u64) {
        self.session.note(Some(self.thread), Body::SpanEnd { id });
    }
}

/// This bit is set in the program's handle on a span of one thread.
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
        let writer = SpanWriter { session: self, thread };
        if thread_only {
            return writer.open(name, step, true) | THREAD_ONLY;
        }
        if let Some(automatic) = AUTOMATIC_SPANS.get() {
            (automatic.make_way)(&writer, name, step.is_some());
        }
        writer.open(name, step, false)
    }

    pub fn end_span(&self, thread: &Entered, handle: u64) {
        let writer = SpanWriter { session: self, thread };
        match AUTOMATIC_SPANS.get().filter(|_| handle & THREAD_ONLY == 0) {
            Some(automatic) => (automatic.end_around)(&writer, handle),
            None => writer.close(id_of(handle)),
        }
    }
}
