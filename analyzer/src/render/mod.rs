//! Turns the values of analyses into text, tables, pictures and exports.

pub mod blocks;
pub mod canvas;
pub mod chart;
pub mod check;
pub mod copy;
pub mod diff;
pub mod export;
pub mod replay;
pub mod report;
pub mod summary;
pub mod table;
pub mod text;
pub mod top;
pub mod trend;
pub mod why;
