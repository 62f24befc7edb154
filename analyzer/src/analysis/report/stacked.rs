//! Live memory by call site, at instants spread over the trace.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::PoolId;
use serde::Serialize;

use super::owners::{Owners, Roster};
use crate::analysis::reach::Reach;
use crate::analysis::sites::Weights;
use crate::analysis::state::{PoolState, sum};
use crate::trace::Trace;

/// More bands than this cannot be told apart.
const MOST_SITES: usize = 7;
/// In a longer trace each instant decodes whole chunks, so it gets half as many.
const MANY_EVENTS: u64 = 100_000;
/// An instant costs in proportion to its live blocks. For each this many, a later one is skipped.
const BLOCKS_PER_INSTANT: usize = 100_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Stacked {
    /// For each instant, the event just before it.
    pub seq: Vec<u64>,
    pub time_us: Vec<Option<u64>>,
    /// Each site's name and its bytes at each instant, from the bottom up. The last may sum the others.
    pub sites: Vec<(String, Vec<u64>)>,
    /// As [`Weights::is_estimated`].
    pub estimated: bool,
}

pub(super) struct Stacker<'a> {
    trace: &'a Trace,
    /// The pool's reach.
    seqs: Range<u64>,
    roster: Roster<'a>,
    stacked: Stacked,
    /// For each instant: the bytes by site number, and the bytes of no known site.
    instants: Vec<(HashMap<usize, u64>, u64)>,
    to_skip: usize,
}

impl<'a> Stacker<'a> {
    pub fn new(trace: &'a Trace, pool: PoolId, owners: &'a Owners) -> Stacker<'a> {
        let (stacked, instants, to_skip) = Default::default();
        Stacker {
            trace,
            seqs: Reach::of(trace, pool).seqs,
            roster: owners.roster(),
            stacked,
            instants,
            to_skip,
        }
    }

    /// At most `most` ids, evenly spread over the pool's events that were kept. None without stacks.
    pub fn instants(&self, most: u64) -> impl Iterator<Item = u64> + use<> {
        let first = self.seqs.start.max(self.trace.detail_begins().unwrap_or(0));
        let events = self.seqs.end.saturating_sub(first);
        let most = if events > MANY_EVENTS { most / 2 } else { most };
        let count = if self.trace.meta().stacks.is_empty() { 0 } else { most.min(events) };
        let offset = move |index| u128::from(events) * u128::from(index) / u128::from(count);
        (0..count).map(move |index| first + offset(index) as u64 + 1)
    }

    /// True if the next instant should be passed over.
    pub fn skips(&mut self) -> bool {
        let skips = self.to_skip > 0;
        self.to_skip -= usize::from(skips);
        skips
    }

    pub fn add(&mut self, state: &PoolState) {
        let seq = state.seq.min(self.seqs.end).saturating_sub(1);
        if self.stacked.seq.last() == Some(&seq) || Some(state.seq) < self.trace.detail_begins() {
            return;
        }
        let weights = Weights::live(self.trace, state);
        let (mut by_site, mut unknown) = (HashMap::default(), state.unlisted_bytes);
        for (stack, weight) in weights.largest_first() {
            let bytes = match stack {
                Some(stack) => by_site.entry(self.roster.number(stack)).or_default(),
                None => &mut unknown,
            };
            *bytes = sum([*bytes, weight.bytes()]);
        }
        self.stacked.seq.push(seq);
        self.stacked.time_us.push(self.trace.time_of(seq));
        self.stacked.estimated |= weights.is_estimated();
        self.instants.push((by_site, unknown));
        self.to_skip = state.blocks.len() / BLOCKS_PER_INSTANT;
    }

    /// `None` if there is no change to show, or no site.
    pub fn finish(mut self) -> Option<Stacked> {
        if self.instants.len() < 2 || self.roster.names.is_empty() {
            return None;
        }
        let instants = &self.instants;
        let bytes =
            |site: usize| instants.iter().map(move |at| at.0.get(&site).copied().unwrap_or(0));
        let mut sites: Vec<usize> = (0..self.roster.names.len()).collect();
        sites.sort_by_cached_key(|&site| Reverse(bytes(site).max()));
        sites.truncate(MOST_SITES);
        // The steadiest go to the bottom, so that they do not ride on the others' swings.
        sites.sort_by_cached_key(|&site| Reverse(sum(bytes(site))));
        let others = instants.iter().map(|(by_site, unknown)| {
            let others = by_site.iter().filter(|(site, _)| !sites.contains(site));
            sum(others.map(|(_, &bytes)| bytes).chain([*unknown]))
        });
        let others: Vec<u64> = others.collect();
        let named =
            sites.iter().map(|&site| (self.roster.names[site].clone(), bytes(site).collect()));
        self.stacked.sites = named.collect();
        if others.iter().any(|&bytes| bytes > 0) {
            self.stacked.sites.push(("other and unknown sites".to_owned(), others));
        }
        Some(self.stacked)
    }
}
