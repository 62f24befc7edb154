//! The rows of a table, each with the line that it came from.

use std::io::Read;

use super::header::{Column, Layout};
use super::lines::Lines;
use super::number::{self, Amount, Decimal, NoNumber};
use super::records::Records;
use super::{plain, to_text};
use crate::input::fault::{Fault, Result, quoted};
use crate::input::source::Source;

#[derive(Debug, Clone, Default)]
pub struct Row {
    pub line: u64,
    /// Without the spaces around them.
    pub cells: Vec<String>,
}

impl Row {
    /// Empty beyond the row's end.
    pub fn cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }

    pub fn fault(&self, cause: impl Into<String>, help: impl Into<String>) -> Fault {
        Fault::Line { line: self.line, cause: cause.into(), help: help.into() }
    }

    /// A comment, or the fence or rule of a table that was copied from Markdown.
    pub(super) fn is_clutter(&self) -> bool {
        let first = self.cell(0);
        let is_rule = |cell: &String| cell.chars().all(|c| "-=: ".contains(c));
        first == "#"
            || first.starts_with("# ")
            || first.starts_with("```")
            || (self.cells.iter().all(is_rule) && self.cells.iter().any(|cell| cell.len() > 2))
    }
}

/// The rows that have anything in them.
pub(super) struct Rows<R> {
    reader: csv::Reader<Lines<R>>,
    record: csv::ByteRecord,
    separator: u8,
}

impl<R: Read> Rows<R> {
    pub fn new(reader: R, separator: u8) -> Rows<R> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true);
        let reader = builder.from_reader(Lines::new(reader));
        Rows { reader, record: csv::ByteRecord::new(), separator }
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        loop {
            let more =
                self.reader.read_byte_record(&mut self.record).map_err(|error| {
                    match error.into_kind() {
                        csv::ErrorKind::Io(error) => error.into(),
                        _ => Fault::Unrecognised,
                    }
                })?;
            if !more {
                return Ok(None);
            }
            let line = self.reader.get_mut().end_row();
            // The last line end is inside a cell only if the cell never ended.
            if self.reader.get_ref().is_exhausted() {
                let (cause, help) = ("a quotation mark is never closed", "close or remove it");
                return Err(Row { line, cells: Vec::new() }.fault(cause, help));
            }
            let cells =
                self.record.iter().filter(|cell| self.separator != b' ' || !cell.is_empty());
            let cells: Vec<String> = cells.map(|cell| plain(trimmed(&to_text(cell)))).collect();
            if cells.iter().any(|cell| !cell.is_empty()) {
                return Ok(Some(Row { line, cells }));
            }
        }
    }

    /// The latest row, cut only at runs of spaces, as in `step  Peak RSS (MB)`.
    pub fn phrases(&self) -> Vec<String> {
        let words: Vec<String> = self.record.iter().map(|word| plain(&to_text(word))).collect();
        let phrases = words.split(String::is_empty).filter(|words| !words.is_empty());
        phrases.map(|words| words.join(" ")).collect()
    }

    /// True if `row` is `header` again, whose names have spaces in them.
    fn has_words_of(&self, row: &Row, header: &Row) -> bool {
        self.separator == b' '
            && header.cells.iter().flat_map(|name| name.split(' ')).eq(&row.cells)
    }
}

fn trimmed(cell: &str) -> &str {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || "\0\u{1a}\u{feff}".contains(c));
    // After a space, quotation marks reach us as they are.
    let inner = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.filter(|inner| !inner.contains('"')).unwrap_or(cell)
}

enum Body<'a> {
    Separated(Box<Rows<Source<'a>>>),
    Json(Box<Records<Source<'a>>>),
}

pub struct Table<'a> {
    body: Body<'a>,
    layout: Layout,
    decimal: Option<Decimal>,
}

impl<'a> Table<'a> {
    pub fn open(source: Source<'a>, decimal: Option<Decimal>) -> Result<Table<'a>> {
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

    pub fn of_json_lines(source: Source<'a>) -> Table<'a> {
        let head = source.head().to_vec();
        let (records, header, sample) = Records::open(&head, source);
        let layout = Layout::new(b',', header, None, sample);
        Table { body: Body::Json(Box::new(records)), layout, decimal: Some(Decimal::Point) }
    }

    pub fn columns(&self) -> &[Column] {
        &self.layout.columns
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.columns().iter().position(|column| column.is_named(name))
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
            Body::Separated(rows) => rows.reader.get_ref().was_ended(),
            Body::Json(_) => true,
        }
    }

    /// The next row of data, which reaches at least to the column `last_needed`.
    pub fn next_row(&mut self, last_needed: usize) -> Result<Option<Row>> {
        let rows = match &mut self.body {
            Body::Separated(rows) => rows,
            Body::Json(records) => return records.next_row(),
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
        match number::parse(row.cell(column), self.decimal) {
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
