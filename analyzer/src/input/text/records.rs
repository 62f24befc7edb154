//! JSON lines as rows: an object on each line, whose keys name the columns.

use std::io::Read;

use foldhash::HashMap;

use super::lines::Lines;
use super::table::Row;
use super::{plain, to_text};
use crate::input::fault::{Fault, Result};
use crate::input::json::{Json, Shape};

/// Keys beyond these are passed over, as are those with a longer path.
const MAX_COLUMNS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

/// True if the first line is a whole object, and the second begins another.
pub fn recognises(head: &[u8]) -> bool {
    let lines = head.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
    let mut lines = lines.filter(|line| !line.is_empty());
    lines.next().is_some_and(|first| values(first, |_, _| ()).is_ok())
        && lines.next().is_some_and(|second| second.starts_with(b"{"))
}

pub(super) struct Records<R> {
    lines: Lines<R>,
    names: Vec<String>,
    columns: HashMap<Vec<u8>, usize>,
}

impl<R: Read> Records<R> {
    /// The header and the first rows. The columns are the keys that `head` has.
    pub fn open(head: &[u8], reader: R) -> (Records<R>, Row, Vec<Row>) {
        let (names, columns) = Default::default();
        let mut first = Records { lines: Lines::new(head), names, columns };
        let sample = std::iter::from_fn(|| first.read_row(MAX_COLUMNS).ok()?).collect();
        let Records { names, columns, .. } = first;
        let header = Row { line: 1, cells: names.clone() };
        (Records { lines: Lines::new(reader), names, columns }, header, sample)
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        self.read_row(self.names.len())
    }

    fn read_row(&mut self, most_columns: usize) -> Result<Option<Row>> {
        let mut cells = vec![String::new(); self.names.len()];
        let read = loop {
            let Some(line) = self.lines.next_line()?.map(<[u8]>::trim_ascii) else {
                return Ok(None);
            };
            if line.is_empty() {
                continue;
            }
            break values(line, |name, value| {
                if self.names.len() < most_columns && !self.columns.contains_key(name) {
                    self.columns.insert(name.to_vec(), self.names.len());
                    self.names.push(plain(&to_text(name)));
                    cells.push(String::new());
                }
                if let Some(&column) = self.columns.get(name) {
                    cells[column] = plain(to_text(value).trim());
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
    if json.shape()? != Shape::Object {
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
        } else if json.shape()? == Shape::Object {
            json.enter()?;
            path.push(b'.');
            open.push(path.len());
        } else if json.scalar(&mut value)? {
            visit(&path, &value);
        }
    }
    json.finish()
}
