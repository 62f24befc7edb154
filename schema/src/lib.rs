//! What the bytes of a poolscope trace mean. `docs/format.md` is the authority; this crate
//! encodes and decodes, and leaves files, locks and threads to its callers.
//!
//! A trace is a series of [`record`]s. Events travel in column [`chunk`]s, which decode into a
//! [`Batch`]; everything else is a [`Note`] or a [`Fact`]. A running process writes to a [`spool`]
//! first.
//!
//! An importer writes a trace with a [`TraceWriter`]. To read one, the `poolscope` crate is easier
//! than the loop below, and also gets past damage.
//!
//! ```
//! use poolscope_schema::chunk::ChunkDecoder;
//! use poolscope_schema::record::{FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
//! use poolscope_schema::{Body, Columns, Event, Kind, Note, Shape, TraceWriter, note::Pool};
//!
//! let pool = Pool { name: "arena".to_owned(), has_request_sizes: true, ..Pool::default() };
//! let shape = Shape::new(pool.id, Kind::Allocate, 4096);
//! let event = Event { shape, totals: pool.opening.after(&shape), ..Event::default() };
//!
//! let mut writer = TraceWriter::new(Vec::new());
//! writer.note(&Note::at(0, Body::Pool(Box::new(pool))))?;
//! writer.event(&event)?;
//! let trace = writer.finish()?;
//!
//! let (mut rest, mut events) = (&trace[FILE_HEADER_BYTES..], Vec::new());
//! while !rest.is_empty() {
//!     let header = Header::parse(rest)?;
//!     let (payload, after) = rest[RECORD_HEADER_BYTES..].split_at(header.payload_bytes);
//!     header.verify(payload)?;
//!     if header.kind == RecordKind::CHUNK {
//!         events.extend(ChunkDecoder::default().decode(payload, Columns::ALL)?.events());
//!     }
//!     rest = after;
//! }
//! assert_eq!(events, [event]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
// Without chunks nothing is decoded.
#![cfg_attr(not(feature = "chunks"), allow(dead_code))]

mod entries;
mod error;
mod event;
pub mod fact;
pub mod note;
pub mod record;
pub mod spool;
mod wire;

pub use entries::Entries;
pub use error::Error;
pub use event::{Event, Flags, Kind, PoolId, Shape, StackId, Totals};
pub use fact::{Fact, FactNote};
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
pub use writer::{NoteEncoder, TraceWriter, decode_entries, decode_notes};
