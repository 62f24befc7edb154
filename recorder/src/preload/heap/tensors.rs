//! Keeps a framework's tensors out of a light heap, so that no tensor is counted twice.
//!
//! PyTorch takes each from `posix_memalign`, and reports it afterwards. The first report shows
//! where that call is made, and a light heap ignores the later calls from there.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::thread::Entered;
use crate::writer::{Session, heap, light};

/// The return address of that call, once it is known.
static CALL: AtomicUsize = AtomicUsize::new(usize::MAX);

#[inline(always)]
pub(super) fn are_made_at(caller: usize) -> bool {
    light::is_on() && caller == CALL.load(Relaxed)
}

/// Call this for each tensor on the host, before its pool is declared.
#[inline]
pub fn claim(session: &Session, thread: &Entered, address: u64, bytes: u64) {
    let [caller, block] = thread.last_aligned.take();
    if block as u64 == address && caller != 0 {
        CALL.store(caller, Relaxed);
    }
    heap::disown(session, thread, address, if block as u64 == address { bytes } else { 0 });
}
