//! Clocks. Each is read through the vDSO, without a system call, wherever the machine has a
//! clock that programs can read.

use super::sandbox::{Need, allows};

#[inline]
pub(super) fn clock_ns(clock: libc::clockid_t) -> u64 {
    // The coarse clocks never need the kernel, nor the time stamp counter that strict mode forbids.
    let clock = match clock {
        libc::CLOCK_MONOTONIC if !allows(Need::Clock) => libc::CLOCK_MONOTONIC_COARSE,
        libc::CLOCK_REALTIME if !allows(Need::Clock) => libc::CLOCK_REALTIME_COARSE,
        _ => clock,
    };
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn monotonic_us() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC) / 1000
}

pub fn unix_us() -> u64 {
    clock_ns(libc::CLOCK_REALTIME) / 1000
}
