//! Works out a table's layout from its first rows: separator, header, units and decimal mark.

use super::number::{self, Decimal};
use super::rows::{Row, Rows};
use crate::input::fault::{Fault, Result};

/// Spaces come last, since they also stand between the words of a name.
const SEPARATORS: [u8; 5] = [b'\t', b';', b',', b'|', b' '];
/// How many rows of titles and remarks may stand above the header.
const MAX_ROWS_ABOVE: usize = 100;

#[derive(Debug, Clone)]
pub struct Column {
    /// The name's [`words`], joined by `_`.
    pub name: String,
    /// From a row of units below the header; else empty.
    pub unit: String,
}

impl Column {
    pub fn words(&self) -> impl DoubleEndedIterator<Item = &str> + Clone {
        self.name.split('_')
    }

    /// Compares letters and digits alone: `Peak RSS (MB)` is `peak_rss_mb`.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.replace('_', "") == words(name).concat()
    }
}

/// The words of a name in lower case, however they were set apart.
pub fn words(name: &str) -> Vec<String> {
    // The µ of `µs`, as Windows-1252 saves it, must not be lost: that would leave seconds.
    let name = name
        .replace("(\u{fffd}s)", "(µs)")
        .replace("[\u{fffd}s]", "[µs]")
        .replace("_\u{fffd}s", "_µs");
    // A capital within a unit begins no word.
    let name = ["KiB", "MiB", "GiB", "TiB", "kB"]
        .iter()
        .fold(name, |name, unit| name.replace(unit, &unit.to_uppercase()));
    let mut spaced = String::new();
    let mut after_lower = false;
    for character in name.chars() {
        if after_lower && character.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = character.is_lowercase();
        spaced.extend(character.to_lowercase());
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_owned).collect()
}

pub struct Layout {
    pub separator: u8,
    pub columns: Vec<Column>,
    pub header: Row,
    /// The line of the header, or of the row of units below it.
    pub last_header_line: u64,
    /// The first rows of data.
    pub sample: Vec<Row>,
}

impl Layout {
    /// The header is the widest row of names that has a row with numbers below it.
    pub fn find(head: &[u8], is_whole: bool) -> Result<Layout> {
        let mut best: Option<(usize, Layout)> = None;
        let mut starts_with_data = false;
        for separator in SEPARATORS {
            if separator == b' ' && best.as_ref().is_some_and(|best| best.0 > 1) {
                break;
            }
            let mut reader = Rows::new(head, separator);
            let read = || Some((reader.next_row().ok()??, reader.phrases()));
            let (mut rows, phrases): (Vec<Row>, Vec<_>) = std::iter::from_fn(read).unzip();
            rows.truncate(rows.len().saturating_sub(usize::from(!is_whole)));
            let is_figure = |cell: &String| cell.starts_with(|c: char| c.is_ascii_digit());
            let is_data = |row: &Row| {
                has_numbers(row) && (separator != b' ' || row.cells.iter().all(is_figure))
            };
            starts_with_data |= rows.first().is_some_and(is_data);
            for (index, phrases) in phrases.into_iter().enumerate().take(MAX_ROWS_ABOVE) {
                let Some((row, below)) = rows[index..].split_first() else { break };
                let headers = match separator {
                    b' ' => spaced_headers(row, phrases, below.first()),
                    _ => vec![row.clone()],
                };
                for header in headers {
                    let width = header.cells.iter().filter(|cell| !cell.is_empty()).count();
                    if width > best.as_ref().map_or(0, |best| best.0)
                        && let Some(layout) = Layout::headed_by(header, below, separator)
                    {
                        best = Some((width, layout));
                    }
                }
            }
        }
        match best {
            Some((_, layout)) => Ok(layout),
            None if starts_with_data => Err(Fault::Content {
                cause: "it has numbers, but no header that names their columns".to_owned(),
                help: "add a first line such as `step,rss_bytes`. For nvidia-smi with `noheader`, \
                       that line is the list that you gave to --query-gpu"
                    .to_owned(),
            }),
            None => Err(Fault::Unrecognised),
        }
    }

    fn headed_by(header: Row, below: &[Row], separator: u8) -> Option<Layout> {
        let is_units = |row: &&Row| {
            row.cells.iter().map(|cell| unit(cell)).all(|u| u.is_empty() || number::is_unit(&u))
        };
        let units = below.first().filter(is_units);
        let data = below[usize::from(units.is_some())..].iter().filter(|row| !row.is_clutter());
        let is_header = !has_numbers(&header)
            && match data.clone().next() {
                Some(first) if separator == b' ' => {
                    has_numbers(first) && first.cells.len() == header.cells.len()
                }
                // The first row's only number may be missing.
                Some(first) => has_numbers(first) || first.cells.iter().any(|c| is_absent(c)),
                None => separator != b' ' && header.cells.len() > 1,
            };
        is_header.then(|| Layout::new(separator, header, units, data.cloned().collect()))
    }

    pub fn new(separator: u8, header: Row, units: Option<&Row>, sample: Vec<Row>) -> Layout {
        let column = |(index, name): (usize, &String)| Column {
            name: words(name).join("_"),
            unit: units.map(|units| unit(units.cell(index))).unwrap_or_default(),
        };
        Layout {
            separator,
            columns: header.cells.iter().enumerate().map(column).collect(),
            last_header_line: units.unwrap_or(&header).line,
            header,
            sample,
        }
    }

    /// The decimal mark that the first rows show, or else that goes with the separator.
    pub fn decimal(&self) -> Option<Decimal> {
        let cells = || self.sample.iter().flat_map(|row| &row.cells);
        let shown = |mark| cells().any(|cell| number::evidence(cell) == Some(mark));
        let has_comma = || cells().any(|cell| cell.contains(',') && number::is_numeric(cell));
        match (shown(Decimal::Point), shown(Decimal::Comma)) {
            (true, false) => Some(Decimal::Point),
            (false, true) => Some(Decimal::Comma),
            // Semicolons are chosen where the comma is taken.
            (false, false) if self.separator != b';' && !has_comma() => Some(Decimal::Point),
            _ => None,
        }
    }
}

/// The ways to read a row of names where spaces separate: each word, or each phrase. NumPy and
/// psrecord write it as a comment, right above the values.
fn spaced_headers(row: &Row, phrases: Vec<String>, next: Option<&Row>) -> Vec<Row> {
    let is_comment = |row: &Row| row.cell(0) == "#";
    if is_comment(row) && next.is_none_or(is_comment) {
        return Vec::new();
    }
    let header = |names: Vec<String>| {
        let names = names.iter().filter(|name| *name != "#");
        let cells = names.map(|name| name.trim_start_matches("# ").to_owned()).collect();
        Row { line: row.line, cells }
    };
    vec![header(row.cells.clone()), header(phrases)]
}

fn unit(cell: &str) -> String {
    cell.trim_matches(['(', ')', '[', ']', '-']).to_owned()
}

fn has_numbers(row: &Row) -> bool {
    // A cell such as `100MiB / 512MiB` counts too.
    row.cells.iter().any(|cell| number::is_numeric(cell.split(" / ").next().unwrap_or(cell)))
}

fn is_absent(cell: &str) -> bool {
    !cell.is_empty() && number::parse(cell, None) == Err(number::NoNumber::Missing)
}
