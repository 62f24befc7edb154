//! One pass over all the censuses, for a replay of the heap.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::fact::{Pages, RegionKind};
use poolscope_schema::{Columns, PoolId};

use super::PageMap;
use crate::analysis::process::book::{Detail, Placed};
use crate::analysis::process::censuses::{Taken, high_water};
use crate::analysis::process::estimate;
use crate::analysis::process::join::{Between, join};
use crate::analysis::process::ledger::Ledger;
use crate::analysis::process::parts::Part;
use crate::analysis::process::tally::{Owner, Tally};
use crate::analysis::state::sum;
use crate::trace::Trace;

/// A smaller block is taken to be touched all over.
pub const LARGE_BYTES: u64 = 16 << 10;
/// A few seconds of joining. Beyond that, censuses are passed over evenly.
const MOST_JOINED_ENTRIES: usize = 20_000_000;

/// A process's RSS at one moment, in three parts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Level {
    pub seq: u64,
    pub time_us: u64,
    /// The heap's resident pages, live or idle.
    pub heap_bytes: u64,
    /// The part of those that is in live blocks.
    pub live_bytes: u64,
    pub outside_bytes: u64,
    pub recorder_bytes: u64,
    /// No census caught this peak, so its parts are estimated from the events.
    pub is_estimate: bool,
}

impl Level {
    /// What RSS would have been without the recorder.
    pub fn rss_bytes(&self) -> u64 {
        self.heap_bytes.saturating_add(self.outside_bytes)
    }
}

/// A large block of which the first census that saw it found some pages untouched.
#[derive(Debug, Clone, Default)]
pub struct Sighted {
    pub block_bytes: u64,
    pub born_us: u64,
    /// The time of each census that found more pages than the last, and the block's touched
    /// offsets then.
    pub sightings: Vec<(u64, Vec<Range<u64>>)>,
    pub touched_bytes: u64,
    pub last_seen_us: u64,
}

#[derive(Debug, Default)]
pub struct HeapSurvey {
    /// In order of both sequence and time. Those whose events a budget took are left out.
    pub levels: Vec<Level>,
    /// By the event that allocated each.
    pub sighted: HashMap<u64, Sighted>,
    /// The sizes of the large blocks that were found touched all over.
    pub whole_sizes: HashSet<u64>,
    /// The executable and the libraries by file name, each with its resident bytes.
    pub modules: HashMap<String, u64>,
}

impl HeapSurvey {
    pub fn of(trace: &Trace, heap: PoolId) -> HeapSurvey {
        let (every, begins) = (Taken::all(trace), trace.detail_begins().unwrap_or(0));
        let all = &every[every.partition_point(|own| own.seq < begins)..];
        let highest = (0..all.len()).max_by_key(|&index| all[index].census.rss_bytes);
        let seqs: Vec<u64> = all.iter().map(|own| own.seq).collect();
        let (mut survey, mut levels) = (HeapSurvey::default(), Vec::new());
        let (mut joined, mut whole) = (0, HashSet::default());
        Ledger::walk(trace, &seqs, Detail::All, |index, ledger| {
            let is_due = joined <= MOST_JOINED_ENTRIES / all.len() * index;
            if !is_due && Some(index) != highest && index + 1 < all.len() {
                return;
            }
            joined += ledger.entries();
            let (taken, layers) = (&all[index], ledger.layers());
            let pages = taken.pages(trace);
            if pages.regions.is_empty() {
                return;
            }
            let mut tally = join(trace, &layers, &pages, &Between::default());
            tally.top_up(taken.census.rss_bytes);
            levels.push(level(trace, heap, &tally, taken.seq, taken.time_us));
            if let Some(layer) = layers.iter().find(|layer| layer.rules.pool == heap) {
                whole = survey.sight(&layer.placed, &pages, taken.time_us, &whole);
            }
            if Some(index) == highest {
                survey.modules = modules(&pages);
            }
        });

        let seen_bytes = every.iter().map(|own| own.census.rss_bytes).max().unwrap_or(u64::MAX);
        if let Some(mark) = high_water(trace).filter(|own| own.bytes - own.bytes / 100 > seen_bytes)
        {
            let peak = estimate::at_mark(
                trace,
                &mark,
                estimate::place_of(trace, &mark),
                &every,
                Detail::All,
            );
            let time_us = trace.time_of(peak.seq).map_or(mark.by_us, |us| us.min(mark.by_us));
            let (level, unexplained) = level(trace, heap, &peak.tally, peak.seq, time_us);
            let is_replayed = peak.seq >= begins && !levels.is_empty();
            levels
                .extend(is_replayed.then_some((Level { is_estimate: true, ..level }, unexplained)));
        }
        levels.sort_by_key(|(level, _)| (level.seq, level.time_us));
        survey.levels = settled(&levels);
        survey.find_births(trace);
        survey
    }

