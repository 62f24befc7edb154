//! The settings that get past a failed request.
//!
//! Getting past it proves little if the recorded settings do so too in the same kind of replay, as
//! happens when a re-laid start has wiped out the fragmentation. A setting then counts only if it
//! also works with the recorded gaps kept.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use poolscope_schema::note::Pool;
use rayon::prelude::*;
use serde::Serialize;

use super::caching::{Settings, as_expandable};
use super::policy::{Device, Layout};
use super::run::{Plan, Replayed, Start};
use super::search::{lowest, precision_bytes};
use super::{Failure, Fidelity, Replayer, Room};
use crate::Result;
use crate::scan::Progress;
use crate::trace::Trace;

/// A replay that misses the failure is made to meet it by taking away at most this part of the room.
const MAX_SQUEEZE_DIVISOR: u64 = 20;

pub struct Remedies {
    pub replayer: Replayer,
    pub fidelity: Fidelity,
    round: Round,
    /// The recorded settings without a cap that the program set by a call.
    uncapped: Option<Replayed>,
    /// The opening state, as expandable segments.
    joined: Layout,
}

/// Every useful setting, replayed once with the same room.
struct Round {
    spare_bytes: i64,
    baseline: Replayed,
    /// The recorded settings from a re-laid start.
    control: Replayed,
    others: Vec<Alternative>,
}

struct Alternative {
    settings: Settings,
    outcome: Replayed,
    /// With the recorded gaps kept, if the history begins mid-run.
    with_gaps: Option<Replayed>,
}

/// What can be done about one failure.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Remedy {
    /// Most headroom first.
    pub fixes: Vec<Fix>,
    /// Without fixes: expandable segments, if they got past it in a replay that proves nothing.
    pub unproven_fix: Option<Fix>,
    pub settings_tried: usize,
    /// False if the recorded settings get past the request too, so that replays cannot tell.
    pub replay_is_decisive: bool,
    /// Lifting a cap that the program set by a call gets past the request.
    pub fits_without_cap: Option<bool>,
    /// Where nothing fixes it.
    pub shortfall: Option<Shortfall>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fix {
    pub conf: String,
    /// To paste into a shell.
    pub line: String,
    /// How much more memory could have been in use, all along, with the request still served.
    pub headroom_bytes: Option<u64>,
}

/// The least extra room with which a replay got past the request.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Shortfall {
    pub bytes: u64,
    pub conf: String,
    /// The same under the recorded settings.
    pub as_recorded_bytes: Option<u64>,
}

impl Round {
    fn play(
        replayer: &Replayer,
        joined: &Layout,
        spare_bytes: i64,
        progress: &Progress,
    ) -> Result<Round> {
        let (recorded, mid_run) = (&replayer.recorded, replayer.begins_mid_run());
        let plan =
            |settings| Plan { spare_bytes, ..replayer.plan(settings, &replayer.limits.devices) };
        let from = |settings, start| replayer.run(settings, Plan { start, ..plan(recorded) });
        let baseline = from(recorded, Start::Recorded)?;
        let control = if mid_run { from(recorded, Start::Relaid)? } else { baseline.clone() };
        let candidates = replayer.candidates();
        progress.expect(candidates.len() as u64 - 1);
        let others = candidates[1..].par_iter().map(|settings| {
            let start = start_with_gaps(recorded, settings, joined).filter(|_| mid_run);
            let with_gaps = start.map(|start| from(settings, start)).transpose()?;
            let outcome = replayer.run(settings, plan(settings))?;
            progress.advance(1);
            Ok(Alternative { settings: settings.clone(), outcome, with_gaps })
        });
        Ok(Round { spare_bytes, baseline, control, others: others.collect::<Result<_>>()? })
    }
}

impl Remedies {
    pub fn of(
        replayer: Replayer,
        trace: &Trace,
        pool: &Pool,
        progress: &Progress,
    ) -> Result<Remedies> {
        let (recorded, devices) = (&replayer.recorded, &replayer.limits.devices[..]);
        let script = &replayer.followed.script;
        let joined = as_expandable(&script.opening, &script.lanes);
        let round = Round::play(&replayer, &joined, 0, progress)?;
        let lifted: Vec<_> = devices
            .iter()
            .map(|&(seq, device)| (seq, Device { limit_bytes: None, ..device }))
            .collect();
        let uncapped =
            (lifted != devices).then(|| replayer.run(recorded, replayer.plan(recorded, &lifted)));
        Ok(Remedies {
            uncapped: uncapped.transpose()?,
            fidelity: Fidelity::of(&replayer, trace, pool, &round.baseline),
            replayer,
            round,
            joined,
        })
    }

