//! Renders check.
