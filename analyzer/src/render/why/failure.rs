//! One failed allocation: the request, its cause and what to do.

use super::{account, outside};
use crate::analysis::outcome::Status;
use crate::diagnose::role_advice::Advice;
use crate::diagnose::why::{Cause, Oom, Parts, Verdict, Why};
use crate::render::replay::{mebibytes, trust};
use crate::render::roles;
use crate::render::text::{line, paragraph, shorten, terminal};
use crate::replay::{Remedy, Trust};
use crate::units::{count, size};

const MOST_FIXES: usize = 3;
pub const UNCAP: &str =
    "Raise the cap that torch.cuda.set_per_process_memory_fraction() sets, or remove it.";
const MORE: &str = "          ";

pub fn text(why: &Why, oom: &Oom) -> String {
    let (account, verdict) = (&oom.account, &oom.verdict);
    let mut title = format!("Out of memory in {}: {}", account.pool, cause(verdict));
    if why.failures > 1 {
        title += &format!(" (failure {} of {})", count(oom.number), count(why.failures));
    }
    let mut request = match (oom.library_error, &why.outcome.error_message) {
        (Some(error), Some(message)) => {
            let words = shorten(message.lines().next().unwrap_or_default(), 170);
            format!("by {}: {words}", error.library)
        }
        _ => size(oom.request_bytes),
    };
    request.extend(account.site.iter().map(|site| format!(" by {site}")));
    request.extend(
        oom.stream.filter(|&stream| stream != 0).map(|stream| format!(", on stream {stream:#x}")),
    );
    request.extend(oom.private_pool.iter().map(|pool| format!(", in private pool {pool}")));
    let event = account.seq.map(|seq| format!("event {}", count(seq)));
    let when = account::when(account.time_us, account.step, account.phase_path.as_deref());
    let mut when = event.into_iter().chain(when).collect::<Vec<_>>().join(", ");
    when.extend(aftermath(why).map(|what| format!("; {what}")));

    let mut out = line(&title) + "\n";
    out += &paragraph("Request   ", &request);
    out += &paragraph("When      ", &when);
    out += &paragraph("Cause     ", &explanation(oom));
    // Advice on the tensors is the fix where no setting is.
    let usage = why.roles.as_ref().filter(|_| !why.outcome.oom_killed);
    // A setting only puts off the failure of a job that keeps more with every batch.
    let is_piling = usage.is_some_and(|own| own.split.piled_bytes > account.allocated_bytes / 2);
    let needs_advice = oom.remedy.fixes.is_empty() || is_piling;
    let advice = usage.filter(|_| needs_advice).map_or(&[][..], |usage| &usage.advice);
    let (first, advice) = advice.split_at(usize::from(is_piling).min(advice.len()));
    out.extend(first.iter().map(|own| paragraph("Leak      ", &own.text)));
    out += &fixes(oom, advice);
    if oom.library_error.is_none() || account.parts.total_bytes > 0 {
        out += &format!("\n{}", account::text(account, oom.private_pool.is_some()));
    }
    out.extend(usage.map(|usage| format!("\n{}", roles::section(usage, !needs_advice))));
    out.extend(oom.fidelity.iter().map(|fidelity| format!("\n{}", trust(fidelity))));
    out
}

/// What became of a program that did not end by running out of memory.
pub fn aftermath(why: &Why) -> Option<String> {
    match (why.outcome.status, &why.outcome.error_type) {
        (Status::Ok, _) => Some("the program went on, and ended well".to_owned()),
        (Status::Failed, Some(error)) => {
            Some(format!("the program later failed with {error}, which may be unrelated"))
        }
        (Status::Failed, None) => {
            let ending = why.outcome.ending.as_ref()?;
            Some(format!("the program went on, and later {ending}, which may be unrelated"))
        }
        _ => None,
    }
}

pub fn cause(verdict: &Verdict) -> String {
    let cause = match verdict.cause {
        Cause::Exhausted => "exhausted",
        Cause::Fragmented => "fragmented",
        Cause::OutsidePool => "crowded out by memory outside the pool",
        Cause::Unknown => return "of unknown cause".to_owned(),
    };
    format!("{}{cause}", if verdict.cause_is_certain { "" } else { "probably " })
}

