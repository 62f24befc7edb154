//! What a filter keeps of a trace, and what it cuts out.

use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Columns, PoolId, Summary, Totals};

use crate::scan::{Coverage, Filter};
use crate::trace::{Piece, Trace};

/// With more cuts than this between kept events, one gap stands for them all.
const MAX_LISTED_CUTS: usize = 256;

/// Events in a row that are left out. Those of other pools than the chosen one do not count.
#[derive(Debug, Clone, Copy)]
pub struct Cut {
    pub seq: u64,
    pub time_us: Option<u64>,
    pub events: u64,
}

pub struct Survey {
    /// From the first kept event to the last; `None` if none is kept.
    pub kept: Option<Range<u64>>,
    /// The cuts before the first kept event, between kept events, and after the last.
    pub head: Option<Cut>,
    pub inner: Vec<Cut>,
    pub tail: Option<Cut>,
    /// True if `inner` lists only the first cuts.
    pub is_scattered: bool,
    pub cut_events: u64,
    /// By pool: its totals where the kept events begin, if it had events before.
    pub openings: Vec<Option<Totals>>,
}

impl Survey {
    pub fn of(trace: &Trace, filter: &Filter) -> Survey {
        let mut survey = Survey {
            kept: None,
            head: None,
            inner: Vec::new(),
            tail: None,
            is_scattered: false,
            cut_events: 0,
            openings: vec![None; PoolId::COUNT],
        };
        let mut decoder = ChunkDecoder::default();
        for piece in trace.pieces() {
            let Some(summary) = own_summary(trace, piece, filter) else { continue };
            if takes_whole(piece, filter) {
                survey.keep(piece.seqs.clone());
            } else if piece.is_outline || filter.coverage(piece) == Coverage::Nothing {
                let time_us = piece.time_us.map(|(from, _)| from);
                survey.cut(Cut { seq: piece.seqs.start, time_us, events: summary.events });
                summary.pools.iter().for_each(|own| survey.pass(own.pool, own.closing));
            } else if let Some(batch) =
                trace.batch(piece, filter.columns() | Columns::TIME, &mut decoder)
            {
                for event in batch.events().filter(|event| filter.matches_pool(event.shape.pool)) {
                    if filter.matches(&event) {
                        survey.keep(event.seq..event.seq.saturating_add(1));
                    } else {
                        survey.cut(Cut { seq: event.seq, time_us: event.time_us, events: 1 });
                        survey.pass(event.shape.pool, event.totals);
                    }
                }
            }
        }
        survey
    }

    fn keep(&mut self, seqs: Range<u64>) {
        match (&mut self.kept, self.tail.take()) {
            (None, cut) => (self.head, self.kept) = (cut, Some(seqs)),
            (Some(kept), cut) => {
                kept.end = seqs.end;
                let is_full = self.inner.len() == MAX_LISTED_CUTS;
                self.is_scattered |= is_full && cut.is_some();
                self.inner.extend(cut.filter(|_| !is_full));
            }
        }
    }

    /// A cut counts as the tail until another event is kept.
    fn cut(&mut self, cut: Cut) {
        self.cut_events = self.cut_events.saturating_add(cut.events);
        let tail = self.tail.get_or_insert(Cut { events: 0, ..cut });
        tail.events = tail.events.saturating_add(cut.events);
    }

    fn pass(&mut self, pool: PoolId, totals: Totals) {
        if self.kept.is_none() {
            self.openings[pool.index()] = Some(totals);
        }
    }
}

/// True if the filter takes every event that the chosen pools have in `piece`. An outline cannot be
/// divided, so it is copied only then.
pub fn takes_whole(piece: &Piece, filter: &Filter) -> bool {
    filter.takes_any_kind_and_size() && filter.coverage(piece) == Coverage::Everything
}

/// The chosen pools' part of a piece's summary; `None` if they have no events there.
pub fn own_summary(trace: &Trace, piece: &Piece, filter: &Filter) -> Option<Summary> {
    let mut summary = trace.summary(piece);
    summary.pools.retain(|own| filter.matches_pool(own.pool));
    let counts = summary.pools.iter().flat_map(|own| own.counts);
    summary.events = counts.fold(0, u64::saturating_add).min(summary.events);
    (summary.events > 0).then_some(summary)
}
