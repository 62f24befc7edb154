//! Reads the calling thread's Python stack from the interpreter's own structures.
//!
//! It never takes the GIL. Only a thread itself changes its frames, and each frame keeps its code
//! alive, so what is read stands still. The exception is the interpreter's end, which frees the
//! frames of daemon threads under them: see [`Walk::begin`].

#![allow(unsafe_code)]

mod layout;
mod lines;

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use poolscope_schema::note;

use crate::sys::{self, Published};
use layout::*;

const MAX_FRAMES: usize = 128;
const MAX_TEXT_CHARACTERS: usize = 512;
const MAX_LINE_TABLE_BYTES: usize = 16 << 20;

struct Interpreter {
    layout: &'static Layout,
    code_type: usize,
    evaluator: Range<usize>,
    own_state: extern "C" fn() -> usize,
    is_running: extern "C" fn() -> c_int,
    holds_lock: extern "C" fn() -> c_int,
}

static INTERPRETER: Published<Interpreter> = Published::empty();
/// The version of an interpreter that cannot be read.
static UNKNOWN: Published<String> = Published::empty();
/// The interpreter will call [`end_watch`] before it ends.
static IS_WATCHED: AtomicBool = AtomicBool::new(false);
/// The walks that rely on that.
static WATCHED_WALKS: AtomicUsize = AtomicUsize::new(0);

/// Looks for an interpreter in this process. Not for use inside a hook.
pub fn find() {
    if INTERPRETER.get().is_some() || UNKNOWN.get().is_some() {
        return;
    }
    // SAFETY: this is the function's type. It may be called at any time, and returns a C string.
    let version = unsafe {
        let Some(get) = sys::function::<extern "C" fn() -> *const c_char>(None, c"Py_GetVersion")
        else {
            return;
        };
        CStr::from_ptr(get()).to_string_lossy()
    };
    let version = version.split(' ').next().unwrap_or_default();
    match Layout::of(version).and_then(Interpreter::with) {
        Some(found) => INTERPRETER.set(Some(Box::leak(Box::new(found)))),
        None => UNKNOWN.set(Some(Box::leak(Box::new(version.to_owned())))),
    }
}

/// What a trace should say, if this process has an interpreter whose stacks cannot be read.
pub fn remark() -> Option<String> {
    Some(format!(
        "allocations carry no Python stacks: this Python ({}) is not a CPython from 3.10 to 3.15 \
         with a GIL, or is 3.11.0",
        UNKNOWN.get()?
    ))
}

/// Says that [`end_watch`] will be called before the interpreter ends.
pub fn begin_watch() {
    IS_WATCHED.store(true, SeqCst);
}

/// Waits for the walks under way. A forked child can inherit a count that never falls.
pub fn end_watch() {
    IS_WATCHED.store(false, SeqCst);
    let start = Instant::now();
    while WATCHED_WALKS.load(SeqCst) > 0 && start.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
}

impl Interpreter {
    fn with(layout: &'static Layout) -> Option<Interpreter> {
        let code_type = Some(sys::find_symbol(c"PyCode_Type").addr()).filter(|&at| at != 0)?;
        // Builds without a GIL, and those that trace references, have other headers on every object.
        let code_bytes = Memory::Stable.read::<usize>(code_type + TYPE_OBJECT_BYTES)?;
        // SAFETY: these are the functions' types. None needs the GIL, or a running interpreter.
        (code_bytes == layout.code_bytes).then_some(unsafe {
            Interpreter {
                layout,
                code_type,
                evaluator: sys::extent_of(c"_PyEval_EvalFrameDefault"),
                own_state: sys::function(None, c"PyGILState_GetThisThreadState")?,
                is_running: sys::function(None, c"Py_IsInitialized")?,
                holds_lock: sys::function(None, c"PyGILState_Check")?,
            }
        })
    }
}

/// How the interpreter's memory may be read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Memory {
    Stable,
    /// Stable while this walk is counted in [`WATCHED_WALKS`].
    Watched,
    /// It may be freed meanwhile, so the kernel does the reading, at a microsecond a time.
    Fleeting,
}

