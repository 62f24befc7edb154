//! A series as a constant, a sum of [`Term`]s and first-order autoregressive noise, fitted by
//! generalized least squares.
//!
//! Models are compared by [`Model::score`]: twice the negative log likelihood, plus a price for each
//! term. The noise's correlation is chosen anew for each model, so a term has to explain something
//! that correlated noise cannot.

use std::rc::Rc;

use super::term::Term;

/// The lag-one correlations that the noise may have.
const CORRELATIONS: [f64; 14] =
    [0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93, 0.95, 0.97, 0.985, 0.995];

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let (mut sum, mut index, end) = (0.0, 0, a.len().min(b.len()));
    while index < end {
        sum += a[index] * b[index];
        index += 1;
    }
    sum
}

/// Multiplies by the inverse of the noise's covariance, which is tridiagonal.
pub fn weigh(column: &[f64], correlation: f64) -> Vec<f64> {
    let last = column.len() - 1;
    let mut weighed = column.to_vec();
    for index in 0..last {
        let innovation = column[index + 1] - correlation * column[index];
        weighed[index + 1] -= correlation * column[index];
        weighed[index] -= correlation * innovation;
    }
    weighed[0] -= correlation * correlation * column[0];
    weighed
}

/// The sums from which two columns' weighed product follows, for any correlation.
#[derive(Clone, Copy)]
struct Product {
    level: f64,
    lagged: f64,
    ends: f64,
}

impl Product {
    fn of(a: &[f64], b: &[f64]) -> Product {
        let last = a.len() - 1;
        let lagged = dot(&a[1..], b) + dot(a, &b[1..]);
        Product { level: dot(a, b), lagged, ends: a[0] * b[0] + a[last] * b[last] }
    }

    fn at(self, correlation: f64) -> f64 {
        self.level + correlation * (correlation * (self.level - self.ends) - self.lagged)
    }
}

#[derive(Clone)]
pub struct Model {
    pub terms: Vec<Term>,
    pub score: f64,
    /// The series, the constant, then a column for each term.
    columns: Vec<Rc<[f64]>>,
    /// A lower triangle, by column.
    products: Vec<Vec<Product>>,
    /// Differences smaller than this variance are rounding, and count for nothing.
    least_variance: f64,
    /// An index into [`CORRELATIONS`].
    correlation: usize,
}

impl Model {
    /// The model with a constant alone. `values` has at least two.
    pub fn constant(values: &[f64], least_variance: f64) -> Model {
        let (terms, columns, products) = Default::default();
        let mut model =
            Model { terms, score: 0.0, columns, products, least_variance, correlation: 4 };
        model.push(values.into());
        model.push(vec![1.0; values.len()].into());
        model.refit()
    }

    pub fn points(&self) -> usize {
        self.columns[0].len()
    }

    pub fn correlation(&self) -> f64 {
        CORRELATIONS[self.correlation]
    }

    pub fn with(&self, term: Term) -> Model {
        let mut model = self.clone();
        model.push(term.column(self.points()).into());
        model.terms.push(term);
        model.refit()
    }

    pub fn without(&self, term: usize) -> Model {
        let (mut model, column) = (self.clone(), term + 2);
        model.terms.remove(term);
        model.columns.remove(column);
        model.products.remove(column);
        for row in &mut model.products[column..] {
            row.remove(column);
        }
        model.refit()
    }

    fn push(&mut self, column: Rc<[f64]>) {
        self.columns.push(column.clone());
        self.products.push(self.columns.iter().map(|other| Product::of(&column, other)).collect());
    }

    /// Climbs from the present correlation to the likeliest one.
    fn refit(mut self) -> Model {
        self.score = self.score_at(self.correlation());
        for direction in [-1, 1] {
            while let Some(next) = self.correlation.checked_add_signed(direction)
                && let Some(score) = CORRELATIONS.get(next).map(|&c| self.score_at(c))
                && score < self.score
            {
                (self.correlation, self.score) = (next, score);
            }
        }
        self
    }

    fn score_at(&self, correlation: f64) -> f64 {
        let Some(factor) = self.factor(correlation) else { return f64::INFINITY };
        let points = self.points() as f64;
        // A term also fits its share of the noise, which matters in a short series.
        let freedom = (points - 2.0 * self.terms.len() as f64).max(1.0);
        let variance = factor.squares / freedom + self.least_variance;
        let prices: f64 = self.terms.iter().map(Term::price).sum();
        points * variance.ln() - (1.0 - correlation * correlation).ln() + prices
    }

