//! A heap's resident pages at one census: which are idle, why, and whose blocks pin them.
//!
//! A heap has no segments to report. Its extent is taken from the census instead, and whatever is
//! resident there and in no live block is idle.

mod areas;
mod pinners;

use poolscope_schema::fact::Allocator;
use poolscope_schema::note::Block;
use poolscope_schema::{PoolId, StackId};
use serde::Serialize;

pub use areas::{Area, Cell};
pub use pinners::Pinner;

use crate::analysis::process::heap::CensusRef;
use crate::analysis::reach::is_prelude;
use crate::analysis::state::{States, sum, totals_before};
use crate::trace::Trace;

/// Less idle memory than this, or than a tenth of RSS, is not worth a word.
const TRIFLE_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum IdleKind {
    /// Each thread's arena keeps its own free memory, which no other thread can use.
    Arenas,
    /// Live blocks keep the memory around them from going back.
    Pinned,
    /// Free memory above the last live block, which glibc has not trimmed.
    Top,
    /// Whole free pages that another allocator keeps for later.
    Dirty,
}

/// A heap's idle memory by kind. The four kinds add up to `bytes`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Idle {
    pub bytes: u64,
    /// What all arenas but the one with the most hold.
    pub arenas_bytes: u64,
    pub pinned_bytes: u64,
    pub top_bytes: u64,
    pub dirty_bytes: u64,
    /// How many of glibc's arenas have idle memory.
    pub arenas: u64,
}

impl Idle {
    /// The kinds that there is any of, the largest first.
    pub fn kinds(&self) -> Vec<(IdleKind, u64)> {
        let mut kinds = vec![
            (IdleKind::Arenas, self.arenas_bytes),
            (IdleKind::Pinned, self.pinned_bytes),
            (IdleKind::Top, self.top_bytes),
            (IdleKind::Dirty, self.dirty_bytes),
        ];
        kinds.retain(|kind| kind.1 > 0);
        kinds.sort_by_key(|kind| std::cmp::Reverse(kind.1));
        kinds
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct HeapPages {
    /// Where the census stands.
    pub seq: u64,
    pub time_us: u64,
    pub rss_bytes: u64,
    /// The allocator in a word, such as `glibc`.
    pub allocator: &'static str,
    pub allocated_bytes: u64,
    pub idle: Idle,
    /// The largest kind of idle memory.
    pub kind: Option<IdleKind>,
    /// The longest stretch that is resident and idle.
    pub largest_idle_bytes: u64,
    /// Most idle memory first.
    pub pinners: Vec<Pinner>,
    /// The idle memory of all of them, listed or not.
    pub pinners_bytes: u64,
    /// Live blocks whose places are not known. They are counted as idle.
    pub unplaced_bytes: u64,
    /// Live blocks to which glibc gave mappings of their own. They are in no area, and pin nothing.
    pub apart_bytes: u64,
    /// By address.
    #[serde(skip)]
    pub areas: Vec<Area>,
    #[serde(skip)]
    pub cell_bytes: u64,
}

/// As much of a live block as is needed here, since there may be many millions.
#[derive(Debug, Clone, Copy)]
struct Live {
    address: u64,
    end: u64,
    request_bytes: u32,
    thread: u32,
    stack: Option<StackId>,
}

/// An allocator's name, if it is one of those that serve malloc and whose pages can be found.
fn allocator_name(allocator: Allocator) -> Option<&'static str> {
    match allocator {
        Allocator::Glibc => Some("glibc"),
        Allocator::Jemalloc => Some("jemalloc"),
        Allocator::Tcmalloc => Some("tcmalloc"),
        Allocator::Mimalloc => Some("mimalloc"),
        _ => None,
    }
}

/// The trace's heap, if every block of it was recorded for the whole run.
pub fn exact_heap(trace: &Trace) -> Option<PoolId> {
    let meta = trace.meta();
    let mut heaps = meta.pools_where(|own| own.is_heap() && own.sample_interval_bytes.is_none());
    heaps.find(|pool| !is_prelude(pool)).map(|pool| pool.id)
}

/// True if so much idle memory matters in a process of this size.
pub fn is_much_idle(idle_bytes: u64, rss_bytes: u64) -> bool {
    idle_bytes >= TRIFLE_BYTES.max(rss_bytes / 10)
}

impl HeapPages {
    /// At the census nearest to the event `seq`, with at most `limit` call sites. `None` unless `pool`
    /// is the [`exact_heap`], and a census can be joined with its blocks.
    pub fn near(trace: &Trace, pool: PoolId, seq: u64, limit: usize) -> Option<HeapPages> {
        exact_heap(trace).filter(|&heap| heap == pool)?;
        // Of several with no event between them, the last has seen the most pages touched.
        let all = CensusRef::all(trace).into_iter().rev();
        HeapPages::at(trace, pool, &all.min_by_key(|own| own.seq().abs_diff(seq))?, limit)
    }

