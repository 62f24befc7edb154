//! The list of importers. To add one, give it a folder with these two functions, and a line here.

use std::fs::File;

use super::fault::Result;
use super::format::{self, Format};
use super::options::Options;
use super::sink::Sink;
use super::source::Source;
use super::{event_table, json_document, log, monitors, prometheus, series, snapshot};

/// Tells from [`Source::head`] whether the input is this importer's. Text is in UTF-8 by now.
type Recognises = fn(&Source, &Options) -> bool;
type Import = fn(Source, &Options, &mut Sink) -> Result<()>;

/// The first that recognises an input gets it.
const IMPORTERS: &[(Recognises, Import)] = &[
    (is_pickle, |source, _, sink| snapshot::import(source, sink)),
    (prometheus::recognises, prometheus::import),
    (log::has_printed_objects, log::import),
    (json_document::recognises, json_document::import),
    (series::mprof::recognises, series::mprof::import),
    (event_table::recognises, event_table::import),
    (log::has_tabular_report, log::import),
    (monitors::recognises, monitors::import),
    (log::has_telling_messages, log::import),
    (series::dated::recognises, series::dated::import),
    (series::table::recognises, series::table::import),
];
/// This one gets what no other recognises, and explains what is wrong with it.
const LAST_RESORT: Import = log::import;

/// Writes `source` as a trace, in an unnamed temporary file.
pub fn translate(source: Source, options: &Options) -> Result<File> {
    let found = IMPORTERS.iter().find(|(recognises, _)| recognises(&source, options));
    let import = found.map_or(LAST_RESORT, |&(_, import)| import);
    let mut sink = Sink::new()?;
    import(source, options, &mut sink)?;
    sink.finish()
}

/// True for text that holds events, which say more than any message in it.
pub fn has_events(source: &Source, options: &Options) -> bool {
    event_table::recognises(source, options)
        || source.head_has("traceEvents")
        || source.head_has("\"ph\"")
}

fn is_pickle(source: &Source, _: &Options) -> bool {
    matches!(format::of(source.head()), Ok(Format::Pickle))
}
