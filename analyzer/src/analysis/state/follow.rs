//! Follows blocks through events, with the result of a [`LiveSet`] but on every core.
//!
//! What happens at one address never depends on another. So chunks are decoded side by side and
//! their events dealt out by address, and then each share is applied to a table of its own. The
//! tables hold only where each block came from. The survivors' sizes and stacks are read at the
//! end, which spares decoding those columns for the many blocks that die.

use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{Block, Checkpoint, SiteTotal};
use poolscope_schema::{Batch, Columns, Event, Flags, Kind, PoolId, Shape, StackId};
use rayon::prelude::*;

use super::sum;
use crate::trace::{CheckpointRef, Piece, Trace};

const SHARE_BITS: u32 = 4;
const SHARES: usize = 1 << SHARE_BITS;
/// Bounds the memory of the events that are dealt and not yet applied.
const MAX_CHUNKS_AT_ONCE: usize = 16;

/// What is known to be live just before the event `seq`.
#[derive(Debug, Clone, Default)]
pub(super) struct Held {
    pub seq: u64,
    /// Where following began.
    pub from_seq: u64,
    /// By address.
    pub blocks: Vec<Block>,
    /// Holds no blocks.
    pub segments: LiveSet,
    pub site_totals: Vec<SiteTotal>,
    /// As [`LiveSet::unmatched_frees`].
    pub unmatched_frees: SiteTotal,
    /// How many allocations had an address, and how many had none.
    pub addressed: u64,
    pub unaddressed: u64,
}

impl Held {
    pub fn load(trace: &Trace, checkpoint: &CheckpointRef) -> Held {
        let live = trace.checkpoint(checkpoint);
        let mut held = Held {
            seq: checkpoint.seq,
            from_seq: checkpoint.seq,
            blocks: live.blocks().copied().collect(),
            site_totals: live.sites().to_vec(),
            ..Default::default()
        };
        held.blocks.par_sort_unstable_by_key(|block| block.address);
        let segments = live.segments().copied().collect();
        held.segments.restore(&Checkpoint { segments, ..Default::default() });
        held
    }

    /// Fills in who allocated each block, from another view of the same instant.
    pub fn learn_origins(&mut self, other: &Held) {
        for block in &mut self.blocks {
            let found = other.blocks.binary_search_by_key(&block.address, |known| known.address);
            if let Ok(known) = found.map(|index| &other.blocks[index])
                && (known.block_bytes == block.block_bytes || known.size_bytes == block.size_bytes)
            {
                block.seq = block.seq.or(known.seq);
                block.thread = block.thread.or(known.thread);
                block.stack = block.stack.or(known.stack);
            }
        }
    }

    /// The bytes of the blocks and the site totals.
    pub fn listed_bytes(&self) -> u64 {
        let sites = self.site_totals.iter().map(|site| site.block_bytes);
        sum(self.blocks.iter().map(|block| block.block_bytes).chain(sites))
    }

    pub fn pending_bytes(&self) -> u64 {
        let pending = self.blocks.iter().filter(|block| block.flags.has(Flags::PENDING));
        sum(pending.map(|block| block.block_bytes))
    }

