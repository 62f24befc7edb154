//! Where a pool's memory was at one instant, and who held it.

use poolscope_schema::fact::Allocator;
use poolscope_schema::note::Pool;
use poolscope_schema::{Event, Flags};
use serde::Serialize;

use super::Parts;
use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::phases::{self, SpanIndex};
use crate::analysis::sites::{Frame, Site, Stacks};
use crate::analysis::state::{Layout, States};
use crate::analysis::top::{self, By, Top};
use crate::replay::caching::SMALL_REQUEST_BYTES;
use crate::trace::Trace;

pub(super) const MAX_HOLDERS: usize = 5;
const MAX_PINS: usize = 3;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Account {
    pub pool: String,
    /// The instant, in words.
    pub moment: String,
    /// The event that failed, or that reached the peak.
    pub seq: Option<u64>,
    pub time_us: Option<u64>,
    pub phase: Option<String>,
    pub phase_path: Option<String>,
    pub step: Option<u64>,
    /// The line that made the request, and its whole stack, innermost first.
    pub site: Option<String>,
    pub frames: Vec<Frame>,
    pub allocated_bytes: u64,
    pub reserved_bytes: Option<u64>,
    /// Inside reserved segments, on any stream.
    pub largest_free_bytes: Option<u64>,
    /// Of those that this request could have used: on its stream, and in its private pool.
    pub largest_usable_free_bytes: Option<u64>,
    pub parts: Parts,
    /// Largest first. `None` if they were not looked for, or cannot be known.
    pub holders: Option<Vec<Site>>,
    /// The same, with a site that holds most of the memory split into its parts.
    pub holder_rows: Option<Vec<Site>>,
    /// By call site, or by size where there are no stacks.
    pub holders_by: Option<By>,
    pub holders_are_estimated: bool,
    /// Live, in blocks whose allocation the trace does not hold.
    pub unlisted_bytes: Option<u64>,
    /// Most idle memory first.
    pub pins: Vec<PinnedMemory>,
}

/// Idle memory that the small live blocks of one call site keep from going back to the system.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PinnedMemory {
    pub site: Option<String>,
    pub blocks: u64,
    pub live_bytes: u64,
    pub idle_bytes: u64,
    pub segments: u64,
}

/// Draws up one pool's accounts, in one pass if they are asked for in order.
pub(super) struct Accountant<'a> {
    trace: &'a Trace,
    pool: &'a Pool,
    states: States<'a>,
    spans: SpanIndex,
    /// Those of the events that accounts are asked for.
    stacks: &'a Stacks,
    /// A state has had too many blocks to list.
    is_crowded: bool,
    pub remarks: Vec<String>,
}

impl<'a> Accountant<'a> {
    fn allocator(&self) -> Allocator {
        self.trace.meta().description(self.pool.id).allocator
    }

