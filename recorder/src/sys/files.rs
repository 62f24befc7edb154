//! Files and file systems.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Gives `file` its blocks now. Writing through a mapping to a hole raises `SIGBUS` on a full disk.
pub fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

pub fn c_path(path: &Path) -> Option<CString> {
    CString::new(path.as_os_str().as_bytes()).ok()
}

/// The magic number of the file system that holds `path`.
pub fn file_system(path: &Path) -> Option<u32> {
    let mut found = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `statfs` fills `found` when it returns 0.
    unsafe {
        (libc::statfs(c_path(path)?.as_ptr(), found.as_mut_ptr()) == 0)
            .then(|| found.assume_init().f_type as u32)
    }
}

pub fn forbids_executing(path: &Path) -> bool {
    let mut found = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: `statvfs` fills `found` when it returns 0.
    c_path(path).is_some_and(|path| unsafe {
        libc::statvfs(path.as_ptr(), found.as_mut_ptr()) == 0
            && found.assume_init().f_flag & libc::ST_NOEXEC != 0
    })
}

/// A file that can be read each time that `path` has been written.
pub fn watch_for_writes(path: &Path) -> Option<File> {
    let path = c_path(path)?;
    // SAFETY: the descriptor is new, and the `File` is its only owner.
    unsafe {
        let descriptor =
            Some(libc::inotify_init1(libc::IN_CLOEXEC)).filter(|&descriptor| descriptor >= 0)?;
        let changes = <File as std::os::fd::FromRawFd>::from_raw_fd(descriptor);
        (libc::inotify_add_watch(descriptor, path.as_ptr(), libc::IN_MODIFY) >= 0)
            .then_some(changes)
    }
}

/// A lock on the whole file, of the kind that belongs to an open file and is apart from `flock`.
fn whole_file_lock(file: &File, command: libc::c_int, kind: libc::c_int) -> Option<libc::flock> {
    // SAFETY: zeroes are a valid `flock`, which is all that the call reads and writes.
    unsafe {
        let mut lock = libc::flock { l_type: kind as _, ..std::mem::zeroed() };
        (libc::fcntl(file.as_raw_fd(), command, &raw mut lock) == 0).then_some(lock)
    }
}

/// Marks a file as in use for as long as this open file, or any mapping of it, lasts in any process.
pub fn mark_in_use(file: &File) {
    whole_file_lock(file, libc::F_OFD_SETLK, libc::F_RDLCK);
}

pub fn is_marked_in_use(file: &File) -> bool {
    whole_file_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK)
        .is_some_and(|lock| lock.l_type != libc::F_UNLCK as libc::c_short)
}

/// A file in memory that another user can be given. It holds `start` and then zeroes, and nobody can
/// change its size. With a `start`, nobody can change its content either.
pub fn memory_file(name: &str, start: &[u8], bytes: u64) -> io::Result<File> {
    let (name, flags) = (CString::new(name)?, libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    // SAFETY: the name is a C string. The descriptor is new, and the `File` is its only owner.
    let mut file = unsafe {
        match libc::syscall(libc::SYS_memfd_create, name.as_ptr(), flags) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => <File as std::os::fd::FromRawFd>::from_raw_fd(descriptor as _),
        }
    };
    io::Write::write_all(&mut file, start)?;
    file.set_len(bytes)?;
    let content = if start.is_empty() { 0 } else { libc::F_SEAL_WRITE };
    let seals = libc::F_SEAL_SEAL | libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | content;
    // SAFETY: the descriptor is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}
