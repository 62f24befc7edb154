//! Settings side by side: the value behind `poolscope replay`.

use std::cmp::Reverse;

use poolscope_schema::Columns;
use poolscope_schema::note::Pool;
use rayon::prelude::*;
use serde::Serialize;

use super::caching::{GRANULE_BYTES, Settings};
use super::policy::Device;
use super::run::{Plan, Replayed, Schedule, Start};
use super::search::{lowest, precision_bytes};
use super::{Fidelity, Replayer};
use crate::analysis::reach::Reach;
use crate::scan::Progress;
use crate::trace::Trace;
use crate::units::size;
use crate::{Error, Result};

const CURVE_POINTS: u64 = 1600;
/// Curves are drawn for this many of the best results.
const MAX_CURVES: usize = 5;

#[derive(Debug, Clone, Default)]
pub struct Question {
    /// Settings, each with its name. With none, the useful ones are tried and ranked.
    pub confs: Vec<(String, Settings)>,
    /// The memory that the pool may take, if not what the trace shows.
    pub capacity_bytes: Option<u64>,
    /// Leave out the search for the smallest capacities.
    pub quick: bool,
    pub curves: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Comparison {
    pub pool: String,
    pub fidelity: Fidelity,
    pub recorded_conf: String,
    pub recorded_peak_reserved_bytes: Option<u64>,
    /// The requests that failed in the recording.
    pub recorded_failures: u64,
    /// `None` if no limit is known. Where it changed during the run, the last.
    pub capacity_bytes: Option<u64>,
    /// The most that the live requests, a failed one included, add up to: no setting needs less.
    pub peak_demand_bytes: u64,
    /// The recorded settings, on the same capacity as the results.
    pub baseline: Trial,
    /// The recorded settings from a re-laid start: the fair match for results that were re-laid.
    pub relaid_baseline: Option<Trial>,
    /// In the order asked for, or else best first.
    pub results: Vec<Trial>,
    pub ranked: bool,
    #[serde(skip)]
    pub curves: Option<Curves>,
}

/// What one setting would have done.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Trial {
    pub conf: String,
    /// Every request was served, those that failed in the recording too.
    pub fits: bool,
    /// Up to `stopped_at_seq`, if there is one.
    pub peak_reserved_bytes: u64,
    pub smallest_capacity_bytes: Option<u64>,
    pub driver_calls: u64,
    pub cache_flushes: u64,
    pub first_failure_seq: Option<u64>,
    /// A request that the recording served and the replay could not, which ended it.
    pub stopped_at_seq: Option<u64>,
    /// How many of the recording's failed requests were served.
    pub failures_served: u64,
    /// The blocks that were live when the history began were allocated afresh.
    pub relaid: bool,
    pub is_recorded: bool,
}

/// Totals over the run. Each point is a sequence id and the highest total from there to the next.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Curves {
    pub first_seq: u64,
    pub end_seq: u64,
    /// Of the recording.
    pub first_failure_seq: Option<u64>,
    pub allocated: Vec<(u64, u64)>,
    pub reserved: Vec<(u64, u64)>,
    /// Reserved totals, by index into [`Comparison::results`].
    pub results: Vec<(usize, Vec<(u64, u64)>)>,
}

