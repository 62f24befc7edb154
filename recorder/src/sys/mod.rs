//! Safe wrappers for what the standard library does not offer, or not in a way that is fit for use
//! inside an allocator.

#![allow(unsafe_code)]

mod clock;
pub mod elf;
mod environment;
mod errno;
mod files;
mod futex;
mod limits;
mod loader;
mod mapping;
mod own_heap;
mod own_pages;
mod paths;
mod prefetch;
mod process;
pub mod program;
mod published;
mod random;
mod resident;
mod sandbox;
pub mod seccomp;
pub mod socket;
pub mod spawn;
pub mod thread;
mod ticker;

pub use clock::*;
pub use environment::*;
pub use errno::*;
pub use files::*;
pub use futex::*;
pub use limits::*;
pub use loader::*;
pub use mapping::Mapping;
pub use own_heap::{Kernel, OwnHeap, Region};
pub use own_pages::{map_directly, unmap_directly};
pub use paths::{executable, mapped_file};
pub use prefetch::*;
pub use process::*;
pub use published::Published;
pub use random::*;
pub use resident::*;
pub use sandbox::*;
pub use ticker::*;
