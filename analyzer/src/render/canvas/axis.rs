//! Axes with round ticks: sizes in binary units, counts and times.

use crate::units;

#[derive(Debug, Clone, PartialEq)]
pub struct Tick {
    pub value: f64,
    pub label: String,
}

/// A range of values, and the ticks on it.
#[derive(Debug, Clone, PartialEq)]
pub struct Axis {
    from: f64,
    to: f64,
    logarithmic: bool,
    pub ticks: Vec<Tick>,
}

/// About this many ticks are put on an axis.
const TICKS: f64 = 7.0;

impl Axis {
    /// An axis without ticks.
    pub fn plain(from: f64, to: f64) -> Axis {
        Axis {
            from,
            to: if to > from { to } else { from + 1.0 },
            logarithmic: false,
            ticks: vec![],
        }
    }

    /// Sizes in bytes, from `from` to `to` exactly. All ticks are in one unit.
    pub fn sizes(from: f64, to: f64) -> Axis {
        let axis = Axis::plain(from, to);
        let (unit_bytes, unit) = units::size_unit((axis.to / 1.25) as u64);
        let unit_bytes = unit_bytes as f64;
        let step = round_step((axis.to - from) / unit_bytes / TICKS);
        // Quarters of a binary unit are round, and fifths are not.
        let step = if (0.15..0.25).contains(&step) { 0.25 } else { step }.max(1.0 / unit_bytes);
        axis.ticked(step * unit_bytes, |bytes| match bytes {
            0.0 => "0".to_owned(),
            _ => format!("{} {unit}", units::trimmed(bytes / unit_bytes, 6)),
        })
    }

    /// Sizes from zero to a little above `most_bytes`.
    pub fn sizes_up_to(most_bytes: u64) -> Axis {
        Axis::sizes(0.0, most_bytes.max(1) as f64 * 1.06)
    }

    /// Sizes on a logarithmic scale, with some room on either side.
    pub fn log_sizes(least_bytes: u64, most_bytes: u64) -> Axis {
        let (least, most) = (least_bytes.max(1) as f64, most_bytes.max(least_bytes).max(1) as f64);
        let margin = (most / least).powf(0.05).max(1.5);
        let (from, to) = (least / margin, most * margin);
        let octaves = (to / from).log2();
        let stride = [1, 2, 5].into_iter().find(|&n| octaves / n as f64 <= 14.0).unwrap_or(10);
        let ticks = (0..64).step_by(stride).map(|power| 1u64 << power);
        let ticks = ticks.filter(|&bytes| (from..=to).contains(&(bytes as f64)));
        let ticks =
            ticks.map(|bytes| Tick { value: bytes as f64, label: units::round_size(bytes) });
        Axis { from, to, logarithmic: true, ticks: ticks.collect() }
    }

    /// Whole numbers, such as sequence ids or steps.
    pub fn counts(from: f64, to: f64) -> Axis {
        let axis = Axis::plain(from, to);
        let step = round_step((axis.to - from) / TICKS).max(1.0);
        let (unit, suffix) = match step {
            1e8.. if to >= 2e9 => (1e9, " billion"),
            1e5.. if to >= 2e6 => (1e6, " M"),
            _ => (1.0, ""),
        };
        axis.ticked(step, |value| match value {
            _ if unit == 1.0 || value == 0.0 => units::count(value as u64),
            _ => format!("{}{suffix}", units::trimmed(value / unit, 1)),
        })
    }

    /// Times in microseconds. All ticks are in one unit.
    pub fn times(from_us: f64, to_us: f64) -> Axis {
        let axis = Axis::plain(from_us, to_us);
        let (unit_us, unit) = match axis.to - from_us {
            3.5e11.. => (8.64e10, "d"),
            1.5e10.. => (3.6e9, "h"),
            3e8.. => (6e7, "min"),
            _ if axis.to >= 2e6 => (1e6, "s"),
            _ if axis.to >= 2e3 => (1e3, "ms"),
            _ => (1.0, "µs"),
        };
        let step = round_step((axis.to - from_us) / unit_us / TICKS).max(1.0 / unit_us);
        axis.ticked(step * unit_us, |us| format!("{} {unit}", units::trimmed(us / unit_us, 6)))
    }

    /// Where `value` lies: 0 at the axis's start and 1 at its end, and never outside.
    pub fn share(&self, value: f64) -> f64 {
        let share = match self.logarithmic {
            true => (value / self.from).ln() / (self.to / self.from).ln(),
            false => (value - self.from) / (self.to - self.from),
        };
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }

    fn ticked(mut self, step: f64, label: impl Fn(f64) -> String) -> Axis {
        let first = (self.from.max(0.0) / step).ceil();
        let values = (0..2 * TICKS as u32).map(|index| (first + f64::from(index)) * step);
        let values = values.take_while(|&value| value <= self.to);
        self.ticks = values.map(|value| Tick { value, label: label(value) }).collect();
        self.ticks.dedup();
        self
    }
}

/// The step of 1, 2 or 5 times a power of ten that is nearest to `rough`.
fn round_step(rough: f64) -> f64 {
    let decade = 10f64.powf(rough.log10().floor());
    decade
        * match rough / decade {
            ..1.3 => 1.0,
            ..2.8 => 2.0,
            ..6.5 => 5.0,
            _ => 10.0,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> String {
        axis.ticks.iter().map(|tick| tick.label.as_str()).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn ticks_are_round() {
        let sizes = "0; 20 MiB; 40 MiB; 60 MiB; 80 MiB; 100 MiB";
        assert_eq!(labels(Axis::sizes_up_to(110 << 20)), sizes);
        let quarters = "0; 0.25 GiB; 0.5 GiB; 0.75 GiB; 1 GiB; 1.25 GiB; 1.5 GiB";
        assert_eq!(labels(Axis::sizes_up_to(3 << 29)), quarters);
        assert_eq!(labels(Axis::sizes_up_to(0)), "0; 1 B");
        assert_eq!(labels(Axis::log_sizes(512, 4096)), "512 B; 1 KiB; 2 KiB; 4 KiB");
        assert_eq!(labels(Axis::counts(0.0, 1e8)), "0; 20 M; 40 M; 60 M; 80 M; 100 M");
        assert_eq!(labels(Axis::times(1e6, 3.2e6)), "1 s; 1.5 s; 2 s; 2.5 s; 3 s");
    }
}
