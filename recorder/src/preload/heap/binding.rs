//! Which malloc the loader binds a call to: ours, unless somebody arranges otherwise.

use std::ffi::CStr;

use super::allocator::Allocator;
use crate::preload::elf::Module;
use crate::sys;

/// The functions that a library opened with `RTLD_DEEPBIND` could find in libc. The hooks have looked
/// up the real ones already, or do not use them.
const FAMILY: [&CStr; 11] = [
    c"malloc",
    c"calloc",
    c"realloc",
    c"free",
    c"posix_memalign",
    c"aligned_alloc",
    c"memalign",
    c"valloc",
    c"pvalloc",
    c"malloc_trim",
    c"mallopt",
];

/// The address of a malloc that comes before ours: the program's own, or that of a library which was
/// preloaded first. `modules` are in the order of loading.
pub fn earlier_malloc(modules: &[Module]) -> Option<usize> {
    let mut earlier = modules.iter().take_while(|module| !is_ours(module));
    earlier.find_map(|module| module.definition(c"malloc")?.address())
}

fn is_ours(module: &Module) -> bool {
    module.contains(is_ours as fn(&Module) -> bool as usize)
}

/// Makes libc's own symbols for the malloc family stand for the hooks.
///
/// A library opened with `RTLD_DEEPBIND` looks in its own dependencies first, and so finds libc's
/// malloc before ours. So does `dlsym` with a handle of libc, as Python's ctypes calls it. Wrapping
/// `dlopen` to drop the flag would change which of the library's other symbols are bound.
///
/// # Safety
/// `allocator` must be glibc's, and no malloc may come before ours.
pub unsafe fn redirect_libc(modules: &[Module], allocator: &Allocator) -> Option<()> {
    let own = modules.iter().find(|module| is_ours(module))?;
    let libc = modules.iter().find(|module| module.contains(allocator.malloc as usize))?;
    let mut changes = Vec::with_capacity(FAMILY.len());
    for name in FAMILY {
        let (definition, hook) = (libc.definition(name)?, own.definition(name)?.address()?);
        // A library between ours and libc that wraps the function would come back to the hook.
        // SAFETY: any function's address can be kept as a number.
        if unsafe { sys::next_function::<usize>(name) } == definition.address() {
            changes.push((definition, hook));
        }
    }
    // SAFETY: each hook calls the function that it stands in for.
    unsafe { libc.redefine(&changes) }.then_some(())
}
