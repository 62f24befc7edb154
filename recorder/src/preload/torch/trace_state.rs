//! What is kept of PyTorch for each trace: its training loop, and the names of its private pools.

use std::sync::{Mutex, PoisonError};

use poolscope_schema::Body;

use super::training::{Signal, Spans, Training};
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::spans::{AUTOMATIC_SPANS, AutomaticSpans, SpanWriter};
use crate::writer::{PerTrace, Session};

static TRAINING: PerTrace<Training> = PerTrace::new();
/// In the order of their ids, which start at 1.
static PRIVATE_POOLS: PerTrace<Mutex<Vec<[u64; 2]>>> = PerTrace::new();

impl Spans for SpanWriter<'_> {
    fn begin(&self, name: &str, step: Option<u64>) -> u64 {
        self.open(name, step, false)
    }

    fn end(&self, id: u64) {
        self.close(id);
    }
}

/// Has the training loop told of the program's own spans. Those from before `import torch` count.
pub fn follow_own_spans() {
    AUTOMATIC_SPANS.set(Some(&AutomaticSpans {
        make_way: |spans, name, is_step| {
            training(spans.session).before_own_span(name, is_step, spans)
        },
        end_around: |spans, id| training(spans.session).end_own_span(id, spans),
    }));
}

#[inline]
pub fn training(session: &Session) -> &'static Training {
    TRAINING.of(session)
}

/// Tells the training loop what has happened, which may begin or end spans.
#[cold]
pub fn train(session: &Session, thread: &Entered, signal: Signal) {
    sys::preserving_errno(|| training(session).signal(signal, &SpanWriter { session, thread }));
}

/// The trace's id for one of PyTorch's private pools. Two zeros are the default pool.
pub fn private_pool_id(session: &Session, pair: [u64; 2]) -> Option<u32> {
    let pair = Some(pair).filter(|&pair| pair != [0, 0])?;
    let mut known = PRIVATE_POOLS.of(session).lock().unwrap_or_else(PoisonError::into_inner);
    let index = known.iter().position(|&other| other == pair).unwrap_or_else(|| {
        known.push(pair);
        let name = format!("({}, {})", pair[0], pair[1]);
        session.note(None, Body::PrivatePool { id: known.len() as u32, name });
        known.len() - 1
    });
    Some(index as u32 + 1)
}
