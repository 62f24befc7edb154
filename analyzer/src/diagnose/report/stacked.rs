//! Live memory by call site, at instants spread over the trace.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::PoolId;
use serde::Serialize;

use super::owners::{Owners, Roster};
use crate::analysis::reach::Reach;
use crate::analysis::sites::{StackHistories, Weights};
use crate::analysis::state::bounded::BoundedState;
use crate::analysis::state::{PoolState, States, site_history, sum, totals_before};
use crate::trace::{At, Trace};

/// More bands than this cannot be told apart.
const MOST_SITES: usize = 7;
const STRETCH_INSTANTS: u64 = 200;
/// In a longer trace each instant decodes whole chunks, so it gets half as many.
const MANY_EVENTS: u64 = 100_000;
/// An instant costs in proportion to its live blocks. Once this many are live, the later instants
/// are found together, in one pass that follows only the blocks with a stack.
const MANY_BLOCKS: usize = 50_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Stacked {
    /// For each instant, the event just before it.
    pub seq: Vec<u64>,
    pub time_us: Vec<Option<u64>>,
    /// Each site's name and its bytes at each instant, from the bottom up.
    pub sites: Vec<(String, Vec<u64>)>,
    /// The bytes of all other sites and of unknown ones, unless there never are any.
    pub other_bytes: Option<Vec<u64>>,
    /// As [`Weights::is_estimated`].
    pub estimated: bool,
}

impl Stacked {
    /// For a stretch that the reader has zoomed in on.
    pub fn of_stretch(trace: &Trace, pool: PoolId, seqs: Range<u64>) -> Option<Stacked> {
        let (owners, mut states) = (Owners::of(trace), States::new(trace, pool));
        let mut stacker = Stacker::new(trace, pool, &owners);
        // The blocks of the first instant may be too many to list, so the walk begins before it.
        stacker.visit(&mut states, stacker.first_seq());
        stacker.seqs = stacker.seqs.start.max(seqs.start)..stacker.seqs.end.min(seqs.end);
        stacker.instants(STRETCH_INSTANTS).for_each(|seq| stacker.visit(&mut states, seq));
        stacker.finish()
    }

    /// Adds an instant at the end, with the same sites.
    pub(super) fn extend(&mut self, trace: &Trace, state: &PoolState, owners: &Owners) {
        let mut roster = owners.roster();
        let (by_site, unknown) = by_site(&Weights::live(trace, state), state, &mut roster);
        let mut by_name: HashMap<_, _> =
            by_site.into_iter().map(|(site, bytes)| (&roster.names[site], bytes)).collect();
        for (name, bytes) in &mut self.sites {
            bytes.push(by_name.remove(name).unwrap_or(0));
        }
        let others = self.other_bytes.get_or_insert_with(|| vec![0; self.seq.len()]);
        others.push(sum(by_name.into_values().chain([unknown])));
        self.seq.push(state.seq.saturating_sub(1));
        self.time_us.push(trace.time_of(state.seq.saturating_sub(1)));
    }
}

/// The bytes by site number, and the bytes of no known site.
type Instant = (HashMap<usize, u64>, u64);

fn by_site(weights: &Weights, state: &PoolState, roster: &mut Roster) -> Instant {
    let (mut by_site, mut unknown) = (HashMap::default(), state.unlisted_bytes);
    for (stack, weight) in weights.largest_first() {
        let bytes = match stack {
            Some(stack) => by_site.entry(roster.number(stack)).or_default(),
            None => &mut unknown,
        };
        *bytes = sum([*bytes, weight.bytes()]);
    }
    (by_site, unknown)
}

pub(super) struct Stacker<'a> {
    trace: &'a Trace,
    pool: PoolId,
    /// The pool's reach.
    seqs: Range<u64>,
    /// The instants of the site history.
    kept: Vec<At>,
    roster: Roster<'a>,
    stacked: Stacked,
    instants: Vec<Instant>,
    /// The id that follows the last of `instants`.
    last_seq: Option<u64>,
    /// The later instants, which wait for [`Stacker::add_crowded`].
    crowded: Option<Vec<u64>>,
}

