//! Reads a table's rows into columns.

use super::dialect::{Dialect, LABELS, label_column};
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::series::clock::Clock;
use crate::input::series::columns::{self, SizeColumn, Sizes};
use crate::input::series::grouping::Grouping;
use crate::input::series::machine::Machine;
use crate::input::series::totals::{self, Axis};
use crate::input::series::{Allowance, Values, chosen_rows, same_text};
use crate::input::sink::clipped;
use crate::input::text::{Row, Table};
use crate::units;

const MARKERS: [&str; 4] = ["marker", "markers", "mark", "event"];

/// One column of sizes, with a value for each row.
pub struct Figures {
    pub column: SizeColumn,
    pub bytes: Vec<Option<u64>>,
    limit_column: Option<SizeColumn>,
    /// For each row, or 0 where it states none. Only for the columns that are judged.
    limits: Vec<u64>,
    /// Why this column, which is not one that is judged, was given up.
    pub spoiled: Option<Fault>,
}

/// The lines of the rows that were left out for one reason.
#[derive(Default)]
pub struct Skipped {
    count: u64,
    first_line: u64,
}

impl Skipped {
    pub fn add(&mut self, line: u64) {
        self.first_line = if self.count == 0 { line } else { self.first_line.min(line) };
        self.count += 1;
    }

    pub fn remark(&self, which: &str) -> Option<String> {
        let (rows, line) = (units::counted(self.count, "row"), self.first_line);
        match self.count {
            0 => None,
            1 => Some(format!("left out line {line}, a row {which}")),
            _ => Some(format!("left out {rows} {which}, the first on line {line}")),
        }
    }
}

/// The rows of a table, by column. What they mean is decided when all are known.
pub struct Gathered {
    pub dialect: Dialect,
    pub figures: Vec<Figures>,
    /// How many of the first `figures` are judged.
    pub peers: usize,
    pub machine: Option<Machine>,
    pub clock: Option<Clock>,
    pub grouping: Grouping,
    pub label_column: Option<usize>,
    marker_column: Option<usize>,
    pub lines: Vec<u64>,
    pub axes: Vec<Axis>,
    /// These two are empty if the table has no such column.
    pub labels: Vec<String>,
    pub markers: Vec<String>,
    /// The first cells of the clock that hold no time, by row.
    pub timeless: Vec<(usize, String)>,
    pub totals: Skipped,
    pub splits: Values,
}

impl Gathered {
    pub fn new(table: &Table, dialect: Dialect, options: &Options) -> Result<Gathered> {
        let Sizes { mut columns, peers } = dialect.sizes(table, options)?;
        let clock = Clock::find(table, options, columns[0].index)?;
        let is_time = |index| clock.as_ref().is_some_and(|clock| clock.columns.contains(&index));
        let marker_column = MARKERS.iter().find_map(|name| table.find(name));
        let machine = Machine::find(table);
        let is_taken = |index: usize| {
            let is_step = LABELS[..10].iter().any(|name| table.columns()[index].is_named(name));
            is_time(index)
                || is_step
                || machine.is_some()
                || Some(index) == marker_column
                || columns.iter().any(|own| own.index == index)
        };
        let taken: Vec<usize> =
            (0..table.columns().len()).filter(|&index| is_taken(index)).collect();
        let grouping = Grouping::new(table, options, &taken, dialect.is_monitor)?;
        let figures = columns.drain(..).map(|column| Figures {
            limit_column: column.limit_column(table).filter(|_| machine.is_none()),
            column,
            bytes: Vec::new(),
            limits: Vec::new(),
            spoiled: None,
        });
        Ok(Gathered {
            dialect,
            figures: figures.collect(),
            peers,
            label_column: label_column(table)
                .filter(|&column| !dialect.is_monitor || !grouping.is_candidate(column)),
            machine,
            clock,
            grouping,
            marker_column,
            lines: Vec::new(),
            axes: Vec::new(),
            labels: Vec::new(),
            markers: Vec::new(),
            timeless: Vec::new(),
            totals: Skipped::default(),
            splits: Values::default(),
        })
    }

