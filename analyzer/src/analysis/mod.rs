//! Questions about a trace, answered as plain values. Nothing here prints.

pub mod blocks;
pub mod casualty;
pub mod chart;
pub mod diff;
pub mod gpu;
pub mod interest;
pub mod library_errors;
pub mod moment;
pub mod outcome;
pub mod phases;
pub mod process;
pub mod reach;
pub mod roles;
pub mod sites;
pub mod state;
pub mod summary;
pub mod top;
pub mod unseen;
pub mod when;
