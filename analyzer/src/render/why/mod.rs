//! Renders why.
