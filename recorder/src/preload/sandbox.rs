//! Notices when the program installs a seccomp filter, through `prctl` or through `syscall`, as
//! libseccomp does. One that is installed by an instruction of the program's own goes unnoticed.
//!
//! Both functions are variadic. On 64-bit Linux their arguments are passed like ordinary ones, and
//! reading more than the caller gave does no harm.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::stacks;
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::current;

type Prctl = unsafe extern "C" fn(c_int, ...) -> c_int;
type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;

static PRCTL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static SYSCALL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Looks the real functions up, so that a signal handler's call will not have to.
pub fn resolve() {
    look_up(&PRCTL, c"prctl");
    look_up(&SYSCALL, c"syscall");
}

#[cold]
fn look_up(real: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    let _thread = Entered::new();
    // SAFETY: any function's address is a pointer.
    let found = unsafe { sys::next_function(name) }.unwrap_or_default();
    real.store(found, Relaxed);
    found
}

/// # Safety
/// `F` must be the function's pointer type.
#[inline(always)]
unsafe fn real<F>(real: &AtomicPtr<c_void>, name: &CStr) -> F {
    let address = Some(real.load(Relaxed)).filter(|address| !address.is_null());
    // SAFETY: the caller's promise. Every libc has both functions.
    unsafe { std::mem::transmute_copy(&address.unwrap_or_else(|| look_up(real, name))) }
}

/// Makes `call`, which installs the filter at `program`, or strict mode if there is none.
///
/// # Safety
/// If the call succeeds, `program` must be the `sock_fprog` that the kernel was given.
#[cold]
#[inline(never)]
unsafe fn confine(
    program: Option<usize>,
    is_success: fn(c_long) -> bool,
    call: impl FnOnce() -> c_long,
) -> c_long {
    // This is the last chance for what needs files: a forked child's trace, and the libraries' paths.
    if let Some(thread) = Entered::new()
        && sys::may_call_kernel()
        && current::session(&thread).is_some_and(|session| session.stacks.is_on())
    {
        sys::preserving_errno(stacks::find_relative_paths);
    }
    // The answer is remembered, in case the filter forbids asking again.
    sys::process_id();
    let mut result = -1;
    let install = || {
        result = call();
        is_success(result)
    };
    // SAFETY: the caller's promise. The kernel has just read the same instructions.
    let instructions = |program: usize| unsafe {
        let program = &*(program as *const libc::sock_fprog);
        std::slice::from_raw_parts(program.filter.cast_const(), program.len.into())
    };
    sys::install_filter(install, || program.map(instructions));
    result
}

/// The filter that `prctl(PR_SET_SECCOMP, mode, program)` installs.
fn filter_of(mode: usize, program: usize) -> Option<usize> {
    (mode as u32 == libc::SECCOMP_MODE_FILTER).then_some(program)
}

/// # Safety
/// As for the C function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
    // SAFETY: the caller's arguments go on unchanged.
    unsafe {
        let call = move || real::<Prctl>(&PRCTL, c"prctl")(option, a, b, c, d);
        match option {
            libc::PR_SET_SECCOMP => {
                confine(filter_of(a, b), |result| result == 0, move || call().into()) as c_int
            }
            libc::PR_SET_TSC => {
                sys::deny_clock();
                call()
            }
            _ => call(),
        }
    }
}

/// # Safety
/// As for the C function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: the caller's arguments go on unchanged. None of the calls that install a filter takes
    // more than three.
    unsafe {
        let real = real::<Syscall>(&SYSCALL, c"syscall");
        let program = match (number, a as u32) {
            (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_STRICT) => None,
            (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER) => Some(c),
            (libc::SYS_prctl, option) if option == libc::PR_SET_SECCOMP as u32 => filter_of(b, c),
            (libc::SYS_prctl, option) if option == libc::PR_SET_TSC as u32 => {
                sys::deny_clock();
                return real(number, a, b, c, d, e, f);
            }
            _ => return real(number, a, b, c, d, e, f),
        };
        // Success can be a descriptor. The id of a thread that refused the filter looks the same,
        // and taking that for success only makes the recorder more careful than it need be.
        confine(program, |result| result >= 0, move || real(number, a, b, c))
    }
}
