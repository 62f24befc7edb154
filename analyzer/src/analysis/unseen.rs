//! What a recording should have held and does not, each with its cause and a remedy.

use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::{Ending, Sample};
use poolscope_schema::{Fact, Kind};
use serde::Serialize;

use crate::trace::{State, Trace};
use crate::units::{count, counted, size};

/// Code, stacks and buffers that any process may have beside its heap.
const ORDINARY_RSS_BYTES: u64 = 32 << 20;
const SIGKILL: i32 = 9;

/// One thing that went unseen, in words.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Blind {
    pub cause: Cause,
    /// What is missing and why, as a sentence without its capital and its stop.
    pub detail: String,
    pub remedy: String,
    /// The program or library that it is about. It may be empty.
    pub subject: String,
    pub count: u64,
    pub bytes: u64,
    /// The first trace that has it.
    pub path: String,
    #[serde(skip)]
    reason: String,
}

/// Which answers it could change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hides {
    /// Any allocation of a process.
    Process,
    /// Any allocation of its heap.
    Heap,
    /// Allocations of about its `bytes`, so the heap may be larger than recorded.
    Allocations,
    /// Frees of about its `bytes`, so the heap may be smaller than recorded.
    Frees,
    /// Whether the process ran out of memory.
    Ending,
    /// Only who holds the memory. Totals are right.
    Holders,
}

impl Blind {
    pub fn hides(&self) -> Hides {
        match self.cause {
            Cause::OwnMalloc => Hides::Heap,
            Cause::UnmatchedFrees => Hides::Allocations,
            Cause::MissingFrees => Hides::Frees,
            Cause::Ending => Hides::Ending,
            Cause::StackLimit | Cause::NoCensus => Hides::Holders,
            _ => Hides::Process,
        }
    }

    /// True if it is about other processes than that of its trace, whose RSS may pass `limit_bytes`.
    pub fn hides_rss_above(&self, limit_bytes: u64) -> bool {
        self.cause == Cause::Children || self.cause == Cause::HigherPeak && self.bytes > limit_bytes
    }

    /// A missing free shows only if its address is used again, so there are more than were counted.
    pub fn missed_bytes(&self) -> u64 {
        self.bytes.saturating_mul(2)
    }

    /// A few small blocks that passed the hooks by, as the loader's error messages can, are not
    /// worth a warning. They still count in the gates, and `summary --json` lists them.
    pub fn is_slight(&self) -> bool {
        matches!(self.hides(), Hides::Allocations | Hides::Frees)
            && self.count < 8
            && self.bytes < 4096
    }

    /// True if `name` is the subject's path or its file name.
    pub fn is_about(&self, name: &str) -> bool {
        !name.is_empty() && [&*self.subject, file_name(&self.subject)].contains(&name)
    }

    fn new(unseen: &Unseen, path: String) -> Blind {
        let (detail, remedy) = words(unseen);
        let Unseen { cause, subject, reason, count, bytes, .. } = unseen.clone();
        Blind { cause, detail, remedy, subject, count, bytes, path, reason }
    }

    /// Adds this to a list in which those of one cause and subject are summed.
    pub fn add_to(self, list: &mut Vec<Blind>) {
        fn key(blind: &Blind) -> (Cause, &str, &str) {
            (blind.cause, &blind.subject, &blind.reason)
        }
        match list.binary_search_by(|other| key(other).cmp(&key(&self))) {
            Ok(at) => {
                let own = &list[at];
                let sum = Unseen::new(own.cause, &own.subject).because(&own.reason).counting(
                    own.count.saturating_add(self.count),
                    own.bytes.saturating_add(self.bytes),
                );
                list[at] = Blind::new(&sum, self.path.min(own.path.clone()));
            }
            Err(at) => list.insert(at, self),
        }
    }
}

/// What one trace says went unseen.
pub fn of(trace: &Trace) -> Vec<Blind> {
    let mut all = Vec::new();
    for (_, fact) in &trace.meta().facts {
        if let Fact::Unseen(unseen) = fact
            && !is_forwarding_malloc(trace, unseen)
        {
            unseen.clone().add_to(&mut all);
        }
    }
    all.extend(unwitnessed_ending(trace));
    all.iter().map(|unseen| Blind::new(unseen, trace.path().display().to_string())).collect()
}

