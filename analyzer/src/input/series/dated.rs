//! CSV or JSON lines from a loop with `date` in it: each row gets the time that stands above it.

use std::io::{BufWriter, Seek, Write};

use super::table;
use crate::input::Options;
use crate::input::fault::{Fault, Result};
use crate::input::sink::Sink;
use crate::input::source::Source;
use crate::input::text::{Lines, dates, plain};

fn is_date(line: &str) -> bool {
    !line.contains('"') && dates::whole(line).is_some_and(|stamp| stamp.has_time)
}

pub fn recognises(source: &Source, options: &Options) -> bool {
    let mut text = Vec::new();
    // The last line of a file's head may be cut anywhere.
    let whole = memchr::memrchr2(b'\n', b'\r', source.head()).unwrap_or(0);
    let dates = Source::new(&source.head()[..whole]).and_then(|head| with_times(head, &mut text));
    dates.is_ok_and(|count| count >= 2)
        && Source::new(&text[..]).is_ok_and(|timed| table::recognises(&timed, options))
}

pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let mut file = tempfile::tempfile().map_err(Fault::Temporary)?;
    with_times(source, &mut BufWriter::new(&file))?;
    file.rewind().map_err(Fault::Temporary)?;
    table::import(Source::new(file)?, options, sink)
}

/// Copies the text with a first column of times, and returns the number of dates. Each line keeps
/// its number, for the sake of messages.
fn with_times(source: Source, out: &mut impl Write) -> Result<u64> {
    let (mut lines, mut date, mut count) = (Lines::new(source), String::new(), 0);
    let mut header = None::<String>;
    while let Some(line) = lines.next_line()?.map(plain) {
        let line = line.trim();
        let timed = if is_date(line) {
            (date, count) = (line.to_owned(), count + 1);
            String::new()
        } else if count == 0 || line.is_empty() {
            String::new()
        } else if let Some(rest) = line.strip_prefix('{') {
            format!("{{\"timestamp\":\"{date}\",{rest}")
        } else if !line.contains(',') {
            return Err(Fault::Line {
                line: lines.number(),
                cause: "it is neither a date nor a row of the table".to_owned(),
                help: "mend or remove that line".to_owned(),
            });
        } else if header.get_or_insert_with(|| line.to_owned()) == line {
            format!("timestamp,{line}")
        } else {
            format!("\"{date}\",{line}")
        };
        writeln!(out, "{timed}").map_err(Fault::Temporary)?;
    }
    out.flush().map_err(Fault::Temporary)?;
    Ok(count)
}
