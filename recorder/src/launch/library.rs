//! Puts the preload library, which travels inside the executable, where the loader can find it.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::options::LIBRARY_PREFIX as PREFIX;
use crate::sys;

pub const LIBRARY: &[u8] = include_bytes!(env!("POOLSCOPE_PRELOAD_PATH"));

/// The library's path: in `preferred` if the loader can use it there, else in a directory of this
/// user's that everybody can read, since a recorded service may change its user.
pub fn install(preferred: Option<&Path>) -> io::Result<PathBuf> {
    let is_usable = |path: &Path| {
        path.is_absolute()
            && !path.as_os_str().as_bytes().iter().any(|b| b" :$".contains(b))
            && !sys::forbids_executing(path)
    };
    if let Some(directory) = preferred.filter(|directory| is_usable(directory)) {
        return install_in(directory);
    }
    let home_cache = std::env::home_dir().map(|home| home.join(".cache"));
    let mut parents: Vec<PathBuf> =
        [Some(std::env::temp_dir()), Some("/var/tmp".into()), home_cache]
            .into_iter()
            .flatten()
            .collect();
    // Only root can become another user, who must then be able to reach the library.
    let is_closed = |path: &Path| path.metadata().is_ok_and(|found| found.mode() & 0o001 == 0);
    parents.sort_by_key(|parent| sys::user_id() == 0 && parent.ancestors().any(is_closed));
    let mut outcome = Err(io::Error::other("no temporary directory allows executable files"));
    for parent in parents.into_iter().filter(|parent| is_usable(parent)) {
        outcome = own_directory(&parent).and_then(|directory| install_in(&directory));
        if outcome.is_ok() {
            break;
        }
    }
    outcome.map_err(|error| {
        io::Error::new(error.kind(), format!("the preload library has no place: {error}"))
    })
}

/// A directory that no other user can have put a library in.
fn own_directory(parent: &Path) -> io::Result<PathBuf> {
    let directory = parent.join(format!("poolscope-{}", sys::user_id()));
    if DirBuilder::new().mode(0o755).create(&directory).is_ok() {
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    }
    let found = fs::symlink_metadata(&directory)?;
    let is_own = found.is_dir() && found.uid() == sys::user_id() && found.mode() & 0o022 == 0;
    if is_own { Ok(directory) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Each build has its own name, so that a running job keeps the library that it started with.
pub fn file_name() -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    format!("{PREFIX}{:016x}.so", hasher.finish())
}

fn install_in(directory: &Path) -> io::Result<PathBuf> {
    let path = directory.join(file_name());
    if !fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY) {
        let draft = path.with_extension(format!("{:x}", sys::random()));
        let written = fs::write(&draft, LIBRARY)
            .and_then(|()| fs::set_permissions(&draft, Permissions::from_mode(0o755)));
        written
            .and_then(|()| fs::rename(&draft, &path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
    }
    Ok(path)
}

/// `LD_PRELOAD` with `library` in front of what it has now, less any other build of ours.
pub fn preload_variable(library: &Path) -> (&'static str, OsString) {
    let inherited = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let is_other = |entry: &&[u8]| {
        entry
            .rsplit(|&byte| byte == b'/')
            .next()
            .is_some_and(|name| !name.is_empty() && !name.starts_with(PREFIX.as_bytes()))
    };
    let others = inherited.as_bytes().split(|byte| b" :".contains(byte)).filter(is_other);
    let entries: Vec<&[u8]> =
        std::iter::once(library.as_os_str().as_bytes()).chain(others).collect();
    ("LD_PRELOAD", OsString::from_vec(entries.join(&b':')))
}
