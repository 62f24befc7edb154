//! The parts of a pool that never share a block: small and large, streams, and private pools.

use std::collections::BTreeMap;

use poolscope_schema::Flags;
use poolscope_schema::note::Segment;
use serde::Serialize;

use super::each_block;
use crate::analysis::state::{BlockState, Extent, Layout, PoolState};
use crate::trace::Trace;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct PartName {
    /// What sets this part apart from the others, such as `large, stream 7`.
    pub name: String,
    /// `small` or `large`, where the allocator keeps those apart.
    pub class: Option<&'static str>,
    pub stream: Option<u64>,
    pub private_pool: Option<String>,
}

/// The totals and the free figures are `None` without segments.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Part {
    #[serde(flatten)]
    pub name: PartName,
    pub segments: Option<u64>,
    pub total_blocks: Option<u64>,
    pub used_blocks: u64,
    pub pending_blocks: u64,
    pub free_blocks: Option<u64>,
    pub total_bytes: Option<u64>,
    pub used_bytes: u64,
    pub pending_bytes: u64,
    pub free_bytes: Option<u64>,
    pub largest_used_bytes: u64,
    pub largest_free_bytes: Option<u64>,
}

/// In the order in which parts are shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    in_no_segment: bool,
    private_pool: Option<u32>,
    stream: Option<u64>,
    small: bool,
}

impl Key {
    fn of(segment: Option<&Segment>, extent: &Extent) -> Key {
        Key {
            in_no_segment: segment.is_none(),
            private_pool: segment.and_then(|segment| segment.private_pool),
            stream: segment.map_or(extent.block.and_then(|b| b.stream), |segment| segment.stream),
            small: segment.is_some_and(|segment| segment.flags.has(Flags::SMALL)),
        }
    }
}

pub(super) struct Parts {
    keys: Vec<Key>,
    pub list: Vec<Part>,
}

impl Parts {
    pub fn of(trace: &Trace, state: &PoolState, layout: Option<&Layout>) -> Parts {
        let mut parts: BTreeMap<Key, Part> = BTreeMap::new();
        each_block(state, layout, |segment, extent| {
            parts.entry(Key::of(segment, extent)).or_default().add(segment, extent);
        });

        let keys: Vec<Key> = parts.keys().copied().collect();
        let has_classes = keys.iter().any(|key| key.small)
            || trace.meta().description(state.pool).allocator.is_pytorch_caching();
        let has_streams = keys.iter().any(|key| key.stream != keys[0].stream);
        for (key, part) in &mut parts {
            let class = if key.small { "small" } else { "large" };
            let class = (has_classes && !key.in_no_segment).then_some(class);
            let private_pool = key.private_pool.map(|id| {
                trace.meta().private_pools.get(&id).cloned().unwrap_or_else(|| id.to_string())
            });
            let words = [
                (key.in_no_segment && layout.is_some()).then(|| "outside segments".to_owned()),
                class.map(str::to_owned),
                key.stream.filter(|_| has_streams).map(|stream| format!("stream {stream}")),
                private_pool.as_ref().map(|name| format!("private pool {name}")),
            ];
            let mut name = words.into_iter().flatten().collect::<Vec<_>>().join(", ");
            if name.is_empty() {
                name =
                    trace.meta().pool(state.pool).map(|pool| pool.name.clone()).unwrap_or_default();
            }
            part.name = PartName { name, class, stream: key.stream, private_pool };
        }
        Parts { keys, list: parts.into_values().collect() }
    }

    /// The place in the list of a block's part.
    pub fn index(&self, segment: Option<&Segment>, extent: &Extent) -> usize {
        let key = Key::of(segment, extent);
        self.keys.partition_point(|&other| other < key)
    }
}

impl Part {
    /// Counts `blocks` of one size. Free ones are left out.
    pub(super) fn add_live(&mut self, bytes: u64, state: BlockState, blocks: u64) {
        let all_bytes = bytes.saturating_mul(blocks);
        match state {
            BlockState::Used => {
                self.used_blocks += blocks;
                self.used_bytes = self.used_bytes.saturating_add(all_bytes);
                self.largest_used_bytes = self.largest_used_bytes.max(bytes);
            }
            BlockState::Pending => {
                self.pending_blocks += blocks;
                self.pending_bytes = self.pending_bytes.saturating_add(all_bytes);
            }
            BlockState::Free => {}
        }
    }

    fn add(&mut self, segment: Option<&Segment>, extent: &Extent) {
        let (state, bytes) = (extent.state(), extent.size_bytes);
        self.add_live(bytes, state, 1);
        let Some(segment) = segment else { return };
        let add = |total: &mut Option<u64>, more: u64| {
            *total = Some(total.unwrap_or(0).saturating_add(more));
        };
        let free = u64::from(state == BlockState::Free);
        add(&mut self.segments, u64::from(extent.address == segment.address));
        add(&mut self.total_blocks, 1);
        add(&mut self.total_bytes, bytes);
        add(&mut self.free_blocks, free);
        add(&mut self.free_bytes, free * bytes);
        self.largest_free_bytes = self.largest_free_bytes.max(Some(free * bytes));
    }
}
