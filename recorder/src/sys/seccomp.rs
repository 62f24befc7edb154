//! Works out what a seccomp filter does with a system call, by running its BPF program.
//!
//! Arguments may be unknown. Where a jump depends on one, both ways are tried and the worse counts.

use libc::sock_filter;

/// From the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The call kills the process, raises a signal, or is handed to another process to judge.
    Fatal,
    /// The call returns an error.
    Fails,
    Allowed,
}

/// A system call's number, and those of its leading arguments that are known.
pub type Call = (libc::c_long, &'static [Option<u64>]);

/// An argument of a [`Call`] whose value is known.
pub const fn known(value: std::ffi::c_int) -> Option<u64> {
    Some(value as u64)
}

pub const READ_WRITE: Option<u64> = known(libc::PROT_READ | libc::PROT_WRITE);

/// The kernel's name for this processor's calling convention.
const ARCHITECTURE: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(target_arch = "aarch64") {
    Some(0xc000_00b7)
} else {
    None
};
/// A filter that takes more steps or more undecided jumps than this is taken to be fatal.
const MAX_STEPS: u32 = 50_000;
const MAX_UNDECIDED_JUMPS: u32 = 24;

/// `None` is a value that is not known.
#[derive(Clone, Copy, Default)]
struct Machine {
    place: usize,
    accumulator: Option<u32>,
    index: Option<u32>,
    scratch: [Option<u32>; 16],
    undecided_jumps: u32,
}

pub fn verdict(program: &[sock_filter], call: Call) -> Verdict {
    run(program, call, Machine::default(), &mut { MAX_STEPS }).unwrap_or(Verdict::Fatal)
}

/// The 32 bits at `offset` in the kernel's `seccomp_data`.
fn load((number, arguments): Call, offset: u32) -> Option<u32> {
    match offset {
        0 => Some(number as u32),
        4 => ARCHITECTURE,
        _ => {
            let argument = (*arguments.get(offset.checked_sub(16)? as usize / 8)?)?;
            Some(u32::from_ne_bytes(argument.to_ne_bytes().as_chunks().0[offset as usize / 4 % 2]))
        }
    }
}

/// `None` if the outcome cannot be worked out.
fn run(
    program: &[sock_filter],
    call: Call,
    mut machine: Machine,
    steps: &mut u32,
) -> Option<Verdict> {
    use libc::{
        BPF_ABS, BPF_ALU, BPF_IMM, BPF_JA, BPF_JMP, BPF_LD, BPF_LDX, BPF_MEM, BPF_RET, BPF_ST,
        BPF_STX, BPF_X,
    };
    /// In a return, this bit chooses the accumulator over the constant.
    const FROM_ACCUMULATOR: u32 = 0x10;
    /// In a move between the registers, this bit makes the accumulator the target.
    const TO_ACCUMULATOR: u32 = 0x80;
    loop {
        *steps = steps.checked_sub(1)?;
        let sock_filter { code, jt: if_true, jf: if_false, k: constant } =
            *program.get(machine.place)?;
        let (code, cell) = (u32::from(code), constant as usize % machine.scratch.len());
        let operand = if code & BPF_X != 0 { machine.index } else { Some(constant) };
        let operands = machine.accumulator.zip(operand);
        let loaded = match code & 0xe0 {
            BPF_IMM => Some(constant),
            BPF_ABS => load(call, constant),
            BPF_MEM => machine.scratch[cell],
            _ => None,
        };
        machine.place += 1;
        match code & 7 {
            BPF_LD => machine.accumulator = loaded,
            BPF_LDX => machine.index = loaded,
            BPF_ST => machine.scratch[cell] = machine.accumulator,
            BPF_STX => machine.scratch[cell] = machine.index,
            BPF_ALU => {
                machine.accumulator = operands.and_then(|(a, b)| calculate(code & 0xf0, a, b))
            }
            BPF_JMP if code & 0xf0 == BPF_JA => machine.place += constant as usize,
            BPF_JMP => match operands.and_then(|(a, b)| compare(code & 0xf0, a, b)) {
                Some(holds) => machine.place += usize::from(if holds { if_true } else { if_false }),
                None => {
                    machine.undecided_jumps = Some(machine.undecided_jumps + 1)
                        .filter(|&jumps| jumps <= MAX_UNDECIDED_JUMPS)?;
                    let mut way = |skip: u8| {
                        let place = machine.place + usize::from(skip);
                        run(program, call, Machine { place, ..machine }, steps)
                    };
                    return Some(way(if_true)?.min(way(if_false)?));
                }
            },
            BPF_RET => {
                let action =
                    if code & FROM_ACCUMULATOR != 0 { machine.accumulator? } else { constant };
                return Some(match action & libc::SECCOMP_RET_ACTION_FULL {
                    libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG => Verdict::Allowed,
                    libc::SECCOMP_RET_ERRNO => Verdict::Fails,
                    _ => Verdict::Fatal,
                });
            }
            _ if code & TO_ACCUMULATOR != 0 => machine.accumulator = machine.index,
            _ => machine.index = machine.accumulator,
        }
    }
}

fn calculate(operation: u32, a: u32, b: u32) -> Option<u32> {
    match operation {
        libc::BPF_AND => Some(a & b),
        libc::BPF_OR => Some(a | b),
        libc::BPF_XOR => Some(a ^ b),
        libc::BPF_ADD => Some(a.wrapping_add(b)),
        libc::BPF_SUB => Some(a.wrapping_sub(b)),
        libc::BPF_LSH => a.checked_shl(b),
        libc::BPF_RSH => a.checked_shr(b),
        _ => None,
    }
}

fn compare(operation: u32, a: u32, b: u32) -> Option<bool> {
    match operation {
        libc::BPF_JEQ => Some(a == b),
        libc::BPF_JGT => Some(a > b),
        libc::BPF_JGE => Some(a >= b),
        libc::BPF_JSET => Some(a & b != 0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::*;
    use crate::sys::random::mix;

    fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
        sock_filter { code: code as u16, jt, jf, k }
    }

    /// Lets every call but `getppid` through, and judges that by arithmetic on its first arguments.
    fn random_filter(seed: u64) -> Vec<sock_filter> {
        const LENGTH: u64 = 12;
        let mut program = vec![
            instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, SYS_getppid as u32, 1, 0),
            instruction(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
            instruction(BPF_ST, 3, 0, 0),
            instruction(BPF_LDX | BPF_IMM, 2, 0, 0),
        ];
        for place in 0..LENGTH {
            let dice = |which: u64, sides: u64| mix(mix(seed << 16 | place << 4 | which)) % sides;
            let (small, source) = (dice(0, 8) as u32, [BPF_K, BPF_X][dice(1, 2) as usize]);
            let skip = |which| dice(which, LENGTH + 1 - place) as u8;
            let operation = [BPF_AND, BPF_OR, BPF_XOR, BPF_ADD, BPF_SUB][dice(2, 5) as usize];
            let test = [BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET][dice(3, 4) as usize];
            program.push(match dice(4, 8) {
                0 | 1 => instruction(BPF_LD | BPF_W | BPF_ABS, 16 + small % 4 * 4, 0, 0),
                2 => instruction(BPF_ALU | operation | source, small, 0, 0),
                3 => instruction([BPF_ST, BPF_LD | BPF_MEM][small as usize % 2], 3, 0, 0),
                4 => instruction(BPF_MISC | (small % 2) << 7, 0, 0, 0),
                _ => instruction(BPF_JMP | test | source, small, skip(5), skip(6)),
            });
        }
        let actions = [SECCOMP_RET_ERRNO | 1, SECCOMP_RET_ALLOW];
        program.extend(actions.map(|action| instruction(BPF_RET, action, 0, 0)));
        program
    }

    /// A filter holds for the thread that installs it, and ends with that thread.
    fn kernels_verdict(mut program: Vec<sock_filter>, [first, second]: [u64; 2]) -> Verdict {
        // SAFETY: the program outlives the call that copies it, and `getppid` ignores its arguments.
        let work = move || unsafe {
            let filter = sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
            assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const filter), 0);
            if syscall(SYS_getppid, first, second) < 0 { Verdict::Fails } else { Verdict::Allowed }
        };
        std::thread::spawn(work).join().unwrap()
    }

    #[test]
    fn verdicts_are_the_kernels_and_unknown_arguments_never_improve_them() {
        let mut allowed = 0;
        for seed in 0..300 {
            let (program, arguments) =
                (random_filter(seed), [mix(seed) % 8, (mix(!seed) % 8) << 32]);
            let known = Box::leak(Box::new(arguments.map(Some)));
            let expected = kernels_verdict(program.clone(), arguments);
            assert_eq!(verdict(&program, (SYS_getppid, known)), expected, "seed {seed}");
            assert!(verdict(&program, (SYS_getppid, &[])) <= expected, "seed {seed}");
            allowed += u32::from(expected == Verdict::Allowed);
        }
        assert!((30..270).contains(&allowed), "{allowed}");
    }
}
