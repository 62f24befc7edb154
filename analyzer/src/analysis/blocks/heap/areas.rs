//! Goes through a heap's resident pages and its live blocks together, by address.

use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::fact::{Contents, Pages, RegionKind};

use super::{Idle, Live};
use crate::analysis::process::heap::{CensusRef, PageMap};
use crate::analysis::state::{PoolState, sum};
use crate::trace::Trace;

/// About how many cells all the areas have together.
const CELLS: u64 = 12_000;
/// An allocator's mappings are cut into areas where this much in a row is not resident.
const BREAK_BYTES: u64 = 4 << 20;
/// An arena with less idle memory is not counted among those that have some.
const LEAST_ARENA_BYTES: u64 = 256 << 10;

/// A stretch of a heap, from its first resident page to its last.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Area {
    pub address: u64,
    pub size_bytes: u64,
    /// It is glibc's main arena.
    pub is_main: bool,
    /// In another of glibc's arenas, the thread that made most of its blocks.
    pub thread: Option<u32>,
    pub live_bytes: u64,
    pub idle_bytes: u64,
    pub cells: Vec<Cell>,
}

/// The resident bytes of some pages. The rest of them is not resident.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cell {
    pub live_bytes: u64,
    pub idle_bytes: u64,
    /// The idle memory that the blocks which begin here pin.
    pub pinned_bytes: u64,
}

#[derive(Default)]
pub(super) struct Swept {
    pub areas: Vec<Area>,
    pub cell_bytes: u64,
    pub idle: Idle,
    pub largest_idle_bytes: u64,
    /// The live blocks outside all of glibc's arenas.
    pub apart_bytes: u64,
    /// The index of a block, and idle bytes that it pins. A block's entries follow one another.
    pub pins: Vec<(usize, u64)>,
}

/// `blocks` are by address. `None` if the census shows no heap.
pub(super) fn sweep(
    trace: &Trace,
    census: &CensusRef,
    blocks: &[Live],
    is_glibc: bool,
) -> Option<Swept> {
    let pages = census.pages(trace);
    let regions = pages.regions.iter();
    let resident = PageMap::new(regions.flat_map(|own| own.resident.ranges(own, pages.page_bytes)));
    let (resident, extents) = match is_glibc {
        true => (resident, arenas(&pages)),
        false => mappings(trace, census, &pages, &resident)?,
    };
    let inside = PageMap::new(extents.iter().map(|own| own.0.clone()));
    let is_apart = |block: &&Live| {
        is_glibc
            && block.end - block.address >= pages.page_bytes / 2
            && inside.within(block.address..block.end).next().is_none()
    };
    let apart_bytes = sum(blocks.iter().filter(is_apart).map(|block| block.end - block.address));
    let trimmed = |(range, is_main): (Range<u64>, bool)| {
        let (first, last) =
            (resident.within(range.clone()).next()?, resident.within(range).last()?);
        Some((first.start..last.end, is_main))
    };
    let extents: Vec<_> = extents.into_iter().filter_map(trimmed).collect();
    let whole_bytes = sum(extents.iter().map(|(range, _)| range.end - range.start));
    let page_bytes = pages.page_bytes.max(1);
    let cell_bytes = (whole_bytes / CELLS).checked_next_power_of_two()?.max(page_bytes);

    let mut sweep = Sweep {
        swept: Swept { cell_bytes, apart_bytes, ..Swept::default() },
        resident: &resident,
        blocks,
        page_bytes: (!is_glibc).then_some(page_bytes),
    };
    // One arena can have several areas, and the thread that uses it tells which.
    let mut arenas = HashMap::<(bool, Option<u32>, u64), Idle>::default();
    for (range, is_main) in extents {
        let (area, idle) = sweep.area(range, is_main);
        let is_known = !is_glibc || is_main || area.thread.is_some();
        let key = (is_main, area.thread, if is_known { 0 } else { area.address });
        let own = arenas.entry(key).or_default();
        own.bytes = own.bytes.saturating_add(idle.bytes);
        own.pinned_bytes = own.pinned_bytes.saturating_add(idle.pinned_bytes);
        sweep.swept.areas.push(area);
    }
    let bytes = sum(arenas.values().map(|own| own.bytes));
    let largest = arenas.values().max_by_key(|own| (own.bytes, own.pinned_bytes))?;
    let unpinned_bytes = largest.bytes - largest.pinned_bytes;
    let is_counted = |own: &&Idle| is_glibc && own.bytes >= LEAST_ARENA_BYTES;
    let idle = Idle {
        bytes,
        arenas_bytes: bytes - largest.bytes,
        pinned_bytes: largest.pinned_bytes,
        top_bytes: if is_glibc { unpinned_bytes } else { 0 },
        dirty_bytes: if is_glibc { 0 } else { unpinned_bytes },
        arenas: arenas.values().filter(is_counted).count() as u64,
    };
    Some(Swept { idle, ..sweep.swept })
}

type Extents = Vec<(Range<u64>, bool)>;

