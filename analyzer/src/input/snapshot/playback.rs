//! Plays one device's history forward from its opening state, as events with true block sizes.

use std::collections::BTreeSet;

use foldhash::HashMap;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Block, Checkpoint, CheckpointReason, Gap, Pool, Segment};
use poolscope_schema::{Body, Event, Flags, Kind, PoolId, Shape, Totals};

use super::device::{Device, History};
use super::entries::{Action, Entry};
use super::ranges::end;
use super::rewind::{Rewound, rewind};
use super::sizing::Sizing;
use crate::input::fault::Result;
use crate::input::sink::Sink;
use crate::units;

pub struct Playback<'a> {
    name: String,
    pool: PoolId,
    device: &'a Device<'a>,
    history: History<'a>,
    sizing: Sizing,
    /// Its ranges move on with the events.
    known: Rewound,
    has_private_pools: bool,
    next_index: usize,
    /// The size and the flags of each active block.
    blocks: HashMap<u64, (u64, Flags)>,
    /// The addresses of the blocks that can bound a neighbour's tail.
    large_blocks: BTreeSet<u64>,
    totals: Totals,
    /// Entries that contradict the state that they meet.
    conflicts: u64,
    /// Listed blocks whose size is not what the rules give.
    mispredicted: u64,
}

impl<'a> Playback<'a> {
    /// Declares the pool and writes its opening state.
    pub fn begin(
        pool: Pool,
        device: &'a Device<'a>,
        history: History<'a>,
        sizing: Sizing,
        has_private_pools: bool,
        sink: &mut Sink,
    ) -> Result<Playback<'a>> {
        let known = rewind(device, history, &sizing);
        let opening = totals_of(&known.blocks, known.ranges.iter());
        let name = pool.name.clone();
        let pool = sink.pool(Pool { opening, allocator: sizing.allocator().to_owned(), ..pool })?;
        if opening.active_bytes() > 0 || opening.reserved_bytes > Some(0) {
            checkpoint(pool, CheckpointReason::Opening, &known.blocks, known.ranges.iter(), sink)?;
        }
        if opening.reserved_bytes > Some(device.workspace_bytes)
            || opening.active_bytes() > device.workspace_bytes
        {
            sink.remark(opening_remark(&name, history, &known.blocks))?;
        }
        if device.workspace_bytes > 0 {
            sink.remark(format!(
                "{name}: {} of operators' workspace is known only as it was at the end, and counts \
                 as a private pool throughout",
                units::size(device.workspace_bytes)
            ))?;
        }
        let large = known.blocks.iter().filter(|block| sizing.may_keep_tail(block.block_bytes));
        Ok(Playback {
            name,
            pool,
            device,
            history,
            sizing: sizing.clone(),
            has_private_pools,
            next_index: 0,
            blocks: known.blocks.iter().map(|b| (b.address, (b.block_bytes, b.flags))).collect(),
            large_blocks: large.map(|block| block.address).collect(),
            known,
            totals: opening,
            conflicts: 0,
            mispredicted: 0,
        })
    }

    pub fn peek(&self) -> Option<&'a Entry> {
        self.history.get(self.next_index)
    }

    /// Plays `entry`, which [`Playback::peek`] gave. Returns its event, without id and time.
    pub fn play(&mut self, entry: &Entry) -> Option<Event> {
        let index = self.next_index;
        self.next_index += 1;
        let origin = self.history.origin(entry);
        let mut event = Event {
            address: Some(entry.address),
            stream: origin.stream,
            stack: origin.stack,
            private_pool: origin.private_pool,
            ..Default::default()
        };
        if self.has_private_pools && entry.action != Action::Oom {
            let around = || self.known.ranges.at(entry.address)?.private_pool;
            event.private_pool = event.private_pool.or_else(around);
        }
        event.shape = match entry.action {
            Action::Alloc => self.allocate(index, entry),
            Action::FreeRequested => {
                let follows = self.peek().is_some_and(|next| {
                    next.action == Action::FreeCompleted && next.address == entry.address
                });
                self.next_index += usize::from(follows);
                self.free(entry, follows || self.known.silently_completed.contains(&index))
            }
            Action::FreeCompleted => self.free(entry, true),
            Action::Oom => {
                event.device_free_bytes = event.address.take().filter(|&bytes| bytes != u64::MAX);
                Shape::new(self.pool, Kind::Failed, entry.size_bytes)
            }
            Action::SegmentAlloc | Action::SegmentMap => {
                let (flags, private_pool) = self.known.reserved.remove(&index).unwrap_or_default();
                let (address, size_bytes, stream) =
                    (entry.address, entry.size_bytes, origin.stream);
                let segment =
                    Segment { address, size_bytes, flags, seq: None, stream, private_pool };
                self.known.ranges.insert(segment);
                event.private_pool = private_pool;
                Shape { flags, ..Shape::new(self.pool, Kind::SegmentReserved, size_bytes) }
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                let flags = self.known.ranges.at(entry.address).map(|segment| segment.flags);
                self.known.ranges.remove(entry.address, entry.size_bytes);
                let shape = Shape::new(self.pool, Kind::SegmentReleased, entry.size_bytes);
                Shape { flags: flags.unwrap_or_default(), ..shape }
            }
            Action::Snapshot
            | Action::Annotate
            | Action::Workspace
            | Action::Unknown
            | Action::Incomplete => {
                return None;
            }
        };
        let reserved_bytes = Some(self.known.ranges.total_bytes());
        self.totals = Totals { reserved_bytes, ..self.totals.after(&event.shape) };
        Some(Event { totals: self.totals, ..event })
    }

    fn allocate(&mut self, index: usize, entry: &Entry) -> Shape {
        let address = entry.address;
        let mut block_bytes = self.sizing.rounded(entry.size_bytes);
        let mut flags = Flags::NONE;
        if self.sizing.may_keep_tail(block_bytes) {
            match self.known.ranges.at(address) {
                Some(segment) => {
                    let next = self.large_blocks.range(address.saturating_add(1)..).next();
                    let room = end(segment).min(next.copied().unwrap_or(u64::MAX)) - address;
                    block_bytes = self.sizing.block(block_bytes, room, segment);
                }
                None => flags = Flags::INFERRED,
            }
        }
        if let Some(&listed) = self.known.listed_sizes.get(&index) {
            self.mispredicted += u64::from(listed != block_bytes);
            (block_bytes, flags) = (listed, Flags::NONE);
        }
        if self.sizing.may_keep_tail(block_bytes) {
            self.large_blocks.insert(address);
        }
        // A block that is still here was freed without an entry.
        if let Some((bytes, flags)) = self.blocks.insert(address, (block_bytes, flags)) {
            let Totals { allocated_bytes, pending_bytes, .. } = &mut self.totals;
            let total = if flags.has(Flags::PENDING) { pending_bytes } else { allocated_bytes };
            *total = total.wrapping_sub(bytes);
            self.conflicts += 1;
        }
        Shape { flags, block_bytes, ..Shape::new(self.pool, Kind::Allocate, entry.size_bytes) }
    }

    fn free(&mut self, entry: &Entry, completes: bool) -> Shape {
        let held = self.blocks.remove(&entry.address);
        let Some((bytes, flags)) = held.filter(|held| completes || !held.1.has(Flags::PENDING))
        else {
            self.blocks.extend(held.map(|held| (entry.address, held)));
            self.conflicts += 1;
            let shape = Shape::new(self.pool, Kind::Free, self.sizing.rounded(entry.size_bytes));
            return Shape { flags: Flags::UNCOUNTED.with(Flags::INFERRED, true), ..shape };
        };
        let kind = if flags.has(Flags::PENDING) { Kind::FreeCompleted } else { Kind::Free };
        let flags = Flags(flags.0 & Flags::INFERRED.0).with(Flags::PENDING, !completes);
        if !completes {
            self.blocks.insert(entry.address, (bytes, flags));
        } else if self.sizing.may_keep_tail(bytes) {
            self.large_blocks.remove(&entry.address);
        }
        Shape { flags, ..Shape::new(self.pool, kind, bytes) }
    }

    /// Checks the outcome against the state that the snapshot lists, and owns up to any difference.
    pub fn finish(self, sink: &mut Sink) -> Result<()> {
        let (name, Device { blocks, segments, .. }) = (&self.name, self.device);
        if self.mispredicted > 0 {
            sink.remark(format!(
                "{name}: {} of the {} block sizes that could be checked depart from the \
                 allocator's rules, so the sizes of freed blocks may be off; its settings may have \
                 changed during the run",
                self.mispredicted,
                self.known.listed_sizes.len()
            ))?;
        }
        let agrees = self.totals == totals_of(blocks, segments.iter());
        if !agrees {
            checkpoint(self.pool, CheckpointReason::Snapshot, blocks, segments.iter(), sink)?;
        }
        if !agrees || self.conflicts > 0 {
            let cause = format!(
                "the history of {name} does not add up to the snapshot's segments: entries were \
                 skipped, or another thread allocated while the snapshot was taken"
            );
            sink.note(Body::Gap(Gap { events: None, cause }))?;
        }
        Ok(())
    }
}

