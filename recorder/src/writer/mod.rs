//! The writer: the part of the recorder that runs inside the recorded process.

pub mod current;
mod files;
pub mod heap;
pub mod identity;
pub mod pools;
mod redact;
mod session;

pub use files::Files;
pub use session::Session;
