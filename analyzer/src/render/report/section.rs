//! A section of the page that is made of sentences, tables and charts, and so needs no script of its own.

use serde::Serialize;
use serde_json::Value;

use crate::analysis::chart::{Line, XAxis};

#[derive(Debug, Clone, Serialize)]
pub struct Section {
    /// A lower-case word, which names it in the page's address.
    id: &'static str,
    /// Its link in the bar at the top.
    link: &'static str,
    title: String,
    parts: Vec<Part>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Part {
    Text { text: String },
    Note { text: String },
    Paste { text: String },
    Stacked { title: String, axis: XAxis, xs: Vec<u64>, bands: Vec<(String, Vec<u64>)> },
    Lines { title: String, lines: Vec<Line> },
    Table { id: &'static str, title: String, columns: Vec<(String, Cells)>, rows: Vec<Value> },
}

/// What the cells of a column hold. Numbers sort, and are downloaded, by their exact values.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cells {
    Bytes,
    Count,
    /// From 0 to 1.
    Share,
    /// Text that stays on one line.
    Word,
    /// Text that may wrap.
    Long,
}

impl Section {
    pub fn new(id: &'static str, link: &'static str, title: impl Into<String>) -> Section {
        Section { id, link, title: title.into(), parts: Vec::new() }
    }

    /// A paragraph. Words in backticks are set as code.
    pub fn text(&mut self, text: impl Into<String>) {
        self.parts.push(Part::Text { text: text.into() });
    }

    /// A paragraph in small print.
    pub fn note(&mut self, text: impl Into<String>) {
        self.parts.push(Part::Note { text: text.into() });
    }

    /// A line for a shell, with a button that copies it.
    pub fn paste(&mut self, text: impl Into<String>) {
        self.parts.push(Part::Paste { text: text.into() });
    }

    /// A chart of named bands, from the bottom up. Each has its bytes at each of the rising `xs`.
    pub fn stacked(
        &mut self,
        title: impl Into<String>,
        axis: XAxis,
        xs: Vec<u64>,
        bands: Vec<(String, Vec<u64>)>,
    ) {
        self.parts.push(Part::Stacked { title: title.into(), axis, xs, bands });
    }

    /// A chart of lines over time.
    pub fn lines(&mut self, title: impl Into<String>, lines: Vec<Line>) {
        self.parts.push(Part::Lines { title: title.into(), lines });
    }

    /// Each row is a JSON array with a value or null for each column. Empty columns are left out.
    pub fn table(
        &mut self,
        id: &'static str,
        title: impl Into<String>,
        columns: &[(&str, Cells)],
        rows: impl IntoIterator<Item = Value>,
    ) {
        let columns = columns.iter().map(|&(name, cells)| (name.to_owned(), cells)).collect();
        let rows = rows.into_iter().collect();
        self.parts.push(Part::Table { id, title: title.into(), columns, rows });
    }
}
