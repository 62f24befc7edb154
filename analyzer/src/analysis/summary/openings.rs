//! A pool's allocated total at the places where phases begin.

use poolscope_schema::{Columns, PoolId};

use crate::trace::Trace;

/// The total just before each of the events `seqs`, which must not fall. `None` inside an outline.
pub fn allocated_before(trace: &Trace, pool: PoolId, seqs: &[u64]) -> Vec<Option<u64>> {
    let mut total = trace.meta().pool(pool).map(|own| own.opening.allocated_bytes);
    let mut found = Vec::new();
    let fill_up_to = |found: &mut Vec<Option<u64>>, seq: u64, total| {
        let wanted = seqs[found.len()..].iter().take_while(|&&own| own <= seq).count();
        found.resize(found.len() + wanted, total);
    };
    for piece in trace.pieces() {
        if found.len() == seqs.len() {
            break;
        }
        let summary = trace.summary(piece);
        let Some(own) = summary.pool(pool) else { continue };
        fill_up_to(&mut found, piece.seqs.start, total);
        if piece.is_outline {
            fill_up_to(&mut found, piece.seqs.end.saturating_sub(1), None);
        } else if seqs.get(found.len()).is_some_and(|&seq| seq < piece.seqs.end) {
            trace.for_each_event(piece.seqs.clone(), Columns::NONE, |event| {
                if event.shape.pool == pool {
                    fill_up_to(&mut found, event.seq, total);
                    total = Some(event.totals.allocated_bytes);
                }
            });
        }
        total = Some(own.closing.allocated_bytes);
    }
    found.resize(seqs.len(), total);
    found
}
