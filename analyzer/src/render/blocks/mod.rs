//! `blocks` as text, and as the fragmentation map.

mod flow;
mod map;
mod strip;
mod tables;

pub use map::map;
pub use tables::{list, text};
