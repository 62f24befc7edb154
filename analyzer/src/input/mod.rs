//! Makes traces of whatever the user names.
//!
//! A trace of our own is mapped where it lies. Anything else is streamed through an importer, which
//! only translates: it writes our format to an unnamed temporary file, and that is mapped instead.

mod fault;
mod format;
pub mod limits;
mod pickle;
mod sink;
mod snapshot;
mod source;
mod window;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub use self::fault::Fault;
use self::format::Format;
use self::sink::Sink;
use self::source::Source;
use crate::trace::Trace;
use crate::{Error, Result};

/// The input name that stands for standard input.
pub const STANDARD_INPUT: &str = "-";

/// How to read inputs that are not our own traces.
#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "input")]
#[command(next_help_heading = "Tables of sizes")]
pub struct Options {
    /// The column, or the JSON key, that holds the sizes
    #[arg(long, value_name = "NAME")]
    pub column: Option<String>,
    /// Keep the rows that have this value in this column, such as split=train
    #[arg(long, value_name = "COLUMN=VALUE")]
    pub rows: Vec<String>,
    /// The unit of the sizes, such as B, MiB or GB, in place of the one in the column's name
    #[arg(long, value_name = "UNIT")]
    pub unit: Option<String>,
}

/// The files that `input` stands for: itself, or the traces in a run directory, by name.
pub fn expand(input: &Path) -> Result<Vec<PathBuf>> {
    if !input.is_dir() {
        return Ok(vec![input.to_owned()]);
    }
    let mut traces = Vec::new();
    for entry in input.read_dir().map_err(|cause| Error::read(input, cause))? {
        let path = entry.map_err(|cause| Error::read(input, cause))?.path();
        if path.extension().is_some_and(|extension| extension == "pscope") {
            traces.push(path);
        }
    }
    if traces.is_empty() {
        return Err(Error::lacks(
            input,
            "traces",
            "name a .pscope file, or a directory made by `poolscope record`",
        ));
    }
    traces.sort();
    Ok(traces)
}

/// Opens one file, pipe or [`STANDARD_INPUT`] as a trace.
pub fn open(path: &Path, options: &Options) -> Result<Trace> {
    if path == Path::new(STANDARD_INPUT) {
        return read(path, io::stdin().lock(), options);
    }
    let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
    let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
    let source = Source::new(file).map_err(|fault| fault.about(path))?;
    if is_regular && matches!(format::of(source.head()), Ok(Format::Trace)) {
        return Trace::open(path);
    }
    read(path, source, options)
}

/// Reads a stream of any format as a trace. Messages call it `name`.
pub fn read(name: &Path, reader: impl Read, options: &Options) -> Result<Trace> {
    let file = translate(reader, options).map_err(|fault| fault.about(name))?;
    Trace::from_file(name, &file)
}

fn translate(reader: impl Read, _options: &Options) -> fault::Result<File> {
    let source = Source::decompressed(reader)?;
    let mut sink = Sink::new()?;
    match format::of(source.head())? {
        Format::Trace => return copy(source),
        Format::Pickle => snapshot::import(source, &mut sink)?,
        Format::Text => return Err(Fault::Unrecognised),
    }
    sink.finish()
}

/// Puts a trace that arrives as a stream where it can be mapped.
fn copy(source: Source) -> fault::Result<File> {
    let mut file = tempfile::tempfile().map_err(Fault::Temporary)?;
    let mut input = window::Window::new(source, "trace");
    while input.fill()? {
        file.write_all(input.available()).map_err(Fault::Temporary)?;
        input.consume(input.available().len());
    }
    Ok(file)
}
