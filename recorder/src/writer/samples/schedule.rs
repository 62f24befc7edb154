//! How far apart a light heap's samples are. Usually that is the interval of the options.
//!
//! A loss that keeps its graph leaks a few KiB a step, and a test may run only a few hundred steps.
//! So where the heap turns light by itself, the first steps of training are sampled more finely.
//! Each sample carries its own weight, so estimates stay unbiased.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::options::{HeapMode, Options};

const FINEST_BYTES: u64 = 2 << 10;
/// This many samples are taken at the finest interval, which then doubles after each so many more.
const FINEST_SAMPLES: u64 = 8192;
const DOUBLING_SAMPLES: u64 = 1024;
/// The first step still imports and sets up, which would use the fine samples up.
const FIRST_FINE_STEP: u64 = 2;

pub struct Schedule {
    usual_bytes: u64,
    may_be_finer: bool,
    steps_begun: AtomicU64,
    /// The gaps that have been drawn since the fine ones began.
    gaps: AtomicU64,
}

impl Schedule {
    pub fn new(options: &Options) -> Schedule {
        Schedule {
            usual_bytes: options.sample_interval_bytes(),
            may_be_finer: options.heap == HeapMode::Auto && options.heap_interval_bytes.is_none(),
            steps_begun: AtomicU64::new(0),
            gaps: AtomicU64::new(0),
        }
    }

    pub fn note_step(&self) {
        self.steps_begun.fetch_add(1, Relaxed);
    }

    /// The mean of the next gap between two samples.
    pub fn next_interval_bytes(&self) -> u64 {
        if !self.may_be_finer || self.steps_begun.load(Relaxed) < FIRST_FINE_STEP {
            return self.usual_bytes;
        }
        let later = self.gaps.fetch_add(1, Relaxed).saturating_sub(FINEST_SAMPLES);
        (FINEST_BYTES << later.div_ceil(DOUBLING_SAMPLES).min(20)).min(self.usual_bytes)
    }
}
