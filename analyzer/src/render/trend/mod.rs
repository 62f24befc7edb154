//! Renders trend.
