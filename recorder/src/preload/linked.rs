//! The modules that the loader has linked at start-up, and a way to link one function differently.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym};

use crate::sys;

const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;
const R_X86_64_COPY: u32 = 5;

/// Its tables are those that the loader itself has just read, so they are taken to be sound.
pub struct Module {
    bias: usize,
    headers: &'static [Elf64_Phdr],
}

/// An entry of a module's table of symbols.
pub struct Definition<'a> {
    module: &'a Module,
    entry: *const Elf64_Sym,
}

pub struct Replacement {
    pub name: &'static CStr,
    pub old: usize,
    pub new: usize,
}

/// # Safety
/// No module may be unloaded while the result is in use. Those loaded at start-up never are.
pub unsafe fn modules() -> Vec<Module> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader's description of a module, and the list below.
        unsafe {
            let info = &*info;
            (*all.cast::<Vec<Module>>()).push(Module {
                bias: info.dlpi_addr as usize,
                headers: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            });
        }
        0
    }
    let mut all: Vec<Module> = Vec::new();
    // SAFETY: `add` has the callback's type, and `all` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

impl Module {
    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|(addresses, _)| addresses.contains(&address))
    }

    fn entry(&self, tag: u64) -> Option<usize> {
        let (addresses, _) = self.segments(libc::PT_DYNAMIC).next()?;
        // SAFETY: the dynamic section is mapped, and holds pairs of a tag and a value.
        let entries: &[[u64; 2]] =
            unsafe { std::slice::from_raw_parts(addresses.start as _, addresses.len() / 16) };
        let mut used = entries.iter().take_while(|entry| entry[0] != 0);
        used.find(|entry| entry[0] == tag).map(|entry| entry[1] as usize)
    }

    /// The loader has added the bias to these entries, unless it could not write them.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let entry = self.entry(tag)?;
        let mut addresses = [entry, entry.wrapping_add(self.bias)].into_iter();
        addresses.find(|&address| self.contains(address)).map(|address| address as *const T)
    }

    fn symbols(&self) -> Option<Symbols> {
        Some(Symbols { entries: self.table(DT_SYMTAB)?, names: self.table(DT_STRTAB)? })
    }

    /// `None` also if the module has no GNU hash table.
    pub fn definition(&self, name: &CStr) -> Option<Definition<'_>> {
        let (symbols, table) = (self.symbols()?, self.table::<u32>(DT_GNU_HASH)?);
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step);
        // SAFETY: the table has four counts, a filter of 64-bit words, the buckets, and a word for
        // each symbol from `first` on, which is odd at the end of a bucket's chain.
        unsafe {
            let [buckets, first, filter, _] = table.cast::<[u32; 4]>().read().map(|n| n as usize);
            let starts = table.add(4 + 2 * filter);
            let start = *starts.add((hash as usize).checked_rem(buckets)?) as usize;
            let is_last = |index: usize| *starts.add(buckets + index - first) & 1 == 1;
            let start = Some(start).filter(|&start| start >= first.max(1));
            std::iter::successors(start, |&index| (!is_last(index)).then_some(index + 1))
                .find(|&index| {
                    (*symbols.entries.add(index)).st_shndx != 0 && symbols.name(index) == name
                })
                .map(|index| Definition { module: self, entry: symbols.entries.add(index) })
        }
    }

    /// Changes the references that the loader has already bound.
    ///
    /// # Safety
    /// Each new function must be able to stand in for the old one.
    pub unsafe fn rebind(&self, functions: &[Replacement]) {
        let Some(symbols) = self.symbols() else { return };
        let tables = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter();
        // SAFETY: the module's relocations, each with an index into its symbols and a place in its
        // segments. The rest is the caller's promise.
        unsafe {
            let relocations = tables.filter_map(|(table, bytes)| {
                let count = self.entry(bytes)? / size_of::<Elf64_Rela>();
                Some(std::slice::from_raw_parts(self.table::<Elf64_Rela>(table)?, count))
            });
            for relocation in relocations.flatten() {
                let first = self.bias.wrapping_add(relocation.r_offset as usize) as *mut usize;
                let index = (relocation.r_info >> 32) as usize;
                if index == 0 || !first.is_aligned() || !self.contains(first.addr()) {
                    continue;
                }
                // The executable's copy of a library's variable may hold pointers, but has no names.
                let is_copy = relocation.r_info as u32 == R_X86_64_COPY;
                let bytes =
                    if is_copy { (*symbols.entries.add(index)).st_size as usize } else { 8 };
                for place in (0..bytes / 8).map(|word| first.add(word)) {
                    let is_meant = |function: &&Replacement| {
                        function.old == *place && (is_copy || function.name == symbols.name(index))
                    };
                    if let Some(function) = functions.iter().find(is_meant) {
                        self.overwrite(place, function.new);
                    }
                }
            }
        }
    }

    /// Writes to a place in this module, and leaves its page protected as it was.
    unsafe fn overwrite(&self, place: *mut usize, value: usize) -> bool {
        let (address, page) = (place.addr(), sys::page_bytes() as usize);
        let floor = |address: usize| address / page * page;
        let Some((_, flags)) =
            self.segments(libc::PT_LOAD).find(|(addresses, _)| addresses.contains(&address))
        else {
            return false;
        };
        let is_sealed = (self.segments(libc::PT_GNU_RELRO))
            .any(|(sealed, _)| (floor(sealed.start)..floor(sealed.end)).contains(&address));
        let is_writable = flags & libc::PF_W != 0 && !is_sealed;
        let usual = libc::PROT_READ | if flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 };
        // SAFETY: the page is the module's, and loses no right that it had.
        let protect = |rights| unsafe { libc::mprotect(floor(address) as _, page, rights) == 0 };
        if !is_writable && !protect(usual | libc::PROT_WRITE) {
            return false;
        }
        // SAFETY: the place is writable now, and the caller vouches for the value.
        unsafe { place.write_volatile(value) };
        if !is_writable {
            protect(usual);
        }
        true
    }
}

impl Definition<'_> {
    /// `None` unless it is a plain function: an indirect one has only the address of its resolver.
    pub fn address(&self) -> Option<usize> {
        // SAFETY: an entry of the module's table.
        let Elf64_Sym { st_info, st_value, .. } = unsafe { *self.entry };
        (st_info & 15 == STT_FUNC).then_some(self.module.bias.wrapping_add(st_value as usize))
    }

    /// Makes it stand for `address`, wherever the loader looks it up from now on. False if the
    /// system forbids the change.
    ///
    /// # Safety
    /// The function at `address` must be able to stand in.
    pub unsafe fn set(&self, address: usize) -> bool {
        // SAFETY: an entry of the module's table, and the caller's promise.
        unsafe {
            let value = (&raw const (*self.entry).st_value).cast_mut().cast();
            self.module.overwrite(value, address.wrapping_sub(self.module.bias))
        }
    }
}

struct Symbols {
    entries: *const Elf64_Sym,
    names: *const std::ffi::c_char,
}

impl Symbols {
    /// # Safety
    /// `index` must be that of an entry.
    unsafe fn name(&self, index: usize) -> &CStr {
        // SAFETY: the caller's promise. An entry holds the offset of a C string.
        unsafe { CStr::from_ptr(self.names.add((*self.entries.add(index)).st_name as usize)) }
    }
}
