//! The program headers of loaded modules, which say where each part of a module is in memory.

use std::ffi::{c_char, c_int, c_void};
use std::ops::{ControlFlow, Range};

use libc::Elf64_Phdr;

#[derive(Clone, Copy)]
pub struct Headers<'a> {
    /// What the loader added to the file's addresses.
    pub bias: usize,
    pub table: &'a [Elf64_Phdr],
}

pub struct Segment {
    pub addresses: Range<usize>,
    /// `PF_R`, `PF_W` and `PF_X`.
    pub flags: u32,
}

impl Headers<'_> {
    /// The segments of one kind, such as `PT_LOAD`.
    pub fn segments(self, kind: u32) -> impl Iterator<Item = Segment> {
        self.table.iter().filter(move |header| header.p_type == kind).map(move |header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            let addresses = start..start.saturating_add(header.p_memsz as usize);
            Segment { addresses, flags: header.p_flags }
        })
    }

    /// The addresses of the first segment of one kind.
    pub fn first(self, kind: u32) -> Option<Range<usize>> {
        self.segments(kind).next().map(|segment| segment.addresses)
    }

    /// The loaded segment that holds `address`.
    pub fn loaded_at(self, address: usize) -> Option<Segment> {
        self.segments(libc::PT_LOAD).find(|segment| segment.addresses.contains(&address))
    }

    /// From the lowest loaded address to the highest.
    pub fn extent(self) -> Range<usize> {
        let loaded = self.segments(libc::PT_LOAD).map(|segment| segment.addresses);
        loaded.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0)
    }
}

/// Shows `visit` each module's headers and name, until it breaks. This holds the loader's lock.
///
/// # Safety
/// The caller may keep a module's headers only for as long as that module stays loaded.
pub unsafe fn for_each_module<'a, F>(mut visit: F)
where
    F: FnMut(Headers<'a>, *const c_char) -> ControlFlow<()>,
{
    unsafe extern "C" fn call<'a, F: FnMut(Headers<'a>, *const c_char) -> ControlFlow<()>>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given below.
        let (info, visit) = unsafe { (&*info, &mut *visit.cast::<F>()) };
        // SAFETY: the description counts its headers, which are mapped with the module.
        let table = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        visit(Headers { bias: info.dlpi_addr as usize, table }, info.dlpi_name).is_break().into()
    }
    // SAFETY: `call` gets the type that it expects, and `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) };
}
