//! Questions about a trace, answered as plain values. Nothing here prints.

pub mod blocks;
pub mod chart;
pub mod check;
pub mod diff;
pub mod gpu;
pub mod moment;
pub mod outcome;
pub mod phases;
pub mod reach;
pub mod report;
pub mod sites;
pub mod state;
pub mod summary;
pub mod top;
pub mod trend;
pub mod why;

/// True for the pool of any accelerator.
pub fn is_gpu(pool_name: &str) -> bool {
    pool_name.starts_with("gpu:")
}

/// True for the pools of a framework's tensors.
pub fn holds_tensors(pool_name: &str) -> bool {
    pool_name == "cpu" || is_gpu(pool_name)
}
