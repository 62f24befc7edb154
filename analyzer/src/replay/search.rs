//! Which settings are worth trying, and the search for the least memory that works.

use super::Replayer;
use super::caching::{GRANULE_BYTES, MIB, Settings};
use crate::Result;

/// Doublings before a search for more memory gives up.
const MAX_DOUBLINGS: u32 = 24;

impl Replayer {
    /// The recorded settings, and then the useful others that this PyTorch accepts, simplest first.
    /// Each change is tried alone and on top of the recorded settings. A memory fraction is there
    /// for a reason, so all but one of them keep it.
    pub fn candidates(&self) -> Vec<Settings> {
        let recorded = &self.recorded;
        let Settings { padding_bytes, memory_fraction, .. } = *recorded;
        let plain = Settings { padding_bytes, memory_fraction, ..Default::default() };
        let expand = |base: &Settings| Settings { expandable_segments: true, ..base.clone() };
        let split =
            |base: &Settings, mib| Settings { max_split_bytes: Some(mib * MIB), ..base.clone() };
        let round = |base: &Settings, n| Settings { roundup_divisions: [n; _], ..base.clone() };

        let mut all = vec![recorded.clone(), plain.clone(), expand(&plain), expand(recorded)];
        if !self.dialect.fraction_is_fixed {
            all.push(Settings { memory_fraction: None, ..recorded.clone() });
        }
        // Garbage is only collected under a fraction, which means nothing without a device's size.
        let has_cap = self.limits.devices.iter().any(|(_, device)| device.limit_bytes.is_some());
        let share = memory_fraction.or(self.limits.total_bytes.filter(|_| !has_cap).map(|_| 0.99));
        for base in [&plain, recorded] {
            all.extend([512, 256, 128, 64, 32].map(|mib| split(base, mib)));
            all.extend([16, 4].map(|divisions| round(base, divisions)));
            let rounding = Some(512 * MIB);
            all.push(Settings { max_non_split_rounding_bytes: rounding, ..split(base, 128) });
            all.extend([split(&expand(base), 128), round(&expand(base), 16)]);
            if has_cap || share.is_some() {
                all.extend([0.8, 0.6].map(|threshold| Settings {
                    garbage_collection_threshold: Some(threshold),
                    memory_fraction: share,
                    ..base.clone()
                }));
            }
        }
        all.retain(|settings| settings == recorded || self.dialect.accepts(settings, recorded));
        let mut distinct = Vec::new();
        for settings in all {
            if !distinct.contains(&settings) {
                distinct.push(settings);
            }
        }
        distinct
    }
}

/// Where searches around a size stop: at 2 MiB, or at about a thousandth of it.
pub fn precision_bytes(bytes: u64) -> u64 {
    (1 << (bytes >> 10).max(1).ilog2()).max(GRANULE_BYTES)
}

/// The lowest number above `failing` that `works`, looked for from `guess`; `None` if there is none.
///
/// More memory changes when the cache is flushed, so now and then it does harm. The answer was seen
/// to work and the number below it to fail, but a lower one may work by luck.
pub fn lowest(
    mut failing: i64,
    guess: i64,
    mut works: impl FnMut(i64) -> Result<bool>,
) -> Result<Option<i64>> {
    let mut working = guess.max(failing + 1);
    let (mut stride, mut doublings) = (working - failing, 0);
    while !works(working)? {
        if doublings == MAX_DOUBLINGS {
            return Ok(None);
        }
        failing = working;
        working = working.saturating_add(stride);
        (stride, doublings) = (stride.saturating_mul(2), doublings + 1);
    }
    while working - failing > 1 {
        let middle = failing + (working - failing) / 2;
        if works(middle)? { working = middle } else { failing = middle }
    }
    Ok(Some(working))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_is_found_from_any_guess() {
        for threshold in -9..40 {
            for guess in -12..50 {
                assert_eq!(lowest(-10, guess, |n| Ok(n >= threshold)).unwrap(), Some(threshold));
            }
        }
        assert_eq!(lowest(0, 1, |_| Ok(false)).unwrap(), None);
    }
}
