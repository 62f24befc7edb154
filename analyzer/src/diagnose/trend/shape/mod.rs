//! Is one series still growing? This is the core of the default rule.
//!
//! The series is explained twice: as well as can be done with a lasting slope, and as well as can
//! be done without one. Both explanations may use warm-up, steps, cycles and correlated noise. It is
//! growing if the first is clearly the likelier, and the rise stands out from the noise. Every bound
//! is relative to the series itself, so its scale does not matter.

mod growth;
mod model;
mod search;
mod spikes;
mod teeth;
mod term;
#[cfg(test)]
mod tests;

use serde::Serialize;

use growth::Growth;
use model::Model;
use spikes::median;
use term::Term;

/// Fewer points than this are never judged.
pub const LEAST_POINTS: usize = 10;
/// Longer series are averaged down to this, which bounds the work.
const MOST_POINTS: usize = 600;
/// How much likelier the slope must make the series, in twice the log likelihood.
const EVIDENCE: f64 = 4.0;
/// A standard error takes the model as given, though it was chosen from the same points. Widened by
/// this much, the interval holds the true slope about 95 times in 100.
const CHOICE_ALLOWANCE: f64 = 1.3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Course {
    Growing,
    /// It grew well past warm-up, and then stopped.
    LevelledOff,
    /// It is level or falls, apart from warm-up, cycles and one-off steps.
    Level,
    /// It may be growing, but it wanders too much, or has too few cycles, to tell.
    Unclear,
}

/// What a series does. Slopes are in bytes for each point of the series.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Trajectory {
    pub course: Course,
    /// The slope that lasts to the end, with warm-up, cycles and one-off steps set aside.
    #[serde(rename = "slope_bytes_per_point")]
    pub slope: f64,
    /// Its 95% confidence interval.
    #[serde(rename = "slope_low_bytes_per_point")]
    pub slope_low: f64,
    #[serde(rename = "slope_high_bytes_per_point")]
    pub slope_high: f64,
    /// A steady leak of this slope would have been called growth about 19 times in 20.
    #[serde(rename = "detectable_slope_bytes_per_point")]
    pub detectable_slope: f64,
    /// The standard deviation of what nothing else explains.
    pub noise_bytes: u64,
    /// That noise's correlation from one point to the next.
    pub noise_correlation: f64,
    /// The points at the start that were not judged.
    pub skipped_points: usize,
    /// The point at which the last gradual rise ended.
    pub settled_at: Option<usize>,
    pub steps: Vec<Step>,
    /// The length of the main cycle, in points.
    pub cycle_points: Option<f64>,
    pub spikes: usize,
}

/// A sudden and lasting change of level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Step {
    pub point: usize,
    pub change_bytes: i64,
}

/// How many points at the start of a series are taken for warm-up, whatever they look like.
pub fn warm_up_points(points: usize) -> usize {
    points / 10
}

