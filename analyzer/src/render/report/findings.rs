//! The sentences that the page opens with.

use serde::Serialize;

use crate::analysis::moment::Moment;
use crate::analysis::outcome::Status;
use crate::analysis::summary::{PoolReport, TraceSummary};
use crate::analysis::top::By;
use crate::diagnose::report::View;
use crate::diagnose::trend::{Trend, Verdict};
use crate::diagnose::why::{Cause, Oom, Why};
use crate::render::process;
use crate::render::roles;
use crate::render::summary::unexplained_rss;
use crate::render::text::{capitalized, file_name, shell_command, shorten};
use crate::render::why::{failure, idle, kill};
use crate::replay::Remedy;
use crate::units::{count, counted, duration, percent, size};

const MOST_CHARS: usize = 900;
const MOST_NAME_CHARS: usize = 100;
const MOST_COMMAND_CHARS: usize = 160;
const MOST_HOLDERS: usize = 2;
const MOST_REMARKS: usize = 6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub text: String,
    /// A line to paste into a shell.
    pub line: Option<String>,
    pub is_alarm: bool,
    /// The number of the trace that it is about, in a finding about a run of several.
    pub run: Option<usize>,
}

impl Finding {
    pub(super) fn new(topic: &'static str, text: impl AsRef<str>) -> Finding {
        let text = shorten(text.as_ref(), MOST_CHARS).into_owned();
        Finding { topic, text, line: None, is_alarm: false, run: None }
    }

    pub(super) fn alarm(topic: &'static str, text: impl AsRef<str>) -> Finding {
        Finding { is_alarm: true, ..Finding::new(topic, text) }
    }
}

pub fn of(view: &View) -> Vec<Finding> {
    let summary = &view.summary;
    let pool = summary.pools.iter().find(|pool| Some(&pool.name) == view.pool.as_ref());
    let mut all = Vec::from_iter(process(summary));
    // A log never says how its job ended.
    all.extend(summary.series.is_empty().then(|| ending(summary)));
    all.extend(view.why.iter().flat_map(explained));
    let (whole, own) = (resident(view), pool.map(|pool| peak(view, pool)));
    match (whole, own) {
        (None, None) => all.push(without_pools(view)),
        (whole, own) if view.pool_leads => all.extend(own.into_iter().chain(whole)),
        (whole, own) => all.extend(whole.into_iter().chain(own)),
    }
    all.extend(view.roles.iter().map(|own| Finding::new("Roles", roles::headline(&own.by_role))));
    all.extend(idle_heap(view));
    all.extend(view.trend.as_ref().map(trend));
    all.extend(gaps(summary));
    let system = summary.system.as_ref().filter(|_| view.resident.is_none());
    let rss = system.and_then(|system| system.unexplained_rss);
    let notes = rss.iter().map(unexplained_rss).chain(pool.and_then(|p| p.caveat.clone()));
    let notes = notes.chain(summary.remarks.iter().take(MOST_REMARKS).cloned());
    all.extend(notes.map(|note| Finding::new("Note", sentence(&note))));
    all
}

fn idle_heap(view: &View) -> Vec<Finding> {
    let Some(idle) = &view.idle_heap else { return Vec::new() };
    let (text, line) = idle::advice(&view.summary.path, idle);
    let topic = if idle.fixes().next().is_some() { "Fix" } else { "Settings" };
    let kinds = idle.explanation.iter().map(|text| Finding::new("Idle", text));
    kinds.chain([Finding { line, ..Finding::new(topic, text) }]).collect()
}

fn name(text: &str) -> String {
    shorten(text, MOST_NAME_CHARS).into_owned()
}

pub(super) fn sentence(text: &str) -> String {
    let begins_with_name = text
        .split(' ')
        .next()
        .is_some_and(|word| word.contains(|c: char| matches!(c, '.' | '/' | '0'..='9')));
    let text = text.trim_end_matches('.');
    if begins_with_name { format!("{text}.") } else { capitalized(text) + "." }
}

fn during(step: Option<u64>, phase: Option<&str>) -> String {
    let parts =
        [step.map(|step| format!("step {step}")), phase.map(|p| format!("phase {}", name(p)))];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    if parts.is_empty() { String::new() } else { format!(" in {}", parts.join(", ")) }
}

/// Whose memory this is, for a reader who was sent the page.
fn process(summary: &TraceSummary) -> Option<Finding> {
    let (program, arguments) = summary.command.split_first()?;
    let command = shell_command(&[&[file_name(program)], arguments].concat());
    let mut text = shorten(&command, MOST_COMMAND_CHARS).into_owned();
    text.extend(summary.rank.map(|rank| format!(" (rank {rank})")));
    text.extend(summary.duration_us.map(|us| format!(", recorded for {}", duration(us))));
    Some(Finding::new("Process", text + "."))
}

