//! What the kernel says about memory: a process's, its cgroup's and the machine's.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use poolscope_schema::fact::Gpu;
use poolscope_schema::note::Sample;

use super::nvml;
use crate::sys;

/// A large process can take this long to die after the OOM killer has counted it.
const DYING_TIME: Duration = Duration::from_secs(10);
/// Version 1 states the lack of a limit as a number near 2^63.
const NO_LIMIT: u64 = 1 << 62;

pub struct System {
    /// `/`, except in tests.
    root: PathBuf,
    devices: nvml::Latest,
    /// The figures that all processes share, read once for each round of samples.
    shared: Option<Sample>,
    /// The cgroup of each `/proc/PID/cgroup` seen, as it was at the last round of samples.
    cgroups: HashMap<String, Cgroup>,
    own_cgroup: Option<Cgroup>,
}

/// A process's memory cgroup.
#[derive(Clone, Default)]
pub struct Cgroup {
    /// The cgroup and those above it; empty if it could not be found.
    directories: Vec<PathBuf>,
    is_version_2: bool,
    oom_kills: Option<u64>,
    last_oom_kill: Option<Instant>,
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number after `name` in lines of names and numbers.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(name)).then(|| words.next()?.parse().ok())?
    })
}

impl System {
    pub fn new(devices: nvml::Latest) -> System {
        System::at(Path::new("/"), devices)
    }

    fn at(root: &Path, devices: nvml::Latest) -> System {
        let mut system = System {
            root: root.to_owned(),
            devices,
            shared: None,
            cgroups: HashMap::new(),
            own_cgroup: None,
        };
        system.own_cgroup = Some(system.cgroup_of(std::process::id().into()));
        system
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap_or_default()
    }

    /// Forgets the figures of the last round.
    pub fn refresh(&mut self) {
        self.shared = None;
        self.cgroups.clear();
        if let Some(cgroup) = &mut self.own_cgroup {
            cgroup.count_oom_kills(&self.root);
        }
    }

    pub fn cgroup_of(&mut self, pid: u64) -> Cgroup {
        let membership = self.read(&format!("proc/{pid}/cgroup"));
        if !self.cgroups.contains_key(&membership) {
            let mut cgroup =
                Cgroup::find(&self.root, &membership, &self.read("proc/self/mountinfo"))
                    .unwrap_or_default();
            cgroup.count_oom_kills(&self.root);
            self.cgroups.insert(membership.clone(), cgroup);
        }
        self.cgroups[&membership].clone()
    }

    pub fn sample(&mut self, pid: u64, cgroup: &mut Cgroup) -> Sample {
        cgroup.count_oom_kills(&self.root);
        let pages = self
            .read(&format!("proc/{pid}/statm"))
            .split(' ')
            .nth(1)
            .and_then(|pages| pages.parse::<u64>().ok());
        let (cgroup_used_bytes, cgroup_limit_bytes) = cgroup.usage();
        let shared = self.shared.take().unwrap_or_else(|| self.sample_machine());
        let shared = self.shared.insert(shared).clone();
        // A process that is exiting has no pages left, which says nothing of what it used.
        let rss_bytes = pages.filter(|&pages| pages > 0).map(|pages| pages * sys::page_bytes());
        Sample { rss_bytes, cgroup_used_bytes, cgroup_limit_bytes, ..shared }
    }

    /// Which GPUs the samples are of. It is empty until a sample has some.
    pub fn gpus(&self) -> Vec<Gpu> {
        self.devices.lock().map(|devices| devices.gpus.clone()).unwrap_or_default()
    }

    fn sample_machine(&self) -> Sample {
        let text = self.read("proc/meminfo");
        let [total, available] =
            ["MemTotal:", "MemAvailable:"].map(|name| field(&text, name).map(|kib| kib * 1024));
        Sample {
            machine_total_bytes: total,
            machine_available_bytes: available,
            machine_used_bytes: total
                .zip(available)
                .map(|(total, available)| total.saturating_sub(available)),
            devices: self.devices.lock().map(|devices| devices.samples.clone()).unwrap_or_default(),
            ..Default::default()
        }
    }

    /// True if the OOM killer has just struck in a cgroup: by default the sealer's own, for a
    /// process that died before it could be looked at. The kernel does not name the victim, so this
    /// is evidence only about a process that `SIGKILL` has just ended.
    pub fn has_new_oom_kill(&mut self, cgroup: Option<&mut Cgroup>) -> bool {
        cgroup.or(self.own_cgroup.as_mut()).is_some_and(|cgroup| {
            cgroup.count_oom_kills(&self.root);
            cgroup.last_oom_kill.is_some_and(|when| when.elapsed() < DYING_TIME)
        })
    }
}