impl<'a> Stacker<'a> {
    pub fn new(trace: &'a Trace, pool: PoolId, owners: &'a Owners) -> Stacker<'a> {
        let (stacked, instants, last_seq, crowded) = Default::default();
        Stacker {
            trace,
            pool,
            seqs: Reach::of(trace, pool).seqs,
            kept: site_history(trace, pool).map(|(at, _)| *at).collect(),
            roster: owners.roster(),
            stacked,
            instants,
            last_seq,
            crowded,
        }
    }

    /// The first of the pool's events that was kept.
    fn first_seq(&self) -> u64 {
        self.seqs.start.max(self.trace.detail_begins().unwrap_or(0))
    }

    /// At most `most` ids, evenly spread over the pool's events that were kept, after those of
    /// the site history. None without stacks.
    pub fn instants(&self, most: u64) -> impl Iterator<Item = u64> + use<> {
        let first = self.first_seq();
        let events = self.seqs.end.saturating_sub(first);
        let most = if events > MANY_EVENTS { most / 2 } else { most };
        let count = if self.trace.meta().stacks.is_empty() { 0 } else { most.min(events) };
        let offset = move |index| u128::from(events) * u128::from(index) / u128::from(count);
        let kept = self.kept.iter().map(|at| at.seq).filter(|seq| self.seqs.contains(seq));
        let kept: Vec<u64> = kept.collect();
        kept.into_iter().chain((0..count).map(move |index| first + offset(index) as u64 + 1))
    }

    /// Adds the instant just before `seq`, if the trace can tell what was live then.
    pub fn visit(&mut self, states: &mut States, seq: u64) {
        match &mut self.crowded {
            Some(later) => later.push(seq),
            None => states.bounded_at(seq).iter().for_each(|bounded| self.add(bounded)),
        }
    }

    pub fn add(&mut self, BoundedState { state, summed }: &BoundedState) {
        let can_go_on = self.last_seq.is_some() && self.last_seq >= self.trace.detail_begins();
        if self.crowded.is_some() || summed.is_some() && can_go_on {
            return self.crowded.get_or_insert_default().push(state.seq);
        }
        let kept = self.kept.iter().find(|at| at.seq == state.seq).copied();
        let is_detailed = Some(state.seq) >= self.trace.detail_begins();
        if kept.is_some() || is_detailed {
            let weights = Weights::live(self.trace, state);
            let instant = by_site(&weights, state, &mut self.roster);
            self.stacked.estimated |= weights.is_estimated();
            self.push(state.seq, kept, instant);
        }
        if is_detailed && state.blocks.len() > MANY_BLOCKS {
            self.crowded = Some(Vec::new());
        }
    }

    fn push(&mut self, next_seq: u64, kept: Option<At>, instant: Instant) {
        let seq = next_seq.min(self.seqs.end).saturating_sub(1);
        if self.stacked.seq.last() < Some(&seq) {
            self.stacked.seq.push(seq);
            self.stacked
                .time_us
                .push(kept.map_or_else(|| self.trace.time_of(seq), |at| at.time_us));
            self.instants.push(instant);
            self.last_seq = Some(next_seq);
        }
    }

    /// Carries each site on from the last instant, by what its blocks with a stack gained or lost.
    fn add_crowded(&mut self) -> Option<()> {
        let seqs = Vec::from_iter([self.last_seq?].into_iter().chain(self.crowded.take()?));
        let histories = StackHistories::of(self.trace, self.pool, &seqs).ok()?;
        self.stacked.estimated |= histories.last.is_estimated();
        let mut members: HashMap<usize, Vec<_>> = HashMap::default();
        for stack in histories.last.stack_ids() {
            members.entry(self.roster.number(stack)).or_default().push(Some(stack));
        }
        let mut later = vec![self.instants.last()?.0.clone(); seqs.len()];
        for (site, stacks) in members {
            let held = histories.of_stacks(&stacks).held;
            for (by_site, now) in later.iter_mut().zip(&held) {
                let bytes = by_site.entry(site).or_default();
                *bytes = (*bytes as f64 + now.bytes - held[0].bytes).round() as u64;
            }
        }
        for (&seq, mut by_site) in seqs.iter().zip(later).skip(1) {
            let Some(totals) = totals_before(self.trace, self.pool, seq) else { continue };
            // Estimates can come to more than the pool's exact total.
            let fit = totals.allocated_bytes as f64 / sum(by_site.values().copied()) as f64;
            for bytes in by_site.values_mut().filter(|_| fit < 1.0) {
                *bytes = (*bytes as f64 * fit) as u64;
            }
            let unknown = totals.allocated_bytes.saturating_sub(sum(by_site.values().copied()));
            self.push(seq, None, (by_site, unknown));
        }
        Some(())
    }

    /// `None` if there is no change to show, or no site.
    pub fn finish(mut self) -> Option<Stacked> {
        self.add_crowded();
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
        self.stacked.other_bytes = others.iter().any(|&bytes| bytes > 0).then_some(others);
        Some(self.stacked)
    }
}
