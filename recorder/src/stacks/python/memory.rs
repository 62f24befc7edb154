//! Reads fields of the interpreter's objects.

use std::mem::MaybeUninit;

use crate::sys::{self, Need};

/// A type for which any bytes are a valid value.
pub trait Integer: Copy {}
impl Integer for u8 {}
impl Integer for u16 {}
impl Integer for u32 {}
impl Integer for i32 {}
impl Integer for usize {}

/// How the interpreter's memory may be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Stable,
    /// Stable while the walk is counted among those that the interpreter's end waits for.
    Watched,
    /// It may be freed meanwhile, so the kernel does the reading, at a microsecond a time.
    Fleeting,
}

impl Memory {
    /// `None` for a field of a null object.
    ///
    /// # Safety
    /// Unless this is `Fleeting`, `address` must be in a null object or in one that is alive.
    #[inline(always)]
    pub unsafe fn read<T: Integer>(self, address: usize) -> Option<T> {
        if address < 4096 {
            return None;
        }
        if self == Memory::Fleeting {
            return read_through_kernel(address);
        }
        // SAFETY: the caller's promise.
        Some(unsafe { (address as *const T).read_unaligned() })
    }

    /// # Safety
    /// As for [`Memory::read`].
    #[inline(always)]
    pub unsafe fn field(self, object: usize, offset: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.read(object.wrapping_add(offset)) }
    }
}

#[cold]
#[inline(never)]
fn read_through_kernel<T: Integer>(address: usize) -> Option<T> {
    if !sys::allows(Need::ReadOwnMemory) {
        return None;
    }
    let (mut value, iov_len) = (MaybeUninit::<T>::uninit(), size_of::<T>());
    let to = libc::iovec { iov_base: value.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: address as *mut _, iov_len };
    // SAFETY: the kernel checks the address, and has filled `value` if it reports the full length.
    unsafe {
        let read =
            sys::preserving_errno(|| libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0));
        (read == iov_len as isize).then(|| value.assume_init())
    }
}
