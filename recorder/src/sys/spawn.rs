//! Starts the sealer, as a thread or a process, in ways that the host cannot see or disturb.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr;

use super::mapping::Mapping;
use super::thread::Entered;

/// Runs `work` with every signal blocked. What it starts inherits that.
fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let value = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        value
    }
}

/// Starts a detached thread that takes no signals and whose allocations are never recorded.
/// `std::thread` would allocate on the new thread before it could be marked as ours.
pub fn thread(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    type Work = Box<dyn FnOnce() + Send>;
    extern "C" fn run(work: *mut c_void) -> *mut c_void {
        std::mem::forget(Entered::new());
        // SAFETY: `work` is the box leaked below, and only this thread has it.
        let work = unsafe { Box::from_raw(work.cast::<Work>()) };
        // A fault of ours ends the recording, not the host.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        ptr::null_mut()
    }
    let work = Box::into_raw(Box::new(Box::new(work) as Work));
    let mut id = MaybeUninit::uninit();
    // SAFETY: `run` takes over `work` if the thread starts, and only then is `id` read.
    without_signals(|| unsafe {
        match libc::pthread_create(id.as_mut_ptr(), ptr::null(), run, work.cast()) {
            0 => {
                libc::pthread_detach(id.assume_init());
                Ok(())
            }
            code => {
                drop(Box::from_raw(work));
                Err(io::Error::from_raw_os_error(code))
            }
        }
    })
}

struct Launch {
    arguments: *const *const c_char,
    environment: *const *const c_char,
    inner_stack: *mut c_void,
}

/// Runs a program that is nobody's child: the host gets no `SIGCHLD`, and its `wait` finds nothing.
/// The program starts with all signals blocked, and must close the descriptors that it inherits.
pub fn orphan(arguments: &[CString], environment: &[CString]) -> io::Result<()> {
    const STACK_WORDS: usize = 16 << 10;
    const BORROWING: c_int = libc::CLONE_VM | libc::CLONE_VFORK;

    extern "C" fn middle(launch: *mut c_void) -> c_int {
        // SAFETY: `launch` and the stack outlive this process, because its parent is suspended.
        unsafe {
            libc::clone(
                inner,
                (*launch.cast::<Launch>()).inner_stack,
                BORROWING | libc::SIGCHLD,
                launch,
            )
        };
        0
    }
    extern "C" fn inner(launch: *mut c_void) -> c_int {
        // SAFETY: as in `middle`. Raw system calls touch nothing of the host's but `errno`.
        unsafe {
            let launch = &*launch.cast::<Launch>();
            libc::syscall(libc::SYS_setsid);
            libc::syscall(
                libc::SYS_execve,
                *launch.arguments,
                launch.arguments,
                launch.environment,
            );
        }
        127
    }

    let pointers = |strings: &[CString]| {
        strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>()
    };
    let (arguments, environment) = (pointers(arguments), pointers(environment));
    let stacks = Mapping::private(2 * STACK_WORDS)?;
    let top = |words: usize| stacks.words()[..words].as_ptr_range().end.cast_mut().cast();
    let mut launch = Launch {
        arguments: arguments.as_ptr(),
        environment: environment.as_ptr(),
        inner_stack: top(STACK_WORDS),
    };
    // SAFETY: each child has its own stack, runs no signal handler, and is done with our memory
    // when `clone` returns. With no exit signal, only a wait with `__WCLONE` sees the middle one.
    without_signals(|| unsafe {
        match libc::clone(middle, top(2 * STACK_WORDS), BORROWING, (&raw mut launch).cast()) {
            -1 => Err(io::Error::last_os_error()),
            child => {
                libc::waitpid(child, ptr::null_mut(), libc::__WCLONE);
                Ok(())
            }
        }
    })
}
