//! The few instructions that a borrowed thread runs. They need no help from outside to finish.
//!
//! 1. Block signals, and map a region of memory.
//! 2. If a tracer has written an errand into the region, save the vector registers and `errno`, and
//!    make the errand's calls on a stack in the region.
//! 3. Unmap it, and let the handlers of signals that came meanwhile run.
//! 4. Put back every register from the frame, and go on. A system call that was interrupted is made
//!    again, or fails with `EINTR` if one of those handlers would have made it fail.
//!
//! `sigreturn` would be shorter, but it makes the kernel forget how much of a sleep is left.

#![allow(unsafe_code)]

use libc::user_regs_struct as Registers;

use super::tracee::{RESTART_ALWAYS, RESTART_BY_BLOCK, RESTART_BY_FLAG, RESTART_UNLESS_HANDLED};

/// The instructions, and three words behind them.
pub const BYTES: u64 = 512;
const CODE_BYTES: usize = BYTES as usize - 3 * 8;
/// Where the fork handler is within the stub.
pub const GATE: u64 = 448;
/// The region begins with the errand: the address of its first step, and that of `__errno_location`.
pub const ERRAND_BYTES: usize = 8 << 10;
const REGION_BYTES: usize = 256 << 10;
/// A step is a cell, a mask, whether the cell must have any of its bits, the cells of a function and
/// of five arguments, and room for the result. A step without a cell ends the errand.
pub const STEP_WORDS: usize = 10;
/// A function may use this much below its stack pointer.
const RED_ZONE_BYTES: u64 = 128;
/// glibc sends this to every thread at a `setuid`, and waits for them under a lock that loading needs.
const SIGSETXID: u64 = 33;

#[rustfmt::skip]
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl poolscope_stub",
    ".hidden poolscope_stub",
    "poolscope_stub:",
    "mov rbp, rsp",
    // sigprocmask(SIG_SETMASK, frame.blocked, frame.mask)
    "push 14", "pop rax", "push 2", "pop rdi", "mov rsi, rbp", "lea rdx, [rbp + 8]",
    "push 8", "pop r10", "syscall",
    // mmap(NULL, region, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    "push 9", "pop rax", "xor edi, edi", "mov esi, {region}", "push 3", "pop rdx",
    "push 0x22", "pop r10", "or r8, -1", "xor r9d, r9d", "syscall",
    "test rax, rax", "js 5f",
    "mov rbx, rax", "mov r15, [rbx]", "test r15, r15", "jz 4f",
    "mov eax, {parts}", "xor edx, edx", "xsave64 [rbx + {errand}]",
    // `syscall` reads a seventh argument from the stack, whether there is one or not.
    "lea rsp, [rbx + {region} - 16]", "cld",
    "call [rbx + 8]", "mov r13, rax", "mov r14d, [rax]",
    "2:",
    "mov rax, [r15]", "mov rax, [rax]", "test rax, [r15 + 8]", "setnz al", "cmp al, [r15 + 16]", "jne 3f",
    "mov rdi, [r15 + 32]", "mov rdi, [rdi]", "mov rsi, [r15 + 40]", "mov rsi, [rsi]",
    "mov rdx, [r15 + 48]", "mov rdx, [rdx]", "mov rcx, [r15 + 56]", "mov rcx, [rcx]",
    "mov r8, [r15 + 64]", "mov r8, [r8]",
    "mov r11, [r15 + 24]", "xor eax, eax", "call [r11]", "mov [r15 + 72], rax",
    "3:",
    "add r15, 80", "cmp qword ptr [r15], 0", "jne 2b",
    "mov [r13], r14d", "mov eax, {parts}", "xor edx, edx", "xrstor64 [rbx + {errand}]", "mov rsp, rbp",
    "4:",
    // munmap(region)
    "push 11", "pop rax", "mov rdi, rbx", "mov esi, {region}", "syscall",
    "5:",
    // sigpending(frame.pending), and sigaction(the first that is not masked, NULL, frame.action)
    "push 127", "pop rax", "lea rdi, [rbp + 32]", "push 8", "pop rsi", "syscall",
    "mov rdi, [rbp + 8]", "not rdi", "and rdi, [rbp + 32]", "jz 6f",
    "bsf rdi, rdi", "inc edi", "push 13", "pop rax", "xor esi, esi", "lea rdx, [rbp + 40]",
    "push 8", "pop r10", "syscall",
    "6:",
    // ppoll(NULL, 0, no time, frame.mask) fails with EINTR exactly if a handler has run.
    "mov eax, 271", "xor edi, edi", "xor esi, esi", "lea rdx, [rbp + 16]", "lea r10, [rbp + 8]",
    "push 8", "pop r8", "syscall",
    "cmp eax, -4", "jne 7f",
    "mov ecx, [rbp + 48]", "or ecx, 1", "test ecx, [rbp + 72]", "jnz 7f",
    "mov [rbp + 80], rax", "add qword ptr [rbp + 208], 2",
    "7:",
    // sigprocmask(SIG_SETMASK, frame.mask, NULL)
    "push 14", "pop rax", "push 2", "pop rdi", "lea rsi, [rbp + 8]", "xor edx, edx",
    "push 8", "pop r10", "syscall",
    "add rsp, 80",
    "pop rax", "pop rbx", "pop rcx", "pop rdx", "pop rsi", "pop rdi", "pop rbp", "pop r8", "pop r9",
    "pop r10", "pop r11", "pop r12", "pop r13", "pop r14", "pop r15", "popfq",
    "ret {red_zone}",
    // The fork handler waits until the loader's lock is free.
    ".org poolscope_stub + {gate}",
    "push rax", "mov rdi, [rip + 8f]", "call [rip + 8f + 8]",
    "pop rax", "mov rdi, [rip + 8f]", "jmp [rip + 8f + 16]",
    ".org poolscope_stub + {code}",
    "8:",
    ".popsection",
    region = const REGION_BYTES,
    errand = const ERRAND_BYTES,
    // x87, SSE, AVX, MPX, AVX-512 and APX. Nothing that the errand calls touches the others.
    parts = const 0x8_00ff,
    red_zone = const RED_ZONE_BYTES,
    gate = const GATE,
    code = const CODE_BYTES,
);

