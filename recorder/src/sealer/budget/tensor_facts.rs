//! Makes what a trace says of tensors and modules fit its room.

use std::io;

use poolscope_schema::fact::Role;
use poolscope_schema::{Fact, FactNote};

use super::thin::encode_facts;

/// What goes first has the lowest rank. The lists of one step are of little use without its events.
fn rank(note: &FactNote) -> Option<u8> {
    match &note.fact {
        Fact::Tensors(list) if matches!(list.role, Role::Activations | Role::Gradients) => Some(0),
        Fact::StackModule { .. } => Some(1),
        Fact::Tensors(_) => Some(2),
        _ => None,
    }
}

/// While these facts take more than `room_bytes`, drops the older half of the lowest rank.
pub fn thin(facts: &mut Vec<FactNote>, room_bytes: u64) -> io::Result<()> {
    let mut own: Vec<FactNote> = facts.extract_if(.., |note| rank(note).is_some()).collect();
    while !own.is_empty() && encode_facts(&own)?.len() as u64 > room_bytes {
        let lowest = own.iter().map(rank).min().flatten();
        let half = own.iter().filter(|note| rank(note) == lowest).count().div_ceil(2);
        own.extract_if(.., |note| rank(note) == lowest).take(half).for_each(drop);
    }
    facts.append(&mut own);
    Ok(())
}
