//! `mmap` and the other ways to take address space. Each hook calls the real function, and records
//! what it did. glibc's own calls, for its heap, thread stacks and libraries, do not come this way.
//!
//! The functions have the contracts of their C namesakes, which is what each `unsafe` block here
//! relies on when it passes its arguments on.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};
use std::ops::Range;

use poolscope_schema::{Flags, PoolId, StackId};

use super::heap::allocator;
use crate::sys::thread::Entered;
use crate::sys::{self, Published, next_function};
use crate::writer::mappings::Mappings;
use crate::writer::{Session, current, pools};

type Pointer = *mut c_void;

/// The next definitions in the loader's order, such as a sanitizer's or libc's.
struct Real {
    mmap: unsafe extern "C" fn(Pointer, usize, c_int, c_int, c_int, i64) -> Pointer,
    munmap: unsafe extern "C" fn(Pointer, usize) -> c_int,
    mremap: unsafe extern "C" fn(Pointer, usize, usize, c_int, ...) -> Pointer,
    sbrk: unsafe extern "C" fn(isize) -> Pointer,
}

/// Empty until this library's constructor has run. Before that, the hooks go straight to the kernel:
/// an allocator that is setting itself up must not be called back by the loader.
static REAL: Published<Real> = Published::empty();

unsafe extern "C" {
    /// libc's other name for `sbrk`.
    fn __sbrk(increment: isize) -> Pointer;
}

pub fn resolve() {
    // SAFETY: the fields have the types that POSIX and Linux give these functions.
    let look_up = || unsafe {
        Some(Real {
            mmap: next_function(c"mmap")?,
            munmap: next_function(c"munmap")?,
            mremap: next_function(c"mremap")?,
            sbrk: next_function(c"sbrk")?,
        })
    };
    REAL.set(look_up().map(|real| &*Box::leak(Box::new(real))));
}

/// Who is changing the address space.
struct Caller {
    /// `None` inside another hook.
    thread: Option<Entered>,
    session: Option<&'static Session>,
    pool: PoolId,
}

impl Caller {
    /// `None` if this process is not being recorded.
    fn new() -> Option<Caller> {
        super::lookout::look();
        let thread = Entered::new();
        let may_open = thread.as_ref().filter(|_| REAL.get().is_some());
        let session = may_open.map_or_else(current::open_session, current::session);
        let is_allocator =
            thread.is_none() && allocator::resolved().is_none_or(|own| !own.is_glibc);
        let pool = if is_allocator { pools::HEAP_MAPPED } else { pools::MAPPED };
        (!current::is_off()).then_some(Caller { thread, session, pool })
    }

    fn stack(&self) -> Option<StackId> {
        let (thread, session) = self.thread.as_ref().zip(self.session)?;
        session.thread_id(thread);
        session.native_stack(thread)
    }

    fn mappings(&self) -> Option<Mappings<'static>> {
        Mappings::lock(self.session, self.thread.is_some())
    }
}

fn pages(start: Pointer, bytes: usize) -> Range<u64> {
    let (start, bytes) = (start.addr() as u64, bytes as u64);
    start
        ..start
            .saturating_add(bytes.checked_next_multiple_of(sys::page_bytes()).unwrap_or(u64::MAX))
}

/// Call this after the range has been obtained.
fn obtained(range: Range<u64>) {
    sys::preserving_errno(|| {
        let caller = Caller::new()?;
        let stack = caller.stack();
        caller.mappings()?.add(range, caller.pool, stack, Flags::NONE);
        Some(())
    });
}

/// Call this after a request has failed. An allocator's failure is its heap's to report.
#[cold]
fn refused(bytes: usize) {
    if std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
        sys::preserving_errno(|| {
            let caller = Caller::new().filter(|caller| caller.thread.is_some())?;
            let stack = caller.stack();
            caller.mappings()?.refuse(bytes as u64, caller.pool, stack);
            Some(())
        });
    }
}

/// Call this before the range is given up: afterwards another thread may obtain it, and record that.
fn releasing(range: Range<u64>) {
    sys::preserving_errno(|| {
        Caller::new()?.mappings()?.remove(range, Flags::NONE);
        Some(())
    });
}

