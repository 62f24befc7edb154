//! How to get from a frame to its caller on x86-64, from the `.eh_frame` tables that every module
//! has for exceptions. Reading them is slow, so each answer is cached by address.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};

use super::modules::{self, Module};
use crate::sys;

/// Where a frame's canonical address is. The return address is in the word below it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    /// The tables say nothing, or something that a [`Rule`] cannot express.
    Unknown,
    StackPointer,
    FramePointer,
    /// This is the outermost frame.
    End,
}

/// | Bits | 0-1 | 2-15 | 16-31 | 32-63 |
/// | --- | --- | --- | --- | --- |
/// | | base | module | where `rbp` was saved, or 0 | offset from the base |
#[derive(Clone, Copy)]
pub struct Rule(u64);

impl Rule {
    fn new(module: &Module, (base, offset, saved): (Base, i32, i16)) -> Rule {
        Rule(
            base as u64
                | u64::from(module.note.id) << 2
                | u64::from(saved as u16) << 16
                | u64::from(offset as u32) << 32,
        )
    }

    #[inline(always)]
    pub fn base(self) -> Base {
        [Base::Unknown, Base::StackPointer, Base::FramePointer, Base::End][self.0 as usize & 3]
    }

    #[inline(always)]
    pub fn module(self) -> usize {
        usize::from(self.0 as u16 >> 2)
    }

    #[inline(always)]
    pub fn offset(self) -> isize {
        (self.0 as i64 >> 32) as isize
    }

    /// From the canonical address; 0 if the frame leaves `rbp` alone.
    #[inline(always)]
    pub fn saved_frame_pointer(self) -> isize {
        isize::from((self.0 >> 16) as i16)
    }
}

/// The rule of a frame that begins with `push rbp; mov rbp, rsp`.
const BY_FRAME_POINTER: (Base, i32, i16) = (Base::FramePointer, 16, -16);
/// Parts of the options by which Node and Java are told to keep frame pointers, or to name their code.
const PROFILING_OPTIONS: [&str; 4] =
    ["--perf-basic-prof", "--perf_basic_prof", "+PreserveFramePointer", "+DumpPerfMapAtExit"];
const OPTION_VARIABLES: [&str; 3] = ["NODE_OPTIONS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"];

/// Code without tables is walked by its frame pointers. In other programs that would be a guess, so
/// their stacks end there.
static TRUSTS_FRAME_POINTERS: AtomicBool = AtomicBool::new(false);

/// Call this before the first walk. Later calls, as in a forked child, do not read the environment.
pub fn prepare() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if IS_PREPARED.swap(true, Relaxed) {
        return;
    }
    // The first malloc may come before the standard library has been told the arguments.
    // `fs::read` would also call `statx`, which `attach` has not checked a seccomp filter for.
    let mut line = Vec::new();
    let _ =
        File::open("/proc/self/cmdline").and_then(|own| own.take(u64::MAX).read_to_end(&mut line));
    let line = OsString::from_vec(line);
    let mut texts = OPTION_VARIABLES.into_iter().filter_map(std::env::var_os).chain([line]);
    let asks = texts
        .any(|text| PROFILING_OPTIONS.iter().any(|option| text.to_string_lossy().contains(option)));
    TRUSTS_FRAME_POINTERS.store(asks, Relaxed);
}

const CACHE_BITS: u32 = 14;

/// Each entry is a rule, and that rule XOR its address. Two threads writing at once leave a pair
/// that matches no address, so no lock is needed.
static CACHE: [[AtomicU64; 2]; 1 << CACHE_BITS] =
    [const { [const { AtomicU64::new(0) }; 2] }; 1 << CACHE_BITS];

#[inline(always)]
fn entry(address: usize) -> &'static [AtomicU64; 2] {
    &CACHE[(address ^ address >> CACHE_BITS) % CACHE.len()]
}

/// The rule last found for `address`. Its module may since have been unloaded.
#[inline(always)]
pub fn cached(address: usize) -> Option<Rule> {
    let [rule, check] = entry(address);
    let rule = rule.load(Relaxed);
    (check.load(Relaxed) ^ rule == address as u64).then_some(Rule(rule))
}

/// The rule for `address`, which must be in a function that is running.
#[cold]
pub fn look_up(address: usize) -> Rule {
    let module = modules::at(address);
    let found = module.and_then(|module| sys::preserving_errno(|| read(module, address as u64)));
    let otherwise =
        if TRUSTS_FRAME_POINTERS.load(Relaxed) { BY_FRAME_POINTER } else { (Base::Unknown, 0, 0) };
    let rule = Rule::new(module.unwrap_or_else(modules::compiled), found.unwrap_or(otherwise));
    let [cached, check] = entry(address);
    cached.store(rule.0, Relaxed);
    check.store(rule.0 ^ address as u64, Relaxed);
    rule
}

/// gimli's default has room for 192 registers, and would overflow a small thread's stack.
struct SmallStorage;

impl gimli::UnwindContextStorage<usize> for SmallStorage {
    type Rules = [(gimli::Register, RegisterRule<usize>); 10];
    type Stack = [gimli::UnwindTableRow<usize, Self>; 3];
}

fn read(module: &Module, address: u64) -> Option<(Base, i32, i16)> {
    let (placement, extent) = (module.placement, &module.extent);
    // The tables' lengths are not known, so a slice runs to the module's end.
    let from = |start: usize| {
        // SAFETY: the module stays loaded while its function runs. Only the tables are read, which
        // the loader mapped and which the C++ runtime trusts in the same way.
        extent
            .contains(&start)
            .then(|| unsafe { std::slice::from_raw_parts(start as *const u8, extent.end - start) })
    };
    let bases = BaseAddresses::default().set_eh_frame_hdr(placement.frame_index as u64);
    let index =
        EhFrameHdr::new(from(placement.frame_index)?, NativeEndian).parse(&bases, 8).ok()?;
    let tables = index.eh_frame_ptr().direct().ok()?;
    let (frames, bases) =
        (EhFrame::new(from(tables as usize)?, NativeEndian), bases.set_eh_frame(tables));
    let mut context = UnwindContext::<usize, SmallStorage>::new_in();
    let row = index
        .table()?
        .unwind_info_for_address(&frames, &bases, &mut context, address, EhFrame::cie_from_offset)
        .ok()?;

    match row.register(X86_64::RA) {
        Some(RegisterRule::Offset(-8)) => {}
        Some(RegisterRule::Undefined) | None => return Some((Base::End, 0, 0)),
        _ => return None,
    }
    let (base, offset) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => {
            (Base::StackPointer, offset)
        }
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => {
            (Base::FramePointer, offset)
        }
        _ => return None,
    };
    let saved = match row.register(X86_64::RBP) {
        Some(RegisterRule::Offset(offset)) => offset,
        Some(RegisterRule::SameValue | RegisterRule::Undefined) | None => 0,
        _ => return None,
    };
    Some((base, offset.try_into().ok()?, saved.try_into().ok()?))
}
