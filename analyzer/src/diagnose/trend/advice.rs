//! What to do next, written from a report's own figures.

use super::process::LEAST_GROWTH_BYTES;
use super::residence::change_of;
use super::words::unjudged_outside;
use super::{Course, Evidence, Footprint, Row, Rule, SiteTrend, Trend, Verdict};
use crate::analysis::process::Part;
use crate::units::{self, size};

/// How the advice on idle memory begins while its kind is not known.
pub(super) const HOLDS_IDLE: &str = "The allocator holds";
pub(super) const ALL_CLEAR: &str = "No leak was seen. ";

pub const PYTHON_ARENAS: &str = "These are the arenas that hold Python's small objects. Each is \
    charged to the line that first needed it, which may only be near the one that keeps the objects. \
    To be sure, record with `PYTHONMALLOC=malloc`.";
pub(super) const KEPT_GRAPH: &str = "A tensor that still has its autograd graph is being kept, and the \
    graph with it. Keep `loss.item()` or `tensor.detach()` instead, and evaluate under `torch.no_grad()`.";

pub(super) fn advise(trend: &Trend) -> Vec<String> {
    sentences(trend).iter().map(|sentence| with_input(sentence, &trend.path)).collect()
}

/// Puts the trace's path into the commands of `text`, so that they work when pasted.
pub(super) fn with_input(text: &str, path: &str) -> String {
    let path = shlex::try_quote(path).unwrap_or_default();
    ["why", "top", "blocks", "replay"].iter().fold(text.to_owned(), |text, command| {
        text.replace(&format!("`poolscope {command}"), &format!("`poolscope {command} {path}"))
    })
}

