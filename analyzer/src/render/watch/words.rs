//! What `watch` says, in sentences.

use super::line::Tone;
use crate::analysis::outcome::Status;
use crate::diagnose::trend::Verdict;
use crate::diagnose::watch::{Limit, LimitKind, TimeLeft, View, Watched};
use crate::render::text;
use crate::units::{self, count, size};

/// Less time left than this is an alarm, and more a warning.
const SOON_US: u64 = 3_600_000_000;
const MOST_NAME_CHARS: usize = 32;

/// A time to one figure or two, since it is a guess or changes as one looks: `40 s`, `12 min`.
pub fn roughly(time_us: u64) -> String {
    match time_us / 1_000_000 {
        seconds @ 0..120 => format!("{seconds} s"),
        seconds @ 120..7_200 => format!("{} min", seconds / 60),
        seconds @ 7_200..172_800 => format!("{} h", seconds / 3_600),
        seconds @ 172_800..31_536_000 => format!("{} days", seconds / 86_400),
        _ => "a year or more".to_owned(),
    }
}

pub fn per_minute(bytes_per_second: f64) -> String {
    units::size_change((bytes_per_second * 60.0).round() as i128)
}

pub fn program(own: &Watched) -> String {
    let name = text::shorten(&own.glance.name, MOST_NAME_CHARS);
    own.glance.rank.map_or(name.to_string(), |rank| format!("{name} rank {rank}"))
}

/// Such as `redis-server (pid 41)`.
pub fn name(own: &Watched) -> String {
    own.glance.pid.map_or(program(own), |pid| format!("{} (pid {pid})", program(own)))
}

pub fn limit(limit: &Limit) -> String {
    let bytes = size(limit.bytes);
    match limit.kind {
        LimitKind::Given => format!("the limit of {bytes}"),
        LimitKind::Cgroup => format!("the cgroup's limit of {bytes}"),
        LimitKind::Machine => format!("the machine's {bytes}"),
    }
}

/// The table's word for a process.
pub fn state(own: &Watched) -> &'static str {
    match (own.glance.status, own.verdict()) {
        (Status::Ok, _) if !own.is_current() => "ended",
        (Status::Oom, _) if !own.is_current() => "out of memory",
        (Status::Failed | Status::Killed, _) if !own.is_current() => own.glance.status.name(),
        (_, Some(Verdict::MonotonicGrowth)) => "growing",
        _ if own.is_surging => "climbing",
        (_, Some(Verdict::PossibleAllocatorRetention)) => "retention",
        (_, Some(Verdict::StablePlateau)) => "level",
        (_, Some(Verdict::InsufficientEvidence)) => "unclear",
        (_, None) => "no verdict",
    }
}

pub fn tone(own: &Watched) -> Tone {
    match &own.time_left {
        _ if own.glance.status == Status::Oom || own.is_near_limit() => Tone::Alarm,
        _ if !own.is_current() => Tone::Faint,
        Some(left) if left.time_us < SOON_US => Tone::Alarm,
        _ if own.is_growing() => Tone::Warning,
        _ => Tone::Plain,
    }
}

