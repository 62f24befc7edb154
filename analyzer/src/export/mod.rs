//! Streams a trace's events into a file: a table, a copy of the trace, or another tool's format.

pub mod copy;
pub mod folded;
pub mod parquet;
pub mod perfetto;
pub mod pprof;
mod profile;
pub mod table;

pub use profile::{Extent, Profile};

/// The other tools' integers are signed.
fn signed(value: u64) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}
