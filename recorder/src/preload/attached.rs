//! This library in a process that was already running: links the program's calls to the hooks when
//! `attach` or the Python package asks, and takes the links out again once `attach` has gone.
//!
//! Both are done under the loader's lock, so no library is half loaded or goes away meanwhile.
//! Leaving needs no help from outside: the first hook that can have the lock does it. The library
//! itself stays, because the program may have kept the address of a hook.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::ControlFlow;
use std::os::fd::FromRawFd;

use poolscope_schema::Fact;
use poolscope_schema::fact::{Cause, Unseen};
use poolscope_schema::note::Ending;

use super::elf::{self, Module, Replacement};
use super::heap::{allocator, late};
use super::{endings, lookout, mappings, sandbox};
use crate::stacks::python;
use crate::sys::elf::{Headers, for_each_module};
use crate::sys::thread::Entered;
use crate::sys::{self, Need, Published};
use crate::writer::attached::{self, LOADED_NAME, LOADING_PATH, Request};
use crate::writer::current;

/// What is replaced besides the heap's functions.
const OTHERS: [&CStr; 12] = [
    c"munmap", c"shmdt", c"mremap", c"mmap", c"mmap64", c"sbrk", c"brk", c"shmat", c"_exit",
    c"_Exit", c"prctl", c"syscall",
];

/// The public start of the loader's record of a module.
#[repr(C)]
pub struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: usize,
    next: *const LinkMap,
    previous: *const LinkMap,
}

/// The loader's list of modules, and its lock.
struct Loader {
    lock: usize,
    own: usize,
    /// The word of a record that points at the program headers. Their count is two words further.
    headers_word: usize,
}

struct Links {
    functions: Vec<Replacement>,
    has_heap: bool,
}

static LOADER: Published<Loader> = Published::empty();
static LINKS: Published<Links> = Published::empty();

/// True if `attach` is loading this library, which then takes its lasting name. For the constructor.
pub fn is_being_loaded() -> bool {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds. The name is the loader's own copy on the heap,
    // and is longer than the one that takes its place.
    unsafe {
        if libc::dladdr(is_being_loaded as *const c_void, info.as_mut_ptr()) == 0 {
            return false;
        }
        let name = info.assume_init().dli_fname;
        let is_late = CStr::from_ptr(name).to_bytes().starts_with(LOADING_PATH.as_bytes());
        if is_late {
            const _: () = assert!(LOADED_NAME.count_bytes() <= LOADING_PATH.len());
            name.cast_mut().copy_from(LOADED_NAME.as_ptr(), LOADED_NAME.count_bytes() + 1);
        }
        is_late
    }
}

