//! The chart analysis.
