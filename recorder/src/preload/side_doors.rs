//! The ways into another allocator that do not pass malloc: its own `new` and `delete`, and
//! jemalloc's `mallocx` family.
//!
//! Exporting these names would change programs that never had that allocator: plug-ins would lose
//! their own `new`, and libraries that look for `mallocx` would find one. So they are relinked to the
//! wrappers here, and only in allocators that are known to serve them all from malloc's heap.
//!
//! Each wrapper has the contract of the function that it stands for, which is what its `unsafe`
//! block relies on.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::linked::{self, Replacement};
use super::malloc::{MALLOC_ALIGNMENT, allocate, reallocate, release};
use super::next::Allocator;
use crate::sys::thread::Entered;

type Pointer = *mut c_void;

/// By the start of a library's name, what stays unrecorded once its doors are closed.
const KNOWN: [(&str, Option<&str>); 3] = [
    ("libjemalloc", None),
    ("libtcmalloc", Some("functions such as tc_malloc")),
    ("libmimalloc", Some("functions such as mi_malloc")),
];

/// Each name, and its wrapper, which is given its place in [`REAL`].
const DOORS: [(&CStr, *const ()); 25] = [
    (c"_Znwm", new::<0, false> as _),
    (c"_Znam", new::<1, false> as _),
    (c"_ZnwmRKSt9nothrow_t", new::<2, false> as _),
    (c"_ZnamRKSt9nothrow_t", new::<3, false> as _),
    (c"_ZnwmSt11align_val_t", new::<4, true> as _),
    (c"_ZnamSt11align_val_t", new::<5, true> as _),
    (c"_ZnwmSt11align_val_tRKSt9nothrow_t", new::<6, true> as _),
    (c"_ZnamSt11align_val_tRKSt9nothrow_t", new::<7, true> as _),
    (c"_ZdlPv", delete::<8> as _),
    (c"_ZdaPv", delete::<9> as _),
    (c"_ZdlPvm", delete::<10> as _),
    (c"_ZdaPvm", delete::<11> as _),
    (c"_ZdlPvRKSt9nothrow_t", delete::<12> as _),
    (c"_ZdaPvRKSt9nothrow_t", delete::<13> as _),
    (c"_ZdlPvSt11align_val_t", delete::<14> as _),
    (c"_ZdaPvSt11align_val_t", delete::<15> as _),
    (c"_ZdlPvmSt11align_val_t", delete::<16> as _),
    (c"_ZdaPvmSt11align_val_t", delete::<17> as _),
    (c"_ZdlPvSt11align_val_tRKSt9nothrow_t", delete::<18> as _),
    (c"_ZdaPvSt11align_val_tRKSt9nothrow_t", delete::<19> as _),
    (c"dallocx", delete::<20> as _),
    (c"sdallocx", delete::<21> as _),
    (c"mallocx", mallocx::<22> as _),
    (c"rallocx", rallocx::<23> as _),
    (c"xallocx", xallocx::<24> as _),
];

/// The allocator's own function behind each door. It is set before the wrapper can be reached.
static REAL: [AtomicUsize; DOORS.len()] = [const { AtomicUsize::new(0) }; _];
static UNRECORDED: OnceLock<Option<&str>> = OnceLock::new();

/// What was left unrecorded in an allocator whose doors were closed. `None` if they were not.
pub fn unrecorded() -> Option<Option<&'static str>> {
    UNRECORDED.get().copied()
}

/// # Safety
/// Call this once, before the program's own code can unload a library.
pub unsafe fn close(allocator: &Allocator) -> Option<()> {
    // tcmalloc's debugging build tells blocks of `new` from those of malloc.
    let known = KNOWN.iter().find(|known| allocator.library.starts_with(known.0));
    let (_, unrecorded) = known.filter(|_| !allocator.library.contains("debug"))?;
    // SAFETY: the caller's promise.
    let modules = unsafe { linked::modules() };
    let own = modules.iter().find(|module| module.contains(allocator.malloc as usize))?;
    // A module whose symbols cannot be looked up would seem to have no doors.
    own.definition(c"malloc")?;
    let mut doors = Vec::new();
    for ((name, wrapper), real) in DOORS.into_iter().zip(&REAL) {
        if let Some(definition) = own.definition(name) {
            let old = definition.address()?;
            real.store(old, Relaxed);
            doors.push((definition, Replacement { name, old, new: wrapper.addr() }));
        }
    }
    // SAFETY: each wrapper does what its function does, on the same heap.
    unsafe {
        // The definitions lie in one table, so the system allows all of these changes or none.
        doors.iter().try_for_each(|(definition, door)| definition.set(door.new).then_some(()))?;
        let doors: Vec<Replacement> = doors.into_iter().map(|door| door.1).collect();
        modules.iter().for_each(|module| module.rebind(&doors));
    }
    UNRECORDED.set(*unrecorded).ok()
}