impl Comparison {
    pub fn of(
        trace: &Trace,
        pool: &Pool,
        question: &Question,
        progress: &Progress,
    ) -> Result<Comparison> {
        let most_bytes = Device::UNLIMITED.capacity_bytes;
        if let Some(bytes) =
            question.capacity_bytes.filter(|b| !(GRANULE_BYTES..=most_bytes).contains(b))
        {
            return Err(Error::usage(
                format!("no device has a capacity of {}", size(bytes)),
                format!(
                    "give a size from 2 MiB to {}, with its unit: --capacity 24GiB",
                    size(most_bytes)
                ),
            ));
        }
        let mut replayer = Replayer::new(trace, pool, None)?;
        let recorded = replayer.recorded.clone();
        let asked = question.capacity_bytes.map(|bytes| [(0, Device::of(bytes))]);
        replayer.limits.total_bytes = replayer.limits.total_bytes.or(question.capacity_bytes);
        let devices = asked.as_ref().map_or(&replayer.limits.devices[..], |asked| asked);

        let ranked = question.confs.is_empty();
        let padded = |settings: &Settings| Settings {
            padding_bytes: recorded.padding_bytes,
            ..settings.clone()
        };
        let confs: Vec<(String, Settings)> = if ranked {
            replayer
                .candidates()
                .into_iter()
                .map(|settings| (replayer.conf(&settings), settings))
                .collect()
        } else {
            question.confs.iter().map(|(name, settings)| (name.clone(), padded(settings))).collect()
        };
        let is_capped = |(_, settings): &&(String, Settings)| {
            settings.memory_fraction.is_some()
                && settings.memory_fraction != recorded.memory_fraction
        };
        if let Some((name, _)) = confs.iter().find(is_capped).filter(|_| devices.is_empty()) {
            return Err(Error::usage(
                format!(
                    "`{name}` takes a fraction of the device, whose size the trace does not give"
                ),
                "add it, as in --capacity 24GiB",
            ));
        }

        // Each distinct replay runs once: the baselines first, then the other settings.
        let relays = replayer.begins_mid_run() && confs.iter().any(|conf| conf.1 != recorded);
        let mut jobs = vec![(&recorded, Start::Recorded)];
        jobs.extend(relays.then_some((&recorded, Start::Relaid)));
        let start = if relays { Start::Relaid } else { Start::Recorded };
        jobs.extend(confs.iter().filter(|conf| conf.1 != recorded).map(|conf| (&conf.1, start)));
        progress.expect(jobs.len() as u64);
        let trials = jobs.par_iter().map(|&(settings, start)| {
            let plan = Plan { start, ..replayer.plan(settings, devices) };
            let found = replayer.trial(settings, plan, question.quick);
            progress.advance(1);
            found
        });
        let trials: Vec<(Trial, Replayed)> = trials.collect::<Result<_>>()?;
        let as_recorded = match asked {
            Some(_) => {
                replayer.run(&recorded, replayer.plan(&recorded, &replayer.limits.devices))?
            }
            None => trials[0].1.clone(),
        };
        let mut results: Vec<(Trial, &Settings)> = (confs.iter())
            .map(|(name, settings)| {
                let job = jobs.iter().position(|job| job.0 == settings).unwrap_or(0);
                (Trial { conf: name.clone(), ..trials[job].0.clone() }, settings)
            })
            .collect();
        if ranked {
            results.sort_by_key(|(trial, _)| {
                let smallest = trial.smallest_capacity_bytes.unwrap_or(u64::MAX);
                let reach = (trial.fits, trial.failures_served);
                let ended = Reverse(trial.stopped_at_seq.unwrap_or(u64::MAX));
                (Reverse(reach), smallest, ended, trial.peak_reserved_bytes, trial.driver_calls)
            });
        }
        let curves = question.curves.then(|| replayer.curves(trace, pool, &results, devices));
        Ok(Comparison {
            pool: pool.name.clone(),
            fidelity: Fidelity::of(&replayer, trace, pool, &as_recorded),
            recorded_conf: replayer.conf(&recorded),
            recorded_peak_reserved_bytes: replayer.recorded_peak_bytes(trace, pool),
            recorded_failures: replayer.limits.failures.len() as u64,
            capacity_bytes: devices.last().map(|(_, d)| d.limit_bytes.unwrap_or(d.capacity_bytes)),
            peak_demand_bytes: replayer.followed.peak_demand_bytes,
            baseline: trials[0].0.clone(),
            relaid_baseline: relays.then(|| trials[1].0.clone()),
            curves: curves.transpose()?,
            results: results.into_iter().map(|(trial, _)| trial).collect(),
            ranked,
        })
    }
}

