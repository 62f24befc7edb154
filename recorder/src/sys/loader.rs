//! Questions for the dynamic loader. They take its lock, and leave no error for the host's next
//! `dlerror`.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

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

/// The definition of a function that this library's own stands in front of.
///
/// # Safety
/// As for [`function`].
pub unsafe fn next_function<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string, and the rest is the caller's promise.
    unsafe { as_function(quietly(libc::dlsym(libc::RTLD_NEXT, name.as_ptr()))) }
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
