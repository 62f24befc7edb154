//! Maps the recorder's own memory, without passing the preload library's `mmap` hook.

use std::ffi::{c_int, c_long, c_void};

/// On x86-64, memory that can be written can also be read. Asking only to write sets ours apart as
/// `-w-p` in `/proc/PID/maps`, so that a census does not take it for the program's.
pub const OWN_ACCESS: c_int =
    libc::PROT_WRITE | if cfg!(target_arch = "x86_64") { 0 } else { libc::PROT_READ };

/// # Safety
/// As for `mmap`.
pub unsafe fn map_directly(
    address: *mut c_void,
    bytes: usize,
    access: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> *mut c_void {
    let [access, flags, descriptor] = [access, flags, descriptor].map(c_long::from);
    // SAFETY: the caller's promise.
    let start =
        unsafe { libc::syscall(libc::SYS_mmap, address, bytes, access, flags, descriptor, offset) };
    std::ptr::with_exposed_provenance_mut(start as usize)
}

/// # Safety
/// As for `munmap`.
pub unsafe fn unmap_directly(address: *mut c_void, bytes: usize) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { libc::syscall(libc::SYS_munmap, address, bytes) as c_int }
}
