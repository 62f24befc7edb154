//! Finds the terms that best explain a series, with a slope and without one.
//!
//! Each family of terms is scanned for its most promising member with running sums. Only those are
//! fitted, and the best of them is kept for as long as it pays its price.

use std::f64::consts::{PI, TAU};
use std::rc::Rc;

use super::model::{Model, dot, weigh};
use super::teeth::teeth;
use super::term::{Term, Tooth};

const MAX_TERMS: usize = 12;
/// A series has levelled off only if it was level for the rest of it after this share.
const LATEST_RAMP_END: f64 = 0.8;

/// The best model that has a slope, as its last term, and the best that has none.
pub fn best_models(constant: &Model, drops: &[usize]) -> (Model, Model) {
    let mut search = Search::new(constant.points(), drops);
    let mut sloped = search.grow(constant.with(Term::Slope));
    // Cycles stand out once the large shapes are gone. A step may have taken a tooth's drop.
    for _ in 0..2 {
        let plain = keeping(&sloped, |term| !matches!(term, Term::Step(_)));
        let wave = wave(&plain);
        let found = teeth(&plain, wave.as_ref()).into_iter().chain(wave);
        let fits: Vec<Model> = found.map(|cycle| plain.with(cycle)).collect();
        let Some(best) = best_of(fits).filter(|fit| fit.score < plain.score) else { break };
        search.cycles.extend(best.terms.last().cloned());
        sloped = better(sloped, search.grow(best));
    }
    // The drops that the first look missed show up as steps.
    let mut drops = drops.to_vec();
    for _ in 0..3 {
        let known = drops.len();
        drops.extend(sloped.parts().into_iter().filter_map(|part| match part {
            (Term::Step(at), rise) if rise < 0.0 => Some(*at),
            _ => None,
        }));
        drops.sort_unstable();
        drops.dedup();
        if drops.len() == known || drops.len() < 2 {
            break;
        }
        let plain = keeping(&sloped, |term| *term == Term::Slope);
        let fits = uneven(&drops, plain.points()).into_iter().map(|term| plain.with(term));
        let Some(best) = best_of(fits) else { break };
        search.cycles.extend(best.terms.last().cloned());
        sloped = better(sloped, search.grow(best));
    }
    let sloped = search.polish(sloped);
    let mut level = search.grow(keeping(&sloped, |term| *term != Term::Slope));
    if sloped.terms.iter().any(|term| !term.is_cycle() && *term != Term::Slope) {
        level = better(level, search.grow(keeping(&sloped, Term::is_cycle)));
    }
    let level = search.polish(level);
    let sloped = better(sloped, search.prune(level.with(Term::Slope)));
    (keeping(&sloped, |term| *term != Term::Slope).with(Term::Slope), level)
}

/// The sawteeth with these drops. There are none if the drops huddle, since one long tooth at either
/// end would be a slope by another name.
fn uneven(drops: &[usize], points: usize) -> Vec<Term> {
    let Some(longest) = drops.windows(2).map(|pair| pair[1] - pair[0]).max() else { return vec![] };
    if drops[0].max(points - drops[drops.len() - 1]) > 3 * longest {
        return Vec::new();
    }
    let drops: Rc<[usize]> = drops.into();
    let kinds = [Tooth::Floor, Tooth::Ceiling, Tooth::Height];
    kinds.map(|kind| Term::Uneven { drops: drops.clone(), kind }).into()
}

fn keeping(model: &Model, keep: impl Fn(&Term) -> bool) -> Model {
    let unwanted = (0..model.terms.len()).rev().filter(|&index| !keep(&model.terms[index]));
    unwanted.fold(model.clone(), |model, index| model.without(index))
}

fn better(first: Model, second: Model) -> Model {
    if second.score < first.score { second } else { first }
}

fn best_of(models: impl IntoIterator<Item = Model>) -> Option<Model> {
    models.into_iter().reduce(better)
}

struct Search {
    curves: Vec<(Term, Vec<f64>)>,
    cycles: Vec<Term>,
}

impl Search {
    fn new(points: usize, drops: &[usize]) -> Search {
        let constants = std::iter::successors(Some(points as f64 / 4.0), |c| Some(c / 1.5));
        let curves = constants.take_while(|&constant| constant > 1.5).map(Term::Curve);
        Search {
            curves: curves.map(|curve| (curve.clone(), curve.column(points))).collect(),
            cycles: uneven(drops, points),
        }
    }

    fn grow(&self, mut model: Model) -> Model {
        while model.terms.len() < MAX_TERMS.min(model.points() / 4)
            && let Some(next) = self.extended(&model).filter(|next| next.score < model.score)
        {
            model = next;
        }
        self.prune(model)
    }

    fn prune(&self, mut model: Model) -> Model {
        loop {
            let optional = (0..model.terms.len()).filter(|&at| model.terms[at] != Term::Slope);
            match best_of(optional.map(|index| model.without(index))) {
                Some(smaller) if smaller.score < model.score => model = smaller,
                _ => return model,
            }
        }
    }

