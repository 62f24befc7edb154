//! Keeps the recorder's calls into libc from changing what the program's thread sees.

use std::ffi::c_int;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs `work`, and then puts `errno` back as it was. A pending `pthread_cancel` is held off too,
/// until the program's own next cancellation point.
pub fn preserving_errno<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: the location of `errno` is valid for this thread's life, and `state` is writable.
    let errno = unsafe {
        pthread_setcancelstate(DISABLE, &mut state);
        *libc::__errno_location()
    };
    let value = work();
    // SAFETY: as above.
    unsafe {
        pthread_setcancelstate(state, &mut state);
        *libc::__errno_location() = errno;
    }
    value
}
