//! What a user must be told about any trace that a command reads.

use super::Context;
use crate::analysis::outcome::{Outcome, Status};
use crate::scan::Filter;
use crate::trace::Trace;
use crate::units;

/// Of each kind of remark, this many are made and the rest are counted.
const MOST_REMARKS: usize = 8;

impl Context {
    /// Remarks on how the process ended, and on gaps, a budget and damage. [`Context::open`] does
    /// this itself; call it, after the work, for a trace that was opened otherwise.
    pub fn review(&self, trace: &Trace) {
        self.review_record(trace);
        self.review_damage(trace);
    }

    pub(super) fn review_record(&self, trace: &Trace) {
        let (path, meta) = (trace.path().display(), trace.meta());
        self.unseen.note(trace);
        let outcome = Outcome::of(trace);
        if let Some(ending) = outcome.ending.as_ref().filter(|_| outcome.was_cut_off()) {
            let until = if outcome.status == Status::Running { "so far" } else { "until then" };
            self.remark(format!("{path}: the process {ending}; this is its record {until}"));
        }
        for remark in at_most(meta.remarks.iter().cloned(), "more remark") {
            self.remark(format!("{path}: {remark}"));
        }
        if let Some(remark) = trace.stepped_over().remark() {
            self.warn(format!("{path}: {remark}"));
        }
        let gaps = meta.gaps.iter().map(|(at, gap)| {
            let lost = gap.events.map_or("events".to_owned(), |n| units::counted(n, "event"));
            format!("a gap at event {}: {lost} lost ({})", units::count(at.seq), gap.cause)
        });
        for gap in at_most(gaps, "more gap") {
            self.warn(format!("{path}: {gap}"));
        }
        if let Some(seq) = trace.detail_begins().filter(|_| !meta.is_folded()) {
            self.remark(format!(
                "{path}: detail begins at event {}; before it, the disk budget left only an \
                 outline, with exact counts and peaks",
                units::count(seq)
            ));
        }
    }

    /// For a command that writes events out: says what those of a light heap are.
    pub fn remark_on_samples(&self, trace: &Trace, filter: &Filter) {
        let meta = trace.meta();
        for pool in filter.pools(meta).filter(|pool| meta.sampling(pool.id).is_some()) {
            self.remark(format!(
                "{}: pool {} is light: its events are a sample, each block size is what the sample \
                 stands for, and its totals are estimates; `record --heap exact` has every event",
                trace.path().display(),
                pool.name
            ));
        }
    }

    /// Names the damaged parts of a trace. If there are any, the command ends with code 3.
    pub fn review_damage(&self, trace: &Trace) {
        for part in at_most(trace.damage().iter().map(ToString::to_string), "more damaged part") {
            self.skipped(format!("{} is damaged: {part}", trace.path().display()));
        }
    }
}

fn at_most(remarks: impl ExactSizeIterator<Item = String>, more: &str) -> Vec<String> {
    let rest = remarks.len().saturating_sub(MOST_REMARKS) as u64;
    let counted = (rest > 0).then(|| format!("and {}", units::counted(rest, more)));
    remarks.take(MOST_REMARKS).chain(counted).collect()
}
