//! Why memory ran out: the value behind `poolscope why`.
//!
//! Each failed allocation becomes an [`Oom`], and a process that was killed a [`Kill`]. A trace with
//! neither gets the same [`Account`] of its peak. [`Resident`] does that for the whole process.

mod account;
mod cause;
mod idle;
mod kill;
mod outside;
mod parts;
pub mod pasted;
mod resident;
mod roles;

use poolscope_schema::note::Pool;
use poolscope_schema::{Event, Kind, PoolId};
use serde::Serialize;

pub use account::{Account, PinnedMemory};
pub use cause::{Cause, Verdict};
pub use kill::{Kill, Reading};
pub use parts::Parts;
pub use resident::{Resident, ResidentFix, Share};

use super::role_advice::Usage;
use crate::analysis::casualty::Casualty;
use crate::analysis::library_errors::LibraryError;
use crate::analysis::moment::{Moment, outlined_failures};
use crate::analysis::outcome::{self, Outcome, Status};
use crate::analysis::process;
use crate::analysis::sites::Stacks;
use crate::replay::{
    Dialect, Failure, Fidelity, Limits, Remedies, Remedy, Replayer, recorded_settings,
};
use crate::scan::Progress;
use crate::trace::Trace;
use crate::units::{counted, size};
use crate::{Error, Result};
use account::Accountant;

/// Of a pool's failures, this many of the last are explained, besides the featured one.
const MAX_FAILURES: usize = 1000;
/// This many of the last get holders and headroom too, which take passes over the trace.
const MAX_DETAILED: usize = 4;

#[derive(Debug, Clone, Default)]
pub struct Request {
    /// `None` is every pool that failed, or else the one with the highest peak.
    pub pool: Option<PoolId>,
    /// The failure to feature, counted from 1; `None` is the last.
    pub failure: Option<u64>,
    /// The device's whole memory, if the trace does not say.
    pub device_bytes: Option<u64>,
    /// The user asked for the whole process, so it is an error if the trace has no census.
    pub of_process: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Why {
    pub path: String,
    #[serde(flatten)]
    pub outcome: Outcome,
    /// In order.
    pub ooms: Vec<Oom>,
    /// The index of the one to read first.
    pub featured: Option<usize>,
    /// All failed allocations, those missing from `ooms` too.
    pub failures: u64,
    pub kill: Option<Kill>,
    /// Where no failure could be explained.
    pub peak: Option<Account>,
    /// What a training job's tensors were for at that failure, kill or peak.
    pub roles: Option<Usage>,
    /// `None` if the trace has no census.
    pub process: Option<Resident>,
    /// The process tells more than any pool, and should be read first.
    #[serde(skip)]
    pub process_leads: bool,
    /// Of a run, the processes that failed, in the order in which they did.
    pub failed_processes: Vec<Casualty>,
    pub remarks: Vec<String>,
}

/// One failed allocation.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Oom {
    /// Counted from 1.
    pub number: u64,
    /// 0 for a library's request, whose size is unknown.
    #[serde(serialize_with = "null_if_zero")]
    pub request_bytes: u64,
    /// The request was not the pool's, but that of CUDA or of one of its libraries.
    pub library_error: Option<LibraryError>,
    pub stream: Option<u64>,
    pub private_pool: Option<String>,
    #[serde(flatten)]
    pub verdict: Verdict,
    #[serde(flatten)]
    pub account: Account,
    /// The allocator's settings, if its history could be replayed.
    pub recorded_conf: Option<String>,
    #[serde(flatten)]
    pub remedy: Remedy,
    pub fidelity: Option<Fidelity>,
    /// Why there was no replay.
    pub not_replayed: Option<String>,
    #[serde(skip)]
    pub begins_mid_run: bool,
}

fn null_if_zero<S: serde::Serializer>(bytes: &u64, out: S) -> std::result::Result<S::Ok, S::Error> {
    Some(bytes).filter(|&&bytes| bytes > 0).serialize(out)
}

