//! The sentences that the page opens with.

use serde::Serialize;

use crate::analysis::moment::Moment;
use crate::analysis::outcome::Status;
use crate::analysis::report::View;
use crate::analysis::summary::{PoolReport, TraceSummary};
use crate::analysis::top::By;
use crate::analysis::trend::{Trend, Verdict};
use crate::analysis::why::{Cause, Oom, Why};
use crate::render::summary::unexplained_rss;
use crate::render::text::shorten;
use crate::units::{count, counted, duration, percent, size};

const MOST_CHARS: usize = 900;
const MOST_NAME_CHARS: usize = 100;
const MOST_HOLDERS: usize = 2;
const MOST_REMARKS: usize = 6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub text: String,
    /// A line to paste into a shell.
    pub line: Option<String>,
    pub is_alarm: bool,
}

impl Finding {
    pub(super) fn new(topic: &'static str, text: impl AsRef<str>) -> Finding {
        let text = shorten(text.as_ref(), MOST_CHARS).into_owned();
        Finding { topic, text, line: None, is_alarm: false }
    }

    pub(super) fn alarm(topic: &'static str, text: impl AsRef<str>) -> Finding {
        Finding { is_alarm: true, ..Finding::new(topic, text) }
    }
}

pub fn of(view: &View) -> Vec<Finding> {
    let summary = &view.summary;
    let pool = summary.pools.iter().find(|pool| Some(&pool.name) == view.pool.as_ref());
    let mut all = Vec::from_iter(ending(summary));
    all.extend(view.why.iter().flat_map(failure));
    all.push(pool.map_or_else(|| without_pools(summary), |pool| peak(view, pool)));
    all.extend(view.trend.as_ref().map(trend));
    all.extend(gaps(summary));
    let rss = summary.system.as_ref().and_then(|system| system.unexplained_rss);
    let notes =
        rss.iter().map(unexplained_rss).chain(pool.and_then(|p| p.caveat.map(str::to_owned)));
    let notes = notes.chain(summary.remarks.iter().take(MOST_REMARKS).cloned());
    all.extend(notes.map(|note| Finding::new("Note", sentence(&note))));
    all
}

fn name(text: &str) -> String {
    shorten(text, MOST_NAME_CHARS).into_owned()
}

fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn during(step: Option<u64>, phase: Option<&str>) -> String {
    let parts =
        [step.map(|step| format!("step {step}")), phase.map(|p| format!("phase {}", name(p)))];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    if parts.is_empty() { String::new() } else { format!(" in {}", parts.join(", ")) }
}

fn ending(summary: &TraceSummary) -> Option<Finding> {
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
    Some(Finding { is_alarm: outcome.status.is_failure(), ..Finding::new("Ending", text.trim()) })
}

fn failure(why: &Why) -> Vec<Finding> {
    if let Some(oom) = why.featured.and_then(|index| why.ooms.get(index)) {
        return vec![cause(why, oom), fix(oom)];
    }
    let Some(kill) = why.kill.as_ref().filter(|_| why.outcome.status == Status::Oom) else {
        return Vec::new();
    };
    let owner = if kill.limit_is_cgroup { "Its cgroup's limit" } else { "The machine's memory" };
    let limit = kill.limit_bytes.map(|bytes| format!("{owner} was {}.", size(bytes)));
    let live =
        kill.pool.as_ref().zip(kill.live_bytes).map(|(pool, bytes)| {
            format!("At the end, {} was live in {}.", size(bytes), name(pool))
        });
    let text = limit.into_iter().chain(live).collect::<Vec<_>>().join(" ");
    Vec::from_iter((!text.is_empty()).then(|| Finding::alarm("Cause", text)))
}

fn cause(why: &Why, oom: &Oom) -> Finding {
    let (account, verdict) = (&oom.account, &oom.verdict);
    let mut text = format!("A request for {}", size(oom.request_bytes));
    text.extend(account.site.iter().map(|site| format!(" by {}", name(site))));
    text += " failed";
    if why.failures > 1 {
        text += &format!(", the last of {} to do so", count(why.failures));
    }
    let (pool, idle) = (name(&account.pool), size(account.parts.idle_bytes()));
    let was = if verdict.cause_is_certain { "was" } else { "was probably" };
    let demand = size(verdict.demand_bytes);
    text += &match verdict.cause {
        Cause::Exhausted => {
            let room = verdict.capacity_at_most_bytes;
            let room = room
                .map_or(String::new(), |most| format!(", with room for {} at most", size(most)));
            format!(
                ". Pool {pool} {was} exhausted: live memory and the request come to {demand}{room}."
            )
        }
        Cause::Fragmented => {
            let largest = account.largest_usable_free_bytes.map_or(String::new(), |bytes| {
                format!(
                    ", and the largest free block that the request could use was {}",
                    size(bytes)
                )
            });
            format!(
                ". Pool {pool} {was} fragmented. Live memory and the request come to {demand}, for \
                 which there was room; but {idle} lay idle in the pool{largest}."
            )
        }
        Cause::OutsidePool => format!(
            ". Pool {pool} {was} crowded out: the device had room for {demand}, but for memory \
             outside the pool."
        ),
        Cause::Unknown => format!(
            ". The trace does not show why: live memory and the request come to {demand}, and {idle} \
             lay idle in {pool}."
        ),
    };
    Finding::alarm("Cause", text)
}

fn fix(oom: &Oom) -> Finding {
    let remedy = &oom.remedy;
    let mut text = match (remedy.fixes.first(), &oom.not_replayed) {
        (Some(fix), _) => {
            let spare = fix
                .headroom_bytes
                .map_or(String::new(), |b| format!(", with {} to spare", size(b)));
            format!(
                "In replay, this setting gets past the request{spare}. The trace cannot show that \
                 the rest of the job fits."
            )
        }
        _ if remedy.fits_without_cap == Some(true) => {
            "In replay, lifting the program's memory fraction gets past the request.".to_owned()
        }
        (None, Some(reason)) => format!("No allocator setting was tried: {reason}."),
        (None, None) => format!(
            "None of the {} allocator settings that were replayed is shown to help.",
            remedy.settings_tried
        ),
    };
    if remedy.fixes.is_empty() {
        text.extend(oom.verdict.must_free_bytes.map(|b| format!(" At least {} must go.", size(b))));
        text.extend(remedy.unproven_fix.iter().map(|_| " This one is unproven, but worth a try."));
    }
    let line = remedy.fixes.first().or(remedy.unproven_fix.as_ref()).map(|fix| fix.line.clone());
    Finding { line, ..Finding::new("Fix", text) }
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
    if let Some(top) = moment.map(|moment| &moment.top).filter(|top| top.by == By::Site) {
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

fn without_pools(summary: &TraceSummary) -> Finding {
    let system = summary.system.as_ref();
    let sampled =
        |what: &str, bytes: Option<u64>| Some(format!("{what} reached {}.", size(bytes?)));
    let series = summary.series.first().and_then(|s| sampled(&name(&s.name), Some(s.peak_bytes)));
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
    let grower = trend.sites.first().filter(|site| !site.frames.is_empty());
    text.extend(
        grower.map(|site| format!(" Of the call sites, {} grew the most.", name(&site.name))),
    );
    Finding { is_alarm: trend.verdict == Verdict::MonotonicGrowth, ..Finding::new("Trend", text) }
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
