//! Call stacks: which allocations get one, and giving each distinct stack a number.
//!
//! A stack is written to the trace when it is first seen. Its native frames are places in modules, whose names are
//! resolved offline; its Python frames have theirs at once.

#[cfg(target_arch = "x86_64")]
mod cfi;
mod memo;
mod modules;
mod numbering;
pub mod python;
mod reader;
mod unwind;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use poolscope_schema::fact::STACK_INTERVAL_BYTES;
use poolscope_schema::note::{Frame, FrameRef, Stack, StackMode};
use poolscope_schema::{Body, StackId};

use crate::options::Stacks;
use crate::sys;
use crate::sys::thread::Entered;
use memo::Memo;
pub use modules::find_relative_paths;
use numbering::Numbering;
use python::Walk;
use unwind::{Frames, Start};

/// The tables remember 2 to this power of stacks, and of lines of Python.
const STACK_BITS: u32 = 19;
const LINE_BITS: u32 = 17;

/// Writes a note, and says whether it was kept.
type Write<'a> = &'a dyn Fn(Body) -> bool;

/// The stacks of one trace.
pub struct StackTable {
    mode: Stacks,
    /// `None` if stacks are off.
    numbers: Option<Numbers>,
    /// Only where every allocation has a stack: sampled ones are too far apart to gain by it.
    memo: Option<Memo>,
    /// The id of [`StackTable::caller`] plus one, and its frames.
    caller: AtomicU32,
    caller_frames: Mutex<Vec<FrameRef>>,
    /// Which modules the trace has been told of.
    announced: Box<[AtomicBool]>,
}

struct Numbers {
    stacks: Numbering,
    lines: Numbering,
}

