//! Prepares to record the heap, at the first call of malloc or in the library's constructor.

use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Body;
use poolscope_schema::fact::{Cause, Unseen};

use super::allocator::{self, Allocator};
#[cfg(target_arch = "x86_64")]
use super::{binding, extensions};
use super::{glibc, uses};
use crate::preload::weak_symbols::started_with_python;
use crate::sys::thread::Entered;
use crate::sys::{self, Published};
use crate::writer::heap_state::{EXPECTS_TENSORS, MALLOC, Malloc};

/// What the hooks cannot see of this process's heap.
static UNSEEN: Published<Unseen> = Published::empty();

/// The real allocator, looked up now if need be. `None` while that is under way.
#[inline(always)]
pub fn allocator() -> Option<&'static Allocator> {
    allocator::resolved().or_else(set_up)
}

#[cold]
fn set_up() -> Option<&'static Allocator> {
    let _thread = Entered::new()?;
    crate::sys::inherit_filters();
    EXPECTS_TENSORS.store(started_with_python(), Relaxed);
    allocator::resolve(|found| {
        if found.is_glibc {
            glibc::begin();
        }
        if found.knows_sizes {
            uses::follow_threads();
            // SAFETY: this runs once, at the first allocation or in this library's constructor.
            let unseen = sys::preserving_errno(|| unsafe { relink(found) });
            UNSEEN.set(unseen.map(|unseen| &*Box::leak(Box::new(unseen))));
        }
        MALLOC.set(Some(&Malloc { describe, caveat, unseen }));
    })
}

/// Prepares in a process that `attach` has entered, where nothing is linked to the hooks yet.
/// `misses` says whether some of the allocator's own functions will pass them by.
#[cfg(target_arch = "x86_64")]
pub(super) fn set_up_late(misses: impl FnOnce(&Allocator) -> bool) -> Option<&'static Allocator> {
    // Where the program has loaded this library itself, the constructor has done the work.
    allocator::resolved().or_else(|| {
        allocator::resolve(|found| {
            uses::follow_threads();
            UNSEEN.set(misses(found).then(|| &*Box::leak(Box::new(own_functions(found)))));
            MALLOC.set(Some(&Malloc { describe, caveat, unseen }));
        })
    })
}

/// Brings the calls that would pass the hooks by to them, and says what still does.
///
/// # Safety
/// Call this once, before the program's own code can unload a library.
#[cfg(target_arch = "x86_64")]
unsafe fn relink(allocator: &Allocator) -> Option<Unseen> {
    // SAFETY: the caller's promise.
    unsafe {
        let modules = crate::preload::elf::modules();
        if let Some(address) = binding::earlier_malloc(&modules) {
            // A program that loads this library by itself does not expect its malloc to be recorded.
            let file = sys::file_at(address)
                .filter(|_| sys::variable_holds("LD_PRELOAD", crate::options::LIBRARY_PREFIX))?;
            return Some(Unseen::new(Cause::OwnMalloc, file.to_string_lossy()));
        }
        if allocator.is_glibc {
            binding::redirect_libc(&modules, allocator);
            return None;
        }
        let own = modules.iter().find(|module| module.contains(allocator.malloc as usize))?;
        let is_missed =
            extensions::relink(&modules, allocator).is_none() && own.definition(c"_Znwm").is_some();
        is_missed.then(|| own_functions(allocator))
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn relink(allocator: &Allocator) -> Option<Unseen> {
    (!allocator.is_glibc).then(|| own_functions(allocator))
}

fn own_functions(allocator: &Allocator) -> Unseen {
    let reason = "calls to its own new, delete and other functions are not recorded";
    Unseen::new(Cause::OwnMalloc, allocator.library).because(reason)
}

fn describe() -> (&'static str, Option<u64>) {
    match allocator::resolved() {
        Some(allocator) if allocator.is_glibc => ("glibc", glibc::reserved_bytes()),
        Some(allocator) => (allocator.library, None),
        None => ("", None),
    }
}

fn caveat() -> Option<Body> {
    let allocator = allocator::resolved().filter(|own| own.knows_sizes && !own.is_glibc)?;
    let text = format!("malloc comes from {}: its reserved total is unknown", allocator.library);
    Some(Body::Remark { text })
}

fn unseen() -> Option<Unseen> {
    let allocator = allocator::resolved()?;
    if allocator.knows_sizes {
        return UNSEEN.get().cloned();
    }
    let reason = "it is a sanitizer or an allocator whose heap cannot be recorded";
    Some(Unseen::new(Cause::OwnMalloc, allocator.library).because(reason))
}
