//! One process in detail: its limit, its parts, the sites that grow, and a chart of its life.

use super::line::{Line, Tone, bar};
use super::words::{self, roughly};
use crate::analysis::process::Part;
use crate::diagnose::trend::SiteCourse;
use crate::diagnose::watch::{Census, Findings, LimitKind, PoolLevel, Readings, Watched};
use crate::render::text::{self, Table};
use crate::units::{self, size};

/// For the largest parts, in order. The others share the last.
const GLYPHS: [char; 5] = ['█', '▓', '▒', '░', '·'];
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LABEL_CELLS: usize = 10;
/// A reading that is older than this says so.
const FRESH_US: u64 = 15_000_000;

/// What the process is, and how it stands against its limit.
pub fn heading(own: &Watched, unix_us: u64, width: usize) -> Vec<Line> {
    let glance = own.glance;
    let mut sentence = match glance.start_unix_us.filter(|_| !glance.is_series) {
        _ if !own.is_current() => words::ending(own, unix_us),
        Some(start_us) => format!(
            "{} has been recorded for {}.",
            words::name(own),
            roughly(unix_us.saturating_sub(start_us))
        ),
        None => format!("{} is a series of {}.", glance.name, text::file_name(&glance.path)),
    };
    sentence.extend(glance.peak_bytes.map(|bytes| format!(" Its peak is {}.", size(bytes))));
    let age_us = glance.end_unix_us().map_or(0, |end_us| unix_us.saturating_sub(end_us));
    if own.is_current() && own.bytes.is_some() && age_us > FRESH_US {
        sentence += &format!(" Its last reading is {} old.", roughly(age_us));
    }
    let mut lines = Line::wrapped(Tone::Heading, "", &sentence, width);
    if let Some(limit) = own.limit.filter(|limit| limit.kind != LimitKind::Given) {
        let is = if own.is_current() { "is" } else { "was" };
        let words = format!(
            "{} of {} {is} in use, by all its processes",
            size(limit.used_bytes),
            words::limit(&limit)
        );
        lines.extend(Line::wrapped(Tone::Plain, "Limit  ", &words, width));
    }
    if !glance.pools.is_empty() {
        let pools: Vec<String> = glance.pools.iter().map(pool).collect();
        lines.extend(Line::wrapped(Tone::Plain, "Pools  ", &pools.join("; "), width));
    }
    if glance.lost_events > 0 {
        let words = format!(
            "{} could not be recorded, so call sites may be off",
            units::counted(glance.lost_events, "event")
        );
        lines.extend(Line::wrapped(Tone::Warning, "Gaps   ", &words, width));
    }
    lines
}

fn estimate(is_estimate: bool, figure: String) -> String {
    if is_estimate { format!("~{figure}") } else { figure }
}

fn pool(pool: &PoolLevel) -> String {
    let live = estimate(pool.is_estimate, size(pool.allocated_bytes));
    let reserved = pool.reserved_bytes.map(|bytes| format!(" of {} reserved", size(bytes)));
    format!("{} has {live} live{}", pool.name, reserved.unwrap_or_default())
}

/// The parts and the verdict. The call sites are last, so that a small screen cuts those.
pub fn findings(own: &Watched, unix_us: u64, width: usize) -> Vec<Line> {
    let Some(findings) = own.findings else {
        return vec![Line::new(Tone::Faint, "Trend  The trace has not been judged yet.")];
    };
    let mut lines = Vec::new();
    if let Some(census) = &findings.census {
        let taken_us = own.glance.start_unix_us.unwrap_or(0).saturating_add(census.time_us);
        lines.extend(parts(census, unix_us.saturating_sub(taken_us), width));
    }
    let age_us = unix_us.saturating_sub(findings.unix_us);
    let judged = (own.is_current() && age_us > FRESH_US)
        .then(|| format!(" (Judged {} ago.)", roughly(age_us)));
    lines.extend(Line::wrapped(
        Tone::Plain,
        "Trend  ",
        &(findings.reason.clone() + &judged.unwrap_or_default()),
        width,
    ));
    let table = sites(findings);
    let tones = [Tone::Heading].into_iter().chain(std::iter::repeat(Tone::Plain));
    let rows = table.to_string();
    lines.extend(
        rows.lines()
            .zip(tones)
            .filter(|_| !table.is_empty())
            .map(|(row, tone)| Line::new(tone, &format!("       {row}"))),
    );
    lines
}

