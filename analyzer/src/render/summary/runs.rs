//! The table of runs: a row for each trace.

use std::collections::BTreeSet;

use crate::analysis::summary::{Outlier, Runs, TraceSummary};
use crate::render::text::{self, Format, Table};
use crate::units;

/// With more distinct labels than this, they share one column.
const MOST_LABEL_COLUMNS: usize = 32;

/// Each column after the labels: its heading for people, and its name in TSV and CSV.
const COLUMNS: [(&str, &str); 11] = [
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
];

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
    header.extend(COLUMNS.map(|(words, name)| if for_people { words } else { name }.to_owned()));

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
        row.extend(cells(trace, runs, for_people));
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
    ]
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
    let system = trace.system.as_ref();
    let rss = system.and_then(|system| system.peak_rss_bytes).filter(|_| trace.pools.is_empty());
    let notes = [
        note(runs.outliers.iter().any(|outlier| outlier.path == trace.path), "outlier"),
        note(!trace.damage.is_empty(), "damaged"),
        lost,
        note(trace.undecided_events > 0, "outline left out"),
        note(trace.main_pool().is_some_and(|pool| pool.caveat.is_some()), "peaks may be too low"),
        note(system.is_some_and(|system| system.unexplained_rss.is_some()), "RSS unexplained"),
        rss.map(|bytes| format!("sampled RSS up to {}", units::size(bytes))),
        trace
            .series
            .first()
            .map(|series| format!("series up to {}", units::size(series.peak_bytes))),
    ];
    notes.into_iter().flatten().collect()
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