    /// Applies the events up to, and not including, `seq`.
    pub fn follow(&mut self, trace: &Trace, pool: PoolId, seq: u64) {
        let seqs = std::mem::replace(&mut self.seq, seq)..seq;
        let first = trace.pieces().partition_point(|piece| piece.seqs.end <= seqs.start);
        let pieces = &trace.pieces()[first..];
        let pieces = &pieces[..pieces.partition_point(|piece| piece.seqs.start < seqs.end)];
        if seqs.is_empty() || pieces.is_empty() {
            return;
        }

        let mut tables: Vec<Table> = (0..SHARES).map(|_| Table::default()).collect();
        for (index, block) in self.blocks.iter().enumerate() {
            tables[share(block.address)].live.insert(block.address, Origin::held(index));
        }
        let at_once = (2 * rayon::current_num_threads()).min(MAX_CHUNKS_AT_ONCE).min(pieces.len());
        let mut dealers: Vec<Dealer> = (0..at_once).map(|_| Dealer::default()).collect();
        for (round, group) in pieces.chunks(at_once).enumerate() {
            let dealers = &mut dealers[..group.len()];
            dealers
                .par_iter_mut()
                .zip(group)
                .for_each(|(dealer, piece)| dealer.deal(trace, piece, pool, &seqs));
            let hands: Vec<&Hand> = dealers.iter().map(|dealer| &dealer.hand).collect();
            tables.par_iter_mut().enumerate().for_each(|(share, table)| {
                for (piece, hand) in (round * at_once..).zip(&hands) {
                    table.apply(piece, &hand.shares[share], &hand.shapes);
                }
            });
            for hand in hands {
                self.unaddressed += hand.unaddressed;
                for event in &hand.segment_events {
                    self.segments.apply(event);
                }
            }
        }
        drop(dealers);

        let mut origins = Vec::with_capacity(tables.iter().map(|table| table.live.len()).sum());
        for table in tables {
            let unmatched = &mut self.unmatched_frees;
            unmatched.blocks += table.unmatched.blocks;
            unmatched.block_bytes = sum([unmatched.block_bytes, table.unmatched.block_bytes]);
            self.addressed += table.allocations;
            origins.extend(table.live.into_values());
        }
        origins.par_sort_unstable();
        self.blocks = read_blocks(trace, pieces, &self.blocks, &origins);
    }
}

fn share(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SHARE_BITS)) as usize
}

/// Where a live block's details are: an event of a piece, or a place among the blocks already
/// held. The lowest bit says that its free has begun since.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Origin(u64);

impl Origin {
    const HELD: u64 = 1 << 63;
    const PENDING: u64 = 1;

    fn held(index: usize) -> Origin {
        Origin(Origin::HELD | (index as u64) << 1)
    }

    fn event(piece: usize, index: u16) -> Origin {
        Origin((piece as u64) << 17 | u64::from(index) << 1)
    }

    fn piece(self) -> Option<usize> {
        (self.0 & Origin::HELD == 0).then_some((self.0 >> 17) as usize)
    }

    fn index(self) -> usize {
        let mask = if self.piece().is_some() { (1 << 17) - 1 } else { !Origin::HELD };
        ((self.0 & mask) >> 1) as usize
    }

