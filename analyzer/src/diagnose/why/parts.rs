//! A capacity, cut into parts that add up to it.

use poolscope_schema::fact::Allocator;
use poolscope_schema::note::Pool;
use poolscope_schema::{Event, Totals};
use serde::Serialize;

use crate::analysis::state::{BlockState, Layout, sum};
use crate::replay::Failure;

/// The known parts add up to `total_bytes`. One that is `None` is unknown, and its bytes are in a
/// coarser part: rounding in live, the kinds of idle memory in `idle_unlocated_bytes`, and outside
/// and free in `outside_or_free_bytes`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Parts {
    pub total_bytes: u64,
    /// What the live blocks' owners asked for.
    pub live_bytes: u64,
    pub rounding_bytes: Option<u64>,
    pub pending_bytes: u64,
    /// Free, in a segment that the request could use and that a live block keeps.
    pub idle_pinned_bytes: Option<u64>,
    /// In such a segment that is wholly free.
    pub idle_cached_bytes: Option<u64>,
    pub idle_other_streams_bytes: Option<u64>,
    /// In private pools; or, for a request to one, outside that.
    pub idle_other_pools_bytes: Option<u64>,
    pub idle_unlocated_bytes: u64,
    /// Free on the device, and denied to the pool by a memory fraction.
    pub beyond_cap_bytes: u64,
    pub outside_pool_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub outside_or_free_bytes: u64,
}

impl Parts {
    /// The parts of what the pool holds. Idle memory is judged from the place of `request`.
    pub(super) fn of_pool(
        pool: &Pool,
        allocator: Allocator,
        totals: Totals,
        rounding_bytes: Option<u64>,
        layout: Option<&Layout>,
        request: Option<&Event>,
    ) -> Parts {
        let rounding_bytes = rounding_bytes.filter(|_| pool.has_request_sizes);
        let rounding_bytes = rounding_bytes.map(|bytes| bytes.min(totals.allocated_bytes));
        // Paddle's reserved total is the peak so far, which says nothing of this instant.
        let reserved_bytes = totals.reserved_bytes.filter(|_| allocator.reports_current_totals());
        let idle_bytes = reserved_bytes.unwrap_or(0).saturating_sub(totals.active_bytes());
        let mut parts = Parts {
            total_bytes: totals.active_bytes().saturating_add(idle_bytes),
            live_bytes: totals.allocated_bytes - rounding_bytes.unwrap_or(0),
            rounding_bytes,
            pending_bytes: totals.pending_bytes,
            idle_unlocated_bytes: idle_bytes,
            ..Default::default()
        };
        let Some(layout) = layout.filter(|layout| layout.free_bytes() == idle_bytes) else {
            return parts;
        };
        let (stream, private_pool) =
            request.map_or((None, None), |event| (event.stream, event.private_pool));
        let [mut pinned, mut cached, mut streams, mut pools] = [0u64; 4];
        for segment in &layout.segments {
            let (own, free_bytes) = (&segment.segment, segment.bytes(BlockState::Free));
            let part = if own.private_pool != private_pool {
                &mut pools
            } else if stream.is_some() && own.stream != stream {
                &mut streams
            } else if free_bytes == own.size_bytes {
                &mut cached
            } else {
                &mut pinned
            };
            *part = part.saturating_add(free_bytes);
        }
        (parts.idle_pinned_bytes, parts.idle_cached_bytes) = (Some(pinned), Some(cached));
        (parts.idle_other_streams_bytes, parts.idle_other_pools_bytes) =
            (Some(streams), Some(pools));
        Parts { idle_unlocated_bytes: 0, ..parts }
    }

    /// Adds what a failure shows of the device beyond the pool.
    pub(super) fn add_device(&mut self, failure: &Failure, device_bytes: Option<u64>) {
        let held_bytes = self.total_bytes;
        let earlier_bytes = failure.room.filter(|room| !room.capped).map(|room| room.earlier_bytes);
        let Some(free_bytes) = failure.event.device_free_bytes else {
            return self.add_rest(device_bytes);
        };
        let usable_bytes = held_bytes.saturating_add(free_bytes);
        let cap_bytes =
            failure.room.filter(|room| room.capped).map_or(usable_bytes, |room| room.least_bytes);
        let cap_bytes = cap_bytes.clamp(held_bytes, usable_bytes);
        self.free_bytes = Some(cap_bytes - held_bytes);
        self.beyond_cap_bytes = usable_bytes - cap_bytes;
        // Room that the pool once had and lost has gone to something outside it.
        let whole_bytes = device_bytes.or(earlier_bytes.filter(|&bytes| bytes > usable_bytes));
        self.outside_pool_bytes = whole_bytes.map(|bytes| bytes.saturating_sub(usable_bytes));
        self.total_bytes = usable_bytes.max(whole_bytes.unwrap_or(0));
    }

    /// Adds the rest of a device of which only the size is known.
    pub(super) fn add_rest(&mut self, device_bytes: Option<u64>) {
        self.outside_or_free_bytes = device_bytes.unwrap_or(0).saturating_sub(self.total_bytes);
        self.total_bytes += self.outside_or_free_bytes;
    }

    /// All that is reserved and neither live nor pending.
    pub fn idle_bytes(&self) -> u64 {
        let located = [
            self.idle_pinned_bytes,
            self.idle_cached_bytes,
            self.idle_other_streams_bytes,
            self.idle_other_pools_bytes,
        ];
        sum(located.into_iter().flatten().chain([self.idle_unlocated_bytes]))
    }
}
