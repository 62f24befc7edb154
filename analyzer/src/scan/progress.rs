//! How far long work has come. The work counts here, and whoever started it may show the count.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// Announces `work` more units to do, such as events or files.
    pub fn expect(&self, work: u64) {
        self.total.fetch_add(work, Relaxed);
    }

    pub fn advance(&self, work: u64) {
        self.done.fetch_add(work, Relaxed);
    }

    /// The share that is done; `None` if no work was announced.
    pub fn share(&self) -> Option<f64> {
        let total = self.total.load(Relaxed);
        (total > 0).then(|| (self.done.load(Relaxed) as f64 / total as f64).min(1.0))
    }
}
