//! Asks the kernel which of a process's memory is resident.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// The figures of `/proc/PID/status`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Status {
    pub rss_bytes: u64,
    pub peak_rss_bytes: u64,
    pub shared_memory_bytes: u64,
    pub swapped_bytes: u64,
    pub hugetlb_bytes: u64,
    /// How many the process may run on, or 0 if the kernel does not say.
    pub processors: u32,
}

impl Status {
    /// `None` if the file cannot be read, or if the process has already given up its memory.
    pub fn read(path: &str) -> Option<Status> {
        let mut text = Vec::with_capacity(4096);
        // Without `take`, `read_to_end` would make two more calls to ask for the file's size.
        File::open(path).ok()?.take(u64::MAX).read_to_end(&mut text).ok()?;
        let text = String::from_utf8_lossy(&text);
        let (rss_bytes, size) =
            (size_in(&text, "VmRSS:")?, |name| size_in(&text, name).unwrap_or(0));
        let mask = text.lines().find_map(|line| line.strip_prefix("Cpus_allowed:")).unwrap_or("");
        Some(Status {
            rss_bytes,
            peak_rss_bytes: size("VmHWM:").max(rss_bytes),
            shared_memory_bytes: size("RssShmem:"),
            swapped_bytes: size("VmSwap:"),
            hugetlb_bytes: size("HugetlbPages:"),
            processors: mask.chars().filter_map(|c| c.to_digit(16)).map(u32::count_ones).sum(),
        })
    }
}

/// The bytes on the line that begins with `name`, in a file of `/proc` that counts in kB.
pub fn size_in(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// Pages that are alike, as `PAGEMAP_SCAN` reports them.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PageRun {
    pub start: u64,
    pub end: u64,
    pub categories: u64,
}

impl PageRun {
    pub const PRESENT: u64 = 8;
    pub const SWAPPED: u64 = 16;
    /// The kernel's page of zeroes, which stands in for memory that was only read.
    pub const ZERO: u64 = 32;
    pub const HUGE: u64 = 64;
}

/// Finds at most `most_pages` present or swapped pages in `range`, with a call of Linux 6.7. Returns
/// how many of `runs` it filled, and the address at which it stopped.
pub fn scan_pages(
    pagemap: &File,
    range: Range<u64>,
    most_pages: u64,
    runs: &mut [PageRun],
) -> io::Result<(usize, u64)> {
    const PAGEMAP_SCAN: u32 = 0xc060_6610;
    #[repr(C)]
    #[derive(Default)]
    struct Request {
        size: u64,
        flags: u64,
        start: u64,
        end: u64,
        walk_end: u64,
        vec: u64,
        vec_len: u64,
        max_pages: u64,
        category_inverted: u64,
        category_mask: u64,
        category_anyof_mask: u64,
        return_mask: u64,
    }
    let mut request = Request {
        size: size_of::<Request>() as u64,
        start: range.start,
        end: range.end,
        vec: runs.as_mut_ptr().expose_provenance() as u64,
        vec_len: runs.len() as u64,
        max_pages: most_pages,
        category_anyof_mask: PageRun::PRESENT | PageRun::SWAPPED,
        return_mask: PageRun::PRESENT | PageRun::SWAPPED | PageRun::ZERO | PageRun::HUGE,
        ..Default::default()
    };
    // SAFETY: the request is the kernel's `pm_scan_arg`, and `runs` has the room that it states.
    let filled = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut request) };
    let filled = usize::try_from(filled).map_err(|_| io::Error::last_os_error())?;
    Ok((filled, request.walk_end))
}

/// The processor time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    let mut used = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `used` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut used) };
    Duration::new(used.tv_sec as u64, used.tv_nsec as u32)
}

/// If a child has ended, the peak RSS that `wait4` would give for it. The child is not reaped.
///
/// That is the highest of the child, of its own children, and of its parent before the `exec`.
pub fn ended_child_peak_bytes(pid: u32) -> Option<u64> {
    let options = i64::from(libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
    // SAFETY: zeroes are valid for both structures, which the kernel fills.
    unsafe {
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
        let (kind, pid) = (i64::from(libc::P_PID), i64::from(pid));
        libc::syscall(libc::SYS_waitid, kind, pid, &raw mut info, options, &raw mut usage);
        (info.si_pid() != 0).then_some(usage.ru_maxrss as u64 * 1024)
    }
}
