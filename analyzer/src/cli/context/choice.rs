//! From an INPUT to the one trace and the one pool that a command needs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use poolscope_schema::PoolId;
use poolscope_schema::note::Pool;
use poolscope_schema::note::Process;
use rayon::prelude::*;

use super::Context;
use crate::analysis::interest::{self, Candidate, Claim};
use crate::analysis::summary::{Runs, TraceSummary};
use crate::analysis::{outcome, process};
use crate::input::Opened;
use crate::scan::{FilterArgs, find_pool};
use crate::trace::Trace;
use crate::{Error, Result, input, units};

/// The word by which `--process` names the process that was started last.
const LATEST: &str = "latest";

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "choice")]
pub struct Choice {
    /// The process of a run: a pid, rank:N, a program's name, part of a file name, or `latest`
    #[arg(long, value_name = "WHICH")]
    pub process: Option<String>,
    /// The pool, by name: heap, cpu, gpu:0, ...; or `process` for all resident memory
    #[arg(long, value_name = "NAME")]
    pub pool: Option<String>,
    #[command(flatten)]
    pub options: input::Options,
}

impl Choice {
    /// True if `--pool process` was given, and the program has no pool of its own by that name.
    pub fn names_process(&self, trace: &Trace) -> bool {
        self.pool.as_deref() == Some(process::POOL) && find_pool(trace, process::POOL).is_err()
    }

    /// The pool of events that `--pool` names, which `process` is not.
    pub fn event_pool(&self, trace: &Trace) -> Option<&str> {
        self.pool.as_deref().filter(|_| !self.names_process(trace))
    }

    /// The trace's claim to be chosen, and whether it has the pool that `--pool` names.
    pub fn candidate(&self, trace: &Trace) -> (Candidate, bool) {
        let pool = self.event_pool(trace).map(|name| find_pool(trace, name).ok());
        let has_pool = match pool {
            Some(found) => found.is_some(),
            None => !self.names_process(trace) || process::has_census(trace),
        };
        (Candidate::of(trace, pool.flatten()), has_pool)
    }

    fn wants_latest(&self) -> bool {
        self.process.as_deref() == Some(LATEST)
    }

    /// True if `--process` names this trace, or was not given. `latest` admits any, because
    /// [`Context::select`] has already chosen.
    pub fn admits(&self, trace: &Trace) -> bool {
        self.wants_latest() || self.is_name_of(trace)
    }

