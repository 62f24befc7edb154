//! The state analysis.
