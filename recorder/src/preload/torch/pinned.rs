//! Pinned host memory, as the pool `pinned`. PyTorch reports none of it to its profiler, so its
//! calls to CUDA are relinked to the wrappers here.
//!
//! These are the blocks that are locked in RAM. PyTorch rounds each up to a power of two and keeps
//! it for later tensors, so a block outlives the tensor that it was made for.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_uint};
use std::sync::{Mutex, OnceLock, PoisonError};

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Kind, Shape};

use super::{hooks, switches};
use crate::preload::elf::{self, Replacement};
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::{PerTrace, pools};

const LIBRARY: &CStr = c"libtorch_cuda.so";
const OUT_OF_MEMORY: c_int = 2;

struct Runtime {
    allocate: unsafe extern "C" fn(*mut u64, usize, c_uint) -> c_int,
    free: unsafe extern "C" fn(u64) -> c_int,
    register: unsafe extern "C" fn(u64, usize, c_uint) -> c_int,
    unregister: unsafe extern "C" fn(u64) -> c_int,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();
/// The sizes of the live blocks, by address.
static SIZES: PerTrace<Mutex<BTreeMap<u64, u64>>> = PerTrace::new();

/// Call this once PyTorch is imported. `None` if it is not a CUDA build.
pub fn follow() -> Option<()> {
    let library = Some(LIBRARY);
    // SAFETY: CUDA's runtime declares the functions so.
    let found = unsafe {
        Runtime {
            allocate: sys::function(library, c"cudaHostAlloc")?,
            free: sys::function(library, c"cudaFreeHost")?,
            register: sys::function(library, c"cudaHostRegister")?,
            unregister: sys::function(library, c"cudaHostUnregister")?,
        }
    };
    let changes = [
        (c"cudaHostAlloc", found.allocate as usize, allocate as *const ()),
        (c"cudaFreeHost", found.free as usize, free as *const ()),
        (c"cudaHostRegister", found.register as usize, register as *const ()),
        (c"cudaHostUnregister", found.unregister as usize, unregister as *const ()),
    ]
    .map(|(name, old, new)| Replacement { name, old, new: new.addr() });
    RUNTIME.set(found).ok()?;
    let inside = sys::symbol_in(library, c"_ZN2at4cuda26getCurrentDevicePropertiesEv").addr();
    // SAFETY: only PyTorch's own library is used, which Python never unloads. Each wrapper calls
    // the function that it replaces.
    unsafe { elf::module_at(inside)?.rebind(&changes) };
    Some(())
}

fn runtime() -> &'static Runtime {
    // The wrappers are linked only after it has been set.
    RUNTIME.wait()
}

unsafe extern "C" fn allocate(out: *mut u64, bytes: usize, flags: c_uint) -> c_int {
    // SAFETY: the caller's arguments are passed on, and a success has written `out`.
    unsafe {
        let status = (runtime().allocate)(out, bytes, flags);
        match status {
            0 => record(Kind::Allocate, *out, bytes),
            OUT_OF_MEMORY => record(Kind::Failed, 0, bytes),
            _ => None,
        };
        status
    }
}

unsafe extern "C" fn register(address: u64, bytes: usize, flags: c_uint) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    let status = unsafe { (runtime().register)(address, bytes, flags) };
    if status == 0 {
        record(Kind::Allocate, address, bytes);
    }
    status
}

unsafe extern "C" fn free(address: u64) -> c_int {
    record(Kind::Free, address, 0);
    // SAFETY: the caller's argument is passed on.
    unsafe { (runtime().free)(address) }
}

unsafe extern "C" fn unregister(address: u64) -> c_int {
    record(Kind::Free, address, 0);
    // SAFETY: the caller's argument is passed on.
    unsafe { (runtime().unregister)(address) }
}

/// A free takes its size from its allocation.
fn record(kind: Kind, address: u64, bytes: usize) -> Option<()> {
    let thread = Entered::new()?;
    let pool = sys::preserving_errno(|| pools::named("pinned", false));
    let Some(session) = switches::session(&thread) else {
        pools::note_history(pool);
        return None;
    };
    let mut sizes = SIZES.of(session).lock().unwrap_or_else(PoisonError::into_inner);
    let bytes = if kind == Kind::Free { sizes.remove(&address)? } else { bytes as u64 };
    if kind == Kind::Allocate {
        sizes.insert(address, bytes);
    }
    let shape = Shape::new(pool, kind, bytes);
    session.declare_tensors(pool, |pool| pool.allocator = "pytorch-pinned".to_owned());
    let stack = (kind != Kind::Free).then(|| hooks::place(session, &thread)).flatten();
    session.placed_event(&thread, RawEvent { shape, address, stack, ..Default::default() });
    Some(())
}
