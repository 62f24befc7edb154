//! Renders chart.