impl Why {
    pub fn of(trace: &Trace, request: &Request, progress: &Progress) -> Result<Why> {
        let meta = trace.meta();
        let mut why = Why {
            path: trace.path().display().to_string(),
            outcome: Outcome::of(trace),
            ooms: Vec::new(),
            featured: None,
            failures: 0,
            kill: None,
            peak: None,
            roles: None,
            process: None,
            process_leads: false,
            failed_processes: Vec::new(),
            remarks: Vec::new(),
        };
        let library_error = why.library_error(trace);
        why.explain_failures(trace, request, library_error.is_some(), progress)?;
        if let Some(error) = library_error {
            why.explain_outside(trace, request, error)?;
        }
        if request.of_process || process::has_census(trace) {
            match Resident::of(trace, &why.outcome) {
                Ok(resident) => why.process = Some(resident),
                Err(error) if request.of_process => return Err(error),
                Err(error) => why.remarks.push(error.to_string()),
            }
        }

        let Outcome { status, oom_killed, .. } = why.outcome;
        let at_end = why.process.as_ref().filter(|own| own.is_at_end);
        // A program may report that memory ran out where the trace did not see it happen.
        let is_unseen = status == Status::Oom && why.failures == 0 && library_error.is_none();
        if oom_killed || status == Status::Killed || is_unseen {
            why.kill = Some(Kill::of(trace, request.pool, &why.outcome, at_end, &mut why.remarks));
        }
        let pool = request.pool.map_or_else(|| outcome::main_pool(trace), |id| meta.pool(id));
        let is_told = |pool: &Pool| {
            why.kill.as_ref().is_some_and(|kill| kill.pool.as_ref() == Some(&pool.name))
        };
        if why.ooms.is_empty() && !oom_killed && !pool.is_some_and(is_told) {
            match pool {
                Some(pool) => why.peak = Some(why.account_for_peak(trace, pool, request)?),
                None if why.process.is_some() => {}
                None if why.kill.is_none() && !meta.samples.is_empty() => {
                    why.kill = Some(Kill::of(trace, None, &why.outcome, None, &mut why.remarks));
                }
                None if why.kill.is_none() => {
                    let help = "record with `poolscope record`; `trend` and `plot` take a series";
                    return Err(Error::lacks(trace.path(), "pools and no samples", help));
                }
                None => {}
            }
        }
        if let Some(resident) = &mut why.process {
            // After `attach`, only the census has seen all of the memory.
            let is_partial = |pool| trace.meta().is_attached() || resident.outweighs(trace, pool);
            let is_story = why.kill.is_some() || (why.failures == 0 && pool.is_none_or(is_partial));
            why.process_leads = request.of_process || (request.pool.is_none() && is_story);
            why.remarks.append(&mut resident.remarks);
        }
        why.add_roles(trace, request);
        let mut seen = foldhash::HashSet::default();
        why.remarks.retain(|remark| seen.insert(remark.clone()));
        Ok(why)
    }

    fn explain_failures(
        &mut self,
        trace: &Trace,
        request: &Request,
        ends_outside: bool,
        progress: &Progress,
    ) -> Result<()> {
        let count =
            |pool: &Pool| trace.pool_summary(pool.id).map_or(0, |own| own.count(Kind::Failed));
        let wanted = |pool: &&Pool| count(pool) > 0 && request.pool.is_none_or(|id| id == pool.id);
        let mut cases = Vec::new();
        for pool in trace.meta().pools.iter().filter(wanted) {
            self.failures = self.failures.saturating_add(count(pool));
            cases.push(Case::open(trace, pool, request, progress)?);
            self.remarks.extend(Dialect::of(trace, pool).remarks);
        }
        let mut seqs: Vec<u64> = cases
            .iter()
            .flat_map(|case| &case.limits.failures)
            .map(|failure| failure.event.seq)
            .collect();
        seqs.sort_unstable();
        let lost = self.failures.saturating_sub(seqs.len() as u64);
        if lost > 0 {
            let lost = counted(lost, "failed allocation");
            self.remarks.push(format!("the trace counts {lost} whose events it no longer holds"));
        }
        let featured = match request.failure {
            None => seqs.last(),
            Some(number) if ends_outside && number.checked_sub(1) == Some(self.failures) => None,
            Some(number) => {
                let found =
                    number.checked_sub(lost.saturating_add(1)).and_then(|at| seqs.get(at as usize));
                let (what, help) = match number {
                    1.. if number <= lost => (
                        format!("event of failure {number}"),
                        format!(
                            "the disk budget took it; for the first two, try `poolscope top --at oom:{number}`"
                        ),
                    ),
                    _ => (
                        format!("failure {number}"),
                        format!("it has {}", counted(self.failures, "failed allocation")),
                    ),
                };
                Some(found.ok_or_else(|| Error::lacks(trace.path(), what, help))?)
            }
        };

        for case in &cases {
            let failures = case.limits.failures.iter().rev().enumerate().rev();
            let is_featured = |failure: &Failure| Some(&failure.event.seq) == featured;
            let failures: Vec<_> =
                failures.filter(|&(age, f)| age < MAX_FAILURES || is_featured(f)).collect();
            let stacks = Stacks::resolve(trace, failures.iter().filter_map(|(_, f)| f.event.stack));
            self.remarks.extend_from_slice(stacks.remarks());
            let mut accountant = Accountant::new(trace, case.pool, &stacks);
            for (age, failure) in failures {
                let number = lost + 1 + seqs.partition_point(|&seq| seq < failure.event.seq) as u64;
                let detailed = age < MAX_DETAILED || is_featured(failure);
                self.ooms.push(case.explain(trace, &mut accountant, failure, number, detailed)?);
                if is_featured(failure) {
                    self.remarks.append(&mut accountant.remarks);
                }
                accountant.remarks.clear();
            }
        }
        self.ooms.sort_by_key(|oom| oom.number);
        self.featured = self.ooms.iter().position(|oom| oom.account.seq.as_ref() == featured);
        Ok(())
    }

