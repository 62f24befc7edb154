//! Corrects the estimates from sampled stacks by the exact totals of each size of block.
//!
//! Every event has its size, even where it has no stack. If the samples of one size stand for less
//! than is really live in that size, the stacks that hold them get the rest. A leak's blocks are often
//! the only ones of their size, and its estimate then becomes nearly exact.

use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::{Columns, Kind, PoolId, StackId};

use super::weights::{Weight, scale_factor};
use crate::analysis::state::PoolState;
use crate::scan::{Progress, Scratch, fold_pieces};
use crate::trace::{Piece, Trace};

/// Each power of two has four classes of size.
fn class_of(block_bytes: u64) -> u32 {
    let power = block_bytes.max(4).ilog2();
    4 * power + (block_bytes >> (power - 2) & 3) as u32
}

/// The sampled blocks that are live at one instant, by stack and class of size.
#[derive(Default)]
pub(super) struct Calibration(HashMap<(StackId, u32), Weight>);

impl Calibration {
    pub fn add(&mut self, stack: StackId, block_bytes: u64, weight: &Weight) {
        self.0.entry((stack, class_of(block_bytes))).or_default().merge(weight);
    }

    /// What each stack's estimate is to be multiplied by. The instant is just before `end_seq`, and
    /// `opening` is an earlier state. Empty if some live blocks have unknown sizes.
    pub fn factors(
        &self,
        trace: &Trace,
        opening: &PoolState,
        end_seq: u64,
    ) -> HashMap<StackId, f64> {
        if opening.unlisted_bytes > 0
            || !opening.site_totals.is_empty()
            || !trace.meta().gaps.is_empty()
        {
            return HashMap::default();
        }
        let mut exact = changes(trace, opening.pool, opening.seq..end_seq);
        for block in opening.allocated() {
            *exact.entry(class_of(block.block_bytes)).or_default() += block.block_bytes as f64;
        }
        let mut estimates: HashMap<u32, Weight> = HashMap::default();
        self.0
            .iter()
            .for_each(|((_, class), weight)| estimates.entry(*class).or_default().merge(weight));
        let mut sums: HashMap<StackId, [f64; 2]> = HashMap::default();
        for (&(stack, class), weight) in &self.0 {
            let (all, bytes) = (&estimates[&class], weight.bytes() as f64);
            let exact_bytes = exact.get(&class).map_or(0, |&bytes| bytes as u64);
            let sum = sums.entry(stack).or_default();
            sum[0] += bytes * scale_factor(exact_bytes, all.bytes() as f64, all.variance());
            sum[1] += bytes;
        }
        sums.into_iter()
            .map(|(stack, [corrected, bytes])| (stack, corrected / bytes.max(1.0)))
            .collect()
    }
}

/// How much the live bytes of each class changed over these events.
fn changes(trace: &Trace, pool: PoolId, seqs: Range<u64>) -> HashMap<u32, f64> {
    let add = |all: &mut HashMap<u32, f64>, piece: &Piece, scratch: &mut Scratch| {
        let is_wanted = piece.seqs.start < seqs.end && seqs.start < piece.seqs.end;
        let Some(batch) =
            is_wanted.then(|| trace.batch(piece, Columns::NONE, &mut scratch.decoder)).flatten()
        else {
            return;
        };
        let mut counts = vec![0u32; batch.shapes().len()];
        let codes = &batch.codes()[batch.index_of(seqs.start)..batch.index_of(seqs.end)];
        codes.iter().for_each(|&code| counts[usize::from(code)] += 1);
        for (shape, count) in batch.shapes().iter().zip(counts).filter(|own| own.0.pool == pool) {
            let sign = match shape.kind {
                Kind::Allocate => 1.0,
                Kind::Free => -1.0,
                _ => continue,
            };
            *all.entry(class_of(shape.block_bytes)).or_default() +=
                sign * f64::from(count) * shape.block_bytes as f64;
        }
    };
    fold_pieces(trace.pieces(), &Progress::default(), HashMap::default, add, |all, more| {
        more.into_iter().for_each(|(class, bytes)| *all.entry(class).or_default() += bytes);
    })
}
