//! Another allocator's functions beyond the malloc family: its own `new` and `delete`, jemalloc's
//! `mallocx` family, and those of [`prefixed`] and [`bulk`]. They use malloc's heap without calling malloc.
//!
//! Exporting these names would change programs that never had that allocator: plug-ins would lose
//! their own `new`, and libraries that look for `mallocx` would find one. So calls of them are
//! relinked to the wrappers here, and only in allocators that are known to have a single heap.
//!
//! Each wrapper has the contract of the function that it stands for, which is what its `unsafe`
//! block relies on.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::allocator::{Allocator, resolved};
use super::record::{MALLOC_ALIGNMENT, allocate, reallocate, release};
use super::{arenas, bulk, prefixed};
use crate::preload::elf::{self, Module, Replacement, Wrapper};
use crate::sys::thread::Entered;
use crate::writer::heap::Block;
use crate::writer::{current, light};

type Pointer = *mut c_void;

/// The start of each known library's name.
const KNOWN: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];

/// What the second argument of a `new` is: nothing that matters, an alignment, or a count.
const PLAIN: u8 = 0;
const ALIGNED: u8 = 1;
const COUNTED: u8 = 2;

/// Each name, and its wrapper, which is given its place in [`REAL`].
const WRAPPERS: [(&CStr, *const ()); 38] = [
    (c"_Znwm", new::<0, PLAIN> as _),
    (c"_Znam", new::<1, PLAIN> as _),
    (c"_ZnwmRKSt9nothrow_t", new::<2, PLAIN> as _),
    (c"_ZnamRKSt9nothrow_t", new::<3, PLAIN> as _),
    (c"_ZnwmSt11align_val_t", new::<4, ALIGNED> as _),
    (c"_ZnamSt11align_val_t", new::<5, ALIGNED> as _),
    (c"_ZnwmSt11align_val_tRKSt9nothrow_t", new::<6, ALIGNED> as _),
    (c"_ZnamSt11align_val_tRKSt9nothrow_t", new::<7, ALIGNED> as _),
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
    (c"tc_new", new::<25, PLAIN> as _),
    (c"tc_newarray", new::<26, PLAIN> as _),
    (c"tc_new_nothrow", new::<27, PLAIN> as _),
    (c"tc_newarray_nothrow", new::<28, PLAIN> as _),
    (c"tc_new_aligned", new::<29, ALIGNED> as _),
    (c"tc_newarray_aligned", new::<30, ALIGNED> as _),
    (c"tc_new_aligned_nothrow", new::<31, ALIGNED> as _),
    (c"tc_newarray_aligned_nothrow", new::<32, ALIGNED> as _),
    (c"mi_new", new::<33, PLAIN> as _),
    (c"mi_new_nothrow", new::<34, PLAIN> as _),
    (c"mi_new_aligned", new::<35, ALIGNED> as _),
    (c"mi_new_aligned_nothrow", new::<36, ALIGNED> as _),
    (c"mi_new_n", new::<37, COUNTED> as _),
];

/// The allocator's own function behind each wrapper. It is set before the wrapper can be reached.
static REAL: [AtomicUsize; WRAPPERS.len()] = [const { AtomicUsize::new(0) }; _];

/// `None` if the allocator is not known, or the system forbids the change.
///
/// # Safety
/// Call this once, before the program's own code can unload a library.
pub unsafe fn relink(modules: &[Module], allocator: &Allocator) -> Option<()> {
    // SAFETY: each wrapper does what its function does, on the same heap.
    unsafe { elf::replace(modules, &replacements(modules, allocator)?) }
}

/// The allocator's functions, each with its wrapper. `None` if the allocator is not known.
pub fn replacements(modules: &[Module], allocator: &Allocator) -> Option<Vec<Replacement>> {
    // tcmalloc's debugging build tells blocks of `new` from those of malloc.
    let known = KNOWN.iter().find(|known| allocator.library.starts_with(*known));
    known.filter(|_| !allocator.library.contains("debug"))?;
    let own = modules.iter().find(|module| module.contains(allocator.malloc as usize))?;
    // A module whose symbols cannot be looked up would seem to have none of these functions.
    own.definition(c"malloc")?;
    let operators = WRAPPERS.into_iter().zip(&REAL).map(|((name, function), real)| Wrapper {
        name,
        real,
        function,
    });
    let mut changes = Vec::new();
    for Wrapper { name, real, function } in
        operators.chain(prefixed::WRAPPERS.iter().copied()).chain(bulk::wrappers(own))
    {
        if let Some(definition) = own.definition(name) {
            let old = definition.address()?;
            real.store(old, Relaxed);
            changes.push(Replacement { name, old, new: function.addr() });
        }
    }
    Some(changes)
}

