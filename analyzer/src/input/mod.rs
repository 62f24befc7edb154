//! Makes traces of whatever the user names.

use std::path::{Path, PathBuf};

use crate::trace::Trace;
use crate::{Error, Result};

/// How to read inputs that are not our own traces.
#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "input")]
pub struct Options {}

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

/// Opens one file as a trace.
pub fn open(path: &Path, _options: &Options) -> Result<Trace> {
    Trace::open(path)
}
