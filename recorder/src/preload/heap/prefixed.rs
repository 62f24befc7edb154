//! Wrappers for the functions that tcmalloc and mimalloc offer under their own names, such as
//! `tc_malloc` and `mi_heap_zalloc_aligned`.
//!
//! They all take only words, at most six, and return at most one. So one signature serves them all,
//! and a [`Form`] says which words mean what. Each wrapper has the contract of the function that it
//! stands for, which is what the `unsafe` blocks here rely on.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::allocator::resolved;
use super::record::{MALLOC_ALIGNMENT, allocate, reallocate, release};
use crate::preload::elf::Wrapper;

type Pointer = *mut c_void;
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> Pointer;

/// The numbers are positions among the arguments.
#[derive(Clone, Copy)]
enum Form {
    /// Returns a block whose size is the product of these.
    Make(&'static [usize]),
    /// Resizes the block at the first position to the product of the others.
    Resize(usize, &'static [usize]),
    /// Returns a copy of the string at this position, cut to the length at that one.
    Copy(usize, Option<usize>),
    /// As `posix_memalign`.
    MakeInto,
    Free,
}

macro_rules! wrappers {
    ($($form:expr => $($name:literal)+;)*) => {
        &[$($({
            static REAL: AtomicUsize = AtomicUsize::new(0);
            unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> Pointer {
                // SAFETY: see the module.
                unsafe { call(&REAL, &$form, &[a, b, c, d, e, f]) }
            }
            Wrapper { name: $name, real: &REAL, function: wrapper as _ }
        }),+),*]
    };
}

pub const WRAPPERS: &[Wrapper] = wrappers! {
    Form::Make(&[0]) => c"tc_malloc" c"tc_malloc_skip_new_handler" c"tc_valloc" c"tc_pvalloc"
        c"mi_malloc" c"mi_malloc_small" c"mi_zalloc" c"mi_zalloc_small" c"mi_valloc" c"mi_pvalloc"
        c"mi_malloc_aligned" c"mi_malloc_aligned_at" c"mi_zalloc_aligned" c"mi_zalloc_aligned_at";
    Form::Make(&[1]) => c"tc_memalign" c"mi_memalign" c"mi_aligned_alloc"
        c"mi_heap_malloc" c"mi_heap_malloc_small" c"mi_heap_malloc_aligned" c"mi_heap_malloc_aligned_at"
        c"mi_heap_zalloc" c"mi_heap_zalloc_aligned" c"mi_heap_zalloc_aligned_at";
    Form::Make(&[0, 1]) => c"tc_calloc" c"mi_calloc" c"mi_mallocn" c"mi_calloc_aligned" c"mi_calloc_aligned_at";
    Form::Make(&[1, 2]) => c"mi_heap_calloc" c"mi_heap_mallocn" c"mi_heap_calloc_aligned" c"mi_heap_calloc_aligned_at";
    Form::Resize(0, &[1]) => c"tc_realloc" c"mi_realloc" c"mi_reallocf" c"mi_rezalloc"
        c"mi_realloc_aligned" c"mi_realloc_aligned_at" c"mi_rezalloc_aligned" c"mi_rezalloc_aligned_at";
    Form::Resize(0, &[1, 2]) => c"mi_reallocn" c"mi_reallocarray" c"mi_recalloc" c"mi_recalloc_aligned"
        c"mi_recalloc_aligned_at" c"mi_aligned_recalloc" c"mi_aligned_offset_recalloc";
    Form::Resize(1, &[2]) => c"mi_heap_realloc" c"mi_heap_reallocf" c"mi_heap_rezalloc" c"mi_heap_realloc_aligned"
        c"mi_heap_realloc_aligned_at" c"mi_heap_rezalloc_aligned" c"mi_heap_rezalloc_aligned_at";
    Form::Resize(1, &[2, 3]) => c"mi_heap_reallocn" c"mi_heap_recalloc" c"mi_heap_recalloc_aligned"
        c"mi_heap_recalloc_aligned_at";
    Form::Copy(0, None) => c"mi_strdup" c"mi_mbsdup";
    Form::Copy(0, Some(1)) => c"mi_strndup";
    Form::Copy(1, None) => c"mi_heap_strdup";
    Form::Copy(1, Some(2)) => c"mi_heap_strndup";
    Form::MakeInto => c"tc_posix_memalign" c"mi_posix_memalign";
    Form::Free => c"tc_free" c"tc_free_sized" c"tc_cfree"
        c"tc_delete" c"tc_delete_sized" c"tc_delete_nothrow"
        c"tc_delete_aligned" c"tc_delete_sized_aligned" c"tc_delete_aligned_nothrow"
        c"tc_deletearray" c"tc_deletearray_sized" c"tc_deletearray_nothrow"
        c"tc_deletearray_aligned" c"tc_deletearray_sized_aligned" c"tc_deletearray_aligned_nothrow"
        c"mi_free" c"mi_free_size" c"mi_free_aligned" c"mi_free_size_aligned";
};

/// # Safety
/// `real` must hold a function of this form, and the arguments must be fit for it.
#[inline(never)]
unsafe fn call(real: &AtomicUsize, form: &Form, arguments: &[usize; 6]) -> Pointer {
    let pointer =
        |position: usize| std::ptr::with_exposed_provenance_mut::<c_void>(arguments[position]);
    let product = |positions: &[usize]| {
        positions.iter().map(|&at| arguments[at]).fold(1, usize::saturating_mul)
    };
    // SAFETY: the caller's promise. Spare arguments do no harm in registers.
    unsafe {
        let [a, b, c, d, e, f] = *arguments;
        let real = || std::mem::transmute::<usize, Function>(real.load(Relaxed))(a, b, c, d, e, f);
        let make = |size| allocate(resolved(), size, MALLOC_ALIGNMENT, |_| real());
        match *form {
            Form::Make(sizes) => make(product(sizes)),
            Form::Resize(old, sizes) if arguments[old] == 0 => make(product(sizes)),
            Form::Resize(old, sizes) => {
                reallocate(resolved(), pointer(old), |_| (real(), Some(product(sizes))))
            }
            Form::Copy(text, _) if arguments[text] == 0 => real(),
            Form::Copy(text, None) => make(CStr::from_ptr(pointer(text).cast()).count_bytes() + 1),
            Form::Copy(text, Some(most)) => {
                make(libc::strnlen(pointer(text).cast(), arguments[most]) + 1)
            }
            Form::MakeInto => {
                let mut code = std::ptr::null_mut();
                allocate(resolved(), c, b, |_| {
                    code = real();
                    if code.addr() as u32 == 0 {
                        *pointer(0).cast::<Pointer>()
                    } else {
                        std::ptr::null_mut()
                    }
                });
                code
            }
            Form::Free => {
                release(resolved(), pointer(0), |_| _ = real());
                std::ptr::null_mut()
            }
        }
    }
}
