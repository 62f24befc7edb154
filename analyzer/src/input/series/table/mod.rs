//! Tables with a column of sizes: system samples, peaks by shard, or anybody's log.

mod dialect;
mod gathered;
mod write;

use poolscope_schema::note::Process;

pub use dialect::Dialect;

use crate::input::Options;
use crate::input::fault::Result;
use crate::input::sink::Sink;
use crate::input::source::Source;
use crate::input::text::number::{self, SizeUnit};
use crate::input::text::{Row, Table};
use gathered::Gathered;

/// Why `source` is not a table of sizes, if it is not.
pub fn check(source: &Source, options: &Options) -> Result<()> {
    let table = Table::open(source.preview(), options.decimal)?;
    Dialect::of(&table).sizes(&table, options).map(drop)
}

/// A program's log can pass for a table, with its first line for a header. So this also wants rows,
/// and sizes whose unit is not the next cell.
pub fn recognises(source: &Source, options: &Options) -> bool {
    let Ok(table) = Table::open(source.preview(), options.decimal) else { return false };
    let Ok(sizes) = Dialect::of(&table).sizes(&table, options) else { return false };
    let (main, rows) = (sizes.columns[0].index, table.sample());
    let is_value = |cell: &str| {
        !cell.contains(char::is_alphabetic)
            || number::is_numeric(cell.split('/').next().unwrap_or(cell).trim())
    };
    let is_row =
        |row: &&Row| is_value(row.cell(main)) && SizeUnit::parse(row.cell(main + 1)).is_none();
    4 * rows.iter().filter(is_row).count() > rows.len()
}

/// True if its column of sizes has a name such as `bytes`, which does not say what they are of.
pub fn is_vague(source: &Source, options: &Options) -> bool {
    let Ok(table) = Table::open(source.preview(), options.decimal) else { return false };
    let Ok(sizes) = Dialect::of(&table).sizes(&table, options) else { return false };
    let mut words = table.columns()[sizes.columns[0].index].words();
    options.column.is_none() && words.all(|word| word == "size" || SizeUnit::parse(word).is_some())
}

pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let table = Table::open(source, options.decimal)?;
    let dialect = Dialect::of(&table);
    import_table(table, dialect, Process::default(), options, sink)
}

/// Imports rows that have been cut into cells. `process` is what else is known of their writer.
pub fn import_table(
    mut table: Table,
    dialect: Dialect,
    process: Process,
    options: &Options,
    sink: &mut Sink,
) -> Result<()> {
    let mut gathered = Gathered::new(&table, dialect, options)?;
    gathered.read(&mut table, options)?;
    gathered.write(&table, process, options, sink)
}
