//! Sizes and durations, as people type and read them.
