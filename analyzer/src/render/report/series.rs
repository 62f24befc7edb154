//! The table of a log's GPUs, containers or processes.

use serde_json::json;

use super::section::{Cells, Section};
use crate::diagnose::report::View;
use crate::diagnose::trend::Verdict;
use crate::units::count;

const MOST_ROWS: usize = 300;

pub fn section(view: &View) -> Option<Section> {
    let mut members = Vec::from_iter(view.summary.series.iter().filter(|own| own.is_member));
    if members.len() < 2 {
        return None;
    }
    let verdicts = view.trend.iter().flat_map(|trend| {
        let others = trend.others.iter().map(|other| (other.subject.clone(), other.verdict));
        [(trend.series.subject_name(), trend.verdict)].into_iter().chain(others)
    });
    let verdicts: foldhash::HashMap<String, (usize, Verdict)> =
        verdicts.enumerate().map(|(place, (name, verdict))| (name, (place, verdict))).collect();
    members.sort_by_key(|own| verdicts.get(&own.name).map_or(usize::MAX, |found| found.0));
    let rows = members.iter().take(MOST_ROWS).map(|own| {
        let verdict = verdicts.get(&own.name).map(|found| match found.1 {
            Verdict::MonotonicGrowth => "grows",
            Verdict::PossibleAllocatorRetention => "rose and levelled off",
            Verdict::StablePlateau => "level",
            Verdict::InsufficientEvidence => "no verdict",
        });
        let (first, last) = (own.first_bytes, own.last_bytes);
        json!([own.name, verdict, first, last, own.peak_bytes, own.limit_bytes, own.points])
    });
    let columns = [
        ("Series", Cells::Long),
        ("Trend", Cells::Word),
        ("First", Cells::Bytes),
        ("Last", Cells::Bytes),
        ("Highest", Cells::Bytes),
        ("Limit", Cells::Bytes),
        ("Values", Cells::Count),
    ];
    let mut section = Section::new("series", "Series", "Each series of the log");
    let title = format!("{} series, the worst first", count(members.len() as u64));
    section.table("table-of-series", title, &columns, rows);
    if members.len() > MOST_ROWS {
        section.note(format!(
            "The table has the first {MOST_ROWS}. `poolscope summary --json` lists all."
        ));
    }
    section.note("For a page about one of them alone, add `--series NAME`.");
    Some(section)
}
