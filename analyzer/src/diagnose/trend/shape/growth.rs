//! Decides, from the best model with a slope and the best without, whether growth lasts.

use super::model::Model;
use super::spikes::median;
use super::term::Term;
use super::{Course, EVIDENCE, LEAST_POINTS, steps};

/// How far the slope must carry the series, in standard deviations of the noise.
const LEAST_RISE: f64 = 2.5;
/// This many steps up are a staircase, and no longer one-off.
const STAIRS: usize = 4;

/// The case for lasting growth. A rise is a slope times the length of the series.
pub struct Growth {
    /// Never [`Course::LevelledOff`].
    pub course: Course,
    pub evidence: f64,
    pub rise: f64,
    pub error: f64,
    pub least_rise: f64,
}

impl Growth {
    pub fn of(constant: &Model, sloped: &Model, level: &Model) -> Growth {
        let mut growth = Growth::fitted(sloped, level);
        let best = if growth.evidence > EVIDENCE { sloped } else { level };
        let steps = steps(best);
        // A model of many steps, or of noise that drifts, has not understood the series, and its
        // slope may only offset its other terms. Then the series itself must be seen to rise.
        let is_loose = steps.len() >= 3 || best.correlation() > 0.9;
        if growth.course != Course::Growing || !is_loose || is_doubling(&steps, best.points()) {
            return growth;
        }
        if !keeps_rising(&best.residuals(Term::is_cycle), best.noise()) {
            growth.course = Course::Unclear;
        }
        if steps.len() >= STAIRS || growth.rise < 3.0 * growth.error {
            let plain = constant.with(Term::Slope);
            (growth.rise, growth.error) = (plain.coefficients()[1], plain.last_error());
        }
        if growth.rise <= 0.0 {
            growth.course = Course::Level;
        }
        growth
    }

    fn fitted(sloped: &Model, level: &Model) -> Growth {
        let (parts, points) = (sloped.parts(), sloped.points() as f64);
        let rise = parts.last().map_or(0.0, |part| part.1);
        let evidence = level.score - sloped.score;
        // No curve fits a real warm-up exactly, and what it misses can pass for a faint slope.
        let warm_up: f64 = parts.iter().filter(|p| p.0.is_warm_up()).map(|p| p.1).sum();
        // The points of a sawtooth whose period is nearly a whole number slide along its teeth, and
        // so rise by up to one point's worth of a tooth.
        let slide = parts.iter().map(|p| p.0.tooth_rise() * p.1.abs()).fold(0.0, f64::max);
        let least_rise = (LEAST_RISE * sloped.noise()).max(0.02 * warm_up).max(1.05 * slide);
        let error = sloped.last_error();
        let mut growth = Growth { course: Course::Level, evidence, rise, error, least_rise };

        let steps = steps(if evidence > EVIDENCE { sloped } else { level });
        if let Some(stairs) = staircase(&steps, sloped.points()) {
            let squares: f64 = steps.iter().map(|step| step.1 * step.1).sum();
            let rise = stairs + if evidence > EVIDENCE { rise } else { 0.0 };
            if rise > least_rise.max(stairs / 2.0) {
                let error = error.hypot(squares.sqrt() * 0.8);
                return Growth { course: Course::Growing, rise, error, ..growth };
            }
        }
        if rise <= least_rise || has_stopped(sloped, rise) {
            return growth;
        }
        // Drops that take back what the slope adds are a sawtooth's, however uneven.
        // One at the very end is the program cleaning up.
        let ending = sloped.points() - sloped.points() / 30;
        let steps: Vec<_> = steps.into_iter().filter(|step| step.0 < ending).collect();
        let fall = -steps.iter().map(|step| step.1).sum::<f64>();
        let falls = steps.iter().filter(|step| step.1 < 0.0).count();
        let longest = gaps(&steps, sloped.points()).max().unwrap_or(0) as f64 / points;
        let cycles = sloped.terms.iter().any(Term::is_cycle);
        if falls >= 2 && !cycles && rise - fall < least_rise + rise * longest && fall > rise / 3.0 {
            (growth.rise, growth.error) = (rise - fall, error.hypot(rise * longest / 2.0));
        } else if falls == 1
            && !cycles
            && fall > 4.0 * sloped.noise()
            && (0.8 * longest..1.0).contains(&(fall / rise))
        {
            growth.course = Course::Unclear;
        } else if evidence > EVIDENCE {
            growth.course = Course::Growing;
        } else if evidence > EVIDENCE / 2.0 {
            growth.course = Course::Unclear;
        }
        growth
    }
}

/// The lengths of the stretches that steps cut a series into.
fn gaps(steps: &[(usize, f64)], points: usize) -> impl Iterator<Item = usize> {
    let cuts = steps.iter().map(|step| step.0);
    cuts.clone().chain([points]).zip([0].into_iter().chain(cuts)).map(|(to, from)| to - from)
}

/// The rise of steps that keep coming, up to the end and without dying away.
fn staircase(steps: &[(usize, f64)], points: usize) -> Option<f64> {
    let ups = steps.iter().filter(|step| step.1 > 0.0).count();
    let rise: f64 = steps.iter().map(|step| step.1).sum();
    let late: f64 = steps.iter().filter(|step| step.0 >= points / 2).map(|step| step.1).sum();
    let mut gaps: Vec<usize> = gaps(steps, points).collect();
    let quiet = gaps.pop()?;
    let goes_on = quiet <= points / 3 && quiet <= 2 * gaps.into_iter().max()?;
    let is_steady = ups >= STAIRS + 2 * (steps.len() - ups) && goes_on && late > rise / 5.0;
    (is_steady || is_doubling(steps, points)).then_some(rise)
}

/// A buffer that leaks grows by a factor each time, so its steps get ever larger and rarer.
fn is_doubling(steps: &[(usize, f64)], points: usize) -> bool {
    let [.., first, second, third] = steps else { return false };
    let grows = |from: f64, to: f64| from > 0.0 && (1.3..3.0).contains(&(to / from));
    let (earlier, later) = (second.0 - first.0, third.0 - second.0);
    grows(first.1, second.1)
        && grows(second.1, third.1)
        && grows(earlier as f64, later as f64)
        && points - third.0 <= 2 * later
}

/// True if the last quarter, judged alone, clearly rises at less than half the fitted rate.
fn has_stopped(sloped: &Model, rise: f64) -> bool {
    let smooth = sloped.residuals(|term| term.is_cycle() || matches!(term, Term::Step(_)));
    let tail = &smooth[smooth.len() - smooth.len() / 4..];
    if tail.len() < LEAST_POINTS {
        return false;
    }
    let alone = Model::constant(tail, 1e-14).with(Term::Slope);
    4.0 * (alone.coefficients()[1] + 3.0 * alone.last_error()) < rise / 2.0
}

/// True if no sixth of the series lies clearly below the one before, and the last third rises.
fn keeps_rising(values: &[f64], noise: f64) -> bool {
    let sixth = |part: usize| &values[part * values.len() / 6..(part + 1) * values.len() / 6];
    let levels = [0, 1, 2, 3, 4, 5].map(|part| median(sixth(part)));
    let slack = (levels[5] - levels[0]) / 20.0 + noise;
    levels[5] > levels[0].max(levels[3]) && levels.windows(2).all(|pair| pair[1] > pair[0] - slack)
}
