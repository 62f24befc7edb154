//! Tables with a column of sizes: system samples, peaks by shard, or anybody's log.

use poolscope_schema::note::{Point, Process};

use super::clock::Clock;
use super::columns::{self, SizeColumn};
use super::machine::Machine;
use super::{Allowance, Values, chosen_rows, same_text};
use crate::input::Options;
use crate::input::fault::{Fault, Result};
use crate::input::sink::{Sink, clipped};
use crate::input::text::{Row, Table};
use crate::units;

/// Columns that say which step a row is, the best first.
const LABELS: [&str; 15] = [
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
const MARKERS: [&str; 4] = ["marker", "markers", "mark", "event"];
/// How spreadsheets name a row that sums up the others.
const SUMMARIES: [&str; 6] = ["total", "totals", "grand total", "sum", "average", "mean"];

struct Series {
    column: SizeColumn,
    points: Vec<Point>,
    /// Why this series, which is not the main one, was given up.
    spoiled: Option<Fault>,
}

/// Rows that were left out for one reason.
#[derive(Default)]
struct Skipped {
    count: u64,
    first_line: u64,
}

impl Skipped {
    fn add(&mut self, row: &Row) {
        self.first_line = if self.count == 0 { row.line } else { self.first_line };
        self.count += 1;
    }

    fn remark(&self, which: &str, sink: &mut Sink) -> Result<()> {
        let (rows, line) = (units::counted(self.count, "row"), self.first_line);
        match self.count {
            0 => Ok(()),
            1 => sink.remark(format!("left out line {line}, a row {which}")),
            _ => sink.remark(format!("left out {rows} {which}, the first on line {line}")),
        }
    }
}

pub fn import(mut table: Table, options: &Options, sink: &mut Sink) -> Result<()> {
    let mut machine = Machine::find(&table);
    let base = if machine.is_some() { 1000 } else { 1024 };
    let columns = match &machine {
        Some(machine) if options.column.is_none() && machine.has_used(&table) => {
            let used = Options { column: Some("used_gb".to_owned()), ..options.clone() };
            SizeColumn::choose(&table, &used, base)?
        }
        _ => SizeColumn::choose(&table, options, base)?,
    };
    let conditions = chosen_rows(options)?.into_iter();
    let conditions = conditions.map(|(name, value)| Ok((columns::find(&table, name)?, value)));
    let conditions = conditions.collect::<Result<Vec<(usize, &str)>>>()?;
    let mut clock = Clock::find(&table).filter(|clock| clock.column != columns[0].index);
    let label = LABELS.iter().find_map(|name| table.find(name));
    let marker = MARKERS.iter().find_map(|name| table.find(name));
    // The values of this column go into a remark or a message.
    let watched = conditions.first().map(|condition| condition.0).or(table.find("split"));
    // Rows may stop short of an empty marker, but one that lacks more was cut.
    let named = |&index: &usize| Some(index) != marker && !table.columns()[index].name.is_empty();
    let last_needed = (0..table.columns().len()).rfind(named).unwrap_or(0);

    let mut all: Vec<Series> = columns
        .into_iter()
        .map(|column| Series { column, points: Vec::new(), spoiled: None })
        .collect();
    let (mut allowance, mut values) = (Allowance::default(), Values::default());
    let mut samples_allowance = Allowance::default();
    let (mut valueless, mut summaries) = (Skipped::default(), Skipped::default());
    let (mut has_matches, mut latest_us, mut lost_time) = (false, 0, None);
    while let Some(row) = table.next_row(last_needed)? {
        if is_summary(&row, label) {
            summaries.add(&row);
            continue;
        }
        watched.inspect(|&column| values.add(row.cell(column)));
        if !conditions.iter().all(|&(column, value)| same_text(row.cell(column), value)) {
            continue;
        }
        has_matches = true;
        let time_us = match clock.as_mut().filter(|_| lost_time.is_none()) {
            Some(clock) if machine.is_some() => Some(clock.read(&table, &row)?),
            Some(clock) => {
                let time_us = clock.read(&table, &row).ok().filter(|&time_us| time_us >= latest_us);
                latest_us = time_us.unwrap_or(latest_us);
                lost_time = time_us.is_none().then_some(row.line);
                time_us
            }
            None => None,
        };
        let text = |column: Option<usize>| column.map(|c| clipped(row.cell(c))).unwrap_or_default();
        for (number, series) in all.iter_mut().enumerate().filter(|s| s.1.spoiled.is_none()) {
            match series.column.read(&table, &row) {
                Ok(Some(bytes)) => {
                    allowance.take()?;
                    series.points.push(Point {
                        label: text(label),
                        time_us,
                        bytes,
                        marker: text(marker),
                    });
                }
                Ok(None) if number == 0 => valueless.add(&row),
                Ok(None) => {}
                Err(fault) if number == 0 => return Err(fault),
                Err(fault) => series.spoiled = Some(fault),
            }
        }
        if let Some(machine) = &mut machine {
            samples_allowance.take()?;
            machine.add(&table, &row, time_us, text(marker))?;
        }
    }

    let main = table.title(all[0].column.index);
    if all[0].points.is_empty() {
        return Err(match conditions.first() {
            Some(&(column, _)) if !has_matches && !values.seen.is_empty() => {
                values.none_matches(table.header().cell(column))
            }
            _ => table.header().fault(
                format!("column {main} has no values"),
                "check that the table's writer finished, or choose another --column",
            ),
        });
    }
    let start_unix_us = clock.as_ref().and_then(|clock| clock.start_unix_us);
    let source = if machine.is_some() { "system-samples" } else { "size-table" };
    sink.process(source, Process { start_unix_us, ..Default::default() })?;
    if all.len() > 1 {
        sink.remark(format!("column {main} is the main series; --column chooses another"))?;
    }
    all[0].column.assumption(&table).map_or(Ok(()), |assumed| sink.remark(assumed))?;
    valueless.remark(&format!("with no value in column {main}"), sink)?;
    summaries.remark("of totals", sink)?;
    if conditions.is_empty() {
        values.remark_on_splits(sink)?;
    }
    if let Some((line, clock)) = lost_time.zip(clock) {
        let title = table.title(clock.column);
        sink.remark(format!("column {title} is not used: line {line} has no later time in it"))?;
        all.iter_mut().flat_map(|series| &mut series.points).for_each(|p| p.time_us = None);
    }
    for Series { column, points, spoiled } in all {
        match spoiled {
            Some(fault) => sink.remark(format!("left out a column: {fault}"))?,
            None => super::write(&clipped(&table.columns()[column.index].name), points, sink)?,
        }
    }
    machine.map_or(Ok(()), |machine| machine.write(sink))
}

/// Only a row's first text can name it so: elsewhere, `total` may well be a value.
fn is_summary(row: &Row, label: Option<usize>) -> bool {
    let mut texts = row.cells.iter().filter(|cell| cell.starts_with(char::is_alphabetic));
    let is_word = |cell: &str| SUMMARIES.iter().any(|w| same_text(cell.trim_end_matches(':'), w));
    is_word(label.map_or(row.cell(0), |column| row.cell(column)))
        || (is_word(row.cell(0)) && texts.nth(1).is_none())
}
