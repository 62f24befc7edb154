//! What this machine has for the replays: its processors, and the memory that it can safely spare.

use std::fs;
use std::path::Path;

/// The number after `name` in lines of names and numbers.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(name)).then(|| words.next()?.parse().ok())?
    })
}

/// What a process holds that the kernel cannot drop.
pub fn held_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(
        ["RssAnon:", "RssShmem:", "VmSwap:"]
            .iter()
            .filter_map(|name| field(&status, name))
            .sum::<u64>()
            << 10,
    )
}

/// How many processors this process, and so a replay, may run on.
pub fn processors() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:"))?;
    Some(mask.chars().filter_map(|c| c.to_digit(16)).map(u32::count_ones).sum())
}

/// Four fifths of what is free on the machine, or in this process's cgroup if that has less.
pub fn spare_bytes() -> Option<u64> {
    free_bytes(Path::new("/")).map(|bytes| bytes / 5 * 4)
}

fn free_bytes(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:")?.saturating_mul(1024);
    let mut least = machine;
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let Some((_, (controllers, path))) =
            line.split_once(':').and_then(|own| Some((own.0, own.1.split_once(':')?)))
        else {
            continue;
        };
        let (mount, [limit, used, cache]) = match controllers {
            "" => ("", ["memory.max", "memory.current", "inactive_file"]),
            _ if controllers.split(',').any(|name| name == "memory") => (
                "memory",
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            ),
            _ => continue,
        };
        // Inside a container, the top of the mount is its own cgroup, and the deeper paths are missing.
        for above in Path::new(path.trim_start_matches('/')).ancestors() {
            let directory = root.join("sys/fs/cgroup").join(mount).join(above);
            let number = |name| read(&directory.join(name)).trim().parse::<u64>().ok();
            if let Some((limit, used)) = number(limit).zip(number(used)) {
                let cache = field(&read(&directory.join("memory.stat")), cache).unwrap_or(0);
                least = least.min(limit.saturating_sub(used.saturating_sub(cache)));
            }
        }
    }
    Some(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   4000 kB\n");
        assert_eq!(free_bytes(root.path()), Some(4_096_000));
        write("proc/self/cgroup", "0::/pod/job\n");
        write("sys/fs/cgroup/pod/job/memory.max", "max\n");
        write("sys/fs/cgroup/pod/memory.max", "900\n");
        write("sys/fs/cgroup/pod/memory.current", "700\n");
        write("sys/fs/cgroup/pod/memory.stat", "anon 600\ninactive_file 100\n");
        assert_eq!(free_bytes(root.path()), Some(300));
    }
}
