//! Call sites: who asked for memory.
//!
//! [`Weights`] sums blocks by stack, [`Stacks`] turns stack ids into source frames, and
//! [`Group`] joins the two, grouping stacks by the user's own line.

mod calibration;
mod calls;
mod debug_files;
mod debuginfod;
mod demangle;
mod frame;
mod frame_table;
mod history;
mod parts;
mod patterns;
mod perf_map;
mod rank;
mod site;
mod stacks;
mod symbols;
#[cfg(test)]
mod tests;
mod weights;
mod wrappers;

pub use calls::{Calls, LifetimeBin, Sort, StackCalls};
pub use frame::Frame;
pub use history::{Ages, Amount, SiteHistory, StackHistories};
pub use patterns::{Pattern, Patterns};
pub use site::{Group, Site};
pub use stacks::{Grouping, Splits, Stacks};
pub use symbols::{Embedding, embed_symbols};
pub use weights::{Weight, Weights};
pub use wrappers::Wrappers;
