//! The files that this process runs, as the kernel names them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A file that was replaced, as in a deployment, is named by where it was. Whoever reads what is
/// there now checks its build id.
fn where_it_was(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

pub fn executable() -> io::Result<PathBuf> {
    // SAFETY: `getauxval` has no preconditions.
    let [loader, headers] =
        [libc::AT_BASE, libc::AT_PHDR].map(|key| unsafe { libc::getauxval(key) });
    // Where the loader is run as a command, the kernel takes it for the program and loads no other.
    // The loader then puts in the headers of the program that it has loaded.
    if let Some(program) = (loader == 0).then(|| mapped_file(headers as usize)).flatten() {
        return Ok(program);
    }
    std::env::current_exe().map(|path| where_it_was(path.as_os_str().as_bytes()))
}

/// The first line of the list of mappings that `is_wanted`. This opens a descriptor.
fn find_mapping(is_wanted: impl Fn(&Vec<u8>) -> bool) -> Option<Vec<u8>> {
    let lines = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    lines.map_while(Result::ok).find(is_wanted)
}

fn addresses_of(line: &[u8]) -> Option<Range<usize>> {
    let number = |digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let mut bounds = line.split(|byte| b"- ".contains(byte)).map_while(number);
    Some(bounds.next()?..bounds.next()?)
}

/// The file that is mapped at `address`. This opens a descriptor, and reads the list of mappings.
pub fn mapped_file(address: usize) -> Option<PathBuf> {
    let line = find_mapping(|line| addresses_of(line).is_some_and(|own| own.contains(&address)))?;
    Some(where_it_was(&line[line.iter().position(|&byte| byte == b'/')?..]))
}

/// Where the mapping begins that the kernel lists with this name, and with no file.
pub(super) fn start_of_mapping(name: &[u8]) -> Option<usize> {
    let line = find_mapping(|line| line.ends_with(name) && !line.contains(&b'/'))?;
    Some(addresses_of(&line)?.start)
}
