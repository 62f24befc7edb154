//! Adds to a trend which kind of idle memory the heap has.

use super::advice::{HOLDS_IDLE, with_input};
use super::{Trend, Verdict};
use crate::analysis::blocks::heap::HeapPages;
use crate::diagnose::idle::{MOST_PINNERS, explain, usual_remedy};
use crate::trace::Trace;

impl Trend {
    /// Call this once, on the trend that is reported. It does nothing unless that is about the heap or
    /// the process of `trace`, and much of the process stays idle.
    pub fn explain_idle_heap(&mut self, trace: &Trace) {
        let is_about_heap = self.series.description.is_heap() || self.series.is_process();
        if !is_about_heap || self.path != trace.path().display().to_string() {
            return;
        }
        let Some(pages) = HeapPages::most_idle(trace, MOST_PINNERS) else { return };
        let remedy = usual_remedy(&pages).map(|text| {
            let next = "`poolscope why` tests such fixes on this recording, and `poolscope blocks \
                        --at end` shows what pins the heap.";
            format!("{text} {}", with_input(next, &self.path))
        });
        self.advice.retain(|one| !one.starts_with(HOLDS_IDLE));
        // A leak matters more.
        let at = if self.verdict == Verdict::MonotonicGrowth { self.advice.len() } else { 0 };
        self.advice.splice(at..at, [explain(&pages)].into_iter().chain(remedy));
        self.idle = Some(pages);
    }
}
