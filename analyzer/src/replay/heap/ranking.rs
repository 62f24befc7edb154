//! Picks the settings that are worth a change.

use super::trial::HeapTrial;
use crate::units::MIB;

const LEAST_SAVING_BYTES: u64 = 4 * MIB;

/// The smallest saving that counts. Where threads race, a program's own runs differ by several
/// percent, so it takes more.
pub fn least_saving_bytes(peak_bytes: u64, threads: u64) -> u64 {
    LEAST_SAVING_BYTES.max(peak_bytes / if threads > 1 { 7 } else { 10 })
}

/// Its methods take trials in order of simplicity.
pub struct Ranking<'a> {
    pub baseline: &'a HeapTrial,
    pub least_bytes: u64,
    pub may_change_allocator: bool,
}

impl Ranking<'_> {
    /// The settings that lower the peak and need no change to the code, the best first.
    pub fn fixes(&self, trials: &[HeapTrial]) -> Vec<HeapTrial> {
        self.best(trials, |own| if own.line.is_some() { own.saved_bytes } else { 0 })
    }

    /// The setting that leaves the least at the end, if that is much less and its peak is no higher.
    pub fn lowest_at_end(&self, trials: &[HeapTrial]) -> Option<HeapTrial> {
        let HeapTrial { peak_rss_bytes, final_rss_bytes, .. } = *self.baseline;
        let highest_bytes =
            peak_rss_bytes.saturating_add(LEAST_SAVING_BYTES.max(peak_rss_bytes / 20));
        let saving = |own: &HeapTrial| match final_rss_bytes.saturating_sub(own.final_rss_bytes) {
            bytes if own.peak_rss_bytes <= highest_bytes && bytes >= peak_rss_bytes / 5 => bytes,
            _ => 0,
        };
        self.best(trials, saving).into_iter().next()
    }

    /// At most one for each allocator, and none that saves less than half as much as the first. The
    /// simplest that saves nearly the most comes first.
    fn best(&self, trials: &[HeapTrial], saving: impl Fn(&HeapTrial) -> u64) -> Vec<HeapTrial> {
        let is_usable =
            |own: &&HeapTrial| self.may_change_allocator || own.family == self.baseline.family;
        let mut left: Vec<&HeapTrial> = trials.iter().filter(is_usable).collect();
        let most_bytes =
            |left: &[&HeapTrial]| left.iter().map(|own| saving(own)).max().unwrap_or(0);
        let least_bytes = self.least_bytes.max(most_bytes(&left) / 2);
        left.retain(|own| saving(own) >= least_bytes);
        let mut best = Vec::new();
        loop {
            let near_bytes = most_bytes(&left) / 20 * 19;
            let Some(&simplest) = left.iter().find(|own| saving(own) >= near_bytes) else {
                return best;
            };
            left.retain(|own| own.family != simplest.family);
            best.push(simplest.clone());
        }
    }
}