impl Replayer {
    fn trial(&self, settings: &Settings, plan: Plan, quick: bool) -> Result<(Trial, Replayed)> {
        let outcome = self.run(settings, plan)?;
        let failures = self.limits.failures.iter();
        let trial = Trial {
            conf: self.conf(settings),
            fits: outcome.fits(),
            peak_reserved_bytes: outcome.peak_reserved_bytes,
            smallest_capacity_bytes: if quick {
                None
            } else {
                self.smallest_capacity(settings, plan, &outcome)?
            },
            driver_calls: outcome.driver_calls,
            cache_flushes: outcome.flushes,
            first_failure_seq: outcome.first_failure(),
            stopped_at_seq: outcome.stopped_at,
            failures_served: failures.filter(|failure| outcome.got_past(failure.event.seq)).count()
                as u64,
            relaid: matches!(plan.start, Start::Relaid),
            is_recorded: *settings == self.recorded,
        };
        Ok((trial, outcome))
    }

    fn smallest_capacity(
        &self,
        settings: &Settings,
        plan: Plan,
        outcome: &Replayed,
    ) -> Result<Option<u64>> {
        let unit = precision_bytes(self.followed.peak_demand_bytes);
        let most_bytes = Device::UNLIMITED.capacity_bytes;
        let units = |bytes: u64| (bytes.min(most_bytes) / unit) as i64;
        let demand = units(self.followed.peak_demand_bytes);
        let fits = |units: i64| {
            let bytes = (units as u64).saturating_mul(unit).min(most_bytes);
            Ok(self.run(settings, Plan { devices: &[(0, Device::of(bytes))], ..plan })?.fits())
        };
        let refused = match plan.devices {
            [(_, only)] if !outcome.fits() && *only == Device::of(only.capacity_bytes) => {
                units(only.capacity_bytes)
            }
            _ => 0,
        };
        let least = units(self.followed.peak_demand_bytes.saturating_sub(1)).max(refused);
        let guess = if outcome.fits() {
            units(outcome.peak_reserved_bytes) + 1
        } else {
            least + demand / 8
        };
        Ok(lowest(least, guess, fits)?.map(|units| (units as u64).saturating_mul(unit)))
    }

    fn curves(
        &self,
        trace: &Trace,
        pool: &Pool,
        results: &[(Trial, &Settings)],
        devices: &Schedule,
    ) -> Result<Curves> {
        let reach = Reach::of(trace, pool.id).seqs;
        let first_seq = self.seqs.start.max(reach.start);
        let end_seq = self.seqs.end.min(reach.end).max(first_seq);
        let width = (end_seq - first_seq).div_ceil(CURVE_POINTS).max(1);
        let add = |points: &mut Vec<(u64, u64)>, seq: u64, bytes: u64| {
            let start = seq - seq.saturating_sub(first_seq) % width;
            match points.last_mut() {
                Some((last, most)) if *last == start => *most = bytes.max(*most),
                _ => points.push((start, bytes)),
            }
        };
        let mut curves = Curves {
            first_seq,
            end_seq,
            first_failure_seq: self.limits.failures.first().map(|failure| failure.event.seq),
            ..Default::default()
        };
        trace.for_each_event(first_seq..end_seq, Columns::NONE, |event| {
            if event.shape.pool == pool.id {
                add(&mut curves.allocated, event.seq, event.totals.allocated_bytes);
                if let Some(bytes) = event.totals.reserved_bytes {
                    add(&mut curves.reserved, event.seq, bytes);
                }
            }
        });
        // A result whose curve has been drawn already, as the recorded one's has, would hide it.
        let mut drawn = vec![self.curve(&self.recorded, &self.limits.devices, add)?];
        for (index, (_, settings)) in results.iter().enumerate() {
            if curves.results.len() == MAX_CURVES {
                break;
            }
            let points = self.curve(settings, devices, add)?;
            if results.len() <= MAX_CURVES || !drawn.contains(&points) {
                drawn.push(points.clone());
                curves.results.push((index, points));
            }
        }
        Ok(curves)
    }

    fn curve(
        &self,
        settings: &Settings,
        devices: &Schedule,
        add: impl Fn(&mut Vec<(u64, u64)>, u64, u64),
    ) -> Result<Vec<(u64, u64)>> {
        let mut points = Vec::new();
        self.watch(settings, self.plan(settings, devices), |seq, bytes| {
            add(&mut points, seq, bytes)
        })?;
        Ok(points)
    }
}
