//! `top` as text.

use std::fmt::Write;

use super::site_lines::{Depth, error, lifetimes, stack_lines, title};
use super::text::{Table, terminal};
use crate::analysis::top::{By, Row, Top};
use crate::units::{count, counted, percent, size, size_change};

/// What shrank is context for what grew, so it gets fewer rows.
const MOST_SHRUNK_ROWS: usize = 5;

pub fn text(top: &Top, depth: Depth) -> String {
    let mut out = heading(top) + "\n";
    if top.rows.is_empty() {
        out += match &top.since {
            Some(since) if since.unclear_rows > 0 => "No site grew by more than its error.\n",
            Some(_) => "Nothing grew.\n",
            _ if top.unfocused_bytes > 0 => "No live block has a frame that matches --focus.\n",
            None => "No known block is live.\n",
        };
    } else {
        let mut table = table(top, &top.rows, "+", depth);
        if top.other_rows > 0 {
            let more = format!("({} more; --limit 0 shows all)", count(top.other_rows as u64));
            table.row(cells(
                top,
                amount(top, "+", top.other_row_bytes),
                top.other_row_bytes,
                None,
                more,
            ));
        }
        if let Some(since) = top.since.as_ref().filter(|since| since.unclear_rows > 0) {
            let change = format!("~{}", size_change(since.unclear_change_bytes));
            let rows = counted(since.unclear_rows as u64, "site");
            table.row(cells(
                top,
                change,
                0,
                None,
                format!("({rows} whose change is within its error)"),
            ));
        }
        if top.unfocused_bytes > 0 && top.since.is_none() {
            let (bytes, name) = (top.unfocused_bytes, "(outside the focus)".to_owned());
            table.row(cells(top, amount(top, "", bytes), bytes, None, name));
        }
        out += &table.to_string();
    }
    if let Some(since) = top.since.as_ref().filter(|since| !since.shrunk_rows.is_empty()) {
        let rows = &since.shrunk_rows[..since.shrunk_rows.len().min(MOST_SHRUNK_ROWS)];
        let _ = write!(out, "\nShrank most:\n{}", table(top, rows, "-", Depth::Callers(0)));
    }
    let has_shrunk = top.since.as_ref().is_some_and(|since| !since.shrunk_rows.is_empty());
    if top.estimated && top.since.is_none() && top.stackless_bytes > top.live_bytes / 2 {
        out += "\nFew live blocks have a sampled stack: try --by size, or `record --stacks all`.\n";
    } else if top.estimated && (has_shrunk || !top.rows.is_empty()) {
        out += match top.in_doubt {
            false => "\n~ marks an estimate from samples; ± is one standard error.\n",
            true => {
                "\n~ marks an estimate; ± includes all that frees at unknown sites can change.\n"
            }
        };
    }
    out
}

fn heading(top: &Top) -> String {
    let (pool, at) = (terminal(&top.pool), terminal(&top.at.description));
    let light = if top.live_error_bytes.is_some() { "~" } else { "" };
    let live =
        |bytes, blocks| format!("{light}{} in {light}{}", size(bytes), counted(blocks, "block"));
    let selected = live(top.live_bytes, top.live_blocks);
    let filter = top.filter.as_ref().map(|filter| format!(" with {}", terminal(filter)));
    let filter = filter.unwrap_or_default();
    if let Some(since) = &top.since {
        return format!(
            "Pool {pool} from {} to {at}\n{}{filter}: from {} to {selected}\n",
            terminal(&since.at.description),
            size_change(i128::from(top.live_bytes) - i128::from(since.live_bytes)),
            live(since.live_bytes, since.live_blocks),
        );
    }
    let at_least = if top.undecided_bytes > 0 { "At least " } else { "" };
    let mut heading = format!("Pool {pool} at {at}\n{at_least}{selected}{filter}");
    if top.live_bytes != top.allocated_bytes {
        let _ = write!(heading, ", of {} allocated", size(top.allocated_bytes));
    }
    if top.stackless_bytes > 0 {
        let _ = write!(heading, "; {}{} has no stack", about(top), size(top.stackless_bytes));
    }
    heading + "\n"
}

fn table(top: &Top, rows: &[Row], sign: &str, depth: Depth) -> Table {
    let what = match top.by {
        By::Site | By::Stack => "Call site",
        By::Phase => "Phase",
        By::Step => "Step",
        By::Thread => "Thread",
        By::Size | By::Role | By::Module => "Block size",
    };
    let figures: &[&str] = match top.since {
        Some(_) => &[">Change", ">Before", ">After", ">Blocks"],
        None => &[">Bytes", ">Share", ">Blocks"],
    };
    let mut table = Table::new(figures.iter().chain([&what]));
    for row in rows {
        let site = &row.site;
        let bytes = amount(top, sign, site.bytes) + &error(site.error_bytes, site.bytes);
        table.row(cells(top, bytes, site.bytes, Some(row), title(site)));
        let calls = row.calls.iter().flat_map(|calls| {
            let made = format!("{}{}", about(top), counted(calls.allocations, "allocation"));
            lifetimes(calls).map(|lifetimes| format!("{made}; {lifetimes}"))
        });
        for line in stack_lines(site, depth).into_iter().chain(calls) {
            table.row(figures.iter().map(|_| String::new()).chain([format!("  {line}")]));
        }
    }
    table
}

fn about(top: &Top) -> &'static str {
    if top.estimated { "~" } else { "" }
}

fn amount(top: &Top, sign: &str, bytes: u64) -> String {
    format!("{}{}{}", about(top), if top.since.is_some() { sign } else { "" }, size(bytes))
}

fn cells(top: &Top, amount: String, bytes: u64, row: Option<&Row>, name: String) -> Vec<String> {
    let about = about(top);
    if top.since.is_none() {
        let whole_bytes = top.live_bytes.saturating_add(top.undecided_bytes);
        let share = percent(bytes as f64 / whole_bytes.max(1) as f64);
        let blocks = row.map(|row| format!("{about}{}", count(row.site.blocks)));
        return vec![amount, share, blocks.unwrap_or_default(), name];
    }
    let figures = row.and_then(|row| row.change).map(|change| {
        let (before, after) = (change.before_blocks, change.after_blocks);
        let sign = if after < before { "-" } else { "+" };
        [
            size(change.before_bytes),
            size(change.after_bytes),
            sign.to_owned() + &count(after.abs_diff(before)),
        ]
        .map(|figure| format!("{about}{figure}"))
    });
    [amount].into_iter().chain(figures.unwrap_or_default()).chain([name]).collect()
}
