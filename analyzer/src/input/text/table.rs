//! A table: its header, and its rows as a stream.

use super::header::{Column, Layout};
use super::lines::Lines;
use super::number::{self, Amount, Decimal, NoNumber};
use super::records::{self, Records};
use super::rows::{Row, Rows};
use crate::input::fault::{Fault, Result, quoted};
use crate::input::source::Source;

const SAMPLED_ROWS: usize = 500;

enum Body<'a> {
    Separated(Box<Rows<Source<'a>>>),
    /// Rows that something else has cut into cells.
    Given(Box<dyn Iterator<Item = Result<Row>> + 'a>),
}

pub struct Table<'a> {
    body: Body<'a>,
    layout: Layout,
    decimal: Option<Decimal>,
}

impl<'a> Table<'a> {
    pub fn open(source: Source<'a>, decimal: Option<Decimal>) -> Result<Table<'a>> {
        if records::recognises(source.head()) {
            return Ok(Table::of_json_lines(source));
        }
        let found = Layout::find(source.head(), source.is_all_in_head());
        let layout = match found {
            Ok(layout) => layout,
            // A line too long to look at is the better explanation.
            Err(fault) => return Lines::new(source).next_line().and(Err(fault)),
        };
        let decimal = decimal.or_else(|| layout.decimal());
        let body = Body::Separated(Box::new(Rows::new(source, layout.separator)));
        Ok(Table { body, layout, decimal })
    }

    fn of_json_lines(source: Source<'a>) -> Table<'a> {
        let head = source.head().to_vec();
        let (mut records, header, sample) = Records::open(&head, source);
        let layout = Layout::new(b',', header, None, sample);
        let rows = std::iter::from_fn(move || records.next_row().transpose());
        Table { body: Body::Given(Box::new(rows)), layout, decimal: Some(Decimal::Point) }
    }

    /// A table of rows that are already cut into cells. `units` has the unit of each column.
    pub fn of_rows(
        header: Row,
        units: Option<&Row>,
        mut rows: impl Iterator<Item = Result<Row>> + 'a,
        decimal: Option<Decimal>,
    ) -> Result<Table<'a>> {
        let sample: Vec<Row> = rows.by_ref().take(SAMPLED_ROWS).collect::<Result<_>>()?;
        let body = Body::Given(Box::new(sample.clone().into_iter().map(Ok).chain(rows)));
        let layout = Layout::new(b',', header, units, sample);
        Ok(Table { body, decimal: decimal.or_else(|| layout.decimal()), layout })
    }

    pub fn columns(&self) -> &[Column] {
        &self.layout.columns
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        let exact = self.header().cells.iter().position(|title| title == name);
        exact.or_else(|| self.columns().iter().position(|column| column.is_named(name)))
    }

    /// The column's name as the file has it, for a message.
    pub fn title(&self, column: usize) -> String {
        quoted(self.layout.header.cell(column))
    }

    pub fn header(&self) -> &Row {
        &self.layout.header
    }

    /// The first rows, as a sign of what the columns hold.
    pub fn sample(&self) -> &[Row] {
        &self.layout.sample
    }

    /// False if the file ends within the latest row's line.
    pub fn row_was_ended(&self) -> bool {
        match &self.body {
            Body::Separated(rows) => rows.was_ended(),
            Body::Given(_) => true,
        }
    }

    /// The next row of data, which reaches at least to the column `last_needed`.
    pub fn next_row(&mut self, last_needed: usize) -> Result<Option<Row>> {
        let rows = match &mut self.body {
            Body::Separated(rows) => rows,
            Body::Given(rows) => return rows.next().transpose(),
        };
        while let Some(row) = rows.next_row()? {
            // Files that were joined repeat their header.
            let Layout { header, last_header_line, .. } = &self.layout;
            let is_header = row.cells == header.cells || rows.has_words_of(&row, header);
            if row.line <= *last_header_line || row.is_clutter() || is_header {
                continue;
            }
            let (found, named) = (row.cells.len(), header.cells.len());
            let help = if found <= last_needed {
                "the file may be cut short: mend or remove that line"
            } else if row.cells.iter().skip(named).any(|cell| !cell.is_empty()) {
                "put a cell that holds the separator in quotation marks"
            } else {
                return Ok(Some(row));
            };
            return Err(
                row.fault(format!("it has {found} cells, but the header has {named}"), help)
            );
        }
        Ok(None)
    }

    /// The number in a cell, with its unit; `None` if the cell has no value.
    pub fn number<'r>(&self, row: &'r Row, column: usize) -> Result<Option<(Amount, &'r str)>> {
        self.number_in(row, column, row.cell(column))
    }

    /// The same for `text`, which is a part of that cell.
    pub fn number_in<'r>(
        &self,
        row: &Row,
        column: usize,
        text: &'r str,
    ) -> Result<Option<(Amount, &'r str)>> {
        match number::parse(text, self.decimal) {
            Ok(number) => Ok(Some(number)),
            Err(NoNumber::Missing) => Ok(None),
            Err(NoNumber::Malformed) => Err(self.bad_cell(row, column, "is not a number")),
            Err(NoNumber::Ambiguous) => Err(row.fault(
                self.describe(row, column, "could hold a fraction or thousands"),
                "say which with --decimal point or --decimal comma",
            )),
        }
    }

    /// `complaint` continues a sentence about the cell.
    pub fn bad_cell(&self, row: &Row, column: usize, complaint: &str) -> Fault {
        row.fault(self.describe(row, column, complaint), "mend that cell, or remove the line")
    }

    fn describe(&self, row: &Row, column: usize, complaint: &str) -> String {
        match row.cell(column) {
            "" => format!("the empty cell in column {} {complaint}", self.title(column)),
            cell => format!("{} in column {} {complaint}", quoted(cell), self.title(column)),
        }
    }
}
