//! The poolscope analyzer. Data goes one way, a module for each step:
//! [`input`] → [`trace`] → [`scan`] → [`analysis`] and [`replay`] → [`render`]. [`cli`] calls them in
//! that order.

#![deny(unsafe_code)]

pub mod analysis;
pub mod cli;
mod error;
pub mod input;
pub mod render;
pub mod replay;
pub mod scan;
pub mod trace;
pub mod units;

pub use error::{Error, Result};
pub use poolscope_schema as schema;
