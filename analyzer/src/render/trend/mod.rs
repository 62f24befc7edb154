//! The trend report: as text, as a Markdown page, as a CSV of the peaks, and as a plot.

mod plot;
mod site_plot;

pub use plot::plot;

use super::site_lines::label;
use super::text::{self, Format, Table};
use crate::diagnose::trend::{Evidence, Row, Rule, SiteTrend, Trend, Verdict, rate, rolling_means};
use crate::units::{self, size};

const MIB: f64 = (1 << 20) as f64;

/// What was judged, such as `pool heap, peak allocated of each step, 300 steps`.
pub fn subject(trend: &Trend) -> String {
    let series = &trend.series;
    let pool = series.pool.as_ref().map_or(String::new(), |pool| format!("pool {pool}, "));
    format!("{pool}{}, {}", series.name, units::counted(series.rows.len() as u64, series.point))
}

/// The default rule's figures, each with its name.
pub fn findings(trend: &Trend) -> Table {
    let (point, mut table) = (trend.series.point, Table::new(["Finding", "Value"]));
    let mut add = |name: &str, value: String| table.row([name.to_owned(), value]);
    if let Some(shape) = &trend.shape {
        let [slope, low, high, detectable] =
            [shape.slope, shape.slope_low, shape.slope_high, shape.detectable_slope].map(rate);
        add(
            "Lasting slope",
            format!("{slope} a {point}{}", interval("95% interval ", &low, &high)),
        );
        if let Some(point_us) = trend.series.point_us() {
            add("The same by time", format!("{} a minute", rate(shape.slope * 60e6 / point_us)));
        }
        add("Smallest leak it could see", format!("{detectable} a {point}"));
        let mut aside =
            vec![format!("the first {}", units::counted(shape.skipped_points as u64, point))];
        aside.extend(
            shape.cycle_points.map(|points| format!("a cycle of about {points:.0} {point}s")),
        );
        for (count, noun) in [(shape.steps.len(), "change"), (shape.spikes, "spike")] {
            let of = if noun == "change" { " of level" } else { "" };
            aside.extend((count > 0).then(|| units::counted(count as u64, noun) + of));
        }
        add("Noise", size(shape.noise_bytes));
        add("Told apart from the slope", aside.join(", "));
    }
    if let Some(split) = trend.split {
        let change = |bytes: Option<i64>, unknown: &str| {
            bytes.map_or(format!("unknown: {unknown}"), |bytes| units::size_change(bytes.into()))
        };
        add("Growth in live data", change(Some(split.live_bytes), ""));
        add(
            "Growth idle in the allocator",
            change(split.idle_bytes, "the pool has no reserved total"),
        );
        let outside = split.idle_bytes.map_or("Growth idle or outside it", |_| "Growth outside it");
        add(outside, change(split.outside_bytes, "too few samples"));
    }
    if let Some(limit) = &trend.limit {
        add(
            "Limit",
            format!("{}, of which {} is in use", size(limit.limit_bytes), size(limit.used_bytes)),
        );
        if let Some(points) = limit.points_left {
            let [earliest, latest] = [limit.earliest_points_left, limit.latest_points_left]
                .map(|points| points.map_or("never".to_owned(), units::count));
            let time =
                limit.time_left_us.map_or(String::new(), |us| format!(", {}", units::duration(us)));
            add(
                "Until the limit",
                units::counted(points, point) + &interval("", &earliest, &latest) + &time,
            );
        }
    }
    table
}

/// An interval in brackets, or nothing if its ends read alike.
fn interval(name: &str, low: &str, high: &str) -> String {
    if low == high { String::new() } else { format!(" ({name}{low} to {high})") }
}

/// The metrics, in MiB as older scripts print them unless the series is too small for that.
pub fn metrics(trend: &Trend) -> Table {
    let (metrics, point) = (&trend.metrics, trend.series.point);
    let (unit_bytes, unit) = units::size_unit((metrics.highest_bytes / 16).min(1 << 20));
    let sized = |mib: f64| format!("{:.2} {unit}", mib * MIB / unit_bytes as f64);
    let plain = |value: f64| format!("{value:.2}");
    let mut table = Table::new([format!("Metric (window of {})", metrics.window), ">Value".into()]);
    for (name, value) in [
        ("First window's mean", Some(sized(metrics.first_window_mean_mib))),
        ("Last window's mean", Some(sized(metrics.last_window_mean_mib))),
        ("Growth", Some(sized(metrics.growth_mib))),
        (&format!("Least-squares slope per {point}"), metrics.slope_mib_per_step.map(sized)),
        ("R²", metrics.r_squared.map(plain)),
        ("Last window's deviation", Some(sized(metrics.last_window_deviation_mib))),
        ("Last window's range", Some(sized(metrics.last_window_range_mib))),
        ("Last window's rising share", metrics.last_window_rising_share.map(plain)),
        ("Highest", Some(sized(metrics.highest_mib))),
        ("Lowest", Some(sized(metrics.lowest_mib))),
    ] {
        table.row([name.to_owned(), value.unwrap_or_else(|| "undefined".to_owned())]);
    }
    table
}

