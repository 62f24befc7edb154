//! Survives a mapped file that shrinks, or whose disk or server fails.
//!
//! Touching a page that the file no longer has raises `SIGBUS` in the reading thread. The handler
//! puts zeros in place of the whole mapping and notes it, so that the read ends as one of damaged
//! bytes does, and its caller can say what happened. Windows does not let a mapped file shrink.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

/// Remembers whether one mapping has lost pages.
#[derive(Default)]
pub struct Guard {
    hit: AtomicBool,
}

type Watched = Option<(*const [u8], *const Guard)>;

thread_local! {
    /// The mapping that this thread is reading. With a constant start and no destructor, a signal
    /// handler can read it.
    static WATCHED: Cell<Watched> = const { Cell::new(None) };
}

/// Puts back what was watched before, also when a read panics.
struct Restore(Watched);

impl Drop for Restore {
    fn drop(&mut self) {
        compiler_fence(Ordering::SeqCst);
        WATCHED.set(self.0);
    }
}

impl Guard {
    /// Calls `read`, which may touch `mapping`: the whole of one read-only mapping of a file.
    pub fn around<T>(&self, mapping: &[u8], read: impl FnOnce() -> T) -> T {
        #[cfg(unix)]
        handler::install();
        let _restore = Restore(WATCHED.replace(Some((mapping, self))));
        // The fences keep every read between the two changes that the handler looks at.
        compiler_fence(Ordering::SeqCst);
        read()
    }

    pub fn was_hit(&self) -> bool {
        self.hit.load(Ordering::SeqCst)
    }
}

#[cfg(unix)]
mod handler {
    use std::mem;
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;

    use libc::{
        MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, SIGBUS, c_int, c_void, siginfo_t,
    };

    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn install() {
        // SAFETY: zeros are a valid `sigaction`, and `on_signal` has the type that `SA_SIGINFO` asks.
        PREVIOUS.get_or_init(|| unsafe {
            let (mut ours, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            ours.sa_sigaction = on_signal as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(SIGBUS, &ours, &mut previous);
            previous
        });
    }

    extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t`, which for this signal holds an address.
        let address = unsafe { (*info).si_addr() } as usize;
        if let Some((mapping, guard)) = super::WATCHED.get()
            && address.wrapping_sub(mapping.addr()) < mapping.len()
        {
            // SAFETY: `around` borrows the guard and the mapping for as long as they are watched.
            // The new pages cover exactly the old ones, so their owner unmaps them as it would have.
            let zeros = unsafe {
                (*guard).hit.store(true, Ordering::SeqCst);
                let flags = MAP_FIXED | MAP_PRIVATE | MAP_ANON;
                libc::mmap(mapping.cast_mut().cast(), mapping.len(), PROT_READ, flags, -1, 0)
            };
            if zeros != MAP_FAILED {
                return;
            }
        }
        pass_on(signal, info, context);
    }

    /// Does with a signal that is not ours what would have been done without us. A handler is called,
    /// and not put back, so that ours goes on guarding if the program survives.
    fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        type Plain = extern "C" fn(c_int);
        type WithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
        let (handler, flags) =
            PREVIOUS.get().map_or((libc::SIG_DFL, 0), |own| (own.sa_sigaction, own.sa_flags));
        // SAFETY: `info` is the kernel's. The handler is one that the kernel gave us, and its flags
        // say which type it has. `signal` and `raise` may be called from a handler.
        unsafe {
            let was_sent = (*info).si_code <= 0;
            match handler {
                libc::SIG_IGN if was_sent => {}
                // The process ends as soon as this handler returns, so nothing is left unguarded.
                libc::SIG_DFL | libc::SIG_IGN => {
                    libc::signal(signal, libc::SIG_DFL);
                    libc::raise(signal);
                }
                _ if flags & libc::SA_SIGINFO != 0 => {
                    mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
                }
                _ => mem::transmute::<usize, Plain>(handler)(signal),
            }
        }
    }
}
