//! The sites analysis.
