//! Sleeping on a word of memory, which may be shared with another process.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::clock::monotonic_us;
use super::process::thread_id;
use super::sandbox::{Need, allows};

/// Sleeps while the low half of `word` equals that of `seen`, for at most `timeout`.
pub fn futex_wait(word: &AtomicU64, seen: u64, timeout: Duration) {
    if !allows(Need::Futex) {
        let end_us = monotonic_us() + timeout.as_micros() as u64;
        while word.load(Relaxed) == seen && monotonic_us() < end_us {
            std::hint::spin_loop();
        }
        return;
    }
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

/// False if this process may not wake anybody.
pub fn futex_wake(word: &AtomicU64) -> bool {
    if !allows(Need::Futex) {
        return false;
    }
    // SAFETY: the kernel uses only the address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
    true
}

const OWNER_DIED: u64 = 0x4000_0000;

/// Has the kernel mark `word` when the calling thread ends, however it ends. This takes the place of
/// libc's list of robust mutexes for the thread, so it is only for a process of our own.
pub fn mark_at_death(word: &AtomicU64) {
    /// The kernel's `robust_list_head`: an empty list, and one lock that is "being taken".
    #[repr(C)]
    struct Head {
        next: *const Head,
        offset: isize,
        pending: *const u64,
    }
    let head =
        Box::leak(Box::new(Head { next: std::ptr::null(), offset: 0, pending: word.as_ptr() }));
    head.next = head;
    word.store(thread_id().into(), Relaxed);
    // SAFETY: the head is never freed. The kernel changes the word only if it is still mapped and
    // still holds this thread's id.
    unsafe {
        libc::syscall(libc::SYS_set_robust_list, std::ptr::from_ref(head), size_of::<Head>())
    };
}

/// Marks `word` as [`mark_at_death`] would, without waiting for the thread's end.
pub fn mark_dead(word: &AtomicU64) {
    word.store(OWNER_DIED, Relaxed);
}

/// True if the last thread that called [`mark_at_death`] with `word` has ended.
#[inline]
pub fn is_marked_dead(word: &AtomicU64) -> bool {
    word.load(Relaxed) & OWNER_DIED != 0
}
