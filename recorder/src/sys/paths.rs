//! The files that this process runs, as the kernel names them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A file that was replaced, as in a deployment, is named by where it was. Whoever reads what is
/// there now checks its build id.
fn where_it_was(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

pub fn executable() -> io::Result<PathBuf> {
    std::env::current_exe().map(|path| where_it_was(path.as_os_str().as_bytes()))
}

/// The file whose mapping begins at `start`. This opens a descriptor, and reads the list of mappings.
pub fn mapped_file(start: usize) -> Option<PathBuf> {
    let prefix = format!("{start:08x}-");
    let lines = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    let line = lines.map_while(Result::ok).find(|line| line.starts_with(prefix.as_bytes()))?;
    Some(where_it_was(&line[line.iter().position(|&byte| byte == b'/')?..]))
}
