//! Checks that some runs can be compared, and reads as much of each as they have in common.

use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Kind, PoolId};

use super::history::History;
use crate::analysis::outcome::{self, Status};
use crate::analysis::roles::{Role, Roles};
use crate::replay::recorded_settings;
use crate::trace::Trace;
use crate::units::size;
use crate::{Error, Result};

/// Of a run with more events than this, only the first steps are used.
const MOST_EVENTS: u64 = 400_000;
const FIRST_STEPS: usize = 4;

/// A small run of the job.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub value: u64,
    pub trace: &'a Trace,
    pub pool: PoolId,
}

impl Run<'_> {
    pub(super) fn declared(&self) -> Pool {
        self.trace.meta().pool(self.pool).cloned().unwrap_or_default()
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.trace.meta().description(self.pool).is_on_device()
    }

    fn count(&self, kind: Kind) -> u64 {
        self.trace.pool_summary(self.pool).map_or(0, |summary| summary.count(kind))
    }

    fn check(&self, label: &str) -> Result<()> {
        let (trace, path) = (self.trace, self.trace.path());
        if outcome::status(trace) == Status::Oom {
            return Err(Error::usage(
                format!("{} ran out of memory, so it does not show a whole step", path.display()),
                format!("record the job with a smaller {label}"),
            ));
        }
        if self.count(Kind::Allocate) == 0 || !trace.has(Columns::ADDRESS) {
            return Err(Error::lacks(
                path,
                "allocations with addresses",
                "record the job with `poolscope record`",
            ));
        }
        if trace.detail_begins().is_some() || !trace.meta().gaps.is_empty() {
            return Err(Error::lacks(
                path,
                "record of some of its events",
                "record only a few steps of the job",
            ));
        }
        Ok(())
    }
}

/// `runs` are in rising order. Also returns what the user should know of them.
pub fn histories(runs: &[Run], label: &str) -> Result<(Vec<History>, Vec<String>)> {
    runs.iter().try_for_each(|run| run.check(label))?;
    if let Some(pair) =
        runs.windows(2).find(|pair| pair[0].is_on_device() != pair[1].is_on_device())
    {
        return Err(mismatch(
            &pair[0],
            &pair[1],
            "one is of a GPU and the other of the CPU",
            label,
        ));
    }
    let roles: Vec<Roles> =
        runs.iter().map(|run| Roles::of(run.trace, run.pool)).collect::<Result<_>>()?;
    let counts = || roles.iter().map(|own| own.step_ends().len());
    let (least, most) = (counts().min().unwrap_or(0), counts().max().unwrap_or(0));
    let is_long = runs.iter().any(|run| run.count(Kind::Allocate) > MOST_EVENTS / 2);
    // An epoch's last batch may be a short one.
    let steps = (least > 0 && (least < most || is_long))
        .then(|| (least - 1).clamp(1, FIRST_STEPS).max(least.min(2)));
    let mut remarks = Vec::new();
    remarks.extend(steps.map(|steps| {
        let reason = if least < most { "differ in their number of steps" } else { "are long" };
        format!("the runs {reason}, so only their first {steps} steps are used; a later evaluation may need more memory")
    }));
    let failed = runs.iter().find(|run| outcome::status(run.trace).is_failure());
    remarks.extend(failed.map(|run| {
        format!("{} did not end well, so it may lack the job's peak", run.trace.path().display())
    }));
    if runs.iter().any(|run| run.count(Kind::Failed) > 0) {
        remarks.push("a run went on after a failed request, so it would have taken more memory on a larger device".to_owned());
    }
    if least == 1 {
        remarks.push("a run has only one step, and the second needs more memory: it begins with the optimizer's state".to_owned());
    }

    let mut histories = Vec::new();
    for (run, roles) in runs.iter().zip(&roles) {
        let (pool, end_seq) =
            (run.declared(), steps.map_or(u64::MAX, |steps| roles.step_ends()[steps - 1]));
        let settings = (!pool.has_request_sizes)
            .then(|| recorded_settings(run.trace, &pool).unwrap_or_default());
        histories.push(History::of(roles, run.value, end_seq, settings.as_ref())?);
    }
    // Tails and rounding move the total of a small model's blocks by some percent.
    let weights =
        |own: &History| own.bytes_of(Role::Parameters).saturating_add(own.mapped.iter().sum());
    let (first, last) = (weights(&histories[0]), weights(&histories[runs.len() - 1]));
    if first.abs_diff(last) > first / 10 {
        let what = format!("their parameters take {} and {}", size(first), size(last));
        if label.to_lowercase().contains("batch") {
            return Err(mismatch(&runs[0], &runs[runs.len() - 1], &what, label));
        }
        remarks.push(format!(
            "the runs' models differ in size ({what}), and that is put down to {label} too"
        ));
    }
    Ok((histories, remarks))
}

pub fn mismatch(a: &Run, b: &Run, how: &str, label: &str) -> Error {
    Error::usage(
        format!(
            "{} and {} do not match: {how}",
            a.trace.path().display(),
            b.trace.path().display()
        ),
        format!("record the same program with the same model and options, and change only {label}"),
    )
}
