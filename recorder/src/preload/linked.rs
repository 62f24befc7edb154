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

/// Its tables are those that the loader itself has just read, so they are taken to be sound.
pub struct Module {
    pub path: &'static CStr,
    bias: usize,
    headers: &'static [Elf64_Phdr],
}

/// In the order in which the loader searches them.
///
/// # Safety
/// No module may be unloaded while the result is in use. Those loaded at start-up never are.
pub unsafe fn modules() -> Vec<Module> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader's description of a module, and the list below.
        unsafe {
            let info = &*info;
            (*all.cast::<Vec<Module>>()).push(Module {
                path: if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) },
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

    fn definition(&self, name: &CStr) -> Option<*const Elf64_Sym> {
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
                .map(|index| symbols.entries.add(index))
        }
    }

    /// The address of a function that this module exports.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        // SAFETY: an entry of the module's table.
        let value = unsafe { (*self.definition(name)?).st_value };
        Some(self.bias.wrapping_add(value as usize))
    }

    /// Makes this module's definition of `name` stand for `address`, wherever the loader looks it up
    /// from now on. False if it has none, or the system forbids the change.
    ///
    /// # Safety
    /// The function at `address` must be able to stand in, and no other thread may be running.
    pub unsafe fn redefine(&self, name: &CStr, address: usize) -> bool {
        self.definition(name).is_some_and(|place| {
            // SAFETY: an entry of the module's table, and the caller's promise.
            unsafe {
                let st_info = (*place).st_info & 0xf0 | STT_FUNC;
                let st_value = address.wrapping_sub(self.bias) as u64;
                self.overwrite(place.cast_mut(), Elf64_Sym { st_info, st_value, ..*place })
            }
        })
    }

    /// Points the references that the loader has already bound to `from` at the new addresses.
    ///
    /// # Safety
    /// As for [`Module::redefine`].
    pub unsafe fn rebind(&self, from: &Module, functions: &[(&CStr, usize)]) {
        let Some(symbols) = self.symbols() else { return };
        for (table, bytes) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            let Some((table, bytes)) = self.table::<Elf64_Rela>(table).zip(self.entry(bytes))
            else {
                continue;
            };
            // SAFETY: the module's relocations, each with an index into its symbols and a place in
            // its segments. The rest is the caller's promise.
            unsafe {
                for relocation in std::slice::from_raw_parts(table, bytes / size_of::<Elf64_Rela>())
                {
                    let place = self.bias.wrapping_add(relocation.r_offset as usize) as *mut usize;
                    if let index @ 1.. = (relocation.r_info >> 32) as usize
                        && place.is_aligned()
                        && self.contains(place.addr())
                        && from.contains(*place)
                        && let Some(new) = functions.iter().find(|new| new.0 == symbols.name(index))
                    {
                        self.overwrite(place, new.1);
                    }
                }
            }
        }
    }

    /// Writes to a place in this module, and leaves its pages protected as they were.
    unsafe fn overwrite<T>(&self, place: *mut T, value: T) -> bool {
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
        let (start, bytes) = (floor(address), address + size_of::<T>() - floor(address));
        // SAFETY: the pages are the module's, and lose no right that they had.
        let protect = |rights| unsafe { libc::mprotect(start as *mut c_void, bytes, rights) == 0 };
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
