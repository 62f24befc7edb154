//! The part of a trace that one pool's record covers.
//!
//! A framework's tensors may begin only after millions of heap events, and the heap's record may
//! stop there. Whatever is spread over "the run" of a pool is spread over its reach.

use std::ops::Range;

use poolscope_schema::note::{Basis, Pool};
use poolscope_schema::{Columns, PoolId};

use crate::trace::{Meta, Piece, Trace};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reach {
    /// From the pool's first event to its last. In an outline, whole stretches count.
    pub seqs: Range<u64>,
    pub time_us: Option<(u64, u64)>,
}

impl Reach {
    /// That of the whole trace, for a pool without events.
    pub fn of(trace: &Trace, pool: PoolId) -> Reach {
        let Some(whole) = trace.whole() else { return Reach::default() };
        let all = Reach { seqs: whole.first_seq..whole.end_seq, time_us: whole.time_us };
        let is_alone = trace.meta().pools.iter().all(|own| own.id == pool)
            && !trace.meta().description(pool).is_mappings();
        if whole.pools.len() < 2 || is_alone || whole.pool(pool).is_none() {
            return all;
        }
        let within = |piece| Reach::within(trace, piece, pool);
        let pieces = trace.pieces();
        match (pieces.iter().find_map(within), pieces.iter().rev().find_map(within)) {
            (Some(first), Some(last)) => first.joined(last),
            _ => all,
        }
    }

    fn within(trace: &Trace, piece: &Piece, pool: PoolId) -> Option<Reach> {
        trace.summary(piece).pool(pool)?;
        if piece.is_outline {
            return Some(Reach { seqs: piece.seqs.clone(), time_us: piece.time_us });
        }
        let mut reach: Option<Reach> = None;
        trace.for_each_event(piece.seqs.clone(), Columns::TIME, |event| {
            if event.shape.pool == pool {
                let seqs = event.seq..event.seq.saturating_add(1);
                let own = Reach { seqs, time_us: event.time_us.map(|us| (us, us)) };
                reach = Some(reach.take().map_or(own.clone(), |earlier| earlier.joined(own)));
            }
        });
        reach
    }

    fn joined(self, later: Reach) -> Reach {
        let times = self.time_us.into_iter().chain(later.time_us);
        let time_us = times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Reach { seqs: self.seqs.start..later.seqs.end, time_us }
    }
}

/// True for a heap that was recorded only until tensors appeared. It says nothing of the job
/// itself, so it is judged only where it is asked for by name.
pub fn is_prelude(pool: &Pool) -> bool {
    pool.basis == Basis::UntilTensors
}

/// True for a heap that is recorded only beside tensors, before them or lightly. Its peak is not the
/// job's, so it is chosen or gated only where it is asked for by name.
pub fn is_beside_tensors(meta: &Meta, pool: &Pool) -> bool {
    is_prelude(pool) || meta.description(pool.id).is_beside_tensors
}
