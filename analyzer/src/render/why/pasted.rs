//! What a pasted report shows, what it cannot show, and how to record the rest.

use super::account::breakdown;
use crate::analysis::state::sum;
use crate::diagnose::why::Cause;
use crate::diagnose::why::pasted::{Culprit, Explained, Failure, Killed, Setting, Summary};
use crate::render::text::{Table, indented, line, paragraph};
use crate::units::{count, counted, percent, size};

/// Of several failures or kills, this many of the last are listed.
const MOST_ROWS: usize = 8;
const RECORD: &str = "poolscope record --report -- ";

pub fn text(why: &Explained) -> String {
    let mut sections = Vec::from_iter(why.featured_kill.map(|index| kill(&why.kills[index])));
    sections.extend(why.featured.map(|index| failure(&why.ooms[index])));
    let has_advice = !sections.is_empty();
    let last = why.summaries.len().saturating_sub(1);
    let summaries = why.summaries.iter().enumerate();
    sections.extend(summaries.map(|(index, own)| summary(own, !has_advice && index == last)));
    sections.extend((why.ooms.len() > 1).then(|| failures(&why.ooms)));
    sections.extend((why.kills.len() > 1).then(|| kills(&why.kills)));
    sections.join("\n")
}

/// A paragraph, and below it a line to paste.
fn step(lead: &str, text: &str, command: &str) -> String {
    paragraph(&format!("{lead:<10}"), text) + "          " + &line(command)
}

fn try_setting(setting: &Setting) -> String {
    step(
        "Try",
        "This setting usually helps. It could not be tested, because the text lists no allocations:",
        &setting.line,
    )
}

fn record_pytorch(lacking: &str) -> String {
    let text = format!(
        "{lacking} Record the job to see that, and to have fixes tested. A snapshot from \
         torch.cuda.memory._dump_snapshot() will do too."
    );
    step("Next", &text, &format!("{RECORD}python train.py"))
}

/// Says so if other processes held more of the GPU than any setting could win back.
fn crowding(own: &Failure) -> Option<String> {
    let device = own.verdict.device_bytes?;
    // The message does not list the processes of other containers.
    let known = [own.device_free_bytes, own.reserved_bytes, own.own_outside_bytes];
    let rest = known.into_iter().try_fold(device, |rest, bytes| rest.checked_sub(bytes?));
    let others = own.other_processes_bytes.max(rest)?;
    (others > own.idle_bytes()?.max(device / 10))
        .then(|| format!("Other processes held {} of the GPU's {}. ", size(others), size(device)))
}

fn conclusion(own: &Failure) -> String {
    let (verdict, request) = (&own.verdict, size(own.request_bytes));
    let rank = own.rank.map(|rank| format!(" of rank {rank}")).unwrap_or_default();
    let lead = format!("A request for {request} failed on {}{rank}", own.pool);
    let (live, demand) = (size(own.allocated_bytes.unwrap_or(0)), size(verdict.demand_bytes));
    let room = verdict.capacity_bytes.unwrap_or(0);
    let doubt = if verdict.cause_is_certain {
        ""
    } else {
        " The message rounds its figures, and this is within their error."
    };
    match verdict.cause {
        Cause::Fragmented => format!(
            "{}{lead}, because the pool was fragmented. The {live} in use and the request come to \
             {demand}, and there was room for {}. But {} lay idle in pieces that were each too \
             small for it.{doubt}",
            crowding(own).unwrap_or_default(),
            size(room),
            size(own.idle_bytes().unwrap_or(0)),
        ),
        Cause::Exhausted if own.allocated_bytes.is_none() => {
            format!("{lead}, because it is larger than the whole device, which has {}.", size(room))
        }
        Cause::Exhausted => format!(
            "{lead}, because the memory was exhausted. The {live} in use and the request come to \
             {demand}, and {} {}.{doubt}",
            if verdict.capped {
                "the job's memory fraction allows only"
            } else {
                "there was room for only"
            },
            size(room)
        ),
        Cause::OutsidePool => format!(
            "{lead}, because of memory outside PyTorch's pool. The {live} in use and the request \
             come to {demand}, which the device's {} could hold. But only {} was left to the pool.{doubt}",
            size(verdict.device_bytes.unwrap_or(0)),
            size(room)
        ),
        Cause::Unknown if own.is_on_host => format!(
            "{lead}. The system refused it, and the message does not say how much was in use."
        ),
        Cause::Unknown if verdict.capacity_bytes.is_some() => format!(
            "{lead}, although the message shows room for it. Another process may have just given \
             memory back, or the driver has a limit of its own."
        ),
        Cause::Unknown => format!(
            "{lead}. The cause is unknown, because the text lacks the figures that follow the \
             request in most versions of the message."
        ),
    }
}

