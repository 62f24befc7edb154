//! Draws conclusions from what `analysis` measured and `replay` tried: why memory ran out, whether
//! it leaks, whether a limit holds, and what a report shows. Nothing here prints.

pub mod check;
pub mod doubt;
pub mod fit;
pub mod idle;
pub mod report;
pub mod role_advice;
pub mod trend;
pub mod watch;
pub mod why;
