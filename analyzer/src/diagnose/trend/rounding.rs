//! Sees through a monitor's rounding. Above 1 GiB, `top` prints `1.1g`, so a steady leak shows as
//! stairs, and the last stair looks like a level.

const STEP_BYTES: f64 = (1u64 << 30) as f64 / 10.0;

/// `sizes`, with each stair that was climbed replaced by a ramp through the sizes that round to it.
/// The last stair goes on at the pace before it, but no higher than its rounding allows.
/// `None` if there is no such stair.
pub fn as_ramps(sizes: &[u64]) -> Option<Vec<u64>> {
    let mut ramps: Vec<u64> = Vec::with_capacity(sizes.len());
    for stair in sizes.chunk_by(|a, b| a == b) {
        let (level, start) = (stair[0] as f64, ramps.len());
        let steps = (level / STEP_BYTES).round();
        let is_rounded = steps >= 10.0 && (level - steps * STEP_BYTES).abs() < 1024.0;
        let rise = sizes[..start].last().map_or(0.0, |&before| level - before as f64);
        let next = sizes.get(start + stair.len());
        let was_climbed = rise > 0.0 && rise < 1.5 * STEP_BYTES;
        if !is_rounded || !was_climbed || next.is_some_and(|&next| next < stair[0]) {
            ramps.extend(stair);
            continue;
        }
        let recent = &ramps[start.saturating_sub(stair.len() + 1)..];
        let pace = match next {
            Some(_) => STEP_BYTES / stair.len() as f64,
            None => recent[recent.len() - 1].saturating_sub(recent[0]) as f64 / stair.len() as f64,
        };
        let size =
            |at: usize| level + (pace * (at as f64 + 0.5)).min(STEP_BYTES) - STEP_BYTES / 2.0;
        ramps.extend((0..stair.len()).map(|at| size(at) as u64));
    }
    (ramps != sizes).then_some(ramps)
}