fn arenas(pages: &Pages) -> Extents {
    let own = pages
        .regions
        .iter()
        .filter(|own| matches!(own.kind, RegionKind::Break | RegionKind::Arena));
    own.map(|own| {
        (own.address..own.address.saturating_add(own.size_bytes), own.kind == RegionKind::Break)
    })
    .collect()
}

/// The resident pages in what another allocator took from the system, and their clusters.
fn mappings(
    trace: &Trace,
    census: &CensusRef,
    pages: &Pages,
    resident: &PageMap,
) -> Option<(PageMap, Extents)> {
    let meta = trace.meta();
    let mut taken: Vec<_> =
        arenas(pages).into_iter().filter(|own| own.1).map(|own| own.0).collect();
    let is_own = |pool| meta.description(pool).contents == Contents::HeapMappings;
    for pool in meta.mappings.iter().filter(|pool| is_own(pool.id)) {
        let blocks = PoolState::at(trace, pool.id, census.seq()).ok()?.blocks;
        taken.extend(
            blocks.iter().map(|own| own.address..own.address.saturating_add(own.block_bytes)),
        );
    }
    let own = PageMap::new(taken.into_iter().flat_map(|range| resident.within(range)));
    let mut extents = Extents::new();
    for run in own.runs() {
        match extents.last_mut() {
            Some((last, _)) if run.start - last.end < BREAK_BYTES => last.end = run.end,
            _ => extents.push((run.clone(), false)),
        }
    }
    Some((own, extents))
}

struct Sweep<'a> {
    swept: Swept,
    resident: &'a PageMap,
    blocks: &'a [Live],
    /// For an allocator that can give back any free page. glibc gives back only its top by itself.
    page_bytes: Option<u64>,
}

impl Sweep<'_> {
    fn area(&mut self, range: Range<u64>, is_main: bool) -> (Area, Idle) {
        let size_bytes = range.end - range.start;
        let cells = vec![Cell::default(); size_bytes.div_ceil(self.swept.cell_bytes) as usize];
        let mut area = Area { address: range.start, size_bytes, is_main, cells, ..Area::default() };
        let first = self.blocks.partition_point(|block| block.end <= range.start);
        let last = self.blocks.partition_point(|block| block.address < range.end);
        let (mut at, mut pinned_bytes) = (range.start, 0);
        let mut threads = HashMap::<u32, u64>::default();
        for index in first..=last.max(first) {
            let above = self.blocks.get(index).filter(|_| index < last);
            let gap = at..above.map_or(range.end, |block| block.address.clamp(at, range.end));
            let gap_bytes = self.count(&mut area, gap.clone(), false);
            let (below_bytes, above_bytes) = match self.page_bytes {
                _ if gap_bytes == 0 => (0, 0),
                None => (0, gap_bytes),
                Some(page) => {
                    let low = gap.start.div_ceil(page).saturating_mul(page).min(gap.end);
                    let high = (gap.end / page * page).max(low);
                    let within = |range| self.resident.bytes_within(range);
                    (within(gap.start..low), within(high..gap.end))
                }
            };
            if index > first {
                pinned_bytes += self.pin(&mut area, index - 1, below_bytes);
            }
            if let Some(block) = above {
                pinned_bytes += self.pin(&mut area, index, above_bytes);
                at = block.end.clamp(gap.end, range.end);
                self.count(&mut area, gap.end..at, true);
                if !is_main && self.page_bytes.is_none() {
                    *threads.entry(block.thread).or_default() += 1;
                }
            }
        }
        area.thread = threads.into_iter().max_by_key(|own| (own.1, own.0)).map(|own| own.0);
        let idle = Idle { bytes: area.idle_bytes, pinned_bytes, ..Idle::default() };
        (area, idle)
    }

    /// Adds the resident part of `range` to the area, and returns its size.
    fn count(&mut self, area: &mut Area, range: Range<u64>, is_live: bool) -> u64 {
        let (cell_bytes, mut total) = (self.swept.cell_bytes, 0);
        for part in self.resident.within(range) {
            let (mut at, end) = (part.start - area.address, part.end - area.address);
            total += end - at;
            if !is_live {
                self.swept.largest_idle_bytes = self.swept.largest_idle_bytes.max(end - at);
            }
            while at < end {
                let bytes = (cell_bytes - at % cell_bytes).min(end - at);
                let cell = &mut area.cells[(at / cell_bytes) as usize];
                *(if is_live { &mut cell.live_bytes } else { &mut cell.idle_bytes }) += bytes;
                at += bytes;
            }
        }
        *(if is_live { &mut area.live_bytes } else { &mut area.idle_bytes }) += total;
        total
    }

    fn pin(&mut self, area: &mut Area, index: usize, bytes: u64) -> u64 {
        if bytes > 0 {
            self.swept.pins.push((index, bytes));
            let offset = self.blocks[index].address.saturating_sub(area.address);
            if let Some(cell) = area.cells.get_mut((offset / self.swept.cell_bytes) as usize) {
                cell.pinned_bytes += bytes;
            }
        }
        bytes
    }
}
