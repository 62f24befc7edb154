//! Follows glibc's reserved total, `mallinfo2`'s `arena + hblkhd`, without calling `mallinfo2`: that
//! locks each arena and walks its free lists, which takes longest on the heaps most worth recording.
//!
//! The total has three parts, each of which can be read in a few loads:
//!
//! - the main arena is the program break;
//! - every other arena counts its own memory, in a field that is found by its value;
//! - a block that has a mapping to itself says so in its header.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use poolscope_schema::Body;
use poolscope_schema::spool::Control;

use crate::sys;
use crate::writer::Session;
use crate::writer::pools::HEAP;

const WORD: usize = size_of::<usize>();
const IS_MAPPED: usize = 2;
const NOT_MAIN_ARENA: usize = 4;
/// Other arenas are made of heaps, each aligned to this. A heap starts with its arena, the heap
/// before it, and its size.
const HEAP_ALIGNMENT: usize = 64 << 20;
/// Where in an arena, in words, to look for its count of memory. It follows the 254 words of bins.
const COUNT_SEARCH: std::ops::Range<usize> = 256..288;
/// A search fails if another thread changes the arena meanwhile. This many failures mean that the
/// layout is not one that we know.
const MAX_FAILED_SEARCHES: usize = 1000;

unsafe extern "C" {
    static __curbrk: AtomicUsize;
}

/// A part of the total, as last seen.
struct Seen {
    arena: AtomicUsize,
    bytes: AtomicUsize,
}

static SEEN_BREAK: AtomicUsize = AtomicUsize::new(0);
/// By address, with linear probing. glibc makes at most 8 arenas for each core.
static ARENAS: [Seen; 4096] =
    [const { Seen { arena: AtomicUsize::new(0), bytes: AtomicUsize::new(0) } }; 4096];
/// The indexes of the entries in use, each plus one.
static USED_ENTRIES: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];
static ARENA_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The index of the word in an arena that counts its memory; 0 until it is found.
static COUNT_WORD: AtomicUsize = AtomicUsize::new(0);
static FAILED_SEARCHES: AtomicUsize = AtomicUsize::new(0);
/// False where huge pages change the alignment of heaps, which then cannot be found.
static IS_FOLLOWED: AtomicBool = AtomicBool::new(false);
static RESERVED_BYTES: AtomicU64 = AtomicU64::new(0);
/// Changes that could not be written while events were being dropped.
static UNREPORTED: AtomicU64 = AtomicU64::new(0);

/// Call this before the first allocation.
pub fn begin() {
    IS_FOLLOWED.store(!sys::variable_holds("GLIBC_TUNABLES", "hugetlb"), Relaxed);
    // SAFETY: an increment of zero only asks, and makes libc fill in `__curbrk`.
    SEEN_BREAK.store(unsafe { libc::sbrk(0) }.addr(), Relaxed);
}

/// The total as last seen, for the start of a trace.
pub fn reserved_bytes() -> Option<u64> {
    UNREPORTED.store(0, Relaxed);
    IS_FOLLOWED.load(Relaxed).then(|| RESERVED_BYTES.load(Relaxed))
}

/// # Safety
/// The word must be mapped. Other threads may be writing it.
#[inline(always)]
unsafe fn read(address: usize, index: isize) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        AtomicUsize::from_ptr(std::ptr::with_exposed_provenance_mut::<usize>(address).offset(index))
            .load(Relaxed)
    }
}

#[derive(Clone, Copy)]
enum Home {
    Break,
    /// Arenas are never unmapped, so this may be used after the block is gone.
    Arena(&'static Seen),
    Mapping {
        bytes: usize,
    },
    Unknown,
}

/// What a block's header says.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// What `malloc_usable_size` would return.
    pub usable_bytes: u64,
    home: Home,
}