fn failure(own: &Failure) -> String {
    let verdict = &own.verdict;
    let mut out = paragraph("", &conclusion(own)) + "\n";
    out.extend(own.unproven_fix.as_ref().map(try_setting));
    let room = verdict.capacity_bytes.unwrap_or(0);
    let must_free = size(verdict.must_free_bytes.unwrap_or(0));
    let advice = match verdict.cause {
        Cause::Fragmented if crowding(own).is_some() => {
            "Stop the other processes on this GPU, which `nvidia-smi` lists, or use another GPU. \
             That gives far more room than a setting can."
                .to_owned()
        }
        Cause::Fragmented if room - verdict.demand_bytes.min(room) < room / 20 => format!(
            "Even so, only {} would be left. The job may fail a little later, so a smaller batch is safer.",
            size(room.saturating_sub(verdict.demand_bytes))
        ),
        Cause::Exhausted if verdict.capped => format!(
            "Raise the fraction given to set_per_process_memory_fraction, or use at least {must_free} less."
        ),
        Cause::Exhausted if own.request_bytes > room => {
            "This one request can never fit. Check the shape of the tensor that the traceback names.".to_owned()
        }
        Cause::Exhausted => format!(
            "No allocator setting can help. The job must use at least {must_free} less. Try a smaller \
             batch, activation checkpointing or a lower precision."
        ),
        Cause::OutsidePool if own.other_processes_bytes > own.own_outside_bytes => format!(
            "Stop the other processes on this GPU, which `nvidia-smi` lists, or use another GPU. At least {must_free} must go."
        ),
        Cause::OutsidePool => format!(
            "Look with `nvidia-smi` for other processes on this GPU, and in this one for libraries \
             such as NCCL that take memory themselves. At least {must_free} must go."
        ),
        _ => String::new(),
    };
    out.extend((!advice.is_empty()).then(|| paragraph("Advice    ", &advice)));
    out += &record_pytorch(
        "The message does not say which tensors held the memory, or whether they were growing.",
    );

    let figures = verdict.device_bytes.zip(own.allocated_bytes).zip(own.device_free_bytes);
    if let Some(((device_bytes, live_bytes), free_bytes)) = figures {
        let mut rows = vec![
            (Some(live_bytes), "live"),
            (own.idle_bytes(), "idle in the pool"),
            (own.own_outside_bytes, "this process, outside the pool"),
            (own.other_processes_bytes, "other processes"),
            (Some(free_bytes), "free"),
        ];
        let named_bytes = sum(rows.iter().filter_map(|row| row.0));
        let rest = if own.idle_bytes().is_some() {
            "outside the pool, with no owner named"
        } else {
            "not named"
        };
        rows.insert(4, (device_bytes.checked_sub(named_bytes), rest));
        out +=
            &format!("\n{}", breakdown(device_bytes, ", by the message's rounded figures", &rows));
    }
    out
}

fn summary(own: &Summary, gives_next_step: bool) -> String {
    let mut text =
        format!("At one moment, {} had {} allocated", own.pool, size(own.allocated_bytes));
    text.extend(own.reserved_bytes.map(|bytes| format!(" and {} reserved", size(bytes))));
    text.extend(
        own.peak_allocated_bytes
            .map(|bytes| format!(". Its peak until then was {} allocated", size(bytes))),
    );
    text += &match (own.ooms, own.retries) {
        (Some(ooms @ 1..), _) => format!(". {} had failed.", counted(ooms, "allocation")),
        (Some(_), Some(retries @ 1..)) => format!(
            ". No allocation had failed, but the device was full {}, and the allocator had to empty its cache.",
            counted(retries, "time")
        ),
        (Some(_), _) => ". No allocation had failed.".to_owned(),
        (None, _) => ".".to_owned(),
    };
    let mut out = paragraph("", &text) + "\n";
    if let Some((setting, bytes)) = own.unproven_fix.as_ref().zip(own.peak_pinned_bytes) {
        let text =
            format!("Up to {} lay idle in segments that also held live blocks.", size(bytes));
        out += &(paragraph("Pinned    ", &text) + &try_setting(setting));
    }
    if gives_next_step {
        out += &record_pytorch(
            "A summary does not say which tensors hold the memory, or what failed.",
        );
    }
    if let Some(reserved_bytes) = own.reserved_bytes {
        let idle_bytes =
            reserved_bytes.saturating_sub(sum([own.allocated_bytes, own.pending_bytes]));
        let pinned_bytes = own.pinned_bytes.map(|bytes| bytes.min(idle_bytes));
        let rest = if pinned_bytes.is_some() {
            "idle in wholly free segments"
        } else {
            "idle in the pool"
        };
        let rows = [
            (Some(own.allocated_bytes), "live"),
            (Some(own.pending_bytes), "pending: freed, and still in use on another stream"),
            (pinned_bytes, "idle in segments that also hold live blocks"),
            (Some(idle_bytes - pinned_bytes.unwrap_or(0)), rest),
        ];
        out = format!("{}\n\n{}", out.trim_end(), breakdown(reserved_bytes, "", &rows));
    }
    out
}

