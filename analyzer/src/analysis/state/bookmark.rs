//! A state that is kept with a trace, so that later states are followed from it and not from the start.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use poolscope_schema::PoolId;

use super::States;
use super::held::Held;
use crate::trace::Trace;

/// It also holds in a later reading of the same trace, once that has grown.
#[derive(Clone)]
pub struct Bookmark {
    pool: PoolId,
    held: Arc<Held>,
}

#[derive(Default)]
struct Placed(Mutex<HashMap<PoolId, Arc<Held>>>);

impl Bookmark {
    /// The state just before `seq`. `None` if too many blocks are live to keep a list of them.
    pub fn at(trace: &Trace, pool: PoolId, seq: u64) -> Option<Bookmark> {
        let mut states = States::new(trace, pool);
        let is_listed = states.bounded_at(seq).ok()?.summed.is_none();
        Some(Bookmark { pool, held: Arc::new(states.last.filter(|_| is_listed)?) })
    }

    /// Replaces the pool's bookmark in `trace`.
    pub fn place(&self, trace: &Trace) {
        let placed = trace.derived(Placed::default);
        let mut placed = placed.0.lock().unwrap_or_else(PoisonError::into_inner);
        placed.insert(self.pool, self.held.clone());
    }
}

/// The pool's bookmark, unless it is past `seq`.
pub(super) fn before(trace: &Trace, pool: PoolId, seq: u64) -> Option<Held> {
    let placed = trace.derived(Placed::default);
    let placed = placed.0.lock().unwrap_or_else(PoisonError::into_inner);
    placed.get(&pool).filter(|held| held.seq <= seq).map(|held| Held::clone(held))
}