    pub fn most_heap_bytes(&self) -> u64 {
        self.levels.iter().map(|level| level.heap_bytes).max().unwrap_or(0)
    }

    /// `whole` are the blocks that the census before found touched all over. Returns those of this one.
    fn sight(
        &mut self,
        blocks: &[Placed],
        pages: &Pages,
        time_us: u64,
        whole: &HashSet<u64>,
    ) -> HashSet<u64> {
        let touched = PageMap::new(pages.regions.iter().flat_map(|region| {
            let runs = [&region.resident, &region.swapped];
            runs.into_iter().flat_map(|runs| runs.ranges(region, pages.page_bytes))
        }));
        let mut now_whole = HashSet::default();
        for block in blocks.iter().filter(|block| block.bytes >= LARGE_BYTES) {
            let touched_bytes = touched.bytes_within(block.range());
            if touched_bytes == block.bytes {
                self.whole_sizes.insert(block.bytes);
            }
            let is_new = !self.sighted.contains_key(&block.seq);
            if whole.contains(&block.seq) || (is_new && touched_bytes == block.bytes) {
                now_whole.insert(block.seq);
                continue;
            }
            let own = self.sighted.entry(block.seq).or_default();
            (own.block_bytes, own.last_seen_us) = (block.bytes, time_us);
            if is_new || touched_bytes > own.touched_bytes {
                let offsets = |run: Range<u64>| run.start - block.address..run.end - block.address;
                own.sightings.push((time_us, touched.within(block.range()).map(offsets).collect()));
                own.touched_bytes = touched_bytes;
            }
        }
        now_whole
    }

    fn find_births(&mut self, trace: &Trace) {
        let mut blocks: Vec<_> = self.sighted.iter_mut().collect();
        blocks.sort_unstable_by_key(|block| *block.0);
        let (mut left, mut decoder) = (&mut blocks[..], ChunkDecoder::default());
        for piece in trace.pieces() {
            let count = left.partition_point(|block| *block.0 < piece.seqs.end);
            let (here, later) = std::mem::take(&mut left).split_at_mut(count);
            left = later;
            if count > 0
                && let Some(batch) = trace.batch(piece, Columns::TIME, &mut decoder)
            {
                for (seq, block) in here {
                    block.born_us = batch.time_us.get(batch.index_of(**seq)).unwrap_or(0);
                }
            }
        }
    }
}

/// A level, and the unexplained bytes, which it leaves out.
fn level(trace: &Trace, heap: PoolId, tally: &Tally, seq: u64, time_us: u64) -> (Level, u64) {
    let is_in_heap = |pool| pool == heap || trace.meta().description(pool).draws_from == Some(heap);
    let is_live = |owner: &Owner| matches!(owner, Owner::Blocks { pool, .. } if is_in_heap(*pool));
    let live_bytes = sum(tally.0.iter().filter(|own| is_live(own.0)).map(|own| own.1.resident));
    let parts = tally.parts();
    let heap_bytes = live_bytes.saturating_add(parts.get(Part::Idle));
    let (recorder_bytes, unexplained) = (parts.recorder_bytes, parts.unexplained_bytes);
    let outside_bytes =
        parts.total().saturating_sub(sum([heap_bytes, recorder_bytes, unexplained]));
    let level = Level {
        seq,
        time_us,
        heap_bytes,
        live_bytes,
        outside_bytes,
        recorder_bytes,
        is_estimate: false,
    };
    (level, unexplained)
}

/// Unexplained memory that a neighbouring level has too lies outside the heap. The rest is taken for
/// blocks that came or went during the census: counting those outside would count them twice.
fn settled(levels: &[(Level, u64)]) -> Vec<Level> {
    let mut time_us = 0;
    let settle = |(index, &(level, unexplained)): (usize, &(Level, u64))| {
        let neighbours = [index.wrapping_sub(1), index + 1].map(|other| levels.get(other));
        let most_beside = neighbours.into_iter().flatten().map(|other| other.1).max();
        let lasting = unexplained.min(most_beside.unwrap_or(unexplained));
        time_us = level.time_us.max(time_us);
        Level {
            time_us,
            heap_bytes: level.heap_bytes.saturating_add(unexplained - lasting),
            outside_bytes: level.outside_bytes.saturating_add(lasting),
            ..level
        }
    };
    levels.iter().enumerate().map(settle).collect()
}

fn modules(pages: &Pages) -> HashMap<String, u64> {
    let mut modules = HashMap::<String, u64>::default();
    for region in pages.regions.iter().filter(|region| region.kind == RegionKind::Module) {
        let runs = region.resident.ranges(region, pages.page_bytes);
        let name = region.name.rsplit('/').next().unwrap_or_default();
        let bytes = modules.entry(name.to_owned()).or_default();
        *bytes = sum(runs.map(|run| run.end - run.start).chain([*bytes]));
    }
    modules
}