fn kill(own: &Killed) -> String {
    let limit = own.limit_bytes.map(size);
    let mut text = format!("The kernel killed {} (pid {}), because ", own.name, own.pid);
    text += &match (own.limit_is_cgroup, &limit) {
        (Some(true), Some(limit)) => format!("its cgroup reached its limit of {limit}."),
        (Some(true), None) => "its cgroup reached its limit.".to_owned(),
        (Some(false), Some(limit)) => format!("the machine's {limit} of memory ran out."),
        (Some(false), None) => "the machine's memory ran out.".to_owned(),
        (None, _) => "memory ran out.".to_owned(),
    };
    text.extend(own.rss_bytes.map(|bytes| format!(" The process held {}.", size(bytes))));
    let amount = |bytes: Option<u64>| size(bytes.unwrap_or(0));
    let (finding, advice) = match own.culprit {
        Culprit::Victim => ("It was the largest user of that memory.".to_owned(), ""),
        Culprit::OtherProcesses => (
            format!("But the other processes held more: {} in all.", size(own.other_bytes)),
            "The victim may not be at fault. Run fewer processes at once, or look at the largest ones below.",
        ),
        Culprit::SharedMemory => (
            format!(
                "Most of the memory, {}, was shared memory or files in tmpfs.",
                amount(own.all_shared_bytes.max(own.shared_bytes))
            ),
            "Look in /dev/shm, and in any volume that is kept in memory. Such files stay after their process has ended.",
        ),
        Culprit::Kernel => (
            format!("Most of the memory, {}, was the kernel's own.", amount(own.kernel_bytes)),
            "Look with `slabtop` for what the kernel holds, such as sockets or open files.",
        ),
        Culprit::Unknown if limit.is_some() && own.rss_bytes.is_some() => (
            "That is less than half of the memory, and the text does not show what held the rest."
                .to_owned(),
            "",
        ),
        Culprit::Unknown => (
            String::new(),
            "The limit and the other processes are in the lines above this one. Give them too, from `invoked oom-killer` on.",
        ),
    };
    let mut out = paragraph("", &format!("{text} {finding}")) + "\n";
    out.extend((!advice.is_empty()).then(|| paragraph("Advice    ", advice)));
    out += &step(
        "Next",
        "The report does not say which code held the memory, or whether it leaked. Record the \
         program to see that. The recording survives a kill.",
        &format!("{RECORD}COMMAND"),
    );
    out.extend(own.cgroup.iter().map(|path| format!("Cgroup    {}", line(path))));
    if own.also_killed > 0 {
        let text =
            format!("The cgroup dies as one, so {} more went with it.", count(own.also_killed));
        out += &paragraph("Also      ", &text);
    }
    if let Some(rss_bytes) = own.rss_bytes {
        let rows = [
            (own.anon_bytes, "anonymous: heaps, stacks and what runtimes map"),
            (own.file_bytes, "code and mapped files"),
            (own.shared_bytes, "shared memory"),
        ];
        out += &format!("\n{}", breakdown(rss_bytes, "", &rows));
    }
    if !own.others.is_empty() {
        let mut table = Table::new([">RSS", ">Of the limit", ">Pid", "Process"]);
        for task in &own.others {
            let share =
                own.limit_bytes.map(|limit| percent(task.rss_bytes as f64 / limit.max(1) as f64));
            table.row([
                size(task.rss_bytes),
                share.unwrap_or_default(),
                task.pid.to_string(),
                task.name.clone(),
            ]);
        }
        let which = if own.others.len() < own.other_processes {
            format!("The largest of {} other processes", count(own.other_processes as u64))
        } else {
            "The other processes".to_owned()
        };
        out += &format!("\n{which}\n{}", indented(&table.without_empty_columns()));
    }
    out
}

/// The last of `rows`, numbered, below a line that counts them.
fn list<const N: usize>(noun: &str, names: [&str; N], rows: Vec<[String; N]>) -> String {
    let (all, mut table) = (rows.len(), Table::new([">No."].into_iter().chain(names)));
    for (index, row) in rows.into_iter().enumerate().skip(all.saturating_sub(MOST_ROWS)) {
        table.row([count(index as u64 + 1)].into_iter().chain(row));
    }
    let which = if all > MOST_ROWS { format!("The last {MOST_ROWS} of") } else { "All".to_owned() };
    let (all, table) = (counted(all as u64, noun), indented(&table.without_empty_columns()));
    format!("{which} {all} (--failure N explains one)\n{table}")
}

fn failures(all: &[Failure]) -> String {
    let row = |own: &Failure| {
        let rank = own.rank.map(|rank| rank.to_string()).unwrap_or_default();
        [
            count(own.line),
            rank,
            own.pool.clone(),
            size(own.request_bytes),
            own.verdict.cause.name().to_owned(),
        ]
    };
    list("failure", [">Line", ">Rank", "Pool", ">Request", "Cause"], all.iter().map(row).collect())
}

fn kills(all: &[Killed]) -> String {
    let row = |own: &Killed| {
        let [rss, limit] =
            [own.rss_bytes, own.limit_bytes].map(|bytes| bytes.map(size).unwrap_or_default());
        [count(own.line), own.pid.to_string(), own.name.clone(), rss, limit]
    };
    list("kill", [">Line", ">Pid", "Process", ">RSS", ">Limit"], all.iter().map(row).collect())
}