fn ending(summary: &TraceSummary) -> Finding {
    let outcome = &summary.outcome;
    let when = during(outcome.failed_step, outcome.failed_phase_path.as_deref());
    let mut text = match (outcome.status, &outcome.ending) {
        (Status::Oom, _) => format!("The run ran out of memory{when}."),
        (Status::Failed, _) => format!("The run failed{when}."),
        (Status::Killed, _) => format!("The run was cut off{when}."),
        (Status::Ok, _) => "The run ended well.".to_owned(),
        (_, Some(_)) => String::new(),
        (_, None) => "The trace does not say how the run ended.".to_owned(),
    };
    if let (Some(error), Some(message)) = (&outcome.error_type, &outcome.error_message) {
        text += &format!(" It reported {}: “{}”.", name(error), shorten(message, 300));
    }
    text.extend(outcome.ending.iter().map(|ending| format!(" The process {ending}.")));
    Finding { is_alarm: outcome.status.is_failure(), ..Finding::new("Ending", text.trim()) }
}

fn explained(why: &Why) -> Vec<Finding> {
    if let Some(oom) = why.featured.and_then(|index| why.ooms.get(index)) {
        return vec![cause(why, oom), fix(oom)];
    }
    let Some(kill) = why.kill.as_ref() else { return Vec::new() };
    if kill.cause == Cause::Unknown && why.outcome.status != Status::Oom {
        return Vec::new();
    }
    let owner = if kill.limit_is_cgroup { "The cgroup's limit" } else { "The machine's memory" };
    let mut text = kill::explanation(why, kill);
    text.extend(kill.limit_bytes.map(|bytes| format!(" {owner} was {}.", size(bytes))));
    vec![Finding::alarm("Cause", text)]
}

fn cause(why: &Why, oom: &Oom) -> Finding {
    let mut text = match oom.library_error {
        Some(error) => format!("A request by {}", error.library),
        None => format!("A request for {}", size(oom.request_bytes)),
    };
    text.extend(oom.account.site.iter().map(|site| format!(" by {}", name(site))));
    text += " failed";
    if why.failures > 1 {
        text += &format!(", the last of {} to do so", count(why.failures));
    }
    if oom.verdict.cause != Cause::Unknown {
        let cause = failure::cause(&oom.verdict);
        text += &format!(": pool {} was {cause}", name(&oom.account.pool));
    }
    let text = format!("{text}. {}", failure::explanation(oom));
    match failure::aftermath(why) {
        Some(what) => Finding::new("Earlier", format!("{text} {}", sentence(&what))),
        None => Finding::alarm("Cause", text),
    }
}

fn fix(oom: &Oom) -> Finding {
    let Remedy { fixes, unproven_fix, fits_without_cap, .. } = &oom.remedy;
    let sentences: Vec<String> = if let Some(fix) = fixes.first() {
        let spare =
            fix.headroom_bytes.map(|bytes| format!(", which leaves {} to spare", size(bytes)));
        vec![format!("Use the setting below{}.", spare.unwrap_or_default()), failure::promise(oom)]
    } else if *fits_without_cap == Some(true) {
        vec![failure::UNCAP.into(), failure::promise(oom)]
    } else {
        let unproven =
            unproven_fix.as_ref().map(|_| "This one is unproven, but worth a try.".into());
        [failure::no_fix(oom)].into_iter().chain(failure::other_ways(oom)).chain(unproven).collect()
    };
    let line = fixes.first().or(unproven_fix.as_ref()).map(|fix| fix.line.clone());
    Finding { line, ..Finding::new("Fix", sentences.join(" ")) }
}

fn peak(view: &View, pool: &PoolReport) -> Finding {
    let Some(bytes) = pool.peak_allocated_bytes.filter(|&bytes| bytes > 0) else {
        return Finding::new("Peak", format!("Nothing was allocated in {}.", name(&pool.name)));
    };
    let mut text = format!("Pool {} peaked at {} allocated", name(&pool.name), size(bytes));
    text += &during(pool.peak_step, pool.peak_phase.as_deref());
    text.extend(pool.peak_time_us.map(|us| format!(", {} into the trace", duration(us))));
    text += ".";
    text.extend(pool.peak_reserved_bytes.map(|b| format!(" It reserved up to {}.", size(b))));
    let moment = view.moments.iter().find(|moment| moment.name == Moment::Peak.to_string());
    if let Some(top) = moment.map(|moment| &moment.holders.top).filter(|top| top.by == By::Site) {
        let about = if top.estimated { "about " } else { "" };
        let named = top.sites.iter().map(|row| &row.site).filter(|site| !site.frames.is_empty());
        let holders = named.take(MOST_HOLDERS).map(|site| {
            let share = percent((site.bytes as f64 / bytes as f64).min(1.0));
            format!("{} held {about}{} ({share})", name(&site.name), size(site.bytes))
        });
        let holders = holders.collect::<Vec<_>>().join(", and ");
        text.extend((!holders.is_empty()).then(|| format!(" At the peak, {holders}.")));
    }
    Finding::new("Peak", text)
}

