//! The view in Prometheus's text format, with a bounded number of series.
//!
//! No label holds a pid, so a service that restarts or recycles its workers makes no new series.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use crate::analysis::outcome::Status;
use crate::analysis::process::Part;
use crate::diagnose::trend::{SiteCourse, Verdict};
use crate::diagnose::watch::{SiteGrowth, View, Watched};
use crate::render::text;

const MOST_PROCESSES: usize = 32;
const MOST_POOLS: usize = 10;
const MOST_SITES: usize = 3;
const MOST_LABEL_CHARS: usize = 160;

const STATUSES: [Status; 6] =
    [Status::Running, Status::Ok, Status::Failed, Status::Oom, Status::Killed, Status::Unknown];

/// The values of one metric, each with the labels that it adds.
type Values = Vec<(String, f64)>;
type Metric<T> = (&'static str, &'static str, T);
type OfProcess = fn(&Watched) -> Values;

const OF_PROCESS: [Metric<OfProcess>; 18] = [
    ("running", "1 while the process runs, and 0 once it has ended.", |own| {
        one(Some(f64::from(own.is_current())))
    }),
    ("pid", "The process's id.", |own| one(own.glance.pid.map(f64::from))),
    ("rss_bytes", "The process's resident memory.", |own| {
        bytes(own.bytes.filter(|_| !own.glance.is_series))
    }),
    ("logged_bytes", "The last value of a series in a log.", |own| {
        bytes(own.bytes.filter(|_| own.glance.is_series))
    }),
    ("peak_bytes", "The highest RSS, or the highest value in a log.", |own| {
        bytes(own.glance.peak_bytes)
    }),
    ("reading_timestamp_seconds", "When the memory was last read.", |own| {
        seconds(own.glance.end_unix_us())
    }),
    (
        "limit_bytes",
        "The limit that has the least room: the cgroup's, the machine's or a given one.",
        |own| bytes(own.limit.map(|limit| limit.bytes)),
    ),
    (
        "limit_used_bytes",
        "How much of that limit is in use, by all the processes that share it.",
        |own| bytes(own.limit.map(|limit| limit.used_bytes)),
    ),
    (
        "growing",
        "1 if trend finds lasting growth, and 0 if it finds none. Absent while it cannot tell.",
        |own| {
            let verdict = own.verdict().filter(|&verdict| verdict != Verdict::InsufficientEvidence);
            one(verdict.map(|verdict| f64::from(verdict == Verdict::MonotonicGrowth)))
        },
    ),
    ("growth_bytes_per_second", "How fast the memory grows. Absent unless it does.", |own| {
        one(own.growth_bytes_per_second)
    }),
    (
        "time_left_seconds",
        "The time until a limit is reached. Absent unless something grows.",
        |own| seconds(own.time_left.as_ref().map(|left| left.time_us)),
    ),
    (
        "judged_timestamp_seconds",
        "When the verdict, the parts and the sites were last worked out.",
        |own| seconds(own.findings.map(|findings| findings.unix_us)),
    ),
    (
        "part_bytes",
        "The parts of resident memory at the last census, or at an ended process's peak.",
        |own| {
            let census = own.findings.and_then(|findings| findings.census.as_ref());
            let part = |part: Part| {
                let name = format!("{part:?}").to_lowercase();
                Some((label("part", &name), census?.parts.get(part) as f64))
            };
            Part::ALL.into_iter().filter_map(part).collect()
        },
    ),
    (
        "pool_allocated_bytes",
        "The live blocks of a pool. For a light heap this is an estimate.",
        |own| {
            let pools = own.glance.pools.iter().take(MOST_POOLS);
            pools.map(|pool| (label("pool", &pool.name), pool.allocated_bytes as f64)).collect()
        },
    ),
    ("pool_reserved_bytes", "What a pool has taken from the system.", |own| {
        let pools = own.glance.pools.iter().take(MOST_POOLS);
        pools
            .filter_map(|pool| Some((label("pool", &pool.name), pool.reserved_bytes? as f64)))
            .collect()
    }),
    (
        "site_bytes",
        "What a growing call site holds. With sampled stacks this is an estimate.",
        |own| leaks(own).map(|site| (label("site", &site.name), site.held_bytes as f64)).collect(),
    ),
    ("site_growth_bytes_per_second", "How fast a call site grows.", |own| {
        leaks(own)
            .filter_map(|site| Some((label("site", &site.name), site.growth_bytes_per_second?)))
            .collect()
    }),
    ("lost_events_total", "Events that could not be recorded.", |own| {
        bytes(Some(own.glance.lost_events))
    }),
];

fn one(value: Option<f64>) -> Values {
    Vec::from_iter(value.map(|value| (String::new(), value)))
}

fn bytes(value: Option<u64>) -> Values {
    one(value.map(|value| value as f64))
}

fn seconds(time_us: Option<u64>) -> Values {
    one(time_us.map(|time_us| (time_us / 1000) as f64 / 1000.0))
}

