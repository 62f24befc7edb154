//! Follows blocks through events, with the result of a `LiveSet` but several times as fast.
//!
//! Most blocks die, so nothing is kept of a block but one bit at its address. This pass leaves the
//! addresses that are live at the end, and [`Survivors`] then finds the blocks at them. In both,
//! cores decode chunks side by side, and take turns at the bits.

use std::ops::ControlFlow;

use poolscope_schema::note::SiteTotal;
use poolscope_schema::{Batch, Event, Flags, Kind, PoolId, Shape};

use super::addresses::AddressSet;
use super::held::Held;
use super::stretch::{Action, Steps, Stretch};
use super::survivors::Survivors;
use crate::scan::take_turns;
use crate::trace::Trace;

/// More would only wait for their turn.
const MOST_WORKERS: usize = 3;

impl Held {
    /// Applies the events up to, and not including, `seq`. The blocks move into the result.
    pub fn survivors<'a>(&mut self, trace: &'a Trace, pool: PoolId, seq: u64) -> Survivors<'a> {
        let stretch = Stretch { trace, pool, seqs: std::mem::replace(&mut self.seq, seq)..seq };
        let (older, mut live) = (std::mem::take(&mut self.blocks), AddressSet::default());
        for block in &older {
            live.set(block.address, true);
        }
        let pieces = stretch.pieces().iter();
        take_turns(pieces, MOST_WORKERS, (self, &mut live), |piece, decoder, turn| {
            let steps = stretch.steps(piece, decoder);
            turn.take(|(held, live)| {
                if let Some(steps) = steps {
                    held.apply(steps, live);
                    live.tidy();
                }
                ControlFlow::Continue(())
            })
        });
        Survivors { stretch, live, older }
    }

    fn apply(&mut self, steps: Steps, live: &mut AddressSet) {
        let (batch, mut allocations) = (steps.batch, 0);
        if batch.addresses().is_empty() {
            self.unaddressed += steps.count(Action::Allocate);
            return;
        }
        for (index, action, address) in steps.iter() {
            // Allocations and frees come in no order that a branch could predict.
            let is_allocation = action == Action::Allocate;
            if (action <= Action::Free) & (address != 0) {
                allocations += u64::from(is_allocation);
                if live.set(address, is_allocation) == is_allocation {
                    self.note_mismatch(batch.shape(index));
                }
                continue;
            }
            match action {
                _ if address == 0 => self.unaddressed += u64::from(is_allocation),
                Action::BeginFree if !live.contains(address) => {
                    self.note_mismatch(batch.shape(index));
                }
                Action::CompleteFree => _ = live.set(address, false),
                Action::Segment => self.apply_segment(batch, index),
                _ => {}
            }
        }
        self.addressed += allocations;
    }

    /// For a free of no live block, or an allocation that replaces one.
    #[cold]
    fn note_mismatch(&mut self, shape: &Shape) {
        if shape.kind == Kind::Free && !shape.flags.has(Flags::UNCOUNTED) {
            self.unmatched_frees.add(SiteTotal {
                stack: None,
                blocks: 1,
                block_bytes: shape.block_bytes,
            });
        }
    }

    #[cold]
    fn apply_segment(&mut self, batch: &Batch, index: usize) {
        self.segments.apply(&Event {
            seq: batch.seq(index),
            shape: *batch.shape(index),
            address: Some(batch.addresses()[index]),
            stream: batch.stream.get(index),
            private_pool: batch.private_pool.get(index).map(|id| id as u32),
            ..Default::default()
        });
    }
}
