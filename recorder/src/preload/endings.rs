//! `_exit`, which runs no exit handler. The hook states the ending first, so that the sealer can tell
//! it from a kill.
//!
//! It runs in `vfork` children and signal handlers, so the real function is looked up beforehand.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::note::Ending;

use crate::sys;
use crate::writer::current;

static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

pub fn resolve() {
    if REAL.load(Relaxed).is_null() {
        // SAFETY: any function's address can be kept as a plain pointer.
        REAL.store(unsafe { sys::next_function(c"_exit") }.unwrap_or_default(), Relaxed);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _exit(code: c_int) -> ! {
    current::announce(Some(Ending::Exited { code: code & 0xff }));
    resolve();
    // SAFETY: every libc defines the function, and with this type.
    unsafe {
        std::mem::transmute::<*mut c_void, extern "C" fn(c_int) -> !>(REAL.load(Relaxed))(code)
    }
}

#[unsafe(export_name = "_Exit")]
pub unsafe extern "C" fn exit_at_once(code: c_int) -> ! {
    // SAFETY: the two are one function.
    unsafe { _exit(code) }
}
