//! One figure over a life of any length, in a bounded amount of memory.

use std::collections::VecDeque;

use crate::units::MIB;

const RECENT_US: u64 = 60_000_000;
const MOST_POINTS: usize = 512;
/// A climb is judged on this many stretches of the last minute, which must span at least this long.
const STRETCHES: u64 = 6;
const LEAST_CLIMB_US: u64 = 5_000_000;
/// A smaller rise may be the recorder's own ring filling up.
const LEAST_CLIMB_BYTES: u64 = 5 * MIB;

/// Pairs of a time and a size.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Readings {
    /// The highest of each stretch of `1 << shift` microseconds, with the time of its first.
    whole: Vec<(u64, u64)>,
    shift: u32,
    /// Every reading of the last minute.
    recent: VecDeque<(u64, u64)>,
}

impl Readings {
    /// A reading that is no later than the last is left out.
    pub fn add(&mut self, time_us: u64, bytes: u64) {
        if self.last_us().is_some_and(|last_us| time_us <= last_us) {
            return;
        }
        self.recent.push_back((time_us, bytes));
        while self.recent.front().is_some_and(|first| time_us - first.0 > RECENT_US) {
            self.recent.pop_front();
        }
        match self.whole.last_mut().filter(|last| last.0 >> self.shift == time_us >> self.shift) {
            Some(last) => last.1 = last.1.max(bytes),
            None => self.whole.push((time_us, bytes)),
        }
        while self.whole.len() > MOST_POINTS {
            self.shift += 1;
            self.whole.dedup_by(|later, kept| {
                let is_joined = later.0 >> self.shift == kept.0 >> self.shift;
                kept.1 = kept.1.max(if is_joined { later.1 } else { 0 });
                is_joined
            });
        }
    }

    pub fn last_us(&self) -> Option<u64> {
        self.recent.back().map(|last| last.0)
    }

    pub fn last_bytes(&self) -> Option<u64> {
        self.recent.back().map(|last| last.1)
    }

    /// The time from the first reading to the last.
    pub fn span_us(&self) -> u64 {
        self.whole.first().zip(self.last_us()).map_or(0, |(first, last_us)| last_us - first.0)
    }

    /// The change over the last minute, or over the whole of a shorter life.
    pub fn recent_change_bytes(&self) -> Option<i128> {
        let (first, last) = (self.recent.front()?, self.recent.back()?);
        (last.0 > first.0).then(|| i128::from(last.1) - i128::from(first.1))
    }

    /// The bytes a second by which it has climbed throughout the last minute, if it has. It looks at
    /// the troughs, so neither one step nor a sawtooth is a climb.
    pub fn climb(&self) -> Option<f64> {
        let from_us = self.recent.front()?.0;
        let stretch_us = (self.last_us()? - from_us) / STRETCHES + 1;
        let floor = |stretch| {
            let within = self.recent.iter().filter(|own| (own.0 - from_us) / stretch_us == stretch);
            within.map(|own| own.1).min()
        };
        let floors: Vec<u64> = (0..STRETCHES).map(floor).collect::<Option<_>>()?;
        let mut rises: Vec<u64> =
            floors.windows(2).map(|pair| pair[1].checked_sub(pair[0])).collect::<Option<_>>()?;
        let latest = *rises.last()?;
        rises.sort_unstable();
        let usual = rises[rises.len() / 2];
        let is_climb = stretch_us * STRETCHES >= LEAST_CLIMB_US
            && usual >= LEAST_CLIMB_BYTES / (STRETCHES - 1)
            && latest >= usual / 4;
        is_climb.then(|| usual as f64 / stretch_us as f64 * 1e6)
    }

    /// The highest reading in each of `count` equal stretches. One without any repeats the last.
    pub fn columns(&self, count: usize) -> Vec<u64> {
        let Some(&(from_us, mut level)) = self.whole.first() else { return Vec::new() };
        let (span_us, mut points) = (u128::from(self.span_us()), self.whole.iter().peekable());
        let column = |column: usize| {
            let end_us = from_us + (span_us * column as u128 / count as u128) as u64;
            let within = std::iter::from_fn(|| points.next_if(|point| point.0 <= end_us));
            let sizes: Vec<u64> = within.map(|point| point.1).collect();
            level = sizes.last().copied().unwrap_or(level);
            sizes.into_iter().fold(level, u64::max)
        };
        (1..=count).map(column).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(seconds: u64, bytes_at: impl Fn(u64) -> u64) -> Readings {
        let mut readings = Readings::default();
        (0..seconds).for_each(|second| readings.add(second * 1_000_000, bytes_at(second)));
        readings
    }

    #[test]
    fn only_a_steady_rise_that_goes_on_is_a_climb() {
        let surge = readings(86_400, |second| 500 * MIB + second.saturating_sub(86_300) * MIB);
        assert!((surge.climb().unwrap() / MIB as f64 - 1.0).abs() < 0.05);
        assert_eq!(surge.recent_change_bytes(), Some(60 << 20));
        assert_eq!(readings(100, |second| if second < 70 { MIB } else { 900 * MIB }).climb(), None);
        assert_eq!(readings(100, |second| second % 7 * 50 * MIB).climb(), None);
        assert_eq!(readings(100, |second| second.min(75) * MIB).climb(), None);
        assert_eq!(readings(100, |second| second * 1024).climb(), None);
    }

    #[test]
    fn a_long_life_stays_small_and_keeps_its_spike() {
        let week = readings(600_000, |second| if second == 150_500 { 9 } else { 1 });
        assert!(week.whole.len() <= MOST_POINTS && week.recent.len() <= 61);
        assert_eq!(week.columns(6), [1, 9, 1, 1, 1, 1]);
    }
}
