//! What one chunk's events leave for the ledger to do.
//!
//! Most blocks are freed soon. One that comes and goes between two stops is seen at neither, so both
//! of its events are struck out. Cores do that side by side, and the ledger gets only the rest.

use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Batch, Columns, Kind, Shape, StackId};

use super::book::{Placed, Rules};
use crate::trace::{Piece, Trace};

const LATEST_BITS: u32 = 16;

pub(super) struct Change {
    /// An index into the ledger's books.
    pub book: usize,
    pub shape: Shape,
    pub block: Placed,
}

/// The net change by the small blocks of a book that only counts them, up to a stop or the chunk's end.
pub(super) struct Count {
    pub book: usize,
    pub blocks: i64,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Changes {
    /// Each book that the chunk concerns, and its allocated bytes where the chunk begins.
    pub openings: Vec<(usize, u64)>,
    pub list: Vec<Change>,
    /// One for each stop inside the chunk and one for its end, or none.
    pub counts: Vec<Count>,
    /// By event.
    is_struck: Vec<bool>,
    /// By a hash of the address, the latest event there. A collision only leaves a pair standing.
    latest: Vec<u16>,
}

/// What a shape allocates and what it frees. A pair's figures are equal, and no others are.
#[derive(Clone, Copy)]
struct Effect {
    makes: u64,
    frees: u64,
}

impl Effect {
    const NONE: Effect = Effect { makes: u64::MAX, frees: u64::MAX - 1 };

    fn of(shape: &Shape) -> Effect {
        let block = shape.block_bytes << 8 | u64::from(shape.pool.0);
        match shape.kind {
            _ if shape.block_bytes >> 48 != 0 || shape.allocated_change() == 0 => Effect::NONE,
            Kind::Allocate => Effect { makes: block, ..Effect::NONE },
            _ => Effect { frees: block, ..Effect::NONE },
        }
    }
}

impl Changes {
    /// `books` are the rules of the ledger's books, and `stops` the rising ids at which it is shown.
    pub fn find(
        &mut self,
        trace: &Trace,
        piece: &Piece,
        books: &[Rules],
        stops: &[u64],
        decoder: &mut ChunkDecoder,
    ) {
        let summary = trace.summary(piece);
        let opening = |(book, rules): (usize, &Rules)| {
            Some((book, summary.pool(rules.pool)?.opening.allocated_bytes))
        };
        self.openings = books.iter().enumerate().filter_map(opening).collect();
        self.list.clear();
        self.counts.clear();
        if self.openings.is_empty() {
            return;
        }
        let Some(batch) = trace.batch(piece, Columns::ADDRESS | Columns::STACK, decoder) else {
            return;
        };
        let book_of = |shape: &Shape| books.iter().position(|rules| rules.pool == shape.pool);
        let mut by_code: Vec<Option<usize>> = batch.shapes().iter().map(book_of).collect();
        let counting = books.iter().position(|rules| rules.only_counts_small);
        let count = |(shape, book): (&Shape, &mut Option<usize>)| {
            let is_small = |&mut at: &mut usize| books[at].is_small(shape.block_bytes);
            match book.take_if(|at| Some(*at) == counting && is_small(at)).map(|_| shape.kind) {
                Some(Kind::Allocate) => (1, shape.allocated_change()),
                Some(Kind::Free) => (-1, shape.allocated_change()),
                _ => (0, 0),
            }
        };
        let counted: Vec<(i64, u64)> = batch.shapes().iter().zip(&mut by_code).map(count).collect();
        let lists_any = by_code.iter().any(Option::is_some);
        let effect = |(shape, book): (&Shape, &Option<usize>)| match book {
            Some(book) if books[*book].forgets_freed_blocks() => Effect::of(shape),
            _ => Effect::NONE,
        };
        let effects: Vec<Effect> = batch.shapes().iter().zip(&by_code).map(effect).collect();

        self.is_struck.clear();
        self.is_struck.resize(batch.len(), false);
        let later = &stops[stops.partition_point(|&seq| seq <= piece.seqs.start)..];
        let within = later.iter().take_while(|&&seq| seq < piece.seqs.end);
        let mut from = 0;
        for to in within.map(|&seq| batch.index_of(seq)).chain([batch.len()]) {
            let indexes = std::mem::replace(&mut from, to)..to;
            if let Some(book) = counting {
                let each =
                    batch.codes()[indexes.clone()].iter().map(|&code| counted[usize::from(code)]);
                let (blocks, bytes) =
                    each.fold((0, 0u64), |sum, own| (sum.0 + own.0, sum.1.wrapping_add(own.1)));
                self.counts.push(Count { book, blocks, bytes });
            }
            if lists_any {
                self.strike_pairs(batch, &effects, indexes);
            }
        }
        if !lists_any {
            return;
        }

        let mut stacks = batch.stack.cursor();
        for index in (0..batch.len()).filter(|&index| !self.is_struck[index]) {
            let Some(book) = by_code[usize::from(batch.codes()[index])] else { continue };
            let shape = *batch.shape(index);
            let block = Placed {
                address: batch.addresses().get(index).copied().unwrap_or(0),
                bytes: shape.block_bytes,
                seq: batch.seq(index),
                stack: stacks.at(index).map(|id| StackId(id as u32)),
            };
            self.list.push(Change { book, shape, block });
        }
    }

    /// Allocations and frees come in no order that a branch could predict, so this has none on them.
    fn strike_pairs(&mut self, batch: &Batch, effects: &[Effect], indexes: Range<usize>) {
        let (codes, addresses, first) = (batch.codes(), batch.addresses(), indexes.start);
        self.latest.resize(1 << LATEST_BITS, 0);
        for (index, &address) in addresses.iter().enumerate().take(indexes.end).skip(first) {
            let place = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LATEST_BITS);
            let latest = std::mem::replace(&mut self.latest[place as usize], index as u16);
            // What an earlier chunk left here leads to an event at another address, or to this one.
            let earlier = usize::from(latest).min(index);
            let [made, now] = [earlier, index].map(|at| effects[usize::from(codes[at])]);
            let is_pair = (earlier >= first)
                & (addresses[earlier] == address)
                & (address != 0)
                & (made.makes == now.frees);
            self.is_struck[earlier] |= is_pair;
            self.is_struck[index] = is_pair;
        }
    }
}
