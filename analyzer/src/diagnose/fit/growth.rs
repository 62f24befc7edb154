//! How one tensor's size follows the value that is varied.

/// A tensor's size in one run. Without request sizes, it is known only to lie in a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Observed {
    pub value: u64,
    pub least_bytes: u64,
    pub most_bytes: u64,
}

impl Observed {
    pub fn is_exact(&self) -> bool {
        self.least_bytes == self.most_bytes
    }

    pub fn admits(&self, bytes: u64) -> bool {
        (self.least_bytes..=self.most_bytes).contains(&bytes)
    }
}

/// Below this, rounding hides so much that the simplest law is taken.
const SMALL_BYTES: u64 = 64 << 10;
/// Rounding adds at most this to two sizes together.
const ROUNDING_BYTES: f64 = 2048.0;
/// A size that departs from a line by less than this part of itself is rounded, and not curved.
const LEAST_CURVE: f64 = 0.02;

/// The coefficients of 1, the value, and its square.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Growth([f64; 3]);

impl Growth {
    /// `seen` has one to three sizes, at rising values. A single size is taken to be proportional.
    pub fn through(seen: &[Observed]) -> Growth {
        let points: Vec<(f64, f64)> =
            seen.iter().map(|own| (own.value as f64, own.most_bytes as f64)).collect();
        let slope = |a: (f64, f64), b: (f64, f64)| (b.1 - a.1) / (b.0 - a.0);
        let line = |a, b: (f64, f64)| match slope(a, b) {
            slope @ 0.0.. => Growth([b.1 - slope * b.0, slope, 0.0]),
            _ => Growth([b.1.max(a.1), 0.0, 0.0]),
        };
        match (&points[..], Growth::power(seen)) {
            (&[(value, bytes)], _) => Growth([0.0, bytes / value, 0.0]),
            (_, Some(power)) => power,
            (&[a, b], _) => line(a, b),
            (&[a, b, c], _) => {
                let bend = (slope(b, c) - slope(a, b)) / (c.0 - a.0);
                let sag = bend * (b.0 - a.0) * (c.0 - b.0);
                let doubt =
                    seen.iter().map(|own| own.most_bytes - own.least_bytes).max().unwrap_or(0);
                if sag.abs() <= (b.1 * LEAST_CURVE).max(doubt as f64) {
                    line(a, c)
                } else if sag < 0.0 || b.1 <= a.1 {
                    // It levels off or jumps, which a parabola would turn into a fall or a surge.
                    line(if sag < 0.0 { b } else { a }, c)
                } else {
                    let slope = slope(a, b) - bend * (a.0 + b.0);
                    Growth([a.1 - (slope + bend * a.0) * a.0, slope, bend])
                }
            }
            _ => Growth([0.0; 3]),
        }
    }

    pub fn is_power(seen: &[Observed]) -> bool {
        Growth::power(seen).is_some()
    }

    /// True if the blocks' own sizes follow a plain law, so that none of them has a tail.
    pub fn leaves_no_tail(seen: &[Observed]) -> bool {
        Growth::power(seen).is_some_and(|law| {
            let spare = |own: &Observed| own.most_bytes.saturating_sub(law.at(own.value)) as f64;
            seen.iter().map(spare).sum::<f64>() <= ROUNDING_BYTES
        })
    }

    /// Most tensors are constant, or proportional to the value or its square. This is the one of
    /// those that fits every range and leaves the least to rounding.
    fn power(seen: &[Observed]) -> Option<Growth> {
        let fitting = (0..3).filter_map(|power| {
            let scale = |own: &Observed| (own.value as f64).powi(power as i32);
            let factor =
                seen.iter().map(|own| own.most_bytes as f64 / scale(own)).reduce(f64::min)?;
            let fits = seen.iter().all(|own| factor * scale(own) + 0.5 >= own.least_bytes as f64);
            let spare: f64 =
                seen.iter().map(|own| own.most_bytes as f64 - factor * scale(own)).sum();
            let mut coefficients = [0.0; 3];
            coefficients[power] = factor;
            let is_small = seen.iter().all(|own| own.most_bytes < SMALL_BYTES);
            // Two rounded sizes can look like a square by chance, which would be a gross error.
            let is_chance = (power, seen.len()) == (2, 2)
                && !seen.iter().all(Observed::is_exact)
                && (is_small || spare > ROUNDING_BYTES);
            (fits && !is_chance).then_some((
                if is_small { 0 } else { spare as u64 },
                power,
                Growth(coefficients),
            ))
        });
        fitting.min_by_key(|&(spare, power, _)| (spare, power)).map(|own| own.2)
    }

    pub fn at(&self, value: u64) -> u64 {
        let ([constant, slope, bend], value) = (self.0, value as f64);
        (constant + (slope + bend * value) * value).round().max(1.0) as u64
    }

    pub fn is_curved(&self) -> bool {
        self.0[2] > 0.0
    }

    /// True for a line that rises faster than the value does, as a curve's chord would.
    pub fn is_steep(&self, value: u64) -> bool {
        !self.is_curved()
            && self.0[0] < -0.6 * self.0[1].max(0.0)
            && -self.0[0] > 0.15 * self.at(value) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exact(values: &[u64], size: impl Fn(u64) -> u64) -> Growth {
        let seen = |&value| Observed { value, least_bytes: size(value), most_bytes: size(value) };
        Growth::through(&values.iter().map(seen).collect::<Vec<_>>())
    }

    #[test]
    fn polynomials_come_back_exactly() {
        for size in [|_| 700, |v| 36 * v, |v| 512 * (v - 1), |v| 4096 + 8 * v, |v| 12 * v * v]
            as [fn(u64) -> u64; _]
        {
            assert_eq!(exact(&[2, 3], size).at(48), size(48));
        }
        let mask = |v| 4 * (v + 1) * (v + 1);
        assert_eq!(exact(&[16, 24, 32], mask).at(384), mask(384));
    }

    #[test]
    fn rounding_and_jumps_are_not_taken_for_curves() {
        let paged = |v: u64| (100_003 * v).next_multiple_of(4096);
        assert!(exact(&[16, 24, 32], paged).at(384).abs_diff(paged(384)) < paged(384) / 200);
        assert_eq!(exact(&[2, 3, 4], |v| v.min(3) << 20).at(64), 3 << 20);
        assert!(!exact(&[2, 3, 4], |v| if v < 4 { 1 << 20 } else { 2 << 20 }).is_curved());
    }

    #[test]
    fn a_tail_that_was_not_split_off_is_not_scaled() {
        let seen = [
            Observed { value: 2, least_bytes: (7 << 19) - 511, most_bytes: 9 << 19 },
            Observed { value: 3, least_bytes: (6 << 20) - 511, most_bytes: 6 << 20 },
        ];
        assert_eq!(Growth::through(&seen).at(48), 96 << 20);
    }

    #[test]
    fn two_rounded_sizes_are_no_square_unless_they_are_one_exactly() {
        let block = |value, kib: u64| Observed {
            value,
            least_bytes: (kib - 1024) << 10,
            most_bytes: kib << 10,
        };
        assert!(!Growth::through(&[block(2, 3200), block(3, 6400)]).is_curved());
        assert!(Growth::through(&[block(2, 3200), block(3, 7200)]).is_curved());
    }
}
