//! The blocks analysis.
