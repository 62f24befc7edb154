//! What a pool holds, followed event by event: the meaning of a [`Checkpoint`].
//!
//! Memory is in proportion to the live blocks. Events without an address are passed over.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::note::{Block, Checkpoint, CheckpointReason, Segment, SiteTotal};
use crate::{Event, Flags, Kind, PoolId};

/// Entries per checkpoint note, which keeps each note far below the size limit.
const PART_ENTRIES: usize = 1 << 15;

#[derive(Debug, Clone, Default)]
pub struct LiveSet {
    blocks: HashMap<u64, Block>,
    segments: BTreeMap<u64, Segment>,
    sites: Vec<SiteTotal>,
    unmatched_frees: SiteTotal,
}

impl LiveSet {
    /// Adds one part of a checkpoint.
    pub fn restore(&mut self, part: &Checkpoint) {
        self.blocks.extend(part.blocks.iter().map(|block| (block.address, *block)));
        self.segments.extend(part.segments.iter().map(|segment| (segment.address, *segment)));
        self.sites.extend(&part.sites);
    }

    /// Applies an event of this set's pool. Returns the block that a free concerned, as it was.
    #[inline]
    pub fn apply(&mut self, event: &Event) -> Option<Block> {
        let (address, shape) = (event.address?, event.shape);
        match shape.kind {
            Kind::Allocate => {
                let block = Block {
                    address,
                    size_bytes: shape.size_bytes,
                    block_bytes: shape.block_bytes,
                    flags: Flags(shape.flags.0 & Flags::INFERRED.0),
                    seq: Some(event.seq),
                    thread: event.thread,
                    stream: event.stream,
                    stack: event.stack,
                };
                self.blocks.insert(address, block);
                None
            }
            Kind::Free => {
                let freed = if shape.flags.has(Flags::PENDING) {
                    self.blocks.get_mut(&address).map(|block| {
                        std::mem::replace(
                            block,
                            Block { flags: block.flags.with(Flags::PENDING, true), ..*block },
                        )
                    })
                } else {
                    self.blocks.remove(&address)
                };
                if freed.is_none() && !shape.flags.has(Flags::UNCOUNTED) {
                    self.unmatched_frees.add(SiteTotal {
                        stack: None,
                        blocks: 1,
                        block_bytes: shape.block_bytes,
                    });
                }
                freed
            }
            Kind::FreeCompleted => self.blocks.remove(&address),
            Kind::Failed => None,
            Kind::SegmentReserved => {
                self.reserve(Segment {
                    address,
                    size_bytes: shape.block_bytes,
                    flags: shape.flags,
                    seq: Some(event.seq),
                    stream: event.stream,
                    private_pool: event.private_pool,
                });
                None
            }
            Kind::SegmentReleased => {
                self.release(address, shape.block_bytes);
                None
            }
        }
    }

    /// Adds a range. Pages of an expandable segment join the mapped runs that they touch.
    pub fn reserve(&mut self, mut segment: Segment) {
        self.release(segment.address, segment.size_bytes);
        if segment.flags.has(Flags::EXPANDABLE) {
            let kind = |s: &Segment| (s.flags, s.stream, s.private_pool);
            let own = kind(&segment);
            if let Some(after) =
                self.segments.get(&end(&segment)).copied().filter(|s| kind(s) == own)
            {
                self.segments.remove(&after.address);
                segment.size_bytes = segment.size_bytes.saturating_add(after.size_bytes);
            }
            let before =
                self.segments.range(..segment.address).next_back().map(|(_, before)| *before);
            if let Some(before) = before.filter(|s| kind(s) == own && end(s) == segment.address) {
                segment = Segment {
                    size_bytes: before.size_bytes.saturating_add(segment.size_bytes),
                    ..before
                };
            }
        }
        self.segments.insert(segment.address, segment);
    }

