//! Room for a new environment. What a `vfork` child takes from a heap stays taken in its parent once
//! the `exec` succeeds, so this is on the stack unless it is very large.

/// Calls `work` with at least this many words.
pub fn with_words<T>(count: usize, work: impl FnOnce(&mut [usize]) -> T) -> T {
    match count {
        0..=192 => on_stack::<192, T>(work),
        193..=768 => on_stack::<768, T>(work),
        769..=2048 => on_stack::<2048, T>(work),
        _ => work(&mut vec![0; count]),
    }
}

/// Each size has a frame of its own, so that a small environment takes little stack.
#[inline(never)]
fn on_stack<const WORDS: usize, T>(work: impl FnOnce(&mut [usize]) -> T) -> T {
    work(&mut [0; WORDS])
}
