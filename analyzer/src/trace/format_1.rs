//! Format 1 has no facts. It says the same things through certain remarks and names of phases.

use poolscope_schema::Fact;
use poolscope_schema::note::{LOST_HISTORY, LOST_IN_USE};

/// The phase that the recorder opened when PyTorch was imported.
const PYTORCH_PHASE: &str = "setup";

pub fn implied_facts<'a>(
    remarks: &[String],
    mut phases: impl Iterator<Item = &'a str>,
) -> Vec<Fact> {
    let was_thinned = remarks.iter().any(|text| [LOST_HISTORY, LOST_IN_USE].contains(&&**text));
    let has_pytorch = phases.any(|name| name == PYTORCH_PHASE);
    let facts = [(was_thinned, Fact::HistoryThinned), (has_pytorch, Fact::ImportedPytorch)];
    facts.into_iter().filter_map(|(holds, fact)| holds.then_some(fact)).collect()
}
