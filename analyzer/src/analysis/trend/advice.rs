//! What to do next, written from a report's own figures.

use super::{Course, Footprint, Row, Rule, Trend, Verdict};
use crate::analysis::is_gpu;
use crate::units::{self, size};

/// A slope in bytes, which may be less than one.
pub fn rate(bytes: f64) -> String {
    if bytes.abs() < 10.0 && bytes != 0.0 {
        let digits = format!("{:+.2}", bytes);
        return format!("{} B", if digits.ends_with("0.00") { "0" } else { &digits });
    }
    units::size_change(bytes.round() as i128)
}

pub(super) fn advise(trend: &Trend) -> Vec<String> {
    let (point, mut advice) = (trend.series.point, Vec::new());
    if trend.rule == Rule::Thresholds && trend.default_verdict != trend.verdict {
        advice.push(format!(
            "The default rule, which allows for this series' own noise, says {}. The rest of this \
             advice follows it.",
            trend.default_verdict
        ));
    }
    let Some(shape) = &trend.shape else {
        let needed = trend.least_points();
        advice.push(match point {
            "step" | "repeat" => format!("Record at least {needed} {point}s, or use `--by time`."),
            _ => format!("Record a longer run: a verdict takes at least {needed} {point}s."),
        });
        return advice;
    };
    if trend.may_leak_small_objects() {
        advice.push(
            "Record again with `PYTHONMALLOC=malloc`. RSS keeps growing outside the heap, where \
             Python keeps its objects of up to 512 bytes, so a leak of those would look like this."
                .into(),
        );
    }
    match trend.default_verdict {
        Verdict::MonotonicGrowth => growth(trend, &mut advice),
        Verdict::PossibleAllocatorRetention => retention(trend, &mut advice),
        Verdict::StablePlateau => advice.push(format!(
            "No leak was seen{}. Allow for the highest peak, {}. A leak slower than {} could \
             still hide in the noise; a longer run would lower that bound.",
            if trend.other_growing_pools.is_empty() { "" } else { " in the pool that was judged" },
            size(trend.series.highest_bytes.unwrap_or(trend.metrics.highest_bytes)),
            trend.pace(shape.detectable_slope),
        )),
        Verdict::InsufficientEvidence => advice.push(format!(
            "Record a longer run, with at least {} {point}s. Growth of {} fits these \
             figures, but so does wandering, or one long cycle.",
            units::count(2 * trend.series.rows.len() as u64),
            trend.pace(shape.slope),
        )),
    }
    let largest = shape.steps.iter().max_by_key(|step| step.change_bytes);
    if let Some(step) =
        largest.filter(|step| step.change_bytes as f64 > 5.0 * shape.noise_bytes as f64)
        && shape.course != Course::Growing
        && let Some(row) = trend.series.rows.get(step.point)
    {
        let change = units::size_change(step.change_bytes.into());
        advice.push(format!(
            "See what happens at {point} {}: the level moves by {change}.",
            row.label
        ));
    }
    if trend.series.ran_out {
        advice.push("This run did run out of memory: `poolscope why` tells how.".into());
    }
    if let Some(limit) = &trend.limit {
        let can_be_timed = limit.time_left_us.is_some() || point != "window";
        let (bytes, used) = (size(limit.limit_bytes), limit.used_bytes);
        if let Some(points) = limit.points_left.filter(|&points| points > 0 && can_be_timed) {
            let left = match limit.time_left_us.map(units::duration) {
                Some(time) if point == "step" => {
                    format!("{} ({time})", units::counted(points, point))
                }
                time => time.unwrap_or_else(|| units::counted(points, point)),
            };
            let is_faster = |own: &&Footprint| own.still_growing && own.shape.slope > shape.slope;
            let (what, pace) = match trend.footprint.as_ref().filter(is_faster) {
                Some(own) => (own.measure, trend.pace(own.shape.slope)),
                None => ("it", "this rate".to_owned()),
            };
            advice.push(format!(
                "Until it is fixed, restart within {left}: at {pace} {what} then reaches {bytes}."
            ));
        } else if used >= limit.limit_bytes / 10 * 9 {
            let share = units::percent(used as f64 / limit.limit_bytes.max(1) as f64);
            advice.push(format!(
                "Make room: the footprint has reached {share} of the limit, {bytes}."
            ));
        }
    }
    advice
}

