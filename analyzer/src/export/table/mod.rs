//! Events and samples as TSV or CSV.

mod cells;
mod columns;
mod events;
mod samples;

pub use columns::Column;
pub use events::{EventTable, Separator};
pub use samples::samples_table;
