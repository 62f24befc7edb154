//! A pool's extremes within each phase and step.
//!
//! The spans' edges cut the trace into stretches. Each event is counted once, in its stretch, and a
//! span then joins its stretches, so the work does not grow with how deeply spans nest.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::chunk::Runs;
use poolscope_schema::{Columns, Kind, PoolId};
use serde::{Deserialize, Serialize};

use super::openings::allocated_before;
use crate::analysis::phases;
use crate::scan::{Coverage, Filter, Progress, Scratch, Selection, Stats, fold_pieces, least};
use crate::trace::{Piece, Trace};

/// Extremes range over the totals after each event inside the span, and are `None` without events.
/// A span of one thread has only that thread's events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpanStats {
    pub allocations: u64,
    pub least_allocated_bytes: Option<u64>,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_active_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// A budget took events or spans that may belong here, so the counts and the peaks are lower bounds.
    pub incomplete: bool,
}

impl SpanStats {
    fn join(self, other: SpanStats) -> SpanStats {
        SpanStats {
            allocations: self.allocations.saturating_add(other.allocations),
            least_allocated_bytes: least(self.least_allocated_bytes, other.least_allocated_bytes),
            peak_allocated_bytes: self.peak_allocated_bytes.max(other.peak_allocated_bytes),
            peak_active_bytes: self.peak_active_bytes.max(other.peak_active_bytes),
            peak_reserved_bytes: self.peak_reserved_bytes.max(other.peak_reserved_bytes),
            incomplete: self.incomplete || other.incomplete,
        }
    }
}

impl From<Stats> for SpanStats {
    fn from(stats: Stats) -> SpanStats {
        SpanStats {
            allocations: stats.count(Kind::Allocate),
            least_allocated_bytes: stats.least_allocated_bytes,
            peak_allocated_bytes: stats.peak_allocated.map(|peak| peak.bytes),
            peak_active_bytes: stats.peak_active_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            incomplete: false,
        }
    }
}

/// All the spans of one phase, together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhaseReport {
    pub name: String,
    /// With the phases around it, as in `train/forward`.
    pub path: String,
    /// How often the phase was entered.
    pub entered: u64,
    /// The allocated total as it was first entered.
    #[serde(default)]
    pub opening_allocated_bytes: Option<u64>,
    #[serde(flatten)]
    pub stats: SpanStats,
}

/// The phases in which `filter` selects events of `pool`, in the order in which they first began.
pub fn phase_reports(
    trace: &Trace,
    pool: PoolId,
    filter: &Filter,
    progress: &Progress,
) -> Vec<PhaseReport> {
    let meta = trace.meta();
    let (mut reports, mut by_path) = (Vec::new(), HashMap::default());
    if meta.spans.iter().all(|span| span.step.is_some()) {
        return reports;
    }
    let (stats, mut first_seqs) = (filtered_span_stats(trace, pool, filter, progress), Vec::new());
    for (index, (span, stats)) in meta.spans.iter().zip(stats).enumerate() {
        if span.step.is_some() || (stats == SpanStats::default() && !filter.takes_any_place()) {
            continue;
        }
        let path = phases::path(meta, Some(index)).unwrap_or_default();
        let at = *by_path.entry(path).or_insert_with_key(|path| {
            let (name, path) = (span.name.clone(), path.clone());
            let (opening_allocated_bytes, stats) = Default::default();
            reports.push(PhaseReport { name, path, entered: 0, opening_allocated_bytes, stats });
            first_seqs.push(span.begin.seq);
            reports.len() - 1
        });
        reports[at].entered += 1;
        reports[at].stats = reports[at].stats.join(stats);
    }
    for (report, bytes) in reports.iter_mut().zip(allocated_before(trace, pool, &first_seqs)) {
        report.opening_allocated_bytes = bytes;
    }
    reports.retain(|report| report.stats != SpanStats::default());
    let was_thinned = meta.history_was_thinned();
    reports.iter_mut().for_each(|report| report.stats.incomplete |= was_thinned);
    reports
}

/// For each of the trace's spans, what `pool` did in it.
pub(super) fn filtered_span_stats(
    trace: &Trace,
    pool: PoolId,
    filter: &Filter,
    progress: &Progress,
) -> Vec<SpanStats> {
    let cuts = Cuts::of(trace, pool, filter);
    let add = |found: &mut Found, piece: &Piece, scratch: &mut Scratch| {
        cuts.add_piece(found, piece, scratch);
    };
    let found = fold_pieces(filter.pieces(trace), progress, Vec::new, add, Vec::extend);
    let mut leaves = vec![SpanStats::default(); cuts.stretches];
    found.into_iter().for_each(|(at, stats)| leaves[at] = leaves[at].join(stats));
    let tree = Tree::over(leaves);
    let stats_of = |span: &crate::trace::Span| {
        let (lane, seqs) = (&cuts.lanes[&span.thread], span.seqs());
        tree.join(lane.stretch_of(seqs.start)..lane.stretch_of(seqs.end))
    };
    trace.meta().spans.iter().map(stats_of).collect()
}

/// Parts of stretches, each with the stretch's number.
type Found = Vec<(usize, SpanStats)>;

/// The edges of the process-wide spans, or of one thread's.
#[derive(Default)]
struct Lane {
    edges: Vec<u64>,
    first_stretch: usize,
}

