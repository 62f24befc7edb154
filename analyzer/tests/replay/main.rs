//! `replay` and `why`, on histories that are made with the allocator's model.

mod allocator_logs;
mod failures;
mod histories;
mod job;
mod kills;
