//! Series without noise, which deterministic programs make and the seeded study does not.

use proptest::prelude::*;

use super::*;

fn shape(points: u32, value: impl Fn(f64) -> f64) -> Trajectory {
    let bytes: Vec<u64> = (0..points).map(|at| (1e6 + value(f64::from(at))) as u64).collect();
    Trajectory::of(&bytes).unwrap()
}

#[test]
fn exact_shapes_get_their_course() {
    use Course::*;
    type Case = (&'static str, Course, fn(f64) -> f64);
    let cases: [Case; 22] = [
        ("constant", Level, |_| 0.0),
        ("falling", Level, |t| -100.0 * t),
        ("warm-up", Level, |t| 1e8 * (1.0 - (-t / 40.0).exp())),
        ("step", Level, |t| f64::from(t > 150.0) * 1e8),
        ("burst", Level, |t| f64::from((200.0..230.0).contains(&t)) * 1e7),
        ("square wave", Level, |t| f64::from(t % 60.0 > 30.0) * 1e7),
        ("sawtooth", Level, |t| t % 17.3 * 1e4),
        ("teeth just short of whole", Level, |t| (t + 7.5) % 16.99 * 1e4),
        ("teeth that slip once", Level, |t| (t + 3.2) % 19.93 * 1e4),
        ("teeth that slip often", Level, |t| t % 40.9 * 1e4),
        ("long teeth", Level, |t| t % 120.0 * 1e4),
        ("one tooth and a half", Unclear, |t| t % 200.0 * 1e4),
        ("ramp", LevelledOff, |t| t.min(180.0) * 1e4),
        ("stairs that stop", LevelledOff, |t| (t.min(160.0) / 20.0).floor() * 1e5),
        ("a few bytes a step", Growing, |t| 16.0 * t),
        ("leak under a large step", Growing, |t| 1e3 * t + f64::from(t > 150.0) * 1e8),
        ("leak under large teeth", Growing, |t| 100.0 * t + t % 37.0 * 1e4),
        ("leak freed at the very end", Growing, |t| if t < 298.0 { 1e4 * t } else { 3e5 }),
        ("stairs", Growing, |t| (t / 40.0).floor() * 1e5),
        ("doubling buffer", Growing, |t| (t + 1.0).log2().floor().exp2() * 1e4),
        ("late onset", Growing, |t| (t - 200.0).max(0.0) * 1e4),
        ("square root", Growing, |t| t.sqrt() * 1e5),
    ];
    for (name, course, value) in cases {
        assert_eq!(shape(300, value).course, course, "{name}");
    }
}

#[test]
fn a_long_series_keeps_its_own_units() {
    let found = shape(50_000, |t| 3.0 * t + f64::from(t >= 30_000.0) * 1e6);
    assert!((found.slope - 3.0).abs() < 0.01, "{found:?}");
    assert!(found.steps.iter().all(|step| step.point.abs_diff(30_000) < 100), "{found:?}");
    assert!(
        found.steps.iter().map(|step| step.change_bytes).sum::<i64>().abs_diff(1_000_000) < 999
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_numbers_give_finite_figures(
        bytes in prop::collection::vec(prop_oneof![any::<u64>(), Just(0), Just(u64::MAX)], 0..60),
    ) {
        let found = Trajectory::of(&bytes);
        prop_assert_eq!(found.is_some(), bytes.len() >= LEAST_POINTS);
        for shape in found.iter() {
            prop_assert!(shape.slope_low <= shape.slope && shape.slope <= shape.slope_high);
            prop_assert!((shape.slope_high - shape.slope_low + shape.detectable_slope).is_finite());
        }
    }
}
