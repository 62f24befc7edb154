//! Segment events for a trace that has none, worked out from addresses and the reserved total.

use poolscope_schema::Event;

use super::{AllocatorAction, Follower};
use crate::replay::caching::SMALL_REQUEST_BYTES;
use crate::replay::policy::{Extent, LaneId, Policy};
use crate::replay::script::{Action, Step};

impl Follower<'_> {
    /// Makes up the segment events that explain an allocation's address and reserved total.
    pub(super) fn infer_segments(
        &mut self,
        event: &Event,
        lane: LaneId,
        address: u64,
        block_bytes: u64,
    ) {
        let mut missing = self.model.missing(lane, address, block_bytes);
        // A rise with no need for it: the block's old segment went, and its address was used again.
        let reused = missing.is_empty() && self.reserved_change(event) > 0;
        let growth_bytes = if reused {
            self.model.settings().growth_bytes(block_bytes)
        } else {
            bytes_of(&missing)
        };
        if self.infer_flush(event, growth_bytes) {
            let (end, settings) = (address + block_bytes, self.model.settings());
            let taken_again = self.pending.iter().filter_map(|action| match *action {
                AllocatorAction::Released(gone) if gone.address >= end => None,
                AllocatorAction::Released(gone) if gone.address + gone.size_bytes <= address => {
                    None
                }
                AllocatorAction::Released(gone) if gone.expandable => {
                    let page_bytes = settings.page_bytes(gone.small);
                    let from = address.max(gone.address);
                    let from = from - (from - gone.address) % page_bytes;
                    let size_bytes = (end - from).next_multiple_of(page_bytes);
                    let size_bytes = size_bytes.min(gone.address + gone.size_bytes - from);
                    Some(Extent { address: from, size_bytes, ..gone })
                }
                AllocatorAction::Released(gone) if gone.address <= address => {
                    let small = block_bytes <= SMALL_REQUEST_BYTES;
                    let size_bytes = settings.segment_bytes(block_bytes);
                    Some(Extent { address, size_bytes, small, lane, expandable: false })
                }
                _ => None,
            });
            missing.extend(taken_again);
        }
        self.pending.extend(missing.into_iter().map(AllocatorAction::Reserved));
    }

    /// Releases the cache if the reserved total rose by less than `growth_bytes`.
    #[inline]
    pub(super) fn infer_flush(&mut self, event: &Event, growth_bytes: u64) -> bool {
        let change = self.reserved_change(event);
        if change >= i128::from(growth_bytes) {
            return false;
        }
        let cache = self.model.releasable();
        // An unchanged total is a flush only if the sums agree. Otherwise the memory was just unseen.
        let flushed = change != 0 || bytes_of(&cache) == growth_bytes;
        self.pending.extend(cache.into_iter().filter(|_| flushed).map(AllocatorAction::Released));
        flushed
    }

    /// How far the event's reserved total is from the one followed so far.
    #[inline]
    pub(super) fn reserved_change(&self, event: &Event) -> i128 {
        let followed =
            i128::from(self.model.usage().reserved_bytes) + i128::from(self.unseen_bytes);
        event.totals.reserved_bytes.map_or(0, |bytes| i128::from(bytes) - followed)
    }

    #[inline]
    pub(super) fn track_unseen(&mut self, event: &Event) {
        let Some(reserved_bytes) = event.totals.reserved_bytes else { return };
        let unseen_bytes = reserved_bytes.saturating_sub(self.model.usage().reserved_bytes);
        if unseen_bytes != self.unseen_bytes {
            self.unseen_bytes = unseen_bytes;
            self.found.peak_unseen_bytes = self.found.peak_unseen_bytes.max(unseen_bytes);
            self.push(Step { value: unseen_bytes, ..self.step(Action::Unseen) });
        }
    }
}

fn bytes_of(extents: &[Extent]) -> u64 {
    extents.iter().fold(0, |sum, extent| sum.saturating_add(extent.size_bytes))
}
