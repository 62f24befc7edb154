//! The pools of this process. They outlive any one recording, and are inherited across `fork`, so
//! the table takes no lock: a child could inherit it locked.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::note::{Basis, Pool, StackMode};
use poolscope_schema::{PoolId, Totals};

use super::{heap_state, identity};
use crate::sys::Published;

/// malloc, or Rust's global allocator where no preload library is recording malloc.
pub const HEAP: PoolId = PoolId(0);
/// Rust's global allocator, where it does not use the malloc that is being recorded.
pub const RUST_HEAP: PoolId = PoolId(1);
/// malloc's heap from the first tensor on, in a trace where it was exact until then.
pub const LATER_HEAP: PoolId = PoolId(252);
/// Address space that the program takes itself, and that which its allocator takes for the heap.
pub const MAPPED: PoolId = PoolId(253);
pub const HEAP_MAPPED: PoolId = PoolId(254);
/// Takes the events of all pools beyond the limit.
const OVERFLOW: PoolId = PoolId(u8::MAX);
const MAX_NAME_BYTES: usize = 256;

struct Entry {
    name: String,
    has_own_totals: bool,
}

static ENTRIES: [Published<Entry>; PoolId::COUNT] = [const { Published::empty() }; PoolId::COUNT];
/// The pool has had events that the next trace to declare it will not hold.
static HAS_HISTORY: [AtomicBool; PoolId::COUNT] = [const { AtomicBool::new(false) }; PoolId::COUNT];

/// The pool of this name, made at the first call.
pub fn named(name: &str, has_own_totals: bool) -> PoolId {
    let name = identity::clipped(name, MAX_NAME_BYTES);
    if name == "heap" {
        return HEAP;
    }
    let make = || Entry { name: name.to_owned(), has_own_totals };
    (RUST_HEAP.0 + 1..LATER_HEAP.0)
        .map(PoolId)
        .find(|id| ENTRIES[id.index()].get_or_publish(make).name == name)
        .unwrap_or(OVERFLOW)
}

#[inline]
pub fn note_history(pool: PoolId) {
    // Reading first keeps the cache line shared among threads.
    if !HAS_HISTORY[pool.index()].load(Relaxed) {
        HAS_HISTORY[pool.index()].store(true, Relaxed);
    }
}

/// The pool's next opening total will include all its earlier blocks.
pub fn forget_history(pool: PoolId) {
    HAS_HISTORY[pool.index()].store(false, Relaxed);
}

pub fn has_history(pool: PoolId) -> bool {
    HAS_HISTORY[pool.index()].load(Relaxed)
}

/// The note that declares a pool in a trace that is about to get its first event.
pub fn describe(id: PoolId, stacks: StackMode) -> Pool {
    if let MAPPED | HEAP_MAPPED = id {
        return describe_mappings(id, stacks != StackMode::Off);
    }
    let entry = ENTRIES[id.index()].get();
    let (name, basis) = match (id, entry) {
        (HEAP | LATER_HEAP, _) => ("heap", None),
        (RUST_HEAP, _) => ("rust-heap", None),
        (_, Some(entry)) => (entry.name.as_str(), entry.has_own_totals.then_some(Basis::Reported)),
        (_, None) => ("other pools", None),
    };
    let basis = basis.unwrap_or(if has_history(id) { Basis::SinceStart } else { Basis::Summed });
    let (allocator, opening) = if matches!(id, HEAP | LATER_HEAP) {
        heap_state::opening(basis)
    } else {
        ("", Totals::default())
    };
    Pool {
        id,
        name: name.to_owned(),
        allocator: allocator.to_owned(),
        basis,
        opening,
        has_request_sizes: true,
        stacks,
        ..Default::default()
    }
}

/// A new trace is told of every mapping, so these pools always start from nothing.
fn describe_mappings(id: PoolId, has_stacks: bool) -> Pool {
    Pool {
        id,
        name: if id == MAPPED { "mapped" } else { "heap-mapped" }.to_owned(),
        allocator: "kernel".to_owned(),
        stacks: if has_stacks && id == MAPPED { StackMode::All } else { StackMode::Off },
        ..Default::default()
    }
}
