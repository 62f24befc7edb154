//! The cause of a failed allocation: what live memory and the request come to, against the room.

use poolscope_schema::note::Pool;
use serde::Serialize;

use crate::replay::{Failure, Room};
use crate::trace::Trace;

/// Where the room is known only to lie in a range, a demand within this share of an end is judged
/// as if it were beyond it, and the verdict is marked as uncertain.
const DOUBT_SHARE: f64 = 0.15;
/// No process gets a whole device: its context takes about this much, or a sixteenth of a small one.
const CONTEXT_BYTES: u64 = 768 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Live memory and the request exceed the capacity.
    Exhausted,
    /// The free bytes would have sufficed.
    Fragmented,
    /// The device would have sufficed, but for memory that is not the pool's.
    OutsidePool,
    #[default]
    Unknown,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Cause::Exhausted => "exhausted",
            Cause::Fragmented => "fragmented",
            Cause::OutsidePool => "outside_pool",
            Cause::Unknown => "unknown",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub cause: Cause,
    pub cause_is_certain: bool,
    /// The allocated total and the request.
    pub demand_bytes: u64,
    /// The pool could have grown to this much, and to no more than `capacity_at_most_bytes`. The
    /// two are equal where the trace gives the capacity.
    pub capacity_bytes: Option<u64>,
    pub capacity_at_most_bytes: Option<u64>,
    /// A memory fraction set the capacity, not the device.
    pub capped: bool,
    /// The whole device, if that is known.
    pub device_bytes: Option<u64>,
    /// The `ulimit` that refused the request. The device is then that limit.
    pub limit: Option<String>,
    /// At least this much of the demand must go.
    pub must_free_bytes: Option<u64>,
}

impl Verdict {
    pub(super) fn of(
        trace: &Trace,
        pool: &Pool,
        failure: &Failure,
        device_bytes: Option<u64>,
    ) -> Verdict {
        let event = &failure.event;
        let demand_bytes = event.totals.allocated_bytes.saturating_add(event.shape.size_bytes);
        let mut verdict = Verdict { demand_bytes, device_bytes, ..Default::default() };
        let usable_bytes = event.totals.reserved_bytes.zip(event.device_free_bytes);
        // A stated capacity explains a failure only if the pool had come up against it.
        let held_bytes = event.totals.reserved_bytes.unwrap_or(0).max(event.totals.allocated_bytes);
        if trace.meta().ulimit(pool.id, u64::MAX).is_some() {
            match event.device_free_bytes.zip(trace.meta().ulimit(pool.id, event.seq)) {
                Some((free_bytes, limit)) => {
                    let idle_bytes = held_bytes - event.totals.allocated_bytes;
                    verdict.judge_limit(
                        limit.bytes,
                        held_bytes.saturating_add(free_bytes),
                        idle_bytes,
                    );
                    verdict.limit = Some(limit.name.clone());
                }
                None => verdict.judge_host(trace),
            }
            return verdict;
        }
        let met_bytes =
            device_bytes.filter(|&bytes| held_bytes.saturating_add(event.shape.size_bytes) > bytes);
        match (
            failure.room,
            usable_bytes.map(|(held, free)| held.saturating_add(free)).or(met_bytes),
        ) {
            (Some(room), _) => verdict.judge(room.least_bytes, room.most_bytes, Some(room)),
            (None, Some(bytes)) => verdict.judge(bytes, bytes, None),
            (None, None) if trace.meta().description(pool.id).is_on_device() => {}
            (None, None) => verdict.judge_host(trace),
        }
        verdict
    }

    /// The system also refuses for reasons that no trace shows, such as its rule on overcommitting.
    fn judge_host(&mut self, trace: &Trace) {
        self.device_bytes = None;
        if let Some(bytes) = host_limit(trace).filter(|&bytes| self.demand_bytes > bytes) {
            self.judge(bytes, bytes, None);
        }
    }

    /// Some of a process is always outside its heap, and some of a heap is always idle. So the cause
    /// is what takes the most of the limit, as after a kill.
    fn judge_limit(&mut self, limit_bytes: u64, usable_bytes: u64, idle_bytes: u64) {
        (self.capacity_bytes, self.capacity_at_most_bytes) =
            (Some(usable_bytes), Some(usable_bytes));
        self.must_free_bytes =
            self.demand_bytes.checked_sub(usable_bytes).filter(|&bytes| bytes > 0);
        let shares = [
            (limit_bytes.saturating_sub(usable_bytes), Cause::OutsidePool),
            (idle_bytes, Cause::Fragmented),
            (self.demand_bytes, Cause::Exhausted),
        ];
        self.cause = shares.into_iter().max_by_key(|share| share.0).unwrap_or_default().1;
        (self.cause_is_certain, self.device_bytes) = (true, Some(limit_bytes));
    }

    pub(super) fn judge(&mut self, least_bytes: u64, most_bytes: u64, room: Option<Room>) {
        let demand_bytes = self.demand_bytes;
        (self.capacity_bytes, self.capacity_at_most_bytes) = (Some(least_bytes), Some(most_bytes));
        self.capped = room.is_some_and(|room| room.capped);
        self.must_free_bytes = demand_bytes.checked_sub(most_bytes).filter(|&bytes| bytes > 1);
        self.cause_is_certain = demand_bytes <= least_bytes || demand_bytes > most_bytes;
        let place = demand_bytes.saturating_sub(least_bytes) as f64
            / most_bytes.saturating_sub(least_bytes).max(1) as f64;
        let without_context = |bytes: u64| bytes - (bytes / 16).min(CONTEXT_BYTES);
        let whole_bytes = self
            .device_bytes
            .map_or(0, without_context)
            .max(room.map_or(0, |room| room.earlier_bytes));
        // Under a stated fraction the lower end is the cap itself, but for the device's overhead.
        let is_stated = room.is_some_and(|room| room.capped && room.device.limit_bytes.is_none());
        self.cause = if demand_bytes <= least_bytes || (place <= DOUBT_SHARE && !is_stated) {
            Cause::Fragmented
        } else if place < 1.0 - DOUBT_SHARE && !is_stated {
            Cause::Unknown
        } else if demand_bytes <= whole_bytes && !self.capped {
            Cause::OutsidePool
        } else {
            Cause::Exhausted
        };
    }
}

/// The cgroup's limit or the machine's memory, whichever is less.
pub(super) fn host_limit(trace: &Trace) -> Option<u64> {
    trace.meta().samples.iter().rev().find_map(|(_, sample)| {
        sample.cgroup_limit_bytes.into_iter().chain(sample.machine_total_bytes).min()
    })
}
