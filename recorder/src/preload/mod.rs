//! The preload library: the functions that it puts in front of libc's and PyTorch's.

#![allow(unsafe_code)]

mod agent;
#[cfg(target_arch = "x86_64")]
mod attached;
#[cfg(target_arch = "x86_64")]
mod elf;
mod endings;
mod heap;
mod launches;
mod lookout;
mod mappings;
mod python_api;
mod sandbox;
mod torch;
mod weak_symbols;

use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::current;

#[global_allocator]
static OWN_HEAP: sys::OwnHeap<sys::Kernel> = sys::OwnHeap::new(sys::Kernel::new());

/// Hooks can run before this. It is here for what is unsafe to do inside one, and so that a program
/// that never allocates still gets its trace.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        sys::note_libc_started();
        #[cfg(target_arch = "x86_64")]
        if attached::is_being_loaded() {
            return;
        }
        torch::trace_state::follow_own_spans();
        if heap::setup::allocator().is_some()
            && let Some(thread) = Entered::new()
        {
            sys::preserving_errno(|| {
                endings::resolve();
                mappings::resolve();
                launches::hooks::resolve();
                sandbox::resolve();
                current::set_handlers();
            });
            current::session(&thread);
            sys::preserving_errno(launches::prepare);
            if weak_symbols::started_with_python() {
                agent::notice_python(&thread);
            }
        }
    }
    construct
};
