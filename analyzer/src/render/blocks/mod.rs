//! `blocks` as text, and as the fragmentation map.

mod flow;
mod heap;
mod map;
mod strip;
mod tables;

pub use heap::heap_map;
pub use map::map;
pub use tables::{list, text};
