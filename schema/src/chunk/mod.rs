//! Column chunks: up to [`MAX_EVENTS`] events behind a summary, decodable without any other chunk.

mod addresses;
mod batch;
mod builder;
mod codec;
mod columns;
mod runs;
mod summary;
mod sweep;
mod varint;

pub use batch::{Batch, Curve};
pub use builder::BatchBuilder;
pub(crate) use codec::inflate;
pub use codec::{ChunkDecoder, ChunkEncoder};
pub use columns::Columns;
pub use runs::Runs;
pub use summary::{Peak, PoolSummary, SizeBucket, Summary, size_class};

/// The most events in one chunk, so that a shape's code fits 16 bits.
pub const MAX_EVENTS: usize = 1 << 16;
