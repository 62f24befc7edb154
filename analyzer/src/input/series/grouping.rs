//! Tells which rows of a table are about the same GPU, container or process.

use foldhash::{HashMap, HashSet};

use super::{columns, members};
use crate::input::Options;
use crate::input::fault::Result;
use crate::input::text::number;
use crate::input::text::{Row, Table, plain};
use crate::limits;

/// How much a column's name says about whether it names what a row is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// The user or the monitor's format says so.
    Given,
    /// Such as `pid`: it does, if its values come again.
    Strong,
    /// Such as `name`: it does, if its values take turns.
    Weak,
    /// It does, if it alone tells apart rows that have the same time.
    Unknown,
}

/// Names of columns, without their spaces, in the order in which they make a member's name. Each
/// group has the word that goes before a value which is a bare number.
const KEYS: [(&[&str], &str, Trust); 9] = [
    (
        &["host", "hostname", "node", "nodename", "instance", "machine", "server"],
        "host",
        Trust::Strong,
    ),
    (
        &["namespace", "pod", "podname", "container", "containername", "service", "series"],
        "",
        Trust::Strong,
    ),
    (&["rank", "globalrank", "localrank"], "rank", Trust::Strong),
    (&["worker", "workerid"], "worker", Trust::Strong),
    (
        &["gpuid", "gpuindex", "gpuidx", "device", "deviceid", "deviceindex", "card"],
        "GPU",
        Trust::Strong,
    ),
    (&["gpu", "index"], "GPU", Trust::Weak),
    (&["pid", "tgid", "processid"], "pid", Trust::Strong),
    (&["name", "names", "app", "job", "metric", "id"], "", Trust::Weak),
    (&["containerid", "uuid", "gpuuuid", "pcibusid", "gpubusid", "serial"], "", Trust::Strong),
];
/// A process's command can change, so beside a pid these only name it.
const COMMANDS: [&str; 7] = ["command", "cmd", "comm", "args", "process", "processname", "name"];
/// These say where in its work one program was.
const STAGES: [&str; 12] = [
    "split", "phase", "stage", "state", "status", "mode", "tag", "when", "level", "message",
    "epoch", "batch",
];
const MOST_UNKNOWN: usize = 8;
/// Bare numbers under a vague name are taken for this many GPUs at most.
const MOST_NUMBERED: usize = 16;

/// A column that may name what its rows are about.
struct Key {
    column: usize,
    word: String,
    trust: Trust,
    is_pid: bool,
    ids: HashMap<String, u32>,
    values: Vec<String>,
    /// For each row, its place in `values`.
    rows: Vec<u32>,
}

pub struct Grouping {
    keys: Vec<Key>,
    /// The column that names processes, and the latest name of each pid.
    commands: Option<(usize, HashMap<u32, String>)>,
}

pub struct Group {
    pub name: String,
    pub rows: Vec<usize>,
}

impl Grouping {
    /// `taken` are the columns of sizes, times and markers. With `is_monitor`, names are reliable.
    pub fn new(
        table: &Table,
        options: &Options,
        taken: &[usize],
        is_monitor: bool,
    ) -> Result<Grouping> {
        let key = |column: usize, word: &str, trust| Key {
            column,
            word: if word.is_empty() {
                table.columns()[column].name.replace('_', " ")
            } else {
                word.to_owned()
            },
            trust,
            is_pid: word == "pid",
            ids: HashMap::default(),
            values: Vec::new(),
            rows: Vec::new(),
        };
        let free = |name: &str| {
            table.find(name).filter(|&c| !taken.contains(&c) && !columns::is_percent(table, c))
        };
        let mut keys: Vec<Key> = Vec::new();
        for (names, word, trust) in KEYS {
            let trust = if is_monitor { Trust::Given } else { trust };
            keys.extend(
                names.iter().filter_map(|name| free(name)).map(|column| key(column, word, trust)),
            );
        }
        // Docker's JSON has a container's id under `Container`, and its name beside it.
        let id = free("container").filter(|_| is_monitor && free("name").is_some());
        keys.retain(|key| Some(key.column) != id);
        let command = COMMANDS.iter().find_map(|name| free(name));
        let has_pid = keys.iter().any(|key| key.is_pid);
        if has_pid {
            keys.retain(|key| Some(key.column) != command);
        } else if let Some(column) =
            command.filter(|&column| keys.iter().all(|key| key.column != column))
        {
            keys.push(key(column, "", if is_monitor { Trust::Given } else { Trust::Strong }));
        }
        let is_unknown = |&column: &usize| {
            let cells: HashSet<&str> = table.sample().iter().map(|row| row.cell(column)).collect();
            !taken.contains(&column)
                && Some(column) != command
                && keys.iter().all(|key| key.column != column)
                && !table.columns()[column].words().any(|word| STAGES.contains(&word))
                && 2 * cells.len() <= table.sample().len()
        };
        let unknown: Vec<usize> =
            (0..table.columns().len()).filter(is_unknown).take(MOST_UNKNOWN).collect();
        keys.extend(
            unknown
                .into_iter()
                .filter(|_| !is_monitor)
                .map(|column| key(column, "", Trust::Unknown)),
        );
        if !options.series_by.is_empty() {
            let named = options.series_by.iter().filter(|name| *name != "none");
            let chosen = |name: &String| {
                let column = columns::find(table, name)?;
                let known = keys.iter().find(|key| key.column == column);
                Ok(key(column, known.map_or("", |key| &key.word), Trust::Given))
            };
            keys = named.map(chosen).collect::<Result<_>>()?;
        }
        Ok(Grouping {
            keys,
            commands: command.filter(|_| has_pid).map(|column| (column, HashMap::default())),
        })
    }

