//! What the kernel logs when it kills a process for lack of memory, as `dmesg`, `journalctl -k` or
//! syslog show it. Only the line that names the victim is needed.

use std::cmp::Reverse;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::keep;
use crate::input::sink::clipped;
use crate::input::text::pattern;

const USUAL_PAGE_BYTES: u64 = 4096;
const MOST_TASKS: usize = 100_000;
/// The largest this many of a report's processes are kept by name.
const NAMED_TASKS: usize = 5;

static KILLED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"killed process (\d+)(?:, uid \d+,)? \((.*?)\)(?:[,.]? total-vm|, uid|[^)]*$)")
});

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KernelKill {
    pub line: u64,
    pub pid: u32,
    pub name: String,
    /// The victim's resident memory, in three parts.
    pub anon_bytes: Option<u64>,
    pub file_bytes: Option<u64>,
    pub shared_bytes: Option<u64>,
    /// A cgroup ran out, and not the machine. `None` if the text does not say.
    pub is_cgroup: Option<bool>,
    pub cgroup: Option<String>,
    /// The cgroup's limit, or the machine's memory.
    pub limit_bytes: Option<u64>,
    /// Of the whole cgroup or machine: shared memory with the files in tmpfs, and the kernel's own.
    pub all_shared_bytes: Option<u64>,
    pub kernel_bytes: Option<u64>,
    /// The largest of the other processes, and the number and the RSS of them all.
    pub others: Vec<Task>,
    pub other_count: usize,
    pub other_bytes: u64,
    /// The processes that were killed with it, because its cgroup dies as one.
    pub also_killed: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
pub struct Task {
    pub pid: u32,
    pub name: String,
    pub rss_bytes: u64,
}

/// A row of the table of tasks, whose sizes are in pages.
struct TaskRow {
    pid: u32,
    name: String,
    virtual_pages: u64,
    resident_pages: u64,
}

/// What comes before the victim's line.
#[derive(Default)]
struct Preamble {
    kill: KernelKill,
    /// The columns between the pid and the name, once the table of tasks has begun.
    task_columns: Option<usize>,
    tasks: Vec<TaskRow>,
    /// The machine's figures, in pages.
    ram_pages: Option<u64>,
    reserved_pages: u64,
    shared_pages: Option<u64>,
    slab_pages: Option<u64>,
    is_in_cgroup_stats: bool,
}

#[derive(Default)]
pub(super) struct Search {
    open: Option<Preamble>,
    found: Vec<KernelKill>,
    /// The kernel said that the victim's whole cgroup goes with it.
    is_group_kill: bool,
    /// The victim's line was the last, so this one may be the rest of it.
    follows_kill: bool,
}

/// The whole number that follows `name`.
fn after(line: &str, name: &str) -> Option<u64> {
    let rest = line.split_once(name)?.1.trim_start();
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn kib_after(line: &str, name: &str) -> Option<u64> {
    after(line, name)?.checked_mul(1024)
}

/// The whole number that comes before `name`.
fn before(line: &str, name: &str) -> Option<u64> {
    line.split_once(name)?.0.rsplit(' ').next()?.parse().ok()
}

impl KernelKill {
    fn read_parts(&mut self, lower: &str) {
        self.anon_bytes = self.anon_bytes.or(kib_after(lower, "anon-rss:"));
        self.file_bytes = self.file_bytes.or(kib_after(lower, "file-rss:"));
        self.shared_bytes = self.shared_bytes.or(kib_after(lower, "shmem-rss:"));
    }
}

impl Search {
    /// `lower` is `line` with its ASCII letters in lower case. True if it is a part of a report.
    pub fn read(&mut self, number: u64, line: &str, lower: &str) -> bool {
        let follows_kill = std::mem::take(&mut self.follows_kill);
        if lower.contains("killed process ") {
            return self.read_victim(number, line, lower).is_some();
        }
        if lower.contains("-rss:") {
            let rest = self.found.last_mut().filter(|_| follows_kill && !lower.contains("reaper"));
            rest.into_iter().for_each(|kill| kill.read_parts(lower));
            return true;
        }
        if lower.contains("invoked oom-killer") {
            (self.open, self.is_group_kill) = (Some(Preamble::default()), false);
        } else if lower.contains("going to be killed due to memory.oom.group") {
            self.is_group_kill = true;
        } else if ["memory: usage ", "oom-kill:constraint", " total_vm ", ": kill process "]
            .iter()
            .any(|sign| lower.contains(sign))
        {
            self.open.get_or_insert_default();
        }
        self.open.as_mut().is_some_and(|open| open.read(line, lower))
    }

    fn read_victim(&mut self, number: u64, line: &str, lower: &str) -> Option<()> {
        let named = KILLED.captures(line)?;
        let pid: u32 = named[1].parse().ok()?;
        let open = self.open.take();
        if open.is_none() && !lower.contains("out of memory") && !lower.contains("total-vm") {
            return None;
        }
        if let Some(last) = self.found.last_mut().filter(|_| open.is_none())
            && (self.is_group_kill || last.pid == pid)
        {
            last.also_killed += u64::from(last.pid != pid);
            return Some(());
        }
        let mut open = open.unwrap_or_default();
        open.read_scope(lower);
        let mut kill = open.finish(pid, kib_after(lower, "total-vm:"));
        (kill.line, kill.name) = (number, clipped(&named[2]));
        kill.read_parts(lower);
        keep(&mut self.found, kill);
        (self.follows_kill, self.is_group_kill) = (true, false);
        Some(())
    }

    pub fn finish(self) -> Vec<KernelKill> {
        self.found
    }
}

impl Preamble {
    fn read_scope(&mut self, lower: &str) {
        if lower.contains("memory cgroup ") || lower.contains("constraint_memcg") {
            self.kill.is_cgroup = Some(true);
        } else if lower.contains("out of memory") || lower.contains("constraint_none") {
            self.kill.is_cgroup.get_or_insert(false);
        }
    }

    /// True if the line has sizes that belong to the report.
    fn read(&mut self, line: &str, lower: &str) -> bool {
        self.read_scope(lower);
        let path_after = |name: &str| {
            let rest = &line[lower.find(name)? + name.len()..];
            Some(clipped(rest.split([',', ' ']).next()?.trim_end_matches(':')))
        };
        let kill = &mut self.kill;
        let cgroup = ["oom_memcg=", "limit of ", "cgroup stats for "].map(path_after);
        kill.cgroup = kill.cgroup.take().or(cgroup.into_iter().flatten().next());
        if lower.contains("memory: usage ") && !lower.contains("kmem") {
            (kill.limit_bytes, kill.is_cgroup) = (kib_after(lower, "limit "), Some(true));
        } else if lower.contains("cgroup stats for ") {
            self.is_in_cgroup_stats = true;
            // Version 1 has a line for each cgroup below the one that ran out.
            if let Some(bytes) = kib_after(lower, " shmem:") {
                kill.all_shared_bytes =
                    Some(bytes.saturating_add(kill.all_shared_bytes.unwrap_or(0)));
            }
        } else if let Some((_, names)) = lower.split_once(" total_vm ") {
            self.task_columns = Some(names.split_whitespace().count() + 2);
        } else if let Some(columns) = self.task_columns {
            let room = self.tasks.len() < MOST_TASKS;
            self.tasks.extend(task_row(line, columns).filter(|_| room));
        } else if self.is_in_cgroup_stats {
            match lower.split_whitespace().rev().take(2).collect::<Vec<_>>()[..] {
                [bytes, "shmem"] => kill.all_shared_bytes = bytes.parse().ok(),
                [bytes, "kernel"] => kill.kernel_bytes = bytes.parse().ok(),
                _ => {}
            }
        } else if lower.contains("kb") {
            // These lines are of single nodes and zones.
        } else {
            self.ram_pages = self.ram_pages.or(before(lower, " pages ram"));
            self.reserved_pages = before(lower, " pages reserved").unwrap_or(self.reserved_pages);
            self.shared_pages = self.shared_pages.or(after(lower, " shmem:"));
            self.slab_pages = self.slab_pages.or(after(lower, "slab_unreclaimable:"));
        }
        lower.contains("kb") || self.is_in_cgroup_stats || lower.contains(" shmem:")
    }

    /// The victim's virtual size is in the report both in pages and in KiB, which gives a page's.
    fn finish(mut self, pid: u32, virtual_bytes: Option<u64>) -> KernelKill {
        let own = self.tasks.iter().find(|task| task.pid == pid);
        let ratio = own.and_then(|own| virtual_bytes?.checked_div(own.virtual_pages));
        let page_bytes = ratio.filter(|bytes| bytes.is_power_of_two()).unwrap_or(USUAL_PAGE_BYTES);
        let bytes = |pages: u64| pages.saturating_mul(page_bytes);
        let mut kill = KernelKill { pid, ..self.kill };
        if kill.is_cgroup != Some(true) {
            kill.cgroup = None;
            kill.limit_bytes =
                self.ram_pages.map(|ram| bytes(ram.saturating_sub(self.reserved_pages)));
            (kill.all_shared_bytes, kill.kernel_bytes) =
                (self.shared_pages.map(bytes), self.slab_pages.map(bytes));
        }
        self.tasks.retain(|task| task.pid != pid);
        self.tasks.sort_by_key(|task| Reverse(task.resident_pages));
        let pages = self.tasks.iter().fold(0, |all, task| task.resident_pages.saturating_add(all));
        (kill.other_count, kill.other_bytes) = (self.tasks.len(), bytes(pages));
        let task = |own: TaskRow| Task {
            pid: own.pid,
            name: own.name,
            rss_bytes: bytes(own.resident_pages),
        };
        kill.others = self.tasks.into_iter().take(NAMED_TASKS).map(task).collect();
        kill
    }
}

/// `[  4242]  1000  4242  900000  130000  1114112  0  0 server`, after any time.
fn task_row(line: &str, columns: usize) -> Option<TaskRow> {
    line.match_indices('[').take(4).find_map(|(start, _)| {
        let (pid, rest) = line[start + 1..].split_once(']')?;
        let mut words = rest.split_whitespace();
        let numbers: Vec<i64> =
            words.by_ref().take(columns).map(|word| word.parse().ok()).collect::<Option<_>>()?;
        Some(TaskRow {
            pid: pid.trim().parse().ok()?,
            name: clipped(&words.collect::<Vec<_>>().join(" ")),
            virtual_pages: (*numbers.get(2)?).try_into().ok()?,
            resident_pages: (*numbers.get(3)?).try_into().ok()?,
        })
    })
}
