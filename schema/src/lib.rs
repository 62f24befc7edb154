//! What the bytes of a poolscope trace mean. `docs/format.md` is the authority; this crate
//! encodes and decodes, and leaves files, locks and threads to its callers.
//!
//! A trace is a series of [`record`]s. Events travel in column [`chunk`]s, which decode into a
//! [`Batch`]; everything else is a [`Note`]. A running process writes to a [`spool`] first.

#![forbid(unsafe_code)]
// Without chunks nothing is decoded.
#![cfg_attr(not(feature = "chunks"), allow(dead_code))]

mod error;
mod event;
pub mod note;
pub mod record;
pub mod spool;
mod wire;

pub use error::Error;
pub use event::{Event, Flags, Kind, PoolId, Shape, StackId, Totals};
pub use note::{Body, Note};

#[cfg(feature = "chunks")]
pub mod chunk;
#[cfg(feature = "chunks")]
pub mod live;
#[cfg(feature = "chunks")]
mod writer;

#[cfg(feature = "chunks")]
pub use chunk::{Batch, Columns, Summary};
#[cfg(feature = "chunks")]
pub use writer::{NoteEncoder, TraceWriter, decode_notes};
