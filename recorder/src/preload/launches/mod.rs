//! Follows a process into the programs that it starts: keeps the recording's variables in their
//! environment, and tells the sealer to expect their traces.

mod environment;
pub mod hooks;
mod inheritance;
mod launch;
mod scratch;

pub use inheritance::prepare;
