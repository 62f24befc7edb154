//! Renders text.
