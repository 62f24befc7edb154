//! Wrappers for the calls that end many blocks at once: a reset or destroyed arena of jemalloc's, and
//! a destroyed heap of mimalloc's. Each block is recorded as freed, just before the call.
//!
//! Each wrapper has the contract of the function that it stands for, which is what the `unsafe`
//! blocks here rely on.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::arenas::{self, Control, Lookup};
use crate::preload::elf::{Module, Wrapper};
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::heap::{self, Block};
use crate::writer::{Session, current};

type Pointer = *mut c_void;
/// A name of jemalloc's as numbers. It has at most seven parts.
type Numbers = ([usize; 8], usize);

static MALLCTL: AtomicUsize = AtomicUsize::new(0);
static MALLCTL_BY_NUMBERS: AtomicUsize = AtomicUsize::new(0);
static NAME_TO_NUMBERS: AtomicUsize = AtomicUsize::new(0);
static DESTROY_HEAP: AtomicUsize = AtomicUsize::new(0);
static VISIT_BLOCKS: AtomicUsize = AtomicUsize::new(0);
static BACKING_HEAP: AtomicUsize = AtomicUsize::new(0);

/// The wrappers that `allocator` has all the means for.
pub fn wrappers(allocator: &Module) -> Vec<Wrapper> {
    let find = |name, place: &AtomicUsize| {
        let address = allocator.definition(name).and_then(|definition| definition.address());
        address.inspect(|&address| place.store(address, Relaxed)).is_some()
    };
    if find(c"mallctlnametomib", &NAME_TO_NUMBERS) && find(c"mallctlbymib", &MALLCTL_BY_NUMBERS) {
        vec![
            Wrapper { name: c"mallctl", real: &MALLCTL, function: mallctl as _ },
            Wrapper {
                name: c"mallctlbymib",
                real: &MALLCTL_BY_NUMBERS,
                function: mallctlbymib as _,
            },
        ]
    } else if find(c"mi_heap_visit_blocks", &VISIT_BLOCKS)
        && find(c"mi_heap_get_backing", &BACKING_HEAP)
    {
        vec![Wrapper {
            name: c"mi_heap_destroy",
            real: &DESTROY_HEAP,
            function: mi_heap_destroy as _,
        }]
    } else {
        Vec::new()
    }
}

/// # Safety
/// `F` must be the pointer type of the function in `place`.
unsafe fn real<F>(place: &AtomicUsize) -> F {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&place.load(Relaxed)) }
}

fn while_recording(work: impl FnOnce(&Session, &Entered)) {
    if let Some(thread) = Entered::new()
        && let Some(session) = current::session(&thread)
    {
        session.tick();
        sys::preserving_errno(|| work(session, &thread));
    }
}

/// # Safety
/// `name` must be a C string.
unsafe fn numbers(name: *const c_char) -> Option<Numbers> {
    type Translate = unsafe extern "C" fn(*const c_char, *mut usize, *mut usize) -> c_int;
    let (mut parts, mut count) = ([0; 8], 8);
    // SAFETY: jemalloc writes at most `count` parts.
    let code = unsafe { real::<Translate>(&NAME_TO_NUMBERS)(name, parts.as_mut_ptr(), &mut count) };
    (code == 0).then_some((parts, count))
}

/// Makes the call that `name` stands for, and follows what it does to arenas.
///
/// # Safety
/// `old` and `new` must be those of the call.
unsafe fn follow(
    name: &[usize],
    old: Pointer,
    new: Pointer,
    call: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: it is a C string.
    let numbers_of = |text: &CStr| unsafe { numbers(text.as_ptr()) };
    let is = |text, name: &[usize]| {
        numbers_of(text).is_some_and(|(parts, count)| parts[..count] == *name)
    };
    if let [group, arena, action] = *name
        && old.is_null()
        && new.is_null()
        && [c"arena.0.reset", c"arena.0.destroy"]
            .into_iter()
            .any(|text| is(text, &[group, 0, action]))
    {
        // Nobody may use the arena meanwhile, but its addresses can go to another one at once.
        while_recording(|session, thread| {
            arenas::take(session, arena as c_uint)
                .into_iter()
                .for_each(|block| heap::freeing(thread, block))
        });
    }
    let code = call();
    if code == 0 && name.len() == 2 {
        if !new.is_null() && is(c"thread.arena", name) {
            arenas::thread_was_bound();
        } else if !old.is_null()
            && is(c"arenas.create", name)
            && let Some(([group, action, ..], _)) = numbers_of(c"arenas.lookup")
        {
            // SAFETY: the function has that type, and the call has written the new arena's number.
            let (control, arena) =
                unsafe { (real::<Control>(&MALLCTL_BY_NUMBERS), *old.cast::<c_uint>()) };
            arenas::was_made(arena, Lookup { control, name: [group, action] });
        }
    }
    code
}

unsafe extern "C" fn mallctl(
    name: *const c_char,
    old: Pointer,
    old_bytes: *mut usize,
    new: Pointer,
    new_bytes: usize,
) -> c_int {
    type ByName = unsafe extern "C" fn(*const c_char, Pointer, *mut usize, Pointer, usize) -> c_int;
    // SAFETY: see the module.
    unsafe {
        let (parts, count) = numbers(name).unwrap_or_default();
        follow(&parts[..count], old, new, || {
            real::<ByName>(&MALLCTL)(name, old, old_bytes, new, new_bytes)
        })
    }
}

unsafe extern "C" fn mallctlbymib(
    parts: *const usize,
    count: usize,
    old: Pointer,
    old_bytes: *mut usize,
    new: Pointer,
    new_bytes: usize,
) -> c_int {
    // SAFETY: see the module.
    unsafe {
        let name = if parts.is_null() { &[] } else { std::slice::from_raw_parts(parts, count) };
        follow(name, old, new, || {
            real::<Control>(&MALLCTL_BY_NUMBERS)(parts, count, old, old_bytes, new, new_bytes)
        })
    }
}

unsafe extern "C" fn mi_heap_destroy(doomed: Pointer) {
    type Visitor = unsafe extern "C" fn(Pointer, Pointer, Pointer, usize, Pointer) -> bool;
    type Visit = unsafe extern "C" fn(Pointer, bool, Visitor, Pointer) -> bool;
    unsafe extern "C" fn visit(
        _: Pointer,
        _: Pointer,
        block: Pointer,
        bytes: usize,
        thread: Pointer,
    ) -> bool {
        // It is also called once for each area, with no block.
        if !block.is_null() {
            // SAFETY: it is the thread that is passed below.
            let thread = unsafe { &*thread.cast::<Entered>() };
            heap::freeing(thread, Block { address: block.addr() as u64, bytes: bytes as u64 });
        }
        true
    }
    // SAFETY: see the module. Destroying a thread's backing heap leaves its blocks alive.
    unsafe {
        if !doomed.is_null() && doomed != real::<unsafe extern "C" fn() -> Pointer>(&BACKING_HEAP)()
        {
            while_recording(|_, thread| {
                real::<Visit>(&VISIT_BLOCKS)(
                    doomed,
                    true,
                    visit,
                    std::ptr::from_ref(thread).cast_mut().cast(),
                );
            });
        }
        real::<unsafe extern "C" fn(Pointer)>(&DESTROY_HEAP)(doomed);
    }
}
