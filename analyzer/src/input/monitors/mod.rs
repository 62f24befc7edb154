//! What monitors print for a terminal: `ps`, `top -b`, `pidstat`, `docker stats`, `kubectl top` and
//! `nvidia-smi`. Each is cut into the rows of a table, and read as any table of sizes is.

mod heading;
mod nvidia;
mod screens;

use poolscope_schema::note::Process;

use super::fault::Result;
use super::options::Options;
use super::series::table::{Dialect, import_table};
use super::sink::Sink;
use super::source::Source;
use super::text::{Lines, Row, Table, plain};

/// Turns a monitor's lines into rows.
trait Monitor {
    fn dialect(&self) -> Dialect;
    /// The name and the unit of each column.
    fn columns(&self) -> Vec<(String, &'static str)>;
    /// Takes the next line, and gives the row that it completes.
    fn read(&mut self, line: &str) -> Option<Vec<String>>;
    /// What the user should know, once every line is read.
    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }
}

fn find(source: &Source) -> Option<Box<dyn Monitor>> {
    let mut lines = Lines::new(source.head());
    let head: Vec<String> = std::iter::from_fn(|| lines.next_line().ok()?.map(plain)).collect();
    match nvidia::Report::find(&head) {
        Some(report) => Some(Box::new(report)),
        None => Some(Box::new(screens::Screens::find(&head)?)),
    }
}

pub fn recognises(source: &Source, _: &Options) -> bool {
    find(source).is_some()
}

pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let mut monitor = find(&source).ok_or(super::Fault::Unrecognised)?;
    let (dialect, columns) = (monitor.dialect(), monitor.columns());
    let units = Row { line: 1, cells: columns.iter().map(|column| column.1.to_owned()).collect() };
    let header = Row { line: 1, cells: columns.into_iter().map(|column| column.0).collect() };
    let mut lines = Lines::new(source);
    let mut next_row = || {
        while let Some(line) = lines.next_line()? {
            if let Some(cells) = monitor.read(&plain(line)) {
                return Ok(Some(Row { line: lines.number(), cells }));
            }
        }
        Ok(None)
    };
    let rows = std::iter::from_fn(|| next_row().transpose());
    let table = Table::of_rows(header, Some(&units), rows, options.decimal)?;
    // The `TIME` of `ps` and `top` is how long a process has computed, and no clock.
    let time_column = options.time_column.clone().or(Some("timestamp".to_owned()));
    let options = Options { time_column, ..options.clone() };
    import_table(table, dialect, Process::default(), &options, sink)?;
    monitor.remarks().into_iter().try_for_each(|remark| sink.remark(remark))
}
