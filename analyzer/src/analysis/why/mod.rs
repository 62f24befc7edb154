//! The why analysis.
