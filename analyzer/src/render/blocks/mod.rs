//! Renders blocks.
