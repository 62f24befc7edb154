//! Why a process was not entered.

use std::io;

pub const RECORD_INSTEAD: &str = "Start it under `poolscope record` to get call sites";

/// Why a process was not entered, and what would permit it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// A sentence without its capital and its stop.
    pub reason: String,
    /// A sentence without its stop.
    pub remedy: String,
}

impl Refusal {
    pub(super) fn new(reason: impl Into<String>, remedy: impl Into<String>) -> Refusal {
        Refusal { reason: reason.into().replace('\n', " "), remedy: remedy.into() }
    }

    /// The form that a trace keeps.
    pub(super) fn to_lines(&self) -> String {
        format!("{}\n{}", self.reason, self.remedy)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Refusal {
        Refusal::new(
            format!("the attempt failed: {error}"),
            "Try again, or start it under `poolscope record`",
        )
    }
}
