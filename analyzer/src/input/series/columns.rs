//! Which columns of a table hold sizes and limits, and in what unit.

use super::chosen_unit;
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::text::number::{self, Amount, Decimal, SizeUnit};
use crate::input::text::{Column, Row, Table, words};

const MAX_SERIES: usize = 16;
/// Words for memory in use, the most telling first.
const IN_USE: [&str; 12] = [
    "peak",
    "rss",
    "used",
    "allocated",
    "resident",
    "usage",
    "reserved",
    "memory",
    "mem",
    "size",
    "res",
    "ram",
];
const MEMORY: [&str; 6] = ["memory", "mem", "ram", "vram", "rss", "heap"];
const LIMITS: [&str; 4] = ["limit", "limits", "capacity", "total"];
/// Words for sizes that are not the point of a table.
const ASIDE: [&str; 12] = [
    "limit",
    "limits",
    "total",
    "available",
    "free",
    "delta",
    "diff",
    "swap",
    "capacity",
    "requests",
    "vsz",
    "virt",
];
pub const FREE: [&str; 4] = ["free", "available", "avail", "remaining"];
/// Words for things other than memory, which can also have a size or a usage.
const ELSEWHERE: [&str; 7] = ["cpu", "gpu", "disk", "net", "network", "io", "power"];
const NOT_SIZES: [&str; 10] =
    ["per", "s", "sec", "percent", "pct", "util", "utilization", "batch", "id", "index"];
/// More words that say what is measured, as opposed to whose memory it is.
const MEASURES: [&str; 19] = [
    "real", "virtual", "vms", "uss", "pss", "shared", "cache", "cached", "buffers", "active",
    "current", "max", "min", "mean", "avg", "working", "set", "external", "in",
];
const KIB: SizeUnit = SizeUnit { power: 1, is_binary: true };
const MIB: SizeUnit = SizeUnit { power: 2, is_binary: true };
/// nvidia-smi gives these in MiB, also under `nounits`.
const OF_NVIDIA_SMI: [&str; 3] = ["memory.used", "memory.free", "memory.total"];

pub struct SizeColumn {
    pub index: usize,
    /// From `--unit`, which overrules the table.
    chosen_unit_bytes: Option<u64>,
    /// From the header. A cell's own unit comes first.
    unit: Option<SizeUnit>,
    /// What the K of `KB` stands for.
    base: u64,
    /// It has no value in the first rows, as for a pod that started later.
    pub is_late: bool,
}

/// The columns of sizes in a table.
pub struct Sizes {
    /// The main one first.
    pub columns: Vec<SizeColumn>,
    /// How many of the first give the same figure for different GPUs or containers. At least 1.
    pub peers: usize,
}

impl Sizes {
    /// The column that `options` names, or else all that hold sizes. `taken` hold something else.
    pub fn choose(table: &Table, options: &Options, base: u64, taken: &[usize]) -> Result<Sizes> {
        let (indices, peers) = match &options.column {
            Some(name) => (vec![find(table, name)?], 1),
            None => with_peers(table, guess(table), taken, options.unit.is_some()),
        };
        let Some(&main) = indices.first().filter(|&&main| !is_percent(table, main)) else {
            let is_share = |&i: &usize| is_percent(table, i) && has(&table.columns()[i], &MEMORY);
            let share =
                indices.first().copied().or_else(|| (0..table.columns().len()).find(is_share));
            return Err(Fault::Content {
                cause: share.map_or(
                    "no column of this table is named like a size".to_owned(),
                    |share| {
                        format!(
                            "column {} holds percentages, and a size is needed",
                            table.title(share)
                        )
                    },
                ),
                help: format!("choose one with --column; it has {}", titles(table)),
            });
        };
        let chosen_unit_bytes = chosen_unit(options)?;
        // With `--unit MB`, a cell's `GB` is a power of 1000 too.
        let base =
            if chosen_unit_bytes.is_some_and(|bytes| bytes % 1000 == 0) { 1000 } else { base };
        let mut columns = vec![SizeColumn::new(table, main, base)];
        columns.extend(indices[1..].iter().map(|&index| SizeColumn::new(table, index, base)));
        columns[..peers].iter_mut().for_each(|column| column.chosen_unit_bytes = chosen_unit_bytes);
        Ok(Sizes { columns, peers })
    }
}

impl SizeColumn {
    pub fn new(table: &Table, index: usize, base: u64) -> SizeColumn {
        let unit = unit_of(table, index).or_else(|| usual_unit(table, index).map(|own| own.0));
        let is_late = !table.sample().is_empty() && is_blank(table, index);
        SizeColumn { index, chosen_unit_bytes: None, unit, base, is_late }
    }