    /// With `measure`, also searches for the fixes' headroom, or for the shortfall.
    pub fn remedy(&self, failure: &Failure, measure: bool) -> Result<Remedy> {
        let (seq, recorded) = (failure.event.seq, &self.replayer.recorded);
        let squeezed = if measure { self.squeezed(failure)? } else { None };
        let round = squeezed.as_ref().unwrap_or(&self.round);
        let reproduced = !round.baseline.got_past(seq);
        let decisive = reproduced && !round.control.got_past(seq);
        let passing = round.others.par_iter().filter(|other| other.outcome.got_past(seq));
        let fixes = passing.filter_map(|Alternative { settings, with_gaps, .. }| {
            let with_gaps = with_gaps.as_ref().filter(|run| reproduced && run.got_past(seq));
            let mut plan = Plan { spare_bytes: round.spare_bytes, ..self.plan(settings, seq) };
            if with_gaps.is_some() {
                plan.start = start_with_gaps(recorded, settings, &self.joined)?;
            }
            (decisive || with_gaps.is_some()).then(|| {
                let spare =
                    if measure { self.least_spare(settings, plan, failure, true)? } else { None };
                Ok(self.fix(settings, spare.map(i64::unsigned_abs)))
            })
        });
        let mut fixes: Vec<Fix> = fixes.collect::<Result<_>>()?;
        let (all, recorded_conf) = (fixes.clone(), self.replayer.conf(recorded));
        fixes.retain(|fix| !all.iter().any(|other| other.makes_needless(fix, &recorded_conf)));
        fixes.sort_by_key(|fix| Reverse(fix.headroom_bytes));
        let expands = |other: &&Alternative| {
            other.settings.expandable_segments && !recorded.expandable_segments
        };
        let changed = |other: &&Alternative| {
            changes(&recorded_conf, &self.replayer.conf(&other.settings)).len()
        };
        let unproven = self.round.others.iter().filter(expands).min_by_key(changed);
        let mut unproven = unproven.filter(|_| fixes.is_empty());
        if let Some(other) = unproven.filter(|other| !other.outcome.got_past(seq))
            && !(measure && self.passes_with_most_room(&other.settings, failure)?)
        {
            unproven = None;
        }
        let wanted = measure && reproduced && squeezed.is_none() && fixes.is_empty();
        Ok(Remedy {
            fixes,
            unproven_fix: unproven.map(|other| self.fix(&other.settings, None)),
            settings_tried: round.others.len(),
            replay_is_decisive: decisive,
            fits_without_cap: self.uncapped.as_ref().map(|run| run.got_past(seq)),
            shortfall: if wanted { self.shortfall(failure, decisive)? } else { None },
        })
    }

    /// Where the capacity is known only as a range, replays take its lower end. This tries the upper.
    fn passes_with_most_room(&self, settings: &Settings, failure: &Failure) -> Result<bool> {
        let Some(room) = failure.room.filter(Room::is_vague) else { return Ok(false) };
        let spare_bytes =
            (room.most_bytes - room.least_bytes).min(Device::UNLIMITED.capacity_bytes);
        let plan =
            Plan { spare_bytes: spare_bytes as i64, ..self.plan(settings, failure.event.seq) };
        Ok(self.replayer.run(settings, plan)?.got_past(failure.event.seq))
    }

    /// Where an inexact replay serves the request under the recorded settings too, a round with just
    /// so much less room that it does not.
    fn squeezed(&self, failure: &Failure) -> Result<Option<Round>> {
        let (seq, recorded) = (failure.event.seq, &self.replayer.recorded);
        let Some(room) = failure.room.filter(|_| self.round.baseline.got_past(seq)) else {
            return Ok(None);
        };
        let least = self.least_spare(recorded, self.plan(recorded, seq), failure, true)?;
        let spare_bytes =
            least.map(|bytes| bytes.saturating_sub_unsigned(precision_bytes(room.least_bytes)));
        let spare_bytes = spare_bytes
            .filter(|bytes| bytes.unsigned_abs() <= room.least_bytes / MAX_SQUEEZE_DIVISOR);
        let play = |bytes| Round::play(&self.replayer, &self.joined, bytes, &Progress::default());
        spare_bytes.map(play).transpose()
    }

