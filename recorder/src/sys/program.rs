//! Looks at a program's file, to tell whether the preload library can be loaded into it.
//!
//! This runs just before an `exec`, perhaps in a `vfork` child or a signal handler. So it does not
//! allocate, and it uses little stack.

use std::ffi::CStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use super::sandbox::{Need, allows};

/// The kernel follows this many `#!` lines.
const MAX_SCRIPTS: usize = 5;
/// The names of the symbol versions that a library needs or offers are within this much of it.
const VERSIONS_WITHIN_BYTES: u64 = 512 << 10;
const MACHINE: Option<u16> = if cfg!(target_arch = "x86_64") {
    Some(libc::EM_X86_64)
} else if cfg!(target_arch = "aarch64") {
    Some(libc::EM_AARCH64)
} else {
    None
};

/// Why a program cannot have the preload library.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Static,
    /// It is setuid or setgid, or has capabilities.
    Privileged,
    /// Its loader would complain of the library, or refuse to start the program.
    OtherLibc,
}

/// A path on the stack. A longer one is not looked at.
#[derive(Clone)]
pub struct ShortPath([u8; 768]);

impl ShortPath {
    pub fn joined(parts: &[&[u8]]) -> Option<ShortPath> {
        let (mut path, mut length) = (ShortPath([0; _]), 0);
        for part in parts {
            path.0.get_mut(length..length + part.len())?.copy_from_slice(part);
            length += part.len();
        }
        (length < path.0.len()).then_some(path)
    }

    /// The file that `execvp` would run, where `search` is the value of `PATH`.
    pub fn search(name: &[u8], search: Option<&[u8]>) -> Option<ShortPath> {
        if name.contains(&b'/') {
            return ShortPath::joined(&[name]);
        }
        let directories = search.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':');
        let inside = |directory: &[u8]| {
            ShortPath::joined(&[if directory.is_empty() { b"." } else { directory }, b"/", name])
        };
        directories
            .filter_map(inside)
            .find(|path| may(path.as_c_str(), libc::X_OK) && status(path.as_c_str()).is_some())
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }

    /// The directory with its last slash, and the name in it.
    fn split(&self) -> (&[u8], &[u8]) {
        let bytes = self.as_c_str().to_bytes();
        bytes.split_at(bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
    }

    /// What this points at, if it is a symbolic link.
    pub fn target(&self) -> Option<ShortPath> {
        let mut link = [0u8; 512];
        // SAFETY: the path is a C string, and the kernel writes at most the buffer's length.
        let length =
            unsafe { libc::readlink(self.0.as_ptr().cast(), link.as_mut_ptr().cast(), link.len()) };
        let link = link.get(..usize::try_from(length).ok()?)?;
        ShortPath::joined(&[if link.starts_with(b"/") { b"" } else { self.split().0 }, link])
    }
}

/// The preload library, and what is known about where it works.
pub struct Library<'a> {
    pub path: &'a CStr,
    /// The [`identity`] of a loader that has loaded it.
    pub loader: Option<(u64, u64)>,
}