    pub fn read(&mut self, table: &mut Table, options: &Options) -> Result<()> {
        let conditions = chosen_rows(options)?.into_iter();
        let conditions = conditions.map(|(name, value)| Ok((columns::find(table, name)?, value)));
        let conditions = conditions.collect::<Result<Vec<(usize, &str)>>>()?;
        // The values of this column go into a remark or a message.
        let watched = conditions.first().map(|condition| condition.0).or(table.find("split"));
        // Rows may stop short of an empty marker, but one that lacks more was cut.
        let named = |&index: &usize| {
            Some(index) != self.marker_column && !table.columns()[index].name.is_empty()
        };
        let last_needed = (0..table.columns().len()).rfind(named).unwrap_or(0);
        // A row of totals has its name where the others have their step or their time.
        let axis =
            self.label_column.or(self.clock.as_ref().map(|clock| clock.columns[0])).unwrap_or(0);
        let is_number = |cell: &str| cell.starts_with(|c: char| c.is_ascii_digit());
        let are_numbered = |column| {
            2 * table.sample().iter().filter(|row| is_number(row.cell(column))).count()
                > table.sample().len()
        };
        let places = [axis, 0].map(|column| (column, are_numbered(column)));

        let (mut rows_allowance, mut allowance) = (Allowance::default(), Allowance::default());
        while let Some(row) = table.next_row(last_needed)? {
            if totals::is_named(&row, axis, places[0].1)
                || places[1].1 && totals::is_named(&row, 0, true)
            {
                self.totals.add(row.line);
                continue;
            }
            watched.inspect(|&column| self.splits.add(row.cell(column)));
            if conditions.iter().all(|&(column, value)| same_text(row.cell(column), value)) {
                rows_allowance.take()?;
                self.axes.push(match row.cell(axis) {
                    "" => Axis::Empty,
                    cell if places[0].1 && !is_number(cell) => Axis::Word,
                    _ => Axis::Usual,
                });
                self.add(table, &row, &mut allowance)?;
            }
        }
        match conditions.first() {
            Some(&(column, _)) if self.lines.is_empty() && !self.splits.seen.is_empty() => {
                Err(self.splits.none_matches(table.header().cell(column)))
            }
            _ if self.figures[..self.peers]
                .iter()
                .all(|own| own.bytes.iter().all(Option::is_none)) =>
            {
                Err(table.header().fault(
                    format!("column {} has no values", table.title(self.figures[0].column.index)),
                    "check that the table's writer finished, or choose another --column",
                ))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, table: &Table, row: &Row, allowance: &mut Allowance) -> Result<()> {
        if let Some(clock) = &mut self.clock
            && !clock.add(table, row)
        {
            if self.machine.is_some() {
                return Err(table.bad_cell(row, clock.columns[0], "is not a time"));
            } else if self.timeless.len() < 100 {
                self.timeless.push((self.lines.len(), quoted(row.cell(clock.columns[0]))));
            }
        }
        self.lines.push(row.line);
        self.labels.extend(self.label_column.map(|column| clipped(row.cell(column))));
        self.markers.extend(self.marker_column.map(|column| clipped(row.cell(column))));
        self.grouping.add(row)?;
        for (number, own) in
            self.figures.iter_mut().enumerate().filter(|own| own.1.spoiled.is_none())
        {
            match own.column.read(table, row) {
                Ok(bytes) => own.bytes.push(bytes),
                // Nothing has shown that it is a column of sizes.
                Err(_) if own.column.is_late && number > 0 => own.bytes.push(None),
                Err(fault) if number < self.peers => return Err(fault),
                Err(fault) => own.spoiled = Some(fault),
            }
            // An empty cell takes memory too.
            allowance.take()?;
            if number < self.peers {
                let beside = || own.limit_column.as_ref()?.read(table, row).ok()?;
                own.limits.push(own.column.own_limit(table, row).or_else(beside).unwrap_or(0));
            }
        }
        self.machine.as_mut().map_or(Ok(()), |machine| machine.add(table, row, self.marker_column))
    }
}

impl Figures {
    /// The last limit that `rows` state.
    pub fn limit(&self, table: &Table, rows: &[usize]) -> Option<u64> {
        let stated = || rows.iter().filter(|&&row| self.limits[row] > 0);
        let last = self.limits[*stated().next_back()?];
        let is_vague =
            self.limit_column.as_ref().is_some_and(|column| column.is_vague_limit(table));
        let holds = |&row: &usize| self.limits[row] == last && self.bytes[row] <= Some(last);
        // A cgroup without a limit states the largest number that it can.
        (last < 1 << 60 && (!is_vague || stated().all(holds))).then_some(last)
    }
}
