//! `top` as text.

use std::fmt::Write;

use super::text::{Table, shorten, terminal};
use crate::analysis::sites::{Frame, Site};
use crate::analysis::top::{By, Row, Top};
use crate::units::{count, counted, percent, size, size_change};

const MOST_FUNCTION_CHARS: usize = 80;
/// What shrank is context for what grew, so it gets fewer rows.
const MOST_SHRUNK_ROWS: usize = 5;

/// How much of each site's stack to show.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The site, what it called, and this many of its callers.
    Callers(usize),
    /// Every frame, with whole names and paths.
    Full,
}

pub fn text(top: &Top, depth: Depth) -> String {
    let mut out = heading(top) + "\n";
    if top.sites.is_empty() {
        out += match (&top.since, top.live_blocks) {
            (Some(_), _) => "Nothing grew.\n",
            (None, 0) => "No known block is live.\n",
            (None, _) => {
                "No live block has a sampled stack: try --by size, or `record --stacks all`.\n"
            }
        };
    } else {
        let mut table = table(top, &top.sites, "+", depth);
        if top.other_sites > 0 {
            let more = format!("({} more; --limit 0 shows all)", count(top.other_sites as u64));
            table.row(cells(top, amount(top, "+", top.other_bytes), top.other_bytes, None, more));
        }
        out += &table.to_string();
    }
    if let Some(since) = top.since.as_ref().filter(|since| !since.shrunk.is_empty()) {
        let rows = &since.shrunk[..since.shrunk.len().min(MOST_SHRUNK_ROWS)];
        let _ = write!(out, "\nShrank most:\n{}", table(top, rows, "-", Depth::Callers(0)));
    }
    let has_shrunk = top.since.as_ref().is_some_and(|since| !since.shrunk.is_empty());
    if top.estimated && (has_shrunk || !top.sites.is_empty()) {
        out += match top.in_doubt {
            false => {
                "\n~ marks an unbiased estimate from sampled stacks; ± is one standard error.\n"
            }
            true => {
                "\n~ marks an estimate; ± includes all that frees at unknown sites can change.\n"
            }
        };
    }
    out
}

fn heading(top: &Top) -> String {
    let (pool, at) = (terminal(&top.pool), terminal(&top.at.description));
    let live = |bytes, blocks| format!("{} in {}", size(bytes), counted(blocks, "block"));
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
    heading + "\n"
}

fn table(top: &Top, rows: &[Row], sign: &str, depth: Depth) -> Table {
    let what = match top.by {
        By::Site | By::Stack => "Call site",
        By::Phase => "Phase",
        By::Step => "Step",
        By::Thread => "Thread",
        By::Size => "Block size",
    };
    let figures: &[&str] = match top.since {
        Some(_) => &[">Change", ">Before", ">After", ">Blocks"],
        None => &[">Bytes", ">Share", ">Blocks"],
    };
    let mut table = Table::new(figures.iter().chain([&what]));
    for row in rows {
        let site = &row.site;
        // An error below a thousandth does not show in three digits.
        let error = site.error_bytes.map(|error| error as f64 / site.bytes.max(1) as f64);
        let error = error.filter(|&share| share >= 0.005).map(|e| format!(" ±{:.0}%", e * 100.0));
        let bytes = amount(top, sign, site.bytes) + &error.unwrap_or_default();
        let name = site.own().map_or_else(|| site.name.clone(), brief);
        table.row(cells(top, bytes, site.bytes, Some(row), name));
        for line in stack_lines(site, depth) {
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

fn stack_lines(site: &Site, depth: Depth) -> Vec<String> {
    let mut lines = Vec::new();
    match depth {
        Depth::Callers(0) => return lines,
        Depth::Callers(most) => {
            lines.extend(site.callee().map(|frame| format!("calls {}", brief(frame))));
            let mut callers: Vec<&Frame> = site.callers().collect();
            callers.dedup();
            callers.retain(|&caller| Some(caller) != site.own());
            lines.extend(callers.iter().take(most).map(|frame| format!("from {}", brief(frame))));
        }
        Depth::Full => {
            lines.extend(site.frames.iter().enumerate().map(|(index, frame)| {
                let mark = if Some(index) == site.own_frame { '>' } else { ' ' };
                let place = frame.place(usize::MAX).map(|place| format!(" ({place})"));
                format!("{mark} {}{}", frame.function_label(), place.unwrap_or_default())
            }));
            lines.extend(site.truncated.then(|| "  (outer frames were not recorded)".to_owned()));
        }
    }
    if let Some(last) = lines.last_mut().filter(|_| site.stacks > 1) {
        let _ = write!(last, "  [largest of {} stacks]", count(site.stacks as u64));
    }
    lines
}

/// The function, and the file with its directory.
pub(super) fn brief(frame: &Frame) -> String {
    let place = frame.place(2).map(|place| format!(" ({place})")).unwrap_or_default();
    format!("{}{place}", shorten(&frame.short_function(), MOST_FUNCTION_CHARS))
}