pub fn explanation(oom: &Oom) -> String {
    if let Some(error) = oom.library_error {
        return outside::explanation(oom, error);
    }
    let (Verdict { cause, demand_bytes, .. }, parts) = (&oom.verdict, &oom.account.parts);
    let demand = format!("Live memory and the request come to {}", mebibytes(*demand_bytes));
    if let Some(limit) = &oom.verdict.limit {
        return under_limit(oom, limit, &demand);
    }
    let Some(room) = room(&oom.verdict) else {
        return format!(
            "{demand}, and the trace shows no capacity that this exceeds. Look for a limit that it \
             does not hold, such as a `ulimit` or vm.overcommit_memory, or give --capacity."
        );
    };
    match cause {
        Cause::Exhausted
            if oom.verdict.capacity_at_most_bytes.is_some_and(|most| oom.request_bytes > most) =>
        {
            format!("The request alone is larger than {room}. Check the shape that it comes from.")
        }
        Cause::Exhausted => match (parts.rounding_bytes, oom.verdict.must_free_bytes) {
            (Some(rounding), Some(over)) if rounding >= over => {
                format!("{demand}, more than {room}. But {} of it is rounding.", size(rounding))
            }
            _ => format!("{demand}, more than {room}."),
        },
        Cause::Fragmented => {
            let outside = parts.outside_pool_bytes.zip(oom.verdict.device_bytes);
            let crowding =
                outside.filter(|(outside, device)| *outside > parts.idle_bytes().max(device / 4));
            let crowding = crowding.map(|(outside, device)| {
                format!(
                    " Far more was outside the pool: {} of the device's {}. `nvidia-smi` shows who has that.",
                    size(outside),
                    size(device)
                )
            });
            format!("{demand}, within {room}. {}{}", idle_story(oom), crowding.unwrap_or_default())
        }
        Cause::OutsidePool => {
            let taken = match (oom.verdict.device_bytes, parts.outside_pool_bytes) {
                (Some(device), Some(outside)) => format!(
                    "The device has {}, of which {} was outside the pool",
                    mebibytes(device),
                    mebibytes(outside)
                ),
                (Some(device), None) => format!(
                    "The device has {}, so the rest was outside the pool",
                    mebibytes(device)
                ),
                (None, _) => {
                    "Earlier the pool had room for that, so memory outside it has grown".to_owned()
                }
            };
            format!(
                "{demand}, more than {room}. {taken}: other processes, the CUDA context, or \
                 libraries such as NCCL."
            )
        }
        Cause::Unknown => format!(
            "{demand}, and the pool had {} idle. The trace does not say whether that is within {room}.",
            size(parts.idle_bytes())
        ),
    }
}

fn under_limit(oom: &Oom, limit: &str, demand: &str) -> String {
    let (parts, known) = (&oom.account.parts, |bytes: Option<u64>| size(bytes.unwrap_or(0)));
    let most = match oom.verdict.cause {
        Cause::Fragmented => {
            format!("Most of it lay idle in the pool: {}.", size(parts.idle_bytes()))
        }
        Cause::OutsidePool => format!(
            "Most of it was outside the pool: {} of libraries, stacks, mappings and other pools.",
            known(parts.outside_pool_bytes)
        ),
        _ => match parts.outside_pool_bytes {
            Some(outside) => format!("{demand}, and {} was outside the pool.", size(outside)),
            None => format!("{demand}."),
        },
    };
    let (whole, free) = (known(oom.verdict.device_bytes), known(parts.free_bytes));
    format!("`{limit}` allows the process {whole}, of which {free} was left. {most}")
}

/// The capacity, as a noun phrase.
fn room(verdict: &Verdict) -> Option<String> {
    let (least, most) =
        (mebibytes(verdict.capacity_bytes?), mebibytes(verdict.capacity_at_most_bytes?));
    Some(match (least == most, verdict.capped) {
        (true, false) => format!("the {least} available"),
        (true, true) => format!("the {least} that the memory fraction allows"),
        (false, false) => format!("the capacity (at least {least}, and below {most})"),
        (false, true) => format!("the memory fraction's cap (at least {least}, and below {most})"),
    })
}

/// Which kind of idle memory is the largest, and the advice that goes with it.
enum Waste {
    Pinned,
    /// In segments that hold no live block.
    Cached,
    OtherStreams,
    OtherPools,
    Pending,
    /// The request needs a larger segment or page than there is room for.
    Granularity,
    Unlocated,
}

