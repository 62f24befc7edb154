//! Cuts a process's address space into regions of one kind each, from `/proc/PID/maps`.

use std::collections::HashSet;
use std::ops::Range;

use poolscope_schema::fact::RegionKind;

use super::module_files::{ModuleFile, ModuleFiles};

/// glibc's heaps for threads begin at multiples of this, and reserve this much.
const ARENA_BYTES: u64 = 64 << 20;
const LARGEST_GUARD_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Area {
    pub range: Range<u64>,
    pub kind: RegionKind,
    pub name: String,
    /// False for a reservation, which has pages only if it was accessible before.
    pub is_accessible: bool,
}

/// One line of `maps`.
struct Line<'a> {
    range: Range<u64>,
    access: &'a str,
    name: &'a str,
}

impl<'a> Line<'a> {
    fn parse(text: &'a str) -> Option<Line<'a>> {
        let mut fields = text.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        Some(Line { range, access, name: fields.nth(3).unwrap_or_default().trim_start() })
    }

    fn is_reservation(&self) -> bool {
        self.access.starts_with("---")
    }

    fn is_file(&self) -> bool {
        self.name.starts_with('/')
    }

    fn is_shared_memory(&self) -> bool {
        let places = ["/dev/shm/", "/memfd:", "/SYSV", "/dev/zero", "[anon_shmem:"];
        self.access.ends_with('s') && places.iter().any(|place| self.name.starts_with(place))
    }

    /// Devices' memory and hugetlbfs are no part of RSS.
    fn is_outside_rss(&self) -> bool {
        let is_memory = ["/dev/shm/", "/dev/zero"].iter().any(|own| self.name.starts_with(own));
        self.name.starts_with("/dev/") && !is_memory
            || ["/anon_hugepage", "[vsyscall", "[vvar"].iter().any(|own| self.name.starts_with(own))
            || self.name.contains("/hugepages/")
    }

    fn is_recorder(&self) -> bool {
        let (folder, file) = self.name.rsplit_once('/').unwrap_or_default();
        let folder = folder.rsplit('/').next().unwrap_or_default();
        let is_spool = file.ends_with(".spool") || file == "control";
        is_spool && folder.contains("spool-")
            || file.starts_with("libpoolscope") && file.contains(".so")
            || file.starts_with("memfd:libpoolscope")
            || self.name.is_empty() && self.access == "-w-p"
    }
}

/// The areas that can have resident pages, by address.
pub fn areas(maps: &str, files: &mut ModuleFiles) -> Vec<Area> {
    let mut lines: Vec<Line> = maps.lines().filter_map(Line::parse).collect();
    lines.retain(|line| !line.is_outside_rss());
    let runnable = lines.iter().filter(|line| line.access.ends_with("xp") && !line.name.is_empty());
    let modules: HashSet<&str> = runnable.map(|line| line.name).collect();

    let mut areas: Vec<Area> = Vec::new();
    // The latest module's name, where it ends, and whether it is the recorder's.
    let mut module = ("", 0, false);
    let mut unwind_tables = 0..0;
    for (index, line) in lines.iter().enumerate() {
        let is_accessible = !line.is_reservation();
        let mut add = |range: Range<u64>, kind, name: &str| {
            // The list is read in pieces, so a line can repeat addresses that changed meanwhile.
            let start = range.start.max(areas.last().map_or(0, |last| last.range.end));
            match areas.last_mut() {
                _ if start >= range.end => {}
                Some(last)
                    if last.range.end == start
                        && (last.kind, &*last.name) == (kind, name)
                        && kind == RegionKind::Module =>
                {
                    last.range.end = range.end;
                }
                _ => areas.push(Area {
                    range: start..range.end,
                    kind,
                    name: name.to_owned(),
                    is_accessible,
                }),
            }
        };
        let is_module = modules.contains(line.name) && (line.is_file() || line.name == "[vdso]");
        if is_module && (module.0 != line.name || line.range.start >= module.1) {
            let ModuleFile { bytes, unwind_tables: tables } = files.of(line.name);
            let address = |offset: u64| line.range.start.saturating_add(offset);
            module = (line.name, address(bytes), line.is_recorder());
            unwind_tables = address(tables.start)..address(tables.end);
        }
        let mut range = line.range.clone();
        if !line.is_file() && line.access.starts_with("rw") && range.start < module.1 {
            let kind = if module.2 { RegionKind::Recorder } else { RegionKind::StaticData };
            add(range.start..range.end.min(module.1), kind, module.0);
            range.start = module.1;
        }
        let before = index
            .checked_sub(1)
            .map(|index| &lines[index])
            .filter(|own| own.range.end == line.range.start);
        let after = lines.get(index + 1).filter(|own| own.range.start == line.range.end);
        let kind = if is_module && !line.is_recorder() {
            RegionKind::Module
        } else {
            kind_of(line, before, after)
        };
        let tables = unwind_tables.start.max(range.start)..unwind_tables.end.min(range.end);
        if kind == RegionKind::Module && !tables.is_empty() {
            add(range.start..tables.start, kind, line.name);
            range.start = tables.end;
            add(tables, RegionKind::UnwindTables, line.name);
        }
        add(range, kind, if kind == RegionKind::Recorder { "" } else { line.name });
    }
    areas
}

/// `before` and `after` are the lines that touch this one.
fn kind_of(line: &Line, before: Option<&Line>, after: Option<&Line>) -> RegionKind {
    let is_reserve = |own: &&Line| own.is_reservation() && !own.is_file();
    let is_aligned = |address: u64| address.is_multiple_of(ARENA_BYTES);
    let is_guard = |own: &Line| {
        own.range.end - own.range.start <= LARGEST_GUARD_BYTES && !is_aligned(own.range.end)
    };
    // The rest of an arena's reservation can be joined with another reservation above it.
    let is_arena = is_aligned(line.range.start)
        && (is_aligned(line.range.end)
            || after
                .filter(is_reserve)
                .is_some_and(|own| own.range.end >= line.range.end.next_multiple_of(ARENA_BYTES)));
    match line.name {
        _ if line.is_recorder() => RegionKind::Recorder,
        _ if line.is_shared_memory() => RegionKind::SharedMemory,
        "/dev/zero" => RegionKind::Anonymous,
        _ if line.is_file() => RegionKind::File,
        "[heap]" => RegionKind::Break,
        "[stack]" => RegionKind::MainStack,
        _ if !line.access.starts_with("rw") => RegionKind::Anonymous,
        _ if is_arena => RegionKind::Arena,
        _ if before.filter(is_reserve).is_some_and(is_guard) => RegionKind::ThreadStack,
        _ => RegionKind::Anonymous,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_region_is_told_apart() {
        let maps = "\
1000-2000 r--p 0 08:01 7   /opt/my app
2000-3000 r-xp 0 08:01 7   /opt/my app
3000-4000 rw-p 0 08:01 7   /opt/my app
4000-9000 rw-p 0 00:00 0
10000-20000 rw-p 0 00:00 0   [heap]
4000000-4021000 rw-p 0 00:00 0
4021000-8000000 ---p 0 00:00 0
9000000-9001000 ---p 0 00:00 0
9001000-9801000 rw-p 0 00:00 0
a000000-a001000 r--s 0 08:01 8   /data/pack
a001000-a002000 rw-s 0 00:01 9   /dev/zero (deleted)
a002000-a003000 rw-s 0 00:05 3   /dev/nvidia0
a003000-a004000 rw-s 0 08:01 4   /run/spool-1-host/host-app-7.spool
a004000-a005000 -w-p 0 00:00 0
b000000-b001000 rw-p 0 00:00 0   [stack]";
        let file = ModuleFile { bytes: 0x5000, unwind_tables: 0x1000..0x2000 };
        let mut files = ModuleFiles([("/opt/my app".to_owned(), file)].into());
        let found = areas(maps, &mut files).into_iter().filter(|area| area.is_accessible);
        use RegionKind::*;
        assert_eq!(
            found.map(|area| (area.range.start, area.kind)).collect::<Vec<_>>(),
            [
                (0x1000, Module),
                (0x2000, UnwindTables),
                (0x3000, Module),
                (0x4000, StaticData),
                (0x6000, Anonymous),
                (0x10000, Break),
                (0x400_0000, Arena),
                (0x900_1000, ThreadStack),
                (0xa00_0000, File),
                (0xa00_1000, SharedMemory),
                (0xa00_3000, Recorder),
                (0xa00_4000, Recorder),
                (0xb00_0000, MainStack),
            ]
        );
    }
}