impl Chunk {
    /// # Safety
    /// `block` must be a live block of glibc's.
    #[inline(always)]
    pub unsafe fn of(block: *mut c_void) -> Chunk {
        let address = block.expose_provenance();
        // SAFETY: two words of header precede every block, and a live block keeps its heap mapped.
        unsafe {
            let header = read(address, -1);
            let bytes = header & !7;
            let (overhead, home) = if header & (IS_MAPPED | NOT_MAIN_ARENA) == 0 {
                (WORD, Home::Break)
            } else if header & IS_MAPPED != 0 {
                (
                    2 * WORD,
                    Home::Mapping {
                        bytes: bytes
                            .wrapping_add(read(address, -2))
                            .next_multiple_of(sys::page_bytes() as usize),
                    },
                )
            } else if IS_FOLLOWED.load(Relaxed) {
                (WORD, entry_of(address & !(HEAP_ALIGNMENT - 1)).map_or(Home::Unknown, Home::Arena))
            } else {
                (WORD, Home::Unknown)
            };
            Chunk { usable_bytes: bytes.wrapping_sub(overhead) as u64, home }
        }
    }

    /// Call this before recording the allocation.
    #[inline(always)]
    pub fn was_obtained(self, session: &Session) {
        self.account(session, 1, false);
    }

    /// Call this after the real `free`.
    #[inline(always)]
    pub fn was_released(self, session: &Session) {
        self.account(session, -1, true);
    }

    /// Call this for the old block of a `realloc`, before recording the new one.
    pub fn was_moved(self, session: &Session) {
        self.account(session, -1, false);
    }

    #[inline(always)]
    fn account(self, session: &Session, sign: isize, late: bool) {
        let change = match self.home {
            Home::Break => break_change(),
            Home::Arena(seen) => arena_change(seen),
            Home::Mapping { bytes } => (bytes as isize).wrapping_mul(sign) as usize,
            Home::Unknown => return give_up_on_arenas(session),
        };
        if change != 0 {
            report(session, change, late);
        }
    }
}

/// A block that lies in an arena which is known already.
#[derive(Clone, Copy)]
pub struct PlainChunk {
    pub usable_bytes: u64,
    /// The word that counts the arena's memory, and its value as last seen.
    count: &'static AtomicUsize,
    seen: &'static AtomicUsize,
}

impl PlainChunk {
    /// # Safety
    /// `block` must be a live block of glibc's.
    #[inline(always)]
    pub unsafe fn of(block: *mut c_void) -> Option<PlainChunk> {
        let address = block.expose_provenance();
        // SAFETY: as in `Chunk::of`. libc's word and the counts of known arenas stay mapped.
        unsafe {
            let header = read(address, -1);
            let (count, seen) = if header & (IS_MAPPED | NOT_MAIN_ARENA) == 0 {
                (&__curbrk, &SEEN_BREAK)
            } else if header & IS_MAPPED == 0 && IS_FOLLOWED.load(Relaxed) {
                let arena = read(address & !(HEAP_ALIGNMENT - 1), 0);
                let seen = Some(&ARENAS[first_entry(arena)]);
                let seen = seen.filter(|seen| seen.arena.load(Acquire) == arena)?;
                let count = arena + WORD * COUNT_WORD.load(Relaxed);
                (AtomicUsize::from_ptr(std::ptr::with_exposed_provenance_mut(count)), &seen.bytes)
            } else {
                return None;
            };
            Some(PlainChunk { usable_bytes: (header & !7).wrapping_sub(WORD) as u64, count, seen })
        }
    }

    /// True if its arena has neither grown nor shrunk since it was last seen.
    #[inline(always)]
    pub fn has_settled_arena(self) -> bool {
        self.count.load(Relaxed) == self.seen.load(Relaxed)
    }

    /// Call this after the real `free`, or with `late` false for the old block of a `realloc`.
    #[inline(always)]
    pub fn is_gone(self, session: &Session, late: bool) {
        match change_to(self.seen, self.count.load(Relaxed)) {
            0 => {}
            change => report(session, change, late),
        }
    }
}

