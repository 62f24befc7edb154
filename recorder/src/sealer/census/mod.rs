//! Takes a census: finds the resident pages of a process from outside it. All that it needs is the
//! pid, so it also serves for a process that has no recorder inside.

mod count;
mod layout;
mod module_files;
mod pagemap;
mod runs;

pub use count::{Count, Counted};
pub use module_files::ModuleFiles;