impl Cgroup {
    /// Finds the memory controller's directory from `/proc/PID/cgroup` and the table of mounts.
    fn find(root: &Path, membership: &str, mounts: &str) -> Option<Cgroup> {
        let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let entries =
            || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let version_1 = entries().find(|(controllers, _)| has_memory(controllers));
        let (controllers, path) =
            version_1.or_else(|| entries().find(|(controllers, _)| controllers.is_empty()))?;
        let is_version_2 = controllers.is_empty();
        mounts.lines().find_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let (mount, file_system): (Vec<_>, Vec<_>) =
                (mount.split(' ').collect(), file_system.split(' ').collect());
            let is_ours = if is_version_2 {
                file_system[0] == "cgroup2"
            } else {
                file_system[0] == "cgroup" && has_memory(file_system.get(2)?)
            };
            let inside = Path::new(path).strip_prefix(mount.get(3)?).ok().filter(|_| is_ours)?;
            let top = root.join(mount.get(4)?.trim_start_matches('/'));
            let directories = inside.ancestors().map(|above| top.join(above)).collect();
            Some(Cgroup { directories, is_version_2, ..Default::default() })
        })
    }

    /// The usage and limit of the cgroup whose limit is lowest, since that is the one that kills.
    fn usage(&self) -> (Option<u64>, Option<u64>) {
        let (used, limit) = if self.is_version_2 {
            ("memory.current", "memory.max")
        } else {
            ("memory.usage_in_bytes", "memory.limit_in_bytes")
        };
        let limits = self
            .directories
            .iter()
            .filter_map(|directory| Some((directory, number(&directory.join(limit))?)));
        let tightest =
            limits.filter(|(_, bytes)| *bytes < NO_LIMIT).min_by_key(|(_, bytes)| *bytes);
        let directory = tightest.map(|(directory, _)| directory).or(self.directories.first());
        let used = |directory: &PathBuf| {
            Some(number(&directory.join(used))?.saturating_sub(self.cache_bytes(directory)))
        };
        (directory.and_then(used), tightest.map(|(_, bytes)| bytes))
    }

    /// The part of a cgroup's usage that the kernel takes back before it kills anything. Files in
    /// tmpfs are no part of these lists.
    fn cache_bytes(&self, directory: &Path) -> u64 {
        let names: &[&str] = match self.is_version_2 {
            true => &["active_file", "inactive_file", "slab_reclaimable"],
            false => &["total_active_file", "total_inactive_file"],
        };
        let text = fs::read_to_string(directory.join("memory.stat")).unwrap_or_default();
        names.iter().filter_map(|name| field(&text, name)).sum()
    }

    fn count_oom_kills(&mut self, root: &Path) {
        let name = if self.is_version_2 { "memory.events" } else { "memory.oom_control" };
        let count = |path: PathBuf| field(&fs::read_to_string(path).ok()?, "oom_kill");
        let own = self.directories.first().and_then(|directory| count(directory.join(name)));
        // Once a cgroup has been removed, the machine's count is no stand-in for its own.
        let is_gone = self.directories.first().is_some_and(|directory| !directory.exists());
        let kills = own.or_else(|| count(root.join("proc/vmstat")).filter(|_| !is_gone));
        if kills.zip(self.oom_kills).is_some_and(|(now, before)| now > before) {
            self.last_oom_kill = Some(Instant::now());
        }
        self.oom_kills = kills;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, files: &[(&str, &str)]) {
        for (path, text) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
    }

    #[test]
    fn version_2_gives_the_tightest_limit_and_its_oom_kills() {
        let root = tempfile::tempdir().unwrap();
        write(
            root.path(),
            &[
                ("proc/7/cgroup", "0::/pod/job\n"),
                ("proc/7/statm", "900 25 3 1 0 9 0\n"),
                ("proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:  400 kB\n"),
                (
                    "proc/self/mountinfo",
                    "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
                ),
                ("sys/fs/cgroup/pod/memory.max", "5000\n"),
                ("sys/fs/cgroup/pod/memory.current", "4900\n"),
                (
                    "sys/fs/cgroup/pod/memory.stat",
                    "file 990\nshmem 100\ninactive_file 600\nactive_file 290\nslab_reclaimable 10\n",
                ),
                ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
                ("sys/fs/cgroup/pod/job/memory.current", "3000\n"),
                ("sys/fs/cgroup/pod/job/memory.events", "oom 4\noom_kill 2\n"),
            ],
        );
        let mut system = System::at(root.path(), Default::default());
        let mut cgroup = system.cgroup_of(7);
        let sample = system.sample(7, &mut cgroup);
        assert_eq!((sample.cgroup_used_bytes, sample.cgroup_limit_bytes), (Some(4000), Some(5000)));
        assert_eq!(
            (sample.rss_bytes, sample.machine_used_bytes),
            (Some(25 * sys::page_bytes()), Some(600 << 10))
        );

        assert!(
            !system.has_new_oom_kill(Some(&mut cgroup)),
            "kills from before the process do not count"
        );
        write(root.path(), &[("sys/fs/cgroup/pod/job/memory.events", "oom 5\noom_kill 3\n")]);
        system.sample(7, &mut cgroup);
        assert!(
            system.has_new_oom_kill(Some(&mut cgroup)),
            "a sample taken while it dies does not hide the kill"
        );
    }

    #[test]
    fn version_1_is_found_under_a_container_s_mount() {
        let root = tempfile::tempdir().unwrap();
        write(
            root.path(),
            &[
                ("proc/7/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n"),
                (
                    "proc/self/mountinfo",
                    "2 1 0:2 /other /cg/cpu rw - cgroup cgroup rw,cpu\n3 1 0:3 /docker/abc /cg/memory rw - cgroup cgroup rw,memory\n",
                ),
                ("cg/memory/memory.limit_in_bytes", "9223372036854771712\n"),
                ("cg/memory/memory.usage_in_bytes", "1777\n"),
                (
                    "cg/memory/memory.stat",
                    "inactive_file 5\ntotal_inactive_file 700\ntotal_active_file 300\n",
                ),
                ("cg/memory/memory.oom_control", "oom_kill_disable 0\noom_kill 0\n"),
            ],
        );
        let mut system = System::at(root.path(), Default::default());
        let mut cgroup = system.cgroup_of(7);
        assert_eq!(cgroup.usage(), (Some(777), None));
        write(root.path(), &[("cg/memory/memory.oom_control", "oom_kill_disable 0\noom_kill 1\n")]);
        assert!(system.has_new_oom_kill(Some(&mut cgroup)));
    }
}
