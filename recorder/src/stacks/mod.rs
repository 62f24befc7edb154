//! Call stacks: which allocations get one, and giving each distinct stack a number.
//!
//! A stack is written to the trace once. Its native frames are places in modules, whose names are
//! resolved offline; its Python frames have theirs at once.

#[cfg(target_arch = "x86_64")]
mod cfi;
mod memo;
mod modules;
pub mod python;
mod unwind;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use poolscope_schema::note::{Frame, FrameRef, Stack, StackMode};
use poolscope_schema::{Body, StackId};

use crate::Stacks;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping};
use memo::Memo;
use python::Walk;
use unwind::{Frames, Start};

/// The mean number of bytes allocated between sampled stacks.
const INTERVAL_BYTES: u64 = 64 << 10;
/// The table costs 8 bytes an entry, as they are used.
const ENTRY_BITS: u32 = 19;
const MAX_STACKS: u32 = 3 << (ENTRY_BITS - 2);
const MAX_PYTHON_FRAMES: u32 = 1 << (ENTRY_BITS - 3);
const ID_BITS: u32 = 20;

/// Writes a note, and says whether it was kept.
type Write<'a> = &'a dyn Fn(Body) -> bool;

/// The stacks of one trace.
pub struct StackTable {
    mode: Stacks,
    /// Open addressing. An entry is the top of a stack's or Python frame's hash, and its id plus one.
    entries: Option<Mapping>,
    /// Only where every allocation has a stack: sampled ones are too far apart to gain by it.
    memo: Option<Memo>,
    count: AtomicU32,
    python_count: AtomicU32,
    /// The id of [`StackTable::caller`] plus one, and its frames.
    caller: AtomicU32,
    caller_frames: Mutex<Vec<FrameRef>>,
    /// Which modules the trace has been told of.
    announced: Box<[AtomicBool]>,
}