/// A malloc that comes before ours may only count calls and pass them on. Then the heap has events,
/// and they explain the process's RSS.
fn is_forwarding_malloc(trace: &Trace, unseen: &Unseen) -> bool {
    let meta = trace.meta();
    let heaps =
        meta.pools_where(|own| own.is_heap()).filter_map(|pool| trace.pool_summary(pool.id));
    let peak_bytes = heaps
        .filter(|heap| heap.count(Kind::Allocate) > 0)
        .map(|heap| heap.peak_allocated.bytes)
        .max();
    let rss_bytes =
        meta.samples.iter().filter_map(|(_, sample)| sample.rss_bytes).max().unwrap_or(0);
    unseen.cause == Cause::OwnMalloc
        && unseen.reason.is_empty()
        && peak_bytes.is_some_and(|bytes| {
            rss_bytes <= bytes.saturating_mul(2).saturating_add(ORDINARY_RSS_BYTES)
        })
}

/// A kill that may have been for lack of memory, although the trace does not say so.
fn unwitnessed_ending(trace: &Trace) -> Option<Unseen> {
    let near = nearness_to_limit(trace);
    let how = match trace.meta().ending.map(|(_, ending)| ending) {
        None if trace.state() == State::Abandoned => {
            "died together with the sealer, as when a whole container is killed"
        }
        Some(
            Ending::Vanished { out_of_memory: false }
            | Ending::Signalled { signal: SIGKILL, out_of_memory: false },
        ) if near.is_some() => "was killed, and the kernel did not say why",
        _ => return None,
    };
    Some(Unseen::new(Cause::Ending, how).because(near.unwrap_or_default()))
}

