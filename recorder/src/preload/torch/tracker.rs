//! Exact recording: streams, request sizes, delayed frees and segments, from the caching allocator's
//! trace tracker.
//!
//! The tracker is attached by a virtual method whose place differs between versions. The pluggable
//! allocator overrides it and exports both its method and its table, which gives the place away.
//! Entries come under the device's lock, just before the report of the same block. So those of
//! blocks wait in `details` for the report, which has the block size and the totals.

use std::ffi::{CStr, c_int, c_void};
use std::sync::PoisonError;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Flags, Kind, Shape};

use super::details::{Entry, IS_ATTACHED, action, is_attached};
use super::trace_state::private_pool_id;
use super::{devices, switches};
use crate::sys;
use crate::sys::thread::Entered;

const SMALL_SEGMENT_BYTES: u64 = 2 << 20;

static HAS_POOL_IDS: AtomicBool = AtomicBool::new(false);

/// libstdc++'s `std::function`, here of a callable with no state.
#[repr(C)]
struct Function {
    state: [usize; 2],
    manage: extern "C" fn(*mut c_void, *const c_void, c_int) -> bool,
    invoke: extern "C" fn(*const c_void, *const Entry),
}

/// Call this once CUDA is set up. False if this PyTorch gives no way to attach.
pub fn attach(has_pool_ids: bool) -> bool {
    static WAS_TRIED: AtomicBool = AtomicBool::new(false);
    if !WAS_TRIED.swap(true, Relaxed) {
        HAS_POOL_IDS.store(has_pool_ids, Relaxed);
        IS_ATTACHED.store(attach_once().is_some(), Relaxed);
    }
    is_attached()
}

fn attach_once() -> Option<()> {
    const TABLE: &CStr = c"_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE";
    const ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
    /// An object's table pointer is past the offset to its top, and its type.
    const FIRST_METHOD: usize = 2;
    extern "C" fn manage(_: *mut c_void, _: *const c_void, _: c_int) -> bool {
        false
    }
    type Method = unsafe extern "C" fn(*const c_void, *mut Function);

    let find = |name| Some(sys::symbol_in(Some(c"libtorch_python.so"), name));
    let (_, table) = sys::symbol_at(find(TABLE)?)?;
    let allocator = find(ALLOCATOR).filter(|address| !address.is_null())?;
    // SAFETY: a virtual table is an array of pointers.
    let table =
        unsafe { std::slice::from_raw_parts(table.start as *const *const c_void, table.len() / 8) };
    let is_wanted = |&method: &*const c_void| {
        sys::symbol_at(method).is_some_and(|(name, _)| {
            name.contains("attachAllocatorTraceTrackerESt8function") && name.contains("TraceEntry")
        })
    };
    let place = table.get(FIRST_METHOD..)?.iter().position(is_wanted)?;
    // SAFETY: the symbol is a pointer to the allocator, which has the same base class as the
    // pluggable one. The caller has made sure that it is the native one, whose method does not
    // throw. A `std::function` is passed by address.
    unsafe {
        let allocator = allocator.cast::<*const *const Method>().read().as_ref()?;
        let mut tracker = Function { state: [0; 2], manage, invoke: track };
        allocator.add(place).read()(std::ptr::from_ref(allocator).cast(), &mut tracker);
    }
    Some(())
}

extern "C" fn track(_: *const c_void, whole: *const Entry) {
    // SAFETY: the allocator passes a `TraceEntry`, in which the pool's id follows the size.
    let (entry, pool_id) =
        unsafe { (*whole, if HAS_POOL_IDS.load(Relaxed) { *whole.add(1).cast() } else { [0; 2] }) };
    let Some(thread) = Entered::new() else { return };
    if !is_attached() || switches::is_muted() {
        return;
    }
    let device = devices::gpu(entry.device as u32);
    let state = devices::of(device);
    let mut details = state.details.lock().unwrap_or_else(PoisonError::into_inner);
    let (kind, bytes) = match entry.action {
        action::ALLOC | action::FREE_REQUESTED | action::OOM => {
            details.waiting = Some((entry, pool_id));
            return;
        }
        action::FREE_COMPLETED => match details.pending.remove(&entry.address) {
            Some(block_bytes) => (Kind::FreeCompleted, block_bytes),
            None => {
                let waiting = details.waiting.iter_mut().map(|waiting| &mut waiting.0);
                let same = waiting.filter(|waiting| waiting.address == entry.address);
                return same.for_each(|waiting| waiting.action = action::FREE_COMPLETED);
            }
        },
        action::SEGMENT_ALLOC | action::SEGMENT_MAP => (Kind::SegmentReserved, entry.size_bytes),
        action::SEGMENT_FREE | action::SEGMENT_UNMAP => (Kind::SegmentReleased, entry.size_bytes),
        _ => return,
    };
    // What is kept above must stay right between recordings too.
    let Some(session) = switches::session(&thread) else { return };
    let is_pages = matches!(entry.action, action::SEGMENT_MAP | action::SEGMENT_UNMAP);
    let is_small = kind != Kind::FreeCompleted && bytes == SMALL_SEGMENT_BYTES;
    let flags = Flags::NONE.with(Flags::EXPANDABLE, is_pages).with(Flags::SMALL, is_small);
    let event = RawEvent {
        shape: Shape { flags, ..Shape::new(state.declare(session, device), kind, bytes) },
        address: entry.address,
        stream: Some(entry.stream),
        private_pool: private_pool_id(session, pool_id),
        ..Default::default()
    };
    state.events.fetch_add(1, Relaxed);
    session.placed_event(&thread, event);
}