fn leaks<'a>(own: &Watched<'a>) -> impl Iterator<Item = &'a SiteGrowth> + use<'a> {
    let sites = own.findings.into_iter().flat_map(|findings| &findings.sites);
    sites.filter(|site| site.course == SiteCourse::Growing).take(MOST_SITES)
}

/// `name="value",`
fn label(name: &str, value: &str) -> String {
    let value = text::terminal(&text::shorten(value, MOST_LABEL_CHARS))
        .replace('\\', r"\\")
        .replace('"', "\\\"");
    format!("{name}=\"{value}\",")
}

/// Remembers which number each process has among those of its name.
#[derive(Default)]
pub struct Exporter {
    slots: HashMap<(String, String), (String, usize)>,
}

impl Exporter {
    /// `inputs` names the whole view, so that the metrics of two views can be collected together.
    pub fn metrics(&mut self, view: &View, inputs: &str) -> String {
        // Once a service runs again, its earlier lives are only counted.
        let current = || view.processes.iter().filter(|own| own.is_current());
        let live_inputs: HashSet<_> = current().map(|own| own.input).collect();
        let ended = view.processes.iter().filter(|own| !live_inputs.contains(own.input));
        let shown: Vec<&Watched> = current().chain(ended).take(MOST_PROCESSES).collect();
        let labels = self.labels(&shown);

        let mut out = String::new();
        for (name, help, values) in of_view(view) {
            write_metric(
                &mut out,
                name,
                help,
                values.into_iter().map(|(own, value)| (label("input", inputs) + &own, value)),
            );
        }
        for (name, help, values) in OF_PROCESS {
            let all = shown.iter().zip(&labels).flat_map(|(own, labels)| {
                values(own).into_iter().map(move |(more, value)| (format!("{labels}{more}"), value))
            });
            write_metric(&mut out, name, help, all);
        }
        out
    }

    /// A process keeps its slot for as long as it is shown, and a new one takes the lowest free slot.
    fn labels(&mut self, shown: &[&Watched]) -> Vec<String> {
        let key = |own: &Watched| (own.glance.path.clone(), own.glance.name.clone());
        self.slots.retain(|known, _| shown.iter().any(|own| key(own) == *known));
        let mut by_age = shown.to_vec();
        by_age.sort_by_key(|own| (own.glance.start_unix_us, key(own)));
        for own in by_age {
            let rank =
                own.glance.rank.map(|rank| label("rank", &rank.to_string())).unwrap_or_default();
            let kin = label("input", &own.input.to_string_lossy())
                + &label("program", &own.glance.name)
                + &rank;
            let is_free = |slot: &usize| {
                self.slots.values().all(|taken| (&taken.0, taken.1) != (&kin, *slot))
            };
            let slot = (0..).find(is_free).unwrap_or(0);
            self.slots.entry(key(own)).or_insert((kin, slot));
        }
        let labels = shown.iter().filter_map(|own| self.slots.get(&key(own)));
        labels.map(|(kin, slot)| kin.clone() + &label("slot", &slot.to_string())).collect()
    }
}

fn of_view(view: &View) -> [Metric<Values>; 6] {
    let with = |status| view.processes.iter().filter(move |own| own.glance.status == status);
    let counts =
        STATUSES.map(|status| (label("status", status.name()), with(status).count() as f64));
    let last_oom_us = with(Status::Oom).filter_map(|own| own.glance.end_unix_us()).max();
    let current = view.processes.iter().filter(|own| own.is_current()).count();
    let count = |count: usize| one(Some(count as f64));
    [
        (
            "updated_timestamp_seconds",
            "When these metrics were written.",
            seconds(Some(view.unix_us)),
        ),
        ("processes", "The processes whose traces are in the input, by status.", counts.to_vec()),
        (
            "omitted_processes",
            "Running processes that have no series of their own.",
            count(current.saturating_sub(MOST_PROCESSES)),
        ),
        (
            "last_oom_timestamp_seconds",
            "When a process last ran out of memory.",
            seconds(last_oom_us),
        ),
        (
            "unseen",
            "Programs and allocators that the recording cannot see into.",
            count(view.unseen.len()),
        ),
        ("read_errors", "Files that are unreadable or damaged.", count(view.problems.len())),
    ]
}

/// Labels that were cut short can be equal. Only the first such series is written.
fn write_metric(
    out: &mut String,
    name: &str,
    help: &str,
    values: impl Iterator<Item = (String, f64)>,
) {
    let (kind, mut seen) =
        (if name.ends_with("_total") { "counter" } else { "gauge" }, HashSet::new());
    for (labels, value) in values {
        if seen.is_empty() {
            let _ = writeln!(out, "# HELP poolscope_{name} {help}\n# TYPE poolscope_{name} {kind}");
        }
        if seen.insert(labels.clone()) {
            let _ = writeln!(
                out,
                "poolscope_{name}{{{}}} {}",
                labels.trim_end_matches(','),
                (value * 1000.0).round() / 1000.0
            );
        }
    }
}
