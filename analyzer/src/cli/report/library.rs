//! The traces of one report, opened when they are needed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use super::growing_file::{self, Stamp};
use crate::analysis::interest::{self, Candidate};
use crate::analysis::outcome::Status;
use crate::analysis::summary::{Request, Runs, TraceSummary};
use crate::cli::context::{Choice, Context};
use crate::cli::patterns::PatternFlags;
use crate::diagnose::report::{Pace, View, growth};
use crate::render::report::{Document, Index, Standing};
use crate::scan::{Progress, find_pool};
use crate::trace::{State, Trace};
use crate::{Error, Result, input};

/// This many finished traces stay open, so that a run of any size fits in memory.
const MOST_OPEN: usize = 8;

pub struct Library {
    title: String,
    /// The inputs that are directories, in which more traces may appear.
    directories: Vec<PathBuf>,
    choice: Choice,
    patterns: PatternFlags,
    /// A trace's number is its place here. New traces are added at the end.
    entries: Mutex<Vec<Entry>>,
    /// The most recently used is the last.
    open: Mutex<Vec<Arc<Trace>>>,
    /// Held for the whole of a refresh, so that two pages do not start one each.
    refreshing: Mutex<()>,
}

/// What is known of a trace without opening it again.
#[derive(Clone)]
struct Entry {
    path: PathBuf,
    stamp: Option<Stamp>,
    summary: TraceSummary,
    /// Whether `--process` and `--pool` admit it, and its claim to be shown first. `None` if it is unreadable.
    rank: Option<(bool, Candidate)>,
    standing: Standing,
    /// Of the search for growth.
    pace: Option<Pace>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Library {
    /// Also remarks on the trace that the page opens with, and on damage in the others.
    pub fn open(
        title: String,
        inputs: &[PathBuf],
        choice: &Choice,
        patterns: &PatternFlags,
        context: &Context,
    ) -> Result<Library> {
        let mut library = Library::open_quietly(
            title,
            &context.select(inputs, choice)?,
            choice,
            patterns,
            context,
        )?;
        library.directories = inputs.iter().filter(|input| input.is_dir()).cloned().collect();
        let entries = lock(&library.entries).clone();
        let order = by_interest(&entries);
        context.review(&*library.trace(order[0])?);
        for trace in order[1..].iter().map(|&number| &entries[number].summary) {
            context.unseen.note_found(Path::new(&trace.path), trace.unseen.clone());
            let damage =
                trace.damage.iter().map(|part| format!("{} is damaged: {part}", trace.path));
            trace.unreadable.iter().cloned().chain(damage).for_each(|what| context.skipped(what));
        }
        Ok(library)
    }

    /// `choice` picks the trace and the pool to open with. Fails if no trace can be that one.
    pub fn open_quietly(
        title: String,
        paths: &[PathBuf],
        choice: &Choice,
        patterns: &PatternFlags,
        context: &Context,
    ) -> Result<Library> {
        let (directories, entries, open, refreshing) = Default::default();
        let library = Library {
            title,
            directories,
            choice: choice.clone(),
            patterns: patterns.clone(),
            entries,
            open,
            refreshing,
        };
        let (entries, mut errors): (Vec<_>, Vec<_>) =
            context.with_progress("Reading", |progress| {
                progress.expect(paths.len() as u64);
                let surveys =
                    paths.par_iter().map(|path| library.survey(path, None, paths.len() > 1));
                surveys.inspect(|_| progress.advance(1)).unzip()
            });
        let nothing = || Error::usage("there is no trace to report on", "name a trace or a run");
        let first = *by_interest(&entries).first().ok_or_else(nothing)?;
        *lock(&library.entries) = entries;
        errors.swap_remove(first).map_or(Ok(library), Err)
    }

    /// Reads a trace as it is now. The error says why the page cannot open with it.
    fn survey(
        &self,
        path: &Path,
        earlier: Option<&Entry>,
        has_company: bool,
    ) -> (Entry, Option<Error>) {
        let stamp = Stamp::of(path, earlier.and_then(|earlier| earlier.stamp));
        let trace = match self.already_open(path).filter(|trace| trace.state() == State::Running) {
            Some(running) => running.read_further(),
            None => growing_file::open(path, stamp, &self.choice.options),
        };
        let mut standing = Standing::default();
        standing.revision = earlier.map_or(0, |earlier| earlier.standing.revision + 1);
        let trace = match trace {
            Ok(trace) => self.keep_open(Arc::new(trace)),
            Err(error) => {
                // What was read before is still worth seeing, as long as the page says that it is old.
                let (summary, rank) = match earlier.filter(|earlier| earlier.rank.is_some()) {
                    Some(earlier) => {
                        let problem = Some(error.to_string());
                        standing = Standing { problem, ..earlier.standing.clone() };
                        (earlier.summary.clone(), earlier.rank.clone())
                    }
                    None => (TraceSummary::unreadable(path, &error), None),
                };
                return (
                    Entry { path: path.to_owned(), stamp, summary, rank, standing, pace: None },
                    Some(error),
                );
            }
        };
        let refusal = match self.choice.event_pool(&trace) {
            _ if !self.choice.admits(&trace) => Some(self.choice.no_such_process(path)),
            pool => pool.and_then(|name| find_pool(&trace, name).err()),
        };
        let request = Request { brief: true, ..Request::default() };
        let pace;
        (pace, standing.growth) = match earlier.and_then(|own| Some((own.pace?, &own.standing))) {
            Some((pace, known)) if !pace.is_due(&trace) => (Some(pace), known.growth.clone()),
            _ if has_company => {
                let (pace, growth) = Pace::of(&trace, || growth(&trace));
                (Some(pace), growth)
            }
            _ => (None, None),
        };
        let entry = Entry {
            path: path.to_owned(),
            stamp,
            summary: TraceSummary::of(&trace, &request, &Progress::default()),
            rank: Some((refusal.is_none(), Candidate::of(&trace, None))),
            standing,
            pace,
        };
        (entry, refusal)
    }

    fn already_open(&self, path: &Path) -> Option<Arc<Trace>> {
        lock(&self.open).iter().find(|open| open.path() == path).cloned()
    }

    /// A running trace always stays open, because only then can it be read further.
    fn keep_open(&self, trace: Arc<Trace>) -> Arc<Trace> {
        self.patterns.apply_to(&trace);
        let mut open = lock(&self.open);
        open.retain(|open| open.path() != trace.path());
        let can_close = |open: &Arc<Trace>| open.state() != State::Running && open.path().is_file();
        if open.len() >= MOST_OPEN
            && let Some(oldest) = open.iter().position(can_close)
        {
            open.remove(oldest);
        }
        open.push(trace.clone());
        trace
    }

    pub fn trace(&self, number: usize) -> Result<Arc<Trace>> {
        let unknown = || Error::usage(format!("there is no trace {number}"), "load the page again");
        let found = lock(&self.entries).get(number).map(|entry| (entry.path.clone(), entry.stamp));
        let (path, stamp) = found.ok_or_else(unknown)?;
        let mut open = lock(&self.open);
        if let Some(place) = open.iter().position(|open| open.path() == path) {
            open[place..].rotate_left(1);
            return open.last().cloned().ok_or_else(unknown);
        }
        drop(open);
        Ok(self.keep_open(Arc::new(growing_file::open(&path, stamp, &self.choice.options)?)))
    }

    /// `view` is of the trace with this number.
    pub fn document(&self, number: usize, mut view: View) -> Document {
        let entries = lock(&self.entries);
        let others = entries.iter().enumerate().filter(|own| own.0 != number);
        let unseen = Vec::from_iter(others.flat_map(|own| &own.1.summary.unseen).cloned());
        drop(entries);
        view.weigh_unseen(&unseen);
        Document::new(view)
    }

    /// Takes in the traces that have appeared, and reads further in those that have changed.
    pub fn refresh(&self) {
        let _alone = lock(&self.refreshing);
        let mut entries = lock(&self.entries).clone();
        let mut known: HashSet<PathBuf> = entries.iter().map(|entry| entry.path.clone()).collect();
        let found = self.directories.iter().flat_map(|own| input::expand(own).unwrap_or_default());
        let new: Vec<PathBuf> = found.filter(|path| known.insert(path.clone())).collect();
        let has_company = known.len() > 1;
        let was_alone = has_company && entries.len() == 1;
        entries.par_iter_mut().for_each(|entry| {
            let stamp = Stamp::of(&entry.path, entry.stamp);
            let is_running = entry.summary.outcome.status == Status::Running;
            if stamp.is_some() && (is_running || was_alone || stamp != entry.stamp) {
                *entry = self.survey(&entry.path, Some(entry), has_company).0;
            } else if is_running {
                entry.standing.problem = Some(format!("{} is gone", entry.path.display()));
            }
        });
        entries.par_extend(new.par_iter().map(|path| self.survey(path, None, has_company).0));
        *lock(&self.entries) = entries;
    }

    pub fn index(&self, is_served: bool) -> Index {
        let entries = lock(&self.entries).clone();
        let order = by_interest(&entries);
        let (summaries, standings): (Vec<_>, Vec<_>) =
            entries.into_iter().map(|entry| (entry.summary, entry.standing)).unzip();
        let mut index =
            Index::new(&self.title, &Runs::new(summaries), &standings, &order, is_served);
        let chosen = self.choice.pool.as_deref().and_then(|name| {
            let trace = self.trace(order[0]).ok()?;
            let id = find_pool(&trace, name).ok()?;
            trace.meta().pools.iter().position(|pool| pool.id == id)
        });
        index.first_pool = chosen.unwrap_or(index.first_pool);
        index
    }
}

/// The traces' numbers, the one to open with first.
fn by_interest(entries: &[Entry]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..entries.len()).collect();
    let run: Vec<Candidate> = entries.iter().filter_map(|own| Some(own.rank.clone()?.1)).collect();
    let mut interests = interest::rate(&run).into_iter();
    let ranks = entries.iter().map(|own| Some((own.rank.as_ref()?.0, interests.next())));
    let ranks: Vec<_> = ranks.collect();
    order.sort_by(|&a, &b| ranks[b].cmp(&ranks[a]));
    order
}
