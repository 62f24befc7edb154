//! Follows blocks through events, with the result of a `LiveSet` but on every core.
//!
//! What happens at one address never depends on another. So chunks are decoded side by side and
//! their events dealt out by address, and then each share is applied to a table of its own. The
//! tables hold only where each block came from. The survivors' sizes and stacks are read at the
//! end, which spares decoding those columns for the many blocks that die.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};
use poolscope_schema::chunk::{ChunkDecoder, MAX_EVENTS};
use poolscope_schema::note::SiteTotal;
use poolscope_schema::{Columns, Event, Flags, Kind, PoolId, Shape};
use rayon::prelude::*;

use super::held::Held;
use super::sum;
use super::survivors::{Origin, Survivors};
use crate::trace::{Piece, Trace};

/// With millions of blocks live, time goes to waiting for memory. Many small tables, each given the
/// events of many chunks in one turn, stay in the processor's cache for that turn.
const SHARE_BITS: u32 = 7;
const SHARES: usize = 1 << SHARE_BITS;
const CHUNKS_AT_ONCE: usize = 16;
/// Neighbouring blocks, which programs tend to use in a row, go to one share.
const REGION_BITS: u32 = 10;
/// A share that one chunk filled far beyond its part gives back the room for more steps than this.
const KEPT_STEPS: usize = 4 * MAX_EVENTS / SHARES;
/// Tables are made for at most this many new blocks on a summary's word, and grow from there.
const MAX_EXPECTED_BLOCKS: u64 = 1 << 23;

impl Held {
    /// Applies the events up to, and not including, `seq`. The blocks move into the result.
    pub fn survivors<'a>(&mut self, trace: &'a Trace, pool: PoolId, seq: u64) -> Survivors<'a> {
        let seqs = std::mem::replace(&mut self.seq, seq)..seq;
        let first = trace.pieces().partition_point(|piece| piece.seqs.end <= seqs.start);
        let pieces = &trace.pieces()[first..];
        let pieces = &pieces[..pieces.partition_point(|piece| piece.seqs.start < seqs.end)];
        let held = std::mem::take(&mut self.blocks);
        if seqs.is_empty() || pieces.is_empty() {
            let origins = vec![(0..held.len()).map(Origin::held).collect()];
            return Survivors { trace, pieces, held, origins };
        }

        let room = (held.len() + expected_rise(trace, pieces, pool)) / SHARES;
        let mut tables: Vec<Table> =
            (0..SHARES).into_par_iter().map(|_| Table::with_room(room)).collect();
        for (index, block) in held.iter().enumerate() {
            tables[share(block.address)].live.insert(block.address, Origin::held(index));
        }
        let mut hands: Vec<Hand> =
            pieces.iter().take(CHUNKS_AT_ONCE).map(|_| Hand::default()).collect();
        let mut decoders: Vec<ChunkDecoder> = (0..rayon::current_num_threads().min(hands.len()))
            .map(|_| ChunkDecoder::default())
            .collect();
        for (round, group) in pieces.chunks(CHUNKS_AT_ONCE).enumerate() {
            let (hands, each) = (&mut hands[..group.len()], group.len().div_ceil(decoders.len()));
            let work = hands.par_chunks_mut(each).zip(group.par_chunks(each));
            work.zip(&mut decoders).for_each(|((hands, pieces), decoder)| {
                for (hand, piece) in hands.iter_mut().zip(pieces) {
                    hand.deal(trace, piece, pool, &seqs, decoder);
                }
            });
            let hands = &*hands;
            tables.par_iter_mut().enumerate().for_each(|(share, table)| {
                for (piece, hand) in (round * CHUNKS_AT_ONCE..).zip(hands) {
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
        drop((hands, decoders));

        for table in &tables {
            let unmatched = &mut self.unmatched_frees;
            unmatched.blocks += table.unmatched.blocks;
            unmatched.block_bytes = sum([unmatched.block_bytes, table.unmatched.block_bytes]);
            self.addressed += table.allocations;
        }
        let sorted = |table: Table| {
            let mut origins: Vec<Origin> = table.live.into_values().collect();
            origins.sort_unstable();
            origins
        };
        Survivors { trace, pieces, held, origins: tables.into_par_iter().map(sorted).collect() }
    }
}

/// The most by which the number of live blocks has risen at the end of any of these pieces.
fn expected_rise(trace: &Trace, pieces: &[Piece], pool: PoolId) -> usize {
    let (mut rise, mut most) = (0u64, 0);
    for piece in pieces.iter().filter(|piece| !piece.is_outline) {
        if let Some(own) = trace.summary(piece).pool(pool) {
            rise = sum([rise, own.count(Kind::Allocate)]).saturating_sub(own.count(Kind::Free));
            most = most.max(rise);
        }
    }
    most.min(MAX_EXPECTED_BLOCKS) as usize
}

fn share(address: u64) -> usize {
    ((address >> REGION_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SHARE_BITS)) as usize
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
    shares: Vec<Vec<Step>>,
    shapes: Vec<Shape>,
    segment_events: Vec<Event>,
    unaddressed: u64,
}

impl Hand {
    fn deal(
        &mut self,
        trace: &Trace,
        piece: &Piece,
        pool: PoolId,
        seqs: &Range<u64>,
        decoder: &mut ChunkDecoder,
    ) {
        self.shares.resize_with(SHARES, Vec::new);
        for steps in &mut self.shares {
            steps.clear();
            steps.shrink_to(KEPT_STEPS);
        }
        self.segment_events.clear();
        self.unaddressed = 0;
        let summary = trace.summary(piece);
        let Some(own) = summary.pool(pool) else { return };
        let mut columns = Columns::ADDRESS;
        if own.count(Kind::SegmentReserved) > 0 {
            columns = columns | Columns::STREAM | Columns::PRIVATE_POOL;
        }
        let Some(batch) = trace.batch(piece, columns, decoder) else { return };

        batch.shapes().clone_into(&mut self.shapes);
        let actions: Vec<Action> = self.shapes.iter().map(|s| Action::of(s, pool)).collect();
        let (codes, addresses) = (batch.codes(), batch.addresses());
        let indexes = batch.index_of(seqs.start)..batch.index_of(seqs.end);
        for (index, &code) in indexes.clone().zip(&codes[indexes]) {
            let address = addresses.get(index).copied().unwrap_or(0);
            match actions[usize::from(code)] {
                Action::Ignore => {}
                action if address == 0 => self.unaddressed += u64::from(action == Action::Allocate),
                Action::Segment => self.segment_events.push(Event {
                    seq: batch.seq(index),
                    shape: *batch.shape(index),
                    address: Some(address),
                    stream: batch.stream.get(index),
                    private_pool: batch.private_pool.get(index).map(|id| id as u32),
                    ..Default::default()
                }),
                action => {
                    let step = Step { address, index: index as u16, code, action };
                    self.shares[share(address)].push(step);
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
    fn with_room(blocks: usize) -> Table {
        Table { live: HashMap::with_capacity(blocks), ..Default::default() }
    }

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
                    origin.map(Origin::begin_free).is_some()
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