    pub fn is_free(&self, table: &Table) -> bool {
        names_free_memory(&table.columns()[self.index].name) && !is_pods(table, self.index)
    }

    /// The column that holds this one's limit: `memory.total` for `memory.used`.
    pub fn limit_column(&self, table: &Table) -> Option<SizeColumn> {
        let own = &table.columns()[self.index];
        let is_limit = |&index: &usize| {
            let column = &table.columns()[index];
            let is_general = |word: &str| {
                ["memory", "mem", "cgroup", "container"].contains(&word) || LIMITS.contains(&word)
            };
            let mut specific =
                column.words().filter(|word| !is_general(word) && SizeUnit::parse(word).is_none());
            index != self.index
                && has(column, &LIMITS)
                && !is_percent(table, index)
                && (unit_of(table, index).is_some() || self.unit.is_none() || has(column, &MEMORY))
                && specific.all(|word| has(own, &[word]))
        };
        let mut limit =
            SizeColumn::new(table, (0..table.columns().len()).find(is_limit)?, self.base);
        if limit.unit.is_none() || limit.unit == self.unit {
            (limit.unit, limit.chosen_unit_bytes) = (self.unit, self.chosen_unit_bytes);
        }
        Some(limit)
    }

    /// True for a name such as `total`, which is a limit only if its value never changes.
    pub fn is_vague_limit(&self, table: &Table) -> bool {
        !has(&table.columns()[self.index], &LIMITS[..3])
    }

    /// `None` if the cell has no value.
    pub fn read(&self, table: &Table, row: &Row) -> Result<Option<u64>> {
        let (used, limit) = used_and_limit(row.cell(self.index));
        let bytes = self.bytes(table, row, used)?;
        // Docker writes `0B / 0B` for a container that is not running.
        Ok(bytes
            .filter(|&bytes| bytes > 0 || limit.is_none() || self.own_limit(table, row).is_some()))
    }

    /// The second size in a cell such as `100MiB / 512MiB`.
    pub fn own_limit(&self, table: &Table, row: &Row) -> Option<u64> {
        let limit = used_and_limit(row.cell(self.index)).1?;
        self.bytes(table, row, limit).ok()?.filter(|&bytes| bytes > 0)
    }

    fn bytes(&self, table: &Table, row: &Row, text: &str) -> Result<Option<u64>> {
        let Some((amount, own_unit)) = table.number_in(row, self.index, text)? else {
            return Ok(None);
        };
        let bad = |complaint| table.bad_cell(row, self.index, complaint);
        let unit = match own_unit {
            "" => self.unit,
            own => Some(SizeUnit::of_cell(own).ok_or_else(|| bad("is not a size"))?),
        };
        let unit_bytes = match (self.chosen_unit_bytes, unit) {
            (Some(chosen), _) if own_unit.is_empty() || unit == self.unit => chosen,
            (_, Some(unit)) => unit.bytes(self.base),
            // An average of bytes has fractions, and nothing else is this large.
            _ if amount.is_whole() || amount.to_f64() >= 1e7 => 1,
            _ => {
                let cause =
                    format!("column {} has fractions, and no unit", table.title(self.index));
                return Err(row.fault(cause, "give the unit, as in --unit MiB"));
            }
        };
        amount.times(unit_bytes).map(Some).ok_or_else(|| bad("is negative or too large"))
    }

    /// What had to be assumed about the unit.
    pub fn assumption(&self, table: &Table) -> Option<String> {
        let title = table.title(self.index);
        match unit_of(table, self.index) {
            _ if self.chosen_unit_bytes.is_some() => None,
            None => {
                let how = usual_unit(table, self.index).map_or("bytes", |own| own.1);
                Some(format!("column {title} was read as {how}; --unit gives another unit"))
            }
            Some(SizeUnit { power, is_binary: false }) if self.base == 1024 => {
                let prefix = ["", "K", "M", "G", "T"][power as usize];
                Some(format!(
                    "column {title} was read as {prefix}iB; --unit {prefix}B reads it in powers \
                     of 1000"
                ))
            }
            Some(_) => None,
        }
    }
}

/// True for a name such as `mem_available_mb`.
pub fn names_free_memory(name: &str) -> bool {
    words(name).iter().any(|word| FREE.contains(&word.as_str()))
}

/// True for a name such as `rss_mb`, and not for a high-water mark, a cache or a disk.
pub fn names_memory_in_use(name: &str) -> bool {
    let words = words(name);
    let has = |list: &[&str]| words.iter().any(|word| list.contains(&word.as_str()));
    (has(&MEMORY) || has(&["used", "allocated", "resident", "uss", "pss"]))
        && !has(&ASIDE)
        && !has(&ELSEWHERE[2..])
        && !has(&["peak", "max", "hwm", "reserved", "cache", "cached", "avail", "virtual"])
}

