//! Takes back the verdicts that what went unseen could overturn.

use super::{Trend, Verdict};
use crate::analysis::unseen::{self, Blind, Hides};
use crate::trace::Trace;

/// Unmatched frees of less than this in all do not change a trend.
const SLIGHT_BYTES: u64 = 256 << 10;

impl Trend {
    /// Takes back the growth of a heap, if the frees that it is missing could explain it.
    pub(super) fn weigh_missing_frees(&mut self, trace: &Trace) {
        if self.default_verdict != Verdict::MonotonicGrowth || !self.series.description.is_heap() {
            return;
        }
        let rise_bytes = self.metrics.highest_bytes - self.metrics.lowest_bytes;
        let explains =
            |own: &Blind| own.hides() == Hides::Frees && own.missed_bytes() >= rise_bytes;
        if let Some(blind) = unseen::of(trace).into_iter().find(explains) {
            self.withdraw(format!("What was recorded seems to grow, but {}.", blind.detail));
            self.advice = vec![format!("{}.", blind.remedy)];
            (self.growth_slope, self.growth_slopes, self.limit, self.command) = Default::default();
            (self.sites, self.rows) = Default::default();
        }
    }

    /// Takes back an all-clear if memory went unseen. `unseen` is that of every process that the
    /// verdict speaks for.
    pub fn weigh_unseen(&mut self, unseen: &[Blind]) {
        let hides_growth = |blind: &&Blind| match blind.hides() {
            Hides::Process | Hides::Heap => true,
            Hides::Allocations => blind.bytes >= SLIGHT_BYTES,
            Hides::Frees | Hides::Ending | Hides::Holders => false,
        };
        let Some(blind) = unseen.iter().find(hides_growth) else { return };
        let remedy = format!("{}.", blind.remedy);
        match self.verdict {
            Verdict::StablePlateau => {
                self.withdraw(format!("What was recorded does not grow, but {}.", blind.detail));
                self.advice = vec![remedy];
                if blind.hides() == Hides::Process {
                    self.advice.push(
                        "To judge one recorded process alone, name it with --process.".into(),
                    );
                }
            }
            Verdict::PossibleAllocatorRetention => {
                self.reason += &format!(" A leak is not ruled out: {}.", blind.detail);
                self.advice.insert(0, remedy);
            }
            Verdict::MonotonicGrowth | Verdict::InsufficientEvidence => {}
        }
    }

    fn withdraw(&mut self, reason: String) {
        self.verdict = Verdict::InsufficientEvidence;
        (self.default_verdict, self.reason) = (self.verdict, reason);
    }
}
