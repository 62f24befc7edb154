//! Who a process is and what it is doing, as `/proc` tells an outsider.

use std::fs;

/// The kernel's `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// A process that is alive.
pub struct Stat {
    /// The first 15 bytes of its program's file name, unless it has changed that.
    pub name: Vec<u8>,
    pub parent: u64,
    pub start_ticks: u64,
    pub is_asleep: bool,
    pub user_ticks: u64,
    pub resident_pages: u64,
    /// False while it still runs the program that it was forked from.
    pub has_executed: bool,
}

pub fn stat(pid: u64) -> Option<Stat> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let start_ticks = poolscope_schema::spool::start_ticks(&text)?;
    let (from, to) =
        (text.iter().position(|&b| b == b'(')?, text.iter().rposition(|&b| b == b')')?);
    let fields = str::from_utf8(&text[to + 1..]).ok()?;
    let fields: Vec<&str> = fields.split_whitespace().collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Stat {
        name: text.get(from + 1..to)?.to_vec(),
        parent: number(1)?,
        start_ticks,
        is_asleep: fields[0] == "S",
        user_ticks: number(11)?,
        resident_pages: number(21)?,
        has_executed: number(6)? & FORKED_WITHOUT_EXEC == 0,
    })
}

pub fn command(pid: u64) -> Vec<String> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words = line.split_inclusive(|&byte| byte == 0);
    words.map(|word| String::from_utf8_lossy(word).trim_end_matches('\0').to_owned()).collect()
}

pub fn executable(pid: u64) -> Option<String> {
    Some(fs::read_link(format!("/proc/{pid}/exe")).ok()?.to_string_lossy().into_owned())
}

/// True if the process has mapped a file with `part` in its name, as far as we may see.
pub fn has_mapped(pid: u64, part: &str) -> bool {
    fs::read(format!("/proc/{pid}/maps"))
        .is_ok_and(|maps| String::from_utf8_lossy(&maps).contains(part))
}

/// The id that was handed out last. While it stays the same, there is no new process.
pub fn newest_pid() -> Option<u64> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

pub fn pids() -> Vec<u64> {
    numbered("/proc")
}

/// The id under which `/proc` shows a process's memory. If its first thread has ended, that is
/// another thread's.
pub fn id_with_memory(pid: u64) -> Option<u64> {
    let has_memory = |id: &u64| crate::sys::Status::read(&format!("/proc/{id}/status")).is_some();
    numbered(&format!("/proc/{pid}/task")).into_iter().find(has_memory)
}

fn numbered(directory: &str) -> Vec<u64> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
