//! A pool's history, made ready to be replayed under any settings.

use std::io;
use std::ops::Range;

use poolscope_schema::fact::Allocator;
use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Flags, Kind};
use rayon::prelude::*;

use super::caching::{Caching, Settings, TieBreak};
use super::dialect::Dialect;
use super::follow::{Followed, MAX_LANES, follow};
use super::opening::Opening;
use super::policy::Device;
use super::room::Limits;
use super::run::{Plan, Replayed, Start, run};
use crate::pytorch_settings::ASCEND_PADDING_BYTES;
use crate::trace::Trace;
use crate::{Error, Result};

pub struct Replayer {
    /// The settings that the recording ran under, as stated or as they fit it best.
    pub recorded: Settings,
    pub tie_break: TieBreak,
    pub limits: Limits,
    /// The events that are replayed.
    pub seqs: Range<u64>,
    pub(super) followed: Followed,
    pub(super) opening_was_inferred: bool,
    pub dialect: Dialect,
}

/// The settings that a pool says it ran under. Fails unless it is a caching allocator's.
pub fn recorded_settings(trace: &Trace, pool: &Pool) -> Result<Settings> {
    let refusal = |reason: String| {
        Error::usage(
            format!("cannot replay pool {} of {}: {reason}", pool.name, trace.path().display()),
            "replay takes a recorded heap (`--pool heap`), a PyTorch memory snapshot, or a \
             gpu:N pool of a profiler trace or a recording; `why` and `top` work on any pool",
        )
    };
    let padding_bytes = match (trace.meta().description(pool.id).allocator, pool.allocator.as_str())
    {
        (Allocator::PytorchCaching, _) => 0,
        (Allocator::PytorchCachingAscend, _) => ASCEND_PADDING_BYTES,
        (_, "") => return Err(refusal("it is not PyTorch's caching allocator".to_owned())),
        (_, other) => {
            return Err(refusal(format!("it is {other}'s, not PyTorch's caching allocator")));
        }
    };
    let settings = Settings::recorded(&Dialect::of(trace, pool).stated)
        .map_err(|cause| refusal(cause.to_string()))?;
    Ok(Settings { padding_bytes, ..settings })
}

impl Replayer {
    /// `total_bytes` is the device's size, where the user knows it.
    pub fn new(trace: &Trace, pool: &Pool, total_bytes: Option<u64>) -> Result<Replayer> {
        let mut stated = recorded_settings(trace, pool)?;
        let allocations = trace.pool_summary(pool.id).map_or(0, |own| own.count(Kind::Allocate));
        if allocations > 0 && !trace.has(Columns::ADDRESS) {
            return Err(Error::lacks(
                trace.path(),
                "block addresses, so frees cannot be paired with their allocations",
                "use a PyTorch memory snapshot, or a profiler trace from a newer PyTorch",
            ));
        }
        let opening = Opening::recorded(trace, pool);
        let is_told = |(key, value): &(String, String)| {
            key == "expandable_segments" || value.contains("expandable_segments")
        };
        let (dialect, mut others) = (Dialect::of(trace, pool), Vec::new());
        if !dialect.stated.iter().any(is_told) {
            let expandable = opening.segments.iter().any(|s| s.flags.has(Flags::EXPANDABLE));
            stated.expandable_segments = expandable;
            others.push(Settings { expandable_segments: !expandable, ..stated.clone() });
        }
        let plain = Settings { padding_bytes: stated.padding_bytes, ..Settings::default() };
        others.extend(dialect.is_doubtful.then_some(plain));

        let attempt = |settings: &Settings, tie_break: TieBreak| {
            let limits = Limits::of(trace, pool, Some(settings), total_bytes);
            let inferred =
                opening.lacks_segments().then(|| opening.clone().inferred(trace, pool, settings));
            let start = inferred.as_ref().unwrap_or(&opening);
            let followed = follow(trace, pool, start, &limits, settings, tie_break);
            Ok(Replayer {
                followed: followed.map_err(scratch_error)?,
                recorded: settings.clone(),
                tie_break,
                dialect: dialect.clone(),
                limits,
                seqs: opening.seq..trace.end_seq().max(opening.seq),
                opening_was_inferred: inferred.is_some(),
            })
        };
        // Where several guesses fit equally well, the first stands.
        let tie_breaks = dialect.tie_breaks();
        let mut best: Replayer = attempt(&stated, tie_breaks[0])?;
        for (settings, tried) in [(&stated, 1)].into_iter().chain(others.iter().zip([0, 0])) {
            if best.followed.matched == best.followed.allocations {
                break;
            }
            let guesses = tie_breaks[tried..].par_iter().map(|&tie| attempt(settings, tie));
            for guess in guesses.collect::<Result<Vec<Replayer>>>()? {
                if guess.followed.matched > best.followed.matched {
                    best = guess;
                }
            }
        }
        if best.followed.too_many_lanes {
            return Err(Error::usage(
                format!("pool {} uses more than {MAX_LANES} streams and private pools", pool.name),
                "that is beyond what can be replayed; `blocks` and `top` still work",
            ));
        }
        Ok(best)
    }

    /// The settings as this job's PyTorch takes them.
    pub fn conf(&self, settings: &Settings) -> String {
        self.dialect.conf(settings, &self.recorded)
    }

    /// True if the history begins with memory already in use, outside the private pools, which are
    /// never re-laid.
    pub fn begins_mid_run(&self) -> bool {
        let script = &self.followed.script;
        let mut lanes =
            script.opening.extents.iter().map(|own| script.lanes[usize::from(own.lane)]);
        lanes.any(|lane| lane.private_pool.is_none()) || script.unseen_bytes > 0
    }

    /// A whole replay, in which the opening state is re-laid unless the settings are the recorded.
    pub(super) fn plan<'a>(&self, settings: &Settings, devices: &'a [(u64, Device)]) -> Plan<'a> {
        let relay = self.begins_mid_run() && *settings != self.recorded;
        let start = if relay { Start::Relaid } else { Start::Recorded };
        Plan { devices, spare_bytes: 0, start, last_seq: u64::MAX }
    }

    pub(super) fn run(&self, settings: &Settings, plan: Plan) -> Result<Replayed> {
        self.watch(settings, plan, |_, _| ())
    }

    /// `watch` gets each step's sequence id, and the reserved total after it.
    pub(super) fn watch(
        &self,
        settings: &Settings,
        plan: Plan,
        watch: impl FnMut(u64, u64),
    ) -> Result<Replayed> {
        let mut policy = Caching::new(settings.clone(), self.tie_break);
        policy.flushing_pools.clone_from(&self.followed.flushing_pools);
        run(&self.followed.script, &mut policy, plan, watch).map_err(scratch_error)
    }
}

fn scratch_error(cause: io::Error) -> Error {
    Error::write(&std::env::temp_dir(), cause)
}
