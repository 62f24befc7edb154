//! Renders export.