    fn is_name_of(&self, trace: &Trace) -> bool {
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
        let is_named = |own: &TraceSummary| {
            self.names(Path::new(&own.path), own.pid, own.rank, own.command.first().into_iter())
        };
        if self.wants_latest() && !runs.traces.iter().any(is_named) {
            let run =
                Vec::from_iter(runs.traces.iter().map(|own| Candidate::of_summary(own, None)));
            return Ok(Vec::from_iter(
                interest::latest(&run).map(|at| runs.traces.swap_remove(at)),
            ));
        }
        runs.traces.retain(is_named);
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

    /// Like [`Context::expand`], but `--process latest` leaves only one file.
    pub fn select(&self, inputs: &[impl AsRef<Path>], choice: &Choice) -> Result<Vec<PathBuf>> {
        let paths = self.expand(inputs)?;
        if !choice.wants_latest() || paths.len() < 2 {
            return Ok(paths);
        }
        let examine = |trace: &Trace| (choice.is_name_of(trace), Candidate::of(trace, None));
        let (mut named, mut run, mut members) = (Vec::new(), Vec::new(), Vec::new());
        for (path, (is_named, candidate)) in self.survey(&paths, choice, examine)? {
            named.extend(is_named.then(|| path.clone()));
            run.push(candidate);
            members.push(path);
        }
        // A program or a file may really be called `latest`.
        if !named.is_empty() {
            return Ok(named);
        }
        let latest = interest::latest(&run).map(|index| members[index].clone());
        latest.iter().for_each(|path| self.remark(format!("the latest is {}", path.display())));
        Ok(Vec::from_iter(latest))
    }

    /// Opens the one trace of `input`. Of several it picks the process that mattered most, and says
    /// so. It also makes the remarks of [`Context::review`].
    pub fn open(&self, input: &Path, choice: &Choice) -> Result<Arc<Trace>> {
        self.open_one_of(&self.select(&[input], choice)?, input, choice)
    }

    /// Like [`Context::open`], for the files that `input` stands for.
    pub fn open_one_of(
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
        let paths = self.select(&[input], choice)?;
        let [path] = &paths[..] else {
            return self.open_one_of(&paths, input, choice).map(Opened::Trace);
        };
        match self.with_progress("Reading", |_| input::open_or_saved(path, &choice.options))? {
            Opened::Saved(runs) => Ok(Opened::Saved(runs)),
            Opened::Trace(trace) if choice.admits(&trace) => Ok(Opened::Trace(self.adopt(trace))),
            Opened::Trace(_) => Err(choice.no_such_process(input)),
        }
    }

    pub fn adopt(&self, trace: Trace) -> Arc<Trace> {
        let trace = Arc::new(trace);
        self.review_record(&trace);
        self.state().traces.push(Arc::clone(&trace));
        trace
    }

    /// The pool that `--pool` names; or else the one that failed, or has the highest peak. Says
    /// which, if there are several.
    pub fn pool(&self, trace: &Trace, choice: &Choice) -> Result<PoolId> {
        self.pool_or(trace, choice, outcome::main_pool(trace))
    }

    /// The same for roles. A model's file that is mapped can be larger than all of its tensors.
    pub fn tensor_pool(&self, trace: &Trace, choice: &Choice) -> Result<PoolId> {
        let main = outcome::main_pool(trace);
        let holds_tensors = |pool: &&Pool| trace.meta().description(pool.id).holds_tensors();
        let others = || {
            trace
                .meta()
                .pools
                .iter()
                .filter(holds_tensors)
                .max_by_key(|pool| outcome::Weight::of(trace, pool))
        };
        self.pool_or(trace, choice, main.filter(holds_tensors).or_else(others).or(main))
    }

    fn pool_or(&self, trace: &Trace, choice: &Choice, usual: Option<&Pool>) -> Result<PoolId> {
        if choice.names_process(trace) {
            let help = "`why`, `top`, `plot`, `diff`, `trend` and `check` take `--pool process`";
            return Err(Error::usage("this needs a pool of events, and `process` has none", help));
        }
        if let Some(name) = &choice.pool {
            return find_pool(trace, name);
        }
        let pool = usual.ok_or_else(|| {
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

    /// What `examine` finds in each trace that can be read. Traces are opened one by one and dropped
    /// again, so that a run of any size fits in memory.
    fn survey<'a, T: Send>(
        &self,
        paths: &'a [PathBuf],
        choice: &Choice,
        examine: impl Fn(&Trace) -> T + Sync,
    ) -> Result<Vec<(&'a PathBuf, T)>> {
        let open = |path: &PathBuf| Ok(examine(&input::open(path, &choice.options)?));
        let results: Vec<Result<T>> = self.with_progress("Reading", |progress| {
            progress.expect(paths.len() as u64);
            paths.par_iter().map(open).inspect(|_| progress.advance(1)).collect()
        });
        let (mut found, mut errors) = (Vec::new(), Vec::new());
        for (path, result) in paths.iter().zip(results) {
            match result {
                Ok(value) => found.push((path, value)),
                Err(error) => errors.push(error),
            }
        }
        if found.is_empty() {
            return errors.into_iter().next().map_or(Ok(found), Err);
        }
        errors.iter().for_each(|error| self.skipped(error));
        Ok(found)
    }

    fn pick(&self, paths: &[PathBuf], choice: &Choice) -> Result<Option<Trace>> {
        let examine = |trace: &Trace| {
            choice.admits(trace).then(|| {
                self.unseen.note(trace);
                (choice.candidate(trace), self.clock.as_ref().and_then(|when| when.unix_us(trace)))
            })
        };
        let (mut run, mut members) = (Vec::new(), Vec::new());
        let mut surveyed = self.survey(paths, choice, examine)?;
        let then_us = surveyed.iter().filter_map(|(_, found)| found.as_ref()?.1).max();
        let admitted = surveyed.iter().filter(|(_, found)| found.is_some()).count();
        surveyed.retain(|(_, found)| found.as_ref().is_some_and(|found| found.1 == then_us));
        if let Some(when) = self.clock.as_ref().filter(|_| surveyed.len() < admitted) {
            let alive = match &surveyed[..] {
                [(path, _)] => format!("using {}, the only one", path.display()),
                all => format!("looking at the {}", units::count(all.len() as u64)),
            };
            self.remark(format!(
                "{alive} of {} traces alive at {when}",
                units::count(admitted as u64)
            ));
        }
        for (path, found) in surveyed {
            let Some(((candidate, has_pool), _)) = found else { continue };
            run.push(candidate);
            members.push((has_pool, path));
        }
        let interests = interest::rate(&run);
        let rated = members.iter().zip(&interests).rev();
        let Some(((_, path), interest)) = rated.max_by_key(|(own, interest)| (own.0, *interest))
        else {
            return Ok(None);
        };
        if run.len() > 1 {
            let has_past = interests.iter().any(|own| own.claim == Claim::EarlierLife);
            let failures = interests.iter().filter(|own| own.claim >= Claim::Failed).count();
            let which = match interest.claim {
                Claim::Size if has_past => "the largest since the last restart".to_owned(),
                Claim::Size | Claim::EarlierLife => "the one with the highest peak".to_owned(),
                Claim::Killed if failures == 1 => "the one that was killed".to_owned(),
                _ if failures == 1 => "the one that failed".to_owned(),
                Claim::OutOfMemory => "the first to run out of memory".to_owned(),
                _ => format!("one of the {failures} that failed"),
            };
            self.remark(format!(
                "using {}, {which} among {} traces; --process chooses another",
                path.display(),
                units::count(run.len() as u64)
            ));
        }
        input::open(path, &choice.options).map(Some)
    }
}
