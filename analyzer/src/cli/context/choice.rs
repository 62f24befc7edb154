//! From an INPUT to the one trace and the one pool that a command needs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use poolscope_schema::PoolId;
use poolscope_schema::note::Process;
use rayon::prelude::*;

use super::Context;
use crate::analysis::outcome;
use crate::analysis::summary::{Runs, TraceSummary};
use crate::input::Opened;
use crate::scan::{FilterArgs, find_pool};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "choice")]
pub struct Choice {
    /// The process of a run: a pid, rank:N, a program's name, or part of a trace's file name
    #[arg(long, value_name = "WHICH")]
    pub process: Option<String>,
    /// The pool, by name: heap, cpu, gpu:0, ...
    #[arg(long, value_name = "NAME")]
    pub pool: Option<String>,
    #[command(flatten)]
    pub options: input::Options,
}

impl Choice {
    /// True if `--process` names this trace, or was not given.
    pub fn admits(&self, trace: &Trace) -> bool {
        let Process { pid, rank, command, executable, .. } = &trace.meta().process;
        self.names(trace.path(), *pid, *rank, command.first().into_iter().chain([executable]))
    }

    /// The traces that `--process` names in the summary saved at `path`. Its figures must be of the
    /// events that `filters` would select.
    pub fn saved_traces(
        &self,
        mut runs: Runs,
        path: &Path,
        filters: &FilterArgs,
    ) -> Result<Vec<TraceSummary>> {
        if runs.filters != filters.described() {
            let [saved, given] = [runs.filters, filters.described()]
                .map(|filters| filters.unwrap_or_else(|| "no filters".to_owned()));
            return Err(Error::usage(
                format!(
                    "{} was saved with {saved}, and cannot be compared with {given}",
                    path.display()
                ),
                "give the same filters to both commands",
            ));
        }
        runs.traces.retain(|own| {
            self.names(Path::new(&own.path), own.pid, own.rank, own.command.first().into_iter())
        });
        Ok(runs.traces)
    }

    fn names<'a>(
        &self,
        path: &Path,
        pid: Option<u32>,
        rank: Option<u32>,
        programs: impl Iterator<Item = &'a String>,
    ) -> bool {
        let Some(wanted) = self.process.as_deref() else { return true };
        if let Ok(number) = wanted.parse::<u32>() {
            return pid == Some(number) || rank == Some(number);
        }
        for (prefix, own) in [("rank", rank), ("pid", pid)] {
            let number = wanted.strip_prefix(prefix).map(|n| n.trim_start_matches([':', '=', ' ']));
            if let Some(Ok(number)) = number.map(str::parse) {
                return own == Some(number);
            }
        }
        programs.map(Path::new).any(|program| program.ends_with(wanted))
            || path == Path::new(wanted)
            || path.file_name().is_some_and(|name| name.to_string_lossy().contains(wanted))
    }

    /// The error for an input in which `--process` names no trace.
    pub fn no_such_process(&self, input: &Path) -> Error {
        let process = format!("process `{}`", self.process.as_deref().unwrap_or_default());
        Error::lacks(input, process, "`poolscope summary` lists its processes")
    }
}

impl Context {
    /// The files that `inputs` stand for. No output will replace them.
    pub fn expand(&self, inputs: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for input in inputs {
            paths.extend(input::expand(input.as_ref())?);
        }
        paths.iter().for_each(|path| self.protect(path));
        Ok(paths)
    }

    /// Opens the one trace of `input`. Of several it picks the one that failed, else the one with
    /// the highest peak, and says so. It also makes the remarks of [`Context::review`].
    pub fn open(&self, input: &Path, choice: &Choice) -> Result<Arc<Trace>> {
        self.open_one_of(&self.expand(&[input])?, input, choice)
    }

    /// Like [`Context::open`], for the files that `input` stands for.
    pub(super) fn open_one_of(
        &self,
        paths: &[PathBuf],
        input: &Path,
        choice: &Choice,
    ) -> Result<Arc<Trace>> {
        let trace = match paths {
            [path] => {
                let trace =
                    self.with_progress("Reading", |_| input::open(path, &choice.options))?;
                Some(trace).filter(|trace| choice.admits(trace))
            }
            paths => self.pick(paths, choice)?,
        };
        Ok(self.adopt(trace.ok_or_else(|| choice.no_such_process(input))?))
    }

