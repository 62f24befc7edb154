//! Two runs compared, as text or Markdown.

use super::text::{self, Format, Table};
use crate::analysis::diff::{Change, Diff, Holders, PoolDiff, Run};
use crate::analysis::process::POOL;
use crate::analysis::roles::Comparison;
use crate::units::{self, size};

/// Of more phases than this, only those that changed most are shown.
const MOST_PHASES: usize = 20;

pub fn report(diff: &Diff, format: Format) -> String {
    let line = |text: &str| match format {
        Format::Markdown => text::markdown(text) + "\n",
        _ => text::line(text),
    };
    let mut runs = Table::new(["Run", "Trace", "Status", "Command"]);
    for (name, run) in [("Before", &diff.before), ("After", &diff.after)] {
        let Run { path, command, status, lost_events } = run;
        let status = format!(
            "{}{}",
            status.name(),
            if *lost_events == Some(0) { "" } else { ", with gaps" }
        );
        runs.row([name, path, &status, &text::shorten(&text::shell_command(command), 70)]);
    }
    let mut parts = vec![runs.without_empty_columns().render(format), totals(diff).render(format)];
    parts.extend(diff.roles.as_ref().map(|own| roles(own).render(format)));
    for pool in diff.pools.iter().filter(|pool| !pool.phases.is_empty()) {
        parts.push(phases(pool).render(format));
        let more = pool.phases.len().saturating_sub(MOST_PHASES) as u64;
        parts
            .extend((more > 0).then(|| {
                line(&format!("and {} that changed less", units::counted(more, "phase")))
            }));
    }
    let process = diff.process.as_ref().filter(|own| own.outweighs(diff.holders.as_ref()));
    for holders in process.map(|own| &own.holders).into_iter().chain(&diff.holders) {
        let Holders { pool, before_at, after_at, .. } = holders;
        let change = holders.live_bytes.change.map_or(String::new(), units::size_change);
        let is_process = diff.process.as_ref().is_some_and(|own| own.holders == *holders);
        let what = if is_process { "Resident memory".to_owned() } else { format!("Pool {pool}") };
        parts.push(line(&format!(
            "{what}, from {before_at} of one run to {after_at} of the other: {change}"
        )));
        parts.push(match sites(holders, is_process) {
            table if table.is_empty() => line("No call site changed."),
            table => table.render(format),
        });
    }
    parts.join("\n")
}

/// Before, after, the change, and the change as a share.
fn cells(figure: Change, show: fn(u64) -> String) -> [String; 4] {
    let [before, after] = [figure.before, figure.after].map(|value| value.map_or("-".into(), show));
    let Some(change) = figure.change.filter(|&change| change != 0) else {
        return [before, after, figure.change.map_or("", |_| "same").to_owned(), String::new()];
    };
    let sign = if change < 0 { '-' } else { '+' };
    let share =
        figure.before.filter(|&before| before > 0).map(|before| change as f64 / before as f64);
    let share = share.map_or(String::new(), |share| format!("{:+.1}%", 100.0 * share));
    [before, after, format!("{sign}{}", show(change.unsigned_abs() as u64)), share]
}

fn totals(diff: &Diff) -> Table {
    let mut table = Table::new(["Pool", "Figure", ">Before", ">After", ">Change", ">%"]);
    let mut add = |pool: &str, name: &str, figure: Change, show: fn(u64) -> String| {
        if figure.before.or(figure.after).is_some() {
            table.row([pool.to_owned(), name.to_owned()].into_iter().chain(cells(figure, show)));
        }
    };
    for pool in &diff.pools {
        add(&pool.name, "peak allocated", pool.peak_allocated_bytes, size);
        if pool.peak_active_bytes != pool.peak_allocated_bytes {
            add(&pool.name, "peak active", pool.peak_active_bytes, size);
        }
        add(&pool.name, "peak reserved", pool.peak_reserved_bytes, size);
        add(&pool.name, "allocated at the end", pool.final_allocated_bytes, size);
        add(&pool.name, "allocations", pool.allocations, units::count);
        if pool.ooms.before.max(pool.ooms.after) > Some(0) {
            add(&pool.name, "failed allocations", pool.ooms, units::count);
        }
    }
    match diff.peak_rss_is_exact {
        true => add(POOL, "peak RSS", diff.peak_rss_bytes, size),
        false => add("", "highest RSS sample", diff.peak_rss_bytes, size),
    }
    if let Some(process) = &diff.process {
        let rss = process.holders.live_bytes;
        let least_bytes = rss.before.max(rss.after).map(|bytes| bytes / 100);
        for own in
            process.parts.iter().filter(|own| own.bytes.before.max(own.bytes.after) > least_bytes)
        {
            add(POOL, &format!("resident: {}", own.part.label()), own.bytes, size);
        }
    }
    table.without_empty_columns()
}

