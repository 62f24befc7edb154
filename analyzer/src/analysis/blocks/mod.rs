//! A pool's blocks at one moment: the three tables, the lists, and what pins idle memory.

mod device;
mod distribution;
pub mod heap;
mod map;
mod parts;

use poolscope_schema::note::{Block, Segment};
use poolscope_schema::{Columns, Event, Flags, Kind, PoolId};
use serde::Serialize;

pub use device::Physical;
pub use distribution::SizeRange;
use heap::HeapPages;
pub use map::{Bar, Map, Section};
pub use parts::{Part, PartName};

use super::moment::Position;
use super::sites::{Frame, Stacks};
use super::state::bounded::BoundedState;
use super::state::{BlockState, Caveat, Extent, Layout, Pin, PoolState, Selection, sum};
use crate::trace::Trace;

/// The most blocks that are named for one pin.
const NAMED_PINNING_BLOCKS: usize = 8;

#[derive(Debug, Clone)]
pub struct Options {
    /// The most free blocks, and the most pins, to list.
    pub limit: usize,
    pub list_all_free: bool,
    pub list_all_blocks: bool,
    /// Narrows the lists of blocks. The tables always cover the whole pool.
    pub selection: Selection,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            limit: 10,
            list_all_free: false,
            list_all_blocks: false,
            selection: Selection::default(),
        }
    }
}

/// Whatever concerns free blocks is `None` where the pool's segments are not known.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Blocks {
    pub pool: String,
    pub at: Position,
    /// How many pools the trace has.
    pub pools: usize,
    pub allocated_bytes: u64,
    pub pending_bytes: u64,
    pub active_bytes: u64,
    /// What the listed, allocated blocks were asked for; the rest of them is rounding.
    pub requested_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// Over the whole trace.
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub largest_free_bytes: Option<u64>,
    /// In segments that hold no live block, which the pool could return at once.
    pub empty_segment_bytes: Option<u64>,
    /// The free blocks are what the known live blocks leave, and those may not be all.
    pub free_is_estimated: bool,
    /// (reserved - active) / reserved.
    pub idle_share: Option<f64>,
    /// 1 - largest free block / free bytes.
    pub fragmentation: Option<f64>,
    pub physical: Option<Physical>,
    #[serde(skip)]
    pub is_on_device: bool,
    /// The request of an allocation that failed at this moment.
    pub failed_request_bytes: Option<u64>,
    /// Active bytes in blocks that cannot be listed.
    pub unlisted_bytes: u64,
    pub parts: Vec<Part>,
    pub distribution: Vec<SizeRange>,
    /// Largest first.
    pub free_blocks: Option<Vec<Row>>,
    /// Most idle memory first.
    pub pins: Option<Vec<Pinned>>,
    /// The idle memory of all pins, listed or not.
    pub pinned_bytes: Option<u64>,
    /// Of a heap, its resident pages at the census nearest to the moment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap: Option<HeapPages>,
    /// By address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<Row>>,
    pub remarks: Vec<String>,
}

/// A block in a list.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    pub address: u64,
    pub size_bytes: u64,
    pub state: BlockState,
    pub requested_bytes: Option<u64>,
    /// Its size is inferred, not reported.
    pub inferred: bool,
    /// The event that allocated it.
    pub seq: Option<u64>,
    pub site: Option<Frame>,
    pub segment_address: Option<u64>,
    pub segment_bytes: Option<u64>,
    /// An index into [`Blocks::parts`].
    pub part: usize,
}

/// Live blocks, and the idle memory that could be returned if they all were freed.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Pinned {
    /// The start of the segment, or of the pages of an expandable one.
    pub address: u64,
    pub idle_bytes: u64,
    pub live_bytes: u64,
    pub live_blocks: usize,
    /// The largest of them.
    pub blocks: Vec<Row>,
}