/// The call sites that grow, and the others whose rise is large enough to be wondered about.
fn shown_rows(trend: &Trend) -> impl Iterator<Item = &SiteTrend> {
    let least_bytes = trend.metrics.highest_bytes / 20;
    let first_bytes = trend.rows.first().map_or(0, |first| first.site.bytes);
    trend.rows.iter().filter(move |row| match row.evidence {
        _ if row.is_growing() => row.site.bytes >= first_bytes / 1000,
        Evidence::Outweighed | Evidence::Replaces | Evidence::TakesOver => {
            row.site.bytes > least_bytes || trend.is_negligible || trend.series.is_light()
        }
        _ => row.site.bytes > least_bytes,
    })
}

pub fn sites(trend: &Trend) -> Table {
    let mut table = Table::new(["Call site", "Course", ">Growth", ">Blocks", ">Holds", "Why"]);
    for row in shown_rows(trend) {
        let about = if row.site.error_bytes.is_some() { "~" } else { "" };
        let pace = || format!("{about}{}", trend.series.pace(row.slope));
        let why = match row.evidence {
            Evidence::KeepsOldest => format!("keeps old blocks, and adds {}", pace()),
            Evidence::KeepsRising => format!("keeps rising, by {}", pace()),
            Evidence::TurnsOver => "rises, but frees old blocks".to_owned(),
            Evidence::Slowing => "rises ever more slowly".to_owned(),
            Evidence::Stopped | Evidence::Level => "rose, then stopped".to_owned(),
            Evidence::Replaces => {
                "keeps new blocks, but RSS does not show that they add up".to_owned()
            }
            Evidence::Uneven => "rose unevenly".to_owned(),
            Evidence::TakesOver => "keeps its old blocks, while other sites shrink".to_owned(),
            Evidence::Outweighed => "rises, but the pool hardly does".to_owned(),
        };
        table.row([
            label(&row.site, 50),
            row.course.name().to_owned(),
            format!("{about}{}", units::size_change(row.site.bytes.into())),
            match row.site.blocks {
                0 => String::new(),
                blocks => format!("{about}+{}", units::count(blocks)),
            },
            format!("{about}{}", size(row.held_bytes)),
            why,
        ]);
    }
    table
}

/// What was judged, over which stretch, and where its growth went.
fn evidence(trend: &Trend) -> String {
    let series = &trend.series;
    let first = trend.shape.as_ref().and_then(|shape| series.rows.get(shape.skipped_points));
    let (Some(first), Some(last)) = (first, series.rows.last()) else {
        return format!("Judged: {}.", subject(trend));
    };
    let what = series.subject_name();
    let mut out = format!(
        "Judged: {what}, from {} ({}) to {} ({}). What came before is taken for warm-up.",
        series.place(first),
        size(first.peak_bytes),
        series.place(last),
        size(last.peak_bytes),
    );
    let moved = trend.parts.iter().filter(|own| own.change_bytes.unsigned_abs() >= 1 << 20);
    let moved: Vec<String> = moved
        .map(|own| format!("{} {}", units::size_change(own.change_bytes.into()), own.part.label()))
        .collect();
    if !moved.is_empty() {
        out += &format!(" The change of RSS in that time: {}.", moved.join(", "));
    } else if let Some(split) = trend.split.filter(|_| trend.parts.is_empty()) {
        let outside = split.idle_bytes.map_or("idle or outside the pool", |_| "outside the pool");
        let parts = [
            (Some(split.live_bytes), "live"),
            (split.idle_bytes, "idle in the allocator"),
            (split.outside_bytes, outside),
        ];
        let part = |(bytes, name): (Option<i64>, &str)| {
            Some(format!("{} {name}", units::size_change(bytes?.into())))
        };
        let parts: Vec<String> = parts.into_iter().filter_map(part).collect();
        out += &format!(" The change in that time: {}.", parts.join(", "));
    }
    out
}

/// What else was judged and does not grow.
fn others(trend: &Trend) -> String {
    let level = trend.others.iter().filter(|own| own.verdict == Verdict::StablePlateau);
    let names: Vec<&str> = level.map(|own| own.subject.as_str()).collect();
    match names.len() {
        0 => String::new(),
        1..=8 => format!(" No growth was found in {}.", names.join(", ")),
        count => format!(" {} others are not growing.", units::count(count as u64)),
    }
}

