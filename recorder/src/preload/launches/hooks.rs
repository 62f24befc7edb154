//! The functions of libc that start a program.
//!
//! Each has the contract of its C namesake, which is what the `unsafe` blocks here rely on when they
//! pass its arguments on.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::environment::Strings;
use super::launch::{Target, before_shell, own_environment, replace, spawn};
use crate::sys;

type Text = *const c_char;
type Opaque = *mut c_void;

/// Defines the module `real`, with a function that calls the next definition of each name.
macro_rules! real {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        mod real {
            use super::*;

            $(mod $name {
                use super::*;

                static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

                pub fn address() -> Opaque {
                    if REAL.load(Relaxed).is_null() {
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        let name = std::ffi::CStr::from_bytes_with_nul(name).unwrap_or_default();
                        // SAFETY: any function's address can be kept as a plain pointer.
                        REAL.store(unsafe { sys::next_function(name) }.unwrap_or_default(), Relaxed);
                    }
                    REAL.load(Relaxed)
                }
            }

            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: every glibc defines the function, and with this type.
                unsafe { std::mem::transmute::<Opaque, Function>($name::address())($($argument),*) }
            })*

            pub fn resolve() {
                $($name::address();)*
            }
        }
    };
}

real! {
    execve(path: Text, arguments: Strings, environment: Strings) -> c_int;
    execv(path: Text, arguments: Strings) -> c_int;
    execvp(name: Text, arguments: Strings) -> c_int;
    execvpe(name: Text, arguments: Strings, environment: Strings) -> c_int;
    fexecve(descriptor: c_int, arguments: Strings, environment: Strings) -> c_int;
    posix_spawn(pid: *mut libc::pid_t, path: Text, actions: Opaque, attributes: Opaque, arguments: Strings, environment: Strings) -> c_int;
    posix_spawnp(pid: *mut libc::pid_t, name: Text, actions: Opaque, attributes: Opaque, arguments: Strings, environment: Strings) -> c_int;
    system(command: Text) -> c_int;
    popen(command: Text, mode: Text) -> Opaque;
}

/// Looks the real functions up now, because the hooks may run where the loader must not be called.
pub fn resolve() {
    real::resolve();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn execve(path: Text, arguments: Strings, given: Strings) -> c_int {
    // SAFETY: see the module.
    unsafe {
        replace(Target::Path(path), given, &|new| {
            real::execve(path, arguments, new.unwrap_or(given))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn execvpe(name: Text, arguments: Strings, given: Strings) -> c_int {
    // SAFETY: see the module.
    unsafe {
        replace(Target::Name(name), given, &|new| {
            real::execvpe(name, arguments, new.unwrap_or(given))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn execv(path: Text, arguments: Strings) -> c_int {
    // SAFETY: see the module.
    unsafe {
        replace(Target::Path(path), own_environment(), &|new| match new {
            Some(environment) => real::execve(path, arguments, environment),
            None => real::execv(path, arguments),
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn execvp(name: Text, arguments: Strings) -> c_int {
    // SAFETY: see the module.
    unsafe {
        replace(Target::Name(name), own_environment(), &|new| match new {
            Some(environment) => real::execvpe(name, arguments, environment),
            None => real::execvp(name, arguments),
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fexecve(descriptor: c_int, arguments: Strings, given: Strings) -> c_int {
    let target = Target::At(descriptor, c"".as_ptr());
    // SAFETY: see the module.
    unsafe {
        replace(target, given, &|new| real::fexecve(descriptor, arguments, new.unwrap_or(given)))
    }
}

/// glibc has this only from 2.34, so the system call is made directly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn execveat(
    directory: c_int,
    path: Text,
    arguments: Strings,
    given: Strings,
    flags: c_int,
) -> c_int {
    // SAFETY: see the module.
    unsafe {
        replace(Target::At(directory, path), given, &|new| {
            libc::syscall(
                libc::SYS_execveat,
                directory,
                path,
                arguments,
                new.unwrap_or(given),
                flags,
            ) as c_int
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_spawn(
    pid: *mut libc::pid_t,
    path: Text,
    actions: Opaque,
    attributes: Opaque,
    arguments: Strings,
    given: Strings,
) -> c_int {
    // SAFETY: see the module.
    unsafe {
        spawn(pid, Target::Path(path), given, &|pid, environment| {
            real::posix_spawn(pid, path, actions, attributes, arguments, environment)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_spawnp(
    pid: *mut libc::pid_t,
    name: Text,
    actions: Opaque,
    attributes: Opaque,
    arguments: Strings,
    given: Strings,
) -> c_int {
    // SAFETY: see the module.
    unsafe {
        spawn(pid, Target::Name(name), given, &|pid, environment| {
            real::posix_spawnp(pid, name, actions, attributes, arguments, environment)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn system(command: Text) -> c_int {
    before_shell();
    // SAFETY: see the module.
    unsafe { real::system(command) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn popen(command: Text, mode: Text) -> Opaque {
    before_shell();
    // SAFETY: see the module.
    unsafe { real::popen(command, mode) }
}

/// Defines a hook that takes its arguments as a list, which stable Rust cannot do. The first five are
/// in registers and the rest on the stack, so pushing the five makes one array of them all.
#[cfg(target_arch = "x86_64")]
macro_rules! with_list {
    ($name:ident => $with_array:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "pop r11",
                ".cfi_def_cfa_offset 0",
                ".cfi_register rip, r11",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push r11",
                ".cfi_def_cfa_offset 48",
                ".cfi_offset rip, -48",
                "call {with_array}",
                "pop r11",
                "add rsp, 40",
                "push r11",
                ".cfi_def_cfa_offset 8",
                ".cfi_offset rip, -8",
                "ret",
                ".cfi_endproc",
                with_array = sym $with_array,
            )
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod lists {
    use super::*;

    with_list!(execl => by_path);
    with_list!(execlp => by_name);
    with_list!(execle => with_environment);

    unsafe extern "C" fn by_path(path: Text, arguments: Strings) -> c_int {
        // SAFETY: see the module.
        unsafe { execv(path, arguments) }
    }

    unsafe extern "C" fn by_name(name: Text, arguments: Strings) -> c_int {
        // SAFETY: see the module.
        unsafe { execvp(name, arguments) }
    }

    unsafe extern "C" fn with_environment(path: Text, arguments: Strings) -> c_int {
        // SAFETY: see the module. The environment follows the null that ends the arguments.
        unsafe {
            let count = (0..).take_while(|&index| !(*arguments.add(index)).is_null()).count();
            execve(path, arguments, (*arguments.add(count + 1)).cast())
        }
    }
}
