//! Text cut into rows and cells, each row with the line that it came from.

use std::io::Read;

use super::lines::Lines;
use super::plain;
use crate::input::fault::{Fault, Result};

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
    record: csv::StringRecord,
    separator: u8,
}

impl<R: Read> Rows<R> {
    pub fn new(reader: R, separator: u8) -> Rows<R> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true);
        let reader = builder.from_reader(Lines::new(reader));
        Rows { reader, record: csv::StringRecord::new(), separator }
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        loop {
            let more = self.reader.read_record(&mut self.record).map_err(|error| {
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
            let cells: Vec<String> = cells.map(|cell| plain(trimmed(cell))).collect();
            if cells.iter().any(|cell| !cell.is_empty()) {
                return Ok(Some(Row { line, cells }));
            }
        }
    }

    /// False if the text ends within the latest row's line.
    pub fn was_ended(&self) -> bool {
        self.reader.get_ref().was_ended()
    }

    /// The latest row, cut only at runs of spaces, as in `step  Peak RSS (MB)`.
    pub fn phrases(&self) -> Vec<String> {
        let words: Vec<String> = self.record.iter().map(plain).collect();
        let phrases = words.split(String::is_empty).filter(|words| !words.is_empty());
        phrases.map(|words| words.join(" ")).collect()
    }

    /// True if `row` is `header` again, whose names have spaces in them.
    pub fn has_words_of(&self, row: &Row, header: &Row) -> bool {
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