    /// Like [`Context::open`], for a command that can also use a saved summary.
    pub fn open_or_saved(&self, input: &Path, choice: &Choice) -> Result<Opened<Arc<Trace>, Runs>> {
        let paths = self.expand(&[input])?;
        let [path] = &paths[..] else {
            return self.open_one_of(&paths, input, choice).map(Opened::Trace);
        };
        match self.with_progress("Reading", |_| input::open_or_saved(path, &choice.options))? {
            Opened::Saved(runs) => Ok(Opened::Saved(runs)),
            Opened::Trace(trace) if choice.admits(&trace) => Ok(Opened::Trace(self.adopt(trace))),
            Opened::Trace(_) => Err(choice.no_such_process(input)),
        }
    }

    fn adopt(&self, trace: Trace) -> Arc<Trace> {
        let trace = Arc::new(trace);
        self.review_record(&trace);
        self.state().traces.push(Arc::clone(&trace));
        trace
    }

    /// The pool that `--pool` names; or else the one that failed, or has the highest peak. Says
    /// which, if there are several.
    pub fn pool(&self, trace: &Trace, choice: &Choice) -> Result<PoolId> {
        if let Some(name) = &choice.pool {
            return find_pool(trace, name);
        }
        let pool = outcome::main_pool(trace).ok_or_else(|| {
            let help = "this needs allocation events: record with `--pools auto`, or try \
                        `poolscope plot` and `poolscope trend`, which also take samples and series";
            Error::lacks(trace.path(), "pools", help)
        })?;
        let names: Vec<&str> = trace.meta().pools.iter().map(|pool| pool.name.as_str()).collect();
        if names.len() > 1 {
            let (name, names) = (&pool.name, names.join(", "));
            self.remark(format!("using pool {name} (of {names}); --pool chooses another"));
        }
        Ok(pool.id)
    }

    /// Traces are opened one by one and dropped again, so that a run of any size fits in memory.
    fn pick(&self, paths: &[PathBuf], choice: &Choice) -> Result<Option<Trace>> {
        let rate = |path: &PathBuf| {
            let trace = input::open(path, &choice.options)?;
            let pool = choice.pool.as_deref().map(|name| find_pool(&trace, name).ok());
            let interest = (pool != Some(None), outcome::Interest::of(&trace, pool.flatten()));
            Ok(choice.admits(&trace).then_some(interest))
        };
        let ratings: Vec<Result<_>> = self.with_progress("Reading", |progress| {
            progress.expect(paths.len() as u64);
            paths.par_iter().map(rate).inspect(|_| progress.advance(1)).collect()
        });
        let (mut candidates, mut errors) = (Vec::new(), Vec::new());
        for (path, rating) in paths.iter().zip(ratings) {
            match rating {
                Ok(rating) => candidates.extend(rating.map(|rating| (rating, path))),
                Err(error) => errors.push(error),
            }
        }
        if errors.len() == paths.len() {
            return errors.into_iter().next().map_or(Ok(None), Err);
        }
        errors.iter().for_each(|error| self.skipped(error));
        let Some((_, path)) = candidates.iter().rev().max_by(|a, b| a.0.cmp(&b.0)) else {
            return Ok(None);
        };
        let trace = input::open(path, &choice.options)?;
        if candidates.len() > 1 {
            let failures = candidates.iter().filter(|candidate| candidate.0.1.failed).count();
            let which = match outcome::status(&trace).is_failure() {
                true if failures > 1 => format!("one of the {failures} that failed"),
                true => "the one that failed".to_owned(),
                false => "the one with the highest peak".to_owned(),
            };
            self.remark(format!(
                "using {}, {which} among {} traces; --process chooses another",
                path.display(),
                units::count(candidates.len() as u64)
            ));
        }
        Ok(Some(trace))
    }
}