    pub fn new(trace: &'a Trace, pool: &'a Pool, stacks: &'a Stacks) -> Accountant<'a> {
        let (states, spans) = (States::new(trace, pool.id), SpanIndex::new(trace.meta()));
        Accountant { trace, pool, states, spans, stacks, is_crowded: false, remarks: Vec::new() }
    }

    /// The pool just before `next_seq`, which `event` led to. Holders and pins are looked for only
    /// with `details`, which is the same instant.
    pub fn account(
        &mut self,
        next_seq: u64,
        event: Option<&Event>,
        details: Option<Moment>,
    ) -> Result<Account> {
        let (trace, meta) = (self.trace, self.trace.meta());
        // Each summed state takes a pass over the trace, which a brief account is not worth.
        let is_skipped = self.is_crowded && details.is_none();
        let (totals, bounded) = match event {
            Some(event) if is_skipped => (event.totals, None),
            _ => match (self.states.bounded_at(next_seq), event) {
                (Ok(bounded), _) => (bounded.state.totals, Some(bounded)),
                (Err(error), Some(event)) => {
                    self.remarks.push(error.to_string());
                    (event.totals, None)
                }
                (Err(error), None) => return Err(error),
            },
        };
        let state = bounded.as_ref().map(|bounded| &bounded.state);
        if let Some(summed) = bounded.as_ref().and_then(|bounded| bounded.summed.as_ref()) {
            self.is_crowded = true;
            self.remarks
                .extend(state.and_then(|state| state.segments.as_ref()).map(|_| summed.remark()));
        }
        let rounding_bytes = bounded.as_ref().map(|bounded| bounded.rounding_bytes());
        let layout = state.and_then(|state| state.layout());
        let seq = next_seq.checked_sub(1);
        let span = seq.and_then(|seq| self.spans.at(seq, event.and_then(|event| event.thread)));
        let stack = event.and_then(|event| event.stack);
        let frames: Vec<Frame> = self.stacks.frames(stack).cloned().collect();
        let mut account = Account {
            pool: self.pool.name.clone(),
            seq,
            time_us: event.and_then(|event| event.time_us),
            phase: phases::name(meta, span).map(str::to_owned),
            phase_path: phases::path(meta, span),
            step: phases::step(meta, span),
            site: (!frames.is_empty()).then(|| self.stacks.name(stack)),
            frames,
            allocated_bytes: totals.allocated_bytes,
            reserved_bytes: totals.reserved_bytes,
            largest_free_bytes: layout.as_ref().map(Layout::largest_free_bytes),
            largest_usable_free_bytes: layout.as_ref().zip(event).map(|(layout, event)| {
                // An event without a stream may have been on any.
                let is_own = |stream: Option<u64>| event.stream.is_none() || stream == event.stream;
                let mut free = layout.free_blocks().into_iter();
                let own = free.find(|(segment, _)| {
                    let is_small = event.shape.size_bytes <= SMALL_REQUEST_BYTES;
                    let has_classes = self.allocator().is_pytorch_caching();
                    is_own(segment.stream)
                        && segment.private_pool == event.private_pool
                        && (!has_classes || segment.flags.has(Flags::SMALL) == is_small)
                });
                own.map_or(0, |(_, block)| block.size_bytes)
            }),
            unlisted_bytes: state.map(|state| state.unlisted_bytes),
            parts: Parts::of_pool(
                self.pool,
                self.allocator(),
                totals,
                rounding_bytes,
                layout.as_ref(),
                event,
            ),
            ..Default::default()
        };
        let Some(at) = details.filter(|_| state.is_some()) else { return Ok(account) };
        if let Ok(top) = Top::of(
            trace,
            self.pool.id,
            &top::Request { at, limit: MAX_HOLDERS, ..Default::default() },
        ) {
            account.holder_rows = Some(top.rows.into_iter().map(|row| row.site).collect());
            account.holders = Some(top.sites.into_iter().map(|row| row.site).collect());
            (account.holders_by, account.holders_are_estimated) = (Some(top.by), top.estimated);
            self.remarks.extend(top.remarks);
        }
        account.pins = layout.map_or_else(Vec::new, |layout| pins(trace, &layout));
        Ok(account)
    }
}

/// Each pinned segment is put down to the site of its largest block.
fn pins(trace: &Trace, layout: &Layout) -> Vec<PinnedMemory> {
    let mut pins = layout.pins();
    // A private pool would keep its memory even if it were empty.
    pins.retain(|pin| pin.segment.private_pool.is_none());
    let leaders: Vec<_> = (pins.iter())
        .map(|pin| {
            pin.blocks.iter().max_by_key(|block| block.block_bytes).and_then(|block| block.stack)
        })
        .collect();
    let stacks = Stacks::resolve(trace, leaders.iter().flatten().copied());
    let mut by_site = std::collections::BTreeMap::new();
    for (pin, stack) in pins.iter().zip(leaders) {
        let site = (stacks.frames(stack).next().is_some()).then(|| stacks.name(stack));
        let empty = PinnedMemory {
            site: site.clone(),
            blocks: 0,
            live_bytes: 0,
            idle_bytes: 0,
            segments: 0,
        };
        let sum = by_site.entry(site).or_insert(empty);
        sum.blocks += pin.blocks.len() as u64;
        sum.live_bytes = sum.live_bytes.saturating_add(pin.live_bytes);
        sum.idle_bytes = sum.idle_bytes.saturating_add(pin.idle_bytes);
        sum.segments += 1;
    }
    let mut sites: Vec<PinnedMemory> = by_site.into_values().collect();
    sites.sort_by_key(|site| std::cmp::Reverse(site.idle_bytes));
    sites.truncate(MAX_PINS);
    sites
}