    /// The account of the peak, or of the last failure that a budget kept only the state of.
    fn account_for_peak(
        &mut self,
        trace: &Trace,
        pool: &Pool,
        request: &Request,
    ) -> Result<Account> {
        let moment = match outlined_failures(trace, pool.id).count() {
            0 => Moment::Peak,
            kept => Moment::Oom(Some(kept as u64)),
        };
        let position = moment.resolve(trace, pool.id)?;
        let mut event: Option<Event> = None;
        let seqs = position.next_seq.saturating_sub(1)..position.next_seq;
        trace.for_each_event(seqs, poolscope_schema::Columns::ALL, |found| event = Some(*found));
        let stacks = Stacks::resolve(trace, event.and_then(|event| event.stack));
        let mut accountant = Accountant::new(trace, pool, &stacks);
        let total_bytes = Limits::of(trace, pool, None, request.device_bytes).total_bytes;
        let mut account = accountant.account(position.next_seq, event.as_ref(), Some(moment))?;
        check_device(request, account.reserved_bytes.unwrap_or(account.allocated_bytes))?;
        account.parts.add_rest(total_bytes);
        account.moment = position.description;
        self.remarks.append(&mut accountant.remarks);
        Ok(account)
    }
}

/// One pool's failures, and what replays say of them.
struct Case<'a> {
    pool: &'a Pool,
    limits: Limits,
    remedies: std::result::Result<Remedies, String>,
}

impl<'a> Case<'a> {
    fn open(
        trace: &Trace,
        pool: &'a Pool,
        request: &Request,
        progress: &Progress,
    ) -> Result<Case<'a>> {
        let settings = recorded_settings(trace, pool).ok();
        let replayer = Replayer::new(trace, pool, request.device_bytes);
        let limits = match &replayer {
            Ok(replayer) => replayer.limits.clone(),
            Err(_) => Limits::of(trace, pool, settings.as_ref(), request.device_bytes),
        };
        for Failure { event, .. } in &limits.failures {
            let held_bytes = event.totals.reserved_bytes.unwrap_or(event.totals.allocated_bytes);
            check_device(request, held_bytes.saturating_add(event.device_free_bytes.unwrap_or(0)))?;
        }
        let remedies = match replayer {
            Ok(_) if limits.devices.is_empty() => {
                Err("the trace does not show the pool's capacity".to_owned())
            }
            Ok(replayer) => Ok(Remedies::of(replayer, trace, pool, progress)?),
            Err(_) if settings.is_none() => {
                Err("this is not PyTorch's GPU caching allocator".to_owned())
            }
            Err(error) => Err(error.to_string()),
        };
        Ok(Case { pool, limits, remedies })
    }

    fn explain(
        &self,
        trace: &Trace,
        accountant: &mut Accountant,
        failure: &Failure,
        number: u64,
        detailed: bool,
    ) -> Result<Oom> {
        let event = &failure.event;
        let moment = Moment::Seq(event.seq);
        let mut account = accountant.account(
            event.seq.saturating_add(1),
            Some(event),
            detailed.then_some(moment),
        )?;
        let verdict = Verdict::of(trace, self.pool, failure, self.limits.total_bytes);
        let is_limited = trace.meta().ulimit(self.pool.id, u64::MAX).is_some();
        let whole_bytes = if is_limited { verdict.device_bytes } else { self.limits.total_bytes };
        account.parts.add_device(failure, whole_bytes);
        account.moment = format!("failed allocation {number}");
        let remedies = self.remedies.as_ref().ok();
        let remedy = remedies.map(|remedies| remedies.remedy(failure, detailed)).transpose()?;
        Ok(Oom {
            number,
            request_bytes: event.shape.size_bytes,
            library_error: None,
            stream: event.stream,
            private_pool: event
                .private_pool
                .and_then(|id| trace.meta().private_pools.get(&id).cloned()),
            verdict,
            account,
            recorded_conf: remedies.map(|own| own.replayer.conf(&own.replayer.recorded)),
            remedy: remedy.unwrap_or_default(),
            fidelity: remedies.map(|remedies| remedies.fidelity.clone()),
            begins_mid_run: remedies.is_some_and(|remedies| remedies.replayer.begins_mid_run()),
            not_replayed: self.remedies.as_ref().err().cloned(),
        })
    }
}

/// Refuses a device too small for what the trace shows on it.
fn check_device(request: &Request, seen_bytes: u64) -> Result<()> {
    match request.device_bytes {
        Some(bytes) if bytes < seen_bytes => Err(Error::usage(
            format!(
                "the device cannot have had only {}: the trace shows {} on it",
                size(bytes),
                size(seen_bytes)
            ),
            "give the whole device's memory; to try a smaller one, use `poolscope replay --capacity`",
        )),
        _ => Ok(()),
    }
}
