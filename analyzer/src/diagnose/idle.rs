//! Why a heap keeps idle memory, and which settings a replay showed to help.

use poolscope_schema::note::Pool;
use serde::Serialize;

use crate::analysis::blocks::heap::{HeapPages, IdleKind, exact_heap, is_much_idle};
use crate::analysis::process::Parts;
use crate::replay::Trust;
use crate::replay::heap::{HeapComparison, HeapQuestion, HeapTrial, obstacle, work};
use crate::scan::Progress;
use crate::trace::Trace;
use crate::units::{count, duration, size};

/// Up to this much [`work`], the whole search takes about half a minute of processor time or less.
const MOST_SEARCHED_WORK: u64 = 8_000_000;
/// Up to this much, the quick search does.
const MOST_QUICK_WORK: u64 = 20_000_000;
/// A kind with less than this fraction of the idle memory is not named.
const LEAST_SHARE: u64 = 8;
/// How many of the call sites that pin idle memory a report keeps.
pub const MOST_PINNERS: usize = 5;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct IdleHeap {
    /// `None` if no census could be joined with the heap's blocks.
    pub pages: Option<HeapPages>,
    /// The kinds of idle memory, in sentences.
    pub explanation: Option<String>,
    pub replay: Option<HeapComparison>,
    /// Why there was no replay, as a sentence.
    pub not_replayed: Option<String>,
    /// That reason does not keep `poolscope replay` from running.
    #[serde(skip)]
    pub can_replay: bool,
}

impl IdleHeap {
    /// Without a replay. `None` unless much of the process is idle heap, either in the account at
    /// `time_us`, which has these `parts`, or for long at some other time.
    pub fn find(trace: &Trace, time_us: Option<u64>, parts: &Parts) -> Option<IdleHeap> {
        let is_idle = is_much_idle(parts.idle_bytes, parts.total());
        let pages = (time_us.filter(|_| is_idle))
            .and_then(|us| HeapPages::near_time(trace, us, MOST_PINNERS))
            .filter(|own| is_much_idle(own.idle.bytes, own.rss_bytes))
            .or_else(|| HeapPages::most_idle(trace, MOST_PINNERS));
        if !is_idle && pages.is_none() {
            return None;
        }
        let obstacle = obstacle(trace, heap_of(trace)?);
        let reason = match obstacle {
            Some((reason, help)) => {
                format!("No other settings were tried, because {reason}. To try them, {help}.")
            }
            None => "No other settings were tried here, because the replays can take a while."
                .to_owned(),
        };
        Some(IdleHeap {
            explanation: pages.as_ref().map(explain),
            pages,
            replay: None,
            not_replayed: Some(reason),
            can_replay: obstacle.is_none(),
        })
    }

    /// Searches the settings, unless that would take long.
    pub fn replay(&mut self, trace: &Trace, progress: &Progress) {
        let Some(pool) = heap_of(trace).filter(|_| self.can_replay) else { return };
        let work = work(trace, pool);
        if work > MOST_QUICK_WORK {
            return;
        }
        let question = HeapQuestion { quick: work > MOST_SEARCHED_WORK, ..HeapQuestion::default() };
        match HeapComparison::of(trace, pool, &question, progress) {
            Ok(comparison) => (self.replay, self.not_replayed) = (Some(comparison), None),
            Err(error) => {
                self.not_replayed = Some(format!(
                    "No other settings were tried: {error}. To try them, {}.",
                    error.help()
                ));
            }
        }
    }

    /// The settings that a replay which can be trusted showed to lower the peak, the best first.
    pub fn fixes(&self) -> impl Iterator<Item = &HeapTrial> {
        let trusted = self.replay.iter().filter(|own| own.fidelity.trust > Trust::Low);
        trusted.flat_map(|own| &own.fixes)
    }
}

/// The exact heap, or else any.
pub fn heap_of(trace: &Trace) -> Option<&Pool> {
    let meta = trace.meta();
    exact_heap(trace)
        .and_then(|id| meta.pool(id))
        .or_else(|| meta.pools_where(|own| own.is_heap()).next())
}

/// How much idle memory the heap has, and of which kinds.
pub fn explain(pages: &HeapPages) -> String {
    let idle = &pages.idle;
    let pinner = pages.pinners.first().filter(|own| own.idle_bytes >= pages.pinners_bytes / 3);
    let sentence = |(kind, bytes): (IdleKind, u64)| {
        let bytes =
            if bytes >= idle.bytes / 20 * 19 { "nearly all".to_owned() } else { size(bytes) };
        match kind {
            IdleKind::Arenas => format!(
                "{bytes} lies in per-thread arenas: each of {} arenas keeps free memory that the other threads cannot use.",
                count(idle.arenas.max(2))
            ),
            IdleKind::Pinned => format!(
                "{bytes} is pinned by live blocks{}, which keep the pages around them from going back.",
                pinner.map_or_else(String::new, |own| format!(", above all {}", own.origin()))
            ),
            IdleKind::Top => format!("{bytes} is a free top of the heap that glibc never trimmed."),
            IdleKind::Dirty => format!(
                "{bytes} is {}'s dirty pages: wholly free, and kept for later requests.",
                pages.allocator
            ),
        }
    };
    let kinds = idle.kinds().into_iter().filter(|kind| kind.1 >= idle.bytes / LEAST_SHARE);
    let sentences: Vec<String> = kinds.map(sentence).collect();
    let lead = format!(
        "After {}, {} was idle in {}.",
        duration(pages.time_us),
        size(idle.bytes),
        pages.allocator
    );
    match is_much_idle(idle.bytes, pages.rss_bytes) {
        true => format!("{lead} Of that, {}", sentences.join(" Another ")),
        false => format!("{lead} That is little beside the RSS of {}.", size(pages.rss_bytes)),
    }
}

/// What usually helps against the largest kind. It has not been tried on this heap.
pub fn usual_remedy(pages: &HeapPages) -> Option<&'static str> {
    Some(match (pages.kind?, pages.allocator) {
        (IdleKind::Arenas, _) => {
            "`MALLOC_ARENA_MAX=1` or `2` makes threads share arenas, and needs no change of code."
        }
        (IdleKind::Pinned, "glibc") => {
            "`malloc_trim(0)` gives back the free pages between live blocks, and so may another allocator."
        }
        (IdleKind::Pinned, _) => "Allocate long-lived data apart from scratch data.",
        (IdleKind::Top, _) => {
            "A fixed `MALLOC_TRIM_THRESHOLD_` makes glibc trim the top, and needs no change of code."
        }
        (IdleKind::Dirty, "jemalloc") => {
            "In `MALLOC_CONF`, a shorter `dirty_decay_ms` gives dirty pages back sooner, and a lower `narenas` lets threads share them."
        }
        (IdleKind::Dirty, "tcmalloc") => {
            "`TCMALLOC_AGGRESSIVE_DECOMMIT=true` gives dirty pages back at once."
        }
        (IdleKind::Dirty, _) => "A shorter `MIMALLOC_PURGE_DELAY` gives dirty pages back sooner.",
    })
}