    /// `None` if some term is a combination of the others.
    fn factor(&self, correlation: f64) -> Option<Factor> {
        let size = self.columns.len() - 1;
        let (mut lower, mut solved) = (vec![0.0; size * size], Vec::with_capacity(size));
        for row in 0..size {
            let products = &self.products[row + 1];
            for column in 0..=row {
                let whole = products[column + 1].at(correlation);
                let rest = whole - dot(&lower[row * size..][..column], &lower[column * size..]);
                lower[row * size + column] = match column < row {
                    true => rest / lower[column * size + column],
                    false if rest > whole * 1e-9 => rest.sqrt(),
                    false => return None,
                };
            }
            let rest = products[0].at(correlation) - dot(&solved, &lower[row * size..]);
            solved.push(rest / lower[row * size + row]);
        }
        let squares = (self.products[0][0].at(correlation) - dot(&solved, &solved)).max(0.0);
        Some(Factor { lower, solved, squares })
    }

    /// The constant, then each term's coefficient.
    pub fn coefficients(&self) -> Vec<f64> {
        let size = self.columns.len() - 1;
        let Some(Factor { lower, mut solved, .. }) = self.factor(self.correlation()) else {
            return vec![0.0; size];
        };
        for row in (0..size).rev() {
            let known: f64 = (row + 1..size).map(|k| lower[k * size + row] * solved[k]).sum();
            solved[row] = (solved[row] - known) / lower[row * size + row];
        }
        solved
    }

    /// Each term with its coefficient.
    pub fn parts(&self) -> Vec<(&Term, f64)> {
        self.terms.iter().zip(self.coefficients().into_iter().skip(1)).collect()
    }

    /// The series, less the fitted terms that `removed` picks, and less the constant.
    pub fn residuals(&self, removed: impl Fn(&Term) -> bool) -> Vec<f64> {
        let mut rest = self.columns[0].to_vec();
        for (index, coefficient) in self.coefficients().into_iter().enumerate() {
            if index == 0 || removed(&self.terms[index - 1]) {
                subtract(&mut rest, &self.columns[index + 1], coefficient);
            }
        }
        rest
    }

    /// The standard deviation of what the terms leave.
    pub fn noise(&self) -> f64 {
        let rest = self.residuals(|_| true);
        let mean = rest.iter().sum::<f64>() / rest.len() as f64;
        let squares: f64 = rest.iter().map(|value| (value - mean).powi(2)).sum();
        let freedom = rest.len().saturating_sub(self.terms.len() + 1).max(1);
        (squares / freedom as f64 + self.least_variance).sqrt()
    }

    /// The standard error of the last term's coefficient.
    pub fn last_error(&self) -> f64 {
        // Fitting takes slow waves out of the noise, which then looks less correlated than it is.
        let (points, size) = (self.points() as f64, self.columns.len() - 1);
        let bias = (size as f64 + 1.0) * (1.0 + self.correlation()) / points;
        let Some(factor) = self.factor((self.correlation() + bias).min(0.995)) else { return 0.0 };
        let variance = factor.squares / (points - size as f64).max(1.0) + self.least_variance;
        variance.sqrt() / factor.lower[size * size - 1]
    }

    /// An orthonormal basis of the model's columns, weighed. The squared products of a further
    /// column with these sum to the part of it that the model already holds.
    pub fn basis(&self) -> Vec<Vec<f64>> {
        let Some(factor) = self.factor(self.correlation()) else { return Vec::new() };
        let mut basis: Vec<Vec<f64>> = Vec::new();
        for (column, row) in self.columns[1..].iter().zip(factor.lower.chunks(factor.solved.len()))
        {
            let mut vector = weigh(column, self.correlation());
            basis.iter().zip(row).for_each(|(other, &share)| subtract(&mut vector, other, share));
            vector.iter_mut().for_each(|value| *value /= row[basis.len()]);
            basis.push(vector);
        }
        basis
    }
}

fn subtract(from: &mut [f64], column: &[f64], times: f64) {
    from.iter_mut().zip(column).for_each(|(value, part)| *value -= times * part);
}

/// The normal equations, half solved by Cholesky's method.
struct Factor {
    lower: Vec<f64>,
    solved: Vec<f64>,
    /// The weighed sum of squared residuals.
    squares: f64,
}
