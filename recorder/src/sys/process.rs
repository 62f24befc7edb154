//! This process and its threads: who they are, and handlers for `exit` and `fork`.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

use super::loader::find_symbol;
use super::published::Published;
use super::sandbox::{Need, allows, may_call_kernel};

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// The last answer of `getpid`. A process that may not ask cannot have a recorded child.
static LAST_PROCESS_ID: AtomicU32 = AtomicU32::new(0);

pub fn process_id() -> u32 {
    if allows(Need::ProcessId) {
        let id = std::process::id();
        LAST_PROCESS_ID.store(id, Relaxed);
        return id;
    }
    LAST_PROCESS_ID.load(Relaxed)
}

pub fn thread_id() -> u32 {
    if !allows(Need::ThreadId) {
        // libc keeps the id, and makes the number of the thread's clock from it.
        let mut clock = 0;
        // SAFETY: this thread is alive, and `clock` is writable.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        return !(clock >> 3) as u32;
    }
    // SAFETY: `gettid` takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn thread_name() -> [u8; 16] {
    let mut name = [0; _];
    if may_call_kernel() {
        // SAFETY: the kernel writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    }
    name
}

pub fn user_id() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

pub fn page_bytes() -> u64 {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) }
}

/// The host's name and the kernel's release.
pub fn host_and_kernel() -> (String, String) {
    // SAFETY: zeroes are a valid `utsname`, and `uname` fills it with terminated strings.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        let text =
            |field: &[libc::c_char]| CStr::from_ptr(field.as_ptr()).to_string_lossy().into_owned();
        (text(&names.nodename), text(&names.release))
    }
}

pub fn libc_version() -> Option<String> {
    #[cfg(target_env = "gnu")]
    // SAFETY: glibc returns a static string.
    return Some(
        unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy().into_owned(),
    );
    #[cfg(not(target_env = "gnu"))]
    None
}

/// Has `handler` called with the exit code when the program exits.
pub fn at_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    #[cfg(target_env = "gnu")]
    // SAFETY: the handler is a plain function, and ignores its argument.
    unsafe {
        on_exit(handler, std::ptr::null_mut());
    }
    #[cfg(not(target_env = "gnu"))]
    let _ = handler;
}

pub fn in_forked_child(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// A flag that is nonzero only while the process has one thread. glibc has kept it since 2.32.
/// Later calls, as in a forked child, stay out of the loader.
pub fn single_threaded_flag() -> &'static AtomicU8 {
    static FLAG: Published<AtomicU8> = Published::empty();
    static UNKNOWN: AtomicU8 = AtomicU8::new(0);
    FLAG.get().unwrap_or_else(|| {
        // SAFETY: the symbol is a `char` that lives as long as the process.
        FLAG.publish(
            unsafe { find_symbol(c"__libc_single_threaded").cast::<AtomicU8>().as_ref() }
                .unwrap_or(&UNKNOWN),
        )
    })
}