/// The conclusion on the whole view.
pub fn headline(view: &View) -> (Tone, String) {
    let current: Vec<&Watched> = view.processes.iter().filter(|own| own.is_current()).collect();
    let Some(first) = view.processes.first() else {
        return (Tone::Plain, "No process has been recorded here yet.".to_owned());
    };
    if current.is_empty() {
        let tone = if first.glance.status == Status::Oom { Tone::Alarm } else { Tone::Heading };
        return (tone, format!("No process is being recorded. {}", ending(first, view.unix_us)));
    }
    let crowded = current.iter().find(|own| own.is_near_limit());
    let mut sentences = Vec::from_iter(first.is_growing().then(|| growth(first)));
    sentences.extend(crowded.and_then(|own| Some((own, own.limit?))).map(|(own, at)| {
        let share = units::percent(at.used_bytes as f64 / at.bytes.max(1) as f64);
        format!("{} is short of memory: {share} of {} is in use.", name(own), limit(&at))
    }));
    let mut tone = if crowded.is_some() { Tone::Alarm } else { tone(first) };
    if sentences.is_empty() {
        let is_level = |own: &&&Watched| own.verdict() == Some(Verdict::StablePlateau);
        let retains =
            current.iter().find(|own| own.verdict() == Some(Verdict::PossibleAllocatorRetention));
        let open = (current.len() - current.iter().filter(is_level).count()) as u64;
        sentences.push(match (retains, &current[..]) {
            (Some(own), _) => {
                format!("{}: {}", name(own), own.findings.map_or("", |own| &own.reason))
            }
            (_, [only]) if open > 0 => format!("It is not clear yet whether {} grows.", name(only)),
            _ if open > 0 => format!(
                "No growth has been found so far, but there is no verdict yet on {} of the {}.",
                count(open),
                count(current.len() as u64)
            ),
            _ if !view.unseen.is_empty() || !view.problems.is_empty() => {
                "What can be seen is level, but not everything can be seen.".to_owned()
            }
            (_, all) => {
                tone = Tone::Good;
                let who = if let [only] = all {
                    format!("{} is", name(only))
                } else {
                    format!("All {} are", count(all.len() as u64))
                };
                format!("{who} level.")
            }
        });
    }
    // A service that was started again looks healthy, and its last death is what matters.
    let is_oom = |own: &&Watched| own.glance.status == Status::Oom && !own.is_current();
    if let Some(dead) = view.processes.iter().find(is_oom) {
        sentences.push(ending(dead, view.unix_us));
        tone = if tone == Tone::Alarm { tone } else { Tone::Warning };
    }
    (tone, sentences.join(" "))
}

fn growth(own: &Watched) -> String {
    let pace = own.growth_bytes_per_second.map(|pace| size((pace * 60.0) as u64));
    let what = if own.glance.is_series { name(own) } else { format!("The RSS of {}", name(own)) };
    let mut words = match pace {
        Some(pace) if own.is_surging => {
            format!("{what} has lately been climbing by {pace} a minute.")
        }
        Some(pace) => format!("{what} is growing by {pace} a minute."),
        None => format!("{}: {}", name(own), own.findings.map_or("", |own| &own.reason)),
    };
    if let Some(TimeLeft { time_us, subject, others_growing }) = &own.time_left {
        let what = match (subject, &own.limit) {
            (Some(subject), _) => format!("{subject} runs out"),
            (None, Some(at)) if at.used_bytes >= at.bytes => return words,
            (None, at) => format!("it reaches {}", at.as_ref().map_or(String::new(), limit)),
        };
        let with = match others_growing {
            0 => String::new(),
            1 => ", with one other process that grows".to_owned(),
            others => format!(", with {others} other processes that grow"),
        };
        let about = if *time_us < 31_536_000_000_000 { "about " } else { "" };
        words += &format!(
            " At this pace{with}{} {what} in {about}{}.",
            if with.is_empty() { "" } else { "," },
            roughly(*time_us)
        );
    }
    words
}

/// Such as `redis-server (pid 41) exited with code 0, 3 min ago.`
pub fn ending(own: &Watched, unix_us: u64) -> String {
    let glance = own.glance;
    let ran_out =
        if glance.status == Status::Oom { "ran out of memory" } else { "left this record" };
    let how = match glance.ending.as_deref() {
        Some(ending) if glance.status == Status::Oom && !ending.contains("OOM") => {
            format!("{ran_out} and {ending}")
        }
        ending => ending.unwrap_or(ran_out).to_owned(),
    };
    let ago = glance
        .end_unix_us()
        .map(|end_us| format!(", {} ago", roughly(unix_us.saturating_sub(end_us))));
    format!("{} {how}{}.", name(own), ago.unwrap_or_default())
}

/// The command that says more, as a line to paste.
pub fn next_step(own: &Watched) -> String {
    let words: &[&str] = match own.verdict() {
        _ if own.glance.is_series => &["trend"],
        _ if own.glance.status == Status::Oom => &["why"],
        Some(Verdict::MonotonicGrowth | Verdict::PossibleAllocatorRetention) => &["trend"],
        _ if own.findings.is_none_or(|own| own.census.is_none()) => &["summary"],
        _ if own.is_surging => &["top", "--pool", "process", "--since", "-1min"],
        _ if own.is_current() => &["top", "--pool", "process", "--at", "end"],
        _ => &["top", "--pool", "process"],
    };
    let words =
        ["poolscope", words[0], &own.glance.path].into_iter().chain(words[1..].iter().copied());
    text::shell_command(&words.map(str::to_owned).collect::<Vec<_>>())
}
