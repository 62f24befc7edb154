//! The versioned C interface, `poolscope_v1`. Its first five fields are in `include/poolscope.h`.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;

use poolscope_schema::fact::ExitError;
use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Body, Fact, Flags, Kind, PoolId, Shape};

use super::event::Event;
use crate::options::Pools;
use crate::sys::thread::Entered;
use crate::sys::{self, Published};
use crate::writer::heap::{Block, Heap};
use crate::writer::light::{self, Light};
use crate::writer::{current, identity, pools, spans};

/// Longer names and messages are cut.
const MAX_TEXT_BYTES: usize = 2048;

#[repr(C)]
pub struct Table {
    size: usize,
    pub is_recording: extern "C" fn() -> c_int,
    pub pool: extern "C" fn(name: Text, flags: u32) -> u32,
    pub event: extern "C" fn(pool: u32, event: Option<&Event>),
    pub note: extern "C" fn(kind: u32, first: Text, second: Text, number: u64) -> u64,
    /// The block that this thread last had from the malloc hooks.
    pub last_block: extern "C" fn() -> usize,
    /// An allocation (address 0 if it failed) or a free of Rust's global allocator.
    pub heap_event: extern "C" fn(pool: u8, is_free: bool, address: u64, bytes: u64),
    /// Records a `realloc` around `call`, which returns the new address or 0.
    pub heap_realloc: unsafe extern "C" fn(
        pool: u8,
        old: Block,
        new_bytes: u64,
        call: Call,
        context: *mut c_void,
    ) -> u64,
}

pub type Call = unsafe extern "C" fn(context: *mut c_void) -> u64;

/// The numbers of the notes, as the header has them.
pub mod note_kind {
    pub const MARK: u32 = 0;
    pub const PHASE: u32 = 1;
    pub const THREAD_PHASE: u32 = 2;
    pub const STEP: u32 = 3;
    pub const END: u32 = 4;
    pub const LABEL: u32 = 5;
    pub const ERROR: u32 = 6;
    /// Only the Python agent writes this. Its number is a span's id, and below that an exit code.
    pub const EXIT_ERROR: u32 = 7;
}

#[cfg_attr(feature = "preload", unsafe(export_name = "poolscope_v1"))]
pub static OWN: Table = Table {
    size: size_of::<Table>(),
    is_recording,
    pool,
    event,
    note,
    last_block,
    heap_event,
    heap_realloc,
};

static FIRST: Published<Table> = Published::empty();

/// The table of the first recorder in this process.
#[inline]
pub fn get() -> &'static Table {
    FIRST.get().unwrap_or_else(find)
}

#[cold]
fn find() -> &'static Table {
    // Every call of the API comes through here before it can open a trace.
    #[cfg(feature = "sealer")]
    current::START_SEALER_THREAD.set(Some(&(crate::sealer::start_thread as current::StartSealer)));
    let found = sys::preserving_errno(|| sys::find_symbol(c"poolscope_v1")).cast::<Table>();
    // SAFETY: the symbol's name promises this layout, as far as the size in its first field.
    let found = unsafe {
        (!found.is_null() && *found.cast::<usize>() >= size_of::<Table>()).then(|| &*found)
    };
    FIRST.publish(found.unwrap_or(&OWN))
}

/// True if this copy of the recorder is the one that writes.
pub fn is_own() -> bool {
    std::ptr::eq(get(), &OWN)
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Text<'a> {
    start: *const u8,
    length: usize,
    borrows: PhantomData<&'a str>,
}

impl<'a> Text<'a> {
    pub fn new(text: &'a str) -> Text<'a> {
        Text { start: text.as_ptr(), length: text.len(), borrows: PhantomData }
    }

    fn read(self) -> Cow<'a, str> {
        if self.start.is_null() {
            return Cow::Borrowed("");
        }
        // SAFETY: `new` and the C header both point at `length` bytes that outlive the call.
        String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(self.start, self.length) })
    }

    pub fn clipped(self) -> String {
        identity::clipped(&self.read(), MAX_TEXT_BYTES).to_owned()
    }
}

extern "C" fn is_recording() -> c_int {
    Entered::new().is_some_and(|thread| current::session(&thread).is_some()).into()
}

extern "C" fn pool(name: Text, flags: u32) -> u32 {
    const OWN_TOTALS: u32 = 1;
    /// The pool had events before its owner found this table.
    const HAS_HISTORY: u32 = 2;
    let _thread = Entered::new();
    let pool = sys::preserving_errno(|| pools::named(&name.read(), flags & OWN_TOTALS != 0));
    if flags & HAS_HISTORY != 0 {
        pools::note_history(pool);
    }
    pool.0.into()
}

