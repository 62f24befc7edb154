//! Is one call site still growing? The judge looks at nothing but that site's history.
//!
//! A leak keeps its oldest blocks and adds to them at a steady rate. A cache frees old blocks to
//! make room, or takes ever fewer new ones as it fills. A site that frees old blocks can still
//! grow without bound, as a backlog or a buffer does, but it must then show that it is not slowing.

use serde::Serialize;

use super::shape::{Course, LEAST_POINTS, Trajectory, warm_up_points};
use crate::analysis::sites::{Ages, Amount, SiteHistory};

/// A block is old once it has lived for this share of the run.
const OLD_AGE: f64 = 0.25;
/// A site keeps its old blocks if it frees less than this share of them.
const MOST_TURNOVER: f64 = 0.03;
/// Blocks that came at fewer instants than this may be one-off.
const FEWEST_ARRIVALS: usize = 6;
/// A site has stopped if nothing that it keeps came in this last share of the run.
const LEAST_QUIET: f64 = 0.06;
/// A rate that falls below this share of the earlier one is slowing.
const STEADY: f64 = 0.8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SiteCourse {
    Growing,
    Unclear,
    Levelled,
}

impl SiteCourse {
    pub fn name(self) -> &'static str {
        match self {
            SiteCourse::Growing => "growing",
            SiteCourse::Unclear => "unclear",
            SiteCourse::Levelled => "levelled",
        }
    }
}

/// What a site's course rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// It frees none of its old blocks, and adds more at a steady rate.
    KeepsOldest,
    /// Its total keeps rising, although it frees old blocks or their ages are unknown.
    KeepsRising,
    /// It rises, and frees old blocks as a cache does.
    TurnsOver,
    /// It rises ever more slowly.
    Slowing,
    /// It rose, and has stopped.
    Stopped,
    /// It does not rise by more than its noise.
    Level,
    /// It rose, but in too few steps, or too unevenly, to say more.
    Uneven,
    /// It rises, but the pool as a whole does not, or by too little to matter.
    Outweighed,
    /// It keeps its new blocks, but RSS shows that they replace ones from before the recording.
    Replaces,
    /// It keeps its old blocks and adds much, while other sites give up as much.
    TakesOver,
}

impl Evidence {
    pub fn course(self) -> SiteCourse {
        match self {
            Evidence::KeepsOldest | Evidence::KeepsRising => SiteCourse::Growing,
            Evidence::Stopped | Evidence::Level => SiteCourse::Levelled,
            _ => SiteCourse::Unclear,
        }
    }

