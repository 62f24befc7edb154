//! Makes traces of whatever the user names.
//!
//! A trace of our own is mapped where it lies. Anything else is streamed through an importer, which
//! only translates: it writes our format to an unnamed temporary file, and that is mapped instead.

mod event_table;
mod fault;
mod format;
mod json;
mod pickle;
mod profiler;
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
use self::json::{Json, Shape};
use self::profiler::Profile;
use self::sink::Sink;
use self::source::Source;
use self::text::Table;
pub use self::text::number::Decimal;
use crate::trace::Trace;
use crate::{Error, Result};

/// The input name that stands for standard input.
pub const STANDARD_INPUT: &str = "-";

/// How to read inputs that are not our own traces.
#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "import-options")]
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
    /// The decimal mark, for a table whose numbers leave it open, as 1,234 does
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<Decimal>,
}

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
    if path == Path::new(STANDARD_INPUT) {
        return read_with(path, io::stdin().lock(), options, saved);
    }
    let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
    let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
    let source = Source::new(file).map_err(|fault| fault.about(path))?;
    if is_regular && matches!(format::of(source.head()), Ok(Format::Trace)) {
        return Ok(Opened::Trace(Trace::open(path)?));
    }
    read_with(path, source, options, saved)
}

fn read_with<S>(
    name: &Path,
    reader: impl Read,
    options: &Options,
    saved: ReadSaved<S>,
) -> Result<Opened<Trace, S>> {
    let about = |fault: Fault| fault.about(name);
    let source = Source::decompressed(reader).map_err(about)?;
    let file = match format::of(source.head()).map_err(about)? {
        Format::Trace => copy(source),
        Format::Pickle => translated(|sink| snapshot::import(source, sink)),
        Format::Text => {
            let source = text::decoded(source).map_err(about)?;
            if options.column.is_none() && format::is_saved_summary(source.head()) {
                return saved(source).map(Opened::Saved).map_err(about);
            }
            translated(|sink| import_text(source, options, sink))
        }
    };
    Ok(Opened::Trace(Trace::from_file(name, &file.map_err(about)?)?))
}

fn translated(import: impl FnOnce(&mut Sink) -> fault::Result<()>) -> fault::Result<File> {
    let mut sink = Sink::new()?;
    import(&mut sink)?;
    sink.finish()
}

fn import_text(source: Source, options: &Options, sink: &mut Sink) -> fault::Result<()> {
    if format::is_json_lines(source.head()) {
        return import_table(Table::of_json_lines(source), options, sink);
    }
    if json::recognises(source.head()) {
        return import_json(Json::new(source), options, sink);
    }
    if let Some(line) = json::wrapper_line(source.head()) {
        let cause = "the JSON has a comment or a code fence around it".to_owned();
        return Err(Fault::Line { line, cause, help: "remove what is not JSON".to_owned() });
    }
    if series::mprof::recognises(source.head()) {
        return series::mprof::import(source, sink);
    }
    import_table(Table::open(source, options.decimal)?, options, sink)
}

fn import_table(table: Table, options: &Options, sink: &mut Sink) -> fault::Result<()> {
    if options.column.is_none() && event_table::recognises(&table) {
        return event_table::import(table, sink);
    }
    series::table::import(table, options, sink)
}

/// The telling key can come last, so the file is read as both of the things that it may be.
fn import_json(mut json: Json<Source>, options: &Options, sink: &mut Sink) -> fault::Result<()> {
    let (mut profile, mut series) = (Profile::new(), series::json::Search::new(options)?);
    if json.shape()? == Shape::Array {
        profile.read_events(&mut json)?;
    } else {
        let mut key = Vec::new();
        json.enter()?;
        while json.next_member(&mut key)? {
            if key == b"device_traces" {
                let help = "give the pickle that torch.cuda.memory._dump_snapshot() wrote";
                return Err(Fault::OtherFormat {
                    what: "a memory snapshot turned into JSON",
                    help,
                });
            }
            if !profile.read_key(&key, &mut json)? {
                series.visit(&key, &mut json)?;
            }
        }
    }
    json.finish()?;
    if profile.is_found() { profile.write(sink) } else { series.write(sink) }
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
