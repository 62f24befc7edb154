//! What programs call. Every call goes through one table of C functions, which is the preload
//! library's if that is in the process, so that all copies of the recorder write one trace.

mod event;
mod global;
mod pool;
#[cfg(feature = "sealer")]
mod recording;
mod spans;
pub(crate) mod table;

pub use event::Event;
pub use global::Recorded;
pub use pool::Pool;
#[cfg(feature = "sealer")]
pub use recording::{Recording, start};
pub use spans::{Span, error, label, mark, phase, step, thread_phase};

/// True if calls are being written to a trace.
pub fn is_recording() -> bool {
    (table::get().is_recording)() != 0
}