impl Memory {
    /// `T` is an integer.
    #[inline(always)]
    fn read<T: Copy>(self, address: usize) -> Option<T> {
        // A field of a null object.
        if address < 4096 {
            return None;
        }
        if self == Memory::Fleeting {
            return read_through_kernel(address);
        }
        // SAFETY: callers follow live objects by a layout that `Interpreter::with` has checked, and
        // `Walk::begin` has made sure that they stay.
        Some(unsafe { (address as *const T).read_unaligned() })
    }

    #[inline(always)]
    fn field(self, object: usize, offset: usize) -> Option<usize> {
        self.read(object.wrapping_add(offset))
    }
}

/// `T` is an integer.
#[cold]
#[inline(never)]
fn read_through_kernel<T: Copy>(address: usize) -> Option<T> {
    let (mut value, iov_len) = (MaybeUninit::<T>::uninit(), size_of::<T>());
    let to = libc::iovec { iov_base: value.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: address as *mut _, iov_len };
    // SAFETY: the kernel checks the address, and has filled `value` if it reports the full length.
    unsafe {
        let read = sys::unnoticed(|| libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0));
        (read == iov_len as isize).then(|| value.assume_init())
    }
}

/// The calling thread's Python stack, which is not empty.
pub struct Walk {
    interpreter: &'static Interpreter,
    memory: Memory,
    innermost: usize,
}

/// One frame: a code object, and a place in it.
#[derive(Clone, Copy)]
pub struct Place {
    pub code: usize,
    instruction: usize,
}

impl Walk {
    /// The thread that ends the interpreter is the main one, and holds the GIL. So a thread that is
    /// or does either has stable frames, and so has any while the end is watched for.
    #[inline]
    pub fn begin(is_main_thread: bool) -> Option<Walk> {
        let interpreter = INTERPRETER.get().filter(|found| (found.is_running)() != 0)?;
        let state = Some((interpreter.own_state)()).filter(|&state| state != 0)?;
        let mut walk = Walk { interpreter, memory: Memory::Stable, innermost: 0 };
        if !is_main_thread && (interpreter.holds_lock)() == 0 {
            // SeqCst: either `end_watch` sees this walk, or this walk sees that it has been called.
            WATCHED_WALKS.fetch_add(1, SeqCst);
            walk.memory = Memory::Watched;
            if !IS_WATCHED.load(SeqCst) {
                WATCHED_WALKS.fetch_sub(1, Relaxed);
                walk.memory = Memory::Fleeting;
            }
        }
        let mut steps = interpreter.layout.to_frame.iter();
        walk.innermost = steps.try_fold(state, |at, &offset| walk.memory.field(at, offset))?;
        let is_empty = walk.step(&mut { walk.innermost }).is_none();
        (!is_empty).then_some(walk)
    }

    /// The addresses of the native function that runs Python code.
    pub fn evaluator(&self) -> Range<usize> {
        self.interpreter.evaluator.clone()
    }

