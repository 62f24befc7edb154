//! The ways to end a process image that run no exit handler. Each hook states the ending first, so
//! that the sealer can tell it from a kill.
//!
//! These run in `vfork` children and signal handlers, so the real functions are looked up
//! beforehand. The variadic `execl` family cannot be wrapped; there the sealer sees the new image.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::note::Ending;

use crate::sys;
use crate::writer::current;

type Strings = *const *const c_char;

/// Defines hooks that announce an ending, call the real function, and take the announcement back
/// if that returns.
macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) => $ending:expr;)*) => {
        $(mod $name {
            use super::*;

            static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

            pub fn real() -> Option<unsafe extern "C" fn($($type),*) -> c_int> {
                // SAFETY: the name is a C string, and the pointer gets the type that the hook shares
                // with the function that it stands for.
                unsafe {
                    if REAL.load(Relaxed).is_null() {
                        let name = std::ffi::CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes());
                        REAL.store(sys::next_function(name)?, Relaxed);
                    }
                    std::mem::transmute(REAL.load(Relaxed))
                }
            }

            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
                current::announce(Some($ending));
                // SAFETY: the caller's arguments go on unchanged.
                let result = real().map_or(-1, |real| unsafe { real($($argument),*) });
                current::announce(None);
                result
            }
        })*

        pub fn resolve() {
            $($name::real();)*
        }
    };
}

hooks! {
    _exit(code: c_int) => Ending::Exited { code: code & 0xff };
    execve(path: *const c_char, arguments: Strings, environment: Strings) => Ending::Replaced;
    execv(path: *const c_char, arguments: Strings) => Ending::Replaced;
    execvp(file: *const c_char, arguments: Strings) => Ending::Replaced;
    execvpe(file: *const c_char, arguments: Strings, environment: Strings) => Ending::Replaced;
    fexecve(descriptor: c_int, arguments: Strings, environment: Strings) => Ending::Replaced;
}

#[unsafe(export_name = "_Exit")]
pub unsafe extern "C" fn exit_at_once(code: c_int) -> c_int {
    // SAFETY: the two are one function.
    unsafe { _exit::_exit(code) }
}
