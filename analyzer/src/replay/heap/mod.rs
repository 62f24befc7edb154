//! What other allocators and settings would have done with a heap's requests. Nothing is modelled:
//! the requests are made again, of the real allocator, in a child process.
//!
//! `script` boils the trace down to a file of operations. For each [`Conf`], `child` starts this
//! executable again as the `player`, which makes those calls and reports its resident memory.
//! [`HeapComparison`] adds what the process held outside its heap, and ranks the results.

// The player needs Linux. Elsewhere a replay is refused, and nothing decodes a script.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod child;
mod compare;
mod conf;
mod fidelity;
mod library;
mod op;
#[cfg(target_os = "linux")]
mod player;
mod protocol;
mod ranking;
mod recorded;
mod room;
mod schedule;
mod script;
mod search;
mod trial;

pub use child::play_if_asked;
pub use compare::{HeapComparison, HeapQuestion, Skipped, obstacle, work};
pub use conf::Conf;
pub use fidelity::HeapFidelity;
pub use search::Missing;
pub use trial::{HeapTrial, Point};
