//! The shapes that a series of peaks is made of. All but [`Term::Slope`] are level, or repeat, by
//! the end of the series, so the slope's coefficient alone says whether it is still growing.

use std::rc::Rc;

#[derive(Debug, Clone, PartialEq)]
pub enum Term {
    Slope,
    /// A lasting change of level at this point.
    Step(usize),
    /// A straight rise that stops at this point.
    Ramp(usize),
    /// A rise that dies away exponentially, with this time constant.
    Curve(f64),
    /// A regular sawtooth that drops at `first`, and every `period` points from there. Neither need
    /// be a whole number.
    Teeth {
        period: f64,
        first: f64,
    },
    /// A sawtooth that drops at these points, of which there are at least two.
    Uneven {
        drops: Rc<[usize]>,
        kind: Tooth,
    },
    Wave {
        radians_per_point: f64,
        phase: f64,
    },
}

/// What the teeth of an uneven sawtooth have in common.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tooth {
    /// They rise at one rate from one floor.
    Floor,
    /// They rise at one rate to one ceiling.
    Ceiling,
    /// They have one floor and one height.
    Height,
}

impl Term {
    /// What the term must gain in twice the log likelihood. One that is picked from many candidates
    /// costs more, since the best of many fits some noise by chance.
    pub fn price(&self) -> f64 {
        match self {
            Term::Slope => 0.0,
            Term::Curve(_) => 7.0,
            Term::Ramp(_) => 10.0,
            Term::Step(_) => 13.0,
            Term::Uneven { drops, .. } => 10.0 + 4.0 * drops.len() as f64,
            Term::Teeth { .. } | Term::Wave { .. } => 22.0,
        }
    }

    pub fn is_cycle(&self) -> bool {
        matches!(self, Term::Teeth { .. } | Term::Uneven { .. } | Term::Wave { .. })
    }

    /// How much a sawtooth of unit height rises from one point to the next; 0 for any other term.
    pub fn tooth_rise(&self) -> f64 {
        match self {
            Term::Teeth { period, .. } => 1.0 / period,
            Term::Uneven { drops, .. } => {
                (drops.len() - 1) as f64 / (drops[drops.len() - 1] - drops[0]) as f64
            }
            _ => 0.0,
        }
    }

    pub fn is_warm_up(&self) -> bool {
        matches!(self, Term::Ramp(_) | Term::Curve(_))
    }

    /// The term's values. A positive coefficient means a rise; a step or a warm-up rises by 1.
    pub fn column(&self, points: usize) -> Vec<f64> {
        let value = |at: usize| match self {
            Term::Slope => at as f64 / points as f64,
            Term::Step(step) => f64::from(at >= *step),
            Term::Ramp(end) => at.min(*end) as f64 / *end as f64 - 1.0,
            Term::Curve(constant) => -(-(at as f64) / constant).exp(),
            Term::Teeth { period, first } => (at as f64 - first).rem_euclid(*period) / period,
            Term::Uneven { drops, kind } => {
                // The teeth at either end are cut off: take them to be of the usual length.
                let usual = ((drops[drops.len() - 1] - drops[0]) / (drops.len() - 1)) as f64;
                let next = drops.partition_point(|&drop| drop <= at);
                let (from, to) = match (drops[..next].last(), drops.get(next)) {
                    (Some(&from), Some(&to)) => (from as f64, to as f64),
                    (Some(&from), None) => (from as f64, (from as f64 + usual).max(points as f64)),
                    (None, _) => ((drops[0] as f64 - usual).min(0.0), drops[0] as f64),
                };
                match kind {
                    Tooth::Floor => (at as f64 - from) / usual,
                    Tooth::Ceiling => (at as f64 - to) / usual,
                    Tooth::Height => (at as f64 - from) / (to - from),
                }
            }
            Term::Wave { radians_per_point, phase } => {
                (radians_per_point * at as f64 - phase).cos()
            }
        };
        (0..points).map(value).collect()
    }
}
