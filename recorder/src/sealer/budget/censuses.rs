//! Makes the censuses of a trace's old part fit their room. The highest is always kept.

use std::collections::HashSet;
use std::io;

use poolscope_schema::{Fact, FactNote};

use super::thin::encode_facts;

/// A reader unpacks a whole record for one census, so each holds only this many facts.
const FACTS_PER_RECORD: usize = 16;

/// Where a census stands, which its pages share.
type Place = (u64, Option<u64>);

fn place(note: &FactNote) -> Place {
    (note.seq, note.time_us)
}

fn rss_bytes(note: &FactNote) -> Option<u64> {
    if let Fact::Census(census) = &note.fact { Some(census.rss_bytes) } else { None }
}

/// The sequence id of the highest census, at which the live blocks are worth keeping.
pub fn highest(facts: &[FactNote]) -> Option<u64> {
    facts.iter().filter_map(|note| Some((rss_bytes(note)?, note.seq))).max().map(|own| own.1)
}

/// Takes the censuses and the high-water marks out of `facts`, and returns those that fit as records.
pub fn fitted(facts: &mut Vec<FactNote>, room_bytes: u64) -> io::Result<Vec<u8>> {
    let is_ours = |note: &mut FactNote| {
        matches!(note.fact, Fact::Census(_) | Fact::Pages(_) | Fact::HighWater(_))
    };
    let mut ours: Vec<FactNote> = facts.extract_if(.., is_ours).collect();
    let mark = |note: &FactNote| {
        if let Fact::HighWater(mark) = &note.fact { Some(mark.bytes) } else { None }
    };
    // Only the highest marks say anything, and the first of those says when.
    let peak_bytes = ours.iter().filter_map(mark).max().unwrap_or(0);
    ours.retain(|note| mark(note).is_none_or(|bytes| bytes >= peak_bytes - peak_bytes / 100));
    loop {
        let records = ours
            .chunks(FACTS_PER_RECORD)
            .map(encode_facts)
            .collect::<io::Result<Vec<_>>>()?
            .concat();
        if records.len() as u64 <= room_bytes || !halve(&mut ours) {
            return Ok(records);
        }
    }
}

/// Cuts the censuses' time into at most half as many stretches as there are censuses, and keeps the
/// highest of each. False if only one is left.
fn halve(facts: &mut Vec<FactNote>) -> bool {
    let mut censuses: Vec<(u64, Place)> =
        facts.iter().filter_map(|note| Some((rss_bytes(note)?, place(note)))).collect();
    let time = |census: &(u64, Place)| census.1.1.unwrap_or(0);
    let count = censuses.len() as u64;
    let stretch_us = censuses.iter().map(time).max().unwrap_or(0) / (count / 2).max(1) + 1;
    censuses.sort_unstable_by_key(|census| (time(census) / stretch_us, std::cmp::Reverse(*census)));
    censuses.dedup_by_key(|census| time(census) / stretch_us);
    let kept: HashSet<Place> = censuses.into_iter().map(|census| census.1).collect();
    facts.retain(|note| matches!(note.fact, Fact::HighWater(_)) || kept.contains(&place(note)));
    count > 1
}
