//! Reads the calling thread's Python stack from the interpreter's own structures.
//!
//! It never takes the GIL. Only a thread itself changes its frames, and each frame keeps its code
//! alive, so what is read stands still. The exception is the interpreter's end, which frees the
//! frames of daemon threads under them: see [`Walk::begin`].

#![allow(unsafe_code)]

mod layout;
mod lines;
mod memory;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use poolscope_schema::note;

use crate::sys::{self, Published};
use layout::*;
use memory::Memory;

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
        // SAFETY: the type is a static object, and larger than this offset in every build.
        let code_bytes = unsafe { Memory::Stable.field(code_type, TYPE_OBJECT_BYTES)? };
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

/// The calling thread's Python stack, which is not empty. Drop it before the thread runs Python code
/// again: every read relies on the frames standing still.
pub struct Walk {
    interpreter: &'static Interpreter,
    memory: Memory,
    innermost: usize,
    /// The hash of its places, once they have been walked.
    hash: Cell<Option<u64>>,
    /// Another thread could read the frames while this one changes them.
    stays_on_thread: PhantomData<*const ()>,
}

/// One frame: a code object, and a place in it.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    code: usize,
    instruction: usize,
    frame: usize,
    walk: PhantomData<&'a Walk>,
}

impl Place<'_> {
    /// The address of the code object.
    pub fn code(self) -> usize {
        self.code
    }
}

impl Walk {
    /// The main thread ends the interpreter, and holds the GIL as it does. So frames are stable on the
    /// main thread, on a thread that holds the GIL, and on any thread while the end is watched for.
    #[inline]
    pub fn begin(is_main_thread: bool) -> Option<Walk> {
        let interpreter = INTERPRETER.get().filter(|found| (found.is_running)() != 0)?;
        let state = Some((interpreter.own_state)()).filter(|&state| state != 0)?;
        let mut walk = Walk {
            interpreter,
            memory: Memory::Stable,
            innermost: 0,
            hash: Cell::new(None),
            stays_on_thread: PhantomData,
        };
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
        // SAFETY: `Interpreter::with` has checked the layout, whose steps lead from this thread's
        // own state to its innermost frame. The choice of `memory` above keeps them alive.
        walk.innermost =
            steps.try_fold(state, |at, &offset| unsafe { walk.memory.field(at, offset) })?;
        let is_empty = walk.places().next().is_none();
        (!is_empty).then_some(walk)
    }

    /// The addresses of the native function that runs Python code.
    pub fn evaluator(&self) -> Range<usize> {
        self.interpreter.evaluator.clone()
    }