    /// Innermost first, and at most one more than a stack keeps.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = Place> {
        let mut frame = self.innermost;
        std::iter::from_fn(
            #[inline(always)]
            move || self.step(&mut frame),
        )
        .take(MAX_FRAMES + 1)
    }

    /// The place of `frame`, or of the next that runs code. It moves `frame` to the one outside it.
    #[inline(always)]
    fn step(&self, frame: &mut usize) -> Option<Place> {
        let (layout, memory) = (self.interpreter.layout, self.memory);
        for _ in 0..MAX_FRAMES {
            let this = std::mem::replace(frame, memory.field(*frame, layout.frame_previous)?);
            if let Some(owner) = layout.frame_owner
                && memory.read::<u8>(this.wrapping_add(owner))? >= 3
            {
                continue;
            }
            // From 3.14 the reference has a tag in its low bits.
            let code = memory.field(this, layout.frame_code)? & !7;
            let instruction = if layout.counts_instructions() {
                memory.read::<i32>(this.wrapping_add(layout.frame_instruction))?.max(0) as usize
            } else {
                let first = code.wrapping_add(layout.code_bytes);
                memory.field(this, layout.frame_instruction)?.saturating_sub(first) / 2
            };
            let is_code = memory.field(code, OBJECT_TYPE)? == self.interpreter.code_type;
            return is_code.then_some(Place { code, instruction });
        }
        None
    }

    /// The places that a stack keeps, and whether there were more.
    pub fn kept(&self) -> (Vec<Place>, bool) {
        let mut places: Vec<Place> = self.places().collect();
        let is_cut = places.len() > MAX_FRAMES;
        places.truncate(MAX_FRAMES);
        (places, is_cut)
    }

    #[inline(always)]
    pub fn hash(&self, start: u64) -> u64 {
        let mut hash = start;
        for place in self.places() {
            hash = sys::mix(hash ^ self.key(place));
        }
        hash
    }

    /// Tells places apart. An address alone would not: a freed code object's is used again.
    #[inline(always)]
    pub fn key(&self, Place { code, instruction }: Place) -> u64 {
        let layout = self.interpreter.layout;
        let field = |object, offset| self.memory.field(object, offset).unwrap_or(0);
        let (file, name) = (field(code, layout.code_file), field(code, layout.code_name));
        let first_line = self.memory.read::<u32>(code + layout.code_first_line).unwrap_or(0);
        let identity = code
            ^ field(code, layout.code_lines).rotate_left(21)
            ^ (file ^ field(file, TEXT_HASH)).rotate_left(42)
            ^ field(name, TEXT_HASH);
        sys::mix(identity as u64) ^ (instruction as u64) << 32 ^ u64::from(first_line)
    }

    /// `None` for a frame that is the interpreter's or poolscope's own.
    pub fn describe(&self, place: Place) -> Option<note::Frame> {
        let layout = self.interpreter.layout;
        let text = |offset| self.text(self.memory.field(place.code, offset)?);
        let (function, file) = (text(layout.code_name)?, text(layout.code_file)?);
        let is_own = file.starts_with("<poolscope>") || file.contains("/_poolscope_agent/");
        let is_shown = !is_own && file != "__init__";
        is_shown.then(|| note::Frame { id: 0, function, file, line: self.line(place) })
    }

    fn text(&self, object: usize) -> Option<String> {
        let length = self.memory.field(object, OBJECT_LENGTH)?.min(MAX_TEXT_CHARACTERS);
        let state = self.memory.read::<u32>(object.wrapping_add(TEXT_STATE))?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        let mut start = object.wrapping_add(self.interpreter.layout.text[usize::from(!is_ascii)]);
        if !is_compact {
            start = self.memory.field(object, self.interpreter.layout.text[1])?;
        }
        let character = |index: usize| {
            let value = match width {
                1 => self.memory.read::<u8>(start.wrapping_add(index))?.into(),
                2 => self.memory.read::<u16>(start.wrapping_add(2 * index))?.into(),
                _ => self.memory.read::<u32>(start.wrapping_add(4 * index))?,
            };
            Some(char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER))
        };
        (0..length).map(character).collect()
    }

    fn line(&self, Place { code, instruction }: Place) -> Option<u32> {
        let (layout, memory) = (self.interpreter.layout, self.memory);
        let first_line = memory.read::<i32>(code + layout.code_first_line)?.into();
        let object = memory.field(code, layout.code_lines)?;
        let length = memory.field(object, OBJECT_LENGTH)?.min(MAX_LINE_TABLE_BYTES);
        let byte = |index| memory.read::<u8>(object.wrapping_add(BYTES_CONTENT + index));
        let table: Vec<u8> = (0..length).map(byte).collect::<Option<_>>()?;
        let find = if layout.counts_instructions() { lines::in_pairs } else { lines::in_locations };
        find(&table, first_line, instruction)
    }
}

impl Drop for Walk {
    #[inline]
    fn drop(&mut self) {
        if self.memory == Memory::Watched {
            WATCHED_WALKS.fetch_sub(1, SeqCst);
        }
    }
}
