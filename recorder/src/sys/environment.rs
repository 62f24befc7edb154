//! Reads the environment without locks or allocation, even before libc has started.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

unsafe extern "C" {
    static environ: *const *const libc::c_char;
}

static HAS_LIBC_STARTED: AtomicBool = AtomicBool::new(false);

/// From now on a null `environ` means that the program has cleared it.
pub fn note_libc_started() {
    HAS_LIBC_STARTED.store(true, Relaxed);
}

/// Visits the environment. `std::env` would take a lock that the allocating caller may hold, and
/// shells replace `getenv`.
pub fn for_each_variable(mut visit: impl FnMut(&[u8], &[u8])) {
    let mut split = |text: &[u8]| {
        if let Some(equals) = text.iter().position(|&byte| byte == b'=') {
            visit(&text[..equals], &text[equals + 1..]);
        }
    };
    // SAFETY: `environ` is null or a null-terminated array of C strings. As with `getenv`, the
    // program must not change it from another thread meanwhile.
    unsafe {
        let mut entry = environ;
        // A hook can run before libc has set `environ`. Then it is still where the kernel put it:
        // on the first stack, behind the count of arguments and the arguments.
        #[cfg(feature = "preload")]
        if entry.is_null() && !HAS_LIBC_STARTED.load(Relaxed) {
            unsafe extern "C" {
                static __libc_stack_end: *const usize;
            }
            entry = __libc_stack_end.add(*__libc_stack_end + 2).cast();
        }
        while !entry.is_null() && !(*entry).is_null() {
            split(CStr::from_ptr(*entry).to_bytes());
            entry = entry.add(1);
        }
    }
}

/// True if the variable's value has `part` in it. This does not allocate.
pub fn variable_holds(name: &str, part: &str) -> bool {
    let mut is_found = false;
    for_each_variable(|key, value| {
        is_found |=
            key == name.as_bytes() && value.windows(part.len()).any(|own| own == part.as_bytes());
    });
    is_found
}

/// An environment variable that is set and not empty. A setuid program sees none: its caller must
/// not choose where it writes, or what it runs.
pub fn variable(name: &str) -> Option<OsString> {
    let mut found = None;
    // SAFETY: `getauxval` has no preconditions.
    if unsafe { libc::getauxval(libc::AT_SECURE) } == 0 {
        for_each_variable(|key, value| {
            if key == name.as_bytes() && !value.is_empty() {
                found.get_or_insert_with(|| OsStr::from_bytes(value).to_owned());
            }
        });
    }
    found
}
