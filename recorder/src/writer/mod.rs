//! The writer: the part of the recorder that runs inside the recorded process.

pub mod attached;
pub mod current;
mod declarations;
mod files;
pub mod heap;
pub mod heap_state;
pub mod identity;
pub mod lane;
pub mod last_look;
pub mod light;
pub mod mappings;
mod output;
mod per_trace;
pub mod pools;
pub mod proxy;
mod rank;
mod redact;
pub mod samples;
mod sealer_watch;
mod session;
pub mod spans;

pub use files::{Files, trace_stem};
pub use per_trace::PerTrace;
pub use session::Session;
