//! Blocks counted in twelve ranges of size.

use serde::Serialize;

use super::each_block;
use crate::analysis::state::{BlockState, Layout, PoolState, sum};
use crate::units::MIB;

const EDGES: usize = 11;
/// The edges that users of GPU allocators know.
const CUSTOMARY_EDGES_MIB: [u64; EDGES] = [1, 10, 50, 100, 200, 400, 600, 800, 1024, 2048, 3072];

/// Sizes from `from_bytes` up to, and not including, `to_bytes`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct SizeRange {
    pub from_bytes: u64,
    /// `None` for the last range, which has no end.
    pub to_bytes: Option<u64>,
    pub used_blocks: u64,
    pub used_bytes: u64,
    pub pending_blocks: u64,
    pub pending_bytes: u64,
    pub free_blocks: Option<u64>,
    pub free_bytes: Option<u64>,
}

/// At most eleven powers of two that cut these sizes into ranges of equal ratio.
fn size_edges(sizes: impl Iterator<Item = u64>) -> Vec<u64> {
    let powers = sizes.map(|bytes| bytes.max(1).ilog2());
    let (least, most) = powers.fold((u32::MAX, 0), |(l, m), power| (l.min(power), m.max(power)));
    let step = most.saturating_sub(least).div_ceil(EDGES as u32).max(1);
    (least.saturating_add(step)..=most).step_by(step as usize).map(|power| 1 << power).collect()
}

pub(super) fn of(state: &PoolState, layout: Option<&Layout>, is_device: bool) -> Vec<SizeRange> {
    let mut sizes = Vec::new();
    each_block(state, layout, |_, extent| sizes.push((extent.size_bytes, extent.state(), 1)));
    of_counts(&sizes, layout.is_some(), is_device)
}

/// `sizes` says how many blocks there are of a size and a state.
pub(super) fn of_counts(
    sizes: &[(u64, BlockState, u64)],
    knows_free: bool,
    is_device: bool,
) -> Vec<SizeRange> {
    let count_from =
        |least: u64| sum(sizes.iter().filter(|size| size.0 >= least).map(|size| size.2));
    // The customary edges would put nearly all of a heap into their first range.
    let large = count_from(MIB);
    let customary = large * 10 >= count_from(0) || (is_device && large > 0);
    let edges = if customary {
        CUSTOMARY_EDGES_MIB.iter().map(|mib| mib * MIB).collect()
    } else {
        size_edges(sizes.iter().map(|size| size.0))
    };

    let none_free = knows_free.then_some(0);
    let mut ranges: Vec<SizeRange> = (0..=edges.len())
        .map(|index| SizeRange {
            from_bytes: edges[..index].last().copied().unwrap_or(0),
            to_bytes: edges.get(index).copied(),
            free_blocks: none_free,
            free_bytes: none_free,
            ..Default::default()
        })
        .collect();
    for &(bytes, state, blocks) in sizes {
        let range = &mut ranges[edges.partition_point(|&edge| edge <= bytes)];
        let (count, total) = match state {
            BlockState::Used => (&mut range.used_blocks, &mut range.used_bytes),
            BlockState::Pending => (&mut range.pending_blocks, &mut range.pending_bytes),
            BlockState::Free => {
                (range.free_blocks.get_or_insert(0), range.free_bytes.get_or_insert(0))
            }
        };
        *count += blocks;
        *total = total.saturating_add(bytes.saturating_mul(blocks));
    }
    ranges
}
