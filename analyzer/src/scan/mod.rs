//! Selects events, and visits them in parallel.

mod args;
mod filter;
mod fold;
mod progress;
mod stats;
#[cfg(test)]
pub(crate) mod testing;
mod windows;

pub use args::{FilterArgs, find_pool, find_pool_among, kind_name};
pub use filter::{Coverage, Filter, Interval};
pub use fold::{Scratch, fold_pieces, map_in_order, take_turns};
pub use progress::Progress;
pub use stats::{Selection, Stats, least};
