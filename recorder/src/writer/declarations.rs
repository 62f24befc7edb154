//! Declares each pool to a trace before its first event, and again when its description changes.

use std::sync::atomic::Ordering::{Relaxed, Release};

use poolscope_schema::fact::{Description, HEAP_UNTIL_TENSORS};
use poolscope_schema::note::{Basis, LIMIT_SETTING, Pool, StackMode};
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Body, Fact, Kind, PoolId, Shape, Totals};

use super::heap_state::{self, HAS_TENSORS, Mode};
use super::light::Light;
use super::pools::{self, HEAP, LATER_HEAP, RUST_HEAP};
use super::session::Session;
use super::{lane, samples};
use crate::options::Pools;
use crate::spool::Counter;
use crate::sys;
use crate::sys::thread::Entered;

impl Session {
    fn declared(&self, id: PoolId) -> Option<&'static Pool> {
        self.declarations[id.index()].get()
    }

    /// The pools that have events in this trace.
    pub fn declared_pools(&self) -> impl Iterator<Item = PoolId> {
        (0..=u8::MAX).map(PoolId).filter(|&id| self.declared(id).is_some())
    }

    /// Writes any event, with its exact time, after declaring its pool.
    pub fn event(&self, thread: &Entered, event: RawEvent) {
        self.declare(event.shape.pool);
        self.thread_id(thread);
        self.placed_event(
            thread,
            RawEvent { stack: self.stack_for(thread, &event.shape), ..event },
        );
    }

    /// Writes a heap's failed allocation.
    #[cold]
    pub(super) fn failure(&self, thread: &Entered, pool: PoolId, size_bytes: u64) {
        let shape = Shape::new(pool, Kind::Failed, size_bytes);
        self.declare(pool);
        // Only the preload library has a heap of its own to describe the limit with.
        let has_own_heap = cfg!(feature = "preload");
        let device_free_bytes =
            has_own_heap.then(|| self.room_under_limit(pool, size_bytes)).flatten();
        self.event(thread, RawEvent { shape, device_free_bytes, ..Default::default() });
    }

    /// Declares a pool if this trace has not seen it yet.
    #[inline]
    pub fn declare(&self, id: PoolId) {
        if self.declared(id).is_none() {
            sys::preserving_errno(|| match id {
                HEAP | RUST_HEAP if self.began_light => self.declare_light(id),
                _ => self.publish(pools::describe(id, self.stacks.mode())),
            });
        }
    }

    /// The stacks of a pool whose events are few enough to have one each.
    fn stacks_for_all(&self) -> StackMode {
        if self.stacks.is_on() { StackMode::All } else { StackMode::Off }
    }

    #[cold]
    fn declare_light(&self, id: PoolId) {
        let exact = pools::describe(id, self.stacks_for_all());
        let (basis, allocated_bytes) =
            if id == RUST_HEAP { (exact.basis, 0) } else { samples::opening() };
        let opening = Totals { allocated_bytes, ..Totals::default() };
        let pool = Pool { basis, opening, has_request_sizes: false, ..exact };
        self.describe_light(&pool);
        self.publish(pool);
    }

    fn describe_light(&self, pool: &Pool) {
        let mut description = Description::implied(pool, &[]);
        description.sample_interval_bytes = Some(self.sampling.interval_bytes);
        description.is_beside_tensors = self.pools == Pools::Auto && HAS_TENSORS.load(Relaxed);
        self.fact(None, Fact::Description(description));
    }

    /// The same for a pool of tensors.
    #[inline]
    pub fn declare_tensors(&self, id: PoolId, describe: impl FnOnce(&mut Pool)) {
        if self.declared(id).is_none() {
            sys::preserving_errno(|| {
                self.give_way_to_tensors();
                let mut pool = pools::describe(id, self.stacks_for_all());
                describe(&mut pool);
                self.publish(pool);
            });
        }
    }

    #[cold]
    fn give_way_to_tensors(&self) {
        let is_first = !HAS_TENSORS.swap(true, Relaxed);
        self.spool_dir.set(Counter::HasTensors, 1);
        if self.awaits_tensors.swap(false, Relaxed) {
            self.turn_light();
        } else if is_first && self.began_light {
            self.declared(HEAP).into_iter().for_each(|heap| self.describe_light(heap));
        }
    }

    /// Ends the exact heap, and goes on with a light one under its name.
    fn turn_light(&self) {
        if self.heap_mode() != Mode::Turning && !pools::has_history(HEAP) {
            samples::set_older_bytes(heap_state::opening(Basis::Summed).1.allocated_bytes);
        }
        self.amend(RUST_HEAP, |pool| pool.basis = Basis::UntilTensors);
        self.amend(HEAP, |pool| {
            (pool.basis, pool.name) = (Basis::UntilTensors, HEAP_UNTIL_TENSORS.to_owned())
        });
        self.declare_light(LATER_HEAP);
        self.heap_mode.store(Mode::Light as u8, Release);
        samples::follow(Mode::Light);
        lane::close_all();
        Entered::in_any_case(|thread| {
            Light::new(thread, HEAP).iter().for_each(Light::tell_older_samples)
        });
    }

    /// Declares a pool again, if `change` changes it.
    #[cold]
    pub fn amend(&self, id: PoolId, change: impl FnOnce(&mut Pool)) {
        let Some(declared) = self.declared(id) else { return };
        sys::preserving_errno(|| {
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
        let (name, limit_bytes, free_bytes) = sys::preserving_errno(sys::memory_limit)?;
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
        self.declarations[pool.id.index()].set(Some(Box::leak(Box::new(pool))));
    }
}
