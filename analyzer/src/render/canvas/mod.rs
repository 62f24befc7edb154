//! Renders canvas.
