//! The ways into another allocator that do not pass malloc: its own `new` and `delete`, and
//! jemalloc's `mallocx` family.
//!
//! Exporting these names would change programs that never had that allocator: plug-ins would lose
//! their own `new`, and libraries that look for `mallocx` would find one. So they are relinked, and
//! only where the allocator has them. The operators go back to the C++ runtime's, which call malloc
//! and do their own throwing; the `mallocx` family goes to the wrappers here.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::linked::{self, Module};
use super::malloc::{MALLOC_ALIGNMENT, allocate, reallocate, release};
use super::next::Allocator;
use crate::sys::next_function;

type Pointer = *mut c_void;
type Replacements = Vec<(&'static CStr, usize)>;

#[rustfmt::skip]
const OPERATORS: [&CStr; 20] = [
    c"_Znwm", c"_ZnwmRKSt9nothrow_t", c"_ZnwmSt11align_val_t", c"_ZnwmSt11align_val_tRKSt9nothrow_t",
    c"_Znam", c"_ZnamRKSt9nothrow_t", c"_ZnamSt11align_val_t", c"_ZnamSt11align_val_tRKSt9nothrow_t",
    c"_ZdlPv", c"_ZdlPvRKSt9nothrow_t", c"_ZdlPvSt11align_val_t", c"_ZdlPvSt11align_val_tRKSt9nothrow_t",
    c"_ZdaPv", c"_ZdaPvRKSt9nothrow_t", c"_ZdaPvSt11align_val_t", c"_ZdaPvSt11align_val_tRKSt9nothrow_t",
    c"_ZdlPvm", c"_ZdlPvmSt11align_val_t", c"_ZdaPvm", c"_ZdaPvmSt11align_val_t",
];
const RUNTIMES: [&str; 3] = ["libstdc++", "libc++.", "libc++abi."];

struct Jemalloc {
    mallocx: unsafe extern "C" fn(usize, c_int) -> Pointer,
    rallocx: unsafe extern "C" fn(Pointer, usize, c_int) -> Pointer,
    xallocx: unsafe extern "C" fn(Pointer, usize, usize, c_int) -> usize,
    dallocx: unsafe extern "C" fn(Pointer, c_int),
    sdallocx: unsafe extern "C" fn(Pointer, usize, c_int),
}

static JEMALLOC: OnceLock<Jemalloc> = OnceLock::new();
static IS_ANY_OPEN: AtomicBool = AtomicBool::new(false);

/// True if the allocator has such functions and some of them could not be relinked.
pub fn is_any_open() -> bool {
    IS_ANY_OPEN.load(Relaxed)
}

/// # Safety
/// Call this before the hooks serve their first allocation. If they are the program's malloc, no
/// thread has been started and no library opened by then, since both allocate.
pub unsafe fn close(allocator: &Allocator) {
    // SAFETY: the caller's promise.
    let modules = unsafe { linked::modules() };
    let Some(own) = modules.iter().find(|module| module.contains(allocator.malloc as usize)) else {
        return;
    };
    let first = modules.iter().find(|module| module.function(c"malloc").is_some());
    if !first.is_some_and(|module| module.contains((&raw const IS_ANY_OPEN).addr())) {
        // The runtime's operators would call that malloc, which may have another heap.
        return IS_ANY_OPEN.store(true, Relaxed);
    }
    let operators = runtime_operators(&modules, own);
    let mut functions = [operators.clone().unwrap_or_default(), wrappers(own)].concat();
    let wanted = functions.len();
    // SAFETY: each function has the contract of the one that it replaces, on the same heap.
    unsafe {
        functions.retain(|&(name, address)| own.redefine(name, address));
        modules.iter().for_each(|module| module.rebind(own, &functions));
    }
    IS_ANY_OPEN.store(operators.is_none() || functions.len() < wanted, Relaxed);
}

/// The runtime's for each operator of `allocator`. `None` if no runtime is loaded, or if the program
/// replaces any operator itself: the runtime's other operators would begin to call that one.
fn runtime_operators(modules: &[Module], allocator: &Module) -> Option<Replacements> {
    let is_runtime = |module: &Module| {
        let file = module.path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        RUNTIMES.iter().any(|name| file.starts_with(name.as_bytes()))
    };
    let mut replacements = Vec::new();
    for name in OPERATORS.into_iter().filter(|name| allocator.function(name).is_some()) {
        let mut definers = modules.iter().filter(|module| module.function(name).is_some());
        let first = definers.next()?;
        if std::ptr::eq(first, allocator) {
            replacements.push((name, definers.find(|module| is_runtime(module))?.function(name)?));
        } else if !is_runtime(first) {
            return None;
        }
    }
    Some(replacements)
}

fn wrappers(allocator: &Module) -> Replacements {
    // SAFETY: the fields have the types that jemalloc's manual gives these functions.
    let look_up = || unsafe {
        allocator.function(c"mallocx")?;
        JEMALLOC
            .set(Jemalloc {
                mallocx: next_function(c"mallocx")?,
                rallocx: next_function(c"rallocx")?,
                xallocx: next_function(c"xallocx")?,
                dallocx: next_function(c"dallocx")?,
                sdallocx: next_function(c"sdallocx")?,
            })
            .ok()
    };
    let wrappers = [
        (c"mallocx", mallocx as *const ()),
        (c"rallocx", rallocx as _),
        (c"xallocx", xallocx as _),
        (c"dallocx", dallocx as _),
        (c"sdallocx", sdallocx as _),
    ];
    look_up().map_or_else(Vec::new, |()| wrappers.map(|(name, own)| (name, own.addr())).into())
}

// These are reached only once `JEMALLOC` is set. Each has the contract of its namesake, which is what
// its `unsafe` block relies on.

unsafe extern "C" fn mallocx(size: usize, flags: c_int) -> Pointer {
    // SAFETY: see above.
    allocate(size, MALLOC_ALIGNMENT, |_| unsafe { (JEMALLOC.wait().mallocx)(size, flags) })
}

unsafe extern "C" fn rallocx(old: Pointer, size: usize, flags: c_int) -> Pointer {
    // SAFETY: see above.
    unsafe { reallocate(old, |_| ((JEMALLOC.wait().rallocx)(old, size, flags), size)) }
}

unsafe extern "C" fn xallocx(block: Pointer, size: usize, extra: usize, flags: c_int) -> usize {
    let mut bytes = 0;
    // SAFETY: see above. The block stays where it is, and may get less than was asked for.
    unsafe {
        reallocate(block, |_| {
            bytes = (JEMALLOC.wait().xallocx)(block, size, extra, flags);
            (block, bytes.min(size.saturating_add(extra)))
        })
    };
    bytes
}

unsafe extern "C" fn dallocx(block: Pointer, flags: c_int) {
    // SAFETY: see above.
    unsafe { release(block, |_| (JEMALLOC.wait().dallocx)(block, flags)) }
}

unsafe extern "C" fn sdallocx(block: Pointer, size: usize, flags: c_int) {
    // SAFETY: see above.
    unsafe { release(block, |_| (JEMALLOC.wait().sdallocx)(block, size, flags)) }
}