    /// Takes a range out of whichever segments it overlaps.
    pub fn release(&mut self, address: u64, size_bytes: u64) {
        let stop = address.saturating_add(size_bytes);
        let overlapping = self.segments.range(..stop).rev().map(|(_, segment)| *segment);
        for segment in overlapping.take_while(|s| end(s) > address).collect::<Vec<_>>() {
            self.segments.remove(&segment.address);
            for (from, to) in [(segment.address, address), (stop, end(&segment))] {
                if from < to {
                    self.segments
                        .insert(from, Segment { address: from, size_bytes: to - from, ..segment });
                }
            }
        }
    }

    pub fn block(&self, address: u64) -> Option<&Block> {
        self.blocks.get(&address)
    }

    /// The allocated and the pending blocks, in no order.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = &Block> {
        self.blocks.values()
    }

    /// The segments, by address.
    pub fn segments(&self) -> impl ExactSizeIterator<Item = &Segment> {
        self.segments.values()
    }

    /// Blocks that a checkpoint gave only as totals. Some may since have been freed: see
    /// [`LiveSet::unmatched_frees`].
    pub fn sites(&self) -> &[SiteTotal] {
        &self.sites
    }

    /// The frees that lowered the totals and matched no listed block: of inherited blocks, of
    /// blocks allocated in a gap, or of blocks in [`LiveSet::sites`].
    pub fn unmatched_frees(&self) -> SiteTotal {
        self.unmatched_frees
    }

    /// This state as the parts of a checkpoint: always at least one. Blocks that `listed` refuses
    /// are summed by call site and class of size, or left out if their free has begun.
    pub fn checkpoint(
        &self,
        pool: PoolId,
        reason: CheckpointReason,
        listed: impl Fn(&Block) -> bool,
    ) -> Vec<Checkpoint> {
        let mut blocks = Vec::new();
        let mut sites: BTreeMap<_, SiteTotal> = BTreeMap::new();
        let mut add = |more: SiteTotal| {
            let none = SiteTotal { stack: more.stack, ..Default::default() };
            sites.entry((more.stack, more.size_class())).or_insert(none).add(more);
        };
        self.sites.iter().copied().for_each(&mut add);
        for block in self.blocks() {
            if listed(block) {
                blocks.push(*block);
            } else if !block.flags.has(Flags::PENDING) {
                add(SiteTotal { stack: block.stack, blocks: 1, block_bytes: block.block_bytes });
            }
        }
        blocks.sort_unstable_by_key(|block| block.address);
        let segments: Vec<Segment> = self.segments().copied().collect();
        let sites: Vec<SiteTotal> = sites.into_values().collect();

        fn part<T: Clone>(entries: &[T], number: usize) -> Vec<T> {
            entries.chunks(PART_ENTRIES).nth(number).unwrap_or_default().to_vec()
        }
        let parts = blocks.len().max(segments.len()).max(sites.len()).div_ceil(PART_ENTRIES).max(1);
        (0..parts)
            .map(|n| Checkpoint {
                pool,
                reason,
                blocks: part(&blocks, n),
                segments: part(&segments, n),
                sites: part(&sites, n),
            })
            .collect()
    }
}

fn end(segment: &Segment) -> u64 {
    segment.address.saturating_add(segment.size_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_keep_classes_apart_and_leave_out_pending_blocks() {
        let sizes =
            [(100, Flags::NONE), (120, Flags::NONE), (130, Flags::NONE), (110, Flags::PENDING)];
        let blocks = sizes.map(|(bytes, flags)| Block {
            address: bytes << 8,
            block_bytes: bytes,
            flags,
            ..Default::default()
        });
        let mut live = LiveSet::default();
        live.restore(&Checkpoint { blocks: blocks.into(), ..Default::default() });
        let parts = live.checkpoint(PoolId(0), CheckpointReason::Budget, |_| false);
        let totals: Vec<_> =
            parts[0].sites.iter().map(|site| (site.blocks, site.block_bytes)).collect();
        assert_eq!(totals, [(2, 220), (1, 130)]);
    }
}