impl Waste {
    fn of(oom: &Oom) -> (u64, Waste) {
        let parts: &Parts = &oom.account.parts;
        if let Some(free_bytes) = parts.free_bytes.filter(|&bytes| bytes >= oom.request_bytes) {
            return (free_bytes, Waste::Granularity);
        }
        let kinds = [
            (parts.idle_other_streams_bytes.unwrap_or(0), Waste::OtherStreams),
            (parts.idle_other_pools_bytes.unwrap_or(0), Waste::OtherPools),
            (parts.pending_bytes, Waste::Pending),
            (parts.idle_unlocated_bytes, Waste::Unlocated),
            (parts.idle_cached_bytes.unwrap_or(0), Waste::Cached),
            (parts.idle_pinned_bytes.unwrap_or(0), Waste::Pinned),
        ];
        kinds.into_iter().max_by_key(|kind| kind.0).unwrap_or((0, Waste::Unlocated))
    }
}

fn idle_story(oom: &Oom) -> String {
    let (bytes, waste) = Waste::of(oom);
    let (idle, usable) = (size(bytes), oom.account.largest_usable_free_bytes);
    match (waste, usable) {
        (_, Some(usable))
            if usable >= oom.request_bytes
                && oom.request_bytes > 1 << 20
                && oom.recorded_conf.is_some() =>
        {
            let conf = oom.recorded_conf.as_deref().unwrap_or_default();
            let reason = if conf.contains("max_split_size_mb") {
                "max_split_size_mb forbids splitting it"
            } else if usable <= 2 << 20 {
                "it is set aside for small requests"
            } else {
                "it came free only when the allocator waited for other streams, after which it \
                 does not look again"
            };
            format!("A free block of {} was large enough, but {reason}.", size(usable))
        }
        (Waste::Pinned, Some(usable)) => {
            format!(
                "But {idle} lay idle between live blocks, in pieces of at most {}.",
                size(usable)
            )
        }
        (Waste::Cached, _) => {
            format!(
                "But {idle} lay in wholly free segments, which the allocator did not give back."
            )
        }
        (Waste::OtherStreams, _) => {
            format!("But {idle} lay idle on other streams, which alone can use it.")
        }
        (Waste::OtherPools, _) if oom.private_pool.is_some() => {
            format!("But {idle} lay idle outside the private pool, which cannot use or release it.")
        }
        (Waste::OtherPools, _) => {
            format!("But {idle} lay idle in private pools, which keep it for themselves.")
        }
        (Waste::Pending, _) => {
            format!("But {idle} had been freed and was still waiting for other streams.")
        }
        (Waste::Granularity, _) => {
            format!("But the pool grows in steps larger than the {idle} that was free.")
        }
        _ => format!("But {idle} lay idle in the pool, and none of it served the request."),
    }
}

fn fixes(oom: &Oom, advice: &[Advice]) -> String {
    let Remedy { fixes, unproven_fix, .. } = &oom.remedy;
    // A line to paste is never wrapped.
    let paste = |line: &str, remark: Option<String>| {
        format!(
            "{MORE}{}{}\n",
            terminal(line),
            remark.map_or_else(String::new, |remark| format!("  # {remark}"))
        )
    };
    let say = |text: &str| paragraph(MORE, text);
    let mut out = String::new();
    for fix in fixes.iter().take(MOST_FIXES) {
        let spare = |bytes| if bytes == 0 { "nothing".to_owned() } else { size(bytes) };
        out +=
            &paste(&fix.line, fix.headroom_bytes.map(|bytes| format!("{} to spare", spare(bytes))));
    }
    let remark = || Some("unproven, but worth a try".to_owned());
    let unproven = unproven_fix.iter().map(|fix| paste(&fix.line, remark()));
    let uncaps = oom.remedy.fits_without_cap == Some(true);
    out.extend(uncaps.then(|| say(UNCAP)));
    if uncaps || !fixes.is_empty() {
        out += &say(&promise(oom));
        out.extend(unproven);
    } else {
        out += &say(&no_fix(oom));
        out.extend(unproven);
        out.extend(other_ways(oom).map(|way| say(&way)));
    }
    out.extend(advice.iter().map(|own| paragraph(&format!("{MORE}- "), &own.text)));
    out.replacen(MORE, "Fix       ", 1)
}

/// What can be said for a fix.
pub fn promise(oom: &Oom) -> String {
    let replay = if is_rough(oom) { "a replay that is only a rough guide" } else { "replay" };
    format!("That gets past this request in {replay}; the trace cannot show that the rest fits.")
}

