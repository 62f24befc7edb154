//! JSON lines as rows: an object on each line, whose keys name the columns.

use std::io::Read;

use foldhash::HashMap;

use super::lines::Lines;
use super::plain;
use super::rows::Row;
use crate::input::fault::{Fault, Result};
use crate::input::json::{self, Json, JsonType};

/// Keys beyond these are passed over, as are those with a longer path.
const MAX_COLUMNS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

/// How many lines of a title may stand above the objects.
const MAX_TITLE_LINES: usize = 5;

/// True if, after any title, a line is a whole object and the next begins another.
pub fn recognises(head: &[u8]) -> bool {
    let mut lines = Lines::new(head);
    let texts = std::iter::from_fn(|| Some(lines.next_line().ok()??.trim().to_owned()));
    let texts: Vec<String> =
        texts.filter(|line| !line.is_empty()).take(MAX_TITLE_LINES + 2).collect();
    let first = texts.iter().position(|line| json::recognises(line.as_bytes()));
    first.and_then(|first| texts.get(first..first + 2)).is_some_and(|pair| {
        values(pair[0].as_bytes(), |_, _| ()).is_ok() && pair[1].starts_with('{')
    })
}

pub(super) struct Records<R> {
    lines: Lines<R>,
    names: Vec<String>,
    columns: HashMap<Vec<u8>, usize>,
    has_begun: bool,
}

impl<R: Read> Records<R> {
    /// The header and the first rows. The columns are the keys that `head` has.
    pub fn open(head: &[u8], reader: R) -> (Records<R>, Row, Vec<Row>) {
        let (names, columns) = Default::default();
        let mut first = Records { lines: Lines::new(head), names, columns, has_begun: false };
        let sample = std::iter::from_fn(|| first.read_row(MAX_COLUMNS).ok()?).collect();
        let Records { names, columns, .. } = first;
        let header = Row { line: 1, cells: names.clone() };
        (Records { lines: Lines::new(reader), names, columns, has_begun: false }, header, sample)
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        self.read_row(self.names.len())
    }

    fn read_row(&mut self, most_columns: usize) -> Result<Option<Row>> {
        let mut cells = vec![String::new(); self.names.len()];
        let read = loop {
            let Some(line) = self.lines.next_line()?.map(str::trim) else {
                return Ok(None);
            };
            self.has_begun |= line.starts_with('{');
            if line.is_empty() || !self.has_begun || line.starts_with("```") {
                continue;
            }
            break values(line.as_bytes(), |name, value| {
                if self.names.len() < most_columns && !self.columns.contains_key(name) {
                    self.columns.insert(name.to_vec(), self.names.len());
                    self.names.push(plain(&String::from_utf8_lossy(name)));
                    cells.push(String::new());
                }
                if let Some(&column) = self.columns.get(name) {
                    cells[column] = plain(String::from_utf8_lossy(value).trim());
                }
            });
        };
        let row = Row { line: self.lines.number(), cells };
        match read {
            Ok(()) => Ok(Some(row)),
            Err(fault @ Fault::OverLimit { .. }) => Err(fault),
            Err(_) => Err(row.fault("it is not one whole JSON object", "mend or remove that line")),
        }
    }
}

/// Visits each value that is no list, with its path of keys, as in `memory.rss_mb`.
fn values(line: &[u8], mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
    let mut json = Json::of_slice(line);
    if json.shape()? != JsonType::Object {
        return Err(Fault::Unrecognised);
    }
    let (mut path, mut key, mut value) = (Vec::new(), Vec::new(), Vec::new());
    // For each object that is open, the length of its path.
    let mut open = vec![0];
    json.enter()?;
    while let Some(&length) = open.last() {
        if !json.next_member(&mut key)? {
            open.pop();
            continue;
        }
        path.truncate(length);
        path.extend(&key);
        if path.len() > MAX_NAME_BYTES {
            json.skip()?;
        } else if json.shape()? == JsonType::Object {
            json.enter()?;
            path.push(b'.');
            open.push(path.len());
        } else if json.scalar(&mut value)? {
            visit(&path, &value);
        }
    }
    json.finish()
}
