//! The top analysis.
