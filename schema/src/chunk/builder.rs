//! Gathers events into a [`Batch`], keeping each pool's totals from one batch to the next.

use foldhash::HashMap;

use super::batch::Correction;
use super::{Batch, MAX_EVENTS};
use crate::{Event, PoolId, Shape, Totals};

pub struct BatchBuilder {
    batch: Batch,
    codes: HashMap<Shape, u16>,
    totals: Box<[Totals; PoolId::COUNT]>,
    skipped: u64,
}

impl Default for BatchBuilder {
    fn default() -> BatchBuilder {
        BatchBuilder {
            batch: Batch::default(),
            codes: HashMap::default(),
            totals: Box::new([Totals::default(); PoolId::COUNT]),
            skipped: 0,
        }
    }
}

impl BatchBuilder {
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn len(&self) -> usize {
        self.batch.len()
    }

    pub fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_EVENTS
    }

    pub fn next_seq(&self) -> u64 {
        self.batch.first_seq.saturating_add(self.len() as u64).saturating_add(self.skipped)
    }

    /// Leaves out the ids below `seq`.
    pub fn skip_to(&mut self, seq: u64) {
        let skipped = seq.saturating_sub(self.next_seq());
        if self.is_empty() { self.batch.first_seq += skipped } else { self.skipped += skipped }
    }

    #[inline]
    pub fn totals(&self, pool: PoolId) -> Totals {
        self.totals[pool.index()]
    }

    /// True if the batch holds an event of `pool`.
    pub fn has(&self, pool: PoolId) -> bool {
        self.batch.opening.iter().any(|opening| opening.0 == pool)
    }

    /// Restates a pool's totals. If the batch holds events of the pool, these become the totals
    /// of the last of them; otherwise they are what its next event starts from.
    pub fn set_totals(&mut self, pool: PoolId, totals: Totals) {
        let before = std::mem::replace(&mut self.totals[pool.index()], totals);
        if before == totals || !self.has(pool) {
            return;
        }
        let batch = &mut self.batch;
        let Some(index) = (0..batch.len()).rfind(|&index| batch.shape(index).pool == pool) else {
            return;
        };
        let change = Correction::between(index, before, totals);
        match batch.corrections.binary_search_by_key(&change.index, |correction| correction.index) {
            Err(at) => batch.corrections.insert(at, change),
            Ok(at) => {
                let correction = &mut batch.corrections[at];
                correction.allocated = correction.allocated.wrapping_add(change.allocated);
                correction.pending = correction.pending.wrapping_add(change.pending);
                correction.reserved = correction.reserved.wrapping_add(change.reserved);
            }
        }
    }

    /// Adds an event as the next in sequence, whatever its `seq`. The batch must not be full.
    pub fn push(&mut self, event: &Event) {
        let index = self.len();
        let expected = self.totals(event.shape.pool).after(&event.shape);
        let code = self.code_of(event.shape);
        self.batch.codes.push(code);
        self.batch.addresses.push(event.address.unwrap_or(0));
        self.totals[event.shape.pool.index()] = event.totals;
        if event.totals != expected {
            self.batch.corrections.push(Correction::between(index, expected, event.totals));
        }
        let values = [
            (self.skipped > 0).then_some(self.skipped),
            event.time_us,
            event.thread.map(u64::from),
            event.stream,
            event.stack.map(|stack| u64::from(stack.0)),
            event.private_pool.map(u64::from),
            event.source_id,
            event.device_free_bytes,
        ];
        for (runs, value) in self.batch.runs_mut().into_iter().zip(values) {
            runs.set(index, value);
        }
    }

    /// The code of `shape` in this batch. An event of that shape must follow.
    fn code_of(&mut self, shape: Shape) -> u16 {
        if !self.has(shape.pool) {
            self.batch.opening.push((shape.pool, self.totals(shape.pool)));
        }
        let shapes = &mut self.batch.shapes;
        *self.codes.entry(shape).or_insert_with(|| {
            shapes.push(shape);
            (shapes.len() - 1) as u16
        })
    }

    /// The sealer's fast path: `extend` adds events of `pool` that move only its allocated total, to
    /// `allocated_bytes`, and that differ from the event before in no run column but thread and stack.
    pub(crate) fn extend_alike(
        &mut self,
        pool: PoolId,
        allocated_bytes: u64,
        extend: impl FnOnce(&mut Batch),
    ) {
        extend(&mut self.batch);
        self.totals[pool.index()].allocated_bytes = allocated_bytes;
    }

    /// Starts the next batch.
    pub fn clear(&mut self) {
        self.batch.clear(self.next_seq());
        self.codes.clear();
        self.skipped = 0;
    }
}
