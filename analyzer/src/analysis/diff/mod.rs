//! The diff analysis.