/// The verdict, what to do, and the evidence. `details` adds the statistics.
pub fn text(trend: &Trend, details: bool) -> String {
    let mut parts = vec![format!("{}\n{}", trend.verdict, text::line(&trend.reason))];
    let mut advice: Vec<String> =
        trend.advice.iter().map(|one| text::paragraph("- ", one)).collect();
    if let Some(line) = &trend.command {
        advice
            .insert(advice.len().min(1), format!("- To see its stacks:\n    {}", text::line(line)));
    }
    parts.push(advice.concat());
    parts.extend(Some(sites(trend)).filter(|table| !table.is_empty()).map(|t| t.to_string()));
    parts.push(text::paragraph("", &(evidence(trend) + &others(trend))));
    if details {
        parts.push(text::line(&format!("The points: {}", subject(trend))));
        let tables = [findings(trend), metrics(trend)];
        parts.extend(tables.iter().filter(|table| !table.is_empty()).map(Table::to_string));
    } else if trend.rule == Rule::Thresholds {
        parts.push(metrics(trend).to_string());
    }
    parts.join("\n")
}

/// The whole page. `picture` is the plot's file name, if there is one beside the page.
pub fn markdown(trend: &Trend, input: &str, picture: Option<&str>) -> String {
    let list = |items: &[String]| -> String {
        items.iter().map(|item| format!("- {}\n", prose(item))).collect()
    };
    let mut parts = vec![
        format!("# Memory trend of {}\n", text::markdown(input)),
        format!("**{}**: {}\n", trend.verdict, prose(&trend.reason)),
        format!("Judged: {}.\n", text::markdown(&subject(trend))),
    ];
    parts.extend(picture.map(|name| format!("![The peaks and their rolling mean]({name})\n")));
    let rows = &trend.series.rows;
    let mut last = Table::new([trend.series.point, ">Peak (MiB)", ">Reserved (MiB)"]);
    for row in &rows[rows.len().saturating_sub(trend.metrics.window)..] {
        last.row([
            row.label.clone(),
            mib(row.peak_bytes),
            row.reserved_bytes.map(mib).unwrap_or_default(),
        ]);
    }
    let table = |table: Table| {
        if table.is_empty() { String::new() } else { table.render(Format::Markdown) }
    };
    for (heading, body) in [
        ("Advice", list(&trend.advice)),
        ("Call sites", table(sites(trend))),
        ("Findings", table(findings(trend))),
        ("Remarks", list(&trend.remarks)),
        ("Metrics", table(metrics(trend))),
        ("The last window", table(last.without_empty_columns())),
    ] {
        parts.extend((!body.is_empty()).then(|| format!("## {heading}\n\n{body}")));
    }
    parts.join("\n")
}

/// A sentence of ours, which may hold text from the trace. Only a plain command stays code.
fn prose(sentence: &str) -> String {
    let parts: Vec<&str> = sentence.split('`').collect();
    let is_plain = |code: &&str| {
        !code.is_empty() && code.chars().all(|c| c.is_ascii_alphanumeric() || " -_".contains(c))
    };
    if parts.len().is_multiple_of(2) || !parts.iter().skip(1).step_by(2).all(is_plain) {
        return text::markdown(sentence);
    }
    let part = |(index, part): (usize, &&str)| match index % 2 {
        0 => text::markdown(part),
        _ => format!("`{part}`"),
    };
    parts.iter().enumerate().map(part).collect()
}

fn mib(bytes: u64) -> String {
    format!("{:.3}", bytes as f64 / MIB)
}

/// One row for each point. Columns that the series lacks are left out.
pub fn csv(trend: &Trend) -> String {
    let series = &trend.series;
    let system = if series.system == Some("RSS") { "rss_bytes" } else { "device_bytes" };
    let mut table = Table::new([
        series.point,
        "time_s",
        "peak_bytes",
        "peak_mib",
        "rolling_mean_bytes",
        "floor_bytes",
        "reserved_bytes",
        system,
    ]);
    let means = rolling_means(&series.peaks(), trend.metrics.window);
    for (row, mean) in series.rows.iter().zip(means) {
        let Row { peak_bytes, floor_bytes, reserved_bytes, system_bytes, .. } = *row;
        let seconds = row.time_us.map(|us| units::trimmed(us as f64 / 1e6, 6)).unwrap_or_default();
        let first = [row.label.clone(), seconds, peak_bytes.to_string(), mib(peak_bytes)];
        let rest = [mean, floor_bytes, reserved_bytes, system_bytes];
        table.row(
            first.into_iter().chain(rest.map(|b| b.map(|b| b.to_string()).unwrap_or_default())),
        );
    }
    table.without_empty_columns().render(Format::Csv)
}
