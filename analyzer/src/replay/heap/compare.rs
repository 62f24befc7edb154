//! Replays a heap under several settings, and ranks them.

use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Kind};
use serde::Serialize;

use super::child::{self, Fault, Played};
use super::conf::Conf;
use super::fidelity::HeapFidelity;
use super::library::Family;
use super::ranking::{self, Ranking};
use super::recorded::Recorded;
use super::schedule::{self, play_all};
use super::script::Script;
use super::search::{self, Missing};
use super::trial::{HeapTrial, Scale};
use crate::analysis::process::heap::HeapSurvey;
use crate::analysis::process::peak_rss;
use crate::analysis::reach::is_prelude;
use crate::analysis::state::sum;
use crate::replay::Trust;
use crate::scan::Progress;
use crate::trace::Trace;
use crate::units::{counted, size};
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct HeapQuestion {
    /// Each with its name. With none, the useful ones are searched.
    pub confs: Vec<(String, Conf)>,
    /// The RSS that the process may reach.
    pub capacity_bytes: Option<u64>,
    /// What the replays may take together, instead of most of the free memory.
    pub most_memory_bytes: Option<u64>,
    pub quick: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct HeapComparison {
    pub pool: String,
    pub recorded_conf: String,
    /// The kernel's figure, which includes the recorder.
    pub recorded_peak_rss_bytes: Option<u64>,
    pub capacity_bytes: Option<u64>,
    pub events: u64,
    pub threads: u64,
    pub fidelity: HeapFidelity,
    pub baseline: HeapTrial,
    /// In the order in which they were asked for, or after a search from the lowest peak.
    pub results: Vec<HeapTrial>,
    /// The results that lower the peak by enough to be worth using, the best first.
    pub fixes: Vec<HeapTrial>,
    /// The result that leaves the least at the end, if that is much less and its peak is no higher.
    pub lowest_at_end: Option<HeapTrial>,
    /// How many processors the run had, if this machine has another number.
    pub other_processors: Option<u32>,
    pub skipped: Vec<Skipped>,
    pub missing: Vec<Missing>,
    /// A sentence for each variable that the installed version of its allocator does not read.
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub is_search: bool,
    /// The time and the RSS of each census, without the recorder.
    #[serde(skip)]
    pub recorded_curve: Vec<(u64, u64)>,
}

/// A setting whose replay did not finish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub conf: String,
    pub reason: String,
}

/// About how much one replay of `pool` has to do, in events. A page to touch counts as four.
pub fn work(trace: &Trace, pool: &Pool) -> u64 {
    let kept = trace.pieces().iter().filter(|piece| !piece.is_outline);
    let peak_bytes = peak_rss(trace).map_or(u64::MAX, |peak| peak.bytes);
    sum(kept.filter_map(|piece| {
        let summary = trace.summary(piece);
        let own = summary.pool(pool.id)?;
        let bytes = own
            .sizes
            .iter()
            .map(|class| class.total_bytes.min(class.count.saturating_mul(peak_bytes)));
        Some(sum(own.counts).saturating_add(sum(bytes) >> 10))
    }))
}

