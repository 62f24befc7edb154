//! The peaks of an earlier run, from its traces or from a saved `summary --json`.

use std::collections::{BTreeMap, BTreeSet};

use poolscope_schema::fact::Sampling;

use crate::analysis::summary::{PoolReport, TraceSummary};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Peaks {
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// Set if the peaks are a light heap's estimates.
    pub sampling: Option<Sampling>,
}

/// For each pool's name, the highest peaks of any of the run's traces. A process's id changes from
/// run to run, so it cannot pair them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Baseline {
    pools: BTreeMap<String, Peaks>,
    on_devices: BTreeSet<String>,
}

impl Baseline {
    pub fn add(&mut self, summary: &TraceSummary) {
        for pool in &summary.pools {
            let peaks = Peaks {
                peak_allocated_bytes: pool.peak_allocated_bytes,
                peak_reserved_bytes: pool.peak_reserved_bytes,
                sampling: pool.description().sampling(),
            };
            self.raise(pool.name.clone(), peaks);
            self.on_devices.extend(pool.description().is_on_device().then(|| pool.name.clone()));
        }
    }

    fn raise(&mut self, name: String, peaks: Peaks) {
        let own = self.pools.entry(name).or_default();
        own.peak_allocated_bytes = own.peak_allocated_bytes.max(peaks.peak_allocated_bytes);
        own.peak_reserved_bytes = own.peak_reserved_bytes.max(peaks.peak_reserved_bytes);
        own.sampling = own.sampling.or(peaks.sampling);
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    /// The pool of that name. Any GPU stands for one that the baseline did not run on.
    pub fn pool(&self, pool: &PoolReport) -> Option<Peaks> {
        let gpus = self.on_devices.iter().filter(|_| pool.description().is_on_device());
        let any_gpu =
            gpus.map(|name| &self.pools[name]).max_by_key(|peaks| peaks.peak_allocated_bytes);
        self.pools.get(&pool.name).or(any_gpu).copied()
    }
}