impl Blocks {
    /// As [`Blocks::of`]. Where the blocks were summed, the tables count them and no list has them.
    pub(crate) fn of_bounded(
        trace: &Trace,
        bounded: &BoundedState,
        at: Position,
        options: &Options,
    ) -> Blocks {
        let mut blocks = Blocks::of(trace, &bounded.state, at, options);
        let Some(summed) = &bounded.summed else { return blocks };
        let state = |is_pending| if is_pending { BlockState::Pending } else { BlockState::Used };
        let sizes = summed
            .counts
            .iter()
            .map(|(&(bytes, is_pending), &count)| (bytes, state(is_pending), count));
        let sizes: Vec<_> = sizes.collect();
        let is_on_device = trace.meta().description(bounded.state.pool).is_on_device();
        blocks.distribution = distribution::of_counts(&sizes, false, is_on_device);
        let mut part = Part::default();
        part.name.name.clone_from(&blocks.pool);
        sizes.iter().for_each(|&(bytes, state, count)| part.add_live(bytes, state, count));
        let has_requests =
            trace.meta().pool(bounded.state.pool).is_some_and(|pool| pool.has_request_sizes);
        let is_whole = has_requests && part.used_bytes == blocks.allocated_bytes;
        blocks.requested_bytes =
            is_whole.then(|| part.used_bytes.saturating_sub(summed.rounding_bytes));
        blocks.parts = vec![part];
        blocks.remarks.push(summed.remark());
        blocks
    }

    /// Adds a heap's pages. If their census fits the moment, what is idle there counts as free.
    pub fn add_heap_pages(&mut self, trace: &Trace, pool: PoolId, limit: usize) {
        self.heap = HeapPages::near(trace, pool, self.at.next_seq, limit);
        let Some(pages) = &self.heap else { return };
        let idle_bytes = pages.idle.bytes;
        let moved_bytes = pages.allocated_bytes.abs_diff(self.allocated_bytes);
        if self.free_bytes.is_none() && moved_bytes <= idle_bytes / 10 {
            self.free_bytes = Some(idle_bytes);
            self.largest_free_bytes = Some(pages.largest_idle_bytes);
            self.fragmentation = shortfall(self.largest_free_bytes, self.free_bytes);
            self.free_is_estimated = pages.seq != self.at.next_seq || pages.unplaced_bytes > 0;
            self.pinned_bytes = Some(pages.pinners_bytes);
        }
    }

    /// `state` is the pool's at `at`.
    pub fn of(trace: &Trace, state: &PoolState, at: Position, options: &Options) -> Blocks {
        let declared = trace.meta().pool(state.pool).cloned().unwrap_or_default();
        let layout = state.layout();
        let description = trace.meta().description(state.pool);
        let parts = parts::Parts::of(trace, state, layout.as_ref());
        let all_pins = layout.as_ref().map(Layout::pins);
        let pins = all_pins.as_ref().map(|pins| &pins[..pins.len().min(options.limit)]);

        let named: Vec<&Block> = if options.list_all_blocks {
            state.blocks.iter().collect()
        } else {
            pins.into_iter().flatten().flat_map(|pin| &pin.blocks).collect()
        };
        let stacks = Stacks::resolve(trace, named.iter().filter_map(|block| block.stack));
        let rows = Rows { stacks, parts: &parts, has_request_sizes: declared.has_request_sizes };

        let selected = |segment: Option<&Segment>, extent: &Extent| match &extent.block {
            Some(block) => options.selection.takes(block),
            None => options.selection.takes_free(extent.size_bytes, segment.and_then(|s| s.stream)),
        };

        let failure = failure_just_before(trace, state);
        let totals = state.totals;
        let summary = trace.pool_summary(state.pool);
        let free_bytes = layout.as_ref().map(Layout::free_bytes);
        let largest_free_bytes = layout.as_ref().map(Layout::largest_free_bytes);
        let free_limit = if options.list_all_free { usize::MAX } else { options.limit };
        let all_listed = state.unlisted_bytes == 0 && state.site_totals.is_empty();
        let caveats = state.caveats.iter().map(Caveat::to_string);
        Blocks {
            pool: declared.name.clone(),
            at,
            pools: trace.meta().pools.len(),
            allocated_bytes: totals.allocated_bytes,
            pending_bytes: totals.pending_bytes,
            active_bytes: totals.active_bytes(),
            requested_bytes: (declared.has_request_sizes && all_listed)
                .then(|| sum(state.allocated().map(|block| block.size_bytes))),
            reserved_bytes: totals.reserved_bytes,
            peak_allocated_bytes: summary
                .map_or(0, |summary| summary.peak_allocated.bytes)
                .max(declared.opening.allocated_bytes),
            peak_reserved_bytes: summary
                .and_then(|summary| Some(summary.peak_reserved?.bytes))
                .max(declared.opening.reserved_bytes),
            free_bytes,
            largest_free_bytes,
            empty_segment_bytes: layout.as_ref().map(|layout| {
                let segments = layout.segments.iter();
                let empty = segments.filter(|own| own.extents.iter().all(|e| e.block.is_none()));
                sum(empty.map(|own| own.segment.size_bytes))
            }),
            free_is_estimated: layout.is_some()
                && state.caveats.iter().any(Caveat::blurs_free_blocks),
            idle_share: shortfall(Some(totals.active_bytes()), totals.reserved_bytes)
                .filter(|_| description.allocator.reports_current_totals()),
            fragmentation: shortfall(largest_free_bytes, free_bytes),
            physical: Physical::at(trace, &declared, state.seq, failure.as_ref()),
            is_on_device: description.is_on_device(),
            failed_request_bytes: failure.map(|failure| failure.shape.size_bytes),
            unlisted_bytes: state.unlisted_bytes,
            distribution: match description.sampling() {
                Some(_) => Default::default(),
                None => distribution::of(state, layout.as_ref(), description.is_on_device()),
            },
            free_blocks: layout.as_ref().map(|layout| {
                let free = layout.free_blocks().into_iter();
                let free = free.filter(|(s, extent)| selected(Some(s), extent)).take(free_limit);
                free.map(|(segment, extent)| rows.row(Some(segment), extent)).collect()
            }),
            pins: pins.map(|pins| pins.iter().map(|pin| rows.pinned(pin)).collect()),
            pinned_bytes: all_pins.as_ref().map(|pins| sum(pins.iter().map(|pin| pin.idle_bytes))),
            blocks: options.list_all_blocks.then(|| {
                let mut all = Vec::new();
                each_block(state, layout.as_ref(), |segment, extent| {
                    all.extend(selected(segment, extent).then(|| rows.row(segment, extent)));
                });
                all.sort_by_key(|row| row.address);
                all
            }),
            heap: None,
            remarks: caveats.chain(rows.stacks.remarks().iter().cloned()).collect(),
            parts: parts.list,
        }
    }
}

