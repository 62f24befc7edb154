//! A Rust program whose allocator refuses everything is not aborted by the recorder's own needs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_recorder::{Options, Pool, Recorded, mark};
use poolscope_tests::recording::{Scratch, pool};

/// It holds for the sealer's thread too, but not for the test harness on the main one.
static IS_FULL: AtomicBool = AtomicBool::new(false);

fn is_refused() -> bool {
    // SAFETY: `gettid` has no preconditions.
    IS_FULL.load(Relaxed) && unsafe { libc::gettid() } as u32 != std::process::id()
}

struct Limited;

// SAFETY: it passes calls on to the system's allocator, or refuses them.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if is_refused() { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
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
    let arena = Pool::new("arena");
    IS_FULL.store(true, Relaxed);
    let refused = refusals(50);
    // More than the spool holds, so the sealer has to make chunks of them.
    for block in 1..=50_000 {
        arena.allocate(block << 20, block);
        arena.free(block << 20, block);
    }
    mark("still running");
    IS_FULL.store(false, Relaxed);
    recording.stop().unwrap();

    let trace = scratch.trace();
    assert_eq!(refused, 50);
    assert_eq!([&pool(&trace, "heap")["ooms"], &trace["marks"]], [50, 1]);
    assert_eq!([&pool(&trace, "arena")["frees"], &trace["lost_events"]], [50_000, 0]);
    let stacks = scratch.rows("run --kind failed --columns stack");
    assert_eq!(stacks.iter().collect::<std::collections::HashSet<_>>().len(), 50);
}
