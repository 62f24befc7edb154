//! The traces of one report, opened when they are needed.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use crate::analysis::outcome::{self, Status};
use crate::analysis::summary::{Request, Runs, TraceSummary};
use crate::cli::context::{Choice, Context};
use crate::render::report::Index;
use crate::scan::{Progress, find_pool};
use crate::trace::Trace;
use crate::{Error, Result, input};

/// This many traces stay open, so that a run of any size fits in memory.
const MOST_OPEN: usize = 8;

pub struct Library {
    title: String,
    paths: Vec<PathBuf>,
    choice: Choice,
    /// Indexes into `paths`, the trace to open with first.
    order: Vec<usize>,
    runs: Mutex<Runs>,
    /// The most recently used is the last.
    open: Mutex<Vec<(PathBuf, Arc<Trace>)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn summarize(trace: &Trace) -> TraceSummary {
    TraceSummary::of(trace, &Request { brief: true, ..Request::default() }, &Progress::default())
}

impl Library {
    /// Also remarks on the trace that the page opens with, and on damage in the others.
    pub fn open(
        title: String,
        paths: Vec<PathBuf>,
        choice: &Choice,
        context: &Context,
    ) -> Result<Library> {
        let library = Library::open_quietly(title, paths, choice, context)?;
        context.review(&*library.trace(library.order[0])?);
        let runs = lock(&library.runs).clone();
        for trace in library.order[1..].iter().map(|&number| &runs.traces[number]) {
            let damage =
                trace.damage.iter().map(|part| format!("{} is damaged: {part}", trace.path));
            trace
                .unreadable
                .clone()
                .into_iter()
                .chain(damage)
                .for_each(|what| context.skipped(what));
        }
        Ok(library)
    }

    /// `choice` picks the trace and the pool to open with. Fails if no trace can be that one.
    pub fn open_quietly(
        title: String,
        paths: Vec<PathBuf>,
        choice: &Choice,
        context: &Context,
    ) -> Result<Library> {
        let (order, runs, open) = (Vec::new(), Mutex::new(Runs::new(Vec::new())), Mutex::default());
        let mut library = Library { title, paths, choice: choice.clone(), order, runs, open };
        let survey = |number: usize| {
            let trace = library.trace(number)?;
            let pool = choice.pool.as_deref().map(|name| find_pool(&trace, name)).transpose();
            let refusal = match pool {
                _ if !choice.admits(&trace) => Some(choice.no_such_process(trace.path())),
                pool => pool.err(),
            };
            let rank = (refusal.is_none(), outcome::Interest::of(&trace, None));
            Ok((summarize(&trace), rank, refusal))
        };
        let surveys: Vec<Result<_>> = context.with_progress("Reading", |progress| {
            progress.expect(library.paths.len() as u64);
            let numbers = (0..library.paths.len()).into_par_iter();
            numbers.map(survey).inspect(|_| progress.advance(1)).collect()
        });

        let (mut summaries, mut ranks, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        for (path, survey) in library.paths.iter().zip(surveys) {
            let (summary, rank, error) = match survey {
                Ok((summary, rank, refusal)) => (summary, Some(rank), refusal),
                Err(error) => (TraceSummary::unreadable(path, &error), None, Some(error)),
            };
            summaries.push(summary);
            ranks.push(rank);
            errors.push(error);
        }
        library.order = (0..ranks.len()).collect();
        library.order.sort_by(|&a, &b| ranks[b].cmp(&ranks[a]));
        let nothing = || Error::usage("there is no trace to report on", "name a trace or a run");
        let first = *library.order.first().ok_or_else(nothing)?;
        *lock(&library.runs) = Runs::new(summaries);
        errors.swap_remove(first).map_or(Ok(library), Err)
    }

    pub fn trace(&self, number: usize) -> Result<Arc<Trace>> {
        let unknown = || Error::usage(format!("there is no trace {number}"), "load the page again");
        let path = self.paths.get(number).ok_or_else(unknown)?;
        let known = lock(&self.open).iter().find(|open| open.0 == *path).map(|open| open.1.clone());
        let trace = match known {
            Some(trace) => trace,
            None => Arc::new(input::open(path, &self.choice.options)?),
        };
        let mut open = lock(&self.open);
        open.retain(|open| open.0 != *path);
        if open.len() == MOST_OPEN {
            open.remove(0);
        }
        open.push((path.clone(), trace.clone()));
        Ok(trace)
    }

    /// Reads the traces of running processes anew.
    pub fn refresh(&self) {
        let mut summaries = lock(&self.runs).traces.clone();
        for (number, summary) in summaries.iter_mut().enumerate() {
            if summary.outcome.status == Status::Running {
                lock(&self.open).retain(|open| open.0 != self.paths[number]);
                if let Ok(trace) = self.trace(number) {
                    *summary = summarize(&trace);
                }
            }
        }
        *lock(&self.runs) = Runs::new(summaries);
    }

    pub fn index(&self, is_served: bool) -> Index {
        let mut index = Index::new(&self.title, &lock(&self.runs), &self.order, is_served);
        let chosen = self.choice.pool.as_deref().and_then(|name| {
            let trace = self.trace(self.order[0]).ok()?;
            let id = find_pool(&trace, name).ok()?;
            trace.meta().pools.iter().position(|pool| pool.id == id)
        });
        index.first_pool = chosen.unwrap_or(index.first_pool);
        index
    }
}
