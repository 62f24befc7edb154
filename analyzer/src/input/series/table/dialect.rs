//! What a table's headings say of the program that wrote it, and of its columns.

use crate::input::Options;
use crate::input::fault::Result;
use crate::input::series::clock;
use crate::input::series::columns::Sizes;
use crate::input::series::machine::Machine;
use crate::input::text::Table;

/// Columns that say which step a row is, the best first.
pub(super) const LABELS: [&str; 15] = [
    "shard_id",
    "label",
    "step",
    "global_step",
    "iteration",
    "iter",
    "shard",
    "window",
    "batch",
    "epoch",
    "name",
    "id",
    "shard_index",
    "index",
    "sample",
];

/// What is known of a table because a certain program wrote it.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    /// The trace's source.
    pub name: &'static str,
    /// The column of sizes, unless `--column` names another.
    pub main: Option<&'static str>,
    /// What the K of `KB` stands for.
    pub base: u64,
    /// Its rows may be about several GPUs, containers or processes, and its columns' names say so.
    pub is_monitor: bool,
}

impl Dialect {
    pub const fn monitor(name: &'static str, main: &'static str) -> Dialect {
        Dialect { name, main: Some(main), base: 1024, is_monitor: true }
    }

    pub(super) fn of(table: &Table) -> Dialect {
        let titles = || table.header().cells.iter().map(|title| title.to_lowercase());
        let plain = Dialect { name: "size-table", main: None, base: 1024, is_monitor: false };
        let is_nvidias = |title: String| {
            ["memory.used [", "used_gpu_memory [", "used_memory ["]
                .iter()
                .any(|own| title.starts_with(own))
        };
        match Machine::find(table) {
            Some(machine) => {
                let main = machine.has_used(table).then_some("used_gb");
                Dialect { name: "system-samples", main, base: 1000, ..plain }
            }
            None if titles().any(is_nvidias) => {
                Dialect { name: "nvidia-smi", is_monitor: true, ..plain }
            }
            None if titles().any(|title| title == "memusage") => {
                Dialect { base: 1000, ..Dialect::monitor("docker-stats", "MemUsage") }
            }
            None => plain,
        }
    }

    pub(super) fn sizes(&self, table: &Table, options: &Options) -> Result<Sizes> {
        let column = options.column.clone().or(self.main.map(str::to_owned));
        let is_time = |&index: &usize| clock::is_named_like_time(&table.columns()[index]);
        let taken: Vec<usize> =
            (0..table.columns().len()).filter(is_time).chain(label_column(table)).collect();
        Sizes::choose(table, &Options { column, ..options.clone() }, self.base, &taken)
    }
}

pub(super) fn label_column(table: &Table) -> Option<usize> {
    LABELS.iter().find_map(|name| table.find(name))
}
