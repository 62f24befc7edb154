//! A recorded state as it might have been under expandable segments, with every gap kept.

use std::collections::BTreeMap;

use super::Settings;
use crate::replay::policy::{Extent, Lane, Layout};

/// Far above real addresses, and far enough apart for any range.
const FIRST_RANGE: u64 = 1 << 62;
const RANGE_BYTES: u64 = 1 << 48;

/// Lays each arena's ordinary segments end to end. Private pools stay as they are.
pub fn as_expandable(layout: &Layout, lanes: &[Lane]) -> Layout {
    let (mut ranges, mut moves) = (BTreeMap::new(), BTreeMap::new());
    let mut joined = Layout { extents: Vec::new(), blocks: layout.blocks.clone() };
    for &extent in &layout.extents {
        if extent.expandable || lanes[usize::from(extent.lane)].private_pool.is_some() {
            joined.extents.push(extent);
            continue;
        }
        let address = FIRST_RANGE + ranges.len() as u64 * RANGE_BYTES;
        let empty = Extent { address, size_bytes: 0, expandable: true, ..extent };
        let range = ranges.entry((extent.lane, extent.small)).or_insert(empty);
        moves.insert(extent.address, (extent.size_bytes, range.address + range.size_bytes));
        range.size_bytes = (range.size_bytes + extent.size_bytes).min(RANGE_BYTES / 2);
    }
    joined.extents.extend(ranges.into_values().map(|range| {
        let page_bytes = Settings::default().page_bytes(range.small);
        Extent { size_bytes: range.size_bytes.next_multiple_of(page_bytes), ..range }
    }));
    for block in &mut joined.blocks {
        if let Some((&from, &(size_bytes, to))) = moves.range(..=block.address).next_back()
            && block.address - from < size_bytes
        {
            block.address = to + (block.address - from);
        }
    }
    joined
}
