//! The pool of each device, and its totals, which are followed whether or not anything records.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Mutex, PoisonError};

use poolscope_schema::note::{Basis, Pool};
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Kind, PoolId, Totals};

use super::c10::{self, Device};
use super::details::{self, Details};
use crate::sys;
use crate::writer::{Session, pools};

/// PyTorch uses the first of these that is set.
const SETTINGS_VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

pub struct State {
    /// 0 until it has one.
    pool: AtomicU8,
    allocated_bytes: AtomicU64,
    reserved_bytes: AtomicU64,
    pub events: AtomicU64,
    /// Taken only under the device's own lock, and never for the CPU.
    pub details: Mutex<Details>,
}

/// The accelerators by index, then the CPU.
static STATES: [State; 129] = [const {
    State {
        pool: AtomicU8::new(0),
        allocated_bytes: AtomicU64::new(0),
        reserved_bytes: AtomicU64::new(0),
        events: AtomicU64::new(0),
        details: Mutex::new(Details::NONE),
    }
}; _];

pub fn of(device: Device) -> &'static State {
    &STATES[if device.is_cpu() { STATES.len() - 1 } else { device.index.max(0) as usize }]
}

pub fn gpu(index: u32) -> Device {
    Device { kind: Device::CUDA, index: index.min(i8::MAX as u32) as i8 }
}

pub fn shared_pool() -> PoolId {
    sys::preserving_errno(|| pools::named("cpu-shared", false))
}

impl State {
    /// The device's pool, declared in this trace. It opens with the totals counted so far.
    #[inline]
    pub fn declare(&self, session: &Session, device: Device) -> PoolId {
        if self.pool.load(Relaxed) == 0 {
            let name = || format!("gpu:{}", device.index.max(0));
            let name = || if device.is_cpu() { "cpu".to_owned() } else { name() };
            self.pool.store(sys::preserving_errno(|| pools::named(&name(), true)).0, Relaxed);
        }
        let id = PoolId(self.pool.load(Relaxed));
        session.declare_tensors(id, |pool| self.describe(pool, device));
        id
    }

    fn describe(&self, pool: &mut Pool, device: Device) {
        pool.basis = Basis::Reported;
        pool.opening = Totals {
            allocated_bytes: self.allocated_bytes.load(Relaxed),
            pending_bytes: 0,
            reserved_bytes: (!device.is_cpu()).then(|| self.reserved_bytes.load(Relaxed)),
        };
        pool.has_request_sizes = device.is_cpu() || details::is_attached();
        if device.has_caching_allocator() {
            pool.allocator = "pytorch-caching".to_owned();
            // Scripts set these for themselves, after the trace has noted the environment.
            let set =
                |name: &&str| Some((name.to_string(), sys::variable(name)?.into_string().ok()?));
            pool.settings.extend(SETTINGS_VARIABLES.iter().find_map(set));
            c10::memory_info();
        }
    }

    #[inline]
    pub fn count(&self, (allocated_bytes, reserved_bytes): (u64, u64)) {
        self.allocated_bytes.store(allocated_bytes, Relaxed);
        self.reserved_bytes.store(reserved_bytes, Relaxed);
        // Only a GPU's count is read, and a GPU reports under its lock.
        self.events.store(self.events.load(Relaxed) + 1, Relaxed);
    }

    /// Adds to a GPU's event what the report itself does not say.
    pub fn complete(&self, event: &mut RawEvent, session: Option<&Session>, device: Device) {
        if !device.has_caching_allocator() {
            return;
        }
        if let Some(session) = session.filter(|_| event.shape.kind == Kind::Failed)
            && let Some((free_bytes, total_bytes)) = sys::preserving_errno(c10::device_memory)
        {
            event.device_free_bytes = Some(free_bytes);
            session.amend(event.shape.pool, |pool| pool.capacity_bytes = Some(total_bytes));
        }
        if details::is_attached() {
            self.details.lock().unwrap_or_else(PoisonError::into_inner).complete(event, session);
        }
    }
}