/// The last use and the limit in words, if the one was at the other or about to reach it.
fn nearness_to_limit(trace: &Trace) -> Option<String> {
    let usage = |sample: &Sample| match sample.cgroup_limit_bytes {
        Some(limit) => Some((sample.cgroup_used_bytes?, limit, "the cgroup's limit")),
        None => {
            Some((sample.machine_used_bytes?, sample.machine_total_bytes?, "the machine's memory"))
        }
    };
    let alive = trace.meta().samples.iter().rev().filter(|(_, sample)| sample.rss_bytes.is_some());
    let mut usages = alive.filter_map(|(_, sample)| usage(sample));
    let (used, limit, name) = usages.next()?;
    // The kill came before the next sample, by when the use may have risen as much again.
    let rise = usages.next().map_or(0, |before| used.saturating_sub(before.0));
    (used.saturating_add(rise) >= limit - limit / 10)
        .then(|| format!("{} was in use and {name} is {}", size(used), size(limit)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The detail and the remedy.
fn words(unseen: &Unseen) -> (String, String) {
    let Unseen { subject, reason, .. } = unseen;
    let name = if subject.is_empty() { "a program" } else { subject };
    let times = if unseen.count > 1 {
        format!(" ({} processes)", count(unseen.count))
    } else {
        String::new()
    };
    let unrecorded = |why: &str| format!("{name} ran unrecorded{times}: {why}");
    let or = |usual: &'static str| if reason.is_empty() { usual } else { reason.as_str() };
    let amount = |noun| format!("{} ({})", counted(unseen.count, noun), size(unseen.bytes));
    let by_rss = "`--max-rss` still gates its resident memory";
    match unseen.cause {
        Cause::StaticProgram => (
            unrecorded("it is statically linked, so its malloc cannot be replaced"),
            format!("Link it dynamically to record it; {by_rss}"),
        ),
        Cause::PrivilegedProgram => (
            unrecorded("it is setuid or setgid, or has capabilities, and nothing is preloaded into such a program"),
            "Record a copy of it without those bits, as the user that it needs".to_owned(),
        ),
        Cause::OtherLibc => (
            unrecorded("it is built for musl, for too old a glibc or for another kind of processor"),
            format!("Use a build for this machine's glibc to record it; {by_rss}"),
        ),
        Cause::ClearedEnvironment => (
            unrecorded("its launcher removed the recording's variables, and --no-follow left it so"),
            "Record without --no-follow".to_owned(),
        ),
        Cause::NotPreloaded => (
            unrecorded(or("it never opened a trace, as happens when a launcher clears the environment and makes \
                           its own system calls, under a very low ulimit, or if it dies as it is loaded")),
            "Have its launcher pass on LD_PRELOAD and POOLSCOPE_*, and let it read the library that LD_PRELOAD names".to_owned(),
        ),
        Cause::NotEntered => {
            let (why, remedy) = reason.split_once('\n').unwrap_or((reason, "Start it under `poolscope record`"));
            (format!("{name} was watched only from outside{times}: {why}"), remedy.to_owned())
        }
        Cause::Children => (
            format!("`attach` did not record the children of {name}{times}: {reason}"),
            "Attach to each of them too".to_owned(),
        ),
        Cause::HigherPeak => (
            format!(
                "one of the command's processes reached {} of RSS, which no trace shows; it was killed \
                 as it grew, or ran unrecorded and ended too soon to be found",
                size(unseen.bytes / unseen.count.max(1))
            ),
            "Record that process by itself".to_owned(),
        ),
        Cause::NoTrace => (
            unrecorded(&format!("it could not get a trace: {reason}")),
            "Raise that limit, or record into another directory".to_owned(),
        ),
        Cause::Sandbox => (
            format!("{name} was not recorded in full{times}: {}", or("a seccomp filter forbids the recorder's system calls")),
            format!("Record it with its sandbox turned off; {by_rss}"),
        ),
        Cause::OwnMalloc if reason.is_empty() => (
            format!("{name} has its own malloc, which comes before the recorder's, so the heap was not recorded{times}"),
            format!("Link that allocator as a shared library, or put it last in LD_PRELOAD; {by_rss}"),
        ),
        Cause::OwnMalloc => (
            format!("malloc comes from {name}{times}: {reason}"),
            format!("Record it with glibc's malloc, jemalloc, tcmalloc or mimalloc; {by_rss}"),
        ),
        Cause::UnmatchedFrees => (
            format!("{} matched no allocation, so some allocations pass the recorder by; these frees are left out of the totals", amount("free")),
            "Look for code that calls the allocator by another name, such as __libc_malloc".to_owned(),
        ),
        Cause::MissingFrees => (
            format!("{} came at an address that was still live, so frees are missing and the totals are too high", amount("allocation")),
            "Look for code that calls the allocator by another name, such as __libc_free".to_owned(),
        ),
        Cause::StackLimit => (
            format!("{} lack a stack, because the table of stacks was full", counted(unseen.count, "allocation")),
            "Record with --stacks sampled".to_owned(),
        ),
        Cause::NoCensus => (
            format!("the resident pages of {name} could not be read{times}: {}", or("/proc is closed to the sealer")),
            "Record it as root, or as the user that it runs as".to_owned(),
        ),
        Cause::Ending if reason.is_empty() => (
            format!("the process{times} {subject}, so nobody saw whether memory ran out"),
            "Ask whatever ran the job why it ended, as with `kubectl describe pod` or `dmesg`".to_owned(),
        ),
        Cause::Ending => (
            format!("the process{times} {subject}, and the last samples point to the limit: {reason}"),
            "`poolscope why` says what filled it".to_owned(),
        ),
        _ => (
            format!("a limit of the recorder's was reached: {subject}{}{reason}", if reason.is_empty() { "" } else { ": " }),
            "Raise --max-size, or record fewer processes in one run".to_owned(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use poolscope_schema::{Body, Note, TraceWriter};

    use super::*;

    /// What went unseen of a process that vanished after these samples of a cgroup of 1,000 MiB.
    fn after_samples(used_mib: &[u64]) -> Vec<Blind> {
        let mut writer = TraceWriter::new(Vec::new());
        let sample = |&mib: &u64| {
            let (used, cgroup_limit_bytes) = (Some(mib << 20), Some(1000 << 20));
            let sample = Sample {
                rss_bytes: used,
                cgroup_used_bytes: used,
                cgroup_limit_bytes,
                ..Default::default()
            };
            Body::Sample(Box::new(sample))
        };
        for body in used_mib
            .iter()
            .map(sample)
            .chain([Body::Ending(Ending::Vanished { out_of_memory: false })])
        {
            writer.note(&Note::at(0, body)).unwrap();
        }
        of(&Trace::from_bytes("job".as_ref(), writer.finish().unwrap()).unwrap())
    }

    #[test]
    fn last_samples_at_the_limit_or_rising_to_it_point_to_it() {
        for used_mib in [[950, 950], [300, 650]] {
            assert!(
                after_samples(&used_mib)[0].detail.contains("the last samples point to the limit")
            );
        }
        assert_eq!(after_samples(&[600, 650]), []);
    }
}
