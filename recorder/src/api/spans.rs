//! Marks, phases, steps, labels and errors: what the program says about itself.

use std::cell::Cell;

use super::table::{self, Text, note_kind};

fn note(kind: u32, first: &str, second: &str, number: u64) -> u64 {
    (table::get().note)(kind, Text::new(first), Text::new(second), number)
}

/// Names this instant.
pub fn mark(name: &str) {
    note(note_kind::MARK, name, "", 0);
}

/// Opens a phase of the whole process. Phases nest.
pub fn phase(name: &str) -> Span {
    Span::open(note_kind::PHASE, name, 0)
}

/// Opens a phase of the calling thread alone.
pub fn thread_phase(name: &str) -> Span {
    Span::open(note_kind::THREAD_PHASE, name, 0)
}

/// Opens a numbered step, such as one round of a training loop.
pub fn step(number: u64) -> Span {
    Span::open(note_kind::STEP, "", number)
}

/// Describes the run, as `poolscope record --label` does.
pub fn label(key: &str, value: &str) {
    note(note_kind::LABEL, key, value, 0);
}

/// Says why the program is failing. The phase that is open becomes the failed phase.
pub fn error(type_name: &str, message: &str) {
    note(note_kind::ERROR, type_name, message, 0);
}

/// An open phase or step, which ends when this is dropped. If a panic ends it, that is recorded as
/// the error `panic`.
#[derive(Debug)]
#[must_use = "the span ends when this is dropped"]
pub struct Span(u64);

thread_local! {
    /// An inner span has reported the panic that is unwinding this thread.
    static PANIC_REPORTED: Cell<bool> = const { Cell::new(false) };
}

impl Span {
    fn open(kind: u32, name: &str, number: u64) -> Span {
        PANIC_REPORTED.set(std::thread::panicking());
        Span(note(kind, name, "", number))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let panicking = std::thread::panicking();
        if !PANIC_REPORTED.replace(panicking) && panicking {
            error("panic", "");
        }
        note(note_kind::END, "", "", self.0);
    }
}
