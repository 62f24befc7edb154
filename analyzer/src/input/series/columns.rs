//! Which columns of a table hold sizes, and in what unit.

use super::chosen_unit;
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::text::number::{self, SizeUnit};
use crate::input::text::{Column, Row, Table};

const MAX_SERIES: usize = 16;
/// Words for memory in use, the most telling first.
const IN_USE: [&str; 10] =
    ["peak", "rss", "used", "allocated", "resident", "usage", "reserved", "memory", "mem", "size"];
/// Words for sizes that are not the point of a table.
const ASIDE: [&str; 8] =
    ["limit", "total", "available", "free", "delta", "diff", "swap", "capacity"];
const NOT_SIZES: [&str; 10] =
    ["per", "s", "sec", "percent", "pct", "util", "utilization", "batch", "id", "index"];

pub struct SizeColumn {
    pub index: usize,
    /// From `--unit`, which overrules the table.
    chosen_unit_bytes: Option<u64>,
    /// From the header. A cell's own unit comes first.
    unit: Option<SizeUnit>,
    /// What the K of `KB` stands for.
    base: u64,
}

impl SizeColumn {
    pub fn new(table: &Table, index: usize, base: u64) -> SizeColumn {
        SizeColumn { index, chosen_unit_bytes: None, unit: unit_of(table, index), base }
    }

    /// The columns that `options` names, or else all that hold sizes, the main one first.
    pub fn choose(table: &Table, options: &Options, base: u64) -> Result<Vec<SizeColumn>> {
        let indices = match &options.column {
            Some(name) => vec![find(table, name)?],
            None => guess(table),
        };
        if indices.is_empty() {
            return Err(Fault::Content {
                cause: "no column of this table is named like a size".to_owned(),
                help: format!("choose one with --column; it has {}", titles(table)),
            });
        }
        let mut columns: Vec<_> =
            indices.iter().map(|&i| SizeColumn::new(table, i, base)).collect();
        columns[0].chosen_unit_bytes = chosen_unit(options)?;
        Ok(columns)
    }

    /// `None` if the cell has no value.
    pub fn read(&self, table: &Table, row: &Row) -> Result<Option<u64>> {
        let Some((amount, own_unit)) = table.number(row, self.index)? else { return Ok(None) };
        let bad = |complaint| table.bad_cell(row, self.index, complaint);
        let unit = match own_unit {
            "" => self.unit,
            own => Some(SizeUnit::parse(own).ok_or_else(|| bad("is not a size"))?),
        };
        let unit_bytes = match (self.chosen_unit_bytes, unit) {
            (Some(chosen), _) if own_unit.is_empty() || unit == self.unit => chosen,
            (_, Some(unit)) => unit.bytes(self.base),
            _ if amount.is_whole() => 1,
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
        match self.unit {
            _ if self.chosen_unit_bytes.is_some() => None,
            None => Some(format!("column {title} was read as bytes; --unit gives another unit")),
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

pub fn find(table: &Table, name: &str) -> Result<usize> {
    table.find(name).ok_or_else(|| Fault::Content {
        cause: format!("the table has no column {}", quoted(name)),
        help: format!("it has {}", titles(table)),
    })
}

fn titles(table: &Table) -> String {
    let named = (0..table.columns().len()).filter(|&i| !table.columns()[i].name.is_empty());
    named.take(30).map(|index| table.title(index)).collect::<Vec<_>>().join(", ")
}

/// The unit in a column's name, below it, or in its first cells.
fn unit_of(table: &Table, index: usize) -> Option<SizeUnit> {
    let column = &table.columns()[index];
    let cells = table.sample().iter().map(|row| row.cell(index));
    let mut in_cells =
        cells.filter_map(|cell| number::parse(cell, Some(number::Decimal::Point)).ok());
    // A lone `b` is as likely a name as a unit.
    let in_name = column.words().rev().filter(|&word| word != "b").find_map(SizeUnit::parse);
    in_name.or(SizeUnit::parse(&column.unit)).or_else(|| SizeUnit::parse(in_cells.next()?.1))
}

fn guess(table: &Table) -> Vec<usize> {
    let columns = table.columns();
    let has = |column: &Column, words: &[&str]| column.words().any(|word| words.contains(&word));
    let has_numbers = |&index: &usize| {
        let mut cells = table.sample().iter().map(|row| row.cell(index));
        table.sample().is_empty() || cells.any(number::is_numeric)
    };
    let plausible =
        (0..columns.len()).filter(|&i| !has(&columns[i], &NOT_SIZES)).filter(has_numbers);
    let (mut found, unitless): (Vec<_>, Vec<_>) =
        plausible.partition(|&i| unit_of(table, i).is_some());
    if found.is_empty() {
        found.extend(unitless.into_iter().filter(|&index| has(&columns[index], &IN_USE)));
    }

    // The order of the columns plays no part. Of one size in two units, the finer is kept.
    let stem = |index: usize| -> Vec<&str> {
        columns[index].words().filter(|word| SizeUnit::parse(word).is_none()).collect()
    };
    found.sort_by_key(|&index| {
        let column = &columns[index];
        let telling = IN_USE.iter().position(|word| has(column, &[word])).unwrap_or(IN_USE.len());
        (has(column, &ASIDE), telling, stem(index), unit_of(table, index).map(|unit| unit.power))
    });
    found.dedup_by_key(|index| stem(*index));
    found.truncate(MAX_SERIES);
    found
}