impl HeapComparison {
    pub fn of(
        trace: &Trace,
        pool: &Pool,
        question: &HeapQuestion,
        progress: &Progress,
    ) -> Result<HeapComparison> {
        if let Some((reason, help)) = obstacle(trace, pool) {
            let message = format!("cannot replay the heap of {}: {reason}", trace.path().display());
            return Err(Error::usage(message, help));
        }
        let recorded = Recorded::of(trace, pool.id);
        let start_bytes = rehearse(&question.confs, &recorded.conf)?;

        let kept = trace.pieces().iter().filter(|piece| !piece.is_outline);
        let events =
            sum(kept.filter_map(|piece| Some(sum(trace.summary(piece).pool(pool.id)?.counts))));
        progress.expect(events.saturating_mul(1 + schedule::PROGRESS_WEIGHT));
        let survey = HeapSurvey::of(trace, pool.id);
        schedule::room_bytes(survey.most_heap_bytes(), question.most_memory_bytes)?;
        let mut script = Script::of(trace, pool.id, &survey, progress)?;
        let is_search = question.confs.is_empty();
        let (mut confs, mut missing) = (question.confs.clone(), Vec::new());
        if is_search {
            let duration_us = script.marks.last().map_or(0, |mark| mark.time_us);
            let (found, absent) = search::candidates(
                &recorded.conf,
                script.counts.seats,
                duration_us,
                question.quick,
            );
            let all = [recorded.conf.clone()].into_iter().chain(found);
            (confs, missing) = (all.map(|conf| (conf.to_string(), conf)).collect(), absent);
        }
        let mut distinct = vec![&recorded.conf];
        for (_, conf) in &confs {
            if !distinct.contains(&conf) {
                distinct.push(conf);
            }
        }
        let staged: Vec<Conf> = distinct.iter().map(|conf| recorded.staged(conf)).collect();
        let (room_bytes, played) =
            play_all(&script, &survey, &staged, question.most_memory_bytes, progress)?;

        let reason = |fault: &Fault| match fault {
            Fault::OverCap => {
                format!("it needs more than the {} that a replay may take here", size(room_bytes))
            }
            Fault::Failed(reason) => reason.clone(),
        };
        let recorded_conf = recorded.conf.to_string();
        let first = played[0].as_ref().map_err(|fault| failed(&recorded_conf, &reason(fault)))?;
        let recorded_peak_rss_bytes = peak_rss(trace).map(|peak| peak.bytes);
        if survey.levels.is_empty() {
            let heap_bytes =
                first.marks.iter().map(|mark| mark[0].saturating_sub(start_bytes)).max();
            let rest_bytes =
                recorded_peak_rss_bytes.unwrap_or(0).saturating_sub(heap_bytes.unwrap_or(0));
            script
                .marks
                .iter_mut()
                .for_each(|mark| mark.outside_bytes = rest_bytes.max(mark.outside_bytes));
        }
        let scale = Scale {
            script: &script,
            survey: &survey,
            recorded: &recorded.conf,
            start_bytes,
            capacity_bytes: question.capacity_bytes,
        };
        let baseline = scale.trial(&recorded_conf, &recorded.conf, first);
        let mut fidelity = HeapFidelity::of(trace, pool.id, &script, &recorded, &baseline);
        for (conf, played) in distinct.iter().zip(&played) {
            let has_timer = matches!(conf.family, Family::Jemalloc | Family::Mimalloc);
            if has_timer && played.as_ref().is_ok_and(|own| !own.report.follows_clock) {
                let caveat = format!(
                    "Under {conf}, the allocator saw real time, so its timers fired too seldom."
                );
                fidelity.doubt(Trust::Fair, caveat);
            }
        }
        // A replay that peaks above the run must not make a saving look larger.
        let before_bytes =
            baseline.peak_rss_bytes.min(fidelity.recorded_peak_rss_bytes.unwrap_or(u64::MAX));

        let (mut results, mut skipped) = (Vec::<HeapTrial>::new(), Vec::new());
        for (name, conf) in &confs {
            let reason = match &played[distinct.iter().position(|own| *own == conf).unwrap_or(0)] {
                Ok(played) if played.report.refused == 0 => {
                    let mut trial = scale.trial(name, conf, played);
                    trial.saved_bytes = before_bytes.saturating_sub(trial.peak_rss_bytes);
                    results.push(trial);
                    continue;
                }
                Ok(played) => {
                    format!("the allocator refused {}", counted(played.report.refused, "request"))
                }
                Err(fault) => reason(fault),
            };
            skipped.push(Skipped { conf: name.clone(), reason });
        }
        let ranking = Ranking {
            baseline: &baseline,
            least_bytes: ranking::least_saving_bytes(before_bytes, script.counts.threads)
                .max(fidelity.missed_bytes()),
            // A program may be linked to the allocator that it ran with, and then cannot be given another.
            may_change_allocator: !is_search || recorded.conf.family == Family::Glibc,
        };
        let (fixes, lowest_at_end) = (ranking.fixes(&results), ranking.lowest_at_end(&results));
        if is_search {
            results.sort_by_key(|own| own.peak_rss_bytes);
        }
        Ok(HeapComparison {
            pool: pool.name.clone(),
            recorded_conf,
            recorded_peak_rss_bytes,
            capacity_bytes: question.capacity_bytes,
            events: script.counts.events,
            threads: script.counts.threads,
            fidelity,
            baseline,
            results,
            fixes,
            lowest_at_end,
            other_processors: recorded.other_processors,
            skipped,
            missing,
            remarks: question.confs.iter().flat_map(|own| own.1.ignored()).collect(),
            is_search,
            recorded_curve: survey
                .levels
                .iter()
                .map(|own| (own.time_us, own.rss_bytes()))
                .collect(),
        })
    }

    /// Trimming from the program's own code, if that is worth it.
    pub fn trimming(&self) -> Option<&HeapTrial> {
        let least_bytes = ranking::least_saving_bytes(self.baseline.peak_rss_bytes, self.threads);
        self.results
            .iter()
            .find(|own| own.trim_every_us.is_some() && own.saved_bytes >= least_bytes)
    }
}

/// Starts each allocator once, so that a bad setting is refused before any long work. Returns what
/// the player holds itself.
fn rehearse(confs: &[(String, Conf)], recorded: &Conf) -> Result<u64> {
    for conf in confs.iter().map(|own| &own.1).chain([recorded]) {
        conf.library_path().map_err(|missing| Error::usage(missing.to_string(), missing.help()))?;
    }
    let empty = Script::empty()?;
    let start = |name: &str, conf: &Conf| match child::play(&empty, conf, u64::MAX, &|_| {}) {
        Ok(played) if !played.complaint.starts_with("<jemalloc>") => Ok(played.marks[0][1]),
        Ok(Played { complaint, .. }) | Err(Fault::Failed(complaint)) => {
            Err(failed(name, &complaint))
        }
        Err(Fault::OverCap) => Err(failed(name, "it took too much memory")),
    };
    confs.iter().try_for_each(|(name, conf)| start(name, conf).map(drop))?;
    start("default", &Conf::default())
}

fn failed(conf: &str, reason: &str) -> Error {
    let help = "check the setting against the allocator's manual; `--max-memory` sets what a replay may take";
    Error::usage(format!("cannot replay the heap under `{conf}`: {reason}"), help)
}

/// What keeps `pool` from being replayed here, and what to do about it.
pub fn obstacle(trace: &Trace, pool: &Pool) -> Option<(&'static str, &'static str)> {
    let allocations = trace.pool_summary(pool.id).map_or(0, |own| own.count(Kind::Allocate));
    Some(match () {
        _ if trace.meta().description(pool.id).sample_interval_bytes.is_some() => (
            "it is a light heap, which holds only a sample of the requests",
            "record again with `--heap exact`",
        ),
        _ if is_prelude(pool) => (
            "the heap was recorded only until tensors appeared",
            "record again with `--pools heap,tensors`",
        ),
        _ if allocations == 0 || !trace.has(Columns::ADDRESS) => (
            "the trace has no allocations with addresses",
            "record the program with `poolscope record`",
        ),
        _ if !child::can_play() => (
            "a replay runs real allocators, which needs the poolscope executable on Linux",
            "run `poolscope replay` on a Linux machine like the one that made the trace",
        ),
        _ => return None,
    })
}