extern "C" fn event(pool: u32, event: Option<&Event>) {
    let (Ok(pool), Some(event)) = (u8::try_from(pool).map(PoolId), event) else { return };
    let (Some(&kind), Some(thread)) = (Kind::ALL.get(event.kind as usize), Entered::new()) else {
        return;
    };
    let Some(session) = current::session(&thread).filter(|session| session.pools != Pools::None)
    else {
        return pools::note_history(pool);
    };
    let known = |value: u64| (value != Event::UNKNOWN).then_some(value);
    let size_bytes = if matches!(kind, Kind::Allocate | Kind::Failed) {
        event.size_bytes
    } else {
        event.block_bytes
    };
    let flags = Flags(event.flags as u8 & !Flags::UNCOUNTED.0);
    session.event(
        &thread,
        RawEvent {
            shape: Shape { pool, kind, flags, size_bytes, block_bytes: event.block_bytes },
            address: event.address,
            stream: known(event.stream),
            allocated_bytes: known(event.allocated_bytes),
            reserved_bytes: known(event.reserved_bytes),
            device_free_bytes: known(event.device_free_bytes),
            ..Default::default()
        },
    );
}

/// Returns the id of the span that it opened, or 0.
extern "C" fn note(kind: u32, first: Text, second: Text, number: u64) -> u64 {
    let Some(thread) = Entered::new() else { return 0 };
    let Some(session) = current::session(&thread) else { return 0 };
    sys::preserving_errno(|| {
        let body = match kind {
            note_kind::MARK => Body::Mark { name: first.clipped() },
            note_kind::PHASE | note_kind::THREAD_PHASE => {
                let thread_only = kind == note_kind::THREAD_PHASE;
                return session.begin_span(&thread, &first.clipped(), None, thread_only);
            }
            note_kind::STEP => return session.begin_span(&thread, "step", Some(number), false),
            note_kind::END if number != 0 => {
                session.end_span(&thread, number);
                return 0;
            }
            note_kind::LABEL => Body::Label { key: first.clipped(), value: second.clipped() },
            note_kind::ERROR => Body::Error {
                type_name: first.clipped(),
                message: second.clipped(),
                span: (number != 0).then(|| spans::id_of(number)),
            },
            note_kind::EXIT_ERROR => {
                let (type_name, message) = (first.clipped(), second.clipped());
                let span = Some(number >> 8).filter(|&span| span != 0);
                let error = ExitError { code: number as u8, type_name, message, span };
                session.fact(Some(&thread), Fact::ExitError(error));
                return 0;
            }
            _ => return 0,
        };
        session.note(Some(&thread), body);
        0
    })
}

extern "C" fn last_block() -> usize {
    Entered::new().map_or(0, |thread| thread.last_block.take())
}

extern "C" fn heap_event(pool: u8, is_free: bool, address: u64, bytes: u64) {
    let Some(thread) = Entered::new() else { return };
    if light::is_on() {
        let is_passed_over = match is_free {
            true => !light::may_hold(address),
            false => address != 0 && light::passes_over(&thread, bytes),
        };
        if is_passed_over {
            return;
        }
    }
    recorded_heap_event(&thread, PoolId(pool), is_free, Block { address, bytes });
}

#[inline(never)]
fn recorded_heap_event(thread: &Entered, pool: PoolId, is_free: bool, block: Block) {
    let Block { address, bytes } = block;
    let Some(heap) = Heap::new(thread, pool) else {
        let Some(heap) = Light::new(thread, pool) else { return };
        return match address {
            _ if is_free => _ = heap.freeing(address, Flags::NONE),
            0 => heap.failed(bytes),
            _ => _ = heap.allocated(address, bytes, Flags::NONE, || bytes),
        };
    };
    heap.session.tick();
    match address {
        _ if is_free => heap.freeing(Block { address, bytes }),
        0 => heap.failed(bytes),
        _ => heap.allocated(Block { address, bytes }, bytes, Flags::NONE),
    }
}

/// # Safety
/// `call` must be safe to call once with `context`.
unsafe extern "C" fn heap_realloc(
    pool: u8,
    old: Block,
    new_bytes: u64,
    call: Call,
    context: *mut c_void,
) -> u64 {
    let moving = Entered::new().and_then(|thread| {
        let heap = Heap::new(&thread, PoolId(pool))?;
        heap.session.tick();
        Some(heap.moving(old))
    });
    let is_light = moving.is_none() && light::is_on();
    let sample = Entered::new()
        .filter(|_| is_light && light::may_hold(old.address))
        .and_then(|thread| Light::new(&thread, PoolId(pool))?.freeing(old.address, Flags::REALLOC));
    // The call runs outside the recorder, so that pools beneath this allocator are still recorded.
    // SAFETY: the caller's promise.
    let address = unsafe { call(context) };
    if let Some((moving, thread)) = moving.zip(Entered::new()) {
        match (moving.finish(&thread, address != 0), address) {
            (heap, 0) => heap.failed(new_bytes),
            (heap, _) => {
                heap.allocated(Block { address, bytes: new_bytes }, new_bytes, Flags::REALLOC)
            }
        }
    } else if let Some(thread) = Entered::new().filter(|_| is_light)
        && (address == 0 || !light::passes_over(&thread, new_bytes))
        && let Some(heap) = Light::new(&thread, PoolId(pool))
    {
        if address == 0 {
            sample.into_iter().for_each(|sample| heap.add(old.address, sample, Flags::REALLOC));
            heap.failed(new_bytes);
        } else {
            heap.allocated(address, new_bytes, Flags::REALLOC, || new_bytes);
        }
    }
    address
}
