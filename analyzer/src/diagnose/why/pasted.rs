//! What can be told from a report that was pasted as text: PyTorch's error, its memory summary, or
//! the kernel's report of a kill. Each has a few totals of one moment, and no history.

use std::path::Path;

use serde::Serialize;

use super::{Cause, ResidentFix, Verdict};
use crate::analysis::process::Parts;
use crate::analysis::state::sum;
use crate::input::{GpuError, GpuSummary, KernelKill, Pasted, Task};
use crate::units::{MIB, counted};
use crate::{Error, Result, limits};

/// PyTorch's figures have two decimals, so a sum of four can be off by this much.
const ROUNDING_BYTES: u64 = 20 * MIB;
/// A request takes a segment of up to 20 MiB more, and a driver never hands out its last bytes.
const SLACK_BYTES: u64 = 64 * MIB;
const EXPANDABLE: &str = "expandable_segments:True";

/// It has the keys of [`super::Why`] that a text can fill.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Explained {
    pub path: String,
    /// In the order of the text.
    pub ooms: Vec<Failure>,
    pub kills: Vec<Killed>,
    /// The last summary of each device.
    pub summaries: Vec<Summary>,
    /// The index of the failure to read first.
    pub featured: Option<usize>,
    pub featured_kill: Option<usize>,
    /// The victim of that kill. Its anonymous memory is unexplained, since nothing was recorded.
    pub process: Option<Victim>,
    pub remarks: Vec<String>,
}

/// A failed allocation. Whatever the message leaves out is `None`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Failure {
    pub line: u64,
    pub pool: String,
    pub rank: Option<u32>,
    pub request_bytes: u64,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub device_free_bytes: Option<u64>,
    /// What this process had on the device beside the pool, such as its context.
    pub own_outside_bytes: Option<u64>,
    pub other_processes_bytes: Option<u64>,
    /// No message has these three. They are here because every failure's JSON has them.
    pub largest_free_bytes: Option<u64>,
    pub phase: Option<String>,
    pub fixes: [Setting; 0],
    /// A setting that helps with this cause, and that could not be tested without a history.
    pub unproven_fix: Option<Setting>,
    #[serde(skip)]
    pub is_on_host: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Setting {
    pub conf: &'static str,
    /// A line to paste into a shell.
    pub line: String,
}

