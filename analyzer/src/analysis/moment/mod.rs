//! The moment analysis.
