//! The numbers of blocks that a light heap's events stand for.

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::fact::Sampling;
use poolscope_schema::{Kind, PoolId};

use super::histogram::{Histogram, SizeBin};
use crate::scan::{Coverage, Filter};
use crate::trace::Trace;

/// Estimates of all that the program did, for the events that a filter selects.
#[derive(Default)]
pub(super) struct Estimates {
    allocations: f64,
    frees: f64,
    pub requested_bytes: u64,
    sizes: Histogram<2>,
}

impl Estimates {
    pub fn of(trace: &Trace, pool: PoolId, sampling: Sampling, filter: &Filter) -> Estimates {
        let (mut all, mut decoder) = (Estimates::default(), ChunkDecoder::default());
        // What is left over when a count is rounded goes to the next.
        let mut owed = 0.0;
        let mut allocate = |all: &mut Estimates, size_bytes: u64, blocks: f64, bytes: u64| {
            let whole = (blocks + owed).round();
            owed += blocks - whole;
            all.allocations += blocks;
            all.requested_bytes = all.requested_bytes.saturating_add(bytes);
            all.sizes.add(size_bytes, whole as u64, bytes);
        };
        for piece in filter.pieces(trace) {
            let (coverage, summary) = (filter.coverage(piece), trace.summary(piece));
            let Some(own) = summary.pool(pool).filter(|_| coverage != Coverage::Nothing) else {
                continue;
            };
            if let Some(batch) = trace.batch(piece, filter.columns(), &mut decoder) {
                let indexes = filter.places(batch).into_iter().flatten();
                let shapes = indexes.map(|index| batch.shape(index));
                for shape in shapes.filter(|own| own.pool == pool && filter.matches_shape(own)) {
                    let blocks = sampling.blocks(shape.size_bytes, shape.block_bytes);
                    match shape.kind {
                        Kind::Allocate => {
                            allocate(&mut all, shape.size_bytes, blocks, shape.block_bytes)
                        }
                        Kind::Free => all.frees += blocks,
                        _ => {}
                    }
                }
            } else if coverage == Coverage::Everything && filter.takes_any_kind_and_size() {
                // An outline has lost the weights, which follow nearly from the sizes.
                let before = all.allocations;
                for bucket in &own.sizes {
                    let mean_bytes = bucket.total_bytes / bucket.count.max(1);
                    let each = blocks_for(sampling, mean_bytes);
                    let bytes = (bucket.total_bytes as f64 * each) as u64;
                    allocate(&mut all, bucket.smallest_bytes, bucket.count as f64 * each, bytes);
                }
                let each = (all.allocations - before) / own.count(Kind::Allocate).max(1) as f64;
                all.frees += own.count(Kind::Free) as f64 * each.max(1.0);
            }
        }
        all
    }

    pub fn allocations(&self) -> u64 {
        self.allocations.round() as u64
    }

    pub fn frees(&self) -> u64 {
        self.frees.round() as u64
    }

    pub fn sizes(self) -> Vec<SizeBin> {
        self.sizes.bins()
    }
}

/// About how many blocks a sample of this size stands for.
fn blocks_for(sampling: Sampling, size_bytes: u64) -> f64 {
    /// A request counts for about this much more than its block when it is drawn.
    const PAD_BYTES: f64 = 8.0;
    let share = (size_bytes as f64 + PAD_BYTES) / sampling.interval_bytes as f64;
    if sampling.is_certain(size_bytes) { 1.0 } else { -1.0 / (-share).exp_m1() }
}
