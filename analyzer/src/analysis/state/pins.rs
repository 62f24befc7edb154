//! The small live blocks that keep much idle memory from going back to the system.
//!
//! An ordinary segment is returned whole or not at all, so its live blocks together pin all its
//! free bytes. An expandable segment is returned page by page.

use std::cmp::Reverse;
use std::ops::Range;

use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};

use super::{BlockState, Layout, SegmentLayout};
use crate::pytorch_settings::{DEFAULT_LARGE_SEGMENT_BYTES, GRANULE_BYTES};

/// Live blocks, and the idle memory that could be returned if they all were freed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pin {
    pub segment: Segment,
    /// The addresses that are held: the segment, or some of its pages.
    pub held: Range<u64>,
    /// By address.
    pub blocks: Vec<Block>,
    pub live_bytes: u64,
    pub idle_bytes: u64,
}

impl Layout {
    /// The groups of live blocks that pin at least twice their own size, most idle memory first.
    pub fn pins(&self) -> Vec<Pin> {
        let mut pins: Vec<Pin> = self.segments.iter().flat_map(groups).collect();
        pins.retain(|pin| pin.idle_bytes / 2 >= pin.live_bytes);
        pins.sort_by_key(|pin| (Reverse(pin.idle_bytes), pin.live_bytes));
        pins
    }
}

/// The unit in which a segment can be returned. A mapped run begins and ends with a whole page.
fn page_bytes(segment: &Segment) -> u64 {
    if !segment.flags.has(Flags::EXPANDABLE) {
        segment.size_bytes.max(1)
    } else if !segment.flags.has(Flags::SMALL)
        && segment.size_bytes.is_multiple_of(DEFAULT_LARGE_SEGMENT_BYTES)
    {
        DEFAULT_LARGE_SEGMENT_BYTES
    } else {
        GRANULE_BYTES
    }
}

/// The segment's live blocks, grouped where they share a page.
fn groups(SegmentLayout { segment, extents }: &SegmentLayout) -> Vec<Pin> {
    let page = page_bytes(segment);
    let mut pins: Vec<Pin> = Vec::new();
    for extent in extents {
        // A pending block goes away by itself, so it counts as idle.
        let Some(block) = extent.block.filter(|_| extent.state() == BlockState::Used) else {
            continue;
        };
        let from = segment.address + (extent.address - segment.address) / page * page;
        let pages = (extent.end() - segment.address).div_ceil(page);
        let to = segment.address.saturating_add(pages.saturating_mul(page).min(segment.size_bytes));
        match pins.last_mut().filter(|pin| from < pin.held.end) {
            Some(pin) => {
                pin.held.end = to;
                pin.blocks.push(block);
                pin.live_bytes += extent.size_bytes;
            }
            None => pins.push(Pin {
                segment: *segment,
                held: from..to,
                blocks: vec![block],
                live_bytes: extent.size_bytes,
                idle_bytes: 0,
            }),
        }
    }
    for pin in &mut pins {
        pin.idle_bytes = (pin.held.end - pin.held.start).saturating_sub(pin.live_bytes);
    }
    pins
}
