//! A Rust program whose allocator refuses everything is not aborted by the recorder's own needs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use poolscope_recorder::{Options, Recorded, mark};
use poolscope_tests::recording::{Scratch, pool};

thread_local! {
    static IS_FULL: Cell<bool> = const { Cell::new(false) };
}

struct Limited;

// SAFETY: it passes calls on to the system's allocator, or refuses them.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if IS_FULL.get() { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Recorded<Limited> = Recorded::new(Limited);

/// Each depth is a stack that the recorder has not seen before. Returns how many were refused.
#[inline(never)]
fn refusals(depth: usize) -> usize {
    let is_refused = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(7002).is_err();
    std::hint::black_box(if depth > 1 { refusals(depth - 1) } else { 0 }) + usize::from(is_refused)
}

#[test]
fn its_failures_are_recorded_with_their_stacks() {
    let scratch = Scratch::default();
    let recording = poolscope_recorder::start(Options::new(scratch.path().join("run"))).unwrap();
    IS_FULL.set(true);
    let refused = refusals(50);
    mark("still running");
    IS_FULL.set(false);
    recording.stop().unwrap();

    let trace = scratch.trace();
    assert_eq!(refused, 50);
    assert_eq!([&pool(&trace, "heap")["ooms"], &trace["marks"]], [50, 1]);
    let stacks = scratch.rows("run --kind failed --columns stack");
    assert_eq!(stacks.iter().collect::<std::collections::HashSet<_>>().len(), 50);
}
