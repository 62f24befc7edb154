//! Walks the calling thread's stack. It needs no frame pointers, and takes no lock.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::memo::{Memo, Path, Tagged};
use super::modules::{self, Module};
#[cfg(target_arch = "x86_64")]
use super::reader::StackReader;
use crate::sys;
use crate::sys::thread::Entered;

const MAX_FRAMES: usize = 128;
const ADDRESS_BITS: u32 = 48;

/// Where a walk begins: in a function that is still running.
#[derive(Default)]
pub struct Start {
    address: usize,
    stack_pointer: usize,
    frame_pointer: usize,
    /// The walk ends when it comes to code in here.
    end: Range<usize>,
}

#[cfg(target_arch = "x86_64")]
impl Start {
    /// Stands for the first `rbp`, among the places of a stack's words.
    const REGISTER: usize = u16::MAX as usize;

    #[inline(always)]
    pub fn here(end: Range<usize>) -> Start {
        let (address, stack_pointer, frame_pointer): (usize, usize, usize);
        // SAFETY: this only copies registers.
        unsafe {
            std::arch::asm!(
                "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") address, out("rcx") stack_pointer, out("rdx") frame_pointer,
                options(nomem, preserves_flags),
            );
        }
        Start { address: address - 1, stack_pointer, frame_pointer, end }
    }

    #[inline(always)]
    fn key(&self) -> u64 {
        sys::mix((self.stack_pointer ^ (self.address ^ self.end.start).rotate_left(32)) as u64)
    }

    /// The hash of this stack's frames, if `memo` has it.
    #[inline(always)]
    pub fn recall(&self, thread: &Entered, memo: &Memo) -> Option<u64> {
        let stack = StackReader::new(thread, self.stack_pointer);
        let read = |index: usize| match index {
            Start::REGISTER => Some(self.frame_pointer),
            _ => stack.read(self.stack_pointer + 8 * index),
        };
        let is_loaded =
            |at: Tagged| modules::by_id(at.tag()).is_some_and(|module| module.is_at(at.value()));
        memo.recall(self.key(), read, is_loaded)
    }

    /// Walks this stack for `memo`. `None` if it cannot be kept.
    #[cold]
    pub fn remember(&self, thread: &Entered, memo: &Memo) -> Option<()> {
        let (mut frames, mut words, mut modules) = (Frames::new(), Vec::new(), Vec::new());
        let depends_on = |(at, value): (usize, usize)| {
            let index = at.checked_sub(self.stack_pointer).map(|offset| offset / 8);
            words.push(Tagged::new(
                index.map_or(Some(Start::REGISTER), |index| {
                    (index < Start::REGISTER).then_some(index)
                })?,
                value,
            )?);
            Some(())
        };
        let enters = |module: &Module, address| {
            let id = module.note.id as usize;
            if !module.is_permanent && !modules.iter().any(|other: &Tagged| other.tag() == id) {
                modules.push(Tagged::new(id, address)?);
            }
            Some(())
        };
        frames.walk(thread, self, depends_on, enters)?;
        frames.truncated = false;
        memo.remember(self.key(), &Path { words, modules }, frames.hash())
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl Start {
    pub fn here(_: Range<usize>) -> Start {
        Start::default()
    }

    pub fn recall(&self, _: &Entered, _: &Memo) -> Option<u64> {
        None
    }

    pub fn remember(&self, _: &Entered, _: &Memo) -> Option<()> {
        None
    }
}

pub struct Frames {
    /// Innermost first: an address inside a call instruction, with its module's id above it.
    places: [MaybeUninit<u64>; MAX_FRAMES],
    count: usize,
    pub truncated: bool,
}

impl Frames {
    #[inline(always)]
    pub fn new() -> Frames {
        Frames { places: [MaybeUninit::uninit(); MAX_FRAMES], count: 0, truncated: true }
    }

    #[inline(always)]
    fn places(&self) -> &[u64] {
        // SAFETY: `push` has written the first `count`.
        unsafe { std::slice::from_raw_parts(self.places.as_ptr().cast(), self.count) }
    }

    /// False once there is no more room.
    #[inline(always)]
    fn push(&mut self, module: usize, address: usize) -> bool {
        let Some(place) = self.places.get_mut(self.count).filter(|_| address >> ADDRESS_BITS == 0)
        else {
            return false;
        };
        place.write(address as u64 | (module as u64) << ADDRESS_BITS);
        self.count += 1;
        true
    }

    #[inline(always)]
    pub fn hash(&self) -> u64 {
        self.places().iter().fold(u64::from(self.truncated), |hash, place| sys::mix(hash ^ place))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static Module, usize)> {
        let split = |&place: &u64| {
            Some((
                modules::by_id((place >> ADDRESS_BITS) as usize)?,
                (place & ((1 << ADDRESS_BITS) - 1)) as usize,
            ))
        };
        self.places().iter().filter_map(split)
    }

    /// Follows cached rules, at a few nanoseconds a frame.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn capture(&mut self, thread: &Entered, start: &Start) {
        self.truncated = self.walk(thread, start, |_| Some(()), |_, _| Some(())).is_none();
    }

    /// `None` if it stopped before the outermost frame. It shows each word that it depends on, by
    /// its address (0 for the first `rbp`), and each module that it enters.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn walk(
        &mut self,
        thread: &Entered,
        start: &Start,
        mut depends_on: impl FnMut((usize, usize)) -> Option<()>,
        mut enters: impl FnMut(&Module, usize) -> Option<()>,
    ) -> Option<()> {
        use super::cfi::{self, Base};
        let Start { mut address, mut stack_pointer, .. } = *start;
        let (stack, mut frame_pointer) =
            (StackReader::new(thread, stack_pointer), (0, start.frame_pointer));
        let (mut checked, mut is_recorder) = (usize::MAX, false);
        loop {
            let mut rule = cfi::cached(address).unwrap_or_else(|| cfi::look_up(address));
            if rule.module() != checked {
                if !modules::by_id(rule.module()).is_some_and(|module| module.is_at(address)) {
                    rule = cfi::look_up(address);
                }
                let module = modules::by_id(rule.module())?;
                enters(module, address)?;
                (checked, is_recorder) = (rule.module(), module.is_recorder);
            }
            if !is_recorder && !self.push(checked, address) {
                return None;
            }
            let canonical = match rule.base() {
                Base::StackPointer => stack_pointer.wrapping_add_signed(rule.offset()),
                Base::FramePointer => {
                    depends_on(frame_pointer)?;
                    frame_pointer.1.wrapping_add_signed(rule.offset())
                }
                Base::End => return Some(()),
                Base::Unknown => return None,
            };
            if canonical <= stack_pointer {
                return None;
            }
            if rule.saved_frame_pointer() != 0 {
                let saved = canonical.wrapping_add_signed(rule.saved_frame_pointer());
                frame_pointer = (saved, stack.read(saved)?);
            }
            stack_pointer = canonical;
            let after_call = stack.read(canonical.wrapping_sub(8))?;
            depends_on((canonical - 8, after_call))?;
            if after_call <= 1 || start.end.contains(&after_call) {
                return Some(());
            }
            // A return address is past its call, and may belong to the next line or function.
            address = after_call - 1;
        }
    }

    /// Elsewhere the C++ runtime's unwinder does the work, at about a microsecond a frame.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn capture(&mut self, _: &Entered, _: &Start) {
        self.capture_with_runtime();
    }

    #[cfg(any(test, not(target_arch = "x86_64")))]
    #[inline(always)]
    fn capture_with_runtime(&mut self) {
        use std::ffi::{c_int, c_void};
        unsafe extern "C" {
            fn _Unwind_Backtrace(
                visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
                frames: *mut c_void,
            ) -> c_int;
            fn _Unwind_GetIP(context: *mut c_void) -> usize;
        }
        unsafe extern "C" fn visit(context: *mut c_void, frames: *mut c_void) -> c_int {
            // SAFETY: the unwinder passes its own context, and the pointer given to it below.
            let (after_call, frames) =
                unsafe { (_Unwind_GetIP(context), &mut *frames.cast::<Frames>()) };
            let address = after_call.wrapping_sub(1);
            let kept = |module: &Module| {
                module.is_recorder || frames.push(module.note.id as usize, address)
            };
            let goes_on = after_call == 0 || modules::at(address).is_some_and(kept);
            frames.truncated = !goes_on;
            frames.truncated.into()
        }
        // SAFETY: `visit` gets the type that it expects.
        sys::preserving_errno(|| unsafe {
            _Unwind_Backtrace(visit, std::ptr::from_mut(self).cast())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(never)]
    fn descend(depth: usize, check: &dyn Fn()) {
        // Some frames are realigned, which makes them use the frame pointer.
        #[repr(align(64))]
        struct Aligned([u8; 5000]);
        #[inline(never)]
        fn aligned(depth: usize, check: &dyn Fn()) {
            let local = std::hint::black_box(Aligned([0; 5000]));
            descend(depth, check);
            std::hint::black_box(&local.0);
        }
        match depth {
            0 => check(),
            _ if depth.is_multiple_of(3) => aligned(depth - 1, check),
            _ => descend(depth - 1, check),
        }
        std::hint::black_box(depth);
    }

    #[test]
    fn cached_rules_find_the_frames_that_the_runtime_finds() {
        modules::prepare();
        let memo = Memo::new().unwrap();
        for depth in [0, 1, 7, 30, 7] {
            descend(depth, &|| {
                let (mut fast, mut slow) = (Frames::new(), Frames::new());
                let (thread, start) = (Entered::new().unwrap(), Start::here(0..0));
                fast.capture(&thread, &start);
                if start.recall(&thread, &memo).is_none() {
                    start.remember(&thread, &memo).unwrap();
                }
                assert_eq!(start.recall(&thread, &memo), Some(fast.hash()));
                slow.capture_with_runtime();
                // Each starts inside itself; from this closure's caller on they must agree.
                assert!(!fast.truncated && fast.count > depth + 2);
                assert!(slow.places().ends_with(&fast.places()[1..]));
            });
        }
    }

    #[test]
    fn a_stack_past_the_limit_is_marked_as_truncated() {
        modules::prepare();
        descend(MAX_FRAMES, &|| {
            let mut frames = Frames::new();
            frames.capture(&Entered::new().unwrap(), &Start::here(0..0));
            assert_eq!((frames.count, frames.truncated), (MAX_FRAMES, true));
        });
    }
}
