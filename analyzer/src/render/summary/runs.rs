//! The table of runs: a row for each trace.

use std::collections::BTreeSet;

use crate::analysis::summary::{Outlier, RunTotal, Runs, TraceSummary};
use crate::render::text::{self, Format, Table};
use crate::units;

/// With more distinct labels than this, they share one column.
const MOST_LABEL_COLUMNS: usize = 32;

/// Each column after the labels: its heading for people, and its name in TSV and CSV.
const COLUMNS: [(&str, &str); 13] = [
    (">Rank", "rank"),
    ("Status", "status"),
    ("Error", "error_type"),
    ("Failed phase", "failed_phase"),
    (">Failed step", "failed_step"),
    ("Pool", "pool"),
    (">Peak allocated", "peak_allocated_bytes"),
    (">Peak active", "peak_active_bytes"),
    (">Peak reserved", "peak_reserved_bytes"),
    ("Note", "note"),
    ("Command", "command"),
    (">Peak RSS", "peak_rss_bytes"),
    ("Started (UTC)", "start_unix_us"),
];
/// People read the note and the command last, since those are long. Programs find each column where
/// it has always been.
const LONG_COLUMNS_FROM: usize = 9;

/// Text and Markdown are for people: sizes have units, and empty columns are left out. TSV and CSV
/// are for programs: sizes are bytes, and every column is there.
pub fn runs_table(runs: &Runs, format: Format) -> String {
    let for_people = matches!(format, Format::Text | Format::Markdown);
    let keys: BTreeSet<&String> = runs.traces.iter().flat_map(|t| t.labels.keys()).collect();
    let keys = Some(keys).filter(|keys| keys.len() <= MOST_LABEL_COLUMNS);

    let mut header = vec![if for_people { "Trace" } else { "path" }.to_owned()];
    match &keys {
        Some(keys) => header.extend(keys.iter().map(|key| label_heading(key))),
        None => header.push("labels".to_owned()),
    }
    let arranged = |mut cells: [String; COLUMNS.len()]| {
        cells[LONG_COLUMNS_FROM..].rotate_left(if for_people { 2 } else { 0 });
        cells
    };
    let names = COLUMNS.map(|(words, name)| if for_people { words } else { name }.to_owned());
    header.extend(arranged(names));

    let mut table = Table::new(header);
    for trace in &runs.traces {
        let mut row = vec![trace.path.clone()];
        match &keys {
            Some(keys) => row.extend(keys.iter().map(|&key| cell(trace.labels.get(key)))),
            None => {
                let pairs = trace.labels.iter().map(|(key, value)| format!("{key}={value}"));
                row.push(pairs.collect::<Vec<_>>().join(" "));
            }
        }
        row.extend(arranged(cells(trace, runs, for_people)));
        table.row(row);
    }
    if for_people { table.without_empty_columns() } else { table }.render(format)
}

/// A label's key, told apart from a column of our own.
fn label_heading(key: &str) -> String {
    let taken =
        key == "path" || key.starts_with('>') || COLUMNS.iter().any(|column| column.1 == key);
    if taken { format!("label:{key}") } else { key.to_owned() }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn cells(trace: &TraceSummary, runs: &Runs, for_people: bool) -> [String; COLUMNS.len()] {
    let (outcome, pool) = (&trace.outcome, trace.main_pool());
    let size =
        |bytes: Option<u64>| if for_people { cell(bytes.map(units::size)) } else { cell(bytes) };
    [
        cell(trace.rank),
        if trace.unreadable.is_some() { "unreadable" } else { outcome.status.name() }.to_owned(),
        cell(outcome.error_type.as_ref()),
        cell(outcome.failed_phase_path.as_ref()),
        cell(outcome.failed_step),
        cell(trace.main_pool.as_ref()),
        size(pool.and_then(|pool| pool.peak_allocated_bytes)),
        size(pool.and_then(|pool| pool.peak_active_bytes)),
        size(pool.and_then(|pool| pool.peak_reserved_bytes)),
        notes(trace, runs).join("; "),
        text::shell_command(&trace.command),
        cell(trace.peak_rss().map(|rss| {
            let bound = if for_people && !rss.is_exact { "≥ " } else { "" };
            format!("{bound}{}", size(Some(rss.bytes)))
        })),
        if for_people {
            cell(trace.start_unix_us.and_then(date))
        } else {
            cell(trace.start_unix_us)
        },
    ]
}

/// A date and time in UTC, to the second.
pub(super) fn date(unix_us: u64) -> Option<String> {
    let seconds = i64::try_from(unix_us / 1_000_000).ok()?;
    Some(chrono::DateTime::from_timestamp(seconds, 0)?.naive_utc().to_string())
}

fn notes(trace: &TraceSummary, runs: &Runs) -> Vec<String> {
    if let Some(cause) = &trace.unreadable {
        let named = format!("cannot read {}: ", trace.path);
        return vec![cause.strip_prefix(&named).unwrap_or(cause).to_owned()];
    }
    let note = |holds: bool, note: &str| holds.then(|| note.to_owned());
    let lost = match trace.lost_events {
        Some(0) => None,
        Some(lost) => Some(format!("{} lost", units::counted(lost, "event"))),
        None => Some("events lost".to_owned()),
    };
    let beyond_pools = trace.system.as_ref().and_then(|system| system.unexplained_rss);
    let notes = [
        note(runs.outliers.iter().any(|outlier| outlier.path == trace.path), "outlier"),
        note(!trace.damage.is_empty(), "damaged"),
        lost,
        note(!trace.unseen.is_empty(), "not all was seen"),
        note(trace.undecided_events > 0, "outline left out"),
        trace.main_pool().and_then(|pool| {
            note(
                pool.caveat.is_some(),
                if pool.estimated { "estimated" } else { "peaks may be too low" },
            )
        }),
        note(beyond_pools.is_some_and(|rss| !rss.has_census), "RSS unexplained"),
        trace
            .series
            .first()
            .map(|series| format!("series up to {}", units::size(series.peak_bytes))),
    ];
    notes.into_iter().flatten().collect()
}

/// A sentence that gives the total of a run. `is_alone` if the table has no other.
pub fn total(total: &RunTotal, is_alone: bool) -> String {
    let host = total.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let whose = if is_alone { String::new() } else { format!(" of {}{host}", total.path) };
    format!(
        "Together, the {} processes{whose} peaked at about {}. Pages that they shared count once.",
        units::count(total.processes as u64),
        units::size(total.peak_resident_bytes),
    )
}

/// A sentence that points out an outlier.
pub fn outlier(outlier: &Outlier) -> String {
    let Outlier { rank, peak_allocated_bytes: peak, median_bytes: median, ranks, .. } = *outlier;
    format!(
        "Rank {rank} stands out: its peak of {} allocated is {} {} the median of {ranks} ranks ({}).",
        units::size(peak),
        units::size(peak.abs_diff(median)),
        if peak > median { "above" } else { "below" },
        units::size(median),
    )
}
