//! The summary analysis.
