//! The recorder's state for one thread. It is all zeroes at first and has no destructor, so hooks
//! can use it before the thread's setup and after its teardown.

use std::cell::Cell;

#[repr(C)]
pub struct Thread {
    /// The recorder is at work on this thread, so allocations are its own and pass through.
    busy: Cell<bool>,
    /// PyTorch's CPU allocator is about to report on this thread.
    pub is_in_cpu_allocator: Cell<bool>,
    /// Whether this is one of PyTorch's autograd threads; 0 until that is known.
    pub is_autograd: Cell<u8>,
    pub id: Cell<u32>,
    /// The address of the session that `id` was read for. A forked child's thread has a new id.
    pub session: Cell<usize>,
    /// Which part of the heap's total this thread adds to, plus one.
    pub share: Cell<usize>,
    pub bytes_until_stack: Cell<i64>,
    pub random: Cell<u64>,
    /// The part of the stack that is known to be readable.
    pub readable: [Cell<usize>; 2],
    /// The block that the malloc hook returned last.
    pub last_block: Cell<usize>,
}

/// Proof that this thread is inside the recorder.
pub struct Entered(&'static Thread);

impl Entered {
    /// `None` if the thread is inside already.
    #[inline(always)]
    pub fn new() -> Option<Entered> {
        // `Thread` is not `Sync`, so this reference cannot leave the thread that it lives as long as.
        // SAFETY: `current` points at this thread's own zero-initialized `Thread`.
        let thread = unsafe { &*current() };
        (!thread.busy.replace(true)).then(|| Entered(thread))
    }
}

impl std::ops::Deref for Entered {
    type Target = Thread;

    #[inline(always)]
    fn deref(&self) -> &Thread {
        self.0
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.busy.set(false);
    }
}

// In a shared library, Rust's thread locals go through `__tls_get_addr`, which can call malloc.
// Stable Rust cannot ask for the initial-exec model, so the preload library spells it out.
#[cfg(all(feature = "preload", target_arch = "x86_64"))]
std::arch::global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl poolscope_thread",
    ".hidden poolscope_thread",
    "poolscope_thread: .zero {bytes}",
    ".popsection",
    bytes = const size_of::<Thread>(),
);

#[cfg(all(feature = "preload", target_arch = "x86_64"))]
#[inline(always)]
fn current() -> *const Thread {
    let thread: *const Thread;
    // SAFETY: this adds the variable's offset to the thread pointer, as the ABI prescribes.
    unsafe {
        std::arch::asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + poolscope_thread@GOTTPOFF]",
            out(reg) thread,
            options(nostack, pure, nomem),
        );
    }
    thread
}

#[cfg(not(all(feature = "preload", target_arch = "x86_64")))]
#[inline(always)]
fn current() -> *const Thread {
    thread_local! {
        // SAFETY: every field of `Thread` is valid as zeroes.
        static THREAD: Thread = const { unsafe { std::mem::zeroed() } };
    }
    THREAD.with(std::ptr::from_ref)
}
