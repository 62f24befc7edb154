//! Filters, and parallel folds over the pieces of a trace.