/// # Safety
/// `F` must be the pointer type of the function behind that door.
#[inline(always)]
unsafe fn real<F>(door: usize) -> F {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&REAL[door].load(Relaxed)) }
}

/// Asks malloc first. Only a failure goes on to the real operator, which calls the program's handler
/// and throws. An exception may not pass a frame of Rust's, so this one is in assembly.
#[unsafe(naked)]
unsafe extern "C" fn new<const DOOR: usize, const IS_ALIGNED: bool>() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "call {attempt}",
        "test rax, rax",
        "jnz 2f",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov rdx, [rsp + 16]",
        "call [rip + {real} + 8 * {door}]",
        "mov rdi, rax",
        "mov rsi, [rsp]",
        "call {rescued}",
        "2:",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "ret",
        ".cfi_endproc",
        attempt = sym attempt::<IS_ALIGNED>,
        rescued = sym rescued,
        real = sym REAL,
        door = const DOOR,
    )
}

extern "C" fn attempt<const IS_ALIGNED: bool>(size: usize, alignment: usize) -> Pointer {
    // SAFETY: both take any size, and the operator's alignment is a power of two.
    allocate(size, if IS_ALIGNED { alignment } else { MALLOC_ALIGNMENT }, |real| unsafe {
        if IS_ALIGNED { (real.memalign)(alignment, size) } else { (real.malloc)(size) }
    })
}

/// Records what the real operator got after all, unless it got that through the hooks.
extern "C" fn rescued(block: Pointer, size: usize) -> Pointer {
    let is_unseen = Entered::new().is_some_and(|thread| thread.last_block.get() != block.addr());
    if is_unseen && !block.is_null() { allocate(size, MALLOC_ALIGNMENT, |_| block) } else { block }
}

/// Every form takes the block and at most two more words. Spare ones do no harm in registers.
unsafe extern "C" fn delete<const DOOR: usize>(block: Pointer, second: usize, third: usize) {
    type Delete = unsafe extern "C" fn(Pointer, usize, usize);
    // SAFETY: see the module.
    unsafe { release(block, |_| real::<Delete>(DOOR)(block, second, third)) }
}

unsafe extern "C" fn mallocx<const DOOR: usize>(size: usize, flags: c_int) -> Pointer {
    type Allocate = unsafe extern "C" fn(usize, c_int) -> Pointer;
    // SAFETY: see the module.
    allocate(size, MALLOC_ALIGNMENT, |_| unsafe { real::<Allocate>(DOOR)(size, flags) })
}

unsafe extern "C" fn rallocx<const DOOR: usize>(
    old: Pointer,
    size: usize,
    flags: c_int,
) -> Pointer {
    type Move = unsafe extern "C" fn(Pointer, usize, c_int) -> Pointer;
    // SAFETY: see the module.
    unsafe { reallocate(old, |_| (real::<Move>(DOOR)(old, size, flags), Some(size))) }
}

unsafe extern "C" fn xallocx<const DOOR: usize>(
    block: Pointer,
    size: usize,
    extra: usize,
    flags: c_int,
) -> usize {
    type Resize = unsafe extern "C" fn(Pointer, usize, usize, c_int) -> usize;
    let mut bytes = 0;
    // SAFETY: see the module. The block stays where it is, and may get less than was asked for.
    unsafe {
        reallocate(block, |allocator| {
            let before = (allocator.usable_size)(block);
            bytes = real::<Resize>(DOOR)(block, size, extra, flags);
            (block, (bytes != before).then_some(bytes.min(size.saturating_add(extra))))
        })
    };
    bytes
}
