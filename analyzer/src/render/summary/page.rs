//! One trace's summary, for a terminal.

use std::cmp::Reverse;

use crate::analysis::summary::{
    Bin, Lifetimes, PhaseReport, PoolReport, SystemReport, TraceSummary, UnexplainedRss,
};
use crate::render::text::{self, Table};
use crate::units::{self, count, counted, size, size_or_unknown};

/// More phases than this are left to `--json`.
const MOST_PHASES: usize = 15;
/// A distribution with more rows than this joins them in pairs.
const MOST_BINS: usize = 12;
const BAR_WIDTH: f64 = 24.0;

/// `filters` describes the selection, and is empty for the whole trace.
pub fn page(summary: &TraceSummary, filters: &str) -> String {
    let mut parts = vec![heading(summary, filters)];
    parts.extend((!summary.pools.is_empty()).then(|| pools(&summary.pools)));
    let mut used: Vec<_> =
        summary.pools.iter().filter(|p| p.peak_allocated_bytes.is_some()).collect();
    used.sort_by_key(|pool| Some(&pool.name) != summary.main_pool.as_ref());
    for pool in used {
        if (pool.is_prelude || pool.beside_tensors) && summary.pools.len() > 1 {
            let note = pool.caveat.clone().unwrap_or_default();
            parts.push(fields([("Pool", pool.name.clone()), ("Note", note)]));
            continue;
        }
        parts.push(facts(pool));
        parts
            .extend((!pool.phases.is_empty()).then(|| phases(pool, summary.history_is_incomplete)));
        if !pool.request_sizes.is_empty() {
            let title = if pool.has_request_sizes { "Request size" } else { "Block size" };
            parts.push(distribution(title, &pool.request_sizes, units::round_size));
        }
        parts.extend(pool.lifetimes.as_ref().map(lifetimes));
    }
    parts.extend(summary.system.as_ref().filter(|own| own.samples > 0).map(system));
    parts.extend((!summary.series.is_empty()).then(|| super::series::table(&summary.series)));
    parts.join("\n")
}

/// Lines of a name and a value, without those that have no value.
fn fields<const N: usize>(fields: [(&str, String); N]) -> String {
    let known = fields.into_iter().filter(|(_, value)| !value.is_empty());
    known.map(|(name, value)| format!("{name:<9} {}\n", text::terminal(&value))).collect()
}

