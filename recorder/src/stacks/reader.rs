//! Reads words of the running stack without ever faulting, even where unwind tables are wrong.
//!
//! Asking libc for the stack's bounds takes a lock that it holds while allocating, and gives the wrong
//! answer on a coroutine. So the kernel is asked whether each page can be read.
//!
//! The answer is remembered only for the thread's own stack, which lasts as long as the thread. A
//! coroutine's or a signal handler's stack may be unmapped at any time, so there each walk asks anew.
//! One risk remains: a program that protects a page of its own stack above the running frame, and
//! also has unwind tables that point into that page.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::thread::Entered;
use crate::sys::{self, Need};

const PAGE_BYTES: usize = 4096;
/// No frame is taken to be larger than this.
const MAX_FRAME_BYTES: usize = 16 << 20;
/// Beyond this depth a stack is read like a coroutine's, which is only slower.
const MAX_OWN_STACK_BYTES: usize = 128 << 20;

/// How far the first thread's stack may grow. The kernel maps nothing else there.
static MAIN_STACK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Call this before the first walk.
pub fn prepare() {
    MAIN_STACK_BYTES.store(sys::stack_limit().min(MAX_OWN_STACK_BYTES as u64) as usize, Relaxed);
}

pub struct StackReader {
    start: usize,
    /// The words from `start` up to here are known to be readable.
    end: Cell<usize>,
}

impl StackReader {
    #[inline(always)]
    pub fn new(thread: &Entered, stack_pointer: usize) -> StackReader {
        let own = &thread.own_stack;
        let is_known = (own.lowest.get()..own.top.get()).contains(&stack_pointer);
        let end = if is_known || is_on_own_stack(thread, stack_pointer) {
            own.top.get()
        } else {
            (stack_pointer | (PAGE_BYTES - 1)) + 1
        };
        StackReader { start: stack_pointer, end: Cell::new(end) }
    }

    #[inline(always)]
    pub fn read(&self, address: usize) -> Option<usize> {
        let is_readable = address >= self.start
            && address.is_multiple_of(8)
            && (address < self.end.get() || self.extend(address));
        // SAFETY: the word is aligned, and in a page that is readable: see the module.
        is_readable.then(|| unsafe { (address as *const usize).read_volatile() })
    }

    #[cold]
    fn extend(&self, address: usize) -> bool {
        let mut end = self.end.get();
        while (end..end + MAX_FRAME_BYTES).contains(&address) && is_readable(end) {
            end += PAGE_BYTES;
        }
        self.end.set(end);
        address < end
    }
}

/// Finds out more of the thread's own stack, if `stack_pointer` could be in it.
#[cold]
fn is_on_own_stack(thread: &Entered, stack_pointer: usize) -> bool {
    let own = &thread.own_stack;
    if own.top.get() == 0 {
        // The kernel puts random bytes above the first thread's frames, and libc puts the descriptor
        // of any other thread above that thread's.
        let is_main = thread.id.get() == sys::process_id();
        // SAFETY: neither call has preconditions.
        let above = unsafe {
            if is_main {
                libc::getauxval(libc::AT_RANDOM) as usize
            } else {
                libc::pthread_self() as usize
            }
        };
        let top = (above | (PAGE_BYTES - 1)) + 1;
        let depth = if is_main { MAIN_STACK_BYTES.load(Relaxed) } else { MAX_OWN_STACK_BYTES };
        own.top.set(top);
        own.floor.set(top.saturating_sub(depth));
        own.lowest.set(if is_main { own.floor.get() } else { top - PAGE_BYTES });
    }
    while (own.floor.get()..own.lowest.get()).contains(&stack_pointer) {
        if is_readable(own.lowest.get() - PAGE_BYTES) {
            own.lowest.set(own.lowest.get() - PAGE_BYTES);
        } else {
            // This is the guard page, so whatever lies below it is another stack.
            own.floor.set(own.lowest.get());
        }
    }
    (own.lowest.get()..own.top.get()).contains(&stack_pointer)
}

fn is_readable(page: usize) -> bool {
    sys::allows(Need::ProbePages)
        && sys::preserving_errno(|| {
            // With a `how` that means nothing, this call reads the set and then refuses.
            // SAFETY: the kernel checks the pointer, and changes nothing.
            unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, page, 0, 8) };
            std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::Mapping;

    #[test]
    fn pages_of_a_coroutines_stack_are_not_remembered() {
        let thread = Entered::new().unwrap();
        let stack = Mapping::private(3 * PAGE_BYTES / 8).unwrap();
        let start = stack.words().as_ptr().expose_provenance();
        let last = start + 2 * PAGE_BYTES;
        assert_eq!(StackReader::new(&thread, start).read(last), Some(0));
        // SAFETY: the page is this test's own.
        assert_eq!(unsafe { libc::mprotect(last as _, PAGE_BYTES, libc::PROT_NONE) }, 0);
        assert_eq!(StackReader::new(&thread, start).read(last), None);
    }

    #[test]
    fn a_threads_own_stack_is_known_up_to_its_top() {
        let work = || {
            let (thread, deep) = (Entered::new().unwrap(), std::hint::black_box([7usize; 5000]));
            let start = deep.as_ptr().expose_provenance();
            let reader = StackReader::new(&thread, start);
            assert!(reader.end.get() >= start + size_of_val(&deep));
            assert_eq!(reader.read(start + 8 * 4999), Some(7));
        };
        std::thread::spawn(work).join().unwrap();
    }
}