    fn mark(self, block: Block) -> Block {
        Block { flags: block.flags.with(Flags::PENDING, self.0 & Origin::PENDING != 0), ..block }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Allocate,
    Free,
    BeginFree,
    CompleteFree,
    Segment,
    Ignore,
}

impl Action {
    fn of(shape: &Shape, pool: PoolId) -> Action {
        match shape.kind {
            _ if shape.pool != pool => Action::Ignore,
            Kind::Allocate => Action::Allocate,
            Kind::Free if shape.flags.has(Flags::PENDING) => Action::BeginFree,
            Kind::Free => Action::Free,
            Kind::FreeCompleted => Action::CompleteFree,
            Kind::SegmentReserved | Kind::SegmentReleased => Action::Segment,
            Kind::Failed => Action::Ignore,
        }
    }
}

#[derive(Clone, Copy)]
struct Step {
    address: u64,
    index: u16,
    code: u16,
    action: Action,
}

/// One chunk's events, dealt out.
#[derive(Default)]
struct Hand {
    shares: [Vec<Step>; SHARES],
    shapes: Vec<Shape>,
    segment_events: Vec<Event>,
    unaddressed: u64,
}

#[derive(Default)]
struct Dealer {
    decoder: ChunkDecoder,
    hand: Hand,
}

impl Dealer {
    fn deal(&mut self, trace: &Trace, piece: &Piece, pool: PoolId, seqs: &Range<u64>) {
        let hand = &mut self.hand;
        hand.shares.iter_mut().for_each(Vec::clear);
        hand.segment_events.clear();
        hand.unaddressed = 0;
        let summary = trace.summary(piece);
        let Some(own) = summary.pool(pool) else { return };
        let mut columns = Columns::ADDRESS;
        if own.count(Kind::SegmentReserved) > 0 {
            columns = columns | Columns::STREAM | Columns::PRIVATE_POOL;
        }
        let Some(batch) = trace.batch(piece, columns, &mut self.decoder) else { return };

        batch.shapes().clone_into(&mut hand.shapes);
        let actions: Vec<Action> = hand.shapes.iter().map(|s| Action::of(s, pool)).collect();
        let (codes, addresses) = (batch.codes(), batch.addresses());
        let indexes = batch.index_of(seqs.start)..batch.index_of(seqs.end);
        for (index, &code) in indexes.clone().zip(&codes[indexes]) {
            let address = addresses.get(index).copied().unwrap_or(0);
            match actions[usize::from(code)] {
                Action::Ignore => {}
                action if address == 0 => hand.unaddressed += u64::from(action == Action::Allocate),
                Action::Segment => hand.segment_events.push(Event {
                    seq: batch.seq(index),
                    shape: *batch.shape(index),
                    address: Some(address),
                    stream: batch.stream.get(index),
                    private_pool: batch.private_pool.get(index).map(|id| id as u32),
                    ..Default::default()
                }),
                action => {
                    let step = Step { address, index: index as u16, code, action };
                    hand.shares[share(address)].push(step);
                }
            }
        }
    }
}

/// The live blocks of one share of the addresses.
#[derive(Default)]
#[repr(align(128))] // Neighbours are written by different cores.
struct Table {
    live: HashMap<u64, Origin>,
    unmatched: SiteTotal,
    allocations: u64,
}

impl Table {
    fn apply(&mut self, piece: usize, steps: &[Step], shapes: &[Shape]) {
        for step in steps {
            let matched = match step.action {
                Action::Allocate => {
                    self.live.insert(step.address, Origin::event(piece, step.index));
                    self.allocations += 1;
                    true
                }
                Action::BeginFree => {
                    let origin = self.live.get_mut(&step.address);
                    origin.map(|origin| origin.0 |= Origin::PENDING).is_some()
                }
                action => self.live.remove(&step.address).is_some() || action != Action::Free,
            };
            if !matched
                && let shape = &shapes[usize::from(step.code)]
                && !shape.flags.has(Flags::UNCOUNTED)
            {
                self.unmatched.blocks += 1;
                self.unmatched.block_bytes = sum([self.unmatched.block_bytes, shape.block_bytes]);
            }
        }
    }
}

/// The blocks that sorted `origins` stand for, by address.
fn read_blocks(trace: &Trace, pieces: &[Piece], held: &[Block], origins: &[Origin]) -> Vec<Block> {
    let mut blocks = vec![Block::default(); origins.len()];
    let mut rest = blocks.as_mut_slice();
    let mut jobs = Vec::new();
    for group in origins.chunk_by(|a, b| a.piece() == b.piece()) {
        let (own, after) = rest.split_at_mut(group.len());
        jobs.push((group, own));
        rest = after;
    }
    let columns = Columns::ADDRESS | Columns::THREAD | Columns::STREAM | Columns::STACK;
    jobs.into_par_iter().for_each_init(ChunkDecoder::default, |decoder, (group, blocks)| {
        let pairs = group.iter().zip(blocks);
        match group[0].piece().map(|piece| trace.batch(&pieces[piece], columns, decoder)) {
            None => pairs.for_each(|(origin, block)| *block = origin.mark(held[origin.index()])),
            Some(Some(batch)) => {
                pairs.for_each(|(origin, block)| *block = origin.mark(born(batch, origin.index())));
            }
            // The chunk is now listed as damaged, and its blocks are dropped below.
            Some(None) => {}
        }
    });
    blocks.retain(|block| *block != Block::default());
    blocks.par_sort_unstable_by_key(|block| block.address);
    blocks
}

fn born(batch: &Batch, index: usize) -> Block {
    let shape = batch.shape(index);
    Block {
        address: batch.addresses()[index],
        size_bytes: shape.size_bytes,
        block_bytes: shape.block_bytes,
        flags: Flags::NONE.with(Flags::INFERRED, shape.flags.has(Flags::INFERRED)),
        seq: Some(batch.seq(index)),
        thread: batch.thread.get(index).map(|id| id as u32),
        stream: batch.stream.get(index),
        stack: batch.stack.get(index).map(|id| StackId(id as u32)),
    }
}