    pub fn is_candidate(&self, column: usize) -> bool {
        self.keys.iter().any(|key| key.column == column)
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        for key in &mut self.keys {
            let cell = row.cell(key.column);
            let id = key.ids.get(cell).copied().unwrap_or_else(|| {
                // A spreadsheet may have turned one row's `api` into `Api`.
                let new = key.values.len() as u32;
                let id = *key.ids.entry(plain(cell).to_lowercase()).or_insert(new);
                key.values.extend((id == new).then(|| cell.to_owned()));
                *key.ids.entry(cell.to_owned()).or_insert(id)
            });
            key.rows.push(id);
            if key.is_pid
                && let Some((column, commands)) = &mut self.commands
            {
                row.cell(*column).clone_into(commands.entry(id).or_default());
            }
            let comes_again = key.trust == Trust::Strong && key.rows.len() >= 2 * key.values.len();
            if key.values.len() > limits::SERIES && (key.trust == Trust::Given || comes_again) {
                return Err(members::too_many());
            }
        }
        self.keys.retain(|key| key.values.len() <= limits::SERIES);
        Ok(())
    }

    /// Sorts `rows` into groups, and gives the columns that decided. `axis` is a row's time or step.
    pub fn finish(
        &self,
        rows: &[usize],
        axis: Option<&dyn Fn(usize) -> Option<i64>>,
    ) -> (Vec<Group>, Vec<usize>) {
        // Each row's group. Groups are numbered in the order of their first rows.
        let (mut groups, mut count) = (vec![0; rows.len()], 1);
        let mut chosen: Vec<&Key> = Vec::new();
        for key in &self.keys {
            let mut numbers = HashMap::default();
            let mut number = |pair| {
                let next = numbers.len();
                *numbers.entry(pair).or_insert(next)
            };
            let finer: Vec<usize> = rows
                .iter()
                .zip(&groups)
                .map(|(&row, &group)| number((group, key.rows[row])))
                .collect();
            let disorder = |groups: &[usize]| axis.map(|axis| disorder(rows, groups, axis));
            if numbers.len() > count
                && key.splits(rows, numbers.len(), disorder(&groups).zip(disorder(&finer)))
            {
                (groups, count) = (finer, numbers.len());
                chosen.push(key);
            } else if key.trust == Trust::Given
                && key.values.len() > 1
                && (key.is_pid || key.word == "name")
            {
                // It adds no group, but it is the name that people know.
                chosen.extend(
                    Some(key).filter(|_| key.is_pid || chosen.iter().all(|own| own.word != "GPU")),
                );
            }
        }
        if chosen.is_empty() {
            // A monitor's only process or container is known by its name too.
            chosen.extend(self.keys.iter().find(|key| key.trust == Trust::Given));
        }
        let mut all: Vec<Group> = Vec::new();
        for (&row, group) in rows.iter().zip(groups) {
            if group == all.len() {
                let parts = chosen.iter().map(|key| self.part_of_name(key, key.rows[row]));
                all.push(Group { name: parts.collect::<Vec<_>>().join(" "), rows: Vec::new() });
            }
            all[group].rows.push(row);
        }
        (all, chosen.iter().map(|key| key.column).collect())
    }

