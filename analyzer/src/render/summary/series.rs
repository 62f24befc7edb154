//! The series of an imported log, for a terminal.

use crate::analysis::summary::SeriesReport;
use crate::render::text::Table;
use crate::units::{count, size, size_change};

/// More members than this are left to `--json`.
const MOST_MEMBERS: usize = 20;

/// A log's members are in the order that its importer gave them: the worst first.
pub fn table(all: &[SeriesReport]) -> String {
    let members = all.iter().filter(|series| series.is_member).count();
    let shown = if members > 1 { &all[..all.len().min(MOST_MEMBERS)] } else { all };
    let mut table = Table::new([
        "Series", ">Points", ">First", ">Last", ">Change", ">Lowest", ">Highest", ">Limit",
    ]);
    for own in shown {
        let change = size_change(i128::from(own.last_bytes) - i128::from(own.first_bytes));
        table.row([
            own.name.clone(),
            count(own.points as u64),
            size(own.first_bytes),
            size(own.last_bytes),
            if members > 1 { change } else { String::new() },
            size(own.least_bytes),
            size(own.peak_bytes),
            own.limit_bytes.map(size).unwrap_or_default(),
        ]);
    }
    let mut out = table.without_empty_columns().to_string();
    if shown.len() < all.len() {
        out += &format!("({} more in --json)\n", count((all.len() - shown.len()) as u64));
    }
    if members > 1 && all.iter().any(|series| series.points > 1) {
        out +=
            "\nThose that are still rising come first. `poolscope trend` judges each by itself.\n";
    }
    out
}
