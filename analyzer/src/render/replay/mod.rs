//! Renders replay.