/// Why no setting is offered.
pub fn no_fix(oom: &Oom) -> String {
    if oom.library_error.is_some() {
        return outside::fix(oom);
    }
    if let Some(limit) = &oom.verdict.limit {
        return format!("Raise `{limit}`, or hold less.");
    }
    if let Some(reason) = &oom.not_replayed {
        return format!("No settings were tried: {reason}.");
    }
    let is_decisive = oom.remedy.replay_is_decisive && !is_rough(oom);
    let is_settled = is_decisive || oom.verdict.cause != Cause::Fragmented;
    let doubt = if is_settled && oom.remedy.unproven_fix.is_none() {
        let tried = oom.remedy.settings_tried;
        return format!("No allocator setting gets past this request ({tried} were replayed).");
    } else if is_decisive {
        "The trace gives the capacity only as a range."
    } else if oom.begins_mid_run {
        "The trace does not hold how the memory came to lie as it did: record a snapshot's history \
         from the start of the job."
    } else {
        "The replay does not follow the run closely enough."
    };
    format!("No setting is shown to help. {doubt}")
}

fn is_rough(oom: &Oom) -> bool {
    oom.fidelity.as_ref().is_some_and(|fidelity| fidelity.trust == Trust::Low)
}

/// How much must go where no setting helps, and what else to try.
pub fn other_ways(oom: &Oom) -> impl Iterator<Item = String> {
    shortfall(oom).into_iter().chain(advice(oom).map(str::to_owned))
}

fn shortfall(oom: &Oom) -> Option<String> {
    let least =
        oom.verdict.must_free_bytes.map(|bytes| format!("At least {} must go", size(bytes)));
    let Some(found) = &oom.remedy.shortfall else {
        let beyond =
            oom.account.parts.free_bytes.map(|free| oom.request_bytes.saturating_sub(free));
        let beyond = beyond.filter(|&bytes| bytes > 0).map(|bytes| {
            format!("The request is {} more than the pool could still take", size(bytes))
        });
        return least.or(beyond).map(|text| text + ".");
    };
    let mut replayed = format!("the replay gets past it with {} more room", size(found.bytes));
    if Some(&found.conf) != oom.recorded_conf.as_ref() {
        replayed += &format!(" under the settings `{}`", found.conf);
        replayed.extend(
            found.as_recorded_bytes.map(|bytes| {
                format!(". Under the job's own settings it needs {} more", size(bytes))
            }),
        );
    }
    Some(match least {
        Some(least) => format!("{least}. Allow for fragmentation too: {replayed}."),
        None => format!("About {} must go: {replayed}.", size(found.bytes)),
    })
}

fn advice(oom: &Oom) -> Option<&'static str> {
    Some(match (oom.verdict.cause, Waste::of(oom).1) {
        (Cause::OutsidePool, _) if oom.verdict.limit.as_deref() == Some("ulimit -v") => {
            "Addresses count even where unused: each thread sets aside a stack, and in glibc 64 MiB \
             for a heap (see MALLOC_ARENA_MAX)."
        }
        _ if oom.verdict.limit.is_some() || oom.library_error.is_some() => return None,
        (Cause::OutsidePool, _) => {
            "See what else uses the device (nvidia-smi), or hold less in the pool."
        }
        (Cause::Fragmented, Waste::OtherStreams) => {
            "Allocate on fewer streams, or free what pins their segments."
        }
        (Cause::Fragmented, Waste::OtherPools) if oom.private_pool.is_some() => {
            "Call torch.cuda.empty_cache() before the private pool is used."
        }
        (Cause::Fragmented, Waste::OtherPools) => {
            "Let graphs share one pool, or delete those that are no longer needed."
        }
        (Cause::Fragmented, _)
            if oom.account.largest_usable_free_bytes >= Some(oom.request_bytes) =>
        {
            "The same request may succeed if it is tried again."
        }
        (Cause::Fragmented, Waste::Pinned) if !oom.account.pins.is_empty() => {
            "Allocate the long-lived blocks that pin idle memory earlier, or free them sooner."
        }
        (Cause::Fragmented, Waste::Pinned) => {
            "Requests of fewer distinct sizes, such as padded batches, leave fewer useless pieces."
        }
        (Cause::Fragmented, Waste::Cached) => {
            "Have the allocator empty its cache before the request."
        }
        (Cause::Exhausted, _)
            if oom.recorded_conf.is_some()
                && !oom.verdict.capped
                && oom.verdict.device_bytes.is_none() =>
        {
            "If your GPU is much larger than the capacity above, something outside the pool holds the rest. Give its size with --capacity."
        }
        _ => return None,
    })
}
