//! What else the program was linked with: a Python interpreter, or a sanitizer.

// The loader fills these in, or leaves them 0. A `dlsym` that fails would allocate in every program.
std::arch::global_asm!(
    ".weak Py_GetVersion, __sanitizer_get_allocated_size",
    ".pushsection .data.rel.ro,\"aw\"",
    ".balign 8",
    ".globl poolscope_python, poolscope_sanitizer",
    ".hidden poolscope_python, poolscope_sanitizer",
    "poolscope_python: .quad Py_GetVersion",
    "poolscope_sanitizer: .quad __sanitizer_get_allocated_size",
    ".popsection",
);

unsafe extern "C" {
    safe static poolscope_python: usize;
    safe static poolscope_sanitizer: usize;
}

pub fn started_with_python() -> bool {
    poolscope_python != 0
}

/// A sanitizer allocates before the libc functions that it stands in front of can be called.
pub fn is_sanitized() -> bool {
    poolscope_sanitizer != 0
}

/// AddressSanitizer would end a program that has any library in front of its own.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