/// Catches what no hook sees: `malloc_trim`, and the cache that a thread frees as it exits.
#[cold]
pub fn look_at_all_arenas(session: &Session) {
    let used = USED_ENTRIES.iter().take(ARENA_COUNT.load(Relaxed));
    let entries = used.filter_map(|index| ARENAS.get(index.load(Relaxed).wrapping_sub(1)));
    let change = entries.map(arena_change).fold(break_change(), usize::wrapping_add);
    if change != 0 || UNREPORTED.load(Relaxed) != 0 {
        report(session, change, false);
    }
}

/// Racing threads may swap in stale values. The changes still sum to the last value swapped in,
/// and the next look corrects that.
#[inline(always)]
fn change_to(seen: &AtomicUsize, now: usize) -> usize {
    if seen.load(Relaxed) == now { 0 } else { now.wrapping_sub(seen.swap(now, Relaxed)) }
}

#[inline(always)]
fn break_change() -> usize {
    // SAFETY: libc defines this word, and changes it only in `brk`.
    change_to(&SEEN_BREAK, unsafe { __curbrk.load(Relaxed) })
}

#[inline(always)]
fn arena_change(seen: &Seen) -> usize {
    // SAFETY: entries are made only once the count has been found, for arenas that stay mapped.
    change_to(&seen.bytes, unsafe {
        read(seen.arena.load(Relaxed), COUNT_WORD.load(Relaxed) as isize)
    })
}

#[cold]
#[inline(never)]
fn report(session: &Session, change: usize, late: bool) {
    RESERVED_BYTES.fetch_add(change as u64, Relaxed);
    let change = UNREPORTED.swap(0, Relaxed).wrapping_add(change as u64);
    if !session.control(Control::Reserved { pool: HEAP, change, late }) {
        UNREPORTED.fetch_add(change, Relaxed);
    }
}

#[cold]
fn give_up_on_arenas(session: &Session) {
    if IS_FOLLOWED.load(Relaxed) && FAILED_SEARCHES.fetch_add(1, Relaxed) == MAX_FAILED_SEARCHES {
        let text = "this glibc's arenas could not be read: the heap's reserved total leaves out other threads' arenas";
        sys::preserving_errno(|| session.note(None, Body::Remark { text: text.to_owned() }));
    }
}

#[inline(always)]
fn first_entry(arena: usize) -> usize {
    arena / HEAP_ALIGNMENT % ARENAS.len()
}

/// # Safety
/// `heap` must be a mapped heap of an arena other than the main one.
#[inline(always)]
unsafe fn entry_of(heap: usize) -> Option<&'static Seen> {
    // SAFETY: the caller's promise.
    let arena = unsafe { read(heap, 0) };
    let first = first_entry(arena);
    if ARENAS[first].arena.load(Acquire) == arena {
        return Some(&ARENAS[first]);
    }
    // SAFETY: the caller's promise.
    unsafe { add_entry(arena, first) }
}

/// # Safety
/// `arena` must be an arena other than the main one.
#[cold]
unsafe fn add_entry(arena: usize, first: usize) -> Option<&'static Seen> {
    if COUNT_WORD.load(Relaxed) == 0 {
        // A young arena has one heap, which it lives in. So its count equals that heap's size; the
        // word before is its number of threads, and the word after its highest count.
        // SAFETY: an arena's first heap is never unmapped, and is larger than the words searched.
        let is_count = |&index: &usize| unsafe {
            let [threads, count, highest] =
                [-1, 0, 1].map(|offset| read(arena, index as isize + offset));
            count == read(arena & !(HEAP_ALIGNMENT - 1), 2) && highest >= count && threads < 1 << 20
        };
        COUNT_WORD.store(COUNT_SEARCH.into_iter().find(is_count)?, Relaxed);
    }
    (0..ARENAS.len()).map(|step| (first + step) % ARENAS.len()).find_map(|index| {
        // AcqRel: whoever finds the entry also sees `COUNT_WORD`.
        match ARENAS[index].arena.compare_exchange(0, arena, AcqRel, Acquire) {
            Ok(_) => USED_ENTRIES[ARENA_COUNT.fetch_add(1, Relaxed) % ARENAS.len()]
                .store(index + 1, Relaxed),
            Err(other) if other != arena => return None,
            Err(_) => {}
        }
        Some(&ARENAS[index])
    })
}
