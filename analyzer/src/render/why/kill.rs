//! The last seconds of a process.

use super::{account, resident};
use crate::analysis::outcome::Status;
use crate::diagnose::why::{Cause, Kill, Resident, Why};
use crate::render::text::{Table, indented, line, paragraph, shorten};
use crate::units::{duration, size};

const SIGKILL: i32 = 9;
const LEAST_RISE_BYTES: u64 = 16 << 20;

pub fn text(why: &Why, kill: &Kill) -> String {
    let outcome = &why.outcome;
    let title = match (&outcome.error_type, &outcome.ending) {
        (_, Some(ending)) if kill.lacked_mapping => {
            format!("The process was refused a mapping, and then {ending}")
        }
        (Some(error), _) if outcome.status == Status::Oom && !outcome.oom_killed => {
            format!(
                "The process reported {}; the trace holds no failed allocation",
                shorten(error, 60)
            )
        }
        (_, Some(ending)) => format!("The process {ending}"),
        (_, None) => "The trace holds samples only".to_owned(),
    };
    let when =
        account::when(kill.time_us, outcome.failed_step, outcome.failed_phase_path.as_deref());
    let process = why.process.as_ref().filter(|_| why.process_leads);
    let mut out = match process {
        Some(process) => {
            paragraph("", &format!("{title}. {}", resident::headline(process)))
                + "\n"
                + &resident::next_step(&why.path, process)
        }
        None => line(&title) + "\n",
    };
    out.extend(when.map(|when| paragraph("When      ", &when)));
    if let Some(message) = outcome.error_message.as_ref().filter(|_| outcome.status == Status::Oom)
    {
        out += &paragraph("Error     ", &shorten(message, 270));
    }
    if let Some(bytes) = kill.limit_bytes {
        let limit =
            if kill.limit_is_cgroup { "the cgroup's limit" } else { "the machine's memory" };
        out += &paragraph("Limit     ", &format!("{}, {limit}", size(bytes)));
    }
    out += &paragraph("Cause     ", &explanation(why, kill));
    match process {
        Some(process) => out + "\n" + &resident::evidence(process) + &last_seconds(kill),
        None => out + &last_seconds(kill) + &pool_account(why, kill),
    }
}

fn owner(kill: &Kill) -> &'static str {
    if kill.limit_is_cgroup { "cgroup" } else { "machine" }
}

fn last_seconds(kill: &Kill) -> String {
    let owner = owner(kill);
    let pool = kill.pool.as_deref().unwrap_or("pool");
    let (allocated, reserved, used) =
        (format!(">{pool} allocated"), format!(">{pool} reserved"), format!(">{owner} used"));
    let mut table = Table::new([">Time", &allocated, &reserved, ">RSS", &used]);
    for reading in &kill.readings {
        let sizes = [
            reading.allocated_bytes,
            reading.reserved_bytes,
            reading.rss_bytes,
            reading.used_bytes,
        ];
        let before_us = kill.time_us.zip(reading.time_us).map(|(end, own)| end.saturating_sub(own));
        let time = before_us.map_or_else(String::new, |us| {
            if us == 0 { "end".to_owned() } else { format!("-{}", duration(us)) }
        });
        table
            .row([time].into_iter().chain(sizes.map(|bytes| bytes.map_or_else(String::new, size))));
    }
    if table.is_empty() {
        return String::new();
    }
    format!("\nThe last seconds\n{}", indented(&table.without_empty_columns()))
}

/// The memory as one pool sees it, with that pool's holders.
fn pool_account(why: &Why, kill: &Kill) -> String {
    let (outcome, owner, mut out) = (&why.outcome, owner(kill), String::new());
    let pool = kill.pool.as_deref().unwrap_or("pool");
    let (live, idle) = (format!("live in {pool}"), format!("idle in {pool}, at most"));
    let rest = if kill.pool.is_some() {
        format!("this process, outside {pool}")
    } else {
        "this process".to_owned()
    };
    let others = format!("the rest of the {owner}: other processes, the kernel, cached files");
    // Where memory did not run out, the rest of the machine would only dwarf the process.
    let others_matter = kill.cause != Cause::Unknown || outcome.status == Status::Oom;
    let rows = [
        (kill.live_bytes, live.as_str()),
        (kill.idle_bytes, &idle),
        (kill.outside_pool_bytes, &rest),
        (kill.other_processes_bytes.filter(|_| others_matter), &others),
    ];
    if kill.outside_pool_bytes.is_some() {
        let when = if why.process.is_some() { " at the end" } else { " at the last sample" };
        let total_bytes = rows.iter().filter_map(|row| row.0).fold(0, u64::saturating_add);
        out += &format!("\n{}", account::breakdown(total_bytes, when, &rows));
    }
    if let Some(by) = kill.sites_by {
        let same = kill
            .grew_rows
            .iter()
            .map(|site| (&site.name, site.bytes))
            .eq(kill.holder_rows.iter().map(|site| (&site.name, site.bytes)));
        out += &account::sites(
            "What grew in that time",
            &kill.grew_rows,
            by,
            kill.sites_are_estimated,
            "+",
        );
        if !same {
            out += &account::sites(
                "Largest holders at the end",
                &kill.holder_rows,
                by,
                kill.sites_are_estimated,
                "",
            );
        }
    }
    out
}