fn failure_just_before(trace: &Trace, state: &PoolState) -> Option<Event> {
    let mut failure = None;
    trace.for_each_event(state.seq.checked_sub(1)?..state.seq, Columns::DEVICE_FREE, |event| {
        failure = Some(*event);
    });
    failure.filter(|event| (event.shape.pool, event.shape.kind) == (state.pool, Kind::Failed))
}

/// 1 - part / whole, where that is a share.
fn shortfall(part: Option<u64>, whole: Option<u64>) -> Option<f64> {
    let (part, whole) = (part?, whole.filter(|&whole| whole > 0)?);
    Some(whole.checked_sub(part)? as f64 / whole as f64)
}

/// Visits every live and free block, with its segment if it has one.
fn each_block(
    state: &PoolState,
    layout: Option<&Layout>,
    mut visit: impl FnMut(Option<&Segment>, &Extent),
) {
    for own in layout.iter().flat_map(|layout| &layout.segments) {
        own.extents.iter().for_each(|extent| visit(Some(&own.segment), extent));
    }
    let strays = layout.map_or(&state.blocks, |layout| &layout.strays);
    strays.iter().for_each(|block| visit(None, &Extent::live(block)));
}

struct Rows<'a> {
    stacks: Stacks,
    parts: &'a parts::Parts,
    has_request_sizes: bool,
}

impl Rows<'_> {
    fn row(&self, segment: Option<&Segment>, extent: &Extent) -> Row {
        let block = extent.block;
        Row {
            address: extent.address,
            size_bytes: extent.size_bytes,
            state: extent.state(),
            requested_bytes: block.filter(|_| self.has_request_sizes).map(|b| b.size_bytes),
            inferred: block.is_some_and(|block| block.flags.has(Flags::INFERRED)),
            seq: block.and_then(|block| block.seq),
            site: self.stacks.own(block.and_then(|block| block.stack)).cloned(),
            segment_address: segment.map(|segment| segment.address),
            segment_bytes: segment.map(|segment| segment.size_bytes),
            part: self.parts.index(segment, extent),
        }
    }

    fn pinned(&self, pin: &Pin) -> Pinned {
        let mut blocks: Vec<&Block> = pin.blocks.iter().collect();
        blocks.sort_by_key(|block| std::cmp::Reverse(block.block_bytes));
        blocks.truncate(NAMED_PINNING_BLOCKS);
        Pinned {
            address: pin.held.start,
            idle_bytes: pin.idle_bytes,
            live_bytes: pin.live_bytes,
            live_blocks: pin.blocks.len(),
            blocks: blocks.iter().map(|b| self.row(Some(&pin.segment), &Extent::live(b))).collect(),
        }
    }
}
