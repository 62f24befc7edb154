//! The message of PyTorch's out-of-memory error, in the wordings that its versions have had.
//!
//! A terminal or a mail may have broken it anywhere, so it is matched without its spaces.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::{bytes_of, keep};
use crate::input::text::pattern;

/// One of these is in every wording.
const SIGNS: [&str; 2] = ["triedtoallocate", "wouldexceedallowedmemory"];
/// How much text before and after the sign can belong to the message.
const BEFORE_BYTES: usize = 200;
const AFTER_BYTES: usize = 1500;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuError {
    pub line: u64,
    /// It was the CPU's allocator that failed.
    pub is_on_host: bool,
    /// The message is of CUDA's or ROCm's caching allocator, whose settings we know.
    pub is_cuda: bool,
    pub device: Option<u32>,
    pub rank: Option<u32>,
    pub request_bytes: u64,
    pub capacity_bytes: Option<u64>,
    /// What the device had free.
    pub free_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    /// Reserved, and not allocated.
    pub idle_bytes: Option<u64>,
    /// The cap that `set_per_process_memory_fraction` set.
    pub allowed_bytes: Option<u64>,
    /// All that this process had on the device.
    pub process_bytes: Option<u64>,
    /// Processes by pid. In a container, where pids differ, this one can be among them.
    pub listed_processes: Vec<(u32, u64)>,
}

#[derive(Default)]
pub(super) struct Search {
    /// The end of the text so far, and for a message that is being read, all since its start.
    text: String,
    /// The line of that message, and the end of its sign in `text`.
    open: Option<(u64, usize)>,
    found: Vec<GpuError>,
}

impl Search {
    /// `line` is in lower case. True if it has the figures of a message.
    pub fn read(&mut self, number: u64, line: &str) -> bool {
        let mut from = self.text.len().saturating_sub(SIGNS[1].len());
        self.text.extend(line.chars().filter(|c| c.is_ascii_graphic() && !"#>".contains(*c)));
        let mut is_part = false;
        loop {
            from = from.max(self.open.map_or(0, |open| open.1));
            let place = |sign: &str| Some((from + self.text[from..].find(sign)?, sign.len()));
            let Some((start, length)) = SIGNS.into_iter().filter_map(place).min() else { break };
            self.close(start);
            (self.open, is_part) = (Some((number, start + length)), true);
        }
        if self.open.is_some_and(|(_, end)| self.text.len() - end > AFTER_BYTES) {
            self.close(self.text.len());
        }
        let needed = self.open.map_or(self.text.len(), |open| open.1);
        let passed = needed.saturating_sub(BEFORE_BYTES);
        self.text.drain(..passed);
        self.open.iter_mut().for_each(|open| open.1 -= passed);
        is_part || self.open.is_some() && line.contains("pytorch")
    }

    fn close(&mut self, end: usize) {
        let Some((line, sign_end)) = self.open.take() else { return };
        let before = &self.text[sign_end.saturating_sub(BEFORE_BYTES)..sign_end];
        let after = &self.text[sign_end..end.min(sign_end + AFTER_BYTES)];
        if let Some(error) = GpuError::parse(line, before, after) {
            keep(&mut self.found, error);
        }
    }

    pub fn finish(mut self) -> Vec<GpuError> {
        self.close(self.text.len());
        self.found
    }
}

/// `#` stands for a size.
fn sized(text: &str) -> Regex {
    pattern(&text.replace('#', r"(\d[\d,]*(?:\.\d+)?(?:bytes|[kmgt]i?b))"))
}

struct Patterns {
    request: Regex,
    capacity: Regex,
    free: Regex,
    allocated: Regex,
    idle: Regex,
    reserved: Regex,
    allowed: Regex,
    process: Regex,
    listed: Regex,
    device: Regex,
    rank: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| Patterns {
    request: sized("^#|^[^:]*currentlyallocated:[^:]*requested:#"),
    capacity: sized("totalcapaci?tyof#|#totalcapacity|devicelimit:#"),
    free: sized(r"ofwhich#isfree|;#free|free\(accordingtocuda\):#"),
    allocated: sized("#isallocatedbypytorch|#alreadyallocated|currentlyallocated:#"),
    idle: sized("#isreservedbypytorchbutunallocated|;#cached"),
    reserved: sized("#reservedintotal"),
    allowed: sized("#allowed;"),
    process: sized("thisprocesshas#"),
    listed: sized(r"process(\d+)has#"),
    device: pattern(r"^[\w.,]*\(?[gnx]pu(\d+)(?:hasa|;)|ondevice(\d+)would"),
    rank: pattern(r"\[rank(\d+)\]"),
});

/// What the first match of `pattern` captures.
fn captured<'t>(pattern: &Regex, text: &'t str) -> Option<&'t str> {
    Some(pattern.captures(text)?.iter().skip(1).flatten().next()?.as_str())
}

impl GpuError {
    /// `before` ends with the sign, and `after` follows it.
    fn parse(line: u64, before: &str, after: &str) -> Option<GpuError> {
        let patterns = &*PATTERNS;
        let size = |pattern: &Regex| bytes_of(captured(pattern, after)?);
        let says = |text: &str| before.contains(text);
        let is_on_host = says("cpuallocator") && !says("outofmemory.tried");
        let has_figures = size(&patterns.capacity).is_some();
        if !(has_figures || is_on_host || says("outofmemory")) {
            return None;
        }
        let allocated_bytes = size(&patterns.allocated);
        let beyond = || size(&patterns.reserved)?.checked_sub(allocated_bytes?);
        let device = captured(&patterns.device, after).or(captured(&patterns.device, before));
        let listed = patterns.listed.captures_iter(after);
        let is_other = ["mpsbackend", "xpuoutof", "npuoutof", SIGNS[1]].into_iter().any(says);
        Some(GpuError {
            line,
            is_on_host,
            is_cuda: !is_on_host && !is_other,
            device: device.and_then(|number| number.parse().ok()),
            rank: patterns.rank.captures_iter(before).last().and_then(|own| own[1].parse().ok()),
            request_bytes: size(&patterns.request)?,
            capacity_bytes: size(&patterns.capacity),
            free_bytes: size(&patterns.free),
            allocated_bytes,
            idle_bytes: size(&patterns.idle).or_else(beyond),
            allowed_bytes: size(&patterns.allowed),
            process_bytes: size(&patterns.process),
            listed_processes: listed
                .filter_map(|own| own[1].parse().ok().zip(bytes_of(&own[2])))
                .collect(),
        })
    }
}
