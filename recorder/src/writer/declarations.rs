//! What a trace has been told of its pools.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use poolscope_schema::note::{Basis, LIMIT_SETTING, Pool, StackMode};
use poolscope_schema::{Body, PoolId};

use super::{Session, pools};
use crate::Pools;
use crate::station::Counter;
use crate::sys::{self, Published};

/// A framework's tensors have appeared in this process, or in the one that it was forked from.
static HAS_TENSORS: AtomicBool = AtomicBool::new(false);

pub struct Declarations {
    pools: [Published<Pool>; PoolId::COUNT],
    /// By id, less one.
    private_pools: Mutex<Vec<[u64; 2]>>,
}

impl Declarations {
    pub fn new() -> Declarations {
        Declarations { pools: [const { Published::empty() }; _], private_pools: Mutex::default() }
    }
}

/// Whether a trace that begins now records the heap.
pub fn records_heap(pools: Pools) -> bool {
    matches!(pools, Pools::Heap | Pools::HeapAndTensors)
        || (pools == Pools::Auto && !HAS_TENSORS.load(Relaxed))
}

impl Session {
    fn declared(&self, id: PoolId) -> Option<&'static Pool> {
        self.declarations.pools[id.index()].get()
    }

    /// The pools that have events in this trace.
    pub fn declared_pools(&self) -> impl Iterator<Item = PoolId> {
        (0..=u8::MAX).map(PoolId).filter(|&id| self.declared(id).is_some())
    }

    /// Declares a pool if this trace has not seen it yet.
    #[inline]
    pub fn declare(&self, id: PoolId) {
        if self.declared(id).is_none() {
            sys::unnoticed(|| self.publish(pools::describe(id, self.stacks.mode())));
        }
    }

    /// The same for a pool of tensors, whose allocations are few enough to have a stack each.
    #[inline]
    pub fn declare_tensors(&self, id: PoolId, describe: impl FnOnce(&mut Pool)) {
        if self.declared(id).is_none() {
            sys::unnoticed(|| {
                self.give_way_to_tensors();
                let stacks = if self.stacks.mode() == StackMode::Off {
                    StackMode::Off
                } else {
                    StackMode::All
                };
                let mut pool = pools::describe(id, stacks);
                describe(&mut pool);
                self.publish(pool);
            });
        }
    }

    #[cold]
    fn give_way_to_tensors(&self) {
        HAS_TENSORS.store(true, Relaxed);
        self.station.set(Counter::HasTensors, 1);
        if !records_heap(self.pools) && self.records_heap.swap(false, Relaxed) {
            for id in [pools::HEAP, pools::RUST_HEAP] {
                self.amend(id, |pool| pool.basis = Basis::UntilTensors);
            }
        }
    }

    /// Declares a pool again, if `change` changes it.
    #[cold]
    pub fn amend(&self, id: PoolId, change: impl FnOnce(&mut Pool)) {
        let Some(declared) = self.declared(id) else { return };
        sys::unnoticed(|| {
            let mut pool = declared.clone();
            change(&mut pool);
            if pool != *declared {
                self.publish(pool);
            }
        });
    }

    /// At a failure on the host: states the `ulimit` that has no room for the request, if any, and
    /// gives what that still leaves.
    #[cold]
    pub fn room_under_limit(&self, id: PoolId, size_bytes: u64) -> Option<u64> {
        /// A heap asks the system for up to this much more than the request.
        const HEAP_GROWTH_BYTES: u64 = 4 << 20;
        let (name, limit_bytes, free_bytes) = sys::unnoticed(sys::memory_limit)?;
        if free_bytes >= size_bytes.saturating_add(HEAP_GROWTH_BYTES) {
            return None;
        }
        self.amend(id, |pool| {
            pool.capacity_bytes = Some(limit_bytes);
            pool.settings = vec![(LIMIT_SETTING.to_owned(), name.to_owned())];
        });
        Some(free_bytes)
    }

    /// The note comes first, so it has its position before any event of a thread that finds the
    /// pool declared. Racing threads declare it twice, which does no harm.
    #[cold]
    fn publish(&self, pool: Pool) {
        self.note(None, Body::Pool(Box::new(pool.clone())));
        self.declarations.pools[pool.id.index()].set(Some(Box::leak(Box::new(pool))));
    }

    /// The trace's id for one of PyTorch's private pools. Two zeros are the default pool.
    pub fn private_pool(&self, pair: [u64; 2]) -> Option<u32> {
        let pair = Some(pair).filter(|&pair| pair != [0, 0])?;
        let mut known =
            self.declarations.private_pools.lock().unwrap_or_else(PoisonError::into_inner);
        let index = known.iter().position(|&other| other == pair).unwrap_or_else(|| {
            known.push(pair);
            let name = format!("({}, {})", pair[0], pair[1]);
            self.note(None, Body::PrivatePool { id: known.len() as u32, name });
            known.len() - 1
        });
        Some(index as u32 + 1)
    }
}
