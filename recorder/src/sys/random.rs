//! Hashing, and numbers that need only differ from one another.

use std::cell::Cell;

use super::clock::clock_ns;
use super::process::thread_id;

/// A number that differs between processes and calls. It is not secret.
pub fn random() -> u64 {
    let seed = clock_ns(libc::CLOCK_REALTIME) ^ u64::from(thread_id()) << 40;
    mix(seed ^ (&raw const seed).addr() as u64)
}

/// Spreads every bit of `value` over the result.
#[inline]
pub fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// The next of a series of numbers that are exponentially distributed with mean 1.
pub fn exponential(state: &Cell<u64>) -> f64 {
    state.set(state.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
    exponential_of(mix(mix(state.get())))
}

/// Maps uniform bits to an exponential distribution with mean 1. `f64::ln` would load libm into
/// every recorded process.
fn exponential_of(bits: u64) -> f64 {
    let bits = bits | 1;
    let mantissa = (bits << bits.leading_zeros()) as f64 / (1u64 << 63) as f64;
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series =
        [9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * ratio * ratio + 1.0 / odd);
    f64::from(bits.leading_zeros() + 1) * std::f64::consts::LN_2 - 2.0 * ratio * series
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_follow_the_logarithm() {
        for bits in (1..10_000u64).map(|n| crate::sys::mix(n) >> (n % 40)) {
            let exact = -((bits | 1) as f64 / 2f64.powi(64)).ln();
            assert!((super::exponential_of(bits) - exact).abs() < 1e-5, "{bits}");
        }
    }
}