    /// Innermost first, and at most one more than a stack keeps.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = Place<'_>> {
        let mut frame = self.innermost;
        std::iter::from_fn(
            #[inline(always)]
            // SAFETY: `frame` is the innermost frame, or one that `step` has moved on to.
            move || unsafe { self.step(&mut frame) },
        )
        .take(MAX_FRAMES + 1)
    }

    /// The place of `frame`, or of the next that runs code. It moves `frame` to the one outside it.
    ///
    /// # Safety
    /// `frame` must be null, or a frame of this stack.
    #[inline(always)]
    unsafe fn step(&self, frame: &mut usize) -> Option<Place<'_>> {
        let (layout, memory) = (self.interpreter.layout, self.memory);
        // SAFETY: the caller's promise. A live frame keeps its code and the frame outside it alive.
        unsafe {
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
                return is_code.then_some(Place {
                    code,
                    instruction,
                    frame: this,
                    walk: PhantomData,
                });
            }
        }
        None
    }

    /// The address of the first argument in each call of `code`, innermost first.
    #[inline]
    pub fn first_arguments(&self, code: usize) -> impl Iterator<Item = usize> {
        let calls = self.places().filter(move |place| place.code == code);
        let offset = self.interpreter.layout.frame_locals;
        // SAFETY: the frame is live, and its variables are followed by room for its value stack.
        let first = move |place: Place| unsafe { self.memory.field(place.frame, offset) };
        // From 3.14 the reference has a tag in its low bits.
        calls.filter_map(first).map(|reference| reference & !7)
    }

    /// The places that a stack keeps, and whether there were more.
    pub fn kept(&self) -> (Vec<Place<'_>>, bool) {
        let mut places: Vec<Place> = self.places().collect();
        let is_cut = places.len() > MAX_FRAMES;
        places.truncate(MAX_FRAMES);
        (places, is_cut)
    }

    /// True if one of the frames runs `code`. The same pass works out the hash.
    #[inline(never)]
    pub fn runs(&self, code: usize) -> bool {
        let (mut hash, mut is_run) = (0, false);
        for place in self.places() {
            hash = sys::mix(hash ^ self.key(place));
            is_run |= place.code == code;
        }
        self.hash.set(Some(hash));
        is_run
    }

    #[inline]
    pub fn hash(&self, start: u64) -> u64 {
        if self.hash.get().is_none() {
            self.runs(0);
        }
        sys::mix(sys::mix(start) ^ self.hash.get().unwrap_or(0))
    }

    /// Tells places apart. An address alone would not: a freed code object's is used again.
    #[inline(always)]
    pub fn key(&self, Place { code, instruction, .. }: Place) -> u64 {
        let layout = self.interpreter.layout;
        // SAFETY: a place's code is alive while its walk is, and keeps its names and lines alive.
        unsafe {
            let field = |object, offset| self.memory.field(object, offset).unwrap_or(0);
            let (file, name) = (field(code, layout.code_file), field(code, layout.code_name));
            let first_line = self.memory.read::<u32>(code + layout.code_first_line).unwrap_or(0);
            let identity = code
                ^ field(code, layout.code_lines).rotate_left(21)
                ^ (file ^ field(file, TEXT_HASH)).rotate_left(42)
                ^ field(name, TEXT_HASH);
            sys::mix(identity as u64) ^ (instruction as u64) << 32 ^ u64::from(first_line)
        }
    }

    /// `None` for a frame that is the interpreter's or poolscope's own.
    pub fn describe(&self, place: Place) -> Option<note::Frame> {
        let layout = self.interpreter.layout;
        // SAFETY: as in `key`.
        unsafe {
            let text = |offset| self.text(self.memory.field(place.code, offset)?);
            let (function, file) = (text(layout.code_name)?, text(layout.code_file)?);
            let is_own = file.starts_with("<poolscope>") || file.contains("/_poolscope_agent/");
            let is_shown = !is_own && file != "__init__";
            is_shown.then(|| note::Frame { id: 0, function, file, line: self.line(place) })
        }
    }

    /// # Safety
    /// `object` must be null, or a string that is alive.
    unsafe fn text(&self, object: usize) -> Option<String> {
        // SAFETY: the caller's promise. Only as many characters are read as the string has.
        unsafe {
            let length = self.memory.field(object, OBJECT_LENGTH)?.min(MAX_TEXT_CHARACTERS);
            let state = self.memory.read::<u32>(object.wrapping_add(TEXT_STATE))?;
            let (width, is_compact, is_ascii) =
                (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
            let mut start =
                object.wrapping_add(self.interpreter.layout.text[usize::from(!is_ascii)]);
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
    }

    fn line(&self, Place { code, instruction, .. }: Place) -> Option<u32> {
        let (layout, memory) = (self.interpreter.layout, self.memory);
        // SAFETY: as in `key`. Only as many bytes are read as the table has.
        unsafe {
            let first_line = memory.read::<i32>(code + layout.code_first_line)?.into();
            let object = memory.field(code, layout.code_lines)?;
            let length = memory.field(object, OBJECT_LENGTH)?.min(MAX_LINE_TABLE_BYTES);
            let byte = |index| memory.read::<u8>(object.wrapping_add(BYTES_CONTENT + index));
            let table: Vec<u8> = (0..length).map(byte).collect::<Option<_>>()?;
            let find =
                if layout.counts_instructions() { lines::in_pairs } else { lines::in_locations };
            find(&table, first_line, instruction)
        }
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