impl Trajectory {
    /// `None` for fewer than [`LEAST_POINTS`].
    pub fn of(bytes: &[u64]) -> Option<Trajectory> {
        if bytes.len() < LEAST_POINTS {
            return None;
        }
        let width = (bytes.len() - warm_up_points(bytes.len())).div_ceil(MOST_POINTS);
        let skipped_points = warm_up_points(bytes.len());
        let skipped_points = skipped_points + (bytes.len() - skipped_points) % width;
        let origin = i128::from(bytes[bytes.len() - 1]);
        let mut all: Vec<f64> =
            bytes.iter().map(|&value| (i128::from(value) - origin) as f64).collect();
        let spikes = spikes::remove_spikes(&mut all);
        let judged = &all[skipped_points..];
        let mut values: Vec<f64> =
            judged.chunks(width).map(|part| part.iter().sum::<f64>() / width as f64).collect();
        let unit = values.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
        values.iter_mut().for_each(|value| *value /= unit);

        let constant = Model::constant(&values, (0.3 / unit).max(1e-6).powi(2));
        let (sloped, level) = search::best_models(&constant, &spikes::drops(&values));
        let growth = Growth::of(&constant, &sloped, &level);
        let start = median(&all[..(all.len() / 50).max(1)]) / unit;
        let best = if growth.evidence > EVIDENCE { &sloped } else { &level };
        let course = match growth.course {
            Course::Level if grew_late(best, &values, start) => Course::LevelledOff,
            course => course,
        };

        let point = |at: usize| skipped_points + at * width;
        let per_point = unit / judged.len() as f64;
        // Student's t, for the few independent values that correlated noise leaves.
        let correlation = sloped.correlation();
        let independent = values.len() as f64 * (1.0 - correlation) / (1.0 + correlation);
        let margin = (1.96 + 3.0 / independent.max(2.0)) * CHOICE_ALLOWANCE * growth.error;
        // If no slope at all explains the series as well, the interval must allow that.
        let none = if growth.evidence > EVIDENCE { growth.rise } else { 0.0 };
        let none = if course == Course::Growing { growth.rise } else { none };
        let detectable = growth.least_rise.max(3.0 * growth.error) + 1.65 * growth.error;
        let settled = best.parts().into_iter().filter_map(|(term, rise)| match *term {
            Term::Ramp(end) if rise > 0.0 => Some(end),
            Term::Curve(constant) if rise > 0.0 => Some((3.0 * constant) as usize),
            _ => None,
        });
        let cycle = best.terms.iter().find_map(|term| match term {
            Term::Teeth { period, .. } => Some(*period),
            Term::Uneven { drops, .. } if drops.len() > 2 => {
                Some((drops[drops.len() - 1] - drops[0]) as f64 / (drops.len() - 1) as f64)
            }
            Term::Wave { radians_per_point, .. } => Some(std::f64::consts::TAU / radians_per_point),
            _ => None,
        });
        let step = |(at, rise): (usize, f64)| Step {
            point: point(at),
            change_bytes: (rise * unit).round() as i64,
        };
        Some(Trajectory {
            course,
            slope: growth.rise * per_point,
            slope_low: (growth.rise - margin).min(none) * per_point,
            slope_high: (growth.rise + margin).max(none) * per_point,
            detectable_slope: detectable * per_point,
            noise_bytes: (best.noise() * unit).round() as u64,
            noise_correlation: best.correlation(),
            skipped_points,
            settled_at: settled.max().map(point),
            steps: steps(best).into_iter().map(step).collect(),
            cycle_points: cycle.map(|points| points * width as f64),
            spikes,
        })
    }

    /// The lowest slope that fits, the likeliest, and the highest.
    pub(super) fn slopes(&self) -> [f64; 3] {
        [self.slope_low, self.slope, self.slope_high]
    }

    /// The slopes for a series with `times` as many points over the same run.
    #[must_use]
    pub(super) fn stretched(self, times: f64) -> Trajectory {
        Trajectory {
            slope: self.slope / times,
            slope_low: self.slope_low / times,
            slope_high: self.slope_high / times,
            detectable_slope: self.detectable_slope / times,
            ..self
        }
    }
}

/// A model's steps in order, each with its rise.
fn steps(model: &Model) -> Vec<(usize, f64)> {
    let step = |(term, rise): (&Term, f64)| match term {
        Term::Step(at) => Some((*at, rise)),
        _ => None,
    };
    let mut steps: Vec<_> = model.parts().into_iter().filter_map(step).collect();
    steps.sort_by_key(|step| step.0);
    steps
}

/// True if a good part of all the growth since `start` came after the first quarter of the run,
/// and not in one or two sudden steps.
fn grew_late(model: &Model, values: &[f64], start: f64) -> bool {
    let one_off = steps(model).len() <= 2;
    let rest = model.residuals(|term| term.is_cycle() || one_off && matches!(term, Term::Step(_)));
    // The run's first tenth is already gone, so its quarter is at a sixth of what is left.
    let (quarter, reach) = (rest.len() / 6, (rest.len() / 20).max(1));
    let early = median(&rest[quarter.saturating_sub(reach)..quarter + reach]);
    let late = median(&rest[rest.len() - 3 * reach..]) - early;
    let whole = median(&values[values.len() - 3 * reach..]) - start;
    let has_cause = !one_off || model.terms.iter().any(Term::is_warm_up);
    has_cause && late > (3.0 * model.noise()).max(whole / 5.0)
}