impl Loader {
    /// # Safety
    /// `own` must be this library's record, and the caller must hold the lock.
    unsafe fn get(lock: usize, own: *const LinkMap) -> Option<&'static Loader> {
        if LOADER.get().is_none() {
            // SAFETY: the caller's promise.
            LOADER.set(Some(Box::leak(Box::new(unsafe { Loader::find(lock, own) }?))));
        }
        LOADER.get()
    }

    /// Finds the private fields by their values in this library's record. `dl_iterate_phdr` is of no
    /// use later: a `fork` on another thread would leave its lock held in the child for good.
    ///
    /// # Safety
    /// `own` must be this library's record.
    unsafe fn find(lock: usize, own: *const LinkMap) -> Option<Loader> {
        /// A record is longer than this in every version.
        const WORDS: usize = 112;
        let mut table: &[libc::Elf64_Phdr] = &[];
        // SAFETY: the caller's promise. Only this library's headers are kept.
        unsafe {
            for_each_module(|headers, _| {
                if headers.bias == (*own).bias {
                    table = headers.table;
                }
                ControlFlow::Continue(())
            });
            let words = std::slice::from_raw_parts(own.cast::<usize>(), WORDS);
            let is_there = |three: &[usize]| {
                three[0] == table.as_ptr().addr() && usize::from(three[2] as u16) == table.len()
            };
            let headers_word = words.windows(3).position(is_there)?;
            Some(Loader { lock, own: own.expose_provenance(), headers_word })
        }
    }

    /// # Safety
    /// `map` must be in the list, and the caller must hold the lock while the result is in use.
    unsafe fn module(&self, map: *const LinkMap) -> Module {
        // SAFETY: the caller's promise, and `find` has checked the layout.
        unsafe {
            let field = map.cast::<usize>().add(self.headers_word);
            let count = usize::from(*field.add(2) as u16);
            let table =
                if count == 0 { &[] } else { std::slice::from_raw_parts(*field as _, count) };
            Module::new(Headers { bias: (*map).bias, table })
        }
    }

    /// In the order of loading, which begins with the executable.
    ///
    /// # Safety
    /// The caller must hold the lock while the result is in use.
    unsafe fn modules(&self) -> Vec<Module> {
        // SAFETY: the list changes only under the lock.
        unsafe {
            let own = (self.own as *const LinkMap).as_ref();
            let first = std::iter::successors(own, |map| map.previous.as_ref()).last();
            let maps = std::iter::successors(first, |map| map.next.as_ref());
            maps.map(|map| self.module(map as *const LinkMap)).collect()
        }
    }

    /// Does `work` under the lock, unless the loader is at work on any thread, this one included.
    fn if_idle(&self, work: impl FnOnce(&[Module])) {
        let lock = self.lock as *mut libc::pthread_mutex_t;
        // SAFETY: `attach` has found this recursive mutex. Its second field counts how often its
        // owner holds it.
        unsafe {
            if libc::pthread_mutex_trylock(lock) == 0 {
                if *lock.cast::<u32>().add(1) == 1 {
                    work(&self.modules());
                }
                libc::pthread_mutex_unlock(lock);
            }
        }
    }
}

/// The definition that the program has been using. `dlsym` could give a stub in the executable,
/// which would lead back to the hook.
fn first_definition(name: &CStr) -> Option<usize> {
    let loader = LOADER.get()?;
    // SAFETY: functions are looked up only while the links are made, under the lock.
    let modules = unsafe { loader.modules() };
    let mut others =
        modules.iter().filter(|module| !module.contains(first_definition as *const () as usize));
    others.find_map(|module| module.definition(name))?.address()
}

/// Looks up all that the hooks need, before any of them can be reached.
fn find_links(modules: &[Module], own: &Module) -> Links {
    extern "C" fn exiting(code: c_int, _: *mut c_void) {
        current::announce(Some(Ending::Exited { code: code & 0xff }));
    }
    sys::FIND_NEXT.set(Some(&(first_definition as fn(&CStr) -> Option<usize>)));
    let mut functions = late::replacements(modules, own);
    let has_heap = !functions.is_empty();
    endings::resolve();
    mappings::resolve();
    sandbox::resolve();
    sys::at_exit(exiting);
    functions.extend(OTHERS.into_iter().filter_map(|name| {
        let (old, new) = (first_definition(name)?, own.definition(name)?.address()?);
        // The executable's own calls of a function that it defines cannot be redirected.
        (!modules.first()?.contains(old)).then_some(Replacement { name, old, new })
    }));
    Links { functions, has_heap }
}

fn unlink(modules: &[Module]) {
    let functions = LINKS.get().into_iter().flat_map(|links| &links.functions);
    let back = |own: &Replacement| Replacement { name: own.name, old: own.new, new: own.old };
    // SAFETY: the hooks only passed calls on to these functions.
    unsafe { elf::replace(modules, &functions.map(back).collect::<Vec<_>>()) };
    lookout::LOOK.set(None);
}

fn leave_if_unwanted() {
    if attached::is_wanted() {
        return;
    }
    let Some(_thread) = Entered::new() else { return };
    sys::preserving_errno(|| {
        attached::stop_if_left();
        if let Some(loader) = LOADER.get().filter(|_| sys::allows(Need::Unlink)) {
            // Another `attach` may have come before the lock was ours.
            loader.if_idle(|modules| _ = (!attached::is_wanted()).then(|| unlink(modules)));
        }
    });
}