fn sentences(trend: &Trend) -> Vec<String> {
    let (point, mut advice) = (trend.series.point, Vec::new());
    if trend.rule == Rule::Thresholds && trend.default_verdict != trend.verdict {
        advice.push(format!(
            "The default rule, which allows for this series' own noise, says {}. The rest of this \
             advice follows it.",
            trend.default_verdict
        ));
    }
    if trend.may_leak_small_objects() {
        advice.push(
            "Record again with `PYTHONMALLOC=malloc`. RSS keeps growing outside the heap, where \
             Python keeps its objects of up to 512 bytes, so a leak of those would look like this."
                .into(),
        );
    }
    if let Some(filling) = &trend.filling
        && filling.untouched_bytes as f64 >= LEAST_GROWTH_BYTES
    {
        advice.push(format!(
            "Allow for up to {} more, which is the part of those blocks that was never touched.",
            size(filling.untouched_bytes)
        ));
    }
    match (trend.default_verdict, &trend.shape) {
        (Verdict::MonotonicGrowth, _) => growth(trend, &mut advice),
        (Verdict::PossibleAllocatorRetention, _) => retention(trend, &mut advice),
        (_, None) => {
            let needed = trend.least_points();
            advice.push(match point {
                "step" | "repeat" => {
                    format!("Record at least {needed} {point}s, or use `--by time`.")
                }
                "window" if trend.brief_rise_bytes().is_some() && trend.series.is_process() => {
                    "Record a longer run, or record the heap too, which shows a leak sooner."
                        .to_owned()
                }
                "window" => "Record a longer run.".to_owned(),
                _ => format!("Record a longer run: a verdict takes at least {needed} {point}s."),
            });
            return advice;
        }
        (Verdict::StablePlateau, Some(shape)) => {
            plateau(trend, shape.detectable_slope, &mut advice)
        }
        (Verdict::InsufficientEvidence, Some(shape)) => {
            let longer = "Record a run that is at least twice as long";
            advice.push(match trend.rows.iter().any(|row| row.evidence.is_bounded()) {
                _ if trend.site_that_takes_over().is_some() => {
                    format!("{longer}, to see whether that site stops when the others have.")
                }
                true => format!("{longer}, to see where it levels off."),
                false if trend.filling.is_some() => {
                    format!("{longer}, to see whether it allocates more once those blocks are full.")
                }
                false => format!(
                    "{longer}. Growth of {} fits these figures, but so does wandering, or one long cycle.",
                    trend.series.pace(shape.slope),
                ),
            });
        }
    }
    if let Some(shape) = &trend.shape
        && let Some(step) = shape.steps.iter().max_by_key(|step| step.change_bytes)
        && step.change_bytes as f64 > 5.0 * shape.noise_bytes as f64
        && shape.course != Course::Growing
        && trend.growth_slope.is_none()
        && let Some(row) = trend.series.rows.get(step.point)
    {
        let change = units::size_change(step.change_bytes.into());
        let place = trend.series.place(row);
        advice.push(format!("See what happens at {place}: the level moves by {change}."));
    }
    if trend.series.ran_out {
        advice.push("This run ran out of memory. `poolscope why` explains that.".into());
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
            let is_faster = |own: &&Footprint| {
                own.still_growing && own.slopes[1] > trend.growth_slope.unwrap_or(0.0)
            };
            let (what, pace) = match trend.footprint.as_ref().filter(is_faster) {
                Some(own) => (own.measure, trend.series.pace(own.slopes[1])),
                None => ("it", "this rate".to_owned()),
            };
            let what = if trend.series.is_limited_by_rss() { "RSS" } else { what };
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

fn plateau(trend: &Trend, detectable_slope: f64, advice: &mut Vec<String>) {
    let series = &trend.series;
    let is_all_seen = unjudged_outside(trend).is_none();
    let own = size(series.highest_bytes.unwrap_or(trend.metrics.highest_bytes));
    let highest = match series.peak_rss_bytes.map(size) {
        Some(rss) if series.is_process() || series.is_joined => format!("peak RSS, {rss}"),
        Some(rss) => format!("peak RSS, {rss}, and this pool's highest peak, {own}"),
        None => format!("highest peak, {own}"),
    };
    if unjudged_outside(trend).is_some() {
        advice.push(
            "To judge the memory outside this pool, record a run of 10 s or more: `poolscope record` \
             samples it twice a second."
                .into(),
        );
    }
    if let Some(row) =
        trend.rows.first().filter(|row| row.evidence == Evidence::Outweighed && trend.is_negligible)
    {
        advice.push(format!(
            "{} keeps {} more than after warm-up. They are tiny, but each may keep other memory alive.",
            row.site.full_name(),
            units::counted(row.site.blocks, "block"),
        ));
    }
    advice.push(format!(
        "{}Allow for the {highest}. Growth of less than {} could still hide in the noise.",
        if is_all_seen { ALL_CLEAR } else { "" },
        series.pace(detectable_slope.max(series.least_slope())),
    ));
}

fn growth(trend: &Trend, advice: &mut Vec<String>) {
    let rows = &trend.series.rows;
    let is_outlined = rows.iter().any(Row::is_outlined);
    let begins_late = |site: &SiteTrend| {
        is_outlined && site.curve.first().is_some_and(|at| at.row > rows.len() / 5)
    };
    advice.push(match (trend.rows.first(), &trend.series.pool) {
        (Some(row), _) => format!(
            "Start at {}: it holds {}{}, which is {} more than {}{}. Find what keeps those blocks.",
            row.site.full_name(),
            if row.site.error_bytes.is_some() { "about " } else { "" },
            size(row.held_bytes), size(row.site.bytes), if begins_late(row) {
                "early in the stretch that still has events"
            } else {
                "after warm-up"
            },
            if row.evidence == Evidence::KeepsOldest {
                ", and frees none of its old blocks"
            } else {
                ""
            },
        ),
        (None, Some(_)) if trend.series.is_process() => {
            "No call site clearly grew. `poolscope top --pool process --at end` shows who holds the memory.".into()
        }
        (None, Some(_)) if is_outlined => {
            "The disk budget left too few events to say which call sites grew. `poolscope top` \
             shows who holds the most; a larger `--max-size` keeps more."
                .into()
        }
        (None, Some(_)) => {
            "No call site clearly grew. Record with `--stacks all`, or see `poolscope top --at end`."
                .into()
        }
        (None, None) => "A bare series cannot say who holds the memory. Run the job under \
                         `poolscope record`, and `trend` will name the call sites that grew."
            .into(),
    });
    advice.extend(trend.grows_in_python_arenas().then(|| PYTHON_ARENAS.to_owned()));
    if trend.rows.first().is_some_and(|row| row.site.grows_collected_heap()) {
        advice.push(
            "This is the heap of a garbage collector, which also grows for a while without any leak. \
             To be sure, cap it (`-Xmx` in Java, `--max-old-space-size` in Node), and see whether the \
             program then runs out."
                .into(),
        );
    }
    advice.extend(trend.keeps_graph().then(|| KEPT_GRAPH.to_owned()));
    if trend.touched_share < 0.5 {
        advice.push(format!(
            "Only {} of this memory is ever touched, so RSS grows by that much less.",
            units::percent(trend.touched_share)
        ));
    }
    if trend.series.is_process() || trend.series.description.is_mappings() {
        return;
    }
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
    let resident_idle = change_of(&trend.parts, &[Part::Idle]) as i64;
    let idle = match trend.footprint {
        Some(_) => trend.split.and_then(|split| split.idle_bytes),
        None => Some(resident_idle).filter(|&bytes| bytes as f64 >= LEAST_GROWTH_BYTES),
    };
    if let Some(split) = trend.split
        && let Some(idle) = idle.filter(|&idle| idle / 2 > split.live_bytes.max(0))
    {
        advice.push(format!(
            "Idle memory grew by {}, far more than live data did: the blocks that stay may pin the \
             free space around them.{}",
            size(idle.unsigned_abs()),
            if trend.series.is_light() { "" } else { " `poolscope blocks --at end` shows which." },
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
    advice.extend(
        trend
            .series
            .peak_rss_bytes
            .map(|bytes| format!("Allow for the peak RSS, {}.", size(bytes))),
    );
    advice.push(match (footprint.measure, split.idle_bytes) {
        ("RSS", _) if footprint.part == Some(Part::Idle) => format!(
            "{HOLDS_IDLE} {} that nothing uses. `poolscope why` says what would give it back.",
            size(footprint.growth_bytes)
        ),
        ("RSS", _) if footprint.part.is_some() && !trend.series.is_process() => format!(
            "RSS grew by {} outside pool {pool}, most of all in {}. `--pool process` judges that.",
            size(footprint.growth_bytes),
            footprint.part.map_or("", Part::label),
        ),
        ("RSS", _) if footprint.part.is_some() => {
            "It may be in use or idle. `poolscope top --pool process --at end` shows what is known of it.".into()
        }
        ("reserved", idle) => format!(
            "{HOLDS_IDLE} {} that nothing uses. {}",
            grown(idle.filter(|_| !footprint.left_by_burst && footprint.part.is_none())),
            match trend.series.description {
                pool if pool.is_heap() => "`poolscope why` says what would give it back, and \
                           `poolscope blocks --at end` shows the live blocks that pin it.",
                pool if pool.is_on_device() => "`poolscope replay` shows which allocator \
                           settings would reserve less, and `poolscope blocks` what pins it.",
                _ => "`poolscope blocks --at end` shows the live blocks that pin it.",
            }
        ),
        ("RSS", _) if trend.series.description.holds_tensors() => format!(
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