    fn part_of_name(&self, key: &Key, id: u32) -> String {
        let value = &key.values[id as usize];
        let command =
            self.commands.as_ref().filter(|_| key.is_pid).and_then(|(_, all)| all.get(&id));
        match command {
            Some(command) if !command.is_empty() => {
                format!("{} (pid {value})", short_command(command))
            }
            _ if value.is_empty() => format!("no {}", key.word),
            _ if value.parse::<u32>().is_ok() => format!("{} {value}", key.word),
            _ => value.clone(),
        }
    }
}

impl Key {
    /// True if the column names what `rows` are about. It would make `groups` of them, and
    /// `disorder` is that of their times without it and with it.
    fn splits(&self, rows: &[usize], groups: usize, disorder: Option<(usize, usize)>) -> bool {
        let comes_again = rows.len() >= 2 * groups;
        let changes = rows
            .windows(2)
            .map(|pair| (self.rows[pair[0]], self.rows[pair[1]]))
            .filter(|(a, b)| a != b);
        let (turns, kinds) = (changes.clone().count(), changes.collect::<HashSet<_>>().len());
        let values = self.values.len();
        let is_in_blocks = turns < values;
        // Readings of something else, such as a load, follow each other in no fixed order.
        let is_name =
            self.values.iter().any(|value| !value.is_empty() && !number::is_numeric(value))
                || values <= MOST_NUMBERED && kinds <= 2 * values;
        let restores_order = disorder.is_some_and(|(before, after)| {
            10 * after < before
                && (4 * before >= rows.len() || is_in_blocks && before + 1 >= values)
        });
        match self.trust {
            Trust::Given => true,
            Trust::Strong => comes_again || restores_order || disorder.is_none() && self.is_pid,
            Trust::Weak => comes_again && is_name && (restores_order || turns >= 2 * values),
            Trust::Unknown => comes_again && is_name && restores_order,
        }
    }
}

/// How many rows have the same time as the one before them in their group, or go against the flow.
fn disorder(rows: &[usize], groups: &[usize], axis: &dyn Fn(usize) -> Option<i64>) -> usize {
    let (mut latest, mut counts) = (HashMap::default(), [0; 3]);
    for (&row, group) in rows.iter().zip(groups) {
        if let Some((now, before)) =
            axis(row).and_then(|now| Some((now, latest.insert(group, now)?)))
        {
            counts[(now.cmp(&before) as i8 + 1) as usize] += 1;
        }
    }
    counts[1] + counts[0].min(counts[2])
}

/// `/usr/bin/python3 train.py --fast …` as `python3 train.py --fast`.
fn short_command(command: &str) -> String {
    let words = command.split(' ').map(|word| match word.starts_with('/') {
        true => word.rsplit('/').next().unwrap_or(word),
        false => word,
    });
    let whole = words.collect::<Vec<_>>().join(" ");
    match whole.char_indices().nth(32) {
        Some((end, _)) => format!("{}…", whole[..end].trim_end()),
        None => whole,
    }
}

/// The number of things that take turns in rows that do not name them, as the GPUs do in the output
/// of `nvidia-smi --query-gpu=timestamp,memory.used`. It is 1 if there is no sign of that.
///
/// `time` gives a row's time or its step. With `lists_all`, the log's writer is known to list
/// everything in each round. With `is_log`, the sizes alone can show the turns.
pub fn turns(
    rows: &[usize],
    size: impl Fn(usize) -> u64,
    time: impl Fn(usize) -> Option<i64>,
    lists_all: bool,
    is_log: bool,
) -> usize {
    let rows = &rows[..rows.len().min(4096)];
    let times: Option<Vec<i64>> = rows.iter().map(|&row| time(row)).collect();
    let roughness = |lag: usize| {
        let jumps = rows.iter().zip(&rows[lag..]).map(|(&a, &b)| size(a).abs_diff(size(b)) as f64);
        jumps.sum::<f64>() / (rows.len() - lag) as f64
    };
    let fits = |&count: &usize| {
        let is_smoother = || roughness(count) < roughness(1) / 4.0;
        let Some(times) = &times else { return is_log && is_smoother() };
        let rounds = || times.chunks_exact(count).map(|round| (round[0], round[count - 1]));
        let is_burst = |((first, last), (next, _)): ((i64, i64), (i64, i64))| {
            2 * (last - first).abs() < (next - last).abs()
        };
        let bursts = rounds().zip(rounds().skip(1)).filter(|&pair| is_burst(pair)).count();
        let has_fractions = times.iter().any(|time| time % 1_000_000 != 0);
        10 * bursts >= 9 * (rounds().count() - 1) && (lists_all && has_fractions || is_smoother())
    };
    (2..=MOST_NUMBERED.min(rows.len() / 3)).find(fits).unwrap_or(1)
}
