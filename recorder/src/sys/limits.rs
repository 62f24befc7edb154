//! The resource limits of this process.

use std::fs::File;
use std::io::Read;

use super::process::page_bytes;
use super::sandbox::may_call_kernel;

/// The largest file that this process may make. Going past it raises `SIGXFSZ`.
pub fn file_size_limit() -> u64 {
    soft_limit(libc::RLIMIT_FSIZE as _)
}

/// How large the first thread's stack may grow.
pub fn stack_limit() -> u64 {
    soft_limit(libc::RLIMIT_STACK as _)
}

fn soft_limit(resource: u32) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    limit.rlim_cur
}

/// The limit on this process's memory that leaves it the least: the shell's name for it, its bytes,
/// and how many of those are still free. It allocates nothing.
pub fn memory_limit() -> Option<(&'static str, u64, u64)> {
    if !may_call_kernel() {
        return None;
    }
    // Each with the field of `statm` that it limits.
    let limits = [("ulimit -v", libc::RLIMIT_AS, 0), ("ulimit -d", libc::RLIMIT_DATA, 5)];
    let measure = |(name, resource, field)| {
        let bytes =
            Some(soft_limit(resource as _)).filter(|&bytes| bytes != libc::RLIM_INFINITY)?;
        let mut text = [0; 128];
        let length = File::open("/proc/self/statm").ok()?.read(&mut text).ok()?;
        let pages: u64 =
            str::from_utf8(&text[..length]).ok()?.split(' ').nth(field)?.parse().ok()?;
        Some((name, bytes, bytes.saturating_sub(pages * page_bytes())))
    };
    limits.into_iter().filter_map(measure).min_by_key(|&(_, _, free_bytes)| free_bytes)
}
