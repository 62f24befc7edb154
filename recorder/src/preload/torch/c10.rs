//! What is called in PyTorch's own libraries. The signatures are the same from 2.0 to 2.16.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::trampoline::Next;
use crate::sys::thread::Entered;
use crate::sys::{self, Published};

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    pub kind: i8,
    pub index: i8,
}

impl Device {
    pub const CUDA: i8 = 1;
    const HIP: i8 = 6;

    pub fn is_cpu(self) -> bool {
        self.kind == 0
    }

    pub fn has_caching_allocator(self) -> bool {
        matches!(self.kind, Device::CUDA | Device::HIP)
    }
}

/// The functions that ours stand in front of, and two more.
pub struct Originals {
    // These four may throw, so only a trampoline goes to them.
    pub init_logging: Next,
    pub is_profiling: Next,
    pub used: Next,
    pub refused: Next,
    /// `GradMode::is_enabled`, which only reads a thread's flag and so cannot throw.
    pub has_gradients: Option<extern "C" fn() -> bool>,
    /// Returns the CPU allocator's table of sizes, whose first member is its `std::mutex`. It cannot
    /// throw: the table is a static that allocates nothing while it is empty.
    size_table: Option<extern "C" fn() -> *mut libc::pthread_mutex_t>,
}

/// # Safety
/// `F` must be the function's pointer type, or [`Next`].
unsafe fn original<F>(name: &CStr) -> Option<F> {
    // Python loads the library locally, where the search order does not reach.
    // SAFETY: the caller's promise.
    unsafe { sys::function(Some(c"libc10.so"), name).or_else(|| sys::next_function(name)) }
}

#[inline]
pub fn originals() -> &'static Originals {
    static FOUND: Published<Originals> = Published::empty();
    FOUND.get().unwrap_or_else(|| {
        let _thread = Entered::new();
        let nothing = Next::answer::<false>();
        // SAFETY: each field is a bare address, or has the type that its mangled name spells.
        let find = || unsafe {
            Originals {
                init_logging: original(c"_ZN3c1011initLoggingEv").unwrap_or(nothing),
                is_profiling: original(c"_ZN3c1022memoryProfilingEnabledEv").unwrap_or(nothing),
                used: original(c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")
                    .unwrap_or(nothing),
                refused: original(c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")
                    .unwrap_or(nothing),
                has_gradients: original(c"_ZN3c108GradMode10is_enabledEv"),
                size_table: original(c"_ZN3c1025profiledCPUMemoryReporterEv"),
            }
        };
        sys::preserving_errno(|| FOUND.get_or_publish(find))
    })
}

/// Holds the lock of the CPU allocator's table across every `fork`. Only we have made it take that
/// lock, and a DataLoader worker that inherited it from another thread would hang.
#[inline]
pub fn guard_forks() {
    static IS_GUARDED: AtomicBool = AtomicBool::new(false);
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        let Some(table) = originals().size_table else { return };
        // A signal handler may fork while its own thread has the lock, so the wait has an end.
        let deadline = libc::timespec { tv_sec: (sys::unix_us() / 1_000_000 + 3) as _, tv_nsec: 0 };
        // SAFETY: see `size_table`.
        if unsafe { libc::pthread_mutex_timedlock(table(), &deadline) } == 0 {
            IS_HELD.store(true, Relaxed);
        }
    }
    extern "C" fn after() {
        if let Some(table) = originals().size_table.filter(|_| IS_HELD.swap(false, Relaxed)) {
            // SAFETY: `before` took it on this thread.
            unsafe { libc::pthread_mutex_unlock(table()) };
        }
    }
    if !IS_GUARDED.load(Relaxed) && !IS_GUARDED.swap(true, Relaxed) {
        // SAFETY: the handlers are plain functions.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    }
}

type MemoryInfo = unsafe extern "C" fn(free: *mut usize, total: *mut usize) -> c_int;

/// Finds the runtime's function for [`device_memory`], which must not wait for the loader later.
pub fn memory_info() -> Option<MemoryInfo> {
    static FOUND: Published<Option<MemoryInfo>> = Published::empty();
    // SAFETY: both runtimes declare it so.
    *FOUND.get_or_publish(|| unsafe {
        sys::function(Some(c"libc10_cuda.so"), c"cudaMemGetInfo")
            .or_else(|| sys::function(Some(c"libc10_hip.so"), c"hipMemGetInfo"))
    })
}

/// The current device's free and total bytes. Call it only at a failure, where the allocator has
/// just asked the same on this thread.
pub fn device_memory() -> Option<(u64, u64)> {
    let (ask, mut free, mut total) = (memory_info()?, 0, 0);
    // SAFETY: both are writable.
    (unsafe { ask(&mut free, &mut total) } == 0).then_some((free as u64, total as u64))
}