impl Library<'_> {
    /// False under another root, or as a user from whom its directory is closed.
    pub fn is_readable(&self) -> bool {
        may(self.path, libc::R_OK)
    }

    /// `None` also if the file cannot be read, or is of an unknown kind.
    pub fn obstacle_in(&self, program: &ShortPath) -> Option<Obstacle> {
        let mut path = program.clone();
        for _ in 0..MAX_SCRIPTS {
            if is_privileged(path.as_c_str())? {
                return Some(Obstacle::Privileged);
            }
            let (file, mut start) = (open(path.as_c_str())?, [0; 256]);
            file.read_at(&mut start, 0).ok()?;
            let Some(line) = start.strip_prefix(b"#!") else {
                return self.obstacle_in_elf(&file, &start, &mut path);
            };
            let mut words = line.split(|byte| b" \t\n\0".contains(byte));
            path = ShortPath::joined(&[words.find(|word| !word.is_empty())?])?;
        }
        None
    }

    fn obstacle_in_elf(
        &self,
        file: &File,
        header: &[u8],
        path: &mut ShortPath,
    ) -> Option<Obstacle> {
        let field = |bytes: &[u8], at: usize, width: usize| {
            bytes[at..at + width].iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let machine = MACHINE.filter(|_| header.starts_with(b"\x7fELF"))?;
        if header[libc::EI_CLASS] != libc::ELFCLASS64 || field(header, 18, 2) != machine.into() {
            return Some(Obstacle::OtherLibc);
        }
        let mut segment = [0; size_of::<libc::Elf64_Phdr>()];
        for index in 0..field(header, 56, 2) {
            let offset = field(header, 32, 8).checked_add(index * segment.len() as u64)?;
            file.read_exact_at(&mut segment, offset).ok()?;
            if field(&segment, 0, 4) == libc::PT_INTERP.into() {
                path.0.fill(0);
                let name = path.0.get_mut(..field(&segment, 32, 8) as usize)?;
                file.read_exact_at(name, field(&segment, 8, 8)).ok()?;
                return self.obstacle_in_loader(path);
            }
        }
        // A loader names no loader either, and can be run as a command.
        let name = path.split().1;
        let is_loader = name.starts_with(b"ld") && name.windows(3).any(|part| part == b".so");
        let is_known = self.loader.is_some() && identity(path.as_c_str()) == self.loader;
        if is_loader || is_known { self.obstacle_in_loader(path) } else { Some(Obstacle::Static) }
    }

    fn obstacle_in_loader(&self, loader: &mut ShortPath) -> Option<Obstacle> {
        if Some(identity(loader.as_c_str())?) == self.loader {
            return None;
        }
        let others: [&[u8]; 3] = [b"ld-musl", b"ld64-uClibc", b"linker"];
        if others.iter().any(|name| loader.split().1.starts_with(name)) {
            return Some(Obstacle::OtherLibc);
        }
        // glibc's loader and its libc are installed side by side.
        for _ in 0..8 {
            let Some(target) = loader.target() else { break };
            *loader = target;
        }
        *loader = ShortPath::joined(&[loader.split().0, b"libc.so.6"])?;
        (newest_glibc(loader.as_c_str())? < newest_glibc(self.path)?).then_some(Obstacle::OtherLibc)
    }
}

/// The device and the inode of a regular file.
pub fn identity(path: &CStr) -> Option<(u64, u64)> {
    status(path).map(|found| (found.st_dev, found.st_ino))
}

/// `None` unless it is a regular file.
fn status(path: &CStr) -> Option<libc::stat> {
    let mut found = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `stat` fills `found` when it returns 0.
    let found = unsafe {
        (libc::stat(path.as_ptr(), found.as_mut_ptr()) == 0).then(|| found.assume_init())
    };
    found.filter(|found| found.st_mode & libc::S_IFMT == libc::S_IFREG)
}

fn may(path: &CStr, what: libc::c_int) -> bool {
    // SAFETY: the path is a C string.
    !allows(Need::Permissions) || unsafe { libc::access(path.as_ptr(), what) == 0 }
}

fn is_privileged(path: &CStr) -> Option<bool> {
    let has_set_id = status(path)?.st_mode & (libc::S_ISUID | libc::S_ISGID) != 0;
    let name = c"security.capability";
    // SAFETY: both are C strings, and with no buffer the call only returns a length.
    let length =
        || unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), std::ptr::null_mut(), 0) };
    Some(has_set_id || (allows(Need::Permissions) && length() > 0))
}

/// `File::open` would copy a long path to the heap.
fn open(path: &CStr) -> Option<File> {
    // SAFETY: the path is a C string. The descriptor is new, and the `File` is its only owner.
    unsafe {
        let descriptor =
            libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))
    }
}

/// The highest N of the versions `GLIBC_2.N` that a library names.
#[inline(never)]
fn newest_glibc(path: &CStr) -> Option<u8> {
    const PREFIX: &[u8] = b"GLIBC_2.";
    const NAME_BYTES: usize = PREFIX.len() + 2;
    let version = |name: &[u8]| match *name.strip_prefix(PREFIX)? {
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9'] => Some((tens - b'0') * 10 + (ones - b'0')),
        _ => None,
    };
    let (file, mut buffer, mut newest) = (open(path)?, [0; 1024], None);
    for offset in (0..VERSIONS_WITHIN_BYTES).step_by(buffer.len() - NAME_BYTES) {
        let length = file.read_at(&mut buffer, offset).ok()?;
        let found = buffer[..length].windows(NAME_BYTES).filter_map(version).max();
        // The names stand together.
        if length == 0 || (found.is_none() && newest.is_some()) {
            break;
        }
        newest = newest.max(found);
    }
    newest
}