/// Links the heap and the mappings of a program that has loaded this library itself. The links stay.
/// `None` unless its malloc is glibc's, which is the one that the constructor has found.
pub fn link_own_process(_: &Entered) -> Option<()> {
    /// What `dladdr1` tells of an address.
    fn described<T>(address: *const c_void, what: c_int) -> Option<*const T> {
        let (mut info, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: it only fills the two.
        let is_known = unsafe { libc::dladdr1(address, info.as_mut_ptr(), &mut found, what) } != 0;
        (is_known && !found.is_null()).then_some(found.cast_const().cast())
    }
    let (symbol_entry, link_map) = (1, 2);
    let state = sys::find_symbol(c"_rtld_global");
    let symbol = described::<libc::Elf64_Sym>(state, symbol_entry)?;
    let own = described::<LinkMap>(link_own_process as *const c_void, link_map)?;
    // SAFETY: the symbol's size is that of the loader's state, which other threads may be changing.
    // The modules are used only under its lock, and each hook calls the function that it replaces.
    unsafe {
        let words = (0..(*symbol).st_size as usize / 8).map(|at| state.cast::<u64>().add(at));
        let words: Vec<u64> = words.map(|word| word.read_volatile()).collect();
        let lock = state.cast::<u64>().add(sys::loader_lock_word(&words)?);
        libc::pthread_mutex_lock(lock.cast());
        let linked = Loader::get(lock.expose_provenance(), own).and_then(|loader| {
            let real = allocator::resolved().filter(|real| real.is_glibc)?;
            (first_definition(c"malloc")? == real.malloc as usize).then_some(())?;
            let modules = loader.modules();
            let links = LINKS.get_or_publish(|| find_links(&modules, &loader.module(own)));
            elf::replace(&modules, &links.functions).filter(|()| links.has_heap)
        });
        libc::pthread_mutex_unlock(lock.cast());
        linked
    }
}

/// Starts recording into `spool`. Returns 0, or an `errno`: `EBUSY` if another `attach` is recording.
///
/// # Safety
/// The caller must hold the loader's lock, and must not be inside an allocator or this library.
/// `own` must be this library's handle, and the two descriptors must be open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn poolscope_attach(
    request: &Request,
    own: *const LinkMap,
    spool: c_int,
    control: c_int,
) -> c_int {
    let Some(_thread) = Entered::new() else { return libc::EAGAIN };
    if attached::is_wanted() {
        return libc::EBUSY;
    }
    attached::stop_if_left();
    // SAFETY: the caller's promise. The descriptors stay the caller's.
    let (modules, own, [spool, control]) = unsafe {
        let Some(loader) = Loader::get(request.loader_lock as usize, own) else {
            return libc::ENOTSUP;
        };
        let files = [spool, control].map(|number| ManuallyDrop::new(File::from_raw_fd(number)));
        (loader.modules(), loader.module(own), files)
    };
    let links = LINKS.get_or_publish(|| find_links(&modules, &own));
    python::find();
    let session = match attached::prepare(request, links.has_heap, [&spool, &control]) {
        Ok(session) => session,
        Err(error) => return error.raw_os_error().unwrap_or(libc::EIO),
    };
    let older_bytes =
        late::allocated_bytes(Some(request.older_bytes).filter(|&own| own != u64::MAX));
    sys::deny(request.denied);

    // Nothing is recorded until every `free` leads to its hook.
    // SAFETY: each hook calls the function that it stands in for.
    if unsafe { elf::replace(&modules, &links.functions) }.is_none() {
        unlink(&modules);
        return libc::EACCES;
    }
    if let Some(allocator) = allocator::resolved().filter(|_| !links.has_heap) {
        let reason = "its calls cannot be redirected in a running process, so only its mappings are recorded";
        session.fact(
            None,
            Fact::Unseen(Unseen::new(Cause::OwnMalloc, allocator.library).because(reason)),
        );
    }
    attached::start(session, older_bytes);
    lookout::LOOK.set(Some(&(leave_if_unwanted as fn())));
    0
}
