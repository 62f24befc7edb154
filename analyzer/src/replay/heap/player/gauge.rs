//! Reads this process's anonymous resident memory, often enough to catch its peaks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use super::clock::thread_cpu_ns;

/// It looks each time that this much has been touched, or one part in so many of what is resident.
/// So it misses no more of a peak than that.
const LOOK_EVERY_BYTES: usize = 192 << 10;
const LOOK_EVERY_PART: u64 = 256;

pub struct Gauge {
    statm: File,
    status: File,
    page_bytes: u64,
    /// How much more may be touched before the next look.
    allowed_bytes: usize,
    /// The most since the last report.
    highest_bytes: u64,
    /// What one reading of each file costs, and what all readings have cost.
    statm_ns: u64,
    status_ns: u64,
    pub spent_ns: u64,
}

/// The text of a small file, without allocating.
fn read<'a>(file: &File, buffer: &'a mut [u8]) -> &'a str {
    let length = file.read_at(buffer, 0).unwrap_or(0);
    std::str::from_utf8(&buffer[..length]).unwrap_or_default()
}

fn kibibytes(line: &str, name: &str) -> Option<u64> {
    Some(line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The least processor time that a call takes.
fn cost_ns<T>(mut call: impl FnMut() -> T) -> u64 {
    const CALLS: u64 = 8;
    let timed = |_| {
        let start_ns = thread_cpu_ns();
        (0..CALLS).for_each(|_| drop(call()));
        (thread_cpu_ns() - start_ns) / CALLS
    };
    (0..4).map(timed).min().unwrap_or(0)
}

impl Gauge {
    pub fn new() -> io::Result<Gauge> {
        let mut gauge = Gauge {
            statm: File::open("/proc/self/statm")?,
            status: File::open("/proc/self/status")?,
            // SAFETY: this takes a plain number.
            page_bytes: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64,
            allowed_bytes: 0,
            highest_bytes: 0,
            statm_ns: 0,
            status_ns: 0,
            spent_ns: 0,
        };
        (gauge.statm_ns, gauge.status_ns) =
            (cost_ns(|| gauge.look()), cost_ns(|| gauge.high_water()));
        Ok(gauge)
    }

    fn high_water(&mut self) -> Option<u64> {
        let mut buffer = [0; 4096];
        self.spent_ns += self.status_ns;
        read(&self.status, &mut buffer).lines().find_map(|line| kibibytes(line, "VmHWM:"))
    }

    /// Call this when resident memory may have grown by `bytes`.
    #[inline(always)]
    pub fn grew(&mut self, bytes: usize) {
        self.allowed_bytes = self.allowed_bytes.saturating_sub(bytes);
        if self.allowed_bytes == 0 {
            self.look();
        }
    }

    /// Returns the anonymous resident bytes, and the others.
    #[inline(never)]
    fn look(&mut self) -> (u64, u64) {
        let mut buffer = [0; 160];
        self.spent_ns += self.statm_ns;
        let mut pages = read(&self.statm, &mut buffer).split(' ').skip(1).map(str::parse::<u64>);
        let mut next = || pages.next().and_then(Result::ok).unwrap_or(0) * self.page_bytes;
        let (resident_bytes, other_bytes) = (next(), next());
        let bytes = resident_bytes.saturating_sub(other_bytes);
        self.allowed_bytes = LOOK_EVERY_BYTES.max((bytes / LOOK_EVERY_PART) as usize);
        self.highest_bytes = self.highest_bytes.max(bytes);
        (bytes, other_bytes)
    }

    /// Runs a call that may take memory and give it back. The kernel tells if that set a new peak.
    pub fn during<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let before = self.high_water();
        let value = call();
        let (after, (_, other_bytes)) = (self.high_water(), self.look());
        if let Some(bytes) = after.filter(|_| after > before) {
            self.highest_bytes = self.highest_bytes.max(bytes.saturating_sub(other_bytes));
        }
        value
    }

    /// The most since the last report, and the present amount.
    pub fn report(&mut self) -> [u64; 2] {
        let (bytes, _) = self.look();
        [std::mem::replace(&mut self.highest_bytes, bytes), bytes]
    }
}

/// The loaded libraries by file name, each with the resident bytes that are not anonymous.
pub fn libraries() -> io::Result<Vec<(String, u64)>> {
    let (mut libraries, mut is_library) = (Vec::<(String, u64)>::new(), false);
    for line in String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).lines() {
        if !line.split(' ').next().is_some_and(|word| word.ends_with(':')) {
            let name =
                line.rsplit_once('/').map(|(_, name)| name).filter(|own| own.contains(".so"));
            is_library = name.is_some();
            if let Some(name) =
                name.filter(|name| libraries.last().is_none_or(|own| own.0 != *name))
            {
                libraries.push((name.to_owned(), 0));
            }
        } else if let Some((_, bytes)) = libraries.last_mut().filter(|_| is_library) {
            *bytes += kibibytes(line, "Rss:").unwrap_or(0);
            *bytes = bytes.saturating_sub(kibibytes(line, "Anonymous:").unwrap_or(0));
        }
    }
    Ok(libraries)
}