pub fn find(table: &Table, name: &str) -> Result<usize> {
    table.find(name).ok_or_else(|| Fault::Content {
        cause: format!("the table has no column {}", quoted(name)),
        help: format!("it has {}", titles(table)),
    })
}

pub fn is_percent(table: &Table, index: usize) -> bool {
    table.header().cell(index).contains('%')
        || table.columns()[index].unit == "%"
        || amounts(table, index).next().is_some_and(|(_, unit)| unit == "%")
}

fn titles(table: &Table) -> String {
    let named = (0..table.columns().len()).filter(|&i| !table.columns()[i].name.is_empty());
    named.take(30).map(|index| table.title(index)).collect::<Vec<_>>().join(", ")
}

fn has(column: &Column, words: &[&str]) -> bool {
    column.words().any(|word| words.contains(&word))
}

fn used_and_limit(cell: &str) -> (&str, Option<&str>) {
    match cell.split_once('/') {
        Some((used, limit)) if limit.contains(|c: char| c.is_ascii_digit() || c == '-') => {
            (used.trim(), Some(limit.trim()))
        }
        _ => (cell, None),
    }
}

/// The numbers in a column's first cells, with their units.
fn amounts<'t>(table: &'t Table, index: usize) -> impl Iterator<Item = (Amount, &'t str)> {
    // Docker gives its traffic as two sizes too.
    let is_memory = has(&table.columns()[index], &MEMORY);
    let cells = table.sample().iter().map(move |row| row.cell(index));
    let cells = cells.map(move |cell| if is_memory { used_and_limit(cell).0 } else { cell });
    cells.filter_map(|cell| number::parse(cell, Some(Decimal::Point)).ok())
}

/// The unit in a column's name, below it, or in its first cells.
fn unit_of(table: &Table, index: usize) -> Option<SizeUnit> {
    let column = &table.columns()[index];
    // A lone `b` is as likely a name as a unit, and `250m` is as likely a share of a processor.
    let in_name = column.words().rev().filter(|&word| word != "b").find_map(SizeUnit::parse);
    let of_cell = if has(column, &MEMORY) { SizeUnit::of_cell } else { SizeUnit::parse };
    in_name.or(SizeUnit::parse(&column.unit)).or_else(|| of_cell(amounts(table, index).next()?.1))
}

/// The unit of a column that states none, where its writer is known, and that in words.
fn usual_unit(table: &Table, index: usize) -> Option<(SizeUnit, &'static str)> {
    let title = table.header().cell(index).to_lowercase();
    let is_small = |(amount, _): (Amount, &str)| amount.to_f64() < 1e6;
    if OF_NVIDIA_SMI.contains(&&*title) && amounts(table, index).all(is_small) {
        return Some((MIB, "MiB, as nvidia-smi writes it"));
    }
    is_from_ps(table, index).then_some((KIB, "KiB, as ps and top write it"))
}

fn is_blank(table: &Table, index: usize) -> bool {
    let is_missing = |cell| number::parse(cell, None) == Err(number::NoNumber::Missing);
    table.sample().iter().all(|row| is_missing(row.cell(index)))
}

/// True for a title such as `rate-limit-7d9f`, whose words say nothing of what is measured.
fn is_pods(table: &Table, index: usize) -> bool {
    let (title, column) = (table.header().cell(index), &table.columns()[index]);
    title.contains('-')
        && !title.contains([' ', '_'])
        && !column.words().all(is_measure)
        && !has(column, &MEMORY)
}

fn is_measure(word: &str) -> bool {
    [&IN_USE[..], &MEMORY, &ASIDE, &MEASURES].iter().any(|words| words.contains(&word))
        || SizeUnit::parse(word).is_some()
}

/// True for `RSS` beside `VSZ`, unless its values are whole pages in bytes.
fn is_from_ps(table: &Table, index: usize) -> bool {
    let is_sibling = |other: &String| {
        ["vsz", "virt", "%mem", "pmem"].iter().any(|name| other.eq_ignore_ascii_case(name))
    };
    ["rss", "res", "rsz", "vsz", "virt", "shr"].contains(&&*table.columns()[index].name)
        && table.header().cells.iter().any(is_sibling)
        && !are_pages(amounts(table, index).map(|(amount, _)| amount))
}

