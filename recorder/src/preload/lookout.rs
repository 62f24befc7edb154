//! Lets a process that `attach` has entered notice, in its hooks, that it has been left.

use crate::sys::Published;

/// Set while the program's calls are linked to the hooks by `attach`.
pub static LOOK: Published<fn()> = Published::empty();

/// Call this at the start of a hook, before entering the recorder.
#[inline(always)]
pub fn look() {
    if let Some(look) = LOOK.get() {
        look();
    }
}
