//! Renders summary.
