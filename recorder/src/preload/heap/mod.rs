//! Records the heap: malloc and its family, and other allocators' own ways into the same heap.

pub mod allocator;
mod arenas;
#[cfg(target_arch = "x86_64")]
mod binding;
mod bootstrap;
#[cfg(target_arch = "x86_64")]
mod bulk;
#[cfg(target_arch = "x86_64")]
mod extensions;
mod glibc;
mod in_lane;
#[cfg(target_arch = "x86_64")]
pub mod late;
mod malloc;
#[cfg(target_arch = "x86_64")]
mod prefixed;
mod record;
mod sampled;
pub mod setup;
pub mod tensors;
mod uses;
