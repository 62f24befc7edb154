//! Finds the regular sawteeth that are nearest to the residuals of a model with a slope.
//!
//! A sawtooth is a slope less a step at each drop, and the residuals hold no slope. So a sawtooth's
//! product with them is a sum over its drops alone.

use std::f64::consts::TAU;

use super::model::{Model, weigh};
use super::term::Term;

/// The best sawtooth whose period is a whole number of points, and the best whose period is near
/// that of `wave`.
pub fn teeth(model: &Model, wave: Option<&Term>) -> Vec<Term> {
    let (points, correlation) = (model.points(), model.correlation());
    let mut steps = weigh(&model.residuals(|_| true), correlation);
    (1..points).rev().for_each(|at| steps[at - 1] += steps[at]);
    let fit = Fit { steps, correlation };
    let whole = (2..=points / 2).map(|period| period as f64).flat_map(with_each_phase);
    let mut found = Vec::from_iter(fit.best(whole));

    if let Some(&Term::Wave { radians_per_point, .. }) = wave {
        // From one of these periods to the next, the last drop moves by a point.
        let (near, length) = (TAU / radians_per_point, points as f64);
        let reach = (near / 8.0).ceil() as i32 + 1;
        let periods = (-reach..=reach).map(|moved| near * (1.0 + f64::from(moved) / length));
        let mut best = fit.best(periods.filter(|&period| period >= 2.0).flat_map(with_each_phase));
        for points_apart in [0.25, 0.04] {
            best = best.and_then(|teeth| fit.best(around(teeth, points_apart, length)));
        }
        found.extend(best);
    }
    found.into_iter().map(|(period, first)| Term::Teeth { period, first }).collect()
}

/// A period, and the place of the first drop.
type Teeth = (f64, f64);

fn with_each_phase(period: f64) -> impl Iterator<Item = Teeth> {
    (0..period.ceil() as u32).map(move |first| (period, first.into()))
}

/// The sawteeth whose first and last drops lie a few times `points_apart` from those of this one.
fn around((period, first): Teeth, points_apart: f64, length: f64) -> impl Iterator<Item = Teeth> {
    let moves = move || (-6..=6).map(move |times| f64::from(times) * points_apart);
    moves().flat_map(move |start| {
        moves().map(move |end| (period * (1.0 + (end - start) / length), first + start))
    })
}

struct Fit {
    /// The weighed residuals' product with a step at each point.
    steps: Vec<f64>,
    correlation: f64,
}

impl Fit {
    fn best(&self, candidates: impl Iterator<Item = Teeth>) -> Option<Teeth> {
        let (mut best, last) = ((0.0, None), (self.steps.len() - 1) as f64);
        for (period, first) in candidates.filter(|teeth| teeth.0 >= 2.0) {
            // The weighed square of a tooth one unit high, for each point.
            let squares = (1.0 - self.correlation).powi(2) / 12.0 + self.correlation / period;
            let (mut product, mut at) = (0.0, first.rem_euclid(period));
            while at <= last {
                // A drop between two points shows at the later one.
                product += self.steps[(at + 0.999_999) as usize];
                at += period;
            }
            if product * product / squares > best.0 {
                best = (product * product / squares, Some((period, first)));
            }
        }
        best.1
    }
}
