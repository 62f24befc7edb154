//! `top --pool process` as text, and what plain `top` says of the process.

use std::fmt::Write;

use super::site_lines::{Depth, stack_lines, title};
use super::text::{Table, terminal};
use crate::analysis::process::{Beside, Part, Parts, ProcessRow, ProcessTop};
use crate::units::{count, percent, size, size_change};

/// What shrank is context for what grew, so it gets fewer rows.
const MOST_SHRUNK_ROWS: usize = 5;
/// Every mapping has a few untouched pages. Less than this is not worth a word.
const LEAST_UNTOUCHED_BYTES: u64 = 1 << 20;

pub fn text(top: &ProcessTop, depth: Depth) -> String {
    let account = &top.account;
    let at = terminal(&account.at.description);
    let mut out = match &top.since {
        Some(since) => format!(
            "The process from {} to {at}\n{} resident: from {} to {}\n",
            terminal(&since.at.description),
            size_change(i128::from(account.rss_bytes) - i128::from(since.rss_bytes)),
            size(since.rss_bytes),
            size(account.rss_bytes),
        ),
        None => format!(
            "The process at {at}\n{} resident: {}\n",
            size(account.rss_bytes),
            parts(&account.parts)
        ),
    };
    if let Some(shared) = account.shared_bytes.filter(|&bytes| bytes > account.rss_bytes / 10) {
        let _ = writeln!(out, "{} of it is shared with other processes.", size(shared));
    }
    let _ = writeln!(out, "{}\n", account.nearness());

    let is_estimate = account.estimated_bytes > 0;
    let mut rows = table(&top.rows, "+", account.rss_bytes, is_estimate, depth);
    if top.other_rows > 0 {
        let sign = if top.since.is_some() { "+" } else { "" };
        let why = if top.since.is_some() {
            ", beyond --limit or within their error"
        } else {
            "; --limit 0 shows all"
        };
        let more = format!("({} more{why})", count(top.other_rows as u64));
        let blanks = vec![String::new(); if top.since.is_some() { 3 } else { 2 }];
        rows.row(
            [format!("{sign}{}", size(top.other_row_bytes))]
                .into_iter()
                .chain(blanks)
                .chain([more]),
        );
    }
    out += &if top.rows.is_empty() { "Nothing grew.\n".to_owned() } else { rows.to_string() };
    // A fall within its error may be none, and a tiny one explains nothing.
    let matters = |row: &&ProcessRow| {
        row.holder.site.bytes > account.rss_bytes / 1000 && error(row).is_none_or(|own| own < 0.5)
    };
    let shrunk = top.since.iter().flat_map(|since| &since.shrunk_rows).filter(matters);
    let shrunk = &Vec::from_iter(shrunk.take(MOST_SHRUNK_ROWS).cloned());
    if !shrunk.is_empty() {
        let _ = write!(
            out,
            "\nShrank most:\n{}",
            table(shrunk, "-", account.rss_bytes, is_estimate, Depth::Callers(0))
        );
    }
    if top.rows.iter().any(|row| is_about(row, is_estimate)) {
        out += "\n~ marks an estimate; ± is one standard error of sampled stacks.\n";
    }
    out
}

/// The lines that follow the table of one pool.
pub fn beside(beside: &Beside, pool: &str) -> String {
    let (mut out, at) = (String::new(), terminal(&beside.at.description));
    if !beside.untouched.is_empty() {
        let _ = writeln!(out, "\nMuch of this was never touched, and takes no memory. At {at}:");
        let mut table = Table::new([">Untouched", ">Resident", "Call site"]);
        for row in &beside.untouched {
            table.row([
                size(row.holder.untouched_bytes),
                size(row.holder.site.bytes),
                title(&row.holder.site),
            ]);
        }
        out += &table.to_string();
    }
    if !beside.outside.is_empty() {
        let (rss, inside) = (size(beside.rss_bytes), size(beside.pool_bytes));
        let _ = writeln!(
            out,
            "\nThe process held {rss} at {at}, and only {inside} of that is in pool {}. The largest holders outside it:",
            terminal(pool)
        );
        out += &table(&beside.outside, "", beside.rss_bytes, beside.is_estimate, Depth::Callers(0))
            .to_string();
    }
    out + "\nAdd `--pool process` to rank all resident memory.\n"
}

/// The parts that are at least a hundredth of the whole, the largest first.
pub(super) fn parts(parts: &Parts) -> String {
    let mut shown: Vec<Part> =
        Part::ALL.into_iter().filter(|&part| parts.get(part) > parts.total() / 100).collect();
    shown.sort_by_key(|&part| std::cmp::Reverse(parts.get(part)));
    shown
        .iter()
        .map(|&part| format!("{} {}", part.label(), size(parts.get(part))))
        .collect::<Vec<_>>()
        .join(", ")
}

/// The sampling error as a share of the row, if it would show in three digits.
fn error(row: &ProcessRow) -> Option<f64> {
    let site = &row.holder.site;
    site.error_bytes
        .map(|error| error as f64 / site.bytes.max(1) as f64)
        .filter(|&share| share >= 0.005)
}

fn is_about(row: &ProcessRow, is_estimate: bool) -> bool {
    is_estimate || error(row).is_some()
}

fn table(
    rows: &[ProcessRow],
    sign: &str,
    rss_bytes: u64,
    is_estimate: bool,
    depth: Depth,
) -> Table {
    let compares = rows.iter().any(|row| row.before_bytes.is_some());
    let figures: &[&str] = if compares {
        &[">Change", ">Before", ">After", "Part"]
    } else {
        &[">Resident", ">Share", "Part"]
    };
    let mut table = Table::new(figures.iter().chain([&"Holder"]));
    for row in rows {
        let (site, about) = (&row.holder.site, if is_about(row, is_estimate) { "~" } else { "" });
        let error = error(row).map(|share| format!(" ±{:.0}%", share * 100.0)).unwrap_or_default();
        let mut cells =
            vec![format!("{about}{}{}{error}", if compares { sign } else { "" }, size(site.bytes))];
        match row.before_bytes.zip(row.after_bytes) {
            Some((before, after)) => cells.extend([size(before), size(after)]),
            None => cells.push(percent(site.bytes as f64 / rss_bytes.max(1) as f64)),
        }
        cells.extend([
            row.parts.iter().map(|part| part.label()).collect::<Vec<_>>().join(", "),
            title(&row.holder.site),
        ]);
        table.row(cells);
        let untouched_bytes = row.holder.untouched_bytes;
        let untouched = (untouched_bytes >= LEAST_UNTOUCHED_BYTES.max(site.bytes / 10)
            && !compares)
            .then(|| format!("and {} more that was never touched", size(untouched_bytes)));
        for line in untouched.into_iter().chain(stack_lines(site, depth)) {
            table.row(figures.iter().map(|_| String::new()).chain([format!("  {line}")]));
        }
    }
    table
}