/// # Safety
/// `F` must be the pointer type of the function at that place in [`REAL`].
#[inline(always)]
unsafe fn real<F>(index: usize) -> F {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&REAL[index].load(Relaxed)) }
}

/// Asks malloc first. Only a failure goes on to the real operator, which calls the program's handler
/// and throws. An exception may not pass a frame of Rust's, so this one is in assembly.
#[unsafe(naked)]
unsafe extern "C" fn new<const INDEX: usize, const FORM: u8>() {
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
        "call [rip + {real} + 8 * {index}]",
        "mov rdi, rax",
        "mov rsi, [rsp]",
        "call {rescued}",
        "2:",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "ret",
        ".cfi_endproc",
        attempt = sym attempt::<FORM>,
        rescued = sym rescued,
        real = sym REAL,
        index = const INDEX,
    )
}

extern "C" fn attempt<const FORM: u8>(first: usize, second: usize) -> Pointer {
    let size = if FORM == COUNTED { first.saturating_mul(second) } else { first };
    let alignment = if FORM == ALIGNED { second } else { MALLOC_ALIGNMENT };
    // SAFETY: both take any size, and the operator's alignment is a power of two.
    allocate(resolved(), size, alignment, move |real| unsafe {
        if FORM == ALIGNED { (real.memalign)(alignment, size) } else { (real.malloc)(size) }
    })
}

/// Records what the real operator got after all, unless it got that through the hooks.
extern "C" fn rescued(block: Pointer, size: usize) -> Pointer {
    let is_unseen = Entered::new().is_some_and(|thread| thread.last_block.get() != block.addr());
    if is_unseen && !block.is_null() {
        allocate(resolved(), size, MALLOC_ALIGNMENT, |_| block)
    } else {
        block
    }
}

/// Every form takes the block and at most two more words. Spare ones do no harm in registers.
unsafe extern "C" fn delete<const INDEX: usize>(block: Pointer, second: usize, third: usize) {
    type Delete = unsafe extern "C" fn(Pointer, usize, usize);
    // SAFETY: see the module.
    unsafe { release(resolved(), block, move |_| real::<Delete>(INDEX)(block, second, third)) }
}

unsafe extern "C" fn mallocx<const INDEX: usize>(size: usize, flags: c_int) -> Pointer {
    type Allocate = unsafe extern "C" fn(usize, c_int) -> Pointer;
    // SAFETY: see the module.
    unsafe {
        let call = |_: &_| real::<Allocate>(INDEX)(size, flags);
        in_any_arena(allocate(resolved(), size, MALLOC_ALIGNMENT, call), flags)
    }
}

/// Lists a block with its arena, if `flags` chose one.
///
/// # Safety
/// `block` must be null or live.
unsafe fn in_any_arena(block: Pointer, flags: c_int) -> Pointer {
    const ARENA_SHIFT: u32 = 20;
    if flags >> ARENA_SHIFT != 0
        && !block.is_null()
        && (!light::is_on() || light::may_hold(block.addr() as u64))
        && let (Some(_thread), Some(session), Some(allocator)) =
            (Entered::new(), current::open_session(), resolved())
    {
        // SAFETY: the caller's promise.
        let bytes = unsafe { (allocator.usable_size)(block) } as u64;
        arenas::list(session, Block { address: block.addr() as u64, bytes });
    }
    block
}

unsafe extern "C" fn rallocx<const INDEX: usize>(
    old: Pointer,
    size: usize,
    flags: c_int,
) -> Pointer {
    type Move = unsafe extern "C" fn(Pointer, usize, c_int) -> Pointer;
    // SAFETY: see the module.
    unsafe {
        let call = |_: &_| (real::<Move>(INDEX)(old, size, flags), Some(size));
        in_any_arena(reallocate(resolved(), old, call), flags)
    }
}

unsafe extern "C" fn xallocx<const INDEX: usize>(
    block: Pointer,
    size: usize,
    extra: usize,
    flags: c_int,
) -> usize {
    type Resize = unsafe extern "C" fn(Pointer, usize, usize, c_int) -> usize;
    let mut bytes = 0;
    // SAFETY: see the module. The block stays where it is, and may get less than was asked for.
    unsafe {
        reallocate(resolved(), block, |allocator| {
            let before = (allocator.usable_size)(block);
            bytes = real::<Resize>(INDEX)(block, size, extra, flags);
            (block, (bytes != before).then_some(bytes.min(size.saturating_add(extra))))
        })
    };
    bytes
}