impl StackTable {
    pub fn new(mode: Stacks) -> StackTable {
        let entries =
            (mode != Stacks::Off).then(|| Mapping::private(1 << ENTRY_BITS).ok()).flatten();
        if entries.is_some() {
            modules::prepare();
        }
        StackTable {
            mode: if entries.is_some() { mode } else { Stacks::Off },
            entries,
            memo: (mode == Stacks::All).then(Memo::new).flatten(),
            count: AtomicU32::new(0),
            python_count: AtomicU32::new(0),
            caller: AtomicU32::new(0),
            caller_frames: Mutex::default(),
            announced: (0..modules::MAX_MODULES).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    pub fn mode(&self) -> StackMode {
        match self.mode {
            Stacks::Off => StackMode::Off,
            Stacks::Sampled => StackMode::Sampled { interval_bytes: INTERVAL_BYTES },
            Stacks::All => StackMode::All,
        }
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
                thread.random.set(thread.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
                (exponential(sys::mix(sys::mix(thread.random.get()))) * INTERVAL_BYTES as f64)
                    as i64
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
        let id = self.number(walk.map_or(native, |walk| walk.hash(native)), || {
            is_new.set(true);
            self.introduce(Some((thread, &start)), walk, false, write)
        });
        // Many stacks are seen only once, and would fill the memo.
        if recalled.is_none()
            && is_whole
            && !is_new.get()
            && let Some(memo) = self.memo.as_ref().filter(|memo| !memo.is_full())
        {
            sys::unnoticed(|| start.remember(thread, memo));
        }
        id.map(StackId)
    }

    /// A Python stack alone. If it `is_called`, the caller's frames are outside its own.
    pub fn capture_python(&self, walk: &Walk, is_called: bool, write: Write) -> Option<StackId> {
        self.entries.as_ref()?;
        let outer = if is_called { self.caller.load(Relaxed) } else { 0 };
        let introduce = || self.introduce(None, Some(walk), is_called, write);
        self.number(walk.hash(u64::from(outer) << 1), introduce).map(StackId)
    }

    /// The stack on whose behalf other threads are working.
    pub fn caller(&self) -> Option<StackId> {
        self.caller.load(Acquire).checked_sub(1).map(StackId)
    }

    pub fn set_caller(&self, walk: Option<&Walk>, write: Write) {
        let stack = walk.and_then(|walk| self.capture_python(walk, false, write));
        if let Some(walk) = walk.filter(|_| stack.is_some()) {
            *self.caller_frames() = self.python_frames(walk, write).0;
        }
        self.caller.store(stack.map_or(0, |stack| stack.0 + 1), Release);
    }

    fn caller_frames(&self) -> MutexGuard<'_, Vec<FrameRef>> {
        self.caller_frames.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The id of what has this hash. `introduce` gives one if it has none.
    #[inline(always)]
    fn number(&self, hash: u64, introduce: impl Fn() -> Option<u32>) -> Option<u32> {
        let entries = self.entries.as_ref()?.words();
        let (mut index, mut own) = (hash as usize, None);
        loop {
            let entry = &entries[index % (1 << ENTRY_BITS)];
            // Acquire pairs with the exchange: the stack's note is ahead of the event that uses it.
            match entry.load(Acquire) {
                0 => {
                    let id = if let Some(id) = own { id } else { *own.insert(introduce()?) };
                    let filled = hash >> ID_BITS << ID_BITS | u64::from(id + 1);
                    if entry.compare_exchange(0, filled, Release, Relaxed).is_ok() {
                        return Some(id);
                    }
                }
                found if found >> ID_BITS == hash >> ID_BITS => {
                    return Some((found as u32 & ((1 << ID_BITS) - 1)) - 1);
                }
                _ => index = index.wrapping_add(1),
            }
        }
    }

    #[cold]
    fn introduce(
        &self,
        native: Option<(&Entered, &Start)>,
        walk: Option<&Walk>,
        is_called: bool,
        write: Write,
    ) -> Option<u32> {
        announce(&self.count, MAX_STACKS, "stacks", write, |id| {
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
            Body::Stack(Stack { id: StackId(id), frames: places, truncated })
        })
    }

    /// The walk's frames, and whether outer ones are missing.
    fn python_frames(&self, walk: &Walk, write: Write) -> (Vec<FrameRef>, bool) {
        let (places, is_cut) = walk.kept();
        let ids = places.into_iter().filter_map(|place| self.python_frame(walk, place, write));
        (ids.map(FrameRef::Source).collect(), is_cut)
    }

    fn python_frame(&self, walk: &Walk, place: python::Place, write: Write) -> Option<u32> {
        // Mixed twice, it differs from the hash of a stack of this one frame.
        self.number(sys::mix(sys::mix(walk.key(place))), || {
            let frame = walk.describe(place)?;
            let note = |id| Body::Frame(Frame { id, ..frame });
            announce(&self.python_count, MAX_PYTHON_FRAMES, "Python lines", write, note)
        })
    }
}

/// The hash of a stack's native frames, and whether none is missing.
#[inline(never)]
fn hash_of(thread: &Entered, start: &Start) -> (u64, bool) {
    let mut frames = Frames::new();
    frames.capture(thread, start);
    (frames.hash(), !frames.truncated)
}

/// Takes the next id from `count`, and writes the note that gives it its meaning.
fn announce(
    count: &AtomicU32,
    most: u32,
    what: &str,
    write: Write,
    note: impl FnOnce(u32) -> Body,
) -> Option<u32> {
    let id =
        count.fetch_update(Relaxed, Relaxed, |count| (count <= most).then_some(count + 1)).ok()?;
    sys::unnoticed(|| {
        if id == most {
            write(Body::Remark {
                text: format!("after {most} distinct {what}, new ones are left out"),
            });
            return None;
        }
        let kept = write(note(id));
        if !kept {
            // Otherwise a long gap would use up every number.
            let _ = count.compare_exchange(id + 1, id, Relaxed, Relaxed);
        }
        kept.then_some(id)
    })
}

/// Maps uniform bits to an exponential distribution with mean 1. `f64::ln` would load libm into
/// every recorded process.
fn exponential(bits: u64) -> f64 {
    let bits = bits | 1;
    let mantissa = (bits << bits.leading_zeros()) as f64 / (1u64 << 63) as f64;
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series =
        [9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * ratio * ratio + 1.0 / odd);
    f64::from(bits.leading_zeros() + 1) * std::f64::consts::LN_2 - 2.0 * ratio * series
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_follow_the_logarithm() {
        for bits in (1..10_000u64).map(|n| crate::sys::mix(n) >> (n % 40)) {
            let exact = -((bits | 1) as f64 / 2f64.powi(64)).ln();
            assert!((super::exponential(bits) - exact).abs() < 1e-5, "{bits}");
        }
    }
}