    /// Chooses each term again, now that the others are known.
    fn polish(&self, mut model: Model) -> Model {
        if model.terms.iter().filter(|term| **term != Term::Slope).count() < 2 {
            return model;
        }
        for term in model.terms.clone().iter().filter(|term| **term != Term::Slope) {
            let rest = keeping(&model, |other| other != term);
            model = self.extended(&rest).into_iter().fold(better(model, rest), better);
        }
        self.prune(model)
    }

    /// The model with the one further term that serves it best.
    fn extended(&self, model: &Model) -> Option<Model> {
        let scan = Scan::of(model);
        // Several curves together can imitate anything, a slope included.
        let has_curve = model.terms.iter().any(|term| matches!(term, Term::Curve(_)));
        let curves = self.curves.iter().filter(|_| !has_curve);
        let curve = highest(curves.map(|(term, column)| (scan.gain(column), term)));
        let cycles = self.cycles.iter().filter(|cycle| !model.terms.contains(cycle)).cloned();
        let terms = [scan.step(), scan.ramp(), curve.cloned()].into_iter().flatten().chain(cycles);
        let mut best = best_of(terms.map(|term| model.with(term)))?;
        for factor in [1.2, 1.1, 1.05, 1.025, 1.012] {
            if let Some(&Term::Curve(constant)) = best.terms.last()
                && best.score < model.score
            {
                let near =
                    [constant / factor, (constant * factor).min(model.points() as f64 / 4.0)];
                best = near.map(|c| model.with(Term::Curve(c))).into_iter().fold(best, better);
            }
        }
        Some(best)
    }
}

fn highest<T>(candidates: impl Iterator<Item = (f64, T)>) -> Option<T> {
    let best = candidates.filter(|(gain, _)| *gain > 0.0).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, candidate)| candidate)
}

/// What it takes to tell how much a further column would lower a model's sum of squares.
struct Scan {
    correlation: f64,
    /// The weighed residuals, then [`Model::basis`].
    vectors: Vec<Vec<f64>>,
}

impl Scan {
    fn of(model: &Model) -> Scan {
        let mut vectors = model.basis();
        vectors.insert(0, weigh(&model.residuals(|_| true), model.correlation()));
        Scan { correlation: model.correlation(), vectors }
    }

    /// `products` are the column's with each vector, and `squares` its weighed one with itself.
    fn gain_from(products: &[f64], squares: f64) -> f64 {
        let new = squares - dot(&products[1..], &products[1..]);
        if new > squares * 1e-8 { products[0] * products[0] / new } else { 0.0 }
    }

    fn gain(&self, column: &[f64]) -> f64 {
        let products: Vec<f64> = self.vectors.iter().map(|vector| dot(vector, column)).collect();
        Scan::gain_from(&products, dot(column, &weigh(column, self.correlation)))
    }

    fn step(&self) -> Option<Term> {
        let (points, mut sums) = (self.vectors[0].len(), vec![0.0; self.vectors.len()]);
        highest((1..points).rev().map(|at| {
            sums.iter_mut().zip(&self.vectors).for_each(|(sum, vector)| *sum += vector[at]);
            let squares = 1.0 + (points - at - 1) as f64 * (1.0 - self.correlation).powi(2);
            (Scan::gain_from(&sums, squares), at)
        }))
        .map(Term::Step)
    }

    fn ramp(&self) -> Option<Term> {
        let mut sums = vec![0.0; self.vectors.len()];
        let (mut products, mut squares, correlation) = (sums.clone(), 0.0, self.correlation);
        let latest = (self.vectors[0].len() as f64 * LATEST_RAMP_END) as usize;
        highest((1..=latest).map(|end| {
            for (index, vector) in self.vectors.iter().enumerate() {
                sums[index] += vector[end - 1];
                products[index] += sums[index];
            }
            squares += ((1.0 - correlation) * (end - 1) as f64 - correlation).powi(2);
            let first = (1.0 - correlation * correlation) * (end * end) as f64;
            (Scan::gain_from(&products, squares + first), end)
        }))
        .map(Term::Ramp)
    }
}

/// The sine wave of three cycles or more that is nearest to the residuals.
fn wave(model: &Model) -> Option<Term> {
    let correlation = model.correlation();
    let weighed = weigh(&model.residuals(|_| true), correlation);
    // Goertzel's recurrence gives the sums of the products with a cosine and a sine.
    let measure = |radians: f64| {
        let (twice_cosine, mut last, mut before) = (2.0 * radians.cos(), 0.0, 0.0);
        let mut at = weighed.len();
        while at > 0 {
            at -= 1;
            (last, before) = (weighed[at] + twice_cosine * last - before, last);
        }
        let (cosine, sine) = (last - before * twice_cosine / 2.0, before * radians.sin());
        let squares = 1.0 + correlation * (correlation - twice_cosine);
        ((cosine * cosine + sine * sine) / squares, (radians, sine.atan2(cosine)))
    };
    let cycle = TAU / weighed.len() as f64;
    let coarse = (3..).map(|cycles| f64::from(cycles) * cycle).take_while(|&radians| radians < PI);
    let (near, _) = highest(coarse.map(measure))?;
    let fine = (-12..=12).map(|offset| near + f64::from(offset) * cycle / 20.0);
    let (radians_per_point, phase) = highest(fine.map(measure))?;
    Some(Term::Wave { radians_per_point, phase })
}
