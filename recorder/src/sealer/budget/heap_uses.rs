//! Drops the uses of the heap that mean nothing without the events around them.

use std::collections::HashSet;

use poolscope_schema::fact::HeapUse;
use poolscope_schema::{Fact, FactNote};

/// Keeps only those that still hold: the processors, the alignments, and each parameter's last setting.
pub fn thin(facts: &mut Vec<FactNote>) {
    let mut parameters = HashSet::new();
    facts.reverse();
    facts.retain(|note| match note.fact {
        Fact::HeapUse(HeapUse::Tune { parameter, .. }) => parameters.insert(parameter),
        Fact::HeapUse(HeapUse::Trim { .. } | HeapUse::ThreadEnd) => false,
        _ => true,
    });
    facts.reverse();
}
