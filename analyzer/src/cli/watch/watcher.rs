//! Follows the files of some inputs, as they appear, grow and go.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::judge::{Case, Found, Judge};
use super::source::Source;
use crate::analysis::when::now_unix_us;
use crate::cli::context::Choice;
use crate::diagnose::watch::{Findings, Question, View, Watched};
use crate::{Error, Result, input};

/// Of the processes that have ended, only this many are judged unasked.
const MOST_ENDED_JUDGED: usize = 8;

pub struct Watcher {
    inputs: Vec<PathBuf>,
    choice: Choice,
    question: Question,
    /// By path, each with the index of its input.
    sources: BTreeMap<PathBuf, (usize, Source)>,
    /// Why directories could not be listed.
    problems: Vec<String>,
    judge: Option<Judge>,
    unix_us: u64,
}

impl Watcher {
    /// Reads the inputs. It fails if one is missing, or if there are files and none can be read.
    pub fn open(inputs: &[PathBuf], choice: &Choice, limit_bytes: Option<u64>) -> Result<Watcher> {
        let mut watcher = Watcher {
            inputs: inputs.to_vec(),
            choice: choice.clone(),
            question: Question { pool: choice.pool.clone(), limit_bytes },
            sources: BTreeMap::new(),
            problems: Vec::new(),
            judge: None,
            unix_us: now_unix_us(),
        };
        for (index, path) in
            inputs.iter().enumerate().filter(|(_, path)| !path.is_dir() && !path.is_file())
        {
            // A pipe can be read only once.
            let (trace, mut source) =
                (input::open(path, &choice.options)?, Source::new(path.clone()));
            source.take(&trace, choice);
            (source.findings, source.revision, source.judged) =
                (Findings::all(&trace, &watcher.question), 1, Some(1));
            watcher.sources.insert(path.clone(), (index, source));
        }
        let is_all_unread =
            |watcher: &Watcher| watcher.sources.values().all(|own| own.1.glances.is_empty());
        watcher
            .read()
            .into_iter()
            .next()
            .filter(|_| is_all_unread(&watcher))
            .map_or(Ok(watcher), Err)
    }

    /// Takes in what is new, and returns the errors that it met.
    fn read(&mut self) -> Vec<Error> {
        let (mut earlier, mut errors) = (std::mem::take(&mut self.sources), Vec::new());
        for (index, input) in self.inputs.iter().enumerate() {
            let paths = match input::expand(input) {
                // A service may not have started yet.
                Err(Error::Lacks { .. }) => Vec::new(),
                paths => paths.map_err(|error| errors.push(error)).unwrap_or_default(),
            };
            for path in paths {
                let source =
                    earlier.remove(&path).unwrap_or_else(|| (index, Source::new(path.clone())));
                self.sources.entry(path).or_insert(source);
            }
        }
        (self.problems, self.unix_us) =
            (errors.iter().map(Error::to_string).collect(), now_unix_us());
        let sources = self.sources.par_iter_mut();
        errors.par_extend(
            sources.filter_map(|(_, own)| own.1.refresh(&self.choice, now_unix_us()).err()),
        );
        // A trace that a budget removed while it was being read is no problem.
        self.sources.retain(|path, own| {
            own.1.problem.is_none() || path.exists() || self.inputs.contains(path)
        });
        errors
    }

    /// The cases whose findings are out of date, the longest unjudged first.
    fn cases(&self, selected: Option<&str>) -> Vec<Case> {
        let view = self.view();
        let (current, ended) =
            view.processes.split_at(view.processes.partition_point(Watched::is_current));
        let ended = ended.iter().take(if current.is_empty() { MOST_ENDED_JUDGED } else { 0 });
        let paths = selected
            .into_iter()
            .chain(current.iter().chain(ended).map(|own| own.glance.path.as_str()));
        let by_name: BTreeMap<String, &Source> =
            self.sources.values().map(|own| (own.1.path.display().to_string(), &own.1)).collect();
        let mut seen = std::collections::HashSet::new();
        let mut due: Vec<&Source> = (paths.filter(|path| seen.insert(*path)))
            .filter_map(|path| {
                by_name.get(path).copied().filter(|own| own.judged != Some(own.revision))
            })
            .collect();
        due.sort_by_key(|own| {
            (own.judged.is_some(), own.findings.first().map(|own| own.1.unix_us))
        });
        let case = |own: &Source| Case {
            path: own.path.clone(),
            stamp: own.stamp,
            revision: own.revision,
            is_first: own.judged.is_none(),
        };
        due.into_iter().map(case).collect()
    }

    fn accept(&mut self, done: Vec<(Case, Found)>) {
        for (case, findings) in done {
            if let Some((_, source)) = self.sources.get_mut(&case.path) {
                (source.findings, source.judged) = (findings, Some(case.revision));
            }
        }
    }

    /// Judges everything that is due before it returns.
    pub fn judge_now(&mut self) {
        let judge = |case: Case| (case.judge(&self.choice.options, &self.question), case);
        let done = self.cases(None).into_par_iter().map(judge).map(|(found, case)| (case, found));
        self.accept(done.collect());
        self.unix_us = now_unix_us();
    }

    /// Takes in what is new.
    pub fn refresh(&mut self) {
        self.read();
    }

    /// Has the findings that are out of date worked out in the background. `selected` is the path of
    /// a process that is wanted even if it has ended.
    pub fn ask(&mut self, selected: Option<&str>) {
        if self.judge.is_none() {
            self.judge = Judge::start(self.choice.options.clone(), self.question.clone());
        }
        self.collect();
        self.judge.iter().for_each(|judge| judge.ask(self.cases(selected)));
    }

    /// Takes in the findings that are ready. True if there were any.
    pub fn collect(&mut self) -> bool {
        let done = self.judge.as_ref().map(Judge::take_done).unwrap_or_default();
        let has_any = !done.is_empty();
        self.accept(done);
        has_any
    }

    pub fn view(&self) -> View<'_> {
        let processes = self.sources.values().flat_map(|(index, source)| {
            let input: &Path = &self.inputs[*index];
            let watched = move |glance| {
                Watched::new(input, glance, source.findings_of(glance), self.question.limit_bytes)
            };
            source.glances.iter().map(watched)
        });
        let problems = self.sources.values().filter_map(|own| own.1.problem.as_ref());
        View::new(
            processes.collect(),
            self.problems.iter().chain(problems).cloned().collect(),
            self.unix_us,
        )
    }
}
