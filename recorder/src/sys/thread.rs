//! The recorder's state for one thread. It is all zeroes at first and has no destructor, so hooks
//! can use it before the thread's setup and after its teardown.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// glibc keeps the values of this many keys in the thread itself. For later ones it calls malloc.
const INLINE_KEYS: libc::pthread_key_t = 32;

/// The key whose destructor is the exit handler, if it is one of those.
static EXIT_KEY: AtomicU32 = AtomicU32::new(INLINE_KEYS);

#[repr(C)]
pub struct Thread {
    /// The recorder is at work on this thread, so allocations are its own and pass through.
    busy: Cell<bool>,
    pub id: Cell<u32>,
    /// The address of the session that `id` was read for. A forked child's thread has a new id.
    pub session: Cell<usize>,
    /// Which part of the heap's total this thread adds to, plus one.
    pub share: Cell<usize>,
    pub bytes_until_stack: Cell<i64>,
    /// A light heap's gap to its next sample, in two parts. The second is kept plus one, and is 0
    /// until a gap has been drawn.
    pub bytes_until_look: Cell<u64>,
    pub bytes_after_look: Cell<u64>,
    /// The mean with which that gap was drawn.
    pub mean_gap_bytes: Cell<u64>,
    pub random: Cell<u64>,
    pub own_stack: OwnStack,
    /// The block that the malloc hook returned last.
    pub last_block: Cell<usize>,
    /// Where `posix_memalign` was last called from, and the block that it gave.
    pub last_aligned: Cell<[usize; 2]>,
}

/// What is known of the stack that a thread was started on.
#[repr(C)]
pub struct OwnStack {
    /// 0 until it has been looked for.
    pub top: Cell<usize>,
    /// A stack pointer from here up to the top is on this stack.
    pub lowest: Cell<usize>,
    /// One below here is not.
    pub floor: Cell<usize>,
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

    /// For code that is called both from inside the recorder and from outside.
    pub fn in_any_case<T>(work: impl FnOnce(&Entered) -> T) -> T {
        match Entered::new() {
            Some(thread) => work(&thread),
            // SAFETY: as in `new`. This proof is not dropped, so the thread stays inside.
            None => work(&std::mem::ManuallyDrop::new(Entered(unsafe { &*current() }))),
        }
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

/// Has `handler` called at the end of each thread that asks with [`ask_for_exit_handler`].
#[cfg(feature = "preload")]
pub fn set_exit_handler(handler: extern "C" fn(*mut c_void)) {
    let mut key = 0;
    // SAFETY: `key` is writable. The call takes no lock and allocates nothing.
    if unsafe { libc::pthread_key_create(&mut key, Some(handler)) } == 0 {
        EXIT_KEY.store(key, Relaxed);
    }
}

#[cold]
pub fn ask_for_exit_handler() {
    if let key @ ..INLINE_KEYS = EXIT_KEY.load(Relaxed) {
        // SAFETY: the key is ours, and its value only has to be other than null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling::<c_void>()) };
    }
}

/// Defines `fn $name() -> *const $type`, which points at the calling thread's own value. The value
/// starts as zeroes, which must be valid for the type, and is never dropped.
///
/// In a shared library, Rust's thread locals go through `__tls_get_addr`, which can call malloc.
/// Stable Rust cannot ask for the initial-exec model, so the preload library spells it out, with
/// `$symbol` as the variable's name.
macro_rules! zeroed_thread_local {
    (fn $name:ident() -> *const $type:ty = $symbol:literal) => {
        const _: () = assert!(align_of::<$type>() <= 8);

        #[cfg(all(feature = "preload", target_arch = "x86_64"))]
        std::arch::global_asm!(
            ".pushsection .tbss,\"awT\",@nobits",
            ".balign 8",
            concat!(".globl ", $symbol),
            concat!(".hidden ", $symbol),
            concat!($symbol, ": .zero {bytes}"),
            ".popsection",
            bytes = const size_of::<$type>(),
        );

        #[cfg(all(feature = "preload", target_arch = "x86_64"))]
        #[inline(always)]
        fn $name() -> *const $type {
            let value: *const $type;
            // SAFETY: this adds the variable's offset to the thread pointer, as the ABI prescribes.
            unsafe {
                std::arch::asm!(
                    "mov {0}, qword ptr fs:[0]",
                    concat!("add {0}, qword ptr [rip + ", $symbol, "@GOTTPOFF]"),
                    out(reg) value,
                    options(nostack, pure, nomem),
                );
            }
            value
        }

        #[cfg(not(all(feature = "preload", target_arch = "x86_64")))]
        #[inline(always)]
        fn $name() -> *const $type {
            thread_local! {
                // SAFETY: the macro's user promises that zeroes are valid.
                static VALUE: $type = const { unsafe { std::mem::zeroed() } };
            }
            VALUE.with(std::ptr::from_ref)
        }
    };
}
pub(crate) use zeroed_thread_local;

zeroed_thread_local!(fn current() -> *const Thread = "poolscope_thread");
