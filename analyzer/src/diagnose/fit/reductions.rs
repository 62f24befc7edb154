//! The scratch memory with which a GPU sums the gradient of a linear layer's bias.
//!
//! PyTorch spreads a sum of 1,024 rows or more over several blocks of threads, and asks the pool for
//! a buffer of up to twice the input for their partial results. A small run shows no such buffer, and
//! its size follows no polynomial, so it is worked out by the kernel's own rule.

use foldhash::{HashMap, HashSet};

use super::growth::Growth;
use super::history::History;
use crate::analysis::roles::Role;

/// An A100's. Other large GPUs are within a quarter of it.
const RESIDENT_THREADS: u64 = 108 * 2048;
const WARP_THREADS: u64 = 32;
const BLOCK_THREADS: u64 = 512;
/// Sums are kept as 32-bit floats.
const SUM_BYTES: u64 = 4;
const VALUES_PER_THREAD: (u64, u64) = (16, 256);
/// The input of a sum is freed within so many events.
const NEAR_EVENTS: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Reduction {
    columns: u64,
    row_bytes: u64,
    /// The size of the input.
    input: Growth,
}

#[derive(Debug, Clone, Default)]
pub struct Reductions {
    /// By the tensor that takes the sum.
    pub all: HashMap<usize, Reduction>,
    /// The buffers that the run already has, which these replace.
    pub recorded: HashSet<usize>,
}

impl Reductions {
    pub fn of(history: &History, growths: &[Growth]) -> Reductions {
        let mut found = Reductions::default();
        for (index, sum) in history.tensors.iter().enumerate() {
            let Some((columns, row_bytes)) =
                sum.bias.or_else(|| passing_bias(history, growths, index))
            else {
                continue;
            };
            // Under autocast, the gradient is only a copy of the sum, in a wider type.
            let is_original = |other: usize| {
                found
                    .all
                    .get(&other)
                    .is_some_and(|own| own.columns == columns && own.row_bytes < row_bytes)
            };
            if (index.saturating_sub(NEAR_EVENTS)..index).any(is_original) {
                continue;
            }
            let after = &history.events[sum.born + 1..];
            let after = &after[..after.len().min(NEAR_EVENTS)];
            let is_input = |&tensor: &usize| {
                let growth = growths[tensor];
                let step_bytes =
                    growth.at(history.value + 1).saturating_sub(growth.at(history.value));
                history.tensors[tensor].born < sum.born
                    && history.tensors[tensor].role == Role::Temporaries
                    && step_bytes > 0
                    && step_bytes.is_multiple_of(row_bytes)
            };
            let mut freed = after.iter().filter(|event| event.is_free).map(|event| event.tensor);
            let Some(input) = freed.find(is_input) else { continue };
            found.all.insert(index, Reduction { columns, row_bytes, input: growths[input] });
            // The buffer comes with a few counters, and both are freed at once.
            if let [buffer, counters, first, second, ..] = after
                && (!buffer.is_free && !counters.is_free)
                && (first.tensor, second.tensor) == (counters.tensor, buffer.tensor)
            {
                found.recorded.insert(buffer.tensor);
            }
        }
        found
    }
}

/// The elements and the bytes of a bias's gradient that no list names, because it is added to an
/// earlier one or cast to another type at once. It comes just after the gradient of the weight.
fn passing_bias(history: &History, growths: &[Growth], index: usize) -> Option<(u64, u64)> {
    let is_fixed = |at: usize| growths[at].at(history.value) == growths[at].at(history.value + 1);
    // cuBLAS may take a workspace in between, and give it back.
    let earlier = &history.events[..history.tensors[index].born];
    let near = &earlier[earlier.len().saturating_sub(NEAR_EVENTS)..];
    let is_live = |tensor: usize| !near.iter().any(|own| own.is_free && own.tensor == tensor);
    let before = near.iter().rfind(|own| !own.is_free && is_live(own.tensor))?.tensor;
    (is_fixed(before) && is_fixed(index)).then_some(())?;
    let [weight, sum] = [before, index].map(|at| &history.tensors[at]);
    let layers = history.linear_layers.iter().filter(|_| sum.role == Role::Temporaries);
    let mut typed = layers.flat_map(|&layer| [(layer, 4), (layer, 2)]);
    typed.find_map(|((columns, elements), width)| {
        let bytes = columns.checked_mul(width).filter(|&bytes| bytes > 0)?;
        (sum.size.admits(bytes) && weight.size.admits(elements.checked_mul(width)?))
            .then_some((columns, bytes))
    })
}

impl Reduction {
    pub fn scratch_bytes(&self, value: u64) -> Option<u64> {
        scratch_bytes(self.input.at(value) / self.row_bytes, self.columns)
    }
}

fn scratch_bytes(rows: u64, columns: u64) -> Option<u64> {
    let vector = [4, 2].into_iter().find(|&width| columns.is_multiple_of(width)).unwrap_or(1);
    let threads = BLOCK_THREADS / vector;
    let width = (1 << (columns / vector).checked_ilog2()?).min(WARP_THREADS);
    let values = rows.div_ceil(threads / width);
    let (grid, full_grid) = ((columns / vector).div_ceil(width), RESIDENT_THREADS / threads);
    let (least, most) = VALUES_PER_THREAD;
    let blocks = full_grid.div_ceil(grid).clamp(values.div_ceil(most), values.div_ceil(least));
    (values >= most && grid <= full_grid && blocks > 1)
        .then(|| [columns, blocks, width, vector].into_iter().fold(SUM_BYTES, u64::saturating_mul))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_have_the_sizes_that_pytorch_asked_for() {
        let asked = [128, 384, 500, 512].map(|columns| scratch_bytes(16_064, columns).unwrap());
        assert_eq!(asked, [16_449_536, 49_348_608, 64_256_000, 65_798_144]);
        assert_eq!(scratch_bytes(96, 500), None);
    }
}