fn roles(roles: &Comparison) -> Table {
    let heading = if roles.inferred { "Tensors by role (inferred)" } else { "Tensors by role" };
    let mut table = Table::new([heading, ">Before", ">After", ">Change", ">%"]);
    for (role, before, after) in roles.rows() {
        let figures = cells(Change::new(Some(before), Some(after)), size);
        table.row([role.name().to_owned()].into_iter().chain(figures));
    }
    table.without_empty_columns()
}

fn phases(pool: &PoolDiff) -> Table {
    let heading = format!("Peak allocated of {} by phase", pool.name);
    let mut table = Table::new([&heading, ">Before", ">After", ">Change", ">%", ">Reserved"]);
    let mut shown: Vec<usize> = (0..pool.phases.len()).collect();
    let moved = |&index: &usize| {
        pool.phases[index].peak_allocated_bytes.change.map_or(i128::MIN, |c| -c.abs())
    };
    shown.sort_by_key(moved);
    shown.truncate(MOST_PHASES);
    shown.sort_unstable();
    for phase in shown.into_iter().map(|index| &pool.phases[index]) {
        let [_, _, reserved, _] = cells(phase.peak_reserved_bytes, size);
        let path = text::shorten(&phase.path, 60).into_owned();
        table.row(
            [path].into_iter().chain(cells(phase.peak_allocated_bytes, size)).chain([reserved]),
        );
    }
    table.without_empty_columns()
}

fn sites(holders: &Holders, is_process: bool) -> Table {
    let mut table =
        Table::new(["Call site", ">Before", ">After", ">Change", ">Error", ">Blocks", "Note"]);
    for site in &holders.rows {
        let note = match &site.before_name {
            None => "new".to_owned(),
            Some(_) if site.after_blocks == 0 && site.after_bytes == 0 => "gone".to_owned(),
            Some(name) if *name != site.name => format!("was {}", text::shorten(name, 50)),
            Some(_) => String::new(),
        };
        table.row([
            [&site.name]
                .into_iter()
                .chain(&site.part_of)
                .map(|name| text::shorten(name, 60))
                .collect::<Vec<_>>()
                .join(", "),
            size(site.before_bytes),
            size(site.after_bytes),
            units::size_change(site.change_bytes),
            site.error_bytes
                .filter(|&bytes| bytes > 0)
                .map_or(String::new(), |b| format!("±{}", size(b))),
            match [site.before_blocks, site.after_blocks].map(units::count) {
                _ if is_process => String::new(),
                [before, after] => format!("{before} → {after}"),
            },
            note,
        ]);
    }
    let explained: i128 = holders.rows.iter().map(|site| site.change_bytes).sum();
    let explained = explained + holders.other_row_change_bytes + holders.unclear_change_bytes;
    let rest = holders.live_bytes.change.unwrap_or(0) - explained;
    let others = units::counted(holders.other_rows as u64, "other site");
    let unclear = format!(
        "{} whose change is within its error",
        units::counted(holders.unclear_rows as u64, "site")
    );
    let unknown = if holders.estimated {
        "(error of the estimates)"
    } else {
        "(blocks that were not recorded)"
    };
    for (name, bytes, shown) in [
        (&others[..], holders.other_row_change_bytes, holders.other_rows > 0),
        (&unclear, holders.unclear_change_bytes, holders.unclear_rows > 0),
        (unknown, rest, rest != 0),
    ] {
        if shown {
            table.row([name, "", "", &units::size_change(bytes)]);
        }
    }
    table.without_empty_columns()
}
