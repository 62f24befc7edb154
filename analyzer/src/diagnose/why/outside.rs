//! A request that failed outside the pool: in CUDA itself, or in one of its libraries.

use poolscope_schema::note::Pool;

use super::account::{Account, Accountant};
use super::{Cause, Oom, Request, Verdict, Why};
use crate::Result;
use crate::analysis::gpu;
use crate::analysis::library_errors::LibraryError;
use crate::analysis::moment::Moment;
use crate::analysis::outcome::{self, Status, Weight};
use crate::analysis::sites::Stacks;
use crate::replay::Limits;
use crate::trace::Trace;

impl Why {
    /// The library's error that ended the program, unless a pool's own failure led to it.
    pub(super) fn library_error(&self, trace: &Trace) -> Option<LibraryError> {
        let error = LibraryError::of(self.outcome.error_message.as_deref()?)?;
        let mut pools = trace.meta().pools.iter();
        let is_own = pools.all(|pool| outcome::went_on_after_failure(trace, pool.id));
        (is_own && self.outcome.status == Status::Oom && !self.outcome.oom_killed).then_some(error)
    }

    /// Adds that error as the last failure.
    pub(super) fn explain_outside(
        &mut self,
        trace: &Trace,
        request: &Request,
        error: LibraryError,
    ) -> Result<()> {
        let meta = trace.meta();
        let gpus = meta.pools_where(|own| own.is_on_device());
        let gpus = gpus.filter(|pool| request.pool.is_none_or(|id| id == pool.id));
        let pool = gpus.max_by_key(|pool| Weight::of(trace, pool));
        if pool.is_none() && request.pool.is_some() {
            let library = error.library;
            self.remarks.push(format!(
                "the program failed in {library}, on the GPU; leave out --pool to see that"
            ));
            return Ok(());
        }
        let at = meta.errors.last().map(|error| error.at).unwrap_or_default();
        let (account, device_bytes) = match pool {
            Some(pool) => self.account_of_device(trace, pool, at.seq, request)?,
            None => (Account { pool: "the GPU".to_owned(), ..Account::default() }, None),
        };
        self.failures = self.failures.saturating_add(1);
        if request.failure.is_none_or(|number| number == self.failures) {
            self.featured = Some(self.ooms.len());
        }
        self.ooms.push(Oom {
            number: self.failures,
            library_error: Some(error),
            verdict: Verdict {
                cause: Cause::OutsidePool,
                cause_is_certain: error.is_certain,
                demand_bytes: account.allocated_bytes,
                device_bytes,
                ..Verdict::default()
            },
            account: Account {
                moment: format!("the failure in {}", error.library),
                time_us: at.time_us,
                phase: self.outcome.failed_phase.clone(),
                phase_path: self.outcome.failed_phase_path.clone(),
                step: self.outcome.failed_step,
                ..account
            },
            not_replayed: Some("the request was not the pool's".to_owned()),
            ..Oom::default()
        });
        Ok(())
    }

    /// The pool and the rest of its device just before the event `seq`, and the device's size.
    fn account_of_device(
        &mut self,
        trace: &Trace,
        pool: &Pool,
        seq: u64,
        request: &Request,
    ) -> Result<(Account, Option<u64>)> {
        let stacks = Stacks::resolve(trace, []);
        let mut accountant = Accountant::new(trace, pool, &stacks);
        let moment = seq.checked_sub(1).map_or(Moment::Start, Moment::Seq);
        let mut account = accountant.account(seq, None, Some(moment))?;
        self.remarks.append(&mut accountant.remarks);

        let device_bytes = Limits::of(trace, pool, None, request.device_bytes).total_bytes;
        let index = gpu::sampled_index(trace, pool);
        let mut samples = trace.meta().samples.iter().rev().filter(|(at, _)| at.seq <= seq);
        let sample = samples.find_map(|(_, sample)| gpu::in_sample(sample, index?));
        let (parts, held_bytes) = (&mut account.parts, account.reserved_bytes.unwrap_or(0));
        parts.add_rest(device_bytes);
        // A sample that shows less than the pool holds is older than the pool's last growth.
        if let Some(outside) = sample.and_then(|own| own.used_bytes.checked_sub(held_bytes)) {
            let rest = std::mem::take(&mut parts.outside_or_free_bytes);
            parts.outside_pool_bytes = Some(outside.min(rest));
            parts.free_bytes = Some(rest.saturating_sub(outside));
        }
        Ok((account, device_bytes))
    }
}
