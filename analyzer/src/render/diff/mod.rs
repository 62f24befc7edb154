//! Renders diff.
