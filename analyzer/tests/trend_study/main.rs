//! The seeded study of `trend`'s rules. To see its table, with more series of each kind:
//!
//! ```text
//! TREND_STUDY_SERIES=500 TREND_STUDY_HEAPS=4000 cargo test --release --test trend_study -- --nocapture
//! ```

mod heaps;
mod series;

use poolscope::diagnose::trend::{
    By, Course, Metrics, Series, Settings, Trajectory, Trend, Verdict,
};
use poolscope::scan::{Filter, Progress};
use poolscope_schema::PoolId;
use rayon::prelude::*;

use heaps::Recording;
use series::{Background, HELD_OUT, Random, TUNED_ON, series};

/// Of each background: this many without a leak, and as many with one.
const SERIES: u64 = 32;
/// Half of them have a leak.
const HEAPS: u64 = 200;

/// How many series were called growth.
#[derive(Default, Clone, Copy)]
struct Tally {
    series: u32,
    by_default: u32,
    by_thresholds: u32,
    /// The confidence interval held the true slope.
    covered: u32,
}

impl Tally {
    fn plus(self, other: Tally) -> Tally {
        Tally {
            series: self.series + other.series,
            by_default: self.by_default + other.by_default,
            by_thresholds: self.by_thresholds + other.by_thresholds,
            covered: self.covered + other.covered,
        }
    }

    fn percent(&self, count: u32) -> f64 {
        100.0 * f64::from(count) / f64::from(self.series)
    }
}

fn judge(background: &Background, seed: u64, rise: fn(&mut Random) -> f64) -> Tally {
    let mut random = Random(seed);
    let (bytes, slope) = series(background, rise(&mut random), &mut random);
    let shape = Trajectory::of(&bytes).unwrap();
    let thresholds = Metrics::of(&bytes, 30).threshold_verdict().0;
    Tally {
        series: 1,
        by_default: u32::from(shape.course == Course::Growing),
        by_thresholds: u32::from(thresholds == Verdict::MonotonicGrowth),
        covered: u32::from((shape.slope_low..=shape.slope_high).contains(&slope)),
    }
}

/// Series without a leak, with one of exactly 5 times the noise, and with one of 5 to 50 times.
type Row = [Tally; 3];

fn print(name: &str, [none, least, larger]: Row) {
    let (leaks, all) = (least.plus(larger), least.plus(larger).plus(none));
    let figures = [
        least.percent(least.by_default),
        larger.percent(larger.by_default),
        none.percent(none.by_default),
        all.percent(all.covered),
        leaks.percent(leaks.by_thresholds),
        none.percent(none.by_thresholds),
    ];
    println!("| {name} | {} | {} |", all.series, figures.map(|f| format!("{f:.1}%")).join(" | "));
}

#[test]
fn the_default_rule_finds_leaks_and_little_else() {
    let count = std::env::var("TREND_STUDY_SERIES").map_or(SERIES, |text| text.parse().unwrap());
    println!(
        "| Trajectory | Series | Found, rise 5 | Found, rise 5 to 50 | False growth | Slope in interval \
         | Thresholds: found | Thresholds: false |\n|{}",
        " --- |".repeat(8)
    );
    let add = |a: Row, b: Row| [0, 1, 2].map(|kind| a[kind].plus(b[kind]));
    let (mut whole, mut first_seed) = (Row::default(), 0);
    for (group, backgrounds) in [("All tuned on", &TUNED_ON[..]), ("All held out", &HELD_OUT[..])] {
        let mut sum = Row::default();
        for background in backgrounds {
            let mut tally = |count: u64, rise: fn(&mut Random) -> f64| {
                first_seed += 1 << 32;
                let seeds = (first_seed..first_seed + count).into_par_iter();
                seeds.map(|seed| judge(background, seed, rise)).reduce(Tally::default, Tally::plus)
            };
            let row = [
                tally(count, |_| 0.0),
                tally(count / 2, |_| 5.0),
                tally(count / 2, |random| random.scaled(5.0, 50.0)),
            ];
            print(background.name, row);
            sum = add(sum, row);
        }
        print(group, sum);
        whole = add(whole, sum);
    }
    print("All", whole);

    let (none, leaks) = (whole[0], whole[1].plus(whole[2]));
    let all = none.plus(leaks);
    assert!(all.series >= 1000);
    assert!(leaks.percent(leaks.by_default) >= 95.0);
    assert!(none.percent(none.by_default) <= 2.0);
    assert!(all.percent(all.covered) >= 90.0);
}

/// Whether the leak was the first site, or else whether the healthy heap was left alone.
fn is_judged_rightly(recording: Recording, seed: u64) -> bool {
    let has_leak = seed % 2 == 1;
    let (trace, description) = heaps::heap(recording, has_leak, &mut Random(seed << 32));
    let (filter, progress) = (Filter::default(), Progress::default());
    let series = Series::of_pool(&trace, PoolId(0), &By::Auto, &filter, &progress).unwrap();
    let trend = Trend::of(&trace, series, &Settings::default());
    let is_growth = trend.verdict == Verdict::MonotonicGrowth;
    let first = trend.sites.first().filter(|site| site.is_growing());
    let is_right = match has_leak {
        true => is_growth && first.is_some_and(|first| first.site.name.starts_with(heaps::LEAK)),
        false => !is_growth && first.is_none(),
    };
    if !is_right {
        let sites: Vec<_> = trend.sites.iter().map(|one| (&one.site.name, one.evidence)).collect();
        println!("{recording:?} heap {seed}, {description}: {} {sites:?}", trend.verdict);
    }
    is_right
}

/// In how many of 100 heaps the leak was the first site, and how many of 100 healthy ones were accused.
fn study(recording: Recording, usual_count: u64) -> (f64, f64) {
    let count =
        std::env::var("TREND_STUDY_HEAPS").map_or(usual_count, |text| text.parse().unwrap());
    let [spared, found] = [0, 1].map(|kind| {
        let right = (0..count / 2)
            .into_par_iter()
            .filter(|pair| is_judged_rightly(recording, 2 * pair + kind));
        100.0 * right.count() as f64 / (count / 2) as f64
    });
    let accused = 100.0 - spared;
    println!(
        "{recording:?}, {count} heaps: the leak first in {found:.1}%, healthy ones accused {accused:.1}%"
    );
    (found, accused)
}

#[test]
fn a_leak_is_the_first_site_and_caches_are_not_accused() {
    let (found, accused) = study(Recording::Exact, HEAPS);
    assert!(found >= 95.0 && accused <= 2.0);
}

#[test]
fn a_light_heap_is_judged_within_its_error_even_when_it_is_joined_late() {
    for recording in [Recording::Light, Recording::Attached] {
        let (found, accused) = study(recording, HEAPS / 5);
        assert!(found >= 85.0 && accused <= 5.0, "{recording:?}");
    }
}
