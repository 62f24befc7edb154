//! What the agent and the Python package call, besides the C interface. `native.py` declares the
//! same. A package of one release may meet the library of another, so these only ever gain members.

use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::fact::{Detail, Gpu};
use poolscope_schema::note::{Basis, Ending, Pool};
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Body, Fact, Kind, PoolId, Shape};

use crate::api::table::Text;
use crate::options::{HeapMode, Options, Pools};
use crate::preload::torch::trace_state::{self, training};
use crate::preload::torch::training::Signal;
use crate::preload::torch::{devices, hooks, modules, pinned, switches, tracker};
use crate::stacks::python;
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::{Session, current, pools};

/// Runs `work` inside the recorder, if a recording is on.
pub fn recording<T>(work: impl FnOnce(&'static Session, &Entered) -> T) -> Option<T> {
    let thread = Entered::new()?;
    let session = current::session(&thread)?;
    Some(sys::preserving_errno(|| work(session, &thread)))
}

/// Starts the recording that the environment describes. Returns an `errno`, or 0.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_start() -> i32 {
    let Some(thread) = Entered::new() else { return libc::EDEADLK };
    let Some(mut options) = Options::from_environment() else { return libc::EINVAL };
    // This library was loaded too late to stand in front of malloc, unless it makes the links itself.
    if options.heap != HeapMode::Light || options.pools != Pools::Auto {
        options.pools = if options.pools.has_tensors() { Pools::Tensors } else { Pools::None };
    } else if link_heap(&thread).is_none() {
        return libc::ENOTSUP;
    }
    match current::start(&thread, options) {
        Ok(_) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    }
}

#[cfg(target_arch = "x86_64")]
fn link_heap(thread: &Entered) -> Option<()> {
    crate::preload::attached::link_own_process(thread)?;
    pools::note_history(pools::HEAP);
    Some(())
}

#[cfg(not(target_arch = "x86_64"))]
fn link_heap(_: &Entered) -> Option<()> {
    None
}

/// Finishes the trace, and hands its path to `receive`.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_stop(receive: extern "C" fn(*const u8, usize)) {
    if let Some(session) = Entered::new().and_then(|thread| current::stop(&thread, Ending::Stopped))
    {
        let path = session.trace_path.as_os_str().as_bytes();
        receive(path.as_ptr(), path.len());
    }
}

// `native.Signal`, which says what each means.
const SETUP: u32 = 0;
const BACKWARD_BEGINS: u32 = 1;
const BACKWARD_ENDS: u32 = 2;
const OPTIMIZER_BEGINS: u32 = 3;
const OPTIMIZER_ENDS: u32 = 4;
const TRAINING_SPAN: u32 = 5;
const MODULE_CALL: u32 = 6;
const MUTE: u32 = 7;
const GPU_EVENTS: u32 = 8;
const WANTED: u32 = 9;
const TRACK: u32 = 10;
const STAND_BY: u32 = 11;
const WATCH_END: u32 = 12;
const EXIT: u32 = 13;
const MODULE_ENTRY: u32 = 14;
const FOLLOW_PINNED: u32 = 15;