    /// At the census nearest to this time.
    pub fn near_time(trace: &Trace, time_us: u64, limit: usize) -> Option<HeapPages> {
        let all = CensusRef::all(trace).into_iter();
        let census = all.min_by_key(|own| own.time_us().abs_diff(time_us))?;
        HeapPages::at(trace, exact_heap(trace)?, &census, limit)
    }

    /// At the highest census or one of the last two, whichever has the most beyond its live blocks.
    /// `None` unless that much idle memory matters, and most of it has been idle for a while.
    pub fn most_idle(trace: &Trace, limit: usize) -> Option<HeapPages> {
        let (pool, all) = (exact_heap(trace)?, CensusRef::all(trace));
        let beyond = |own: &CensusRef| {
            let totals = totals_before(trace, pool, own.seq()).unwrap_or_default();
            let held_bytes = own.rss_bytes().min(totals.reserved_bytes.unwrap_or(u64::MAX));
            held_bytes.saturating_sub(totals.allocated_bytes)
        };
        let highest = all.iter().max_by_key(|own| own.rss_bytes());
        let mut candidates: Vec<_> =
            all.iter().rev().take(2).chain(highest).map(|own| (own, beyond(own))).collect();
        candidates.retain(|(census, bytes)| is_much_idle(*bytes, census.rss_bytes()));
        candidates.sort_by_key(|own| std::cmp::Reverse(own.1));
        let mut weighed = candidates
            .into_iter()
            .map(|(census, bytes)| (census, bytes, census.lately_freed_bytes(trace)));
        let (census, _, fresh_bytes) =
            weighed.find(|(_, bytes, fresh_bytes)| *fresh_bytes <= bytes / 2)?;
        HeapPages::at(trace, pool, census, limit).filter(|own| {
            is_much_idle(own.idle.bytes, own.rss_bytes) && fresh_bytes <= own.idle.bytes / 2
        })
    }

    /// False if little is idle, and most live bytes lie outside the areas.
    pub fn is_worth_drawing(&self) -> bool {
        self.apart_bytes <= self.allocated_bytes / 2
            || is_much_idle(self.idle.bytes, self.rss_bytes)
    }

    fn at(trace: &Trace, pool: PoolId, census: &CensusRef, limit: usize) -> Option<HeapPages> {
        let allocator = trace.meta().description(pool).allocator;
        let (name, is_glibc) = (allocator_name(allocator)?, allocator == Allocator::Glibc);
        // glibc keeps a word in front of each block.
        let header_bytes = if is_glibc { 8 } else { 0 };
        let add = |all: &mut Vec<Live>, block: &Block| {
            all.push(Live {
                address: block.address.saturating_sub(header_bytes),
                end: block.address.saturating_add(block.block_bytes),
                request_bytes: block.size_bytes.try_into().unwrap_or(u32::MAX),
                thread: block.thread.unwrap_or(0),
                stack: block.stack,
            });
        };
        let merge = |mut all: Vec<Live>, more: Vec<Live>| {
            all.extend(more);
            all
        };
        let (state, mut blocks) =
            States::new(trace, pool).fold(census.seq(), Vec::new, add, merge).ok()?;
        blocks.sort_unstable_by_key(|block| block.address);

        let swept = areas::sweep(trace, census, &blocks, is_glibc)?;
        let unplaced_bytes = sum([state.unlisted_bytes, state.summed_bytes()]);
        if unplaced_bytes > swept.idle.bytes / 4 {
            return None;
        }
        Some(HeapPages {
            seq: census.seq(),
            time_us: census.time_us(),
            rss_bytes: census.rss_bytes(),
            allocator: name,
            allocated_bytes: state.totals.allocated_bytes,
            idle: swept.idle,
            kind: swept.idle.kinds().first().map(|kind| kind.0),
            largest_idle_bytes: swept.largest_idle_bytes,
            pinners: pinners::rank(trace, pool, &blocks, &swept.pins, limit),
            pinners_bytes: sum(swept.pins.iter().map(|pin| pin.1)),
            unplaced_bytes,
            apart_bytes: swept.apart_bytes,
            areas: swept.areas,
            cell_bytes: swept.cell_bytes,
        })
    }
}
