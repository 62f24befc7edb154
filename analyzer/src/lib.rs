//! Reads poolscope's traces, and everything that it imports: PyTorch memory snapshots, profiler
//! traces, event tables and series. This is the library behind the `poolscope` command.
//!
//! A [`Reader`] gives any of them as the events and notes of the [`schema`]:
//!
//! ```
//! use poolscope::Reader;
//! use poolscope::schema::Kind;
//!
//! let table = "\
//! Allocator_Instance,Is_Allocate,Seq_ID,Req_Size,Cur_Alloc,Cur_Rsrv
//! arena,Allocate,0,4096,4096,65536
//! arena,Allocate,1,512,4608,65536
//! arena,Free,2,4096,512,65536
//! ";
//! let reader = Reader::from_stream("events.csv", table.as_bytes())?; // or Reader::open(path)
//!
//! let pool = &reader.pools()[0];
//! let peak = reader.summary(pool.id).map(|summary| summary.peak_allocated.bytes);
//! assert_eq!((pool.name.as_str(), peak), ("arena", Some(4608)));
//!
//! let mut requests = Vec::new();
//! reader.for_each_event(.., |event| {
//!     if event.shape.kind == Kind::Allocate {
//!         requests.push(event.shape.size_bytes);
//!     }
//! })?;
//! assert_eq!(requests, [4096, 512]);
//! assert!(reader.damage().is_empty());
//! # Ok::<(), poolscope::Error>(())
//! ```
//!
//! What is documented here is the whole API. The analyses keep their promise through the commands
//! and their `--json`. To write traces, see `poolscope-recorder`.

#![deny(unsafe_code)]

// Data goes one way: input → trace → scan → analysis → replay → diagnose → render and export. `cli`
// calls them in that order. They are public for the executable, the tests and the fuzzers, and
// change without notice.
#[doc(hidden)]
pub mod analysis;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod diagnose;
#[doc(hidden)]
pub mod export;
#[doc(hidden)]
pub mod input;
#[doc(hidden)]
pub mod render;
#[doc(hidden)]
pub mod replay;
#[doc(hidden)]
pub mod scan;
#[doc(hidden)]
pub mod trace;
#[doc(hidden)]
pub mod units;

mod error;
mod limits;
mod pytorch_settings;
mod reader;

pub use error::{Error, Result};
pub use poolscope_schema as schema;
pub use reader::Reader;
#[doc(inline)]
pub use trace::Damage;
