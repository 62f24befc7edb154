//! Safe wrappers for what the standard library does not offer, or not in a way that is fit for use
//! inside an allocator.

#![allow(unsafe_code)]

mod loader;
mod mapping;
mod own_heap;
mod paths;
mod published;
pub mod spawn;
pub mod thread;

use std::ffi::{CStr, CString, OsStr, OsString, c_int, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

pub use loader::*;
pub use mapping::Mapping;
pub use own_heap::{Kernel, OwnHeap, Region};
pub use paths::{executable, mapped_file};
pub use published::Published;

unsafe extern "C" {
    static environ: *const *const libc::c_char;
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    #[cfg(target_env = "gnu")]
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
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
        if entry.is_null() && !crate::preload::has_started() {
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

#[inline]
fn clock_ns(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn monotonic_us() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC) / 1000
}

pub fn unix_us() -> u64 {
    clock_ns(libc::CLOCK_REALTIME) / 1000
}

/// A value that changes with each timer tick (1 to 10 ms), at a fraction of a clock's cost.
#[inline]
pub fn coarse_tick() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC_COARSE)
}

/// A number that differs between processes and calls. It is not secret.
pub fn random() -> u64 {
    let seed = clock_ns(libc::CLOCK_REALTIME) ^ u64::from(thread_id()) << 40;
    mix(seed ^ (&raw const seed).addr() as u64)
}

/// Spreads every bit of `value` over the result.
#[inline]
pub fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

pub fn thread_id() -> u32 {
    // SAFETY: `gettid` takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn thread_name() -> [u8; 16] {
    let mut name = [0; _];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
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

/// Sleeps while the low half of `word` equals that of `seen`, for at most `timeout`.
pub fn futex_wait(word: &AtomicU64, seen: u64, timeout: Duration) {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: the kernel only reads `word` and `timeout`.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            seen as u32,
            &raw const timeout,
        )
    };
}

pub fn futex_wake(word: &AtomicU64) {
    // SAFETY: the kernel uses only the address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
}

/// Runs `work` where the host must not notice it: `errno` is kept, and a pending
/// `pthread_cancel` waits for the host's own next cancellation point.
pub fn unnoticed<T>(work: impl FnOnce() -> T) -> T {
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

/// Gives `file` its blocks now. Writing through a mapping to a hole raises `SIGBUS` on a full disk.
pub fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// The largest file that this process may make. Going past it raises `SIGXFSZ`.
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// The limit on this process's memory that leaves it the least: the shell's name for it, its bytes,
/// and how many of those are still free. It allocates nothing.
pub fn memory_limit() -> Option<(&'static str, u64, u64)> {
    // Each with the field of `statm` that it limits.
    let limits = [("ulimit -v", libc::RLIMIT_AS, 0), ("ulimit -d", libc::RLIMIT_DATA, 5)];
    let measure = |(name, resource, field)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(resource, &mut limit) };
        let bytes = Some(limit.rlim_cur).filter(|&bytes| bytes != libc::RLIM_INFINITY)?;
        let mut text = [0; 128];
        let length = File::open("/proc/self/statm").ok()?.read(&mut text).ok()?;
        let pages: u64 =
            str::from_utf8(&text[..length]).ok()?.split(' ').nth(field)?.parse().ok()?;
        Some((name, bytes, bytes.saturating_sub(pages * page_bytes())))
    };
    limits.into_iter().filter_map(measure).min_by_key(|&(_, _, free_bytes)| free_bytes)
}

pub fn c_path(path: &Path) -> Option<CString> {
    CString::new(path.as_os_str().as_bytes()).ok()
}

/// The magic number of the file system that holds `path`.
pub fn file_system(path: &Path) -> Option<u32> {
    let mut found = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `statfs` fills `found` when it returns 0.
    unsafe {
        (libc::statfs(c_path(path)?.as_ptr(), found.as_mut_ptr()) == 0)
            .then(|| found.assume_init().f_type as u32)
    }
}

pub fn forbids_executing(path: &Path) -> bool {
    let mut found = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: `statvfs` fills `found` when it returns 0.
    c_path(path).is_some_and(|path| unsafe {
        libc::statvfs(path.as_ptr(), found.as_mut_ptr()) == 0
            && found.assume_init().f_flag & libc::ST_NOEXEC != 0
    })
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

/// A file that can be read each time that `path` has been written.
pub fn watch_for_writes(path: &Path) -> Option<File> {
    let path = c_path(path)?;
    // SAFETY: the descriptor is new, and the `File` is its only owner.
    unsafe {
        let descriptor =
            Some(libc::inotify_init1(libc::IN_CLOEXEC)).filter(|&descriptor| descriptor >= 0)?;
        let changes = <File as std::os::fd::FromRawFd>::from_raw_fd(descriptor);
        (libc::inotify_add_watch(descriptor, path.as_ptr(), libc::IN_MODIFY) >= 0)
            .then_some(changes)
    }
}

#[inline(always)]
pub fn prefetch<T>(place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(place.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
}

#[inline(always)]
pub fn prefetch_for_writing<T>(place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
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
