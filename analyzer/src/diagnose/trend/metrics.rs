//! The plain figures of a series, and the threshold rule that scripts in use today build on them.

use serde::Serialize;

use super::Verdict;

const MIB: f64 = (1 << 20) as f64;

/// Sizes are in MiB and unrounded, as the threshold rule reads them. A window that is longer than
/// the series is the whole series.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Metrics {
    pub points: usize,
    pub window: usize,
    pub first_window_mean_mib: f64,
    pub last_window_mean_mib: f64,
    /// The difference of those two.
    pub growth_mib: f64,
    /// Of the least-squares line through every point; `None` for a single point.
    pub slope_mib_per_step: Option<f64>,
    /// `None` where the series is constant.
    pub r_squared: Option<f64>,
    /// The population standard deviation.
    pub last_window_deviation_mib: f64,
    pub last_window_range_mib: f64,
    /// Of the moves within the last window, the share that go up.
    pub last_window_rising_share: Option<f64>,
    pub highest_mib: f64,
    pub lowest_mib: f64,
    pub highest_bytes: u64,
    pub lowest_bytes: u64,
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

fn squares_about_mean(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

/// The mean of the `window` points that end at each point; `None` until there are that many.
pub fn rolling_means(bytes: &[u64], window: usize) -> Vec<Option<u64>> {
    let (window, mut sum) = (window.max(1), 0u128);
    let mean_at = |at: usize| {
        sum += u128::from(bytes[at]);
        sum -= at.checked_sub(window).map_or(0, |gone| u128::from(bytes[gone]));
        (at + 1 >= window).then(|| ((sum + window as u128 / 2) / window as u128) as u64)
    };
    (0..bytes.len()).map(mean_at).collect()
}

impl Metrics {
    pub fn of(bytes: &[u64], window: usize) -> Metrics {
        let (points, reach) = (bytes.len(), window.min(bytes.len()));
        let values: Vec<f64> = bytes.iter().map(|&value| value as f64 / MIB).collect();
        let (first, last) = (&values[..reach], &values[points - reach..]);
        let extremes = |part: &[u64]| {
            (part.iter().copied().min().unwrap_or(0), part.iter().copied().max().unwrap_or(0))
        };
        let (lowest_bytes, highest_bytes) = extremes(bytes);
        let (last_lowest, last_highest) = extremes(&bytes[points - reach..]);

        let (middle, level) = ((points as f64 - 1.0) / 2.0, mean(&values));
        let product: f64 =
            values.iter().enumerate().map(|(at, v)| (at as f64 - middle) * (v - level)).sum();
        let spread = ((points as f64).powi(3) - points as f64) / 12.0;
        let rises = last.windows(2).filter(|pair| pair[1] > pair[0]).count();
        Metrics {
            points,
            window,
            first_window_mean_mib: mean(first),
            last_window_mean_mib: mean(last),
            growth_mib: mean(last) - mean(first),
            slope_mib_per_step: (points > 1).then(|| product / spread),
            r_squared: Some(product * product / spread / squares_about_mean(&values))
                .filter(|share| highest_bytes > lowest_bytes && share.is_finite()),
            last_window_deviation_mib: (squares_about_mean(last) / reach.max(1) as f64).sqrt(),
            last_window_range_mib: (last_highest - last_lowest) as f64 / MIB,
            last_window_rising_share: (reach > 1).then(|| rises as f64 / (reach - 1) as f64),
            highest_mib: highest_bytes as f64 / MIB,
            lowest_mib: lowest_bytes as f64 / MIB,
            highest_bytes,
            lowest_bytes,
        }
    }

    /// The threshold rule's verdict, and the row of it that held.
    pub fn threshold_verdict(&self) -> (Verdict, &'static str) {
        let (growth, slope) = (self.growth_mib, self.slope_mib_per_step.unwrap_or(0.0));
        let (deviation, range) = (self.last_window_deviation_mib, self.last_window_range_mib);
        let rising = self.last_window_rising_share.unwrap_or(0.0);
        if self.points < self.window {
            (Verdict::InsufficientEvidence, "fewer points than one window")
        } else if growth > 200.0 && slope > 0.3 && rising > 0.6 {
            (Verdict::MonotonicGrowth, "growth > 200 MiB, slope > 0.3 MiB and rising share > 0.6")
        } else if growth > 100.0 && deviation < 30.0 && range < 80.0 {
            let row = "growth > 100 MiB, deviation < 30 MiB and range < 80 MiB";
            (Verdict::PossibleAllocatorRetention, row)
        } else if deviation < 40.0 && range < 100.0 && slope.abs() < 0.15 {
            let row = "deviation < 40 MiB, range < 100 MiB and absolute slope < 0.15 MiB";
            (Verdict::StablePlateau, row)
        } else if growth > 50.0 && deviation < 50.0 {
            (Verdict::PossibleAllocatorRetention, "growth > 50 MiB and deviation < 50 MiB")
        } else {
            (Verdict::InsufficientEvidence, "none of its rows")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_of_a_series_worked_by_hand() {
        let metrics = Metrics::of(&[1, 3, 2, 6, 6, 9].map(|mib| mib << 20), 3);
        assert_eq!((metrics.first_window_mean_mib, metrics.last_window_mean_mib), (2.0, 7.0));
        assert_eq!(metrics.slope_mib_per_step, Some(26.5 / 17.5));
        assert_eq!(metrics.r_squared, Some(26.5 * 26.5 / 17.5 / 45.5));
        assert_eq!(metrics.last_window_deviation_mib, 2f64.sqrt());
        assert_eq!(metrics.last_window_range_mib, 3.0);
        assert_eq!(metrics.last_window_rising_share, Some(0.5));
        assert_eq!(rolling_means(&[2, 4, 9], 2), [None, Some(3), Some(7)]);
    }

    #[test]
    fn each_threshold_is_strict_and_the_first_row_wins() {
        use Verdict::*;
        for (growth, slope, rising, deviation, range, expected) in [
            (201.0, 0.31, 0.61, 1.0, 1.0, MonotonicGrowth),
            (200.0, 0.31, 0.61, 1.0, 1.0, PossibleAllocatorRetention),
            (201.0, 0.3, 0.61, 60.0, 1.0, InsufficientEvidence),
            (201.0, 0.31, 0.6, 60.0, 1.0, InsufficientEvidence),
            (101.0, 0.0, 0.0, 29.0, 79.0, PossibleAllocatorRetention),
            (100.0, 0.0, 0.0, 29.0, 79.0, StablePlateau),
            (101.0, 0.0, 0.0, 30.0, 79.0, StablePlateau),
            (101.0, 0.0, 0.0, 29.0, 80.0, StablePlateau),
            (0.0, -0.15, 0.0, 39.0, 99.0, InsufficientEvidence),
            (0.0, 0.0, 0.0, 40.0, 99.0, InsufficientEvidence),
            (51.0, 0.0, 0.0, 49.0, 100.0, PossibleAllocatorRetention),
            (50.0, 0.0, 0.0, 39.0, 100.0, InsufficientEvidence),
            (51.0, 0.0, 0.0, 50.0, 100.0, InsufficientEvidence),
        ] {
            let metrics = Metrics {
                growth_mib: growth,
                slope_mib_per_step: Some(slope),
                last_window_rising_share: Some(rising),
                last_window_deviation_mib: deviation,
                last_window_range_mib: range,
                ..Default::default()
            };
            assert_eq!(metrics.threshold_verdict().0, expected, "{metrics:?}");
        }
        assert_eq!(Metrics::of(&[5; 29], 30).threshold_verdict().0, InsufficientEvidence);
        assert_eq!(Metrics::of(&[5; 30], 30).threshold_verdict().0, StablePlateau);
    }
}
