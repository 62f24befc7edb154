//! Seeded series of peaks, with and without a leak.
//!
//! Everything is drawn in units of the noise's standard deviation. "The noise" is the random part
//! alone: warm-up, teeth, steps and spikes come on top of it, and are often far larger than a leak.

use std::f64::consts::TAU;

pub const POINTS: usize = 300;

/// SplitMix64, so that the study is the same on every machine and with every dependency.
pub struct Random(pub u64);

impl Random {
    fn unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ mixed >> 31) >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.unit()
    }

    /// Every factor of two in the range is as likely as any other.
    pub fn scaled(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * self.unit().ln()).sqrt() * (TAU * self.unit()).cos()
    }
}

type Part = fn(&mut Random) -> Vec<f64>;

/// What a series does besides leaking.
pub struct Background {
    pub name: &'static str,
    pub parts: &'static [Part],
}

const fn background(name: &'static str, parts: &'static [Part]) -> Background {
    Background { name, parts }
}

/// The shapes on which the rule's constants were chosen, with other seeds.
pub const TUNED_ON: [Background; 11] = [
    background("flat", &[white]),
    background("warm-up", &[white, warm_up]),
    background("growth that levels off", &[white, ramp]),
    background("sawtooth", &[white, sawtooth]),
    background("uneven sawtooth", &[white, uneven_sawtooth]),
    background("one-off step", &[white, step]),
    background("spikes", &[white, spikes]),
    background("correlated noise", &[correlated]),
    background("warm-up, step and spikes", &[white, warm_up, step, spikes]),
    background("sawtooth of any period", &[white, sawtooth_of_any_period]),
    background("sawtooth of nearly whole period", &[white, sawtooth_of_nearly_whole_period]),
];

/// Shapes that played no part in choosing the constants.
pub const HELD_OUT: [Background; 7] = [
    background("two steps", &[white, step, step]),
    background("S-shaped warm-up", &[white, s_curve]),
    background("skewed noise", &[skewed]),
    background("slow and fast noise", &[slow_and_fast]),
    background("sine wave", &[white, sine]),
    background("warm-up and sawtooth", &[white, warm_up, sawtooth]),
    background("correlated noise, step and spikes", &[correlated, step, spikes]),
];

fn each(value: impl FnMut(f64) -> f64) -> Vec<f64> {
    (0..POINTS).map(|at| at as f64).map(value).collect()
}

fn white(random: &mut Random) -> Vec<f64> {
    each(|_| random.normal())
}

/// Gumbel's distribution, which the highest of many values follows.
fn skewed(random: &mut Random) -> Vec<f64> {
    each(|_| -(-random.unit().ln()).ln() / 1.2825)
}

fn correlated(random: &mut Random) -> Vec<f64> {
    let (correlation, mut value) = (random.between(0.5, 0.9), random.normal());
    each(|_| {
        value = correlation * value + (1.0 - correlation * correlation).sqrt() * random.normal();
        value
    })
}

fn slow_and_fast(random: &mut Random) -> Vec<f64> {
    correlated(random).iter().map(|slow| 0.8 * slow + 0.6 * random.normal()).collect()
}

fn warm_up(random: &mut Random) -> Vec<f64> {
    let (height, constant) = (random.scaled(5.0, 200.0), random.between(3.0, 30.0));
    each(|at| height * (1.0 - (-at / constant).exp()))
}

fn s_curve(random: &mut Random) -> Vec<f64> {
    let (height, middle) = (random.scaled(5.0, 200.0), random.between(10.0, 60.0));
    each(|at| height / (1.0 + (5.0 * (1.0 - at / middle)).exp()))
}

fn ramp(random: &mut Random) -> Vec<f64> {
    let (height, end) = (random.scaled(10.0, 100.0), random.between(100.0, 200.0));
    each(|at| height * (at / end).min(1.0))
}

fn sawtooth(random: &mut Random) -> Vec<f64> {
    let (height, period) = (random.scaled(3.0, 50.0), random.scaled(5.0, 80.0).round());
    let phase = random.between(0.0, period).floor();
    each(|at| height * ((at + phase) % period) / period)
}

fn sawtooth_of_any_period(random: &mut Random) -> Vec<f64> {
    let period = random.scaled(5.0, 80.0);
    teeth_of(period, random)
}

/// Its points slide along the teeth by less than two points over the whole series.
fn sawtooth_of_nearly_whole_period(random: &mut Random) -> Vec<f64> {
    let period = random.scaled(5.0, 80.0).round();
    teeth_of(period * (1.0 + random.between(-2.0, 2.0) / POINTS as f64), random)
}

fn teeth_of(period: f64, random: &mut Random) -> Vec<f64> {
    let (height, phase) = (random.scaled(3.0, 50.0), random.between(0.0, period));
    each(|at| height * ((at + phase) % period) / period)
}

fn uneven_sawtooth(random: &mut Random) -> Vec<f64> {
    let (height, period) = (random.scaled(3.0, 50.0), random.scaled(10.0, 60.0));
    let (mut from, mut to) = (0.0, period * random.unit());
    each(|at| {
        if at >= to {
            (from, to) = (at, at + period * random.between(0.6, 1.4));
        }
        height * (at - from) / period
    })
}

fn sine(random: &mut Random) -> Vec<f64> {
    let (height, period) = (random.scaled(1.0, 20.0), random.scaled(8.0, 80.0));
    let phase = random.between(0.0, TAU);
    each(|at| height * (TAU * at / period + phase).sin())
}

fn step(random: &mut Random) -> Vec<f64> {
    let (height, when) = (random.scaled(2.0, 100.0), random.between(20.0, 290.0));
    each(|at| if at >= when { height } else { 0.0 })
}

fn spikes(random: &mut Random) -> Vec<f64> {
    let (share, height) = (random.between(0.005, 0.05), random.scaled(5.0, 100.0));
    each(|_| if random.unit() < share { height * random.between(0.5, 1.5) } else { 0.0 })
}

/// A series in bytes, and the true slope of its leak, which rises by `rise` times the noise. The
/// noise is between 16 bytes and 64 MiB, and the series between a few KiB and many GiB.
pub fn series(background: &Background, rise: f64, random: &mut Random) -> (Vec<u64>, f64) {
    let noise_bytes = random.scaled(16.0, f64::from(64 << 20));
    let floor = random.scaled(100.0, 1000.0);
    let mut values = each(|at| floor + rise * at / POINTS as f64);
    for part in background.parts {
        values.iter_mut().zip(part(random)).for_each(|(value, more)| *value += more);
    }
    let bytes = values.iter().map(|value| (value * noise_bytes) as u64);
    (bytes.collect(), rise * noise_bytes / POINTS as f64)
}
