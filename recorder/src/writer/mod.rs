//! The writer: the part of the recorder that runs inside the recorded process.

pub mod current;
mod declarations;
mod files;
pub mod heap;
pub mod identity;
pub mod pools;
mod redact;
mod session;
pub mod spans;
pub mod training;

pub use files::Files;
pub use session::Session;
