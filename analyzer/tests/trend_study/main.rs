//! The seeded study of `trend`'s rules. To see its table, with more series of each kind:
//!
//! ```text
//! TREND_STUDY_SERIES=500 cargo test --release --test trend_study -- --nocapture
//! ```

mod series;

use poolscope::analysis::trend::{Course, Metrics, Shape, Verdict};
use rayon::prelude::*;

use series::{Background, HELD_OUT, Random, TUNED_ON, series};

/// Of each background: this many without a leak, and as many with one.
const SERIES: u64 = 32;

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
    let shape = Shape::of(&bytes).unwrap();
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
        "| Shape | Series | Found, rise 5 | Found, rise 5 to 50 | False growth | Slope in interval \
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
