//! The symbols and relocations of loaded modules, and a way to send a function's callers elsewhere.

use std::ffi::CStr;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicUsize;

use libc::{Elf64_Rela, Elf64_Sym};

use crate::sys;
use crate::sys::elf::{self, Headers, Segment};

const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const STT_FUNC: u8 = 2;
const R_X86_64_COPY: u32 = 5;

/// An executable or a library. The loader has just read the same tables, so they are trusted.
pub struct Module {
    headers: Headers<'static>,
}

/// An entry of a module's table of symbols.
pub struct Definition<'a> {
    module: &'a Module,
    entry: *const Elf64_Sym,
}

/// A function that is to stand in for another of the same name.
#[derive(Clone, Copy)]
pub struct Wrapper {
    pub name: &'static CStr,
    /// Gets the address of the function that it stands in for, before it can be reached.
    pub real: &'static AtomicUsize,
    pub function: *const (),
}

pub struct Replacement {
    pub name: &'static CStr,
    pub old: usize,
    pub new: usize,
}

/// # Safety
/// No module may be unloaded while the result is in use. Those loaded at start-up never are.
pub unsafe fn modules() -> Vec<Module> {
    let mut all = Vec::new();
    // SAFETY: the caller's promise.
    unsafe {
        elf::for_each_module(|headers, _| {
            all.push(Module { headers });
            ControlFlow::Continue(())
        })
    };
    all
}

/// # Safety
/// The module that holds `address` must stay loaded while the result is in use.
pub unsafe fn module_at(address: usize) -> Option<Module> {
    let mut found = None;
    // SAFETY: the caller's promise, for the one module that is kept.
    unsafe {
        elf::for_each_module(|headers, _| {
            found = Some(Module { headers }).filter(|module| module.contains(address));
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    };
    found
}

/// Sends the callers of these functions to the new ones, in `modules` and in any that are loaded
/// later. `None` if the system forbids the change.
///
/// # Safety
/// Each new function must be able to stand in for the old one.
pub unsafe fn replace(modules: &[Module], functions: &[Replacement]) -> Option<()> {
    // SAFETY: the caller's promise.
    unsafe {
        for function in functions {
            let mut definitions =
                modules.iter().filter_map(|module| module.definition(function.name));
            if let Some(definition) = definitions.find(|own| own.address() == Some(function.old)) {
                definition.module.redefine(&[(definition, function.new)]).then_some(())?;
            }
        }
        modules.iter().for_each(|module| module.rebind(functions));
    }
    Some(())
}

impl Module {
    /// # Safety
    /// The headers must be those of a module that stays loaded while the result is in use.
    pub unsafe fn new(headers: Headers<'static>) -> Module {
        Module { headers }
    }

    pub fn contains(&self, address: usize) -> bool {
        self.headers.loaded_at(address).is_some()
    }

    fn entry(&self, tag: u64) -> Option<usize> {
        let addresses = self.headers.first(libc::PT_DYNAMIC)?;
        // SAFETY: the dynamic section is mapped, and holds pairs of a tag and a value.
        let entries: &[[u64; 2]] =
            unsafe { std::slice::from_raw_parts(addresses.start as _, addresses.len() / 16) };
        let mut used = entries.iter().take_while(|entry| entry[0] != 0);
        used.find(|entry| entry[0] == tag).map(|entry| entry[1] as usize)
    }

    /// The loader has added the bias to these entries, unless it could not write them.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let entry = self.entry(tag)?;
        let mut addresses = [entry, entry.wrapping_add(self.headers.bias)].into_iter();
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
        // The relocations without a symbol come first, and are most of a large library's.
        let plain = self.entry(DT_RELACOUNT).unwrap_or(0);
        let tables = [(DT_RELA, DT_RELASZ, plain), (DT_JMPREL, DT_PLTRELSZ, 0)].into_iter();
        // SAFETY: the module's relocations, each with an index into its symbols and a place in its
        // segments. The rest is the caller's promise.
        unsafe {
            let relocations = tables.filter_map(|(table, bytes, skipped)| {
                let count = self.entry(bytes)? / size_of::<Elf64_Rela>();
                std::slice::from_raw_parts(self.table::<Elf64_Rela>(table)?, count).get(skipped..)
            });
            for relocation in relocations.flatten() {
                let first =
                    self.headers.bias.wrapping_add(relocation.r_offset as usize) as *mut usize;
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
                        self.overwrite(&[(place, function.new)]);
                    }
                }
            }
        }
    }

    /// Makes each of this module's definitions stand for an address, wherever the loader looks it up
    /// from now on. False if the system forbids the change.
    ///
    /// # Safety
    /// The function at each address must be able to stand in.
    pub unsafe fn redefine(&self, changes: &[(Definition, usize)]) -> bool {
        let write = |(definition, address): &(Definition, usize)| {
            // SAFETY: an entry of the module's table.
            let place = unsafe { &raw const (*definition.entry).st_value };
            (place.cast_mut().cast(), address.wrapping_sub(self.headers.bias))
        };
        // SAFETY: the entries lie in one table, and the rest is the caller's promise.
        unsafe { self.overwrite(&Vec::from_iter(changes.iter().map(write))) }
    }

    /// Writes to places in one table of this module, and leaves their pages protected as they were.
    unsafe fn overwrite(&self, writes: &[(*mut usize, usize)]) -> bool {
        let addresses = || writes.iter().map(|write| write.0.addr());
        let Some((first, last)) = addresses().min().zip(addresses().max()) else { return true };
        let page = sys::page_bytes() as usize;
        let floor = |address: usize| address / page * page;
        let Some(Segment { flags, .. }) = self.headers.loaded_at(first) else { return false };
        let is_sealed = (self.headers.first(libc::PT_GNU_RELRO))
            .is_some_and(|sealed| (floor(sealed.start)..floor(sealed.end)).contains(&first));
        let is_writable = flags & libc::PF_W != 0 && !is_sealed;
        let before = libc::PROT_READ | if flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 };
        let bytes = floor(last) - floor(first) + page;
        // SAFETY: the pages are the module's, and lose no right that they had.
        let protect = |rights| unsafe { libc::mprotect(floor(first) as _, bytes, rights) == 0 };
        if !is_writable && !protect(before | libc::PROT_WRITE) {
            return false;
        }
        // SAFETY: the places are writable now, and the caller vouches for the values.
        writes.iter().for_each(|&(place, value)| unsafe { place.write_volatile(value) });
        if !is_writable {
            protect(before);
        }
        true
    }
}

impl Definition<'_> {
    /// `None` unless it is a plain function: an indirect one has only the address of its resolver.
    pub fn address(&self) -> Option<usize> {
        // SAFETY: an entry of the module's table.
        let Elf64_Sym { st_info, st_value, .. } = unsafe { *self.entry };
        (st_info & 15 == STT_FUNC)
            .then_some(self.module.headers.bias.wrapping_add(st_value as usize))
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
