//! One device's totals, as the profiler reports them or, in old traces, as its events add up.

use foldhash::HashMap;
use poolscope_schema::note::{Basis, Pool, StackMode};
use poolscope_schema::{Event, Flags, Kind, PoolId, Shape, Totals};

use super::gather::Place;
use super::record::Memory;
use crate::input::fault::Result;
use crate::input::sink::Sink;
use crate::units;

pub struct Ledger {
    name: String,
    pool: PoolId,
    has_reserved: bool,
    totals: Totals,
    /// Without reported totals: how many blocks are live, by address and size.
    live: HashMap<(Option<u64>, u64), u64>,
    /// Events whose total moved by something other than their size.
    jumps: u64,
}

impl Ledger {
    /// Declares the pool, whose first event is `first`.
    pub fn open(pool: Pool, place: &Place, first: &Memory, sink: &mut Sink) -> Result<Ledger> {
        // Host allocators report no reserved total, or a stale one.
        let has_reserved = matches!(place, Place::Gpu { .. });
        let reported = first.allocated_bytes.map(|after| match first.kind {
            Kind::Allocate => after.saturating_sub(first.size_bytes),
            Kind::Free => after.saturating_add(first.size_bytes),
            _ => after,
        });
        let mut ledger = Ledger {
            name: pool.name.clone(),
            pool: PoolId(0),
            has_reserved,
            totals: Totals { allocated_bytes: reported.unwrap_or(0), ..Default::default() },
            live: HashMap::default(),
            jumps: 0,
        };
        // Only a free cannot have changed what is reserved.
        ledger.totals.reserved_bytes = ledger.reserved(first).filter(|_| first.kind == Kind::Free);
        // PyTorch's CPU total leaves out the blocks from before any profiling.
        let is_whole = reported.is_some() && (has_reserved || pool.allocator == "paddle");
        ledger.pool = sink.pool(Pool {
            basis: if is_whole { Basis::Reported } else { Basis::SinceStart },
            opening: ledger.totals,
            has_request_sizes: !has_reserved,
            stacks: StackMode::All,
            ..pool
        })?;
        Ok(ledger)
    }

    fn reserved(&self, memory: &Memory) -> Option<u64> {
        let least = memory.allocated_bytes.unwrap_or(0).max(1);
        memory.reserved_bytes.filter(|&reserved| self.has_reserved && reserved >= least)
    }

    /// The event, without its time, thread and stack.
    pub fn enter(&mut self, memory: &Memory) -> Event {
        let kind = memory.kind;
        let mut shape = Shape::new(self.pool, kind, memory.size_bytes);
        if memory.allocated_bytes.is_none() {
            let block = (memory.address, memory.size_bytes);
            match (kind, self.live.get_mut(&block)) {
                (Kind::Allocate, _) => *self.live.entry(block).or_default() += 1,
                (Kind::Free, None) => shape.flags = Flags::UNCOUNTED,
                (Kind::Free, Some(1)) => drop(self.live.remove(&block)),
                (Kind::Free, Some(count)) => *count -= 1,
                _ => {}
            }
        }
        let summed = self.totals.after(&shape).allocated_bytes;
        let allocated_bytes = memory.allocated_bytes.unwrap_or(summed);
        self.jumps += u64::from(allocated_bytes != summed);
        self.totals =
            Totals { allocated_bytes, pending_bytes: 0, reserved_bytes: self.reserved(memory) };
        let address = memory.address.filter(|_| kind != Kind::Failed);
        Event { shape, totals: self.totals, address, ..Default::default() }
    }

    pub fn close(self, sink: &mut Sink) -> Result<()> {
        if self.jumps == 0 {
            return Ok(());
        }
        sink.remark(format!(
            "{}: at {}, the total moved by more or less than the event's size; the profiler \
             misses threads that it was not started on",
            self.name,
            units::counted(self.jumps, "event")
        ))
    }
}
