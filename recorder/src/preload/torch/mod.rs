//! PyTorch's tensors. Its allocators tell its profiler of every block through plain symbols of
//! `libc10.so`; this library defines the same names, records each call, and passes it on.
//!
//! On a GPU the calls come with the device's allocator locked, so they never take the GIL.

mod c10;
pub mod devices;
pub mod tracker;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Kind, Shape, StackId};

use crate::stacks::python::Walk;
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::training::{Awaits, Signal};
use crate::writer::{Session, current, pools};
use c10::Device;

/// The CPU allocator keeps a table of sizes only while it is told to. A table that misses blocks
/// gives wrong totals and warnings, so once this is set it stays.
static TRACKS_CPU: AtomicBool = AtomicBool::new(false);
/// The code object of a module's call.
pub static MODULE_CALL: AtomicUsize = AtomicUsize::new(0);
/// The thread whose tensors are poolscope's own, to test the hook or to probe, and their events.
pub static MUTED_THREAD: AtomicU32 = AtomicU32::new(0);
pub static MUTED_EVENTS: AtomicU64 = AtomicU64::new(0);

/// Keeps the CPU's totals right for a recording that may start later.
pub fn stand_by() {
    TRACKS_CPU.store(true, Relaxed);
}

#[inline]
pub fn is_muted() -> bool {
    let muted = MUTED_THREAD.load(Relaxed);
    muted != 0 && muted == sys::thread_id()
}

pub fn session(thread: &Entered) -> Option<&'static Session> {
    current::session(thread).filter(|session| session.pools.has_tensors())
}

/// `c10::initLogging`, which `import torch` calls once with the GIL, before it makes any tensor.
#[unsafe(export_name = "_ZN3c1011initLoggingEv")]
extern "C" fn imported() {
    c10::originals().init_logging.into_iter().for_each(|original| original());
    if Entered::new().is_some_and(|thread| session(&thread).is_some()) {
        super::agent::inject();
    }
}

/// `c10::memoryProfilingEnabled`, which the CPU allocator asks before each report.
#[unsafe(export_name = "_ZN3c1022memoryProfilingEnabledEv")]
extern "C" fn wants_cpu_reports() -> bool {
    let original = c10::originals().is_profiling;
    let thread = Entered::new();
    let is_wanted = TRACKS_CPU.load(Relaxed) || thread.as_ref().and_then(session).is_some();
    if let Some(thread) = thread.filter(|_| is_wanted) {
        if !TRACKS_CPU.load(Relaxed) {
            stand_by();
        }
        c10::guard_forks();
        thread.is_in_cpu_allocator.set(true);
    }
    is_wanted || original.is_some_and(|original| original())
}

/// `c10::reportMemoryUsageToProfiler`. A free has negative bytes.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
extern "C" fn used(address: u64, bytes: i64, allocated: u64, reserved: u64, device: Device) {
    if let Some(original) = c10::originals().used {
        original(address, bytes, allocated, reserved, device);
    }
    let kind = if bytes < 0 { Kind::Free } else { Kind::Allocate };
    record(kind, address, bytes.unsigned_abs(), (allocated, reserved), device);
}

/// `c10::reportOutOfMemoryToProfiler`.
#[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
extern "C" fn refused(bytes: i64, allocated: u64, reserved: u64, device: Device) {
    if let Some(original) = c10::originals().refused {
        original(bytes, allocated, reserved, device);
    }
    record(Kind::Failed, 0, bytes as u64, (allocated, reserved), device);
}

fn record(kind: Kind, address: u64, bytes: u64, totals: (u64, u64), device: Device) {
    let Some(thread) = Entered::new().filter(|_| bytes > 0) else { return };
    let is_allocator = thread.is_in_cpu_allocator.take() || !device.is_cpu();
    if is_muted() {
        MUTED_EVENTS.fetch_add(1, Relaxed);
        return;
    }
    let session = session(&thread);
    let mut event = RawEvent { address, ..Default::default() };
    // Storage in shared memory and in mapped files reports itself too, with totals of 0.
    if totals.0 == 0 && device.is_cpu() && (kind == Kind::Allocate || !is_allocator) {
        let pool = devices::shared_pool();
        let Some(session) = session else { return pools::note_history(pool) };
        session.declare_tensors(pool, |_| ());
        event.shape = Shape::new(pool, kind, bytes);
    } else {
        let state = devices::of(device);
        let pool = session.map(|session| state.declare(session, device));
        state.count(totals);
        event.shape = Shape::new(pool.unwrap_or_default(), kind, bytes);
        event.allocated_bytes = Some(totals.0);
        if !device.is_cpu() {
            event.reserved_bytes = Some(totals.1);
            state.complete(&mut event, session, device);
        } else if kind == Kind::Failed {
            event.device_free_bytes =
                session.and_then(|s| s.room_under_limit(event.shape.pool, bytes));
        }
    }
    if let Some(session) = session {
        event.stack = (kind != Kind::Free).then(|| place(session, &thread)).flatten();
        session.placed_event(&thread, event);
    }
}

/// An allocation's stack. It may also show that a forward pass has begun.
fn place(session: &Session, thread: &Entered) -> Option<StackId> {
    let id = session.thread_id(thread);
    let Some(walk) = Walk::begin(id == session.pid) else {
        // In a backward pass, threads that run no Python work for whoever called it.
        return session.stacks.caller().or_else(|| session.native_stack(thread));
    };
    let awaits = session.training.awaits(id);
    if awaits != Awaits::Nothing {
        let trains = c10::originals().has_gradients.is_none_or(|has_gradients| has_gradients());
        let call = MODULE_CALL.load(Relaxed);
        if (trains || awaits != Awaits::Gradients) && walk.places().any(|place| place.code == call)
        {
            session.train(thread, if trains { Signal::Forward } else { Signal::Inference });
        } else if trains && awaits == Awaits::AnyTensor {
            session.train(thread, Signal::Tensor);
        }
    }
    // Autograd's threads run Python too, for custom functions and to recompute checkpoints.
    let is_called = id != session.pid && session.stacks.caller().is_some() && is_autograd(thread);
    session.stacks.capture_python(&walk, is_called, &|body| session.note(None, body))
}

fn is_autograd(thread: &Entered) -> bool {
    const YES: u8 = 1;
    const NO: u8 = 2;
    if thread.is_autograd.get() == 0 {
        let name = sys::unnoticed(sys::thread_name);
        thread.is_autograd.set(if name.starts_with(b"pt_autograd") { YES } else { NO });
    }
    thread.is_autograd.get() == YES
}

/// Notes the calling thread's stack as that of a backward pass, or forgets it.
pub fn set_backward_caller(session: &Session, thread: &Entered, is_caller: bool) {
    let walk = Walk::begin(session.thread_id(thread) == session.pid).filter(|_| is_caller);
    session.stacks.set_caller(walk.as_ref(), &|body| session.note(None, body));
}
