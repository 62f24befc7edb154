//! A [`Why`] as one screen of text: the answer first, then the evidence.

mod account;
pub(super) mod failure;
pub(super) mod idle;
pub(super) mod kill;
mod outside;
pub mod pasted;
pub(super) mod resident;

use super::text::{Table, file_name, indented, paragraph, shorten};
use crate::analysis::casualty::Casualty;
use crate::analysis::outcome::Status;
use crate::diagnose::why::{Account, Resident, Why};
use crate::units::{count, counted, duration, percent, size};

/// Of other failures and other processes, this many are listed.
const MOST_ROWS: usize = 6;

pub fn text(why: &Why) -> String {
    let featured = why.featured.and_then(|index| why.ooms.get(index));
    let mut sections = Vec::new();
    let kill = why.kill.as_ref().map(|kill| kill::text(why, kill));
    let leader = why.process.as_ref().filter(|_| why.process_leads && why.kill.is_none());
    if let Some(resident) = leader {
        sections.push(process_text(why, resident));
        sections.extend(featured.map(|oom| failure::text(why, oom)));
    } else if why.outcome.oom_killed || featured.is_none() {
        // What ended the process comes before a failure that it survived.
        sections.extend(kill);
        sections.extend(why.peak.as_ref().map(|peak| peak_text(why, peak)));
        let beside = why.process.as_ref().filter(|_| why.kill.is_none());
        sections.extend(beside.map(|own| resident::breakdown(own, " at the peak of RSS")));
        sections
            .extend(beside.and_then(|own| Some(idle::text(&why.path, own.idle.as_ref()?, false))));
        sections.extend(featured.map(|oom| failure::text(why, oom)));
    } else {
        sections.extend(featured.map(|oom| failure::text(why, oom)));
        sections.extend(kill);
    }
    let usage = why.roles.as_ref().filter(|_| featured.is_none() || why.outcome.oom_killed);
    sections.extend(usage.map(|usage| super::roles::section(usage, true)));
    sections.extend((why.ooms.len() > 1).then(|| failures(why)));
    let casualties = Vec::from_iter(why.failed_processes.iter().filter(|own| !own.is_bystander));
    sections.extend((casualties.len() > 1).then(|| processes(&casualties)));
    sections.join("\n")
}

fn process_text(why: &Why, process: &Resident) -> String {
    let mut out = paragraph("", &resident::headline(process)) + "\n";
    out += &resident::next_step(&why.path, process);
    out.extend(account::when(process.time_us, None, None).map(|at| paragraph("When      ", &at)));
    out.extend(ending(why));
    out += &format!("\n{}", resident::evidence(process));
    if let Some(Account { pool, allocated_bytes, .. }) = &why.peak {
        let verdict = if why.failures == 0 { "No allocation failed. " } else { "" };
        let peak = size(*allocated_bytes);
        let text = format!("{verdict}At most {peak} was allocated in {pool}: see `--pool {pool}`.");
        out += &paragraph("Pool      ", &text);
    }
    out
}

/// How a process ended that failed for another reason than memory.
fn ending(why: &Why) -> Option<String> {
    let error = why.outcome.error_type.as_ref().map(|name| format!("reported {name}"));
    let how = error.or(why.outcome.ending.clone()).unwrap_or_default();
    let text = format!("The process {how}, with no sign that memory ran out.");
    (why.outcome.status == Status::Failed).then(|| paragraph("Ending    ", &text))
}

fn peak_text(why: &Why, peak: &Account) -> String {
    let verdict = if why.failures > 0 {
        "The failed request is no longer in the trace"
    } else {
        "No allocation failed"
    };
    let mut out =
        paragraph("", &format!("{verdict}. This is {} at {}.", peak.pool, peak.moment)) + "\n";
    if let Some(site) = &peak.site {
        out += &paragraph("Reached   ", &format!("by {site}"));
    }
    if let Some(when) = account::when(peak.time_us, peak.step, peak.phase_path.as_deref()) {
        out += &paragraph("When      ", &when);
    }
    out.extend(ending(why));
    // The rest of a large device would dwarf the pool's own parts.
    let mut pool = peak.clone();
    pool.parts.total_bytes -= std::mem::take(&mut pool.parts.outside_or_free_bytes);
    if pool != *peak {
        let (held, whole) = (pool.parts.total_bytes, peak.parts.total_bytes);
        out += &paragraph(
            "Capacity  ",
            &format!(
                "{}, of which the pool held {}",
                size(whole),
                percent(held as f64 / whole as f64)
            ),
        );
    }
    out.trim_end().to_owned() + "\n\n" + &account::text(&pool, false)
}

fn failures(why: &Why) -> String {
    let mut table =
        Table::new([">No.", ">Event", "Pool", ">Request", "Cause", "Best fix", "Call site"]);
    let several_pools = why.ooms.iter().any(|oom| oom.account.pool != why.ooms[0].account.pool);
    let shown = &why.ooms[why.ooms.len().saturating_sub(MOST_ROWS)..];
    for oom in shown {
        let fix = oom.remedy.fixes.first();
        table.row([
            count(oom.number),
            oom.account.seq.map_or_else(String::new, count),
            if several_pools { oom.account.pool.clone() } else { String::new() },
            oom.library_error.map_or_else(|| size(oom.request_bytes), |own| own.library.to_owned()),
            oom.verdict.cause.name().to_owned(),
            fix.map_or("none", |fix| &fix.conf).to_owned(),
            oom.account
                .site
                .as_deref()
                .map_or_else(String::new, |site| shorten(site, 36).into_owned()),
        ]);
    }
    let all = counted(why.failures, "failure");
    let which = if shown.len() as u64 == why.failures {
        format!("All {all}")
    } else {
        format!("The last {} of {all}", shown.len())
    };
    format!("{which} (--failure N explains one)\n{}", indented(&table.without_empty_columns()))
}

fn processes(casualties: &[&Casualty]) -> String {
    let mut table = Table::new([">When", "Process", "Status", "How"]);
    for casualty in casualties.iter().take(MOST_ROWS) {
        let later_us = casualty
            .unix_us
            .zip(casualties[0].unix_us)
            .map(|(own, first)| own.saturating_sub(first));
        let name = file_name(&casualty.path);
        table.row([
            later_us.map_or("unknown".to_owned(), |us| {
                if us == 0 { "first".to_owned() } else { format!("+{}", duration(us)) }
            }),
            casualty.rank.map_or(name.clone(), |rank| format!("{name} (rank {rank})")),
            casualty.status.name().to_owned(),
            casualty.error_type.clone().or(casualty.ending.clone()).unwrap_or_default(),
        ]);
    }
    let more = if casualties.len() > MOST_ROWS {
        format!("; the first {MOST_ROWS}")
    } else {
        String::new()
    };
    format!("{} processes failed{more}\n{}", count(casualties.len() as u64), indented(&table))
}
