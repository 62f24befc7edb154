//! The light heap: only sampled blocks and their frees become events.
//!
//! A call that is not sampled reads the thread's countdown or one byte of a filter, and no more. A
//! sample's event carries its weight, as [`Sampling`](poolscope_schema::fact::Sampling) explains, and so does its free.
//!
//! A heap that may turn light when tensors appear keeps the blocks that have a stack in the same
//! table, untold. They become the light heap's first events, so it begins with a fair sample.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use poolscope_schema::fact::STACK_INTERVAL_BYTES;
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Flags, Kind, PoolId, Shape, StackId};

use super::heap_state::Block;
pub use super::samples::countdown::passes_over;
use super::samples::{SAMPLES, TOTAL_BYTES, countdown};
pub use super::samples::{Sample, is_on, may_hold};
use super::session::Session;
use super::{current, pools};
use crate::sys::thread::Entered;

/// One light heap, while a thread that is inside the recorder looks at a call.
pub struct Light<'a> {
    pub session: &'static Session,
    thread: &'a Entered,
    /// [`pools::HEAP`] or [`pools::RUST_HEAP`].
    source: PoolId,
    pool: PoolId,
}

impl<'a> Light<'a> {
    pub fn new(thread: &'a Entered, source: PoolId) -> Option<Light<'a>> {
        let session = current::session(thread)?;
        let pool = session.light_pool(source)?;
        Some(Light { session, thread, source, pool })
    }

    /// One allocator may carve its blocks out of the other's.
    fn key(&self, address: u64) -> u64 {
        address | u64::from(self.source.0) << 63
    }

    /// Call this after a block has been obtained, unless the countdown passed over it. Returns the
    /// block if it was drawn.
    pub fn allocated(
        &self,
        address: u64,
        size_bytes: u64,
        flags: Flags,
        block_bytes: impl FnOnce() -> u64,
    ) -> Option<Block> {
        let Light { session, thread, .. } = *self;
        session.thread_id(thread);
        let next_interval = || session.schedule.next_interval_bytes();
        let chance = countdown::draw(thread, session.sampling, size_bytes, next_interval)?;
        let bytes = block_bytes();
        let sample = Sample {
            stack: session.native_stack(thread),
            pid: session.pid,
            ..Sample::new(session.sampling, size_bytes, bytes, chance)
        };
        self.add(address, sample, flags);
        Some(Block { address, bytes })
    }

    /// Adds a sample. Call this for what [`Light::freeing`] gave, if the block stayed after all.
    pub fn add(&self, address: u64, sample: Sample, flags: Flags) {
        if SAMPLES.insert(self.key(address), sample.pack()) {
            self.write(Kind::Allocate, flags, address, sample);
        } else {
            self.session.output.lose(Shape::new(self.pool, Kind::Allocate, 0));
        }
    }

    /// Call this before a block is released.
    pub fn freeing(&self, address: u64, flags: Flags) -> Option<Sample> {
        let value = may_hold(address).then(|| SAMPLES.remove(self.key(address)))??;
        let sample = Some(Sample::unpack(value)).filter(|sample| sample.is_told)?;
        self.write(Kind::Free, flags, address, sample);
        Some(sample)
    }

    pub fn failed(&self, size_bytes: u64) {
        self.session.failure(self.thread, self.pool, size_bytes);
    }

    fn write(&self, kind: Kind, flags: Flags, address: u64, sample: Sample) {
        let Sample { size_bytes, weight_bytes, stack, pid, .. } = sample;
        let shape = Shape { pool: self.pool, kind, flags, size_bytes, block_bytes: weight_bytes };
        if self.source == pools::HEAP {
            TOTAL_BYTES.fetch_add(shape.allocated_change(), Relaxed);
        }
        let stack = stack.filter(|_| kind == Kind::Allocate && pid == self.session.pid);
        self.session.declare(self.pool);
        let event = RawEvent { shape, address, stack, ..Default::default() };
        self.session.placed_event(self.thread, event);
    }

    /// Writes the samples that were kept while the heap was exact.
    pub(super) fn tell_older_samples(&self) {
        for entry in SAMPLES.entries() {
            let Some(address) = entry.key() else { continue };
            let value = entry.value.each_ref().map(|word| word.load(Acquire));
            let (sample, origin) = (Sample::unpack(value), value[2]);
            if origin == 0 || sample.is_told || entry.key() != Some(address) {
                continue;
            }
            self.write(Kind::Allocate, Flags::NONE, address, sample);
            let told = origin | Sample::TOLD;
            // Another thread may have freed it meanwhile, and has then written nothing.
            if entry.value[2].compare_exchange(origin, told, AcqRel, Acquire).is_err() {
                self.write(Kind::Free, Flags::NONE, address, sample);
            }
        }
    }
}

/// Keeps a block of an exact heap that has a stack, or is large, for when the heap turns light.
#[inline(never)]
pub(super) fn keep_untold(
    session: &Session,
    thread: &Entered,
    block: Block,
    size_bytes: u64,
    stack: Option<StackId>,
) {
    let (stack, chance) = match session.sampling.is_certain(size_bytes) {
        true => (stack.or_else(|| session.native_stack(thread)), 1.0),
        false => (stack, countdown::chance(block.bytes, STACK_INTERVAL_BYTES)),
    };
    let sample = Sample::new(session.sampling, size_bytes, block.bytes, chance);
    SAMPLES
        .insert(block.address, Sample { stack, pid: session.pid, is_told: false, ..sample }.pack());
}

/// Call this before a block of such a heap is released.
#[inline(always)]
pub(super) fn drop_untold(thread: &Entered, address: u64) {
    #[inline(never)]
    fn remove(thread: &Entered, address: u64) {
        // The heap may have turned since this call began.
        match Light::new(thread, pools::HEAP) {
            Some(light) => _ = light.freeing(address, Flags::NONE),
            None => _ = SAMPLES.remove(address),
        }
    }
    if may_hold(address) {
        remove(thread, address);
    }
}