fn list(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn heading(summary: &TraceSummary, filters: &str) -> String {
    let outcome = &summary.outcome;
    let ending = outcome.ending.as_ref().map(|ending| format!(": the process {ending}"));
    let error = [&outcome.error_type, &outcome.error_message].into_iter().flatten();
    let error: Vec<_> = error.map(|part| text::shorten(part, 300)).collect();
    let labels = summary.labels.iter().map(|(key, value)| Some(format!("{key}={value}")));
    let detail = summary.detail_begins_seq.map(|seq| {
        format!("begins at event {}; before it the disk budget kept an outline", count(seq))
    });
    let source = summary.source.as_deref().filter(|s| !matches!(*s, "preload" | "library"));
    let rss = summary.peak_rss().filter(|rss| rss.is_exact);
    fields([
        ("Trace", summary.path.clone()),
        ("Source", source.unwrap_or_default().to_owned()),
        ("Command", text::shell_command(&summary.command)),
        ("Directory", summary.working_directory.clone().unwrap_or_default()),
        (
            "Process",
            list([
                summary.pid.map(|pid| format!("pid {pid}")),
                summary.rank.map(|rank| format!("rank {rank}")),
                summary.host.as_ref().map(|host| format!("host {host}")),
            ]),
        ),
        ("Labels", list(labels)),
        ("Status", format!("{}{}", outcome.status.name(), ending.unwrap_or_default())),
        ("Error", error.join(": ")),
        ("Failed in", place(outcome.failed_phase_path.as_deref(), outcome.failed_step)),
        ("Duration", summary.duration_us.map(units::duration).unwrap_or_default()),
        ("Peak RSS", rss.map(|rss| size(rss.bytes)).unwrap_or_default()),
        ("Filters", filters.to_owned()),
        (if summary.pools.is_empty() { "Holds" } else { "Events" }, events(summary)),
        ("Missing", missing(summary)),
        ("Detail", detail.unwrap_or_default()),
    ])
}

fn place(phase: Option<&str>, step: Option<u64>) -> String {
    list([phase.map(|phase| format!("phase {phase}")), step.map(|step| format!("step {step}"))])
}

fn events(summary: &TraceSummary) -> String {
    let times = summary.first_event_us.zip(summary.last_event_us);
    let during = times.map(|(first, last)| {
        format!(" from {} to {}", units::duration(first), units::duration(last))
    });
    let bound = if summary.history_is_incomplete { "at least " } else { "" };
    let any = |number: usize, noun| {
        (number > 0).then(|| format!("{bound}{}", counted(number as u64, noun)))
    };
    let events = summary.events.filter(|&events| events > 0 || !summary.pools.is_empty());
    list([
        events.map(|events| count(events) + &during.unwrap_or_default()),
        any(summary.steps, "step"),
        any(summary.marks, "mark"),
    ])
}

fn missing(summary: &TraceSummary) -> String {
    let any = |number: usize, noun| (number > 0).then(|| counted(number as u64, noun));
    let places = list([any(summary.gaps.len(), "gap"), any(summary.damage.len(), "damaged part")]);
    match summary.lost_events {
        _ if places.is_empty() => places,
        Some(0) => format!("no events, but perhaps marks or phases ({places})"),
        Some(lost) => {
            format!("{} ({places}), so counts and peaks may be too low", counted(lost, "event"))
        }
        None => {
            format!("an unknown number of events ({places}), so counts and peaks may be too low")
        }
    }
}

fn pools(pools: &[PoolReport]) -> String {
    let mut table = Table::new([
        "Pool",
        ">Allocations",
        ">Frees",
        ">Failed",
        ">Peak allocated",
        ">Peak active",
        ">Peak reserved",
    ]);
    for pool in pools {
        let about = |figure: String| if pool.estimated { format!("~{figure}") } else { figure };
        let counts = [about(count(pool.allocations)), about(count(pool.frees)), count(pool.ooms)];
        let peaks = [pool.peak_allocated_bytes, pool.peak_active_bytes, pool.peak_reserved_bytes];
        let known = |bytes: Option<u64>| bytes.map_or(size_or_unknown(None), |b| about(size(b)));
        let peaks =
            peaks.map(|bytes| pool.peak_allocated_bytes.map_or("-".into(), |_| known(bytes)));
        table.row([pool.name.clone()].into_iter().chain(counts).chain(peaks));
    }
    table.to_string()
}

fn total(bytes: Option<u64>, error_bytes: Option<u64>) -> String {
    match error_bytes {
        Some(error) => format!("~{} ± {}", size_or_unknown(bytes), size(error)),
        None => size_or_unknown(bytes),
    }
}

fn facts(pool: &PoolReport) -> String {
    let capacity = pool.capacity_bytes.map(|bytes| format!("capacity {}", size(bytes)));
    let place = place(pool.peak_phase.as_deref(), pool.peak_step);
    let when = match pool.peak_seq {
        None => "before any event".to_owned(),
        Some(seq) => list([
            Some(format!("at event {}", count(seq))),
            pool.peak_time_us.map(|us| format!("after {}", units::duration(us))),
            (!place.is_empty()).then(|| format!("in {place}")),
        ]),
    };
    let opening = Some(pool.opening_allocated_bytes).filter(|&bytes| bytes > 0);
    let requested = pool
        .largest_request_bytes
        .map(|largest| format!("{} in all, {} at most", size(pool.requested_bytes), size(largest)));
    let segments = (pool.segments_reserved > 0 || pool.segments_released > 0).then(|| {
        format!(
            "{} reserved, {} released",
            count(pool.segments_reserved),
            count(pool.segments_released)
        )
    });
    fields([
        ("Pool", list([Some(pool.name.clone()), pool.allocator.clone(), capacity])),
        ("At start", opening.map(|bytes| format!("{} allocated", size(bytes))).unwrap_or_default()),
        (
            "Peak",
            format!("{} allocated {when}", total(pool.peak_allocated_bytes, pool.peak_error_bytes)),
        ),
        (
            "At end",
            list([
                pool.final_allocated_bytes.map(|bytes| {
                    format!("{} allocated", total(Some(bytes), pool.final_error_bytes))
                }),
                pool.final_reserved_bytes.map(|bytes| format!("{} reserved", size(bytes))),
            ]),
        ),
        ("Requests", requested.unwrap_or_default()),
        ("Segments", segments.unwrap_or_default()),
        ("Note", pool.caveat.clone().unwrap_or_default()),
    ])
}

fn phases(pool: &PoolReport, is_thinned: bool) -> String {
    let (phases, counted_as) =
        (&pool.phases, if pool.estimated { ">Samples" } else { ">Allocations" });
    // The outer phases say the most, and among equals those with the highest peaks.
    let mut shown: Vec<usize> = (0..phases.len()).collect();
    shown.sort_by_key(|&index| {
        let phase = &phases[index];
        let outer = phase.path.strip_suffix(&phase.name).unwrap_or_default();
        (outer.matches('/').count(), Reverse(phase.stats.peak_allocated_bytes))
    });
    shown.truncate(MOST_PHASES);
    shown.sort_unstable();
    let mut table =
        Table::new(["Phase", ">Entered", counted_as, ">Peak allocated", ">Peak reserved"]);
    for PhaseReport { path, entered, stats, .. } in shown.iter().map(|&index| &phases[index]) {
        let bound = if stats.incomplete { "≥ " } else { "" };
        let peak =
            |bytes: Option<u64>| bytes.map_or("unknown".into(), |b| format!("{bound}{}", size(b)));
        table.row([
            text::shorten(path, 60).into(),
            format!("{}{}", if is_thinned { bound } else { "" }, count(*entered)),
            format!("{bound}{}", count(stats.allocations)),
            peak(stats.peak_allocated_bytes),
            peak(stats.peak_reserved_bytes),
        ]);
    }
    match phases.len() - shown.len() {
        0 => table.to_string(),
        rest => format!("{table}({} in --json)\n", counted(rest as u64, "more phase")),
    }
}

fn distribution<T: Copy + Into<Bin>>(title: &str, bins: &[T], show: fn(u64) -> String) -> String {
    let mut bins: Vec<Bin> = bins.iter().map(|&bin| bin.into()).collect();
    if bins.len() > MOST_BINS {
        bins = by_powers_of_four(bins);
    }
    let blocks: f64 = bins.iter().map(|bin| bin.count as f64).sum();
    let most = bins.iter().map(|bin| bin.count).max().unwrap_or(1) as f64;
    let mut table = Table::new([title, ">Count", ">Bytes", ">Share", ""]);
    for bin in bins {
        let range = match bin.below {
            Some(1) => show(0),
            Some(below) => format!("{} to < {}", show(bin.from), show(below)),
            None => format!("{} and more", show(bin.from)),
        };
        let bar = "#".repeat((bin.count as f64 / most * BAR_WIDTH).round() as usize);
        let share = units::percent(bin.count as f64 / blocks);
        table.row([range, count(bin.count), size(bin.total_bytes), share, bar]);
    }
    table.to_string()
}

/// Only bins of powers of two are ever joined: powers of ten are fewer.
fn by_powers_of_four(mut bins: Vec<Bin>) -> Vec<Bin> {
    for bin in bins.iter_mut().filter(|bin| bin.from > 0 && bin.from.checked_mul(2) == bin.below) {
        bin.from = 1 << (bin.from.ilog2() & !1);
        bin.below = bin.from.checked_mul(4);
    }
    bins.dedup_by(|later, earlier| {
        if later.from == earlier.from {
            earlier.count = earlier.count.saturating_add(later.count);
            earlier.total_bytes = earlier.total_bytes.saturating_add(later.total_bytes);
        }
        later.from == earlier.from
    });
    bins
}

fn lifetimes(lifetimes: &Lifetimes) -> String {
    let mut parts = Vec::new();
    if !lifetimes.by_events.is_empty() {
        parts.push(distribution("Lifetime in events", &lifetimes.by_events, count));
    }
    if !lifetimes.by_time.is_empty() {
        parts.push(distribution("Lifetime", &lifetimes.by_time, power_of_ten_us));
    }
    let (blocks, bytes) =
        (counted(lifetimes.never_freed, "block"), size(lifetimes.never_freed_bytes));
    let unknown =
        (lifetimes.unknown > 0).then(|| format!("{} of unknown fate", count(lifetimes.unknown)));
    parts.push(format!("Never freed: {}\n", list([Some(blocks), Some(bytes), unknown])));
    parts.join("\n")
}

fn power_of_ten_us(time_us: u64) -> String {
    match time_us {
        0 => "within a clock tick".to_owned(),
        1..1_000 => format!("{time_us} µs"),
        1_000..1_000_000 => format!("{} ms", time_us / 1_000),
        _ => format!("{} s", count(time_us / 1_000_000)),
    }
}

fn system(system: &SystemReport) -> String {
    let mut table = Table::new([&counted(system.samples, "sample"), ">Highest sampled", ">Limit"]);
    let mut row = |name: String, peak: Option<u64>, limit: Option<u64>| {
        if let Some(peak) = peak {
            table.row([name, size(peak), limit.map(size).unwrap_or_default()]);
        }
    };
    row("RSS".into(), system.peak_rss_bytes.filter(|_| !system.peak_rss_is_exact), None);
    row("cgroup".into(), system.peak_cgroup_used_bytes, system.cgroup_limit_bytes);
    row("machine".into(), system.peak_machine_used_bytes, system.machine_total_bytes);
    for device in &system.devices {
        row(
            format!("device {}", device.index),
            Some(device.peak_used_bytes),
            Some(device.total_bytes),
        );
    }
    table.without_empty_columns().to_string()
}

/// The warning for memory that the trace does not explain.
pub fn unexplained_rss(rss: &UnexplainedRss) -> String {
    let rest = match rss.has_census {
        true => "`poolscope top --pool process` shows who holds the rest",
        false => {
            "the rest is mapped directly, comes from files, or belongs to an allocator that was \
             not recorded"
        }
    };
    format!(
        "RSS grew by {}, but the recorded pools never held more than {}: {rest}",
        size(rss.growth_bytes),
        size(rss.explained_bytes)
    )
}