/// The account of RSS at the kill if there was one, and else at its peak.
fn resident(view: &View) -> Option<Finding> {
    let (resident, outcome) = (view.resident.as_ref()?, &view.summary.outcome);
    let is_at_end = outcome.oom_killed || outcome.status == Status::Killed;
    let top = if is_at_end { &resident.end.top } else { &resident.peak.top };
    let (rss_bytes, parts) = (top.account.rss_bytes, process::parts(&top.account.parts));
    let mut text = match is_at_end {
        true => format!("The process held {} of resident memory at the end", size(rss_bytes)),
        false => format!("The process peaked at {} of resident memory", size(rss_bytes)),
    };
    text += &format!(": {parts}.");
    let sites = top.sites.iter().map(|row| &row.holder.site);
    let largest = sites.filter(|site| !site.frames.is_empty() && site.bytes >= rss_bytes / 20);
    let holders = largest.take(MOST_HOLDERS).map(|site| {
        let is_estimate =
            top.account.estimated_bytes > 0 || site.error_bytes > Some(site.bytes / 200);
        let about = if is_estimate { "about " } else { "" };
        format!("{} held {about}{}", name(&site.name), size(site.bytes))
    });
    let holders = holders.collect::<Vec<_>>().join(", and ");
    text.extend((!holders.is_empty()).then(|| format!(" Of that, {holders}.")));
    Some(Finding::new("RSS", text))
}

fn without_pools(view: &View) -> Finding {
    let summary = &view.summary;
    let system = summary.system.as_ref();
    let sampled =
        |what: &str, bytes: Option<u64>| Some(format!("{what} reached {}.", size(bytes?)));
    let worst = view.trend.as_ref().map(|trend| &trend.series.name);
    let worst = summary.series.iter().find(|own| Some(&own.name) == worst);
    let series =
        worst.or(summary.series.first()).and_then(|s| sampled(&name(&s.name), Some(s.peak_bytes)));
    let text = series
        .or_else(|| sampled("Sampled RSS", system?.peak_rss_bytes))
        .or_else(|| sampled("The machine's used memory", system?.peak_machine_used_bytes));
    text.map_or_else(
        || Finding::new("Events", "The trace holds no events and no samples."),
        |text| Finding::new("Peak", text),
    )
}

fn trend(trend: &Trend) -> Finding {
    let lead = if trend.verdict == Verdict::InsufficientEvidence { "No verdict. " } else { "" };
    let mut text = format!("{lead}{}", trend.reason);
    let is_alarm = trend.verdict == Verdict::MonotonicGrowth;
    let grower =
        trend.rows.first().map(|row| &row.site).filter(|site| is_alarm && !site.frames.is_empty());
    text.extend(
        grower.map(|site| format!(" Of the call sites, {} grew the most.", name(&site.name))),
    );
    let deadline = trend.limit.and_then(|limit| Some((limit.limit_bytes, limit.time_left_us?)));
    text.extend(deadline.filter(|_| is_alarm).map(|(bytes, left_us)| {
        format!(" At this rate it reaches the limit of {} in {}.", size(bytes), duration(left_us))
    }));
    Finding { is_alarm, ..Finding::new("Trend", text) }
}

fn gaps(summary: &TraceSummary) -> Vec<Finding> {
    let mut all = Vec::new();
    if let Some(first) = summary.gaps.first() {
        let lost = summary
            .lost_events
            .map_or("An unknown number of events".into(), |n| counted(n, "event"));
        let text = format!(
            "{lost} went missing, in {}, the first at event {} ({}). The true peak may be higher.",
            counted(summary.gaps.len() as u64, "gap"),
            count(first.seq),
            first.cause
        );
        all.push(Finding::alarm("Gaps", text));
    }
    let damage = summary.damage.iter().take(MOST_REMARKS);
    all.extend(
        damage.map(|part| Finding::alarm("Damage", format!("The file is damaged: {part}."))),
    );
    all.extend(summary.detail_begins_seq.map(|seq| {
        let text = format!(
            "Single events begin at event {}. Before it, the disk budget left only an outline, with \
             exact counts and peaks.",
            count(seq)
        );
        Finding::new("Outline", text)
    }));
    all
}
