//! PyTorch's tensors. Its allocators tell its profiler of every block through plain symbols of
//! `libc10.so`; this library defines the same names, records each call, and passes it on.
//!
//! On a GPU the calls come with the device's allocator locked, so they never take the GIL.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Body, Fact, Kind, Shape, StackId};

use super::c10::{self, Device};
use super::switches::{MODULE_CALL, MUTED_EVENTS, TRACKS_CPU, is_muted, session, stand_by};
use super::trace_state::{train, training};
use super::training::{Awaits, Signal};
use super::trampoline::{Next, trampoline};
use super::{devices, modules};
use crate::preload::agent;
use crate::preload::heap::tensors;
use crate::stacks::python::Walk;
use crate::sys;
use crate::sys::thread::{Entered, zeroed_thread_local};
use crate::writer::{Session, pools};

/// What the hooks keep for each thread.
struct ThreadState {
    /// The CPU allocator is about to report on this thread.
    is_in_cpu_allocator: Cell<bool>,
    /// Whether this is one of autograd's threads; 0 until that is known.
    is_autograd: Cell<u8>,
}

zeroed_thread_local!(fn own_state() -> *const ThreadState = "poolscope_torch_thread");

#[inline(always)]
fn state_of(_: &Entered) -> &ThreadState {
    // SAFETY: the state lives as long as its thread, which the borrowed `Entered` cannot leave.
    unsafe { &*own_state() }
}

trampoline!("_ZN3c1011initLoggingEv" => imported);

/// `c10::initLogging`, which `import torch` calls once with the GIL, before it makes any tensor.
extern "C" fn imported() -> Next {
    if Entered::new().is_some_and(|thread| session(&thread).is_some()) {
        agent::inject();
    }
    c10::originals().init_logging
}

trampoline!("_ZN3c1022memoryProfilingEnabledEv" => wants_cpu_reports);

/// `c10::memoryProfilingEnabled`, which the CPU allocator asks before each report.
extern "C" fn wants_cpu_reports() -> Next {
    let original = c10::originals().is_profiling;
    let thread = Entered::new();
    let is_wanted = TRACKS_CPU.load(Relaxed) || thread.as_ref().and_then(session).is_some();
    if let Some(thread) = thread.filter(|_| is_wanted) {
        if !TRACKS_CPU.load(Relaxed) {
            stand_by();
        }
        c10::guard_forks();
        state_of(&thread).is_in_cpu_allocator.set(true);
    }
    if is_wanted { Next::answer::<true>() } else { original }
}

trampoline!("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE" => used);

/// `c10::reportMemoryUsageToProfiler`. A free has negative bytes.
extern "C" fn used(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) -> Next {
    let kind = if bytes < 0 { Kind::Free } else { Kind::Allocate };
    record(kind, address, bytes.unsigned_abs(), (allocated, reserved), device);
    c10::originals().used
}

trampoline!("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE" => refused);

/// `c10::reportOutOfMemoryToProfiler`.
extern "C" fn refused(bytes: i64, allocated: u64, reserved: u64, device: Device) -> Next {
    record(Kind::Failed, 0, bytes as u64, (allocated, reserved), device);
    c10::originals().refused
}

fn record(kind: Kind, address: u64, bytes: u64, totals: (u64, u64), device: Device) {
    let Some(thread) = Entered::new().filter(|_| bytes > 0) else { return };
    let is_allocator = state_of(&thread).is_in_cpu_allocator.take() || !device.is_cpu();
    if is_muted() {
        MUTED_EVENTS.fetch_add(1, Relaxed);
        return;
    }
    let session = session(&thread);
    if let Some(session) = session.filter(|_| kind == Kind::Allocate && device.is_cpu()) {
        tensors::claim(session, &thread, address, bytes);
    }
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
pub(super) fn place(session: &Session, thread: &Entered) -> Option<StackId> {
    let id = session.thread_id(thread);
    let Some(walk) = Walk::begin(id == session.pid) else {
        // In a backward pass, threads that run no Python work for whoever called it.
        return session.stacks.caller().or_else(|| session.native_stack(thread));
    };
    let awaits = training(session).awaits(id);
    if awaits != Awaits::Nothing {
        let trains = c10::originals().has_gradients.is_none_or(|has_gradients| has_gradients());
        let call = MODULE_CALL.load(Relaxed);
        if (trains || awaits != Awaits::Gradients)
            && walk.places().any(|place| place.code() == call)
        {
            train(session, thread, if trains { Signal::Forward } else { Signal::Inference });
        } else if trains && awaits == Awaits::AnyTensor {
            train(session, thread, Signal::Tensor);
        }
    }
    // Autograd's threads run Python too, for custom functions and to recompute checkpoints.
    let is_called = id != session.pid && session.stacks.caller().is_some() && is_autograd(thread);
    // The same lines make another stack in each module.
    let module = modules::innermost(session, &walk);
    let write = |body: Body| {
        let new = if let Body::Stack(stack) = &body { Some(stack.id) } else { None };
        let is_kept = session.note(None, body);
        if let Some((stack, module)) = new.zip(module.as_ref()).filter(|_| is_kept) {
            session.fact(None, Fact::StackModule { stack, path: module.path.to_string() });
        }
        is_kept
    };
    let variant = module.as_ref().map_or(0, |module| module.key);
    session.stacks.capture_python(&walk, is_called, variant, &write)
}

fn is_autograd(thread: &Entered) -> bool {
    const YES: u8 = 1;
    const NO: u8 = 2;
    let known = &state_of(thread).is_autograd;
    if known.get() == 0 {
        let name = sys::preserving_errno(sys::thread_name);
        known.set(if name.starts_with(b"pt_autograd") { YES } else { NO });
    }
    known.get() == YES
}

/// Notes the calling thread's stack as that of a backward pass, or forgets it.
pub fn set_backward_caller(session: &Session, thread: &Entered, is_caller: bool) {
    let walk = Walk::begin(session.thread_id(thread) == session.pid).filter(|_| is_caller);
    session.stacks.set_caller(walk.as_ref(), &|body| session.note(None, body));
}