/// One of those, with its argument. Some have an answer.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_signal(signal: u32, number: u64) -> u64 {
    let train = |signal| {
        recording(|session, thread| trace_state::train(session, thread, signal)).unwrap_or(())
    };
    match signal {
        SETUP if recording(|session, _| training(session).is_set_up()) == Some(false) => {
            recording(|session, _| session.fact(None, Fact::ImportedPytorch));
            train(Signal::Setup);
            return 1;
        }
        BACKWARD_BEGINS | BACKWARD_ENDS => {
            recording(|session, thread| {
                hooks::set_backward_caller(session, thread, signal == BACKWARD_BEGINS);
                let begins = Signal::BackwardBegins(session.thread_id(thread));
                // `torch.autograd.grad` may be part of any phase.
                if number != 0 {
                    trace_state::train(
                        session,
                        thread,
                        if signal == BACKWARD_BEGINS { begins } else { Signal::BackwardEnds },
                    );
                }
            });
        }
        OPTIMIZER_BEGINS => train(Signal::OptimizerBegins(number != 0)),
        OPTIMIZER_ENDS => train(Signal::OptimizerEnds),
        TRAINING_SPAN => return recording(|session, _| training(session).innermost()).unwrap_or(0),
        MODULE_CALL => switches::MODULE_CALL.store(number as usize, Relaxed),
        MODULE_ENTRY => modules::CALL.store(number as usize, Relaxed),
        FOLLOW_PINNED => _ = recording(|_, _| pinned::follow()),
        MUTE => {
            switches::MUTED_THREAD.store(if number == 0 { 0 } else { sys::thread_id() }, Relaxed);
            return switches::MUTED_EVENTS.swap(0, Relaxed);
        }
        GPU_EVENTS => return devices::of(devices::gpu(number as u32)).events.load(Relaxed),
        WANTED => {
            let wanted = |session: &Session, _: &_| {
                let is_wanted = session.pools.has_tensors() && !switches::is_muted();
                if is_wanted { 1 + u64::from(session.is_exact) } else { 0 }
            };
            return recording(wanted).unwrap_or(0);
        }
        TRACK => return recording(|_, _| tracker::attach(number != 0).into()).unwrap_or(0),
        STAND_BY => switches::stand_by(),
        WATCH_END if number != 0 => python::begin_watch(),
        WATCH_END => python::end_watch(),
        EXIT => current::announce(Some(Ending::Exited { code: number as i32 & 0xff })),
        _ => {}
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_remark(text: Text) {
    recording(|session, _| session.note(None, Body::Remark { text: text.clipped() }));
}

/// States one of `native.Detail` about the process.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_detail(kind: u32, name: Text, value: Text) {
    recording(|session, _| {
        let (name, value) = (name.clipped(), value.clipped());
        let fact = match kind {
            0 => Fact::Detail(Detail::Rank(value.parse().ok()?)),
            1 => Fact::Detail(Detail::Version { name, version: value }),
            2 => Fact::Detail(Detail::Variable { name, value }),
            3 => {
                let (index, id) = (name.parse().ok()?, Gpu::id_of(&value)?);
                Fact::Gpu(Gpu { is_sampled: false, index, id })
            }
            _ => return None,
        };
        Some(session.fact(None, fact))
    });
}

/// The pool of one of PyTorch's GPUs, or of one of Paddle's. 0 if nothing records.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_gpu(index: u32, is_paddle: bool, opening_bytes: u64) -> u32 {
    let declare = |session: &Session, _: &_| {
        if !is_paddle {
            return devices::of(devices::gpu(index)).declare(session, devices::gpu(index));
        }
        let id = pools::named(&format!("gpu:{index}"), true);
        session.declare_tensors(id, |pool: &mut Pool| {
            (pool.allocator, pool.basis) = ("paddle".to_owned(), Basis::Paddle);
            (pool.opening.allocated_bytes, pool.stacks) = (opening_bytes, Default::default());
        });
        id
    };
    recording(declare).map_or(0, |pool| pool.0.into())
}

/// States one of a pool's settings.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_setting(pool: u8, key: Text, value: Text) {
    recording(|session, _| {
        let (key, value) = (key.clipped(), value.clipped());
        session.amend(PoolId(pool), |pool| {
            match pool.settings.iter_mut().find(|setting| setting.0 == key) {
                Some(setting) => setting.1 = value,
                None => pool.settings.push((key, value)),
            }
        });
    });
}

/// One of Paddle's allocate records, as it is.
#[unsafe(no_mangle)]
extern "C" fn poolscope_v1_paddle_row(pool: u8, row: &[u64; 5]) {
    let [is_allocate, id, bytes, allocated_bytes, reserved_bytes] = *row;
    let kind = if is_allocate == 0 { Kind::Free } else { Kind::Allocate };
    let event = RawEvent {
        shape: Shape::new(PoolId(pool), kind, bytes),
        allocated_bytes: Some(allocated_bytes),
        reserved_bytes: Some(reserved_bytes),
        source_id: Some(id),
        ..Default::default()
    };
    recording(|session, thread| session.placed_event(thread, event));
}
