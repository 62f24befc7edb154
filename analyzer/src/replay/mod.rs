//! Runs a trace's requests through a model of an allocator.
