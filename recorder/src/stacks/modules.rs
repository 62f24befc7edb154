//! The executable and shared libraries that stacks run through.
//!
//! After `dlclose`, another library can take a module's addresses. Nothing announces that without
//! taking the loader's lock, so a module that can be unloaded is checked whenever a stack enters it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Ehdr, Elf64_Phdr};
use poolscope_schema::note;

use crate::sys::elf::{self, Headers};
use crate::sys::{self, Published};

pub const MAX_MODULES: usize = 4096;
/// The id of the module that stands for all code outside the others.
const COMPILED_ID: usize = MAX_MODULES - 1;
/// The ELF header and the program headers are looked for in this much of a module.
const FIRST_PAGE_BYTES: usize = 4096;

/// What the loader says of the module at an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub start: usize,
    pub end: usize,
    /// The address of `.eh_frame_hdr`, or 0.
    pub frame_index: usize,
}

struct Loaded {
    placement: Placement,
    bias: usize,
    name: *const c_char,
}

pub struct Module {
    pub note: note::Module,
    pub placement: Placement,
    /// All its segments. The placement of an executable with holes between them is only one.
    pub extent: Range<usize>,
    /// What the loader added to the file's addresses.
    pub bias: usize,
    /// Where the build id is in the first page, which is sure to be readable in any other module too.
    /// Otherwise the module is known by its name.
    build_id_offset: Option<usize>,
    name: Vec<u8>,
    /// The executable, or the module that this code is in.
    pub is_permanent: bool,
    /// The preload library, whose frames are left out.
    pub is_recorder: bool,
}

static MODULES: [Published<Module>; MAX_MODULES] = [const { Published::empty() }; MAX_MODULES];
static EXECUTABLE: Published<PathBuf> = Published::empty();
/// `_dl_find_object`, which glibc has from 2.35. Unlike `dl_iterate_phdr`, it takes no lock.
static FIND_OBJECT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Call this before the first stack. Later calls, as in a forked child, stay out of the loader.
pub fn prepare() {
    static PREPARED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if !PREPARED.swap(true, Relaxed) {
        FIND_OBJECT.store(sys::find_symbol(c"_dl_find_object"), Relaxed);
        EXECUTABLE.get_or_publish(|| sys::executable().unwrap_or_default());
    }
}

/// Finds the files of the libraries that were loaded by a relative path. That reads `/proc`, so call
/// this before it is forbidden.
pub fn find_relative_paths() {
    let mut addresses = Vec::new();
    // SAFETY: the loader's name is a C string or null, and no headers are kept.
    unsafe {
        elf::for_each_module(|headers, name| {
            if !name.is_null() && ![0, b'/'].contains(&(*name.cast::<u8>())) {
                addresses.push(headers.extent().start);
            }
            ControlFlow::Continue(())
        });
    }
    addresses.into_iter().for_each(|address| _ = at(address));
}

#[inline]
pub fn by_id(id: usize) -> Option<&'static Module> {
    MODULES.get(id)?.get()
}

/// The module at `address`, which must be in a function that is running.
pub fn at(address: usize) -> Option<&'static Module> {
    let loaded = find(address)?;
    let add = |id: usize| {
        MODULES[id].get_or_publish(|| sys::preserving_errno(|| Module::new(id, &loaded)))
    };
    (0..COMPILED_ID).map(add).find(|module| module.is(&loaded))
}

/// Stands for the code that a runtime compiled while it ran.
#[cfg(target_arch = "x86_64")]
pub fn compiled() -> &'static Module {
    MODULES[COMPILED_ID].get_or_publish(|| Module {
        note: note::Module {
            id: COMPILED_ID as u32,
            path: note::COMPILED_CODE.to_owned(),
            build_id: Vec::new(),
        },
        placement: Placement { start: 0, end: 0, frame_index: 0 },
        extent: 0..0,
        bias: 0,
        build_id_offset: None,
        name: Vec::new(),
        is_permanent: false,
        is_recorder: false,
    })
}

impl Module {
    fn new(id: usize, loaded: &Loaded) -> Module {
        let (name, page) = (loaded.name(), loaded.first_page());
        let build_id = loaded.build_id();
        let path = match name {
            [] => EXECUTABLE.get().cloned(),
            [b'/', ..] => None,
            _ if !sys::may_call_kernel() => None,
            // The working directory may have changed since it was loaded.
            _ => sys::mapped_file(page.as_ptr().addr()),
        };
        let is_own =
            (loaded.placement.start..loaded.placement.end).contains(&(prepare as fn() as usize));
        Module {
            note: note::Module {
                id: id as u32,
                path: String::from_utf8_lossy(
                    path.as_ref().map_or(name, |path| path.as_os_str().as_encoded_bytes()),
                )
                .into_owned(),
                build_id: build_id.unwrap_or_default().to_vec(),
            },
            placement: loaded.placement,
            extent: Some(Headers { bias: loaded.bias, table: loaded.headers() }.extent())
                .filter(|extent| extent.contains(&loaded.placement.start))
                .unwrap_or(loaded.placement.start..loaded.placement.end),
            bias: loaded.bias,
            build_id_offset: build_id
                .filter(|id| page.as_ptr_range().contains(&id.as_ptr_range().end))
                .map(|id| id.as_ptr().addr() - page.as_ptr().addr()),
            name: name.to_vec(),
            is_permanent: name.is_empty() || is_own || name.ends_with(b"/libc.so.6"),
            is_recorder: is_own && cfg!(feature = "preload"),
        }
    }

    fn is(&self, loaded: &Loaded) -> bool {
        self.placement == loaded.placement
            && match self.build_id_offset {
                Some(offset) => loaded.first_page()[offset..].starts_with(&self.note.build_id),
                None => loaded.name() == self.name,
            }
    }

