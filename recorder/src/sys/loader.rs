//! Questions for the dynamic loader. They take its lock, and leave no error for the host's next
//! `dlerror`.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::published::Published;

/// Passes on what the loader returned. If that is null, its error is forgotten.
fn quietly(result: *mut c_void) -> *mut c_void {
    // SAFETY: `dlerror` has no preconditions.
    while result.is_null() && !unsafe { libc::dlerror() }.is_null() {}
    result
}

/// The address of a global symbol, or null.
pub fn find_symbol(name: &CStr) -> *mut c_void {
    symbol_in(None, name)
}

/// The address of a symbol of a library that is loaded already or of what it links, or null. The
/// library then stays loaded.
pub fn symbol_in(library: Option<&CStr>, name: &CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and the handle is the loader's.
    quietly(unsafe {
        match library.map(|path| libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)) {
            Some(handle) if handle.is_null() => handle,
            handle => libc::dlsym(handle.unwrap_or(libc::RTLD_DEFAULT), name.as_ptr()),
        }
    })
}

/// [`symbol_in`] for a function.
///
/// # Safety
/// `F` must be the function's pointer type.
pub unsafe fn function<F>(library: Option<&CStr>, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe { as_function(symbol_in(library, name)) }
}

/// Set where this library was loaded late, and so is not in the loader's order. It finds the
/// definition that the program has been using.
pub static FIND_NEXT: Published<fn(&CStr) -> Option<usize>> = Published::empty();

/// The definition of a function that this library's own stands in front of.
///
/// # Safety
/// As for [`function`].
pub unsafe fn next_function<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string, and the rest is the caller's promise.
    unsafe {
        as_function(match FIND_NEXT.get() {
            Some(find) => find(name)? as *mut c_void,
            None => quietly(libc::dlsym(libc::RTLD_NEXT, name.as_ptr())),
        })
    }
}

unsafe fn as_function<F>(address: *mut c_void) -> Option<F> {
    // SAFETY: the caller vouches for `F`.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// The name and the addresses of the exported symbol at `address`.
pub fn symbol_at(address: *const c_void) -> Option<(String, Range<usize>)> {
    const WANT_SYMBOL: c_int = 1;
    type Describe = unsafe extern "C" fn(
        *const c_void,
        *mut libc::Dl_info,
        *mut *const libc::Elf64_Sym,
        c_int,
    ) -> c_int;
    let (mut info, mut symbol) = (MaybeUninit::<libc::Dl_info>::uninit(), std::ptr::null());
    // SAFETY: this is the type of `dladdr1`, which fills both when it succeeds. With no symbol
    // there is no name.
    unsafe {
        let describe = function::<Describe>(None, c"dladdr1")?;
        let is_found = describe(address, info.as_mut_ptr(), &mut symbol, WANT_SYMBOL) != 0;
        let (symbol, info) = (symbol.as_ref().filter(|_| is_found)?, info.assume_init());
        let start = info.dli_saddr.addr();
        let name = CStr::from_ptr(info.dli_sname).to_string_lossy().into_owned();
        Some((name, start..start + symbol.st_size as usize))
    }
}

/// The addresses of a global symbol; empty if there is none.
pub fn extent_of(name: &CStr) -> Range<usize> {
    symbol_at(find_symbol(name)).map_or(0..0, |(_, extent)| extent)
}

/// The path of the module at `address`, as the loader has it.
pub fn file_at(address: usize) -> Option<CString> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, with a name that the loader keeps.
    unsafe {
        let info =
            (libc::dladdr(address as _, info.as_mut_ptr()) != 0).then(|| info.assume_init())?;
        (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname).to_owned())
    }
}

/// The words of a `pthread_mutex_t`.
pub const MUTEX_WORDS: usize = 5;

/// Which word of `_rtld_global` begins the mutex that the loader holds while it loads a library.
///
/// That state has no fixed layout. But in every version, its count of namespaces is followed by two
/// recursive mutexes, and no others stand side by side.
pub fn loader_lock_word(state: &[u64]) -> Option<usize> {
    let is_recursive = |mutex: &[u64]| mutex[2..] == [libc::PTHREAD_MUTEX_RECURSIVE as u64, 0, 0];
    let is_there =
        |own: &[u64]| (1..=16).contains(&own[0]) && own[1..].chunks(MUTEX_WORDS).all(is_recursive);
    Some(state.windows(1 + 2 * MUTEX_WORDS).position(is_there)? + 1)
}
