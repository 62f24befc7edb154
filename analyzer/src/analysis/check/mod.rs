//! The check analysis.
