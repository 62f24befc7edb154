//! The preload library: the functions that it puts in front of libc's and PyTorch's.

#![allow(unsafe_code)]

mod agent;
mod bootstrap;
mod endings;
mod glibc;
#[cfg(target_arch = "x86_64")]
mod linked;
mod malloc;
mod next;
#[cfg(target_arch = "x86_64")]
mod side_doors;
mod torch;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Body;

use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::{Session, current};

#[global_allocator]
static OWN_HEAP: sys::OwnHeap<sys::Kernel> = sys::OwnHeap::new(sys::Kernel::new());
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// False while the loader has yet to run this library's constructor, and so the program's `main`.
pub fn has_started() -> bool {
    HAS_STARTED.load(Relaxed)
}

// The loader fills these in, or leaves them 0. A `dlsym` that fails would allocate in every program.
std::arch::global_asm!(
    ".weak Py_GetVersion, __sanitizer_get_allocated_size",
    ".pushsection .data.rel.ro,\"aw\"",
    ".balign 8",
    ".globl poolscope_python, poolscope_sanitizer",
    ".hidden poolscope_python, poolscope_sanitizer",
    "poolscope_python: .quad Py_GetVersion",
    "poolscope_sanitizer: .quad __sanitizer_get_allocated_size",
    ".popsection",
);

unsafe extern "C" {
    safe static poolscope_python: usize;
    safe static poolscope_sanitizer: usize;
}

fn started_with_python() -> bool {
    poolscope_python != 0
}

/// A sanitizer allocates before the libc functions that it stands in front of can be called.
fn is_sanitized() -> bool {
    poolscope_sanitizer != 0
}

/// AddressSanitizer would end a program that has any library in front of its own.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Hooks can run before this. It is here for what is unsafe to do inside one, and so that a program
/// that never allocates still gets its trace.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        HAS_STARTED.store(true, Relaxed);
        if let Some(thread) = Entered::new()
            && next::allocator(&thread).is_some()
        {
            sys::unnoticed(|| {
                endings::resolve();
                current::set_handlers();
            });
            current::session(&thread);
            if started_with_python() {
                agent::notice_python(&thread);
            }
        }
    }
    construct
};

/// The name of the allocator behind malloc, and its reserved total if that can be known.
pub fn describe_allocator() -> (&'static str, Option<u64>) {
    match next::resolved() {
        Some(allocator) if allocator.is_glibc => ("glibc", glibc::reserved_bytes()),
        Some(allocator) => (allocator.library, None),
        None => ("", None),
    }
}

/// Says what the hooks cannot see of this process's allocator.
pub fn remark_on_allocator(session: &Session) {
    let Some(allocator) = next::resolved() else { return };
    let unrecorded = Some("new, delete and other functions");
    #[cfg(target_arch = "x86_64")]
    let unrecorded = side_doors::unrecorded().unwrap_or(unrecorded);
    let lack = match unrecorded {
        _ if !allocator.knows_sizes => ", whose heap cannot be recorded".to_owned(),
        _ if allocator.is_glibc => return,
        Some(functions) => format!(
            ": its reserved total is unknown, and calls to its own {functions} are not recorded"
        ),
        None => ": its reserved total is unknown".to_owned(),
    };
    let text = format!("malloc comes from {}{lack}", allocator.library);
    session.note(None, Body::Remark { text });
}