/// Points from one pool's report to `other`, that of a pool which grows.
pub(super) fn other_pool(other: &Trend) -> Option<String> {
    let (pool, pace) = (other.series.pool.as_ref()?, other.pace(other.shape.as_ref()?.slope));
    Some(format!("Another pool, {pool}, is growing by {pace}: see `--pool {pool}`."))
}

fn growth(trend: &Trend, advice: &mut Vec<String>) {
    let is_outlined = trend.series.rows.iter().any(Row::is_outlined);
    advice.push(match (trend.sites.first(), &trend.series.pool) {
        (Some(site), _) => format!(
            "Start at {}: it holds {}{} more than {}. Find what keeps those blocks.",
            site.name,
            if site.error_bytes.is_some() { "about " } else { "" },
            size(site.bytes),
            if is_outlined {
                "early in the stretch that still has events"
            } else {
                "after warm-up"
            },
        ),
        (None, Some(_)) if is_outlined => {
            "The disk budget left too few events to say which call sites grew. `poolscope top` \
             shows who holds the most; a larger `--max-size` keeps more."
                .into()
        }
        (None, Some(_)) => {
            "No call site clearly grew. Record with `--stacks all`, or see `poolscope top --since`."
                .into()
        }
        (None, None) => "A bare series cannot say who holds the memory. Run the job under \
                         `poolscope record`, and `trend` will name the call sites that grew."
            .into(),
    });
    if let Some(split) = trend.split
        && let Some(footprint) = trend.footprint.as_ref().filter(|own| own.measure != "reserved")
        && let Some(outside) =
            split.outside_bytes.filter(|&bytes| bytes / 2 > split.live_bytes.max(0))
    {
        advice.push(format!(
            "{} grew by {} outside this pool, far more than its live data did.",
            footprint.measure,
            size(outside.unsigned_abs())
        ));
    }
    if let Some(split) = trend.split
        && let Some(idle) = split.idle_bytes.filter(|&idle| idle / 2 > split.live_bytes.max(0))
    {
        advice.push(format!(
            "Idle memory grew by {}, far more than live data did: the blocks that stay may pin the \
             free space around them. `poolscope blocks --at end` shows which.",
            size(idle.unsigned_abs())
        ));
    }
}

fn retention(trend: &Trend, advice: &mut Vec<String>) {
    let Some(footprint) = &trend.footprint else {
        advice.push(format!(
            "Allow for the level that it reached, {}, not for the one after warm-up.",
            size(trend.metrics.highest_bytes)
        ));
        advice.push(
            "A cache that filled looks the same as an allocator that keeps freed memory. Run the \
             job under `poolscope record`, and `trend` will tell them apart."
                .into(),
        );
        return;
    };
    let split = trend.split.unwrap_or_default();
    let grown = |bytes: Option<i64>| size(bytes.map_or(footprint.growth_bytes, i64::unsigned_abs));
    let pool = trend.series.pool.as_deref().unwrap_or_default();
    advice.push(match (footprint.measure, split.idle_bytes) {
        ("reserved", idle) => format!(
            "The allocator holds {} that nothing uses. {}",
            grown(idle.filter(|_| !footprint.left_by_burst)),
            match pool {
                "heap" => "Live blocks between free ones keep a heap from shrinking: \
                           `poolscope blocks --at end` shows them. Allocate long-lived data apart \
                           from scratch data, or try `malloc_trim`.",
                _ if is_gpu(pool) => "`poolscope replay` shows which allocator \
                           settings would reserve less, and `poolscope blocks` what pins it.",
                _ => "`poolscope blocks --at end` shows the live blocks that pin it.",
            }
        ),
        ("RSS", _) if pool == "cpu" => format!(
            "RSS grew by {} beyond the tensors. Record with `--pools heap,tensors` to see the heap \
             too, where NumPy's arrays are.",
            grown(split.outside_bytes)
        ),
        (measure, Some(_)) => format!(
            "{measure} grew by {} outside pool {pool}. Look at other pools, direct mappings, thread \
             stacks, and libraries with allocators of their own.",
            grown(split.outside_bytes)
        ),
        (measure, None) => format!(
            "{measure} grew by {} beyond the live data. Pool {pool} does not say what it reserves, \
             so that is either idle in its allocator or outside it: see the allocator's statistics.",
            grown(split.outside_bytes)
        ),
    });
}
