//! `--skip` and `--focus`, which every command that names call sites takes.

use crate::analysis::sites::{Pattern, Patterns};
use crate::trace::Trace;

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "patterns")]
pub struct PatternFlags {
    /// Pass over frames whose function, file or library matches this regular expression (repeatable)
    #[arg(long, value_name = "PATTERN", help_heading = "Call sites")]
    skip: Vec<Pattern>,
    /// Name each stack by its innermost frame that matches, and leave out the others (repeatable)
    #[arg(long, value_name = "PATTERN", help_heading = "Call sites")]
    focus: Vec<Pattern>,
}

impl PatternFlags {
    /// Call it before any analysis of `trace`.
    pub fn apply_to(&self, trace: &Trace) {
        Patterns { skip: self.skip.clone(), focus: self.focus.clone() }.apply_to(trace);
    }
}