impl Lane {
    fn stretch_of(&self, seq: u64) -> usize {
        self.first_stretch + self.edges.partition_point(|&edge| edge <= seq)
    }

    /// The id at which the next stretch begins.
    fn end_of(&self, stretch: usize) -> u64 {
        self.edges.get(stretch - self.first_stretch).copied().unwrap_or(u64::MAX)
    }
}

struct Cuts<'a> {
    trace: &'a Trace,
    pool: PoolId,
    filter: &'a Filter,
    lanes: BTreeMap<Option<u32>, Lane>,
    stretches: usize,
}

impl<'a> Cuts<'a> {
    fn of(trace: &'a Trace, pool: PoolId, filter: &'a Filter) -> Cuts<'a> {
        let mut lanes = BTreeMap::from([(None, Lane::default())]);
        for span in &trace.meta().spans {
            lanes.entry(span.thread).or_default().edges.extend([span.begin.seq, span.seqs().end]);
        }
        let mut stretches = 0;
        for lane in lanes.values_mut() {
            lane.edges.sort_unstable();
            lane.edges.dedup();
            lane.first_stretch = stretches;
            stretches += lane.edges.len() + 1;
        }
        Cuts { trace, pool, filter, lanes, stretches }
    }

    fn add_piece(&self, found: &mut Found, piece: &Piece, scratch: &mut Scratch) {
        let (coverage, summary) = (self.filter.coverage(piece), self.trace.summary(piece));
        let wanted = coverage != Coverage::Nothing && self.filter.matches_pool(self.pool);
        let Some(own) = summary.pool(self.pool).filter(|_| wanted) else {
            return;
        };
        let whole = coverage == Coverage::Everything && self.filter.takes_any_kind_and_size();
        let touched = |lane: &Lane| {
            lane.stretch_of(piece.seqs.start)..lane.stretch_of(piece.seqs.end - 1) + 1
        };
        let process = &self.lanes[&None];
        let summarized = whole && touched(process).len() == 1;
        if summarized {
            found.push((touched(process).start, Stats::from(own).into()));
        }
        if piece.is_outline {
            let nothing = SpanStats::default();
            let lanes = self.lanes.values().skip(usize::from(summarized));
            found.extend(
                lanes.flat_map(touched).map(|at| (at, SpanStats { incomplete: true, ..nothing })),
            );
            if whole {
                // The outline still knows where its own peak was.
                let peak_allocated_bytes = Some(own.peak_allocated.bytes);
                let stats = SpanStats { peak_allocated_bytes, ..nothing };
                found.push((process.stretch_of(own.peak_allocated.seq), stats));
            }
        } else if !summarized || self.lanes.len() > 1 {
            self.add_events(found, piece, !summarized, scratch);
        }
    }

    fn add_events(&self, found: &mut Found, piece: &Piece, process: bool, scratch: &mut Scratch) {
        let by_thread = self.lanes.len() > 1;
        let columns =
            self.filter.columns() | if by_thread { Columns::THREAD } else { Columns::NONE };
        let Some(batch) = self.trace.batch(piece, columns, &mut scratch.decoder) else { return };
        let Some(selection) = Selection::new(batch, self.pool, self.filter, &mut scratch.curve)
        else {
            return;
        };
        // Threads take turns, and each turn would otherwise be a part of its own.
        let mut parts: BTreeMap<usize, SpanStats> = BTreeMap::new();
        let mut add = |lane: &Lane, mut range: Range<usize>| {
            while !range.is_empty() {
                let stretch = lane.stretch_of(batch.seq(range.start));
                let end = batch.index_of(lane.end_of(stretch)).clamp(range.start + 1, range.end);
                let part = parts.entry(stretch).or_default();
                *part = part.join(selection.stats(range.start..end).into());
                range.start = end;
            }
        };
        let no_threads = Runs::default();
        for place in self.filter.places(batch) {
            if process {
                add(&self.lanes[&None], place.clone());
            }
            for (run, thread) in if by_thread { &batch.thread } else { &no_threads }.spans(place) {
                if let Some(lane) = thread.and_then(|id| self.lanes.get(&Some(id as u32))) {
                    add(lane, run);
                }
            }
        }
        found.extend(parts);
    }
}

/// Joins any range of stretches in logarithmic time. Node `n` joins nodes `2n` and `2n + 1`, and
/// the second half are the leaves.
struct Tree(Vec<SpanStats>);

impl Tree {
    fn over(mut nodes: Vec<SpanStats>) -> Tree {
        let leaves = nodes.len();
        nodes.extend_from_within(..);
        for node in (1..leaves).rev() {
            nodes[node] = nodes[2 * node].join(nodes[2 * node + 1]);
        }
        Tree(nodes)
    }

    fn join(&self, leaves: Range<usize>) -> SpanStats {
        let (mut from, mut to) = (leaves.start + self.0.len() / 2, leaves.end + self.0.len() / 2);
        let mut joined = SpanStats::default();
        while from < to {
            if from % 2 == 1 {
                joined = joined.join(self.0[from]);
            }
            if to % 2 == 1 {
                joined = joined.join(self.0[to - 1]);
            }
            (from, to) = (from.div_ceil(2), to / 2);
        }
        joined
    }
}
