//! The trend analysis.
