//! Predicts a large run from small ones: the value behind `poolscope fit`.
//!
//! The runs' events are matched, each tensor's size is scaled by itself, and the result goes through
//! the model of the caching allocator. Scaling the peak alone would mislead, because the peak moves
//! to another event as the batch grows.

mod forecast;
mod growth;
mod history;
mod loops;
mod matching;
mod model;
mod reductions;
mod runs;

use serde::Serialize;

pub use forecast::{MOST_VALUE, Prediction};
pub use runs::Run;

use self::forecast::Forecast;
use self::history::History;
use self::model::Model;
use crate::replay::caching::{GRANULE_BYTES, Settings};
use crate::replay::policy::Device;
use crate::replay::{Dialect, Replayer};
use crate::units::{percent, size};
use crate::{Error, Result};

/// Runs match if each has this share of its allocations in the other.
const LEAST_MATCHED_SHARE: f64 = 0.9;
/// A prediction for more than this many times the recorded value gets a remark.
const FARTHEST_FACTOR: u64 = 200;
/// A doubt that concerns more than this part of a peak gets a remark.
const DOUBT_DIVISOR: u64 = 50;

#[derive(Debug, Clone, Default)]
pub struct Question {
    /// The name of what is varied.
    pub label: String,
    /// The values to predict. With none, some are chosen.
    pub at: Vec<u64>,
    pub capacity_bytes: Option<u64>,
    /// The allocator's settings, if not the recorded ones.
    pub settings: Option<Settings>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fit {
    pub vary: String,
    pub pool: String,
    pub runs: Vec<Recorded>,
    pub conf: String,
    pub capacity_bytes: Option<u64>,
    /// `None` without a capacity, and 0 if nothing fits.
    pub largest_fitting: Option<u64>,
    /// The largest value below that one which does not fit, because of fragmentation.
    pub smaller_that_fails: Option<u64>,
    pub better_setting: Option<BetterSetting>,
    pub predictions: Vec<Prediction>,
    /// How the largest run was predicted from the others.
    pub check: Option<Check>,
    /// The share of the runs' allocations that were matched.
    pub matched_share: f64,
    /// The runs were on the CPU, and stand for a GPU's.
    pub from_cpu: bool,
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Recorded {
    pub path: String,
    pub value: u64,
    pub peak_allocated_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct BetterSetting {
    pub conf: String,
    /// To paste into a shell.
    pub line: String,
    pub largest_fitting: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Check {
    pub value: u64,
    pub predicted_bytes: u64,
    pub recorded_bytes: u64,
}

impl Check {
    /// By what part of the recorded peak the prediction is too high.
    pub fn error(&self) -> f64 {
        self.predicted_bytes as f64 / self.recorded_bytes.max(1) as f64 - 1.0
    }
}

impl Fit {
    pub fn of(runs: &[Run], question: &Question) -> Result<Fit> {
        let label = &question.label;
        let mut runs = runs.to_vec();
        runs.sort_by_key(|run| run.value);
        check_question(&runs, question)?;
        let (histories, mut remarks) = runs::histories(&runs, label)?;
        // Of four runs or more, the largest is held out, and the three before it make the model.
        let end = if runs.len() > 3 { runs.len() - 1 } else { runs.len() };
        let model_of =
            |end: usize| Model::of(&histories[end.saturating_sub(3)..end - 1], &histories[end - 1]);
        let (model, last) = (model_of(end), runs[end - 1]);
        let guessed = model.is_guessed.iter().filter(|&&is_guessed| is_guessed).count();
        let matched_share =
            model.found_share.min(1.0 - guessed as f64 / model.is_guessed.len().max(1) as f64);
        if matched_share < LEAST_MATCHED_SHARE {
            let how = format!("only {} of their allocations are the same", percent(matched_share));
            return Err(runs::mismatch(&runs[end.saturating_sub(3)], &last, &how, label));
        }

        let (pool, from_cpu) = (last.declared(), !last.is_on_device());
        let replayer = (!from_cpu).then(|| Replayer::new(last.trace, &pool, None)).transpose()?;
        let recorded = replayer.as_ref().map(|own| own.recorded.clone()).unwrap_or_default();
        let dialect = Dialect::of(last.trace, &pool);
        let forecast = Forecast {
            model: &model,
            settings: question.settings.clone().unwrap_or(recorded.clone()),
            tie_break: replayer.as_ref().map_or(dialect.tie_breaks()[0], |own| own.tie_break),
            is_host: from_cpu,
        };
        let rehearsal = (runs.len() == 3 && !model.is_curved()).then(|| model_of(2));
        let checked = rehearsal.as_ref().or((runs.len() > 3).then_some(&model));
        let check = checked.and_then(|model| {
            let History { value, peak_allocated_bytes: recorded_bytes, .. } = *histories.last()?;
            let predicted =
                Forecast { model, settings: recorded.clone(), ..forecast }.predict(value, None)?;
            Some(Check { value, predicted_bytes: predicted.peak_allocated_bytes, recorded_bytes })
        });

        let capacity_bytes = question.capacity_bytes;
        let mut fit = Fit {
            vary: label.clone(),
            pool: pool.name.clone(),
            runs: (runs.iter().zip(&histories))
                .map(|(run, own)| Recorded {
                    path: run.trace.path().display().to_string(),
                    value: run.value,
                    peak_allocated_bytes: own.peak_allocated_bytes,
                })
                .collect(),
            conf: dialect.conf(&forecast.settings, &recorded),
            capacity_bytes,
            largest_fitting: None,
            smaller_that_fails: None,
            better_setting: None,
            predictions: Vec::new(),
            check,
            matched_share,
            from_cpu,
            remarks: Vec::new(),
        };
        if let Some(capacity_bytes) = capacity_bytes {
            let expandable = Settings { expandable_segments: true, ..forecast.settings.clone() };
            let mut others = replayer.as_ref().map_or(vec![expandable], Replayer::candidates);
            others.retain(|own| *own != forecast.settings && dialect.accepts(own, &recorded));
            fit.better_setting =
                fit.search(&forecast, others, capacity_bytes).map(|(settings, more)| {
                    let conf = dialect.conf(&settings, &recorded);
                    BetterSetting { line: dialect.line(&conf), conf, largest_fitting: more }
                });
        }
        for value in if question.at.is_empty() { fit.telling_values() } else { question.at.clone() }
        {
            fit.predictions.push(forecast.predict(value, capacity_bytes).ok_or_else(|| {
                Error::usage(
                    format!("{label} {value} is too large to predict"),
                    "give a smaller value to --at",
                )
            })?);
        }
        remarks.extend(fit.doubts(&model, pool.has_request_sizes));
        Ok(Fit { remarks, ..fit })
    }

    /// Finds the largest value that fits. Returns the one of `others` that fits more, with its value.
    fn search(
        &mut self,
        forecast: &Forecast,
        others: Vec<Settings>,
        capacity_bytes: u64,
    ) -> Option<(Settings, u64)> {
        let ceiling = forecast.ceiling(capacity_bytes);
        let largest = match ceiling {
            MOST_VALUE.. if forecast.fits(ceiling, capacity_bytes) => ceiling,
            _ => forecast.largest(0, ceiling, capacity_bytes).unwrap_or(0),
        };
        self.largest_fitting = Some(largest);
        let below = (1..=20).map(|percent| largest - (largest * percent).div_ceil(100));
        self.smaller_that_fails =
            below.filter(|&value| value > 0).find(|&value| !forecast.fits(value, capacity_bytes));

        // The simplest come first, and a later one must be clearly better.
        let mut better: Option<(Settings, u64)> = None;
        for settings in others {
            let best = better.as_ref().map_or(largest, |own| own.1);
            let other = Forecast { settings, ..*forecast };
            if let Some(more) = other.largest(best + best / DOUBT_DIVISOR, ceiling, capacity_bytes)
            {
                better = Some((other.settings, more));
            }
        }
        better
    }

    /// Powers of two above the runs' values, up to and with the largest that fits.
    fn telling_values(&self) -> Vec<u64> {
        let recorded = self.runs.last().map_or(1, |run| run.value);
        let powers =
            (0..MOST_VALUE.ilog2()).map(|power| 1 << power).filter(|&value| value > recorded);
        let Some(largest) = self.largest_fitting else { return powers.take(5).collect() };
        let below: Vec<u64> = powers.filter(|&value| value < largest).collect();
        below[below.len().saturating_sub(3)..].iter().copied().chain([largest.max(1)]).collect()
    }

    fn doubts(&self, model: &Model, has_request_sizes: bool) -> Vec<String> {
        let (label, mut doubts) = (&self.vary, Vec::new());
        let Some(most) = self.predictions.iter().max_by_key(|own| own.value) else { return doubts };
        let matters = |bytes: u64| bytes > most.peak_allocated_bytes / DOUBT_DIVISOR;
        if let Some(check) =
            self.check.as_ref().filter(|check| check.error().abs() > 1.0 / DOUBT_DIVISOR as f64)
        {
            doubts.push(format!(
                "the prediction for the run with {label} {} is off by {}, so do not rely on the others; sequences of varying length, or kernels that change with the size, can cause this",
                check.value,
                percent(check.error().abs())
            ));
        }
        if matters(most.guessed_bytes) {
            doubts.push(format!(
                "{} of the peak at {label} {} is a guess: only one run has those tensors, and they are taken to grow in proportion",
                size(most.guessed_bytes),
                most.value
            ));
        }
        if matters(most.steep_bytes) {
            doubts.push(format!(
                "some tensors grew faster than {label}, so the predictions may be too low; add a run with another value, and give every batch the same length"
            ));
        }
        if model
            .growths
            .iter()
            .all(|growth| growth.at(most.value.max(model.history.value) * 2) == growth.at(1))
            && !model.has_loops()
        {
            doubts.push(format!(
                "no tensor's size depends on {label}: check that the program really used each value"
            ));
        }
        if most.value / model.history.value > FARTHEST_FACTOR {
            doubts.push(format!(
                "{label} {} is over {FARTHEST_FACTOR} times the largest run's, so a tensor that was too small to notice may matter there; add a run with a larger {label}",
                most.value
            ));
        }
        // A parabola magnifies the rounding far more than a line does.
        if !has_request_sizes && (self.capacity_bytes.is_some() || model.is_curved()) {
            doubts.push("the runs have only the rounded sizes of their temporaries; record them with `--exact` for a closer prediction".to_owned());
        }
        doubts
    }
}

fn check_question(runs: &[Run], question: &Question) -> Result<()> {
    let label = &question.label;
    if runs.len() < 2 || runs.windows(2).any(|pair| pair[0].value == pair[1].value) {
        return Err(Error::usage(
            format!("fit needs two runs or more, each with another {label}"),
            format!(
                "`poolscope fit --vary {label} --values 2,3 -- python train.py --{label} {{{label}}}` records them"
            ),
        ));
    }
    let mut values = runs.iter().map(|run| &run.value).chain(&question.at);
    if let Some(value) = values.find(|value| !(1..=MOST_VALUE).contains(value)) {
        return Err(Error::usage(
            format!("{label} cannot be {value}"),
            format!("give a value from 1 to {MOST_VALUE}"),
        ));
    }
    let sizes = GRANULE_BYTES..=Device::UNLIMITED.capacity_bytes;
    match question.capacity_bytes.filter(|bytes| !sizes.contains(bytes)) {
        Some(bytes) => Err(Error::usage(
            format!("no device has a capacity of {}", size(bytes)),
            "give a size with its unit: --capacity 24GiB",
        )),
        None => Ok(()),
    }
}
