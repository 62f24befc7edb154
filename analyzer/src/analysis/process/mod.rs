//! The resident memory of a whole process, in parts that add up to what the kernel counts.
//!
//! A census says which pages were resident. The events say which blocks and mappings were live at
//! the same sequence id. Joining the two gives each resident byte to the innermost pool that holds it.

mod account;
mod book;
mod censuses;
mod changes;
mod estimate;
mod footprint;
pub mod heap;
mod history;
mod holders;
mod join;
mod ledger;
mod parts;
mod sheet;
mod tally;
#[cfg(test)]
mod tests;
mod top;

pub use account::Account;
pub use censuses::{PeakRss, has_census, peak_rss};
pub use footprint::{Footprint, run_peak};
pub use history::{Point, Stacked, history};
pub use holders::{Change, Holder, compare};
pub use parts::{Part, Parts};
pub use top::{Beside, ProcessRow, ProcessTop};

/// What `--pool` takes for this view.
pub const POOL: &str = "process";
