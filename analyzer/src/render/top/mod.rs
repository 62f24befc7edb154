//! Renders top.