/// True if RSS rose by a tenth in the last seconds, up to a kill that gave the process no notice.
fn died_while_growing(why: &Why, kill: &Kill) -> bool {
    let first_bytes = kill.readings.iter().find_map(|reading| reading.rss_bytes);
    let grew = |(process, first_bytes): (&Resident, u64)| {
        let near_bytes = process.rss_bytes.saturating_add(process.rss_bytes / 50);
        process.rss_bytes.saturating_sub(first_bytes) > (first_bytes / 10).max(LEAST_RISE_BYTES)
            && process.peak_rss_bytes.is_none_or(|peak| peak <= near_bytes)
    };
    matches!(why.outcome.signal, None | Some(SIGKILL))
        && why.process.as_ref().zip(first_bytes).is_some_and(grew)
}

pub fn explanation(why: &Why, kill: &Kill) -> String {
    let pool = kill.pool.as_deref().unwrap_or("the pool");
    let bytes = |part: Option<u64>| part.unwrap_or(0);
    let finding = match kill.cause {
        Cause::Exhausted if kill.pool.is_none() && why.process_leads => {
            format!("Exhausted: the process itself held {}.", size(bytes(kill.outside_pool_bytes)))
        }
        Cause::Exhausted if why.process_leads => format!(
            "Exhausted: live blocks came to {}, the largest part of the memory.",
            size(bytes(kill.live_bytes))
        ),
        Cause::Exhausted if kill.pool.is_none() => {
            format!(
                "Exhausted: the process itself held {}. Record with pools to see who holds it.",
                size(bytes(kill.outside_pool_bytes))
            )
        }
        Cause::Exhausted => format!(
            "Exhausted: live blocks in {pool} came to {}, the largest part of the memory.",
            size(bytes(kill.readings.last().and_then(|last| last.allocated_bytes)))
        ),
        Cause::Fragmented => format!(
            "Fragmented: {pool} kept up to {} that was freed and not given back to the system.",
            size(bytes(kill.idle_bytes))
        ),
        Cause::OutsidePool
            if kill.pool.is_none() || kill.other_processes_bytes > kill.outside_pool_bytes =>
        {
            format!(
                "Outside this process: others held {}.",
                size(bytes(kill.other_processes_bytes))
            )
        }
        Cause::OutsidePool if why.process_leads => format!(
            "Outside the pool: {} of the process's memory was not in {pool}.",
            size(bytes(kill.outside_pool_bytes))
        ),
        Cause::OutsidePool => format!(
            "Outside the pool: {} of the process's memory was not in {pool}. Look for mapped files, \
             shared memory, and allocators that call mmap themselves.",
            size(bytes(kill.outside_pool_bytes))
        ),
        Cause::Unknown if kill.outside_pool_bytes.is_none() => {
            return "Unknown: the trace has no sample of the process's memory.".to_owned();
        }
        Cause::Unknown if kill.lacked_mapping => {
            return "Resident memory was far below the limit, so the process most likely ran out of \
                    address space."
                .to_owned();
        }
        Cause::Unknown if why.outcome.status == Status::Oom => {
            return "Unknown: the last sample was far below the limit. Memory filled after it, or \
                    ran out against a limit that the trace does not show."
                .to_owned();
        }
        Cause::Unknown if died_while_growing(why, kill) => {
            return "The limit was not near, but the process was at its largest and still growing. \
                    A scheduler or a watchdog with a lower limit may have killed it for that."
                .to_owned();
        }
        Cause::Unknown if why.outcome.signal == Some(SIGKILL) => {
            return "Nothing shows that memory ran out. If it filled after the last sample, the \
                    kernel's log (dmesg) names the process."
                .to_owned();
        }
        Cause::Unknown => return "Nothing shows that memory ran out.".to_owned(),
    };
    let doubt = " Memory was nearly full, but the trace does not show that this ended the process.";
    finding + if why.outcome.status == Status::Oom { "" } else { doubt }
}
