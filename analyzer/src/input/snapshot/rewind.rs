//! Finds the state at the start of a history. A snapshot lists only the state at its end, so the
//! entries are undone from last to first.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};

use super::device::{Device, History};
use super::entries::{Action, Entry};
use super::ranges::{Ranges, end};
use super::sizing::Sizing;
use crate::pytorch_settings::{DEFAULT_LARGE_SEGMENT_BYTES, GRANULE_BYTES, SMALL_REQUEST_BYTES};

/// The opening state, and what the end of the history tells about single entries, by their index.
#[derive(Default)]
pub struct Rewound {
    /// By address.
    pub blocks: Vec<Block>,
    pub ranges: Ranges,
    /// The block sizes of allocations that are still live at the end.
    pub listed_sizes: HashMap<usize, u64>,
    /// Frees that did complete, though no entry says so.
    pub silently_completed: HashSet<usize>,
    /// The kind and the private pool of the range that an entry reserves.
    pub reserved: HashMap<usize, (Flags, Option<u32>)>,
}

/// What is known of a block, going backward.
#[derive(Clone, Copy)]
enum Held {
    /// The block with this index in [`Device::blocks`].
    Listed { index: usize, is_pending: bool },
    /// The block that the entry with this index frees.
    Freed { index: usize, is_pending: bool },
}

pub fn rewind(device: &Device, history: History, sizing: &Sizing) -> Rewound {
    let mut rewound = Rewound::default();
    device.segments.iter().for_each(|&segment| rewound.ranges.insert(segment));
    let mut held: HashMap<u64, Held> = HashMap::default();
    for (index, block) in device.blocks.iter().enumerate() {
        let is_pending = block.flags.has(Flags::PENDING);
        held.insert(block.address, Held::Listed { index, is_pending });
    }

    // With `skip_actions`, a history can have completions and no requests.
    let (mut has_requests, mut has_allocations) = (false, false);
    let mut serves_small = false;
    // Unmapped pages whose pool only their size has suggested so far.
    let mut guessed = Ranges::default();
    for (index, entry) in history.iter().rev() {
        if matches!(entry.action, Action::FreeRequested | Action::FreeCompleted)
            && let Some(&pages) = guessed.at(entry.address)
        {
            let is_small = sizing.rounded(entry.size_bytes) <= SMALL_REQUEST_BYTES;
            let flags = Flags::EXPANDABLE.with(Flags::SMALL, is_small);
            guessed.remove(pages.address, pages.size_bytes);
            rewound.ranges.insert(Segment { flags, ..pages });
        }
        match entry.action {
            Action::Alloc => {
                match held.remove(&entry.address) {
                    Some(Held::Listed { index: listed, .. }) => {
                        rewound.listed_sizes.insert(index, device.blocks[listed].block_bytes);
                    }
                    Some(Held::Freed { .. }) => has_allocations = true,
                    None => {}
                }
                serves_small = sizing.rounded(entry.size_bytes) <= SMALL_REQUEST_BYTES;
            }
            Action::Oom => serves_small = entry.size_bytes <= SMALL_REQUEST_BYTES,
            Action::FreeCompleted => {
                held.insert(entry.address, Held::Freed { index, is_pending: true });
            }
            Action::FreeRequested => {
                has_requests = true;
                match held.get_mut(&entry.address) {
                    Some(Held::Listed { is_pending, .. } | Held::Freed { is_pending, .. })
                        if *is_pending =>
                    {
                        *is_pending = false;
                    }
                    _ => {
                        held.insert(entry.address, Held::Freed { index, is_pending: false });
                        rewound.silently_completed.insert(index);
                    }
                }
            }
            Action::SegmentAlloc | Action::SegmentMap => {
                let own = segment_of(entry, history, serves_small);
                let later = rewound.ranges.at(entry.address).and_then(|later| later.private_pool);
                rewound.reserved.insert(index, (own.flags, own.private_pool.or(later)));
                rewound.ranges.remove(entry.address, entry.size_bytes);
                guessed.remove(entry.address, entry.size_bytes);
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                let is_odd = !entry.size_bytes.is_multiple_of(DEFAULT_LARGE_SEGMENT_BYTES);
                let own = segment_of(entry, history, is_odd);
                // Unmapped pages are of the same kind as the run that they were part of.
                let run = [entry.address.wrapping_sub(1), end(&own)]
                    .into_iter()
                    .filter_map(|address| rewound.ranges.at(address))
                    .filter(|_| entry.action == Action::SegmentUnmap)
                    .find(|run| run.flags.has(Flags::EXPANDABLE) && run.stream == own.stream);
                let is_guessed = entry.action == Action::SegmentUnmap
                    && run.is_none_or(|run| guessed.at(run.address).is_some());
                let (flags, private_pool) =
                    run.map_or((own.flags, None), |r| (r.flags, r.private_pool));
                let private_pool = own.private_pool.or(private_pool);
                let range = Segment { flags, private_pool, ..own };
                rewound.ranges.insert(range);
                if is_guessed {
                    guessed.insert(range);
                }
            }
            Action::Snapshot
            | Action::Annotate
            | Action::Workspace
            | Action::Unknown
            | Action::Incomplete => {}
        }
    }

    let requests_skipped = has_allocations && !has_requests;
    let opening = held.into_values().filter_map(|held| match held {
        Held::Listed { index, is_pending } => Some(Block {
            flags: Flags::NONE.with(Flags::PENDING, is_pending),
            ..device.blocks[index]
        }),
        // The entry's stack may be that of the free, so it is not the block's.
        Held::Freed { index, is_pending } => history.get(index).map(|entry| Block {
            address: entry.address,
            size_bytes: entry.size_bytes,
            flags: Flags::INFERRED.with(Flags::PENDING, is_pending && !requests_skipped),
            stream: history.origin(entry).stream,
            ..Default::default()
        }),
    });
    rewound.blocks = opening.collect();
    rewound.blocks.sort_unstable_by_key(|block| block.address);
    size_unlisted(&mut rewound.blocks, &rewound.ranges, sizing);
    find_tails(&mut rewound.blocks, history);
    rewound
}

