//! Tells from a stopped thread's call stack whether it could hold a lock that loading a library needs.
//!
//! Those are the locks of the loader, of the allocator and of libc. So the thread must not be inside
//! any of them, nor in a callback from one, nor in a signal handler that may have interrupted one.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};

use super::glibc::Glibc;
use super::image::{Image, Module};

const MOST_FRAMES: usize = 512;
/// How many frames of libc's start a thread, above the outermost one.
const STARTING_FRAMES: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Owner {
    Program,
    Libc,
    /// The loader, an allocator, the recorder, or the kernel's frame of a signal.
    Unsafe,
}

#[derive(Clone, Copy)]
struct Frame {
    /// Within the instruction that is running, or that made the call.
    place: u64,
    stack: u64,
    base: u64,
}

/// What the unwind tables say of one frame.
struct Unwound {
    function: u64,
    caller: Caller,
}

enum Caller {
    Frame(Frame),
    Signal,
    /// This is the thread's outermost frame.
    Nobody,
    Unknown,
}

/// `is_in_call` says that the thread is in a system call that libc makes under none of its locks.
pub fn is_safe(
    image: &Image,
    glibc: &Glibc,
    registers: &libc::user_regs_struct,
    is_in_call: bool,
) -> bool {
    let has_malloc = |module: &Module| image.symbol(module, c"malloc").is_some();
    // An allocator in the executable cannot be told from the rest of it, but it does not sleep.
    if !is_in_call && image.module_at(glibc.executable.start).is_some_and(has_malloc) {
        return false;
    }
    let mut frame = Frame {
        place: registers.rip - u64::from(is_in_call),
        stack: registers.rsp,
        base: registers.rbp,
    };
    let mut owners = Vec::new();
    while owners.len() < MOST_FRAMES {
        let module = image.module_at(frame.place);
        // Code without tables, such as Go's or a JIT's, may have no room on its stack either.
        let Some((module, unwound)) =
            module.and_then(|own| Some((own, unwind(image, own, frame)?)))
        else {
            if owners.is_empty()
                || module.is_some_and(|own| own.range == glibc.loader || own.is_recorder())
            {
                return false;
            }
            break;
        };
        let is_pass_through =
            || image.symbol(module, c"syscall").is_some_and(|own| own.start == unwound.function);
        match unwound.caller {
            Caller::Nobody if module.range != glibc.loader => break,
            Caller::Signal => return false,
            _ if module.is_recorder() && is_pass_through() => {}
            _ if glibc.libraries.contains(&module.range) => owners.push(Owner::Libc),
            _ if module.range == glibc.loader => owners.push(Owner::Unsafe),
            _ if module.range != glibc.executable && has_malloc(module) => {
                owners.push(Owner::Unsafe)
            }
            _ => owners.push(Owner::Program),
        }
        let Caller::Frame(caller) = unwound.caller else { break };
        frame = caller;
    }
    holds_no_lock(&owners, is_in_call)
}

/// `owners` are those of the frames, innermost first.
fn holds_no_lock(owners: &[Owner], is_in_call: bool) -> bool {
    let is_libc = |owner: &&Owner| **owner == Owner::Libc;
    let inner = owners.iter().take_while(is_libc).count();
    let outer = owners[inner..].iter().rev().take(STARTING_FRAMES).take_while(is_libc).count();
    (is_in_call || (inner == 0 && !owners.is_empty()))
        && owners[inner..owners.len() - outer].iter().all(|&owner| owner == Owner::Program)
}

/// The address of the entry of `.eh_frame` that may cover `place`, from the sorted index.
fn entry_for(image: &Image, module: &Module, place: u64) -> Option<u64> {
    /// Version 1, and the encodings that every linker uses: the index has pairs of 32-bit offsets.
    const USUAL_HEADER: u32 = 0x3b03_1b01;
    let index = image.segments(module, libc::PT_GNU_EH_FRAME).next()?.range.start;
    let at = |offset: u64| image.half_word(index.checked_add(offset)?);
    let address = |offset| Some(index.wrapping_add_signed((at(offset)? as i32).into()));
    let (mut low, mut high) = (0, u64::from(at(8).filter(|_| at(0) == Some(USUAL_HEADER))?));
    while high - low > 1 {
        let middle = low.midpoint(high);
        if address(12 + 8 * middle)? <= place { low = middle } else { high = middle }
    }
    address(16 + 8 * low)
}

fn unwind(image: &Image, module: &Module, frame: Frame) -> Option<Unwound> {
    // Only the entry and its common part are copied, side by side, as a small `.eh_frame`.
    let entry = entry_for(image, module, frame.place)?;
    let copy = |start: u64| image.bytes(start, 4 + u64::from(image.half_word(start)?));
    let link = entry.checked_add(4)?;
    let (mut section, mut own) =
        (copy(link.checked_sub(image.half_word(link)?.into())?)?, copy(entry)?);
    let offset = section.len();
    own.get_mut(4..8)?.copy_from_slice(&(offset as u32 + 4).to_ne_bytes());
    section.append(&mut own);

    let bases = BaseAddresses::default().set_eh_frame(entry.wrapping_sub(offset as u64));
    let tables = EhFrame::new(&section, NativeEndian);
    let entry =
        tables.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
    let mut context = Box::new(UnwindContext::<usize, Storage>::new_in());
    let mut caller = || {
        if entry.is_signal_trampoline() {
            return Some(Caller::Signal);
        }
        let row =
            entry.unwind_info_for_address(&tables, &bases, &mut *context, frame.place).ok()?;
        let stack = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => {
                frame.stack.wrapping_add_signed(offset)
            }
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => {
                frame.base.wrapping_add_signed(offset)
            }
            _ => return None,
        };
        let saved = |offset| image.word(stack.wrapping_add_signed(offset));
        let base = match row.register(X86_64::RBP) {
            Some(RegisterRule::Offset(offset)) => saved(offset)?,
            _ => frame.base,
        };
        Some(match row.register(X86_64::RA) {
            Some(RegisterRule::Offset(offset)) => {
                Caller::Frame(Frame { place: saved(offset)?.checked_sub(1)?, stack, base })
            }
            Some(RegisterRule::Undefined) | None => Caller::Nobody,
            _ => Caller::Unknown,
        })
    };
    let function = entry.contains(frame.place).then(|| entry.initial_address())?;
    Some(Unwound { function, caller: caller().unwrap_or(Caller::Unknown) })
}

struct Storage;

impl gimli::UnwindContextStorage<usize> for Storage {
    type Rules = [(gimli::Register, RegisterRule<usize>); 32];
    type Stack = [gimli::UnwindTableRow<usize, Self>; 4];
}

#[cfg(test)]
mod tests {
    use super::Owner::*;
    use super::*;

    #[test]
    fn libc_may_only_start_the_thread_and_make_its_system_call() {
        assert!(holds_no_lock(&[Libc, Libc, Program, Libc, Libc], true));
        assert!(holds_no_lock(&[Program, Program, Libc], false));
        // In malloc, in a callback, in a handler of `exit`, and in a constructor.
        assert!(!holds_no_lock(&[Libc, Program, Libc], false));
        assert!(!holds_no_lock(&[Libc, Program, Libc, Program, Libc], true));
        assert!(!holds_no_lock(&[Program, Libc, Libc, Libc, Libc], false));
        assert!(!holds_no_lock(&[Libc, Program, Unsafe, Program], true));
    }
}