    /// True if this is still the module at `address`, which must be in a function that is running.
    #[inline]
    pub fn is_at(&self, address: usize) -> bool {
        self.is_permanent
            || find(address).map_or(self.note.id as usize == COMPILED_ID, |loaded| self.is(&loaded))
    }
}

impl Loaded {
    fn name(&self) -> &[u8] {
        // SAFETY: the loader keeps the name while the module is loaded, and one of its functions is
        // running on this thread.
        if self.name.is_null() { &[] } else { unsafe { CStr::from_ptr(self.name) }.to_bytes() }
    }

    fn first_page(&self) -> &[u8] {
        // SAFETY: as in `name`. A module's lowest page is mapped and readable.
        unsafe {
            std::slice::from_raw_parts(
                (self.placement.start & !(FIRST_PAGE_BYTES - 1)) as *const u8,
                FIRST_PAGE_BYTES,
            )
        }
    }

    /// A library's are in its first page, which mirrors the start of its file. An executable with
    /// holes between its segments is placed segment by segment, so its first page may be any.
    fn headers(&self) -> &[Elf64_Phdr] {
        // SAFETY: the kernel tells every program where its headers are mapped.
        let program = unsafe {
            let [table, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| libc::getauxval(key));
            std::slice::from_raw_parts(table as *const Elf64_Phdr, count as usize)
        };
        let place = Headers { bias: self.bias, table: program }.first(libc::PT_PHDR);
        if self.name().is_empty() && place.is_some_and(|at| at.start == program.as_ptr().addr()) {
            return program;
        }
        let page = self.first_page();
        // SAFETY: both are plain numbers, for which any bytes will do.
        unsafe {
            let own = &*page.as_ptr().cast::<Elf64_Ehdr>();
            let table = page.get(own.e_phoff as usize..).filter(|_| page.starts_with(b"\x7fELF"));
            match table.unwrap_or_default().align_to::<Elf64_Phdr>() {
                ([], headers, _) => &headers[..headers.len().min(own.e_phnum.into())],
                _ => &[],
            }
        }
    }

    /// `patchelf`, which most wheels have been through, moves it far from the first page.
    fn build_id(&self) -> Option<&[u8]> {
        let headers = Headers { bias: self.bias, table: self.headers() };
        let is_readable = |notes: &Range<usize>| {
            let load = headers.loaded_at(notes.start);
            load.is_some_and(|load| load.flags & libc::PF_R != 0 && notes.end <= load.addresses.end)
        };
        let notes = headers.segments(libc::PT_NOTE).map(|segment| segment.addresses);
        notes.filter(is_readable).find_map(|notes| {
            // SAFETY: as in `name`, and the notes lie in a readable segment.
            build_id_among(unsafe { std::slice::from_raw_parts(notes.start as _, notes.len()) })
        })
    }
}

fn find(address: usize) -> Option<Loaded> {
    #[repr(C)]
    struct Found {
        flags: u64,
        start: usize,
        end: usize,
        /// A `link_map`, which starts with the bias and the name.
        map: *const [usize; 2],
        frame_index: usize,
        reserved: [u64; 8],
    }
    let function = FIND_OBJECT.load(Relaxed);
    if function.is_null() {
        return find_by_iterating(address);
    }
    let mut found = std::mem::MaybeUninit::<Found>::zeroed();
    // SAFETY: this is the function's type and its result's layout on 64-bit glibc. It fills the
    // result when it returns 0.
    unsafe {
        let function: unsafe extern "C" fn(usize, *mut Found) -> c_int =
            std::mem::transmute(function);
        (function(address, found.as_mut_ptr()) == 0).then(|| {
            let Found { start, end, map, frame_index, .. } = *found.assume_init_ref();
            Loaded {
                placement: Placement { start, end, frame_index },
                bias: (*map)[0],
                name: (*map)[1] as *const c_char,
            }
        })
    }
}

fn find_by_iterating(address: usize) -> Option<Loaded> {
    let mut found = None;
    let visit = |headers: Headers, name| {
        let Range { start, end } = headers.extent();
        if !(start..end).contains(&address) {
            return ControlFlow::Continue(());
        }
        let frame_index = headers.first(libc::PT_GNU_EH_FRAME).map_or(0, |index| index.start);
        let placement = Placement { start, end, frame_index };
        found = Some(Loaded { placement, bias: headers.bias, name });
        ControlFlow::Break(())
    };
    // SAFETY: no headers are kept.
    unsafe { elf::for_each_module(visit) };
    found
}

fn build_id_among(mut notes: &[u8]) -> Option<&[u8]> {
    const NT_GNU_BUILD_ID: usize = 3;
    loop {
        let (head, rest) = notes.split_first_chunk::<12>()?;
        let number = |index: usize| u32::from_ne_bytes(head.as_chunks().0[index]) as usize;
        let (name, rest) = rest.split_at_checked(number(0).next_multiple_of(4))?;
        if number(2) == NT_GNU_BUILD_ID && name == b"GNU\0" {
            return rest.get(..number(1));
        }
        notes = rest.get(number(1).next_multiple_of(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_asking_the_loader_agree() {
        prepare();
        for address in [prepare as fn() as usize, sys::find_symbol(c"qsort").addr()] {
            let (fast, slow) = (find(address).unwrap(), find_by_iterating(address).unwrap());
            assert_eq!(
                (fast.bias, fast.name(), fast.placement.frame_index),
                (slow.bias, slow.name(), slow.placement.frame_index)
            );
            assert!(slow.build_id().is_some_and(|id| id.len() >= 8));
        }
    }
}
