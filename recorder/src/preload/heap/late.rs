//! The heap of a process that was already running when this library came: which functions to
//! replace, and what the heap holds.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use poolscope_schema::Flags;

use super::allocator::{Allocator, resolved};
use super::record::{self, MALLOC_ALIGNMENT};
use super::{extensions, setup};
use crate::preload::elf::{Module, Replacement};
use crate::sys::{self, thread::Entered};
use crate::writer::light::{self, Light};
use crate::writer::pools::HEAP;

type Pointer = *mut c_void;

/// Those for which the library's own definitions will do.
const FAMILY: [&CStr; 12] = [
    c"free",
    c"cfree",
    c"free_sized",
    c"free_aligned_sized",
    c"realloc",
    c"reallocarray",
    c"posix_memalign",
    c"aligned_alloc",
    c"memalign",
    c"valloc",
    c"malloc_trim",
    c"mallopt",
];

/// Looks the allocator up, and returns its functions with their hooks. There are none if it is part
/// of the executable, whose own calls cannot be redirected. `own` is this library.
pub fn replacements(modules: &[Module], own: &Module) -> Vec<Replacement> {
    let home = |allocator: &Allocator| {
        let index = modules.iter().position(|module| module.contains(allocator.malloc as usize))?;
        modules.get(index).filter(|_| index > 0 && allocator.knows_sizes)
    };
    let mut all = Vec::new();
    let allocator = setup::set_up_late(|found| {
        let Some(home) = home(found) else { return false };
        let known = extensions::replacements(modules, found);
        let misses = known.is_none() && home.definition(c"_Znwm").is_some();
        all.extend(known.into_iter().flatten());
        misses
    });
    let Some(home) = allocator.and_then(home) else { return all };
    let exported = FAMILY.map(|name| (name, own.definition(name).and_then(|hook| hook.address())));
    let careful = [(c"malloc", malloc as *const ()), (c"calloc", calloc as *const ())];
    for (name, new) in
        exported.into_iter().chain(careful.map(|(name, new)| (name, Some(new.addr()))))
    {
        let old = home.definition(name).and_then(|real| real.address());
        all.extend(old.zip(new).map(|(old, new)| Replacement { name, old, new }));
    }
    all
}

extern "C" fn malloc(size: usize) -> Pointer {
    // SAFETY: it takes any size.
    let call = move |real: &Allocator| not_sampled(unsafe { (real.malloc)(size) });
    record::allocate(resolved(), size, MALLOC_ALIGNMENT, call)
}

extern "C" fn calloc(count: usize, size: usize) -> Pointer {
    // SAFETY: it takes any sizes.
    let call = move |real: &Allocator| not_sampled(unsafe { (real.calloc)(count, size) });
    let bytes = count.saturating_mul(size);
    record::allocate_with(resolved(), bytes, MALLOC_ALIGNMENT, Flags::ZEROED, call)
}

/// A program may have kept the address of `free` from before the hooks came, and a block that goes
/// that way would look like a leak. So a sample ends, too, when its address is handed out again.
#[inline(always)]
fn not_sampled(new_block: Pointer) -> Pointer {
    #[inline(never)]
    fn end_sample(address: u64) {
        Entered::in_any_case(|thread| Light::new(thread, HEAP)?.freeing(address, Flags::NONE));
    }
    if light::may_hold(new_block.addr() as u64) {
        end_sample(new_block.addr() as u64);
    }
    new_block
}

/// What the heap holds now, if its allocator can tell. glibc's `mallinfo2` would lock each arena
/// for as long as it takes to walk the free lists, so `attach` works out `glibc_bytes` from outside.
pub fn allocated_bytes(glibc_bytes: Option<u64>) -> Option<u64> {
    type Control =
        unsafe extern "C" fn(*const c_char, *mut u64, *mut usize, *mut u64, usize) -> c_int;
    type Property = unsafe extern "C" fn(*const c_char, *mut u64) -> c_int;
    if resolved()?.is_glibc {
        return glibc_bytes;
    }
    let (mut bytes, mut length, mut epoch) = (0, size_of::<u64>(), 1);
    // SAFETY: these are the types of jemalloc's and tcmalloc's functions, and of the two figures.
    let is_known = unsafe {
        if let Some(control) = sys::next_function::<Control>(c"mallctl") {
            control(c"epoch".as_ptr(), null_mut(), null_mut(), &mut epoch, length);
            control(c"stats.allocated".as_ptr(), &mut bytes, &mut length, null_mut(), 0) == 0
        } else {
            let property = sys::next_function::<Property>(c"MallocExtension_GetNumericProperty")?;
            property(c"generic.current_allocated_bytes".as_ptr(), &mut bytes) != 0
        }
    };
    is_known.then_some(bytes)
}
