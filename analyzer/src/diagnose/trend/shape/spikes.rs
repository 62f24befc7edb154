//! What medians can tell before any model is fitted: short spikes, and the drops of a sawtooth.

/// How many points on each side of one are its neighbours. A spike may be half as wide.
const NEIGHBOURS: usize = 9;
/// The standard deviation of normal noise, in median absolute deviations.
const DEVIATIONS_PER_MAD: f64 = 1.4826;

/// The middle value, or 0 of none.
pub fn median(values: &[f64]) -> f64 {
    if values.is_empty() {
        return 0.0;
    }
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

/// The median, and a standard deviation that outliers do not move.
fn centre_and_spread(values: &[f64]) -> (f64, f64) {
    let centre = median(values);
    let distances: Vec<f64> = values.iter().map(|value| (value - centre).abs()).collect();
    (centre, DEVIATIONS_PER_MAD * median(&distances))
}

/// Bridges the points that stand far above, or far below, their neighbours on both sides. Returns
/// how many there were.
pub fn remove_spikes(values: &mut [f64]) -> usize {
    let side = NEIGHBOURS.min(values.len() / 4).max(1);
    let medians: Vec<f64> = values.windows(side).map(median).collect();
    let surprises: Vec<f64> = values[side..].iter().zip(&medians).map(|(v, m)| v - m).collect();
    let (drift, spread) = centre_and_spread(&surprises);
    let bound = drift.abs() + 3.0 * spread;
    let is_spike = |at: usize| {
        let before = medians[at.saturating_sub(side)];
        let after = medians[(at + 1).min(medians.len() - 1)];
        let excess = values[at] - values[at].clamp(before.min(after), before.max(after));
        // A spike comes and goes at once. The tip of a tooth, or the foot, does only one of these.
        let sudden = |part: &[f64], sign: f64| {
            part.windows(2).any(|pair| sign * (pair[1] - pair[0]) / excess > 0.5)
        };
        let (from, to) = (at.saturating_sub(side / 2), (at + side / 2 + 1).min(values.len()));
        excess.abs() > bound
            && sudden(&values[from..=at], 1.0)
            && (sudden(&values[at..to], -1.0) || at + 1 == values.len() && excess > 0.0)
    };
    let (spikes, kept): (Vec<usize>, Vec<usize>) = (0..values.len()).partition(|&at| is_spike(at));
    for &at in &spikes {
        let next = kept.partition_point(|&other| other < at);
        values[at] = match (kept[..next].last(), kept.get(next)) {
            (Some(&from), Some(&to)) => {
                values[from] + (values[to] - values[from]) * (at - from) as f64 / (to - from) as f64
            }
            (Some(&only), None) | (None, Some(&only)) => values[only],
            (None, None) => values[at],
        };
    }
    spikes.len()
}

/// The points at which the series falls, at once, by far more than it usually moves.
pub fn drops(values: &[f64]) -> Vec<usize> {
    let moves: Vec<f64> = values.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let (usual, spread) = centre_and_spread(&moves);
    let mean = |part: &[f64]| part.iter().sum::<f64>() / part.len() as f64;
    // Three points on each side tell a drop from noise better than one; the largest move places it.
    let is_drop = |&at: &usize| {
        let (from, to) = (at.saturating_sub(3), (at + 3).min(values.len()));
        let change = mean(&values[at..to]) - mean(&values[from..at]);
        change < (3.0 * usual).min(0.0) - 2.5 * spread
            && moves[at - 1] < usual.min(0.0) - 2.0 * spread
            && moves[from..to - 1].iter().all(|&other| other >= moves[at - 1])
    };
    (1..values.len()).filter(is_drop).collect()
}