/// For a call whose effect is known only afterwards. The table is held across it, so that no other
/// thread records the released addresses first.
fn exclusively<T: Copy>(
    call: impl FnOnce() -> T,
    record: impl FnOnce(T, &mut Mappings, PoolId, Option<StackId>),
) -> T {
    let caller = sys::preserving_errno(Caller::new);
    let held = sys::preserving_errno(|| {
        let caller = caller.as_ref()?;
        Some((caller.stack(), caller.mappings()?, caller.pool))
    });
    let result = call();
    if let Some((stack, mut mappings, pool)) = held {
        sys::preserving_errno(|| record(result, &mut mappings, pool, stack));
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap(
    address: Pointer,
    bytes: usize,
    access: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> Pointer {
    // SAFETY: see the module.
    let start = unsafe {
        match REAL.get() {
            Some(real) => (real.mmap)(address, bytes, access, flags, descriptor, offset),
            None => sys::map_directly(address, bytes, access, flags, descriptor, offset),
        }
    };
    if start != libc::MAP_FAILED {
        obtained(pages(start, bytes));
    } else if flags & libc::MAP_HUGETLB == 0 {
        // Programs ask for huge pages only to see whether there are any.
        refused(bytes);
    }
    start
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap64(
    address: Pointer,
    bytes: usize,
    access: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> Pointer {
    // SAFETY: on a 64-bit system the two are one function.
    unsafe { mmap(address, bytes, access, flags, descriptor, offset) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn munmap(address: Pointer, bytes: usize) -> c_int {
    /// No process has addresses beyond this, so the kernel refuses such a range.
    const HIGHEST_ADDRESS: u64 = 1 << 56;
    let range = pages(address, bytes);
    if range.start.is_multiple_of(sys::page_bytes()) && range.end <= HIGHEST_ADDRESS {
        releasing(range);
    }
    // SAFETY: see the module.
    unsafe {
        match REAL.get() {
            Some(real) => (real.munmap)(address, bytes),
            None => sys::unmap_directly(address, bytes),
        }
    }
}

/// In C, `wanted` is a variadic argument, which 64-bit Linux passes as it does a named one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mremap(
    old: Pointer,
    old_bytes: usize,
    bytes: usize,
    flags: c_int,
    wanted: Pointer,
) -> Pointer {
    // SAFETY: see the module.
    let call = || unsafe {
        match REAL.get() {
            Some(real) => (real.mremap)(old, old_bytes, bytes, flags, wanted),
            None => {
                libc::syscall(libc::SYS_mremap, old, old_bytes, bytes, i64::from(flags), wanted)
                    as Pointer
            }
        }
    };
    exclusively(call, |new, mappings, pool, stack| {
        if new != libc::MAP_FAILED {
            if flags & libc::MREMAP_DONTUNMAP == 0 {
                mappings.remove(pages(old, old_bytes), Flags::REALLOC);
            }
            mappings.add(pages(new, bytes), pool, stack, Flags::REALLOC);
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sbrk(increment: isize) -> Pointer {
    // SAFETY: see the module.
    let old =
        unsafe { REAL.get().map_or_else(|| __sbrk(increment), |real| (real.sbrk)(increment)) };
    if old.addr() != usize::MAX {
        moved_break(old.addr(), old.addr().wrapping_add_signed(increment));
    }
    old
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brk(wanted: Pointer) -> c_int {
    // SAFETY: see the module. Going through `sbrk` keeps libc's own copy of the break right.
    let moved = unsafe { sbrk(wanted.addr().wrapping_sub(__sbrk(0).addr()) as isize) };
    if moved.addr() == usize::MAX { -1 } else { 0 }
}

fn moved_break(old: usize, new: usize) {
    if old < new {
        obtained(old as u64..new as u64);
    } else if new < old {
        releasing(new as u64..old as u64);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmat(id: c_int, address: Pointer, flags: c_int) -> Pointer {
    // SAFETY: see the module. `shmctl` fills the zeroed `segment`.
    unsafe {
        let start =
            libc::syscall(libc::SYS_shmat, i64::from(id), address, i64::from(flags)) as Pointer;
        let mut segment: libc::shmid_ds = std::mem::zeroed();
        if start.addr() != usize::MAX
            && sys::may_call_kernel()
            && sys::preserving_errno(|| libc::shmctl(id, libc::IPC_STAT, &mut segment)) == 0
        {
            obtained(pages(start, segment.shm_segsz));
        }
        start
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmdt(start: Pointer) -> c_int {
    // SAFETY: see the module.
    let call = || unsafe { libc::syscall(libc::SYS_shmdt, start) as c_int };
    exclusively(call, |result, mappings, _, _| {
        if let Some(range) = mappings.starting_at(start.addr() as u64).filter(|_| result == 0) {
            mappings.remove(range, Flags::NONE);
        }
    })
}
