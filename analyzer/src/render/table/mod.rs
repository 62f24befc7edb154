//! Renders table.