/// What took most of the memory when the kernel killed a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Culprit {
    Victim,
    OtherProcesses,
    /// Shared memory and the files in tmpfs, which outlive any process.
    SharedMemory,
    Kernel,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Killed {
    pub line: u64,
    pub pid: u32,
    pub name: String,
    pub culprit: Culprit,
    pub rss_bytes: Option<u64>,
    pub anon_bytes: Option<u64>,
    pub file_bytes: Option<u64>,
    pub shared_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// `None` if the text does not say whether a cgroup or the machine ran out.
    pub limit_is_cgroup: Option<bool>,
    pub cgroup: Option<String>,
    /// Of the whole cgroup or machine.
    pub all_shared_bytes: Option<u64>,
    pub kernel_bytes: Option<u64>,
    /// The largest of the other processes, and the number and the RSS of them all.
    pub others: Vec<Task>,
    pub other_processes: usize,
    pub other_bytes: u64,
    pub also_killed: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Victim {
    pub rss_bytes: u64,
    pub parts: Parts,
    pub fixes: [ResidentFix; 0],
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub line: u64,
    pub pool: String,
    pub ooms: Option<u64>,
    pub retries: Option<u64>,
    pub allocated_bytes: u64,
    pub peak_allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// Freed, and still in use on another stream.
    pub pending_bytes: u64,
    /// Idle, in segments that live blocks pin.
    pub pinned_bytes: Option<u64>,
    pub peak_pinned_bytes: Option<u64>,
    pub unproven_fix: Option<Setting>,
}

fn expandable() -> Setting {
    Setting { conf: EXPANDABLE, line: format!("export PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}") }
}

impl Explained {
    /// `number` chooses among the failures, or else among the kills, counted from 1.
    pub fn of(
        path: &Path,
        pasted: Pasted,
        number: Option<u64>,
        device_bytes: Option<u64>,
    ) -> Result<Explained> {
        let ooms = Vec::from_iter(pasted.errors.iter().map(|own| Failure::of(own, device_bytes)));
        let kills = Vec::from_iter(pasted.kills.into_iter().map(Killed::of));
        let (mut featured, mut featured_kill) =
            (ooms.len().checked_sub(1), kills.len().checked_sub(1));
        if let Some(number) = number {
            let (chosen, count) = match featured {
                Some(_) => (&mut featured, ooms.len() as u64),
                None => (&mut featured_kill, kills.len() as u64),
            };
            if !(1..=count).contains(&number) {
                let help = format!("it has {}", counted(count, "failure"));
                return Err(Error::lacks(path, format!("failure {number}"), help));
            }
            *chosen = Some(number as usize - 1);
        }
        let mut summaries = Vec::from_iter(pasted.summaries.iter().rev().map(Summary::of));
        let mut remarks = Vec::new();
        summaries.sort_by(|a, b| a.pool.cmp(&b.pool));
        summaries.dedup_by(|a, b| a.pool == b.pool);
        if summaries.len() < pasted.summaries.len() {
            remarks.push(format!(
                "the text has {} memory summaries, and the last of each device is explained; \
                 `poolscope trend` follows them all",
                pasted.summaries.len()
            ));
        }
        if pasted.is_partial {
            remarks.push(format!(
                "only the first {} MiB of the text were searched; for its end, use `tail -n 5000 \
                 LOG | poolscope why -`",
                limits::SEARCHED_TEXT_BYTES >> 20
            ));
        }
        let process = featured_kill.and_then(|index| kills[index].victim());
        let path = path.display().to_string();
        Ok(Explained { path, ooms, kills, summaries, featured, featured_kill, process, remarks })
    }
}

impl Failure {
    fn of(error: &GpuError, device_bytes: Option<u64>) -> Failure {
        let GpuError { request_bytes, allocated_bytes, .. } = *error;
        let reserved_bytes =
            allocated_bytes.zip(error.idle_bytes).map(|(live, idle)| sum([live, idle]));
        let device_bytes = error.capacity_bytes.or(device_bytes);
        let verdict = judge(error, reserved_bytes, device_bytes);
        // A lone process that is listed by its pid is this one, seen from outside its container.
        let listed = || error.listed_processes.iter().map(|own| own.1);
        let process_bytes = error.process_bytes.or_else(|| {
            let mut large_enough =
                listed().filter(|&bytes| Some(sum([bytes, ROUNDING_BYTES])) >= reserved_bytes);
            large_enough.next().filter(|_| large_enough.next().is_none())
        });
        let others_bytes = match error.process_bytes {
            Some(_) => Some(sum(listed())),
            None => process_bytes.map(|own| sum(listed()).saturating_sub(own)),
        };
        Failure {
            line: error.line,
            pool: match error.is_on_host {
                true => "cpu".to_owned(),
                false => error.device.map_or("gpu".to_owned(), |number| format!("gpu:{number}")),
            },
            rank: error.rank,
            request_bytes,
            unproven_fix: (verdict.cause == Cause::Fragmented && error.is_cuda).then(expandable),
            verdict,
            allocated_bytes,
            reserved_bytes,
            device_free_bytes: error.free_bytes,
            own_outside_bytes: process_bytes
                .zip(reserved_bytes)
                .map(|(all, pool)| all.saturating_sub(pool)),
            other_processes_bytes: others_bytes,
            largest_free_bytes: None,
            phase: None,
            fixes: [],
            is_on_host: error.is_on_host,
        }
    }

    pub fn idle_bytes(&self) -> Option<u64> {
        Some(self.reserved_bytes? - self.allocated_bytes?)
    }
}

/// By the same rule as a failure in a trace.
fn judge(error: &GpuError, reserved_bytes: Option<u64>, device_bytes: Option<u64>) -> Verdict {
    let demand_bytes = sum([error.allocated_bytes.unwrap_or(0), error.request_bytes]);
    let mut verdict = Verdict { demand_bytes, device_bytes, ..Verdict::default() };
    let usable_bytes = reserved_bytes.zip(error.free_bytes).map(|(held, free)| sum([held, free]));
    let cap_bytes =
        error.allowed_bytes.filter(|&cap| usable_bytes.is_none_or(|usable| cap < usable));
    // Whatever else is unknown, no more than the whole device can be had.
    let exceeded_bytes = cap_bytes.or(device_bytes).filter(|&bytes| demand_bytes > bytes);
    let known_bytes = reserved_bytes.and(cap_bytes).or(usable_bytes);
    let Some(bytes) = known_bytes.or(exceeded_bytes) else { return verdict };
    let had_room =
        reserved_bytes.is_some_and(|held| sum([held, error.request_bytes, SLACK_BYTES]) <= bytes);
    verdict.judge(bytes, bytes, None);
    verdict.cause_is_certain = demand_bytes.abs_diff(bytes) > ROUNDING_BYTES;
    verdict.capped = cap_bytes.is_some();
    if had_room {
        (verdict.cause, verdict.cause_is_certain) = (Cause::Unknown, false);
    } else if verdict.capped && verdict.cause == Cause::OutsidePool {
        verdict.cause = Cause::Exhausted;
    }
    verdict
}

impl Killed {
    fn of(kill: KernelKill) -> Killed {
        let parts = [kill.anon_bytes, kill.file_bytes, kill.shared_bytes];
        let rss_bytes = kill.anon_bytes.map(|_| sum(parts.into_iter().flatten()));
        // Processes that map shared memory count it too, so it goes first where it is most of all.
        let is_most = |bytes: Option<u64>| {
            bytes.zip(kill.limit_bytes).is_some_and(|(own, all)| own > all / 2)
        };
        let culprit = match kill.anon_bytes {
            _ if is_most(kill.all_shared_bytes) || is_most(kill.shared_bytes) => {
                Culprit::SharedMemory
            }
            _ if is_most(kill.kernel_bytes) => Culprit::Kernel,
            own if is_most(own) => Culprit::Victim,
            Some(own)
                if kill.other_bytes > own
                    && (is_most(Some(sum([own, kill.other_bytes])))
                        || kill.limit_bytes.is_none()) =>
            {
                Culprit::OtherProcesses
            }
            Some(own) if kill.other_count > 0 && is_most(Some(sum([own, kill.other_bytes]))) => {
                Culprit::Victim
            }
            _ => Culprit::Unknown,
        };
        Killed {
            line: kill.line,
            pid: kill.pid,
            name: kill.name,
            culprit,
            rss_bytes,
            anon_bytes: kill.anon_bytes,
            file_bytes: kill.file_bytes,
            shared_bytes: kill.shared_bytes,
            limit_bytes: kill.limit_bytes,
            limit_is_cgroup: kill.is_cgroup,
            cgroup: kill.cgroup,
            all_shared_bytes: kill.all_shared_bytes,
            kernel_bytes: kill.kernel_bytes,
            others: kill.others,
            other_processes: kill.other_count,
            other_bytes: kill.other_bytes,
            also_killed: kill.also_killed,
        }
    }

    fn victim(&self) -> Option<Victim> {
        let (rss_bytes, unexplained_bytes) = (self.rss_bytes?, self.anon_bytes?);
        let files_bytes = rss_bytes - unexplained_bytes;
        let parts = Parts { files_bytes, unexplained_bytes, ..Parts::default() };
        Some(Victim { rss_bytes, parts, fixes: [] })
    }
}

impl Summary {
    fn of(summary: &GpuSummary) -> Summary {
        let allocated_bytes = summary.allocated_bytes.unwrap_or(0);
        let was_short = summary.ooms.max(summary.retries) > Some(0);
        let pinned = summary.peak_pinned_bytes.zip(summary.peak_reserved_bytes);
        let is_fragmented = pinned.is_some_and(|(pinned, reserved)| pinned > reserved / 10);
        Summary {
            line: summary.line,
            pool: format!("gpu:{}", summary.device),
            ooms: summary.ooms,
            retries: summary.retries,
            allocated_bytes,
            peak_allocated_bytes: summary.peak_allocated_bytes,
            reserved_bytes: summary.reserved_bytes,
            peak_reserved_bytes: summary.peak_reserved_bytes,
            pending_bytes: summary.active_bytes.unwrap_or(0).saturating_sub(allocated_bytes),
            pinned_bytes: summary.pinned_bytes,
            peak_pinned_bytes: summary.peak_pinned_bytes,
            unproven_fix: (was_short && is_fragmented).then(expandable),
        }
    }
}
