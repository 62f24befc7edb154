//! Which blocks are drawn. Each thread counts bytes down to its next sample.
//!
//! The gaps are exponential, so a block's chance depends on its size alone, whatever came before it.

use poolscope_schema::fact::Sampling;

use crate::sys;
use crate::sys::thread::Thread;

/// Each request counts as this much more, about what an allocator adds. Otherwise a sample of a
/// request for one byte would have to stand for very many.
const PAD_BYTES: u64 = 16;

/// Counts a request down. False, with nothing changed, if [`draw`] has to look at it.
#[inline(always)]
pub fn passes_over(thread: &Thread, size_bytes: u64) -> bool {
    // A request so large that this wraps will fail, and failures are recorded in any case.
    let left = thread.bytes_until_look.get().checked_sub(size_bytes.wrapping_add(PAD_BYTES));
    left.map(|left| thread.bytes_until_look.set(left)).is_some()
}

/// The chance that the request had, if it is drawn. `next_interval` gives the mean of each new gap.
pub fn draw(
    thread: &Thread,
    sampling: Sampling,
    size_bytes: u64,
    next_interval: impl Fn() -> u64,
) -> Option<f64> {
    if sampling.is_certain(size_bytes) {
        return Some(1.0);
    }
    let new_gap = || {
        thread.mean_gap_bytes.set(next_interval());
        (sys::exponential(&thread.random) * thread.mean_gap_bytes.get() as f64) as u64
    };
    let gap = match thread.bytes_after_look.get().checked_sub(1) {
        Some(after) => thread.bytes_until_look.get() + after,
        None => new_gap(),
    };
    let left = gap.checked_sub(size_bytes + PAD_BYTES);
    let had = left.is_none().then(|| chance(size_bytes + PAD_BYTES, thread.mean_gap_bytes.get()));
    // A look comes at least once an interval, so that no large request passes without one.
    let gap = left.unwrap_or_else(new_gap);
    thread.bytes_until_look.set(gap.min(sampling.interval_bytes));
    thread.bytes_after_look.set(gap.saturating_sub(sampling.interval_bytes) + 1);
    had
}

/// Makes the thread's next request begin a new gap.
pub fn reset(thread: &Thread) {
    thread.bytes_until_look.set(0);
    thread.bytes_after_look.set(0);
}

/// `1 - exp(-bytes / interval_bytes)`. `f64::exp` would load libm into every recorded process.
pub fn chance(bytes: u64, interval_bytes: u64) -> f64 {
    const DOUBLINGS: u32 = 8;
    let step = (bytes as f64 / interval_bytes as f64).min(40.0) / f64::from(1 << DOUBLINGS);
    let series = [6.0, 5.0, 4.0, 3.0, 2.0].iter().fold(1.0, |sum, n| 1.0 - step / n * sum);
    (0..DOUBLINGS).fold(step * series, |chance, _| chance * (2.0 - chance))
}

#[cfg(test)]
mod tests {
    use super::super::Sample;
    use super::*;
    use crate::sys::thread::Entered;

    #[test]
    fn the_chance_follows_the_exponential() {
        for bytes in (0..40).map(|power| 1 << power) {
            let exact = -(-(bytes as f64) / 65536.0).exp_m1();
            assert!((chance(bytes, 65536) / exact - 1.0).abs() < 1e-8, "{bytes}");
        }
    }

    /// The sites take turns, and one round of them is exactly one interval long.
    #[test]
    fn each_site_lies_within_two_stated_errors_in_93_of_100_seeded_runs() {
        let (thread, sampling) = (Entered::new().unwrap(), Sampling::new(512 << 10, false));
        let sites: [(u64, u64); 4] = [(48, 2048), (1008, 128), (65_520, 1), (196_592, 1)];
        let (rounds, runs) = (200, 100);
        let (mut within, mut sum_of_all) = (0, [0.0; 4]);
        for seed in 0..runs {
            thread.random.set(sys::mix(seed));
            reset(&thread);
            // In half of the runs, the gaps have means that differ.
            let mean = || sampling.interval_bytes >> (seed % 2 * (thread.random.get() % 3));
            let mut sums = [(0.0, 0.0); 4];
            for (site, &(size, count)) in (0..rounds).flat_map(|_| sites.iter().enumerate()) {
                for _ in (0..count).filter(|_| !passes_over(&thread, size)) {
                    let Some(chance) = draw(&thread, sampling, size, mean) else { continue };
                    let sample = Sample::new(sampling, size, size + 8, chance);
                    sums[site].0 += sample.weight_bytes as f64;
                    sums[site].1 += sampling.variance(sample.size_bytes, sample.weight_bytes);
                }
            }
            for (((size, count), (bytes, variance)), all) in
                sites.into_iter().zip(sums).zip(&mut sum_of_all)
            {
                let exact = ((size + 8) * count * rounds) as f64;
                within += u64::from((bytes - exact).abs() <= 2.0 * f64::sqrt(variance));
                *all += bytes / exact / runs as f64;
            }
        }
        assert!(within >= 4 * 93, "{within}");
        assert!(sum_of_all.iter().all(|mean| (mean - 1.0).abs() < 0.07), "{sum_of_all:?}");
    }

    #[test]
    fn a_request_of_the_interval_is_always_drawn() {
        let (thread, sampling) = (Entered::new().unwrap(), Sampling::new(4096, false));
        for _ in 0..1000 {
            draw(&thread, sampling, 100, || 4096);
            assert!(!passes_over(&thread, 4096));
            assert_eq!(draw(&thread, sampling, 4096, || 4096), Some(1.0));
        }
    }
}
