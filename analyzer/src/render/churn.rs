//! `top --sort allocations` and `--sort temporary` as text.

use super::site_lines::{Depth, lifetimes, stack_lines, title};
use super::text::{Table, paragraph, terminal};
use crate::analysis::sites::Sort;
use crate::analysis::top::Churn;
use crate::units::{count, counted, percent, size};

pub fn text(churn: &Churn, depth: Depth) -> String {
    let from = churn.since.as_ref().map_or("the start", |since| &since.description);
    let filter = churn.filter.as_ref().map(|filter| format!(" with {}", terminal(filter)));
    // Only a light heap does not know which blocks were temporary.
    let (light, temporary) = match churn.temporary {
        None => ("~", String::new()),
        Some(blocks) => {
            let share = percent(blocks as f64 / churn.allocations.max(1) as f64);
            ("", format!("; {} were temporary ({share})", count(blocks)))
        }
    };
    let out = format!(
        "Pool {} from {} to {}\n{light}{}{} of {light}{} in all{temporary}\n\n",
        terminal(&churn.pool),
        terminal(from),
        terminal(&churn.at.description),
        counted(churn.allocations, "allocation"),
        filter.unwrap_or_default(),
        size(churn.allocated_bytes),
    );
    let by_temporary = churn.sort == Sort::Temporary;
    if churn.rows.is_empty() {
        return out
            + if churn.unfocused_blocks > 0 {
                "No stack has a frame that matches --focus.\n"
            } else {
                "There is nothing to rank.\n"
            };
    }
    let (whole, header) = match by_temporary {
        true => (
            churn.temporary.unwrap_or(0),
            [">Temporary", ">Share", ">Allocations", ">Allocated", "Call site"],
        ),
        false => {
            (churn.allocations, [">Allocations", ">Share", ">Temporary", ">Allocated", "Call site"])
        }
    };
    let about = if churn.estimated { "~" } else { "" };
    let share = |blocks: u64| percent(blocks as f64 / whole.max(1) as f64);
    let mut table = Table::new(header);
    for (row, calls) in churn.rows.iter().filter_map(|row| Some((row, row.calls.as_ref()?))) {
        let (error, other) = match by_temporary {
            true => (calls.temporary_error, Some(calls.allocations)),
            false => (calls.allocations_error, calls.temporary),
        };
        let blocks = row.site.blocks;
        table.row([
            format!("{about}{}{}", count(blocks), super::site_lines::error(error, blocks)),
            share(blocks),
            other.map_or("unknown".to_owned(), |other| format!("{about}{}", count(other))),
            format!("{about}{}", size(calls.allocated_bytes)),
            title(&row.site),
        ]);
        for line in stack_lines(&row.site, depth).into_iter().chain(lifetimes(calls)) {
            table.row(["", "", "", "", &format!("  {line}")]);
        }
    }
    let more = format!("({} more; --limit 0 shows all)", count(churn.other_rows as u64));
    for (blocks, name) in
        [(churn.other_blocks, &more[..]), (churn.unfocused_blocks, "(outside the focus)")]
    {
        if blocks > 0 {
            table.row([&format!("{about}{}", count(blocks)), &share(blocks), "", "", name]);
        }
    }
    let mut notes =
        "A block is temporary if it is freed before anything else is allocated or freed."
            .to_owned();
    if churn.temporary.is_none() {
        notes = "~ marks an estimate from a light heap's samples, and ± is one standard error. To \
                 count temporary blocks, record with `--heap exact`."
            .to_owned();
    } else if !churn.estimated {
        notes += " So is one that is freed right after its stack has allocated another of the same size.";
    } else {
        notes += " ~ marks an estimate from sampled stacks, and ± is one standard error. Small blocks \
                  are seldom sampled: record with `--stacks all` for exact counts.";
    }
    format!("{out}{table}\n{}", paragraph("", &notes))
}
