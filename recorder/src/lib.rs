//! Writes poolscope traces. There are three ways in, and one writer behind them:
//!
//! - [`Pool`], for people who write allocators, with [`mark`], [`phase`] and [`step`];
//! - [`Recorded`], a wrapper for the global allocator;
//! - the preload library, which `poolscope record` puts under an unmodified program.
//!
//! Calls do nothing until a recording is on: by [`start`], by `POOLSCOPE_DIR` in the environment,
//! or by running under `poolscope record`. An event is safe from `SIGKILL` once its call returns.
//!
//! ```
//! use poolscope_recorder::{Options, Pool, phase};
//!
//! # let directory = tempfile::tempdir()?;
//! let recording = poolscope_recorder::start(Options::new(directory.path()))?;
//! let pool = Pool::new("arena");
//! {
//!     let _loading = phase("load");
//!     pool.allocate(0x1000, 4096);
//!     pool.free(0x1000, 4096);
//! }
//! let trace = recording.stop().expect("this recording has a trace of its own");
//! assert!(trace.exists());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Recording needs Linux. Elsewhere this crate is empty.

#![cfg(target_os = "linux")]
#![deny(unsafe_code)]
// Each build uses a part of the crate, so only one with all features can tell what is unused.
#![cfg_attr(
    not(all(feature = "sealer", feature = "preload", feature = "embed-preload")),
    allow(dead_code, unused_imports)
)]

mod api;
#[cfg(all(feature = "sealer", feature = "embed-preload"))]
pub mod launch;
mod options;
#[cfg(feature = "preload")]
mod preload;
#[cfg(feature = "sealer")]
mod sealer;
mod spool;
mod stacks;
mod sys;
mod writer;

pub use api::{
    Event, Pool, Recorded, Span, error, is_recording, label, mark, phase, step, thread_phase,
};
#[cfg(feature = "sealer")]
pub use api::{Recording, start};
pub use options::{HeapMode, Options, Pools, Stacks};
pub use poolscope_schema::Kind;