    /// True if the site's rise is of the kind that a cache has.
    pub fn is_bounded(self) -> bool {
        matches!(
            self,
            Evidence::TurnsOver | Evidence::Slowing | Evidence::Stopped | Evidence::Replaces
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Judgement {
    pub evidence: Evidence,
    /// The bytes that it adds from one instant to the next, at the end of the run.
    pub slope: f64,
}

impl Judgement {
    pub fn of(history: &SiteHistory) -> Judgement {
        if history.held.len() < LEAST_POINTS {
            return Judgement { evidence: Evidence::Uneven, slope: 0.0 };
        }
        let turnover = history.ages.as_ref().and_then(turnover);
        let keeps_oldest = turnover.is_some_and(|share| share < MOST_TURNOVER);
        let by_ages = history.ages.as_ref().filter(|_| keeps_oldest).and_then(by_kept_blocks);
        by_ages.unwrap_or_else(|| by_totals(history, turnover))
    }
}

/// The share of the site's old blocks that it has freed. `None` if it has no old blocks and freed
/// no young ones.
fn turnover(ages: &Ages) -> Option<f64> {
    let instants = ages.kept.len();
    let old = (instants as f64 * OLD_AGE) as usize;
    let freed = Amount::sum(&ages.freed[old..]);
    // What a program sets up for good at its start says nothing of what it does later.
    let kept = Amount::sum(&ages.kept[warm_up_points(instants)..instants - old]);
    if freed.bytes + kept.bytes > 0.0 {
        // A map that only grows still frees its one large table each time that it is resized.
        let by_blocks = freed.blocks / (freed.blocks + kept.blocks).max(1.0);
        let is_table = freed.blocks < FEWEST_ARRIVALS as f64 && by_blocks < MOST_TURNOVER;
        return Some(if is_table { by_blocks } else { freed.bytes / (freed.bytes + kept.bytes) });
    }
    (Amount::sum(&ages.freed).bytes > 0.0).then_some(1.0)
}

/// Judges the blocks that have outlived all that the site frees, so that its short-lived blocks add
/// no noise. `None` if there are too few.
fn by_kept_blocks(ages: &Ages) -> Option<Judgement> {
    let instants = ages.kept.len();
    let young = &ages.freed[..(instants as f64 * OLD_AGE) as usize];
    let longest_life = young.iter().rposition(|freed| freed.bytes > 0.0).unwrap_or(0);
    let kept = &ages.kept[warm_up_points(instants)..instants - longest_life];
    let arrivals: Vec<usize> = (0..kept.len()).filter(|&at| kept[at].bytes > 0.0).collect();
    if arrivals.len() < FEWEST_ARRIVALS {
        return None;
    }
    let judged = |evidence, slope| Some(Judgement { evidence, slope });
    let longest_gap = arrivals.windows(2).map(|pair| pair[1] - pair[0]).max()?;
    let quiet = kept.len() - 1 - arrivals.last()?;
    if quiet > kept.len() / 3
        || quiet > (2 * longest_gap).max((instants as f64 * LEAST_QUIET) as usize)
    {
        return judged(Evidence::Stopped, 0.0);
    }

    // A leak may begin late. One large block among many small ones is no part of its rate.
    let kept = &without_outliers(&kept[arrivals[0].saturating_sub(longest_gap)..]);
    let third = kept.len() / 3;
    let [first, second, last] =
        [3, 2, 1].map(|back| Amount::sum(&kept[kept.len() - back * third..][..third]));
    let error = |a: Amount, b: Amount| (a.squares + b.squares).sqrt();
    let is_slowing = last.bytes < STEADY * first.bytes
        && first.bytes - last.bytes > 2.3 * error(first, last)
        && last.bytes < STEADY.sqrt() * second.bytes + error(second, last);
    let late_slope = (second.bytes + last.bytes) / (2 * third) as f64;
    match is_slowing {
        true if last.bytes < first.bytes / 20.0 => judged(Evidence::Stopped, 0.0),
        true => judged(Evidence::Slowing, last.bytes / third as f64),
        // Where the rate is the same throughout, all of it makes the best estimate.
        false if (first.bytes - last.bytes).abs() <= 2.0 * error(first, last) => {
            judged(Evidence::KeepsOldest, Amount::sum(kept).bytes / kept.len() as f64)
        }
        false => judged(Evidence::KeepsOldest, late_slope),
    }
}

/// Leaves out the one or two instants that each bring more than all the others together.
fn without_outliers(kept: &[Amount]) -> Vec<Amount> {
    let mut kept = kept.to_vec();
    for _ in 0..2 {
        let total = Amount::sum(&kept).bytes;
        kept.iter_mut()
            .filter(|one| one.bytes > total / 2.0)
            .for_each(|one| *one = Amount::default());
    }
    kept
}

/// Judges what the site holds, as any other series.
fn by_totals(history: &SiteHistory, turnover: Option<f64>) -> Judgement {
    let judged = |evidence, slope: f64| Judgement { evidence, slope: slope.max(0.0) };
    let (start, end) = (warm_up_points(history.held.len()), history.held.len() - 1);
    let (middle, recent) = ((start + end) / 2, end - (end - start) / 5);
    let rise = |from: usize, to: usize| history.held[to].bytes - history.held[from].bytes;
    // Sampling alone makes a level site wander.
    let rises = |from, to| rise(from, to) > 3.0 * history.error_bytes(from, to) + 0.5;
    let flat = judged(if rises(0, end) { Evidence::Stopped } else { Evidence::Level }, 0.0);
    if !rises(start, end) && !rises(middle, end) {
        return flat;
    }
    let bytes: Vec<u64> = history.held.iter().map(|held| held.bytes.round() as u64).collect();
    let Some(shape) = Trajectory::of(&bytes) else { return flat };

    let (early, late) = (rise(start, middle), rise(middle, end));
    let late_slope = late / (end - middle) as f64;
    let turnover = turnover.filter(|&share| share >= MOST_TURNOVER);
    let filling = if turnover.is_some() { Evidence::TurnsOver } else { Evidence::Slowing };
    match shape.course {
        Course::Growing if is_growing_buffer(history) => {
            return judged(Evidence::KeepsRising, shape.slope);
        }
        Course::Growing => {}
        // What a cycle adds, it takes back.
        Course::Level if shape.cycle_points.is_some() && !(middle..end).all(|at| rises(0, at)) => {
            return judged(Evidence::Level, 0.0);
        }
        Course::Level if shape.cycle_points.is_some() => return flat,
        Course::Unclear if turnover.is_none() => return judged(Evidence::Uneven, late_slope),
        _ if turnover.is_some() && late > rise(0, end) / 10.0 && rise(recent, end) > late / 5.0 => {
            return judged(filling, late_slope);
        }
        _ => return flat,
    }

    // A cache that frees this share of its old blocks would by now be filling this much more slowly.
    let as_cache = turnover.map_or(0.0, |share| (1.0 - share).powf(1.2));
    let least = turnover.map_or(STEADY * STEADY, |_| STEADY.max((1.0 + as_cache) / 2.0));
    let noise = 2.0 * shape.noise_bytes as f64;
    let error =
        history.error_bytes(middle, end).hypot(as_cache * history.error_bytes(start, middle));
    let goes_on =
        rise(recent, end) + history.error_bytes(recent, end) > late / 5.0 || shape.steps.len() >= 4;
    if late + noise >= least * early && late - as_cache * early > 3.0 * error.max(noise) && goes_on
    {
        judged(Evidence::KeepsRising, shape.slope)
    } else if turnover.is_some() || early - late > 2.0 * history.error_bytes(start, end) + noise {
        judged(filling, late_slope.min(shape.slope))
    } else {
        judged(Evidence::Uneven, shape.slope)
    }
}

/// True if the site's blocks grow larger, not more. A buffer is freed each time that it grows, so
/// its age says nothing.
fn is_growing_buffer(history: &SiteHistory) -> bool {
    let (early, last) =
        (history.held[history.held.len() / 4], history.held[history.held.len() - 1]);
    history.ages.is_some()
        && early.blocks > 0.5
        && last.blocks < 1.5 * early.blocks
        && last.bytes > 1.9 * early.bytes
        && last.variance < 0.01 * last.squares
}
