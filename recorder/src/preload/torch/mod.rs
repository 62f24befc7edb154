//! Records PyTorch's tensors, and the steps and phases of its training loops.

mod c10;
mod details;
pub mod devices;
pub mod hooks;
pub mod modules;
pub mod pinned;
pub mod switches;
pub mod trace_state;
pub mod tracker;
pub mod training;
mod trampoline;
