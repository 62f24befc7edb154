//! Events and samples as TSV or CSV.

mod columns;
mod events;
mod samples;
mod usual;

pub use columns::Column;
pub use events::{EventTable, Separator};
pub use samples::samples_table;
