//! What the host's pools hold at many sequence ids, found in one pass over the events.

use std::convert::Infallible;

use super::book::{Book, Detail, Layer, Role, Rules};
use super::changes::Changes;
use crate::analysis::reach::Reach;
use crate::scan::{Scratch, map_in_order};
use crate::trace::{Piece, Trace};

/// More would only wait for the ledger.
const MOST_WORKERS: usize = 4;

/// The pools just before one sequence id.
pub(super) struct Ledger {
    /// Innermost first.
    books: Vec<Book>,
    /// Where a light heap takes over from an exact one. Only one of them counts at a time.
    turn_seq: Option<u64>,
    seq: u64,
}

impl Ledger {
    fn new(trace: &Trace, detail: Detail) -> Ledger {
        let open =
            |pool| Some(Book::new(Rules::of(trace, pool, detail)?, pool.opening.allocated_bytes));
        let mut books: Vec<Book> = trace.meta().all_pools().filter_map(open).collect();
        let has_former = books.iter().any(|book| book.rules.role == Role::FormerHeap);
        let light = books.iter().find(|book| has_former && book.rules.is_light());
        let turn_seq = light.map(|book| Reach::of(trace, book.rules.pool).seqs.start);
        books.sort_by_key(|book| book.rules.role);
        Ledger { books, turn_seq, seq: 0 }
    }

    /// Shows `visit` the ledger at each of the rising `seqs`, with that one's index.
    pub fn walk(
        trace: &Trace,
        seqs: &[u64],
        detail: Detail,
        mut visit: impl FnMut(usize, &Ledger),
    ) {
        let mut ledger = Ledger::new(trace, detail);
        let rules: Vec<Rules> = ledger.books.iter().map(|book| book.rules).collect();
        let mut visit = |index: usize, ledger: &mut Ledger| {
            ledger.seq = seqs[index];
            visit(index, ledger)
        };
        let last_seq = seqs.last().copied().unwrap_or(0);
        let pieces =
            &trace.pieces()[..trace.pieces().partition_point(|own| own.seqs.start < last_seq)];
        let (mut stops, mut coming) = (seqs.iter().copied().enumerate().peekable(), pieces.iter());
        let find = |piece: &Piece, scratch: &mut Scratch, changes: &mut Changes| {
            changes.find(trace, piece, &rules, seqs, &mut scratch.decoder)
        };
        let Ok(()) = map_in_order(pieces, MOST_WORKERS, find, |changes| {
            let Some(piece) = coming.next() else { return Ok::<(), Infallible>(()) };
            while let Some((index, _)) = stops.next_if(|stop| stop.1 <= piece.seqs.start) {
                visit(index, &mut ledger);
            }
            for &(book, allocated_bytes) in &changes.openings {
                ledger.books[book].allocated_bytes = allocated_bytes;
            }
            let (mut left, mut counts) = (changes.list.iter().peekable(), changes.counts.iter());
            loop {
                let stop = stops.next_if(|stop| stop.1 < piece.seqs.end);
                let seq = stop.map_or(piece.seqs.end, |stop| stop.1);
                while let Some(change) = left.next_if(|change| change.block.seq < seq) {
                    ledger.books[change.book].apply(&change.shape, change.block);
                }
                if let Some(count) = counts.next() {
                    ledger.books[count.book].count(count.blocks, count.bytes);
                }
                if piece.is_outline {
                    ledger.books.iter_mut().for_each(|book| book.restore(trace, piece, seq));
                }
                let Some((index, _)) = stop else { return Ok(()) };
                visit(index, &mut ledger);
            }
        });
        stops.for_each(|(index, _)| visit(index, &mut ledger));
    }

    /// About how much work [`Ledger::layers`] and a join with them are.
    pub fn entries(&self) -> usize {
        self.books.iter().map(Book::entries).sum()
    }

    /// Innermost first.
    pub fn layers(&self) -> Vec<Layer> {
        let counts = |book: &&Book| match self.turn_seq {
            Some(turn_seq) if self.seq > turn_seq => book.rules.role != Role::FormerHeap,
            Some(_) => !book.rules.is_light(),
            None => true,
        };
        self.books.iter().filter(counts).map(Book::layer).collect()
    }
}
