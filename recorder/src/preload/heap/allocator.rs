//! The allocator that the program would have used: the next in the loader's search order.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::preload::weak_symbols::is_sanitized;
use crate::sys::{self, next_function};

type Pointer = *mut c_void;

pub struct Allocator {
    pub malloc: unsafe extern "C" fn(usize) -> Pointer,
    pub calloc: unsafe extern "C" fn(usize, usize) -> Pointer,
    pub realloc: unsafe extern "C" fn(Pointer, usize) -> Pointer,
    pub free: unsafe extern "C" fn(Pointer),
    pub posix_memalign: unsafe extern "C" fn(*mut Pointer, usize, usize) -> c_int,
    pub aligned_alloc: unsafe extern "C" fn(usize, usize) -> Pointer,
    pub memalign: unsafe extern "C" fn(usize, usize) -> Pointer,
    pub usable_size: unsafe extern "C" fn(Pointer) -> usize,
    pub trim: Option<unsafe extern "C" fn(usize) -> c_int>,
    pub tune: Option<unsafe extern "C" fn(c_int, c_int) -> c_int>,
    pub is_glibc: bool,
    /// `usable_size` understands this allocator's blocks, and it is no sanitizer's. If not, the
    /// heap cannot be recorded.
    pub knows_sizes: bool,
    /// The file that malloc is in, without its directory.
    pub library: &'static str,
}

struct Cell(UnsafeCell<MaybeUninit<Allocator>>);

// SAFETY: it is written once, before `STATE` says `READY`, and only read afterwards.
unsafe impl Sync for Cell {}

const UNRESOLVED: u8 = 0;
const RESOLVING: u8 = 1;
const READY: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNRESOLVED);
static ALLOCATOR: Cell = Cell(UnsafeCell::new(MaybeUninit::uninit()));

#[inline(always)]
pub fn resolved() -> Option<&'static Allocator> {
    // SAFETY: Acquire pairs with the store in `resolve`, which follows the write.
    (STATE.load(Acquire) == READY).then(|| unsafe { (*ALLOCATOR.0.get()).assume_init_ref() })
}

/// Looks the allocator up, and lets `prepare` work on it before any other thread can use it. Only
/// the first call does so.
pub fn resolve(prepare: impl FnOnce(&Allocator)) -> Option<&'static Allocator> {
    STATE.compare_exchange(UNRESOLVED, RESOLVING, Relaxed, Relaxed).ok()?;
    let found = if is_sanitized() { look_up() } else { sys::preserving_errno(look_up) }?;
    prepare(&found);
    // SAFETY: only the thread that set `RESOLVING` gets here, and nobody reads before `READY`.
    unsafe { (*ALLOCATOR.0.get()).write(found) };
    STATE.store(READY, Release);
    resolved()
}

/// The path of the library with the next definition of a function.
fn library_of(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills `info` when it succeeds. Libraries loaded at start-up stay, and so
    // do their names.
    unsafe {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        (libc::dladdr(next_function(name)?, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    }
}

/// Valgrind swaps malloc at libc's own address, and its blocks have none of glibc's headers.
fn is_under_valgrind() -> bool {
    sys::variable_holds("LD_PRELOAD", "vgpreload_")
}

fn look_up() -> Option<Allocator> {
    let library = library_of(c"malloc");
    let path = library.and_then(|path| path.to_str().ok()).unwrap_or_default();
    // SAFETY: the fields have the types that the C standard and POSIX give these functions.
    unsafe {
        Some(Allocator {
            malloc: next_function(c"malloc")?,
            calloc: next_function(c"calloc")?,
            realloc: next_function(c"realloc")?,
            free: next_function(c"free")?,
            posix_memalign: next_function(c"posix_memalign")?,
            aligned_alloc: next_function(c"aligned_alloc")?,
            memalign: next_function(c"memalign")?,
            usable_size: next_function(c"malloc_usable_size")?,
            trim: next_function(c"malloc_trim"),
            tune: next_function(c"mallopt"),
            is_glibc: library == library_of(c"gnu_get_libc_version") && !is_under_valgrind(),
            knows_sizes: library == library_of(c"malloc_usable_size") && !is_sanitized(),
            library: path.rsplit('/').next().unwrap_or(path),
        })
    }
}