fn parts(census: &Census, age_us: u64, width: usize) -> Vec<Line> {
    let mut parts = Part::ALL.map(|part| (part, census.parts.get(part))).to_vec();
    parts.retain(|own| own.1 > 0);
    parts.sort_by_key(|own| std::cmp::Reverse(own.1));
    let glyph = |index: usize| GLYPHS[index.min(GLYPHS.len() - 1)];
    let amounts: Vec<(char, u64)> =
        parts.iter().enumerate().map(|(index, own)| (glyph(index), own.1)).collect();
    let total = estimate(census.estimated_bytes > 0, size(census.rss_bytes));
    let when = if census.is_at_peak {
        "at the peak".to_owned()
    } else {
        format!("{} ago", roughly(age_us))
    };
    let bar = bar(&amounts, census.rss_bytes, ' ', width.saturating_sub(32).min(60));
    let mut lines = vec![Line::new(Tone::Plain, &format!("Parts  {bar} {total}, {when}"))];
    // A line may break between two parts, and nowhere else.
    let entry = |(index, own): (usize, &(Part, u64))| {
        format!("{} {} {} ", glyph(index), own.0.label(), size(own.1)).replace(' ', "_")
    };
    let legend: Vec<String> = parts.iter().enumerate().map(entry).collect();
    let legend = text::paragraph_within(width, "       ", &legend.join(" ")).replace('_', " ");
    lines.extend(legend.lines().map(|line| Line::new(Tone::Plain, line.trim_end())));
    lines
}

/// The sites that grow, or else the largest holders.
fn sites(findings: &Findings) -> Table {
    if findings.sites.iter().all(|site| site.course != SiteCourse::Growing)
        && let Some(census) = &findings.census
    {
        let mut table = Table::new([">Holds", "Largest holders"]);
        for holder in &census.largest_holders {
            table.row([estimate(holder.is_estimate, size(holder.bytes)), holder.name.clone()]);
        }
        return table;
    }
    let mut table = Table::new([">A minute", ">Holds", "Sites that grow"]);
    for site in &findings.sites {
        let pace = site.growth_bytes_per_second.filter(|_| site.course == SiteCourse::Growing);
        let unknown = if site.course == SiteCourse::Growing { "growing" } else { "unclear" };
        let held = estimate(site.is_estimate, size(site.held_bytes));
        table.row([pace.map_or(unknown.to_owned(), words::per_minute), held, site.name.clone()]);
    }
    table
}

/// The readings from zero up, in `height` lines with the axis.
pub fn chart(readings: &Readings, width: usize, height: usize) -> Vec<Line> {
    let (columns, rows) =
        (readings.columns(width.saturating_sub(LABEL_CELLS + 1)), height.saturating_sub(1));
    let Some(&top) = columns.iter().max().filter(|_| rows >= 2 && readings.span_us() > 0) else {
        return Vec::new();
    };
    let eighths = |bytes: u64| {
        (bytes as f64 / top.max(1) as f64 * (8 * rows) as f64).round().max(1.0) as usize
    };
    let row = |row: usize| {
        let label = match row {
            0 => "0 ┤".to_owned(),
            _ if row + 1 == rows => format!("{} ┤", size(top)),
            _ => "│".to_owned(),
        };
        let cells =
            columns.iter().map(|&bytes| EIGHTHS[eighths(bytes).saturating_sub(8 * row).min(8)]);
        Line::new(Tone::Chart, &format!("{label:>LABEL_CELLS$}{}", cells.collect::<String>()))
    };
    // The rows of a log without times are a microsecond apart.
    let first = if readings.span_us() >= 1_000_000 {
        format!("{} earlier", roughly(readings.span_us()))
    } else {
        "first".to_owned()
    };
    let axis =
        format!("{:LABEL_CELLS$}{first:<gap$}latest", "", gap = columns.len().saturating_sub(6));
    (0..rows).rev().map(row).chain([Line::new(Tone::Faint, &axis)]).collect()
}