unsafe extern "C" {
    safe static poolscope_stub: [u8; CODE_BYTES];
}

/// The stub for one process. It is the same at every visit.
pub fn bytes(loader_lock: u64, lock: u64, unlock: u64) -> Vec<u8> {
    let words = [loader_lock, lock, unlock];
    poolscope_stub.into_iter().chain(words.into_iter().flat_map(u64::to_ne_bytes)).collect()
}

/// The frame from which the stub gives a thread these registers back, and where it goes on the stack.
pub fn frame(at: &Registers) -> (u64, [u64; 27]) {
    const SYSCALL_BYTES: u64 = 2;
    // The call fails after a handler unless the handler's flags, with bit 0 set, have one of these.
    let (always, never) = (1, 0);
    let again = at.rip.wrapping_sub(SYSCALL_BYTES);
    let (rax, rip, goes_on) = match at.rax as i64 {
        _ if (at.orig_rax as i64) < 0 => (at.rax, at.rip, always),
        RESTART_BY_FLAG => (at.orig_rax, again, libc::SA_RESTART as u64),
        RESTART_ALWAYS => (at.orig_rax, again, always),
        RESTART_UNLESS_HANDLED => (at.orig_rax, again, never),
        RESTART_BY_BLOCK => (libc::SYS_restart_syscall as u64, again, never),
        _ => (at.rax, at.rip, always),
    };
    #[rustfmt::skip]
    let frame = [
        // 0: the signals to block. 8: the thread's mask. 16: no time. 32: pending signals. 40: an action.
        !(1 << (SIGSETXID - 1)), 0, 0, 0, 0, 0, 0, 0, 0, goes_on,
        // 80: the registers.
        rax, at.rbx, at.rcx, at.rdx, at.rsi, at.rdi, at.rbp, at.r8, at.r9,
        at.r10, at.r11, at.r12, at.r13, at.r14, at.r15, at.eflags, rip,
    ];
    (at.rsp.wrapping_sub(RED_ZONE_BYTES + size_of_val(&frame) as u64), frame)
}
