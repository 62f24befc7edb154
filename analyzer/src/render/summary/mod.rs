//! The summary as text: a page for one trace, and the table of runs for several.

mod page;
mod runs;
mod series;

pub use page::{page, unexplained_rss};
pub use runs::{outlier, runs_table, total};
