//! Makes traces of whatever the user names.
//!
//! A trace of our own is mapped where it lies. Anything else is streamed through an importer, which
//! only translates: it writes our format to an unnamed temporary file, and that is mapped instead.

mod event_table;
mod fault;
mod format;
mod importers;
mod json;
mod json_document;
mod log;
mod monitors;
mod options;
mod pickle;
mod profiler;
mod prometheus;
mod series;
mod sink;
mod snapshot;
mod sorter;
mod source;
mod text;
mod window;

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

pub use self::fault::Fault;
use self::format::Format;
pub use self::log::{GpuError, GpuSummary, KernelKill, Pasted, Task};
pub use self::options::Options;
pub use self::series::columns::names_memory_in_use;
pub use self::snapshot::is_windows_path;
use self::source::Source;
pub use self::text::dates::DateOrder;
pub use self::text::number::Decimal;
use crate::trace::Trace;
use crate::{Error, Result};

/// The input name that stands for standard input.
pub const STANDARD_INPUT: &str = "-";

/// The files that `input` stands for: itself, or those in a directory, by name. These are its
/// traces, or if it has none, its snapshots and profiler traces, which jobs write one for each rank.
pub fn expand(input: &Path) -> Result<Vec<PathBuf>> {
    if input == Path::new(STANDARD_INPUT) || !input.is_dir() {
        return Ok(vec![input.to_owned()]);
    }
    let entries = input.read_dir().and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| Error::read(input, cause))?;
    paths.sort();
    for endings in [&[".pscope"][..], &[".pickle", ".pkl", ".trace.json", ".paddle_trace.json"]] {
        let is_wanted = |path: &&PathBuf| {
            let name = path.to_string_lossy();
            let name = name.trim_end_matches(".gz").trim_end_matches(".zst");
            endings.iter().any(|ending| name.ends_with(ending))
        };
        let wanted: Vec<PathBuf> = paths.iter().filter(is_wanted).cloned().collect();
        if !wanted.is_empty() {
            return Ok(wanted);
        }
    }
    let help = "name a file, or a directory made by `poolscope record`";
    Err(Error::lacks(input, "traces", help))
}

/// What a file holds.
pub enum Opened<T, S> {
    Trace(T),
    /// What `poolscope summary --json` wrote.
    Saved(S),
}

/// What `why` can explain.
pub enum Evidence {
    Trace(Box<Trace>),
    Pasted(Pasted),
}

/// Opens one file, pipe or [`STANDARD_INPUT`] as a trace.
pub fn open(path: &Path, options: &Options) -> Result<Trace> {
    open_with(path, options, refuse_saved).map(only_trace)
}

/// Like [`open`], for a command that can also use a saved summary.
pub fn open_or_saved<S: DeserializeOwned>(
    path: &Path,
    options: &Options,
) -> Result<Opened<Trace, S>> {
    open_with(path, options, |source| {
        serde_json::from_reader(io::BufReader::new(source)).map_err(|error| match error.is_io() {
            true => io::Error::from(error).into(),
            false => Fault::Content {
                cause: format!("this saved summary is damaged: {error}"),
                help: "save it again with `poolscope summary RUN --json`".to_owned(),
            },
        })
    })
}

/// Like [`open`], but text that has a report of a failure in it gives that report.
pub fn open_evidence(path: &Path, options: &Options) -> Result<Evidence> {
    let about = |fault: Fault| fault.about(path);
    let trace = |trace| Evidence::Trace(Box::new(trace));
    let reader = match start_reading(path)? {
        Ok(mapped) => return Ok(trace(mapped)),
        Err(reader) => reader,
    };
    let mut source = Source::decompressed(reader).map_err(about)?;
    if format::of(source.head()).map_err(about)? == Format::Text {
        source = text::decoded(source).map_err(about)?;
        if !importers::has_events(&source, options) {
            source = match log::find_reports(source).map_err(about)? {
                Ok(pasted) => return Ok(Evidence::Pasted(pasted)),
                Err(source) => source,
            };
        }
    }
    read(path, source, options).map(trace)
}

/// Reads a stream of any format as a trace. Messages call it `name`.
pub fn read(name: &Path, reader: impl Read, options: &Options) -> Result<Trace> {
    read_with(name, reader, options, refuse_saved).map(only_trace)
}

type ReadSaved<S> = fn(Source) -> fault::Result<S>;

fn refuse_saved(_: Source) -> fault::Result<Infallible> {
    Err(Fault::OtherFormat {
        what: "a saved summary, which holds no events",
        help: "give the run that it was made from; only `diff` and `check --baseline` take a summary",
    })
}

fn only_trace(opened: Opened<Trace, Infallible>) -> Trace {
    let Opened::Trace(trace) = opened;
    trace
}

fn open_with<S>(path: &Path, options: &Options, saved: ReadSaved<S>) -> Result<Opened<Trace, S>> {
    match start_reading(path)? {
        Ok(mapped) => Ok(Opened::Trace(mapped)),
        Err(reader) => read_with(path, reader, options, saved),
    }
}

/// A trace of our own in a plain file, or else the input's bytes.
fn start_reading(path: &Path) -> Result<std::result::Result<Trace, Box<dyn Read>>> {
    if path == Path::new(STANDARD_INPUT) {
        return Ok(Err(Box::new(io::stdin().lock())));
    }
    let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
    let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
    let source = Source::new(file).map_err(|fault| fault.about(path))?;
    if is_regular && matches!(format::of(source.head()), Ok(Format::Trace)) {
        return Ok(Ok(Trace::open(path)?));
    }
    Ok(Err(Box::new(source)))
}

fn read_with<S>(
    name: &Path,
    reader: impl Read,
    options: &Options,
    saved: ReadSaved<S>,
) -> Result<Opened<Trace, S>> {
    let about = |fault: Fault| fault.about(name);
    let mut source = Source::decompressed(reader).map_err(about)?;
    let format = format::of(source.head()).map_err(about)?;
    if format == Format::Text {
        source = text::decoded(source).map_err(about)?;
        if options.column.is_none() && format::is_saved_summary(source.head()) {
            return saved(source).map(Opened::Saved).map_err(about);
        }
    }
    let file = match format {
        Format::Trace => copy(source),
        _ => importers::translate(source, options),
    };
    Ok(Opened::Trace(Trace::from_file(name, &file.map_err(about)?)?))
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