impl StackTable {
    pub fn new(mode: Stacks) -> StackTable {
        let make = || {
            Some(Numbers { stacks: Numbering::new(STACK_BITS)?, lines: Numbering::new(LINE_BITS)? })
        };
        let numbers = (mode != Stacks::Off).then(make).flatten();
        if numbers.is_some() {
            modules::prepare();
            #[cfg(target_arch = "x86_64")]
            cfi::prepare();
            reader::prepare();
        }
        StackTable {
            mode: if numbers.is_some() { mode } else { Stacks::Off },
            numbers,
            memo: (mode == Stacks::All).then(Memo::new).flatten(),
            caller: AtomicU32::new(0),
            caller_frames: Mutex::default(),
            announced: (0..modules::MAX_MODULES).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    pub fn mode(&self) -> StackMode {
        match self.mode {
            Stacks::Off => StackMode::Off,
            Stacks::Sampled => StackMode::Sampled { interval_bytes: STACK_INTERVAL_BYTES },
            Stacks::All => StackMode::All,
        }
    }

    /// Gives back the memory of a table whose trace has ended.
    pub fn release(&self) {
        self.numbers.iter().flat_map(|own| [&own.stacks, &own.lines]).for_each(Numbering::clear);
    }

    pub fn is_on(&self) -> bool {
        self.mode != Stacks::Off
    }

    /// Starts a thread's countdown.
    #[cold]
    pub fn seed(&self, thread: &Entered) {
        thread.random.set(sys::random());
        self.rewind(thread);
    }

    /// Counts a block down to the next stack. Gaps are drawn from an exponential distribution, so
    /// each byte is equally likely to be chosen, whatever the pattern of sizes.
    #[inline(always)]
    pub fn is_due(&self, thread: &Entered, block_bytes: u64) -> bool {
        let left = thread.bytes_until_stack.get().saturating_sub_unsigned(block_bytes);
        thread.bytes_until_stack.set(left);
        left < 0 && {
            self.rewind(thread);
            self.is_on()
        }
    }

    fn rewind(&self, thread: &Entered) {
        thread.bytes_until_stack.set(match self.mode {
            Stacks::Off => i64::MAX,
            Stacks::All => -1,
            Stacks::Sampled => {
                (sys::exponential(&thread.random) * STACK_INTERVAL_BYTES as f64) as i64
            }
        });
    }

    /// The calling thread's native stack, down to the interpreter if there is a `walk`, and then that.
    /// A new one is first handed to `write`.
    #[inline(always)]
    pub fn capture(&self, thread: &Entered, walk: Option<&Walk>, write: Write) -> Option<StackId> {
        let start = Start::here(walk.map_or(0..0, Walk::evaluator));
        let recalled = self.memo.as_ref().and_then(|memo| start.recall(thread, memo));
        let (native, is_whole) =
            recalled.map_or_else(|| hash_of(thread, &start), |hash| (hash, true));
        let is_new = Cell::new(false);
        let hash = walk.map_or(native, |walk| walk.hash(native));
        let id = self.numbers.as_ref()?.stacks.number(hash, |id| {
            is_new.set(true);
            self.announce(id, Some((thread, &start)), walk, false, write)
        });
        // Many stacks are seen only once, and would fill the memo.
        if recalled.is_none()
            && is_whole
            && !is_new.get()
            && let Some(memo) = self.memo.as_ref().filter(|memo| !memo.is_full())
        {
            sys::preserving_errno(|| start.remember(thread, memo));
        }
        id.map(StackId)
    }

    /// A Python stack alone. If it `is_called`, the caller's frames are outside its own. The same
    /// frames with another `variant` are another stack.
    pub fn capture_python(
        &self,
        walk: &Walk,
        is_called: bool,
        variant: u64,
        write: Write,
    ) -> Option<StackId> {
        let outer = if is_called { self.caller.load(Relaxed) } else { 0 };
        let announce = |id| self.announce(id, None, Some(walk), is_called, write);
        self.numbers
            .as_ref()?
            .stacks
            .number(walk.hash(u64::from(outer) << 1 ^ variant), announce)
            .map(StackId)
    }

    /// The stack on whose behalf other threads are working.
    pub fn caller(&self) -> Option<StackId> {
        self.caller.load(Acquire).checked_sub(1).map(StackId)
    }

    pub fn set_caller(&self, walk: Option<&Walk>, write: Write) {
        let stack = walk.and_then(|walk| self.capture_python(walk, false, 0, write));
        if let Some(walk) = walk.filter(|_| stack.is_some()) {
            *self.caller_frames() = self.python_frames(walk, write).0;
        }
        self.caller.store(stack.map_or(0, |stack| stack.0 + 1), Release);
    }

    fn caller_frames(&self) -> MutexGuard<'_, Vec<FrameRef>> {
        self.caller_frames.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the stack that is to have `id`, after the modules and lines that it names.
    #[cold]
    fn announce(
        &self,
        id: u32,
        native: Option<(&Entered, &Start)>,
        walk: Option<&Walk>,
        is_called: bool,
        write: Write,
    ) -> bool {
        let mut frames = Frames::new();
        native.into_iter().for_each(|(thread, start)| frames.capture(thread, start));
        let (mut places, mut truncated) = (Vec::new(), frames.truncated);
        for (module, address) in frames.iter() {
            let announced = &self.announced[module.note.id as usize];
            if !announced.load(Acquire) && write(Body::Module(module.note.clone())) {
                announced.store(true, Release);
            }
            let offset = address.wrapping_sub(module.bias) as u64;
            places.push(FrameRef::Code { module: module.note.id, offset });
        }
        if let Some((frames, is_cut)) = walk.map(|walk| self.python_frames(walk, write)) {
            places.extend(frames);
            truncated = is_cut;
        }
        if is_called {
            places.extend(self.caller_frames().iter());
        }
        write(Body::Stack(Stack { id: StackId(id), frames: places, truncated }))
    }

    /// The walk's frames, and whether outer ones are missing.
    fn python_frames(&self, walk: &Walk, write: Write) -> (Vec<FrameRef>, bool) {
        let (places, is_cut) = walk.kept();
        let ids = places.into_iter().filter_map(|place| self.python_frame(walk, place, write));
        (ids.map(FrameRef::Source).collect(), is_cut)
    }

    fn python_frame(&self, walk: &Walk, place: python::Place, write: Write) -> Option<u32> {
        let announce = |id| {
            walk.describe(place).is_some_and(|frame| write(Body::Frame(Frame { id, ..frame })))
        };
        self.numbers.as_ref()?.lines.number(sys::mix(sys::mix(walk.key(place))), announce)
    }
}

/// The hash of a stack's native frames, and whether none is missing.
#[inline(never)]
fn hash_of(thread: &Entered, start: &Start) -> (u64, bool) {
    let mut frames = Frames::new();
    frames.capture(thread, start);
    (frames.hash(), !frames.truncated)
}
