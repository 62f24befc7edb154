//! The malloc family. Each function calls the real one, and records what it did.
//!
//! The functions have the contracts of their C namesakes, which is what each `unsafe` block here
//! relies on when it passes its arguments on.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};
use std::ptr;

use poolscope_schema::Flags;
use poolscope_schema::fact::HeapUse;

use super::allocator::{self, Allocator};
use super::record::{self, MALLOC_ALIGNMENT, out_of_memory, reallocate, release};
use super::{bootstrap, setup, tensors, uses};
use crate::sys;
use crate::sys::thread::Entered;

type Pointer = *mut c_void;

/// Runs the most frequent hooks so that they save no registers for the rare look-up of the allocator.
#[inline(always)]
fn with_allocator<T>(hook: impl FnOnce(Option<&Allocator>) -> T) -> T {
    #[cold]
    #[inline(never)]
    fn after_look_up<T>(hook: impl FnOnce(Option<&Allocator>) -> T) -> T {
        hook(setup::allocator())
    }
    match allocator::resolved() {
        Some(real) => hook(Some(real)),
        None => after_look_up(hook),
    }
}

#[inline(always)]
fn allocate(size: usize, alignment: usize, call: impl FnOnce(&Allocator) -> Pointer) -> Pointer {
    record::allocate(setup::allocator(), size, alignment, call)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc(size: usize) -> Pointer {
    // SAFETY: see the module.
    let call = |size| move |real: &Allocator| unsafe { (real.malloc)(size) };
    with_allocator(
        #[inline(always)]
        move |real| record::allocate(real, size, MALLOC_ALIGNMENT, call(size)),
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn calloc(count: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    let call = move |real: &Allocator| unsafe { (real.calloc)(count, size) };
    let bytes = count.saturating_mul(size);
    record::allocate_with(setup::allocator(), bytes, MALLOC_ALIGNMENT, Flags::ZEROED, call)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aligned_alloc(alignment: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(size, alignment, |real| unsafe { (real.aligned_alloc)(alignment, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn memalign(alignment: usize, size: usize) -> Pointer {
    // SAFETY: see the module.
    allocate(size, alignment, |real| unsafe { (real.memalign)(alignment, size) })
}

/// Passes its own return address on, which Rust has no other way to read.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(out: *mut Pointer, alignment: usize, size: usize) -> c_int {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "mov rcx, [rsp]",
        "jmp {}",
        ".cfi_endproc",
        sym posix_memalign_for,
    )
}

#[cfg(not(target_arch = "x86_64"))]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(out: *mut Pointer, alignment: usize, size: usize) -> c_int {
    // SAFETY: see the module.
    unsafe { posix_memalign_for(out, alignment, size, 0) }
}

unsafe extern "C" fn posix_memalign_for(
    out: *mut Pointer,
    alignment: usize,
    size: usize,
    caller: usize,
) -> c_int {
    if let Some(real) = allocator::resolved().filter(|_| tensors::are_made_at(caller)) {
        let _thread = Entered::new();
        // SAFETY: see the module.
        return unsafe { (real.posix_memalign)(out, alignment, size) };
    }
    let mut code = None;
    let is_valid = alignment.is_multiple_of(size_of::<Pointer>());
    let pointer = allocate(size, if is_valid { alignment } else { 0 }, |real| {
        let mut pointer = ptr::null_mut();
        // SAFETY: `pointer` is writable.
        code = Some(unsafe { (real.posix_memalign)(&mut pointer, alignment, size) });
        pointer
    });
    let code = code.unwrap_or(if pointer.is_null() { libc::ENOMEM } else { 0 });
    if code == 0 {
        // SAFETY: see the module.
        unsafe { *out = pointer };
        Entered::new().inspect(|thread| thread.last_aligned.set([caller, pointer.addr()]));
    }
    code
}

// These two go through `memalign`, because some allocators leave them out, and libc's would then
// make blocks that the next `free` does not know.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn valloc(size: usize) -> Pointer {
    let page = sys::page_bytes() as usize;
    // SAFETY: a page is a valid alignment.
    allocate(size, page, |real| unsafe { (real.memalign)(page, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pvalloc(size: usize) -> Pointer {
    let page = sys::page_bytes() as usize;
    // SAFETY: a page is a valid alignment.
    let call = |real: &Allocator, whole_pages| unsafe { (real.memalign)(page, whole_pages) };
    allocate(size, page, |real| {
        size.checked_next_multiple_of(page).map_or_else(out_of_memory, |size| call(real, size))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(pointer: Pointer) {
    with_allocator(
        #[inline(always)]
        // SAFETY: see the module.
        move |real| unsafe { release(real, pointer, move |real| (real.free)(pointer)) },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cfree(pointer: Pointer) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_sized(pointer: Pointer, _size: usize) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_aligned_sized(pointer: Pointer, _alignment: usize, _size: usize) {
    // SAFETY: see the module.
    unsafe { free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(old: Pointer, size: usize) -> Pointer {
    // SAFETY: see the module.
    unsafe {
        if old.is_null() || bootstrap::owns(old) {
            let new =
                allocate(size, MALLOC_ALIGNMENT, |real| (real.realloc)(ptr::null_mut(), size));
            if !old.is_null() && !new.is_null() {
                ptr::copy_nonoverlapping(
                    old.cast::<u8>(),
                    new.cast(),
                    size.min(bootstrap::size_of(old)),
                );
            }
            return new;
        }
        reallocate(setup::allocator(), old, |real| ((real.realloc)(old, size), Some(size)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(old: Pointer, count: usize, size: usize) -> Pointer {
    match count.checked_mul(size) {
        // SAFETY: see the module.
        Some(bytes) => unsafe { realloc(old, bytes) },
        None => allocate(usize::MAX, MALLOC_ALIGNMENT, |_| out_of_memory()),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(pointer: Pointer) -> usize {
    // SAFETY: see the module.
    unsafe {
        match allocator::resolved() {
            _ if bootstrap::owns(pointer) => bootstrap::size_of(pointer),
            Some(real) => (real.usable_size)(pointer),
            None => 0,
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_trim(pad_bytes: usize) -> c_int {
    let Some(real) = setup::allocator().and_then(|real| real.trim) else { return 0 };
    uses::record(HeapUse::Trim { pad_bytes: pad_bytes as u64 });
    // SAFETY: it takes any number.
    unsafe { real(pad_bytes) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mallopt(parameter: c_int, value: c_int) -> c_int {
    let Some(real) = setup::allocator().and_then(|real| real.tune) else { return 0 };
    uses::record(HeapUse::Tune { parameter, value });
    // SAFETY: the caller's arguments are passed on as they are.
    unsafe { real(parameter, value) }
}
