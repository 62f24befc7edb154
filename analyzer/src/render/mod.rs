//! Shows the values of analyses as text, tables, pictures and a page. Nothing here reads a trace.

pub mod blocks;
pub mod canvas;
pub mod chart;
pub mod check;
pub mod churn;
pub mod diff;
pub mod fit;
pub mod process;
pub mod replay;
pub mod report;
pub mod roles;
pub mod site_lines;
pub mod summary;
pub mod text;
pub mod top;
pub mod trend;
pub mod watch;
pub mod why;
