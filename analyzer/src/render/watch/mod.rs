//! The view of `watch`: as a screen, as text, and as metrics for Prometheus.

mod detail;
mod line;
mod prometheus;
mod words;

use std::ops::Range;

pub use line::{Line, Tone};
pub use prometheus::Exporter;

use crate::diagnose::watch::{View, Watched};
use crate::render::text::Table;
use crate::units::{self, size};

const TEXT_WIDTH: usize = 100;
/// Text lists this many processes, and gives the first few in detail.
const MOST_LISTED: usize = 20;
const MOST_DETAILED: usize = 3;
const MOST_WARNINGS: usize = 3;
/// On a narrower screen, the table does without its bars and the last minute's change.
const WIDE_CELLS: usize = 90;
const MOST_CHART_LINES: usize = 12;

/// What `watch --once` prints.
pub fn text(view: &View) -> String {
    let (tone, headline) = words::headline(view);
    let mut lines = Line::wrapped(tone, "", &headline, TEXT_WIDTH);
    if let Some(first) = view.processes.first() {
        lines.push(Line::new(Tone::Plain, &format!("Next: {}", words::next_step(first))));
        lines.push(Line::default());
        lines.extend(table(view, 0..view.processes.len().min(MOST_LISTED), TEXT_WIDTH));
    }
    let judged = view.processes.iter().filter(|own| own.findings.is_some());
    for own in judged.take(MOST_DETAILED) {
        lines.push(Line::default());
        lines.extend(detail::heading(own, view.unix_us, TEXT_WIDTH));
        lines.extend(detail::findings(own, view.unix_us, TEXT_WIDTH));
    }
    lines.iter().map(|line| format!("{}\n", line.text())).collect()
}

/// At most `height` lines, with the process at `selected` in detail.
pub fn screen(view: &View, selected: usize, width: usize, height: usize) -> Vec<Line> {
    let (tone, headline) = words::headline(view);
    let mut lines = Line::wrapped(tone, "", &headline, width);
    let warnings = view.unseen.iter().map(|blind| &blind.detail).chain(&view.problems);
    let warnings = warnings.take(MOST_WARNINGS.min(height / 12));
    lines.extend(warnings.map(|words| Line::new(Tone::Warning, &format!("Warning: {words}"))));
    if let Some(own) = view.processes.get(selected) {
        let mut below = detail::heading(own, view.unix_us, width);
        below.extend(command(&words::next_step(own), width));
        below.extend(detail::findings(own, view.unix_us, width));

        let spare = height.saturating_sub(lines.len() + below.len() + 4);
        let rows = (spare / 2).max(height / 6).clamp(1, view.processes.len());
        let first = selected / rows * rows;
        let mut table = table(view, first..view.processes.len().min(first + rows), width);
        table[1 + selected - first].is_selected = view.processes.len() > 1;
        lines.extend([vec![Line::default()], table, vec![Line::default()], below].concat());

        let spare = height.saturating_sub(lines.len() + 1).min(MOST_CHART_LINES);
        lines.push(Line::default());
        lines.extend(detail::chart(&own.glance.readings, width, spare));
    }
    lines.truncate(height);
    lines
}

/// A command in lines that a shell joins again.
fn command(command: &str, width: usize) -> Vec<Line> {
    let letters: Vec<char> = format!("Next   {command}").chars().collect();
    let mut pieces = letters.chunks(width.max(20) - 1).peekable();
    let line = std::iter::from_fn(|| {
        let piece = pieces.next()?.iter().chain(pieces.peek().map(|_| &'\\'));
        Some(Line::new(Tone::Plain, &piece.collect::<String>()))
    });
    line.collect()
}

/// A heading, a line for each process in `rows`, and a count of the others.
fn table(view: &View, rows: Range<usize>, width: usize) -> Vec<Line> {
    let (shown, is_wide) = (&view.processes[rows], width >= WIDE_CELLS);
    let figure = if shown.iter().any(|own| own.glance.is_series) { ">Memory" } else { ">RSS" };
    let mut table = Table::new([
        "Process",
        ">PID",
        figure,
        ">Last minute",
        "Of its limit",
        "State",
        ">Time left",
    ]);
    for own in shown {
        let change =
            own.glance.readings.recent_change_bytes().filter(|_| is_wide && own.is_current());
        let change = change.filter(|_| own.glance.readings.span_us() >= 1_000_000);
        let limit = if is_wide { limit_bar(own) } else { None };
        let share = own.limit.zip(own.bytes).map(|(limit, bytes)| {
            let percent = bytes as f64 / limit.bytes.max(1) as f64 * 100.0;
            format!("{percent:3.0}% of {}", size(limit.bytes))
        });
        table.row([
            words::program(own),
            own.glance.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            units::size_or_unknown(own.bytes),
            change.map(units::size_change).unwrap_or_default(),
            limit.unwrap_or_default() + &share.unwrap_or_default(),
            words::state(own).to_owned(),
            own.time_left.as_ref().map(|left| words::roughly(left.time_us)).unwrap_or_default(),
        ]);
    }
    let tones = [Tone::Heading].into_iter().chain(shown.iter().map(words::tone));
    let table = table.without_empty_columns().to_string();
    let mut lines: Vec<Line> =
        table.lines().zip(tones).map(|(row, tone)| Line::new(tone, row)).collect();
    if shown.len() < view.processes.len() {
        let running = view.processes.iter().filter(|own| own.is_current()).count();
        let [shown, all, running] =
            [shown.len(), view.processes.len(), running].map(|n| units::count(n as u64));
        lines.push(Line::new(
            Tone::Faint,
            &format!("These are {shown} of {all}, of which {running} are running."),
        ));
    }
    lines
}

/// The process's own share of its limit, then that of the others who count towards it.
fn limit_bar(own: &Watched) -> Option<String> {
    let (limit, bytes) = own.limit.zip(own.bytes)?;
    let amounts = [('█', bytes), ('▒', limit.used_bytes.saturating_sub(bytes))];
    Some(line::bar(&amounts, limit.bytes, '·', 10) + " ")
}
