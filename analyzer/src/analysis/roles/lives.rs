//! Follows each block of a pool from its allocation to its free.

use std::collections::BTreeMap;

use foldhash::HashMap;
use poolscope_schema::note::Block;
use poolscope_schema::{Columns, Event, Kind, PoolId, StackId};

use super::listed::{Entry, Listed};
use super::passes::Passes;
use crate::Result;
use crate::analysis::state::PoolState;
use crate::pytorch_settings::GRANULE_BYTES;
use crate::trace::Trace;

/// One block, over its whole life.
#[derive(Debug, Clone, Copy)]
pub struct Life<'a> {
    pub block: Block,
    /// The event that freed it; `None` if it was live at the end.
    pub died: Option<u64>,
    /// How many blocks its stack had made before it in the same pass.
    pub(super) nth: u32,
    /// The agent's word on it.
    pub(super) entry: Option<Entry<'a>>,
    /// The agent listed several tensors in it.
    pub(super) is_shared: bool,
    /// When it was made, a live block or perhaps its segment's end came right after it. So it may
    /// be a free block that was not split, and larger than its request.
    pub may_have_tail: bool,
}

impl<'a> Life<'a> {
    pub(super) fn of(block: Block) -> Life<'a> {
        Life { block, died: None, nth: 0, entry: None, is_shared: false, may_have_tail: false }
    }

    /// True if it is live just before the event `seq`.
    pub fn is_live_at(&self, seq: u64) -> bool {
        self.block.seq.is_none_or(|born| born < seq) && self.died.is_none_or(|died| died >= seq)
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.block.address) < self.block.block_bytes
    }

    /// Of two lists the one with the more lasting role counts, and then the later one.
    pub(super) fn learn(&mut self, entry: Entry<'a>) {
        if self.entry.is_none_or(|known| entry.role <= known.role) {
            self.is_shared = self.entry.is_some_and(|known| known.list == entry.list);
            self.entry = Some(entry);
        }
    }
}

/// Hands each block to `visit` as it is freed, and then those that are left. Returns the listed
/// tensors that lay in no block. Memory is in proportion to the live blocks.
pub fn follow<'a>(
    trace: &Trace,
    pool: PoolId,
    passes: &Passes,
    listed: &Listed<'a>,
    mut visit: impl FnMut(&Life<'a>),
) -> Result<Vec<Entry<'a>>> {
    let first_seq = trace.detail_begins().unwrap_or(0);
    let opening = PoolState::at(trace, pool, first_seq)?;
    let mut live: BTreeMap<u64, Life> =
        opening.allocated().map(|block| (block.address, Life::of(*block))).collect();
    let (mut entries, mut outside) = (listed.entries.iter().copied().peekable(), Vec::new());
    let mut learn_until = |seq: u64, live: &mut BTreeMap<u64, Life<'a>>| {
        while let Some(entry) = entries.next_if(|entry| entry.seq <= seq) {
            let address = entry.tensor.address;
            match live.range_mut(..=address).next_back().filter(|(_, life)| life.holds(address)) {
                Some((_, life)) if life.block.seq.is_none_or(|born| born < entry.seq) => {
                    life.learn(entry)
                }
                // Where a budget took the events, its block may have been freed since.
                _ if entry.seq < first_seq => {}
                _ => outside.push(entry),
            }
        }
    };
    let (mut pass, mut made) = (None, HashMap::<Option<StackId>, u32>::default());
    let columns = Columns::ADDRESS | Columns::STACK | Columns::STREAM | Columns::THREAD;
    trace.for_each_event(first_seq..u64::MAX, columns, |event: &Event| {
        let Some(address) = event.address.filter(|_| event.shape.pool == pool) else { return };
        learn_until(event.seq, &mut live);
        let ended = match event.shape.kind {
            Kind::Free => live.remove(&address),
            Kind::Allocate => {
                let now = passes.index_at(event.seq);
                if std::mem::replace(&mut pass, now) != now {
                    made.clear();
                }
                let count = made.entry(event.stack).or_default();
                let nth = std::mem::replace(count, count.wrapping_add(1));
                let end = address.wrapping_add(event.shape.block_bytes);
                let may_have_tail = end.is_multiple_of(GRANULE_BYTES) || live.contains_key(&end);
                let block = Block {
                    address,
                    size_bytes: event.shape.size_bytes,
                    block_bytes: event.shape.block_bytes,
                    seq: Some(event.seq),
                    thread: event.thread,
                    stream: event.stream,
                    stack: event.stack,
                    ..Default::default()
                };
                live.insert(address, Life { nth, may_have_tail, ..Life::of(block) })
            }
            _ => None,
        };
        ended.into_iter().for_each(|life| visit(&Life { died: Some(event.seq), ..life }));
    });
    learn_until(u64::MAX, &mut live);
    live.values().for_each(visit);
    Ok(outside)
}
