//! What other allocator settings would have done with a trace's requests.

pub mod caching;
pub mod policy;