    fn shortfall(&self, failure: &Failure, decisive: bool) -> Result<Option<Shortfall>> {
        let recorded = &self.replayer.recorded;
        // The plain and the expandable allocator come first, and are the ones to beat.
        let others = self
            .round
            .others
            .iter()
            .take(if decisive { 2 } else { 0 })
            .map(|other| &other.settings);
        let contenders: Vec<&Settings> = [recorded].into_iter().chain(others).collect();
        let needs = contenders.par_iter().map(|settings| {
            let plan = self.plan(settings, failure.event.seq);
            Ok(self.least_spare(settings, plan, failure, false)?.map(i64::unsigned_abs))
        });
        let needs: Vec<Option<u64>> = needs.collect::<Result<_>>()?;
        let found = needs
            .iter()
            .zip(contenders)
            .filter_map(|(bytes, settings)| Some(((*bytes)?, settings)));
        Ok(found.min_by_key(|&(bytes, _)| bytes).map(|(bytes, settings)| Shortfall {
            bytes,
            conf: self.replayer.conf(settings),
            as_recorded_bytes: needs[0],
        }))
    }

    fn plan(&self, settings: &Settings, last_seq: u64) -> Plan<'_> {
        Plan { last_seq, ..self.replayer.plan(settings, &self.replayer.limits.devices) }
    }

    /// The least room to add for the request to be served: at most 0 if it `passes` already.
    fn least_spare(
        &self,
        settings: &Settings,
        plan: Plan,
        failure: &Failure,
        passes: bool,
    ) -> Result<Option<i64>> {
        let Some(room) = failure.room else { return Ok(None) };
        let most_bytes = Device::UNLIMITED.capacity_bytes;
        let unit = precision_bytes(room.least_bytes);
        let units = |bytes: u64| (bytes.min(most_bytes) / unit) as i64;
        let (failing, guess) = if passes {
            (-units(room.device.capacity_bytes) - 1, 0)
        } else {
            (0, units(failure.event.shape.size_bytes) + 1)
        };
        let works = |units: i64| {
            let spare_bytes = units.saturating_mul(unit as i64).saturating_add(plan.spare_bytes);
            let plan = Plan { spare_bytes, ..plan };
            Ok(self.replayer.run(settings, plan)?.got_past(failure.event.seq))
        };
        Ok(lowest(failing, guess, works)?.map(|units| units.saturating_mul(unit as i64)))
    }

    fn fix(&self, settings: &Settings, headroom_bytes: Option<u64>) -> Fix {
        let conf = self.replayer.conf(settings);
        Fix { line: self.replayer.dialect.line(&conf), conf, headroom_bytes }
    }
}

/// How `settings` can start with the recorded gaps kept. Ordinary segments cannot be made of pages.
fn start_with_gaps<'a>(
    recorded: &Settings,
    settings: &Settings,
    joined: &'a Layout,
) -> Option<Start<'a>> {
    match (recorded.expandable_segments, settings.expandable_segments) {
        (false, true) => Some(Start::From(joined)),
        (true, false) => None,
        _ => Some(Start::Recorded),
    }
}

impl Fix {
    /// True if `other` changes all that this one does and more, for no more headroom.
    fn makes_needless(&self, other: &Fix, recorded_conf: &str) -> bool {
        self.conf != other.conf
            && changes(recorded_conf, &self.conf).is_subset(&changes(recorded_conf, &other.conf))
            && self.headroom_bytes >= other.headroom_bytes
    }
}

/// The items that only one of two settings has.
fn changes<'a>(before: &'a str, after: &'a str) -> BTreeSet<&'a str> {
    let items = |conf: &'a str| -> BTreeSet<&str> {
        conf.split(',').filter(|&item| item != "default").collect()
    };
    &items(before) ^ &items(after)
}