/// A process's size in bytes is a multiple of a page. In KiB, one value in a thousand looks so.
pub fn are_pages(mut amounts: impl Iterator<Item = Amount>) -> bool {
    amounts.all(
        |amount| matches!(amount, Amount::Whole(bytes) if bytes % 4096 == 0 && bytes >= 2 << 20),
    )
}

fn guess(table: &Table) -> Vec<usize> {
    let columns = table.columns();
    let is_size = |(_, unit): (Amount, &str)| unit.is_empty() || number::is_unit(unit);
    let has_numbers =
        |&index: &usize| table.sample().is_empty() || amounts(table, index).any(is_size);
    let plausible =
        (0..columns.len()).filter(|&i| !has(&columns[i], &NOT_SIZES) && !is_percent(table, i));
    let (mut found, unitless): (Vec<_>, Vec<_>) =
        plausible.filter(has_numbers).partition(|&i| unit_of(table, i).is_some());
    let is_elsewhere = |column: &Column| has(column, &ELSEWHERE) && !has(column, &MEMORY);
    if found.iter().all(|&index| has(&columns[index], &ASIDE)) {
        let is_named =
            |&index: &usize| has(&columns[index], &IN_USE) && !is_elsewhere(&columns[index]);
        found.extend(unitless.into_iter().filter(is_named));
    }

    // The order of the columns plays no part. Of one size in two units, the finer is kept.
    let stem = |index: usize| -> Vec<&str> {
        columns[index].words().filter(|word| SizeUnit::parse(word).is_none()).collect()
    };
    found.sort_by_key(|&index| {
        let column = &columns[index];
        let telling = IN_USE.iter().position(|word| has(column, &[word])).unwrap_or(IN_USE.len());
        // `MEM USAGE / LIMIT` holds both.
        let is_aside = has(column, &ASIDE) && !has(column, &["usage"])
            || has(column, &["swap"])
            || has(column, &ELSEWHERE[2..]);
        (is_aside, telling, stem(index), unit_of(table, index).map(|unit| unit.power))
    });
    found.dedup_by_key(|index| stem(*index));
    found
}

/// Puts first the columns that give one figure for several things, and counts them. They are named
/// as `gpu0_used_mb` and `gpu1_used_mb` are, or after the things alone, as in Grafana's CSV.
fn with_peers(
    table: &Table,
    mut found: Vec<usize>,
    taken: &[usize],
    has_unit: bool,
) -> (Vec<usize>, usize) {
    let columns = table.columns();
    let measure = |index: usize| -> Vec<&str> {
        columns[index].words().filter(|word| is_measure(word)).collect()
    };
    let names_a_thing =
        |index: usize| !columns[index].name.is_empty() && !columns[index].words().all(is_measure);
    let is_aside = |index: usize| has(&columns[index], &ASIDE) && !is_pods(table, index);

    let holds_sizes = |&index: &usize| {
        let is_size = |(amount, unit): (Amount, &str)| {
            SizeUnit::parse(unit).is_some()
                || unit.is_empty() && (has_unit || amount.to_f64() >= 1e6)
        };
        amounts(table, index).any(is_size)
    };
    let others = (0..columns.len()).filter(|index| !taken.contains(index) && !is_aside(*index));
    let (mut numeric, rest): (Vec<usize>, Vec<usize>) =
        others.partition(|&index| amounts(table, index).next().is_some());
    let is_timed = taken.iter().any(|&index| has(&columns[index], &["time", "timestamp"]));
    // A name such as `api_rss_mb` says more than Grafana's do, and the next rule is for it.
    let has_unit_last =
        |&index: &usize| columns[index].words().next_back().and_then(SizeUnit::parse).is_some();
    // Among things, a name such as `cache` is a thing's too, if Grafana has written units in its cells.
    let is_formatted = |index: usize| amounts(table, index).any(|own| !own.1.is_empty());
    let is_of_a_thing =
        |i: &usize| (names_a_thing(*i) || is_formatted(*i)) && holds_sizes(i) && !has_unit_last(i);
    let is_grafanas =
        is_timed && numeric.iter().any(|&i| names_a_thing(i)) && numeric.iter().all(is_of_a_thing);
    let peers: Vec<usize> = match found.first() {
        _ if is_grafanas => {
            numeric.extend(rest.into_iter().filter(|&i| names_a_thing(i) && is_blank(table, i)));
            numeric
        }
        Some(&main) if names_a_thing(main) && !is_aside(main) => found
            .iter()
            .copied()
            .filter(|&index| names_a_thing(index) && measure(index) == measure(main))
            .collect(),
        _ => Vec::new(),
    };
    let count = peers.len().max(1);
    found.retain(|index| !peers.contains(index));
    found.splice(..0, peers);
    found.truncate(count.max(MAX_SERIES));
    (found, count)
}
