//! What the events of a light heap stand for.
//!
//! A sampled block is written with its weight: the event's block size is the block's own, divided by
//! the chance that it was drawn. So totals, checkpoints and every other sum of block sizes are
//! unbiased as they are. Only numbers of blocks, extents and errors have to be worked out, here.

/// The mean number of bytes between sampled stacks in an exact heap. When such a heap turns light,
/// the blocks that have a stack become its first samples.
pub const STACK_INTERVAL_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sampling {
    /// The mean number of bytes between samples. A request of this size or more is always an event.
    pub interval_bytes: u64,
    /// No sample stands for much more than this, besides itself.
    coarsest_bytes: u64,
}

impl Sampling {
    pub fn new(interval_bytes: u64, is_beside_tensors: bool) -> Sampling {
        let interval_bytes = interval_bytes.max(1);
        let older_bytes = if is_beside_tensors { STACK_INTERVAL_BYTES } else { 0 };
        Sampling { interval_bytes, coarsest_bytes: interval_bytes.max(older_bytes) }
    }

    /// True for the size of an event that stands only for itself.
    #[inline]
    pub fn is_certain(self, size_bytes: u64) -> bool {
        size_bytes >= self.interval_bytes
    }

    /// The real size of an event's block.
    pub fn own_bytes(self, size_bytes: u64, block_bytes: u64) -> u64 {
        if self.is_certain(size_bytes) { block_bytes } else { size_bytes.min(block_bytes) }
    }

    /// How many blocks an event stands for, with its own.
    pub fn blocks(self, size_bytes: u64, block_bytes: u64) -> f64 {
        block_bytes.max(1) as f64 / self.own_bytes(size_bytes, block_bytes).max(1) as f64
    }

    /// What an event adds to the variance of a sum of block sizes.
    pub fn variance(self, size_bytes: u64, block_bytes: u64) -> f64 {
        block_bytes as f64 * (block_bytes - self.own_bytes(size_bytes, block_bytes)) as f64
    }

    /// The same for several events that are known only by their sum. It errs on the high side.
    pub fn variance_of_sum(self, blocks: u64, block_bytes: u64) -> f64 {
        // Not even a sample's weight comes to twice the interval.
        let are_certain = block_bytes / blocks.max(1) / 2 >= self.coarsest_bytes;
        if are_certain { 0.0 } else { block_bytes as f64 * self.coarsest_bytes as f64 }
    }

    /// One standard error of a total, if all of it is in small blocks. Large ones add no error.
    pub fn error_bytes(self, total_bytes: u64) -> u64 {
        // Even an estimate of nothing has missed something.
        let total_bytes = total_bytes.max(self.coarsest_bytes);
        (u128::from(total_bytes) * u128::from(self.coarsest_bytes)).isqrt() as u64
    }
}