fn totals_of<'a>(blocks: &[Block], segments: impl Iterator<Item = &'a Segment>) -> Totals {
    let sum = |pending: bool| {
        let chosen = blocks.iter().filter(|block| block.flags.has(Flags::PENDING) == pending);
        chosen.map(|block| block.block_bytes).fold(0, u64::saturating_add)
    };
    let reserved = segments.map(|segment| segment.size_bytes).fold(0, u64::saturating_add);
    Totals { allocated_bytes: sum(false), pending_bytes: sum(true), reserved_bytes: Some(reserved) }
}

fn checkpoint<'a>(
    pool: PoolId,
    reason: CheckpointReason,
    blocks: &[Block],
    segments: impl Iterator<Item = &'a Segment>,
    sink: &mut Sink,
) -> Result<()> {
    let mut live = LiveSet::default();
    live.restore(&Checkpoint { blocks: blocks.to_vec(), ..Default::default() });
    segments.for_each(|&segment| live.reserve(segment));
    let mut parts = live.checkpoint(pool, reason, |_| true).into_iter();
    parts.try_for_each(|part| sink.note(Body::Checkpoint(Box::new(part))))
}

fn opening_remark(name: &str, history: History, blocks: &[Block]) -> String {
    if history.len() == 0 {
        return format!(
            "{name} has no history, only its state when the snapshot was taken; call \
             torch.cuda.memory._record_memory_history() first to get one"
        );
    }
    let begins = format!(
        "the history of {name} begins mid-run: its starting state was rebuilt, and earlier peaks \
         are unknown"
    );
    match blocks.iter().filter(|block| block.flags.has(Flags::INFERRED)).count() {
        0 => begins,
        1 => format!("{begins}; the size of 1 older block is inferred"),
        count => format!("{begins}; the sizes of {count} older blocks are inferred"),
    }
}
