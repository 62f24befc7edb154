//! Traces in other tools' formats.

pub mod folded;
pub mod parquet;
pub mod perfetto;
pub mod pprof;
mod profile;

pub use profile::{Extent, Profile};

/// The other tools' integers are signed.
fn signed(value: u64) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}