/// The range of a segment entry. Only for pages does the size not tell the pool.
fn segment_of(entry: &Entry, history: History, small_pages: bool) -> Segment {
    let is_pages = matches!(entry.action, Action::SegmentMap | Action::SegmentUnmap);
    let is_small = if is_pages { small_pages } else { entry.size_bytes == GRANULE_BYTES };
    let origin = history.origin(entry);
    Segment {
        address: entry.address,
        size_bytes: entry.size_bytes,
        flags: Flags::NONE.with(Flags::EXPANDABLE, is_pages).with(Flags::SMALL, is_small),
        seq: None,
        stream: origin.stream,
        private_pool: origin.private_pool,
    }
}

/// Sizes the blocks that were born before the history and freed during it. One stays
/// [`Flags::INFERRED`] if free memory follows it, in which a tail of its own could hide.
fn size_unlisted(blocks: &mut [Block], ranges: &Ranges, sizing: &Sizing) {
    for index in 0..blocks.len() {
        let next_address = blocks.get(index + 1).map_or(u64::MAX, |next| next.address);
        let block = &mut blocks[index];
        if !block.flags.has(Flags::INFERRED) {
            continue;
        }
        let rounded = sizing.rounded(block.size_bytes);
        block.block_bytes = rounded;
        let mut is_certain = !sizing.may_keep_tail(rounded);
        if let Some(segment) = ranges.at(block.address) {
            let room = end(segment).min(next_address) - block.address;
            block.block_bytes = sizing.block(rounded, room, segment);
            is_certain |= segment.flags.has(Flags::EXPANDABLE) || block.block_bytes == room;
        }
        block.flags = Flags(block.flags.0 & Flags::PENDING.0).with(Flags::INFERRED, !is_certain);
    }
}

/// Settles inferred blocks by what is allocated next to them. A large block is over 1 MiB, so one
/// that begins within 1 MiB of another's rounded size begins at that block's very end.
fn find_tails(blocks: &mut [Block], history: History) {
    let inferred = blocks.iter_mut().filter(|block| block.flags.has(Flags::INFERRED));
    let mut live: BTreeMap<u64, &mut Block> =
        inferred.map(|block| (block.address, block)).collect();
    for (_, entry) in history.iter() {
        match entry.action {
            _ if live.is_empty() => return,
            Action::FreeCompleted => drop(live.remove(&entry.address)),
            Action::Alloc => {
                if let Some((&address, block)) = live.range_mut(..=entry.address).next_back()
                    && let Some(tail) = (entry.address - address).checked_sub(block.block_bytes)
                    && tail <= SMALL_REQUEST_BYTES
                {
                    block.block_bytes += tail;
                    block.flags = Flags(block.flags.0 & Flags::PENDING.0);
                    live.remove(&address);
                }
                live.remove(&entry.address);
            }
            _ => {}
        }
    }
}
