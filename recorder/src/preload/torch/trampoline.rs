//! Stands in front of a C++ function that may throw.
//!
//! An exception must never unwind through a frame of Rust's in this library. So a hook does not call
//! the original function. It returns that function's address, and a trampoline jumps there once the
//! hook's frame is gone.

/// The function that takes over a call, with the same arguments.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Next(usize);

impl Next {
    /// Returns at once, with `ANSWER` for a caller that expects one.
    pub fn answer<const ANSWER: bool>() -> Next {
        extern "C" fn answer<const ANSWER: bool>() -> bool {
            ANSWER
        }
        Next(answer::<ANSWER> as extern "C" fn() -> bool as usize)
    }
}

/// Exports `$symbol`, which calls `$hook` and then goes on to the [`Next`] that it returns. The hook
/// has the symbol's own arguments: at most five, each in an integer register.
#[cfg(target_arch = "x86_64")]
macro_rules! trampoline {
    ($symbol:literal => $hook:path) => {
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn trampoline() {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "sub rsp, 40",
                    ".cfi_adjust_cfa_offset 40",
                    "mov [rsp], rdi",
                    "mov [rsp + 8], rsi",
                    "mov [rsp + 16], rdx",
                    "mov [rsp + 24], rcx",
                    "mov [rsp + 32], r8",
                    "call {hook}",
                    "mov rdi, [rsp]",
                    "mov rsi, [rsp + 8]",
                    "mov rdx, [rsp + 16]",
                    "mov rcx, [rsp + 24]",
                    "mov r8, [rsp + 32]",
                    "add rsp, 40",
                    ".cfi_adjust_cfa_offset -40",
                    "jmp rax",
                    ".cfi_endproc",
                    hook = sym $hook,
                )
            }
        };
    };
}

/// On other processors this frame stays, and an exception from the original ends the process.
#[cfg(not(target_arch = "x86_64"))]
macro_rules! trampoline {
    ($symbol:literal => $hook:path) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn trampoline(
                a: usize,
                b: usize,
                c: usize,
                d: usize,
                e: usize,
            ) -> usize {
                type Function = extern "C-unwind" fn(usize, usize, usize, usize, usize) -> usize;
                // SAFETY: both functions take their arguments in these registers and ignore the rest.
                let function =
                    |address: usize| unsafe { std::mem::transmute::<usize, Function>(address) };
                function(function($hook as *const () as usize)(a, b, c, d, e))(a, b, c, d, e)
            }
        };
    };
}
pub(super) use trampoline;
