//! The blocks in the arenas that a program has made for itself in jemalloc.
//!
//! Resetting such an arena ends all its blocks at once, and jemalloc cannot list them. So they are
//! listed here as they come and go. A program that makes no arena pays one load for each call.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::sys::{self, Published};
use crate::writer::heap::Block;
use crate::writer::{PerTrace, Session};

/// `mallctlbymib`.
pub type Control =
    unsafe extern "C" fn(*const usize, usize, *mut c_void, *mut usize, *mut c_void, usize) -> c_int;

/// How to ask jemalloc which arena a block is in: its `arenas.lookup`.
pub struct Lookup {
    pub control: Control,
    pub name: [usize; 2],
}

/// The arena and the size of each block, by address.
type Shard = Mutex<HashMap<u64, (c_uint, u64), BuildHasherDefault<DefaultHasher>>>;

static LOOKUP: Published<Lookup> = Published::empty();
/// The lowest arena that the program has made. jemalloc's own come before it.
static FIRST_ARENA: AtomicU32 = AtomicU32::new(u32::MAX);
/// A thread has chosen its arena, so that any block may be in one of the program's.
static IS_ANY_THREAD_BOUND: AtomicBool = AtomicBool::new(false);
static BLOCKS: PerTrace<[Shard; 32]> = PerTrace::new();

pub fn was_made(arena: c_uint, lookup: Lookup) {
    FIRST_ARENA.fetch_min(arena, Relaxed);
    LOOKUP.get_or_publish(|| lookup);
}

pub fn thread_was_bound() {
    IS_ANY_THREAD_BOUND.store(true, Relaxed);
}

fn lock<T>(shard: &Mutex<T>) -> MutexGuard<'_, T> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

fn shard(session: &Session, address: u64) -> &'static Shard {
    let shards = BLOCKS.of(session);
    &shards[sys::mix(address) as usize % shards.len()]
}

/// Call this for each new block of an allocator other than glibc's.
#[inline(always)]
pub fn was_obtained(session: &Session, block: Block) {
    if IS_ANY_THREAD_BOUND.load(Relaxed) {
        list(session, block);
    }
}

/// Call this before such a block is released or resized. True if it was listed.
#[inline(always)]
pub fn is_going(session: &Session, block: Block) -> bool {
    LOOKUP.get().is_some() && strike(session, block.address)
}

#[inline(never)]
fn strike(session: &Session, address: u64) -> bool {
    sys::preserving_errno(|| lock(shard(session, address)).remove(&address).is_some())
}

/// Lists a live block, if it is in one of the program's arenas.
#[inline(never)]
pub fn list(session: &Session, block: Block) {
    let Some(Lookup { control, name }) = LOOKUP.get() else { return };
    let (mut arena, mut length, mut address): (c_uint, _, _) =
        (0, size_of::<c_uint>(), block.address);
    sys::preserving_errno(|| {
        // SAFETY: this name takes a live block, and writes the number of its arena.
        let code = unsafe {
            control(
                name.as_ptr(),
                name.len(),
                (&raw mut arena).cast(),
                &mut length,
                (&raw mut address).cast(),
                8,
            )
        };
        if code == 0 && arena >= FIRST_ARENA.load(Relaxed) {
            lock(shard(session, block.address)).insert(block.address, (arena, block.bytes));
        }
    });
}

/// Takes an arena's blocks off the list.
pub fn take(session: &Session, arena: c_uint) -> Vec<Block> {
    let mut blocks = Vec::new();
    for shard in BLOCKS.of(session) {
        let mut listed = lock(shard);
        let own = listed.extract_if(|_, (own, _)| *own == arena);
        blocks.extend(own.map(|(address, (_, bytes))| Block { address, bytes }));
    }
    blocks
}
